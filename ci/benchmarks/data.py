"""Benchmark inputs, and their exact variances."""

from collections.abc import Callable
from typing import Any

import numpy as np

STEP = 20_000


def falling(n: int, d: int, seed: int = 0) -> np.ndarray:
    """Return float32 rows with variances 1/i in a random basis, and means of their size."""
    rng, rank = np.random.default_rng(seed), min(n, d)
    basis = np.linalg.qr(rng.standard_normal((d, rank), np.float32))[0].T
    basis *= np.arange(1, rank + 1, dtype=np.float32)[:, None] ** -0.5
    mean = np.linalg.norm(basis, axis=0) * rng.standard_normal(d, np.float32)
    x = np.empty((n, d), np.float32)
    for start in range(0, n, STEP):
        part = x[start : start + STEP]
        part[:] = rng.standard_normal((len(part), rank), np.float32) @ basis + mean
    return x


def noise(n: int, d: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((n, d), np.float32)


def thinned(x: np.ndarray, density: float) -> Any:
    """Return a random share of the entries, as a SciPy matrix."""
    from scipy import sparse

    keep = np.random.default_rng(1).random(x.shape, np.float32) < density
    return sparse.csr_matrix(x * keep)


def variances(x: Any, k: int) -> np.ndarray:
    """Return the first k variances, computed in float64 throughout."""
    z = np.asarray(x.toarray() if hasattr(x, "toarray") else x).astype(np.float64)
    z -= z.mean(axis=0)
    product = z.T @ z if len(z) >= z.shape[1] else z @ z.T
    return np.linalg.eigvalsh(product)[::-1][:k] / (len(z) - 1)


def worst_error(right: np.ndarray) -> Callable[[Any], float]:
    """Return a function that gives the worst relative error of some variances."""
    return lambda found: float(np.abs(np.array(found.tolist()) / right - 1).max())


def label(x: Any, k: int) -> str:
    return f"{' × '.join(f'{size:,}' for size in x.shape)}, k={k}"
