"""`fit` and `fit_transform` of real matrices, beside scikit-learn's default."""

import itertools
import statistics
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import data
import matrices
import numpy as np
from harness import Result, measure
from peers import IntelPCA
from sklearn.decomposition import PCA as SklearnPCA

from anypca import PCA

COUNTS = 2, 50, 128, 0.95, 0.99, None
METHODS = "fit", "fit_transform"
# Errors are taken over the variances that anypca's promise covers: down to this share of
# the first.
COVERED = {"float32": 1e-8, "float64": 1e-14, "uint8": 1e-14}
PROMISED = {"float32": 1e-4, "float64": 1e-8, "uint8": 1e-8}


class Cell(NamedTuple):
    ours: Result
    theirs: Result

    @property
    def ratio(self) -> float:
        return self.theirs.seconds / self.ours.seconds

    def __str__(self) -> str:
        return f"{self.ratio:.2f} ({self.ours.error:.0e}; {self.theirs.error:.0e})"


def variances_after(method: str, estimator: Any, k: Any, x: np.ndarray) -> np.ndarray:
    fitted = estimator(k)
    getattr(fitted, method)(x)
    return fitted.explained_variance_


def cells(method: str, k: Any, x: np.ndarray, right: np.ndarray) -> dict[str, Cell]:
    """Race one call, and return a cell for each row of the table that it belongs to."""

    def error(found: np.ndarray) -> float:
        count = min(len(found), int((right >= COVERED[x.dtype.name] * right[0]).sum()))
        return data.worst_error(right[:count])(found[:count])

    peers = {method: partial(SklearnPCA, random_state=0)}
    if method == "fit" and IntelPCA:
        peers["fit, beside intelex"] = partial(IntelPCA, random_state=0)
    contenders = {
        name: partial(variances_after, method, estimator, k, x)
        for name, estimator in {"anypca": PCA, **peers}.items()
    }
    results = measure(
        contenders, error, memory=lambda _: 0, promise=PROMISED[x.dtype.name]
    )
    return {name: Cell(results["anypca"], results[name]) for name in peers}


def table(names: tuple[str, ...], dtype: str) -> None:
    """Print a row for each matrix and method, and a column for each `n_components`."""
    heads = " | ".join(str(k or "all") for k in COUNTS)
    print(f"\n### {dtype}: times scikit-learn's speed (our error; its error)\n")
    print(f"| Matrix | Method | {heads} |\n|---|---|{'--:|' * len(COUNTS)}")
    ratios: dict[str, list[float]] = defaultdict(list)
    for name in names:
        x = matrices.load(name).astype(dtype)
        z = x - x.mean(axis=0, dtype=np.float64)
        right = np.linalg.svd(z, compute_uv=False) ** 2 / (len(x) - 1)
        rows: dict[str, dict[Any, Cell]] = defaultdict(dict)
        for method, k in itertools.product(METHODS, COUNTS):
            if (k or 0) <= x.shape[1]:
                for row, cell in cells(method, k, x, right).items():
                    rows[row][k] = cell
                    ratios[row].append(cell.ratio)
        for row, found in rows.items():
            text = " | ".join(str(found.get(k, "")) for k in COUNTS)
            print(f"| {name}, {len(x):,} × {x.shape[1]} | {row} | {text} |", flush=True)
    for row, each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"\n{row}: worst {min(each):.2f}, geometric mean {mean:.2f}")


def main() -> None:
    for dtype in ("float32", "float64"):
        table(tuple(matrices.LARGE), dtype)
    table(("image patches",), "uint8")
    for dtype in ("float32", "float64"):
        table(matrices.SMALL, dtype)
