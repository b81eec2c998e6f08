"""From data to a `Model`. Start with `pipeline.py`, which calls the steps in order.

Each other route only supplies the pipeline's input, or shares its steps:

- `survey.py`: files and Dask arrays
- `given.py`: a covariance matrix
- `stream`: batches that are seen once
- `eager.py`: `pca` on a matrix, or on many at a time
- `traced.py` and `layer.py`: where no value can be read
- `missing`: data with missing values

`derivatives.py` attaches gradients to the exact fit of rows in memory.
"""
