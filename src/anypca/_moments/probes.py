"""Measure the rounding error of a float32 covariance, along each of its eigenvectors.

A pass multiplies its rows B by a few random *probes* Q, and sums Bᵀ(BQ) beside BᵀB. The two
sums round differently, so (BᵀB)Q - Bᵀ(BQ) shows EQ, where E is the error of BᵀB. The
variance along a vector v has the error vᵀEv, which is the slope of QᵀEv against Qᵀv. A
regression over the probes gives that slope and its standard error, whether the error sits
in two columns or in all of them.
"""

import math
from dataclasses import dataclass

from .._backends import Array, ArraySpec, noise
from .._core.accuracy import BIASED, PRODUCT_ERROR, variance_along
from .._core.eigen import safe_divisor

# With the column that sums the rows, these fill a CPU's widest register.
_COUNT, _SEED = 15, 0x9207_E5
# The bound on an error is its estimate plus this many standard errors.
_STANDARD_ERRORS = 3
# The root mean square of so few probes is seldom too low by more than this factor.
_RMS_MARGIN = 2
# The probes cannot vouch for a column whose variance, in their units, is less than this.
_FAINT = 1 / 16


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """What the probes have shown of E, in float64 and in the units of the pass."""

    directions: Array  # (r, d): B is the [R T] of a deflation by these
    gains: Array  # (d + r,)
    variances: Array  # (d + r,): of the columns of B
    residuals: Array  # (d + r, p): EQ
    mean_error: Array  # a bound on the length of the mean's error, times the gains
    # (d,): the typical error of entry (i, j) is the square root of
    # `entry_errors[i] * entry_errors[j]`. Unlike `residuals`, it includes absorption, which
    # drops the same rows from both float32 sums.
    entry_errors: Array


def probes(spec: ArraySpec, gains: Array) -> Array:
    """Return Q: random entries of variance 1, each times the gain of its column of B."""
    random = noise(spec, _SEED, slice(0, gains.shape[0]), _COUNT)
    return random * (math.sqrt(_COUNT) * gains[:, None])


@dataclass(frozen=True, kw_only=True)
class ProbedSums:
    """Products of B and of Y: that is BQ, with the weights' roots as one more column."""

    square: Array  # BᵀB
    cross: Array  # YᵀB
    inner: Array  # YᵀY, multiplied in float64
    weight: float


def measured_rounding(
    float64: ArraySpec, sums: ProbedSums, q: Array, gains: Array, directions: Array
) -> Rounding:
    """Compare the products of a pass that had the probes `q`, and this `Deflation`."""
    xp, q, gains = float64.xp, float64.asarray(q), float64.asarray(gains)
    variances, image = float64.diagonal(sums.square), sums.square @ q
    seen = safe_divisor(float64, xp.sum(gains * gains * variances))
    typical = _rms(float64, q.mT @ image - sums.inner[:-1, :-1]) / seen
    of_mean = _rms(float64, sums.cross[-1, :] @ q - sums.inner[-1, :-1])
    d = directions.shape[1]
    return Rounding(
        directions=float64.asarray(directions),
        gains=gains,
        variances=variances / sums.weight,
        residuals=(image - sums.cross[:-1, :].mT) / sums.weight,
        mean_error=_RMS_MARGIN * of_mean / sums.weight,
        entry_errors=typical * variances[:d] / sums.weight,
    )


def _rms(spec: ArraySpec, x: Array) -> Array:
    return spec.xp.sqrt(spec.xp.mean(x * x))


def measured_errors(
    float64: ArraySpec, rounding: Rounding, vectors: Array, shift: Array
) -> Array:
    """Bound the error of the variance along each vector.

    `shift` leads from the pass's rough mean to the fit's centre, and magnifies any error in
    the mean. It and the vectors are in the pass's units.
    """
    xp, gains, variances = float64.xp, rounding.gains, rounding.variances
    leverage = 2 * xp.abs(vectors @ shift)
    vectors = xp.concat([vectors, vectors @ rounding.directions.mT], axis=-1)
    is_probed = gains * gains * variances >= _FAINT
    faint = float64.asarray(~is_probed)
    units = xp.where(is_probed, gains**-2, 0.0)  # the variances that the probes assume

    # Each entry between a faint and a probed column occurs twice in vᵀEv, but is seen once.
    y = vectors @ (rounding.residuals * (1 + faint[:, None]))
    x = vectors @ (probes(float64, gains) * units[:, None])
    x_squares = safe_divisor(float64, float64.row_sum(x * x))
    slope = float64.row_sum(x * y) / x_squares
    unexplained = float64.row_sum((y - slope * x) ** 2) / (_COUNT - 1)
    bound = (xp.abs(slope) + _STANDARD_ERRORS * xp.sqrt(unexplained / x_squares))[:, 0]

    assumed = BIASED * PRODUCT_ERROR * float64.single.eps * variances * faint
    squared_lengths = variance_along(vectors, units)
    of_mean = leverage * xp.sqrt(squared_lengths) * rounding.mean_error
    return bound * squared_lengths + of_mean + variance_along(vectors, assumed)
