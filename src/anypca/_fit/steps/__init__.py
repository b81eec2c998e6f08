"""The steps of `pipeline.fit`."""
