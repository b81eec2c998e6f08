"""How far rounding may have moved a variance, and whether that is too far."""

from .._backends import Array, ArraySpec
from .pca import Eigen


def along(vectors: Array, variances: Array) -> Array:
    """Return the variance along each vector, of independent columns with these."""
    return ((vectors * vectors) @ variances[..., None])[..., 0]


def product_errors(
    spec: ArraySpec, matrix: Array, eigen: Eigen, eps: float, mean: Array = None
) -> Array:
    """Estimate the rounding in eigenvalues of a matrix of products made at `eps`.

    An entry is wrong in proportion to its own row and column, so small columns keep
    their digits beside large ones; the float64 factorisation adds a share of the
    largest value. A `mean` that was taken out only after the products leaves its own
    rounding, all of one sign where sums are truncated.
    """
    diagonal = spec.xp.linalg.diagonal(matrix)
    felt = along(eigen.vectors, diagonal if mean is None else diagonal + mean * mean)
    if mean is not None:
        felt += (eigen.vectors @ mean[..., None])[..., 0] ** 2
    return 32 * eps * felt + 16 * spec.eps * eigen.values[..., :1]


def factor_errors(spec: ArraySpec, values: Array, eps: float) -> Array:
    """Return the least variance that a method without squaring can tell from zero."""
    return (8 * eps) ** 2 * values[..., :1] * spec.xp.ones_like(values)


def accurate(spec: ArraySpec, values: Array, errors: Array, k: int, bits: int) -> Array:
    """Return the first k errors, and whether each is within half of what is promised."""
    xp, kept, own = spec.xp, values[..., :k], errors[..., :k]
    if k < values.shape[-1]:  # a later value may truly outrank them
        rival = xp.max(values[..., k:] + errors[..., k:], axis=-1, keepdims=True)
        own = xp.maximum(own, rival - kept)
    return own, own <= (5e-9 if bits == 64 else 5e-5) * kept
