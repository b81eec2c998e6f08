"""The promised accuracy, and estimates of the rounding error in each variance.

The estimates are empirical. The property tests compare them with the true errors, and
docs/accuracy.md states the promise.
"""

import math
from dataclasses import dataclass

from .._backends import Array, ArraySpec
from .eigen import Eigen, eigenpairs, safe_divisor, unit_rows

# The loss from each entry, in units of eps times the huge rows' part of that entry.
ABSORPTION_ERROR = 16


@dataclass(frozen=True, kw_only=True)
class Promise:
    tolerance: float  # the relative error of a kept variance
    # The smallest variance that the promise covers, relative to the first.
    smallest_variance: float
    # Lanczos stops at this relative residual, which bounds a variance's error.
    lanczos_residual: float


# Keyed by the number of bits in the results' float type.
PROMISES = {
    32: Promise(tolerance=1e-4, smallest_variance=1e-8, lanczos_residual=1e-5),
    64: Promise(tolerance=1e-8, smallest_variance=1e-14, lanczos_residual=1e-10),
}
# The relative error allowed in the sum of the discarded variances. It is looser than the
# tolerance for a kept variance: otherwise any fit that explains 93% of the variance would
# run twice.
DISCARDED_TOLERANCE = 1e-2
# Each kind of rounding may take this fraction of `norm_tol`, and so may Lanczos' residuals.
ROUNDING_SHARE = 1 / 16
# Lanczos in float32 keeps the promise if the largest needed eigenvalue is at most this many
# times the smallest.
FLOAT32_RANGE = 200

# Errors, in units of a float type's eps.
PRODUCT_ERROR = 32  # of a long sum of products, relative to its terms' sizes
EIGH_ERROR = 16  # of each value from `eigh`, relative to the largest
SVD_ERROR = 8  # of each singular value, relative to the largest
SCORE_ERROR = 4.5  # twice that of a row's score on a direction, relative to its entries
# Equal terms, and small terms after a huge one, are all rounded the same way. That can give
# the difference of two columns this many times `PRODUCT_ERROR`.
BIASED = 3
# Columns whose squared correlation exceeds this are copies, which may share their errors.
_COPIES = 0.998
# If variances are tied, the errors in a row of the matrix add up. They then come to this
# fraction of `PRODUCT_ERROR`, times the norm of the row's correlations.
_TIED = 0.45
# With so few columns, it costs less to assume that half of them are copies than to count.
_FEW_IN_FLOAT32, _FEW_IN_FLOAT64 = 3, 64


def variance_along(vectors: Array, variances: Array) -> Array:
    """Return the variance along each vector, for independent columns with `variances`."""
    return ((vectors * vectors) @ variances[..., None])[..., 0]


def error_factors(spec: ArraySpec, matrix: Array, eps: float) -> Array | float:
    """Return how many times `PRODUCT_ERROR` a plain product may err in each column."""
    xp, size = spec.xp, int(matrix.shape[-1])
    if size <= (_FEW_IN_FLOAT32 if eps > spec.eps else _FEW_IN_FLOAT64):
        return BIASED * max(1, size // 2)
    variances = safe_divisor(spec, spec.diagonal(matrix))
    # Each squared correlation, times the variance of its row.
    squares = matrix / variances[..., None, :]
    squares *= matrix
    copies = xp.count_nonzero(squares > _COPIES * variances[..., None], axis=-1)
    norms = xp.sqrt(xp.sum(squares, axis=-1) / variances)
    return xp.maximum(BIASED * spec.asarray(copies), _TIED * norms)


def product_errors(
    spec: ArraySpec,
    matrix: Array,
    eigen: Eigen,
    eps: float,
    *,
    factors: Array | float = 1.0,
    mean: Array | None = None,
) -> Array:
    """Estimate the eigenvalue errors of a matrix whose products had precision `eps`.

    An entry's error is proportional to the scales of its own two columns, so small columns
    stay accurate beside large ones. A `mean` that was subtracted only after the products
    adds an error of its own, which has the same sign everywhere if the sums were truncated.
    """
    diagonal = spec.diagonal(matrix) * factors
    if mean is None:
        rounding_scale = variance_along(eigen.vectors, diagonal)
    else:
        rounding_scale = variance_along(eigen.vectors, diagonal + mean * mean)
        rounding_scale += (eigen.vectors @ mean[..., None])[..., 0] ** 2
    return PRODUCT_ERROR * eps * rounding_scale


def noise_errors(spec: ArraySpec, values: Array, noise: Array) -> Array:
    """Estimate how far `values` can move if the scores get noise of variance `noise`."""
    return spec.xp.sqrt(spec.xp.abs(values)) * spec.xp.sqrt(noise) + noise


def eigh_error(spec: ArraySpec, values: Array) -> Array:
    return EIGH_ERROR * spec.eps * values[..., :1]


def measured_eigh_errors(spec: ArraySpec, matrix: Array, eigen: Eigen) -> Array:
    """Return the errors of `eigh`, measured from the residual VAVᵀ - diag(values).

    The residual is weighted as in the whitened matrix, so the errors also cover
    correlations between the scores.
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
    """Return the smallest variance that an SVD of the data can tell from zero."""
    return (SVD_ERROR * eps) ** 2 * values[..., :1] * spec.xp.ones_like(values)


def one_pass_error(d: int) -> float:
    """Return `PRODUCT_ERROR` for products that no second pass will check.

    It also covers a cluster of equal variances, whose errors add up as √d.
    """
    return PRODUCT_ERROR * (1 + math.sqrt(d) / 64)


def kept_errors(spec: ArraySpec, values: Array, errors: Array, k: int) -> Array:
    """Return the errors of the first k values.

    They allow for a later value that, within its error, may really be the larger one.
    """
    if k == values.shape[-1]:
        return errors
    rival = spec.row_max(values[..., k:] + errors[..., k:])
    return spec.xp.maximum(errors[..., :k], rival - values[..., :k])


def is_safely_accurate(values: Array, errors: Array, bits: int) -> Array:
    """Say which estimated errors are within half of the promise, to leave a margin."""
    return errors <= PROMISES[bits].tolerance / 2 * values


def may_break_promise(values: Array, errors: Array, bits: int) -> Array:
    """Say which variances may be in the promised range, yet have too large an error."""
    promise = PROMISES[bits]
    smallest = promise.smallest_variance * values[..., :1]
    return (errors > promise.tolerance * values) & (values + errors > smallest)


def eigenpairs_with_errors(
    spec: ArraySpec, matrix: Array, eps: float
) -> tuple[Eigen, Array]:
    """Decompose a matrix whose products had precision `eps`."""
    eigen = eigenpairs(spec, matrix)
    errors = product_errors(spec, matrix, eigen, eps) + eigh_error(spec, eigen.values)
    return eigen, errors


def eigenpairs_of_rows(spec: ArraySpec, z: Array) -> tuple[Eigen, Array]:
    """Return the eigenpairs of `z.mT @ z` and their errors, by the smaller product."""
    is_tall = z.shape[-2] >= z.shape[-1]
    matrix = z.mT @ z if is_tall else z @ z.mT
    # A tracer cannot be moved to the host.
    there = spec if spec.is_traced(z) else spec.factorization
    eigen, errors = eigenpairs_with_errors(there, there.asarray(matrix), spec.eps)
    values, vectors, errors = map(spec.asarray, (eigen.values, eigen.vectors, errors))
    vectors = vectors if is_tall else unit_rows(spec, vectors @ z)
    return Eigen(values=values, vectors=vectors), errors
