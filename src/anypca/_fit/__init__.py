"""From a `DataMatrix` to a `Model`: plan from shapes, run, and keep what was asked for."""
