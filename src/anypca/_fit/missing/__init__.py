"""Data with missing values, as a source of moments for the pipeline. See `fit.py`."""
