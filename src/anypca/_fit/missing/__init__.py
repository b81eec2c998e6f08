"""Data with missing values."""
