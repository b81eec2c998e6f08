"""Data too wide for d × d: sketched, read from files, and sparse."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import data
import h5py
import numpy as np
import zarr
from harness import race
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.decomposition import IncrementalPCA as SklearnIncrementalPCA
from stream import streamed

from anypca import PCA, IncrementalPCA

sketched = partial(IncrementalPCA, sketch_size=256)


def ours(x: Any, k: int) -> np.ndarray:
    return PCA(k).fit(x).explained_variance_


def sparse_variances(x: Any, k: int) -> np.ndarray:
    """Return the first k by ARPACK, in float64 and to its full precision."""
    x, (n, d) = x.astype(float), x.shape
    mean = np.asarray(x.mean(axis=0)).ravel()
    scatter = LinearOperator((d, d), lambda v: x.T @ (x @ v) - n * mean * (mean @ v))
    return eigsh(scatter, k, return_eigenvectors=False)[::-1] / (n - 1)


def cells(n: int, d: int = 25_000) -> Any:
    """Return log counts of 60 cell types of falling abundance, about 5% of them not 0."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-4.5, 1.5, d) * rng.lognormal(0, 1, (60, d))
    shares = 1 / np.arange(1, 61)
    kinds = rng.choice(60, n, p=shares / shares.sum())
    counts = (rng.poisson(rates[part]) for part in np.split(kinds, n // 500))
    return sparse.vstack(
        [sparse.csr_matrix(x, dtype=np.float32).log1p() for x in counts]
    )


def one_hot(n: int, d: int = 2_000) -> Any:
    rng = np.random.default_rng(0)
    columns = sparse.eye(d, format="csr")[rng.integers(0, d, n)]
    return sparse.hstack([columns, rng.lognormal(10.5, 0.6, (n, 1))], format="csr")


def wide(folder: Path) -> None:
    x, k = data.falling(5_000, 24_000), 32
    with h5py.File(folder / "wide.h5", "w") as file:
        stored = file.create_dataset("x", data=x, chunks=(128, 24_000))
        zipped = zarr.create_array(folder / "wide.zarr", data=x, chunks=(128, 24_000))
        contenders = {
            "anypca, a sketch": partial(streamed, sketched, x, k, 500),
            "anypca, PCA.fit on HDF5": partial(ours, stored, k),
            "anypca, PCA.fit on zarr": partial(ours, zipped, k),
            "scikit-learn, a stream": partial(
                streamed, SklearnIncrementalPCA, x, k, 500
            ),
        }
        title = f"Wide {data.label(x, k)} ({x.nbytes / 1e6:.0f} MB)"
        race(title, contenders, data.worst_error(data.variances(x, k)))


def backed(folder: Path) -> None:
    x, k = cells(20_000), 50
    anndata.AnnData(x).write_h5ad(folder / "cells.h5ad")
    stored = anndata.read_h5ad(folder / "cells.h5ad", backed="r").X
    contenders = {
        "anypca, in memory": partial(ours, x, k),
        "anypca, backed": partial(ours, stored, k),
    }
    race(
        f"Cells {data.label(x, k)}",
        contenders,
        data.worst_error(sparse_variances(x, k)),
    )


def incomes() -> None:
    x, k = one_hot(10_000), 10
    z = x.toarray() - x.mean(axis=0).A
    contenders = {
        "anypca": partial(ours, x, k),
        "scikit-learn": lambda: (
            SklearnPCA(k, random_state=0).fit(x).explained_variance_
        ),
    }
    right = np.linalg.svd(z, compute_uv=False)[:k] ** 2 / (len(z) - 1)
    race(f"One-hot and incomes {data.label(x, k)}", contenders, data.worst_error(right))


def ten_times(folder: Path) -> None:
    """Time only; each of these has its error in a table above."""
    rows, counts = data.falling(1_000, 24_000), cells(2_000)
    with h5py.File(folder / "long.h5", "w") as file:
        rng, pairs = np.random.default_rng(0), {}
        for n in (1, 10):
            stored = file.create_dataset(
                f"x{n}", (1_000 * n, 24_000), "f4", chunks=(128, 24_000)
            )
            for at in range(0, len(stored), 1_000):
                turn = np.linalg.qr(rng.standard_normal((1_000, 1_000), np.float32))[0]
                stored[at : at + 1_000] = turn @ (rows - rows.mean(axis=0))
            anndata.AnnData(sparse.vstack([counts] * n)).write_h5ad(
                folder / f"{n}.h5ad"
            )
            matrix = anndata.read_h5ad(folder / f"{n}.h5ad", backed="r").X
            pairs[n] = {
                "a sketch": partial(streamed, sketched, stored, 32, 500),
                "HDF5": partial(ours, stored, 32),
                "backed cells": partial(ours, matrix, 50),
                "one-hot": partial(ours, one_hot(10_000 * n), 10),
            }
        for name in pairs[1]:
            contenders = {
                f"anypca, {n} ×": lambda f=pairs[n][name]: f() is None or None
                for n in pairs
            }
            race(f"Ten times the rows: {name}", contenders, float)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        wide(Path(folder))
        backed(Path(folder))
        incomes()
        ten_times(Path(folder))
