"""Fifty years of births per woman, with missing values.

The data is the World Bank's World Development Indicator SP.DYN.TFRT.IN, under its terms of
use, as statsmodels ships it.
"""

from importlib.resources import files

import numpy as np
import pandas as pd
from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

from anypca import PCA

path = files("statsmodels.datasets.fertility") / "fertility.csv"
table = pd.read_csv(path, index_col="Country Name").filter(regex=r"^\d{4}$")
missing = table.isna().sum().sum()
print(f"{len(table)} countries, {table.shape[1]} years, {missing:,} missing values")

# Two years and some countries have no value at all, and the fit accepts that too.
fitted = PCA(3, missing="em").fit(table)
ratios = ", ".join(f"{ratio:.1%}" for ratio in fitted.explained_variance_ratio_)
print(f"After {fitted.n_iter_} steps, three components explain {ratios}")

# Hide a tenth of the known values, and see which method restores them best.
known = table.dropna(how="all").dropna(axis=1, how="all").to_numpy()
known = known[np.isfinite(known).sum(axis=1) > 9]  # statsmodels refuses emptier rows
hidden = np.isfinite(known) & (np.random.default_rng(0).random(known.shape) < 0.1)
rest = np.where(hidden, np.nan, known)
ours = PCA(3, missing="em").fit(rest)
peer = StatsmodelsPCA(rest, 3, standardize=False, missing="fill-em", max_em_iter=1000)
guesses = {
    "anypca": ours.impute(rest),
    "statsmodels' fill-em": peer.projection,
    "each year's mean": np.nanmean(rest, axis=0),
}
for name, guess in guesses.items():
    error = np.sqrt(np.mean((guess - known)[hidden] ** 2))
    print(f"  {name:22} is off by {error:.3f} births")
print(
    "Cosines with its components:",
    abs((ours.components_ * peer.loadings.T).sum(1)).round(4),
)
