"""The promised accuracy, and estimates of the rounding error in each variance.

The estimates are empirical. The property tests hold them to the true errors, and
docs/solvers.md states the promise.
"""

import math
from dataclasses import dataclass

from .._backends import Array, ArraySpec
from .eigen import Eigen


@dataclass(frozen=True, kw_only=True)
class Promise:
    tolerance: float  # the relative error of a kept variance
    smallest_variance: float  # that this covers, as a share of the first
    # Lanczos stops at this relative residual, which bounds a variance's error.
    lanczos_residual: float


# By the bits of the results.
PROMISES = {
    32: Promise(tolerance=1e-4, smallest_variance=1e-8, lanczos_residual=1e-5),
    64: Promise(tolerance=1e-8, smallest_variance=1e-14, lanczos_residual=1e-10),
}
# The relative error of the sum of the discarded variances. It is looser than for a kept
# one, or any fit that explains 93% of the variance would run twice.
DISCARDED_TOLERANCE = 1e-2
# Lanczos in float32 keeps the promise while the needed values span this factor or less.
FLOAT32_RANGE = 200

# Errors, in units of a float type's eps.
PRODUCT_ERROR = 32  # of a long sum of products, relative to its terms' sizes
EIGH_ERROR = 16  # of each value from `eigh`, relative to the largest
SVD_ERROR = 8  # of each singular value, relative to the largest
# Together these errors make a null variance of a single pass look like up to this share
# of the first, so below it there is nothing to warn of.
_ONE_PASS_NOISE = 2e-14


def variance_along(vectors: Array, variances: Array) -> Array:
    """Return the variance along each vector, of independent columns with these."""
    return ((vectors * vectors) @ variances[..., None])[..., 0]


def product_errors(
    spec: ArraySpec, matrix: Array, eigen: Eigen, eps: float, mean: Array | None = None
) -> Array:
    """Estimate the errors in the eigenvalues of a matrix of products made at `eps`.

    An entry's error is in proportion to its own row and column, so small columns keep
    their digits beside large ones. A `mean` that was subtracted only after the products
    leaves its own error, which is all of one sign where sums are truncated.
    """
    diagonal = spec.diagonal(matrix)
    if mean is None:
        rounding_scale = variance_along(eigen.vectors, diagonal)
    else:
        rounding_scale = variance_along(eigen.vectors, diagonal + mean * mean)
        rounding_scale += (eigen.vectors @ mean[..., None])[..., 0] ** 2
    return PRODUCT_ERROR * eps * rounding_scale


def noise_errors(spec: ArraySpec, values: Array, noise: Array) -> Array:
    """Return about the most that noise of these variances in the scores can move values."""
    return spec.xp.sqrt(spec.xp.abs(values)) * spec.xp.sqrt(noise) + noise


def eigh_error(spec: ArraySpec, values: Array) -> Array:
    return EIGH_ERROR * spec.eps * values[..., :1]


def measured_eigh_errors(spec: ArraySpec, matrix: Array, eigen: Eigen) -> Array:
    """Return the errors of `eigh`, as measured by what its pairs leave of the matrix.

    They are relative to the whitened matrix, so they cover the scores' correlations too.
    """
    xp, values, most = spec.xp, eigen.values, eigh_error(spec, eigen.values)
    left = eigen.vectors @ matrix @ eigen.vectors.mT - values * spec.eye(
        values.shape[0]
    )
    sizes = xp.maximum(values, most)
    shares = xp.minimum(sizes[:, None] / sizes, 1.0)
    errors = (
        xp.sqrt(spec.row_sum(left * left * shares)[:, 0])
        + EIGH_ERROR * spec.eps * sizes
    )
    return xp.minimum(errors, most)


def svd_errors(spec: ArraySpec, values: Array, eps: float) -> Array:
    """Return the smallest variance that a method without squaring can tell from zero."""
    return (SVD_ERROR * eps) ** 2 * values[..., :1] * spec.xp.ones_like(values)


def one_pass_error(d: int) -> float:
    """Return `PRODUCT_ERROR` for products that no second pass will check.

    It also covers a cluster of equal variances, whose errors add up as √d.
    """
    return PRODUCT_ERROR * (1 + math.sqrt(d) / 64)


def kept_errors(spec: ArraySpec, values: Array, errors: Array, k: int) -> Array:
    """Return the errors of the first k values, which a later one may truly outrank."""
    if k == values.shape[-1]:
        return errors
    rival = spec.row_max(values[..., k:] + errors[..., k:])
    return spec.xp.maximum(errors[..., :k], rival - values[..., :k])


def is_safely_accurate(values: Array, errors: Array, bits: int) -> Array:
    """Say which estimated errors are within half of the promise, to leave a margin."""
    return errors <= PROMISES[bits].tolerance / 2 * values


def may_break_promise(values: Array, errors: Array, bits: int) -> Array:
    """Say which variances the promise may cover, although their errors exceed it."""
    promise = PROMISES[bits]
    smallest = max(promise.smallest_variance, _ONE_PASS_NOISE) * values[..., :1]
    return (errors > promise.tolerance * values) & (values + errors > smallest)
