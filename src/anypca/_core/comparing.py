"""The linear algebra of comparing two subspaces, or two Gaussians."""

from .._backends import HOST, Array, ArraySpec
from . import accuracy
from .eigen import cholesky, graded_root, orthonormal


def angles_between(float64: ArraySpec, a: Array, b: Array) -> Array:
    """Return the principal angles of two sets of orthonormal rows, from the smallest up."""
    xp = float64.xp
    a, b = (a, b) if a.shape[-2] <= b.shape[-2] else (b, a)
    # Rows that were rounded to float32 are orthonormal only to its precision.
    a, b = (orthonormal(float64, rows) for rows in (a, b))
    overlaps = a @ b.mT
    # Cosines alone would lose the small angles, and sines those near a right angle.
    cosines, sines = map(xp.linalg.svdvals, (overlaps, a - overlaps @ b))
    return xp.atan2(xp.sort(sines, axis=-1), cosines)


def root_of(float64: ArraySpec, covariance: Array, bits: int) -> Array:
    """Return R such that RᵀR is the covariance of data that has `bits` bits."""
    xp, variances = float64.xp, float64.diagonal(covariance)
    rounding = accuracy.one_pass_error(covariance.shape[-1]) * float64.eps
    # Cholesky is far quicker than `eigh`, but needs some variance in every direction. This
    # much is less than rounding to float32 adds, and constant columns lose theirs again.
    lift = xp.where(variances > 0, variances * (rounding if bits == 32 else 0.0), 1.0)
    factor = cholesky(float64, covariance + lift * float64.eye(lift.shape[-1]))
    if factor is None:
        return graded_root(float64, covariance, rounding)
    return factor.mT * float64.asarray(variances > 0)


def between_roots(float64: ArraySpec, a: Array, b: Array, tolerance: float) -> float:
    """Return the trace of A + B - 2 (AB)^½, from roots for which A + B has a trace of 1."""
    product, linalg, np = a @ b.mT, float64.xp.linalg, HOST.xp
    product = product if product.shape[0] <= product.shape[1] else product.mT
    # Squaring is quicker than an SVD, but blurs the small singular values.
    squares = np.maximum(HOST.asarray(linalg.eigvalsh(product @ product.mT)), 0.0)
    blurred = squares + accuracy.EIGH_ERROR * float64.eps * squares.max()
    distance = 1 - 2 * float(np.sqrt(squares).sum())
    if 2 * (np.sqrt(blurred) - np.sqrt(squares)).sum() > tolerance * distance:
        distance = 1 - 2 * float(float64.xp.sum(linalg.svdvals(product)))
    return max(distance, 0.0)
