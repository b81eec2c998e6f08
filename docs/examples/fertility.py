"""Fifty years of births per woman, with real gaps, from a file to plots.

The data is the World Bank's World Development Indicator SP.DYN.TFRT.IN, under its terms of
use, as statsmodels ships it. Usage: python fertility.py [folder for the pictures]
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

from anypca import PCA, plot

folder = Path(sys.argv[1] if sys.argv[1:] else "build/demo")
folder.mkdir(parents=True, exist_ok=True)
path = files("statsmodels.datasets.fertility") / "fertility.csv"
table = pd.read_csv(path, index_col="Country Name").filter(regex=r"^\d{4}$")
print(
    f"{len(table)} countries, {table.shape[1]} years, {table.isna().sum().sum():,} gaps"
)

# Two years and some countries have no value at all, which needs no cleaning.
fitted = PCA(3, missing="em").fit(table)
shares = ", ".join(f"{share:.1%}" for share in fitted.explained_variance_ratio_)
print(f"After {fitted.n_iter_} steps, three components hold {shares}")

# Hide a tenth of the known values, and see who restores them better.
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

latest = fitted.set_output(inverse_transform="pandas").impute(table)["2011"]
ax = plot.scores(fitted, table, latest)
ax.set_title("Countries, coloured by births per woman in 2011")
ax.figure.savefig(folder / "fertility.png", dpi=80)
ax = plot.circle(fitted)
ax.figure.savefig(folder / "fertility-years.png", dpi=80)
