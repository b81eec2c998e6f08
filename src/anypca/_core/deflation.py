"""A float32 covariance with more digits, and a measurement of its rounding error.

The rounding of ZᵀZ is in proportion to the columns' variances, which on real data a few
directions dominate. Given rough directions V, write Z = R + TV, where T holds the rows'
scores and R is the small remainder. The product of [R T] with itself is then rounded in
proportion to R, and ZᵀZ is put together from it in float64. The identity holds for any V,
so poor directions lose the gain but nothing else.

The same pass multiplies R by a few random *probes* Q. RQ is squared and summed in float64,
and its difference from Qᵀ(RᵀR)Q is a sample of the rounding error in RᵀR.
"""

import math
from dataclasses import dataclass

from .._backends import Array, ArraySpec
from .accuracy import PRODUCT_ERROR, variance_along
from .eigen import Eigen, safe_divisor

# A variance moves by up to this many times the typical error of an entry, and by 2√m times
# more if m variances are tied with it.
_PEAK_OVER_TYPICAL = 5
# In roundings: the least error of an entry, and that of one which was not probed.
_LEAST_ERROR, _UNPROBED_ERROR = 1 / 32, PRODUCT_ERROR / (_PEAK_OVER_TYPICAL + 2)


@dataclass(frozen=True, kw_only=True)
class Deflation:
    """How a pass splits its rows. With no directions, it only measures its rounding."""

    directions: Array  # (r, d): V, from the smallest variance up
    duals: Array  # (d, r): T is Z times these
    probes: Array  # (d, p): signs, over the standard deviation of R's column, or 0


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """What such a pass has shown of its rounding. Variances are in the pass's own units."""

    entry_errors: Array  # (d,): that of entry (i, j) is typically the root of a product
    directions: Array
    score_variances: Array  # (r,): of the columns of T


def assembled(extended: Array, directions: Array) -> Array:
    """Return ZᵀZ, given the product of [R T] with itself."""
    r, d = directions.shape
    if not r:
        return extended
    cross = (extended[:d, d:] + directions.mT @ extended[d:, d:] / 2) @ directions
    return extended[:d, :d] + (cross + cross.mT)


def measured_rounding(
    float64: ArraySpec, extended: Array, probed: Array, by: Deflation, weight: float
) -> Rounding:
    """Compare the product of [R T] with that of RQ, `probed`, for rows of this weight."""
    xp, probes, eps = float64.xp, float64.asarray(by.probes), float64.single.eps
    d, variances = probes.shape[0], float64.diagonal(extended)
    differences = probes.mT @ extended[:d, :d] @ probes - probed
    weights = probes[:, 0] ** 2
    seen = safe_divisor(float64, xp.sum(weights * variances[:d]))
    typical = xp.maximum(
        xp.sqrt(xp.mean((differences / seen) ** 2)), _LEAST_ERROR * eps
    )
    # A column that the probes weighed lightly could hide a larger error.
    usual = seen / d / xp.where(weights > 0, weights, float64.tiny)
    errors = typical * xp.maximum(variances[:d], usual)
    most = xp.maximum(typical, _UNPROBED_ERROR * eps) * variances[:d]
    return Rounding(
        entry_errors=xp.minimum(errors, most) / weight,
        directions=float64.asarray(by.directions),
        score_variances=variances[d:] / weight,
    )


def measured_errors(
    float64: ArraySpec, rounding: Rounding, eigen: Eigen, gain: Array, eps: float
) -> Array:
    """Estimate the errors in the eigenvalues, once each column is multiplied by `gain`."""
    xp, values = float64.xp, float64.xp.abs(eigen.values)
    typical = variance_along(eigen.vectors, rounding.entry_errors * gain * gain)
    tied = _count_tied(float64, eigen, 2 * math.sqrt(gain.shape[0]) * typical)
    along = eigen.vectors @ (rounding.directions * gain).mT
    # The probes see neither the products of T, nor a bias that follows the covariance.
    unseen = (
        PRODUCT_ERROR * eps * (values + variance_along(along, rounding.score_variances))
    )
    return (_PEAK_OVER_TYPICAL + 2 * xp.sqrt(tied)) * typical + unseen


def _count_tied(float64: ArraySpec, eigen: Eigen, reach: Array) -> Array:
    """Count the values within `reach` of each. Those not found may be among them."""
    xp, (found, d), ascending = float64.xp, eigen.vectors.shape, -eigen.values
    first = xp.searchsorted(ascending, ascending - reach, side="left")
    last = xp.searchsorted(ascending, ascending + reach, side="right")
    return float64.asarray(xp.where(last < found, last, d) - first)
