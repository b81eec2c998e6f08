"""From rows to their mean and covariance. Start with `kernels.py` and `ladder.py`."""
