"""How far rounding may have moved a variance, and whether that is too far."""

from .._backend import Array, Place, place_of
from .._linalg import Eigen


def trusted(values: Array, errors: Array, columns: Array, home: Place) -> bool:
    """Say whether each variance is accurate, or else lost in the input's own rounding.

    Accurate means within half the relative error that is promised.
    """
    xp = place_of(values).xp
    accurate = errors <= (5e-9 if home.bits == 64 else 5e-5) * values
    if xp.all(accurate):
        return True
    largest = xp.max(columns, axis=-1, keepdims=True)
    least = xp.min(xp.where(columns > 0, columns, largest), axis=-1, keepdims=True)
    return bool(xp.all(accurate | (values + errors <= (8 * home.eps) ** 2 * least)))


def product_errors(wide: Place, matrix: Array, eigen: Eigen, eps: float) -> Array:
    """Estimate the rounding in eigenvalues of a matrix of products made at `eps`.

    An entry is wrong in proportion to its own row and column, so small columns keep
    their digits beside large ones; the float64 factorisation adds a share of the
    largest value.
    """
    felt = eigen.vectors**2 @ wide.xp.linalg.diagonal(matrix)[..., None]
    return 32 * eps * felt[..., 0] + 16 * wide.eps * eigen.values[..., :1]


def ranked_errors(
    wide: Place, matrix: Array, eigen: Eigen, k: int, eps: float
) -> Array:
    """Return the first k `product_errors`, widened where a later value may outrank them."""
    xp, values = wide.xp, eigen.values
    errors = product_errors(wide, matrix, eigen, eps)
    if k >= values.shape[-1]:
        return errors
    rival = xp.max(values[..., k:] + errors[..., k:], axis=-1, keepdims=True)
    return xp.maximum(errors[..., :k], rival - values[..., :k])


def factor_errors(wide: Place, eigen: Eigen, eps: float) -> Array:
    """Return the least variance that a method without squaring can tell from zero."""
    return (8 * eps) ** 2 * eigen.values[..., :1] * wide.xp.ones_like(eigen.values)
