"""The estimators and `pca`: options in, results out."""
