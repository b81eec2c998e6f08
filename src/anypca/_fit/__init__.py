"""From data to a `Model`. Start with `pipeline.py`, whose steps are in `steps`.

Each other route only supplies the pipeline's input, or shares its rules:

- `chunked.py`: files and Dask arrays
- `given.py`: a covariance matrix
- `stream`: batches that are seen once
- `stack`: many matrices at a time
- `traced`: under a tracer, or with gradients
- `missing`: data with missing values
"""
