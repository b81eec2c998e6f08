"""Many matrices at a time, for `pca` and `Projection.from_data`."""
