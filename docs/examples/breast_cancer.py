"""Reduce the breast cancer data on every installed backend, then plot and classify it.

The data is the Wisconsin Diagnostic set of Wolberg, Street and Mangasarian, which
ships with scikit-learn. Usage: python breast_cancer.py [folder for the pictures]
"""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from anypca import PCA, plot


def on_each_backend(x: np.ndarray) -> Iterator[tuple[str, Any]]:
    yield "NumPy", x
    if find_spec("torch"):
        import torch

        yield "torch, CPU", torch.tensor(x)
        if torch.cuda.is_available():
            yield "torch, CUDA", torch.tensor(x, device="cuda")
        if torch.backends.mps.is_available():
            yield "torch, MPS", torch.tensor(x, device="mps")
    if find_spec("cupy"):
        import cupy

        if cupy.cuda.is_available():
            yield "CuPy", cupy.asarray(x)
    if find_spec("jax"):
        import jax.numpy as jnp

        yield "JAX", jnp.asarray(x)


folder = Path(sys.argv[1] if sys.argv[1:] else "build/demo")
folder.mkdir(parents=True, exist_ok=True)
cancer = load_breast_cancer(as_frame=True)
table, diagnosis = cancer.data, cancer.target_names[cancer.target]

fitted = PCA(standardize=True).fit(table)
print(fitted.summary())

print("\nLargest difference of three float32 scores from the float64 fit")
exact = fitted.transform(table)[:, :3]
for name, x in on_each_backend(table.to_numpy(np.float32)):
    scores = PCA(3, standardize=True).fit_transform(x)
    print(f"  {name:12} {abs(np.array(scores.tolist()) - exact).max():.1e}")

print("\nAccuracy of a logistic regression, over five folds")
for k in (2, 3, 30):
    model = make_pipeline(PCA(k, standardize=True), LogisticRegression())
    print(f"  {k:2} components  {cross_val_score(model, table, diagnosis).mean():.1%}")

pictures = {
    "scree": plot.scree(PCA(0.95, standardize=True).fit(table)),
    "scores": plot.scores(fitted, table, diagnosis, ellipses=True),
    "scores-3d": plot.scores(fitted, table, diagnosis, components=(0, 1, 2)),
    "biplot": plot.biplot(fitted, table, diagnosis),
    "loadings": plot.loadings(PCA(8, standardize=True).fit(table)),
}
for name, ax in pictures.items():
    ax.figure.savefig(folder / f"{name}.png", dpi=90)
print(f"\nPictures are in {folder}")
