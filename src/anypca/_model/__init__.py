"""A finished fit, and all that is done with it. Start with `axes.py` and `apply.py`."""
