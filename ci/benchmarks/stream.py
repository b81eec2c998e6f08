"""Streams and memmaps: data that is never in memory as a whole."""

import itertools
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import data
import numpy as np
from harness import allocated, race
from sklearn.decomposition import IncrementalPCA as SklearnIncrementalPCA

from anypca import PCA, IncrementalPCA


def streamed(estimator: Any, x: np.ndarray, k: int, batch: int) -> np.ndarray:
    stream = estimator(k)
    for start in range(0, len(x), batch):
        stream.partial_fit(x[start : start + batch])
    return stream.explained_variance_


def speed() -> None:
    x, k = data.falling(40_000, 768), 64
    unchecked = partial(IncrementalPCA, compute_dtype="float32")
    contenders = {
        "anypca, batches of 1,024": partial(streamed, IncrementalPCA, x, k, 1024),
        "anypca, batches of 32": partial(streamed, IncrementalPCA, x, k, 32),
        "anypca, float32 unchecked": partial(streamed, unchecked, x, k, 1024),
        "anypca, PCA.fit": lambda: PCA(k).fit(x).explained_variance_,
        "scikit-learn, batches of 1,024": partial(
            streamed, SklearnIncrementalPCA, x, k, 1024
        ),
    }
    error = data.worst_error(data.variances(x, k))
    race(f"Stream {data.label(x, k)}", contenders, error)


def repeated_error(x: np.ndarray, k: int) -> Any:
    """Return the error of a fit on copies of `x`, whose variances follow from its own."""
    scatter = data.variances(x, k) * (len(x) - 1) / len(x)
    return lambda fitted: data.worst_error(
        scatter * fitted.n_samples_ / (fitted.n_samples_ - 1)
    )(fitted.explained_variance_)


def length() -> None:
    batch, k = data.falling(1_000, 128), 16

    def fit(count: int) -> IncrementalPCA:
        stream = IncrementalPCA(k).fit_batches(itertools.repeat(batch, count))
        stream.explained_variance_  # noqa: B018 (reading a result solves)
        return stream

    contenders = {f"{1000 * n:,} rows": partial(fit, n) for n in (1_000, 10_000)}
    race("Stream length, 128 features", contenders, repeated_error(batch, k))


def memmap() -> None:
    part, k = data.falling(100_000, 256), 16
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows"
        with path.open("wb") as file:
            for _ in range(40):
                part.tofile(file)
        x = np.memmap(path, np.float32, "r").reshape(-1, 256)
        contenders = {
            "PCA": lambda: PCA(k).fit(x),
            "IncrementalPCA": lambda: IncrementalPCA(k).fit(x),
        }
        title = f"A {x.nbytes / 1e9:.1f} GB memmap, {data.label(x, k)}"
        # The file's pages become resident, but they are the system's to drop.
        race(title, contenders, repeated_error(part, k), memory=allocated)


def main() -> None:
    speed()
    length()
    memmap()
