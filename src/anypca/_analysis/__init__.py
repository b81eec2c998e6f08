"""What is read from a fitted model: likelihoods, tables and quantiles."""
