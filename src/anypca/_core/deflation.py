"""A more accurate float32 covariance.

The rounding error of ZᵀZ is proportional to the columns' variances, and on real data a few
directions dominate those. Given rough directions V, write Z = R + TV, where T holds the
rows' scores and R is the small remainder. The product of [R T] with itself then has a
rounding error proportional to R, and ZᵀZ is assembled from it in float64. The identity
holds for any V, so poor directions only fail to improve the accuracy.
"""

from dataclasses import dataclass

from .._backends import Array


@dataclass(frozen=True, kw_only=True)
class Deflation:
    """How a pass splits rows into R and T. With no directions, it only measures error."""

    directions: Array  # (r, d): V, from the smallest variance up
    duals: Array  # (d, r): T is Z times these
    # (d + r,): about 1 over the standard deviation of each column of [R T], or 0 where that
    # is unknown. `probes.py` measures the error in these units.
    gains: Array


def assembled(extended: Array, directions: Array) -> Array:
    """Return ZᵀZ, given the product of [R T] with itself."""
    r, d = directions.shape
    if not r:
        return extended
    cross = (extended[:d, d:] + directions.mT @ extended[d:, d:] / 2) @ directions
    return extended[:d, :d] + (cross + cross.mT)
