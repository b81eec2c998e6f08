"""The few lines that users would write instead, for NumPy, torch, CuPy or JAX."""

from collections.abc import Iterable
from typing import Any

from array_api_compat import array_namespace


def axes(x: Any, k: int | None, *, center: bool = True) -> tuple[Any, Any, Any]:
    """Return the centred rows, the k largest variances, and their directions as columns."""
    xp, n = array_namespace(x), x.shape[-2]
    z = x - xp.mean(x, axis=-2, keepdims=True) if center else x
    is_tall = n >= x.shape[-1]
    values, vectors = xp.linalg.eigh((z.mT @ z if is_tall else z @ z.mT) / (n - 1))
    last = slice(-k if k else 0, None)
    values, vectors = (xp.flip(y[..., last], axis=-1) for y in (values, vectors))
    if not is_tall:
        vectors = z.mT @ vectors / xp.sqrt((n - 1) * abs(values[..., None, :]))
    return z, values, vectors


def variances(x: Any, k: int | None) -> Any:
    return axes(x, k)[1]


def pca(x: Any, k: int | None) -> tuple[Any, Any]:
    """Return the variances and the scores."""
    z, values, vectors = axes(x, k)
    return values, z @ vectors


def svd(x: Any, k: int) -> tuple[Any, Any]:
    """Return the squared singular values and the left vectors."""
    _, values, vectors = axes(x, k, center=False)
    squares = (x.shape[-2] - 1) * values
    return squares, x @ vectors / squares[..., None, :] ** 0.5


def stream(batches: Iterable[Any], k: int | None) -> Any:
    """Return variances from running sums in float32."""
    n, sums, scatter = 0, 0, 0
    for batch in batches:
        xp = array_namespace(batch)
        rows = xp.astype(batch, xp.float32, copy=False)
        n += rows.shape[0]
        sums += xp.sum(rows, axis=0)
        scatter += rows.mT @ rows
    covariance = (scatter - sums[:, None] * sums / n) / (n - 1)
    return xp.flip(xp.linalg.eigh(covariance)[0])[:k]


def whitened(x: Any, eps: float) -> Any:
    """Return a batch after ZCA whitening."""
    xp = array_namespace(x)
    z = x - xp.mean(x, axis=0)
    values, vectors = xp.linalg.eigh(z.mT @ z / x.shape[0])
    return z @ (vectors * (values + eps) ** -0.5 @ vectors.mT)
