"""Eigendecompositions, and the small pieces of linear algebra around them."""

from dataclasses import dataclass

from .._backends import Array, ArraySpec

# `graded_root` treats each column as at least this fraction of the longest. The squared
# length of a shorter column may have underflowed, and would then be too small for the other
# entries in its row.
_SHORTEST_COLUMN = 1e-9
# An SVD can move any singular value by about 64 eps times the largest, and does so where
# values are tied. That matters for a float64 value between these two fractions of the
# largest: a larger one keeps enough digits, and a smaller one is null.
_BLURRED = 1e-13, 1e-5
# Singular values below this fraction of the largest are then computed again. It is near the
# middle of the promised range, so that the values on both sides keep spare digits.
_SMALL = 1e-3


@dataclass(frozen=True, kw_only=True)
class Eigen:
    values: Array  # (..., k), in descending order
    vectors: Array  # (..., k, d)

    def leading(self, k: int) -> "Eigen":
        k = min(k, self.values.shape[-1])
        return Eigen(values=self.values[..., :k], vectors=self.vectors[..., :k, :])


def eigenpairs(spec: ArraySpec, matrix: Array) -> Eigen:
    """Decompose a symmetric matrix, and sort the pairs."""
    values, vectors = spec.descending_eigh(matrix)
    return Eigen(values=values, vectors=vectors)


def eigenpairs_by_size(spec: ArraySpec, matrix: Array) -> Eigen:
    """Decompose with the largest columns first, which keeps small eigenvalues accurate."""
    xp, order = spec.xp, spec.xp.argsort(-spec.diagonal(matrix), stable=True)
    eigen = eigenpairs(spec, spec.take_rows(spec.take_rows(matrix, order).mT, order))
    vectors = spec.take_rows(eigen.vectors.mT, xp.argsort(order)).mT
    return Eigen(values=eigen.values, vectors=vectors)


def squared_svd(spec: ArraySpec, factor: Array, *, sharpen: bool) -> Eigen:
    """Return the eigenpairs of `factor.mT @ factor` without forming it.

    `sharpen` gives small values the digits that the promise for float64 results needs.
    """
    left, singular_values, vectors = spec.svd(factor)
    if sharpen and _may_be_blurred(spec, singular_values):
        singular_values = _sharpened(
            spec, left.mT @ (factor @ vectors.mT), singular_values
        )
    return Eigen(values=singular_values**2, vectors=vectors)


def _sharpened(spec: ArraySpec, rotated: Array, singular_values: Array) -> Array:
    """Compute the small singular values again, from their own block of UᵀAV alone.

    The error of the first SVD lies between that block and the large values, where it
    changes the result only by its square.
    """
    xp, count = spec.xp, singular_values.shape[-1]
    # A mask keeps the shapes fixed, as stacks and tracing need.
    is_small = singular_values < _SMALL * singular_values[..., :1]
    in_block = is_small[..., None] & is_small[..., None, :]
    small = xp.linalg.svdvals(xp.where(in_block, rotated, 0.0))
    both = xp.concat([xp.where(is_small, 0.0, singular_values), small], axis=-1)
    return -xp.sort(-both, axis=-1)[..., :count]


def _may_be_blurred(spec: ArraySpec, singular_values: Array) -> bool:
    if spec.is_traced(singular_values):
        return True
    low, high = (fraction * singular_values[..., :1] for fraction in _BLURRED)
    return bool(spec.xp.any((low < singular_values) & (singular_values < high)))


def graded_root(spec: ArraySpec, scatter: Array, null: float = 0.0) -> Array:
    """Return a matrix R such that RᵀR is the scatter matrix.

    Each entry of a scatter matrix is accurate relative to its own row and column. Scaling
    to a unit diagonal keeps that accuracy, whereas a plain `eigh` would give every value
    the rounding error of the largest. At that scale, values up to `null` count as zero.
    """
    xp = spec.xp
    lengths = xp.sqrt(xp.linalg.diagonal(scatter))
    shortest = _SHORTEST_COLUMN * spec.row_max(lengths)
    lengths = safe_divisor(spec, xp.maximum(lengths, shortest))[..., None, :]
    eigen = eigenpairs(spec, scatter / lengths.mT / lengths)
    roots = xp.sqrt(xp.where(eigen.values > null, eigen.values, 0.0))
    return roots[..., None] * eigen.vectors * lengths


def orthonormal(spec: ArraySpec, vectors: Array, *, nearly: bool = False) -> Array:
    """Make rows orthonormal in order. If they `nearly` are, Cholesky is quicker than QR."""
    linalg = spec.xp.linalg
    if nearly:
        return linalg.inv(linalg.cholesky(vectors @ vectors.mT)) @ vectors
    q, _ = linalg.qr(vectors.mT)
    return q.mT


def cholesky(spec: ArraySpec, matrix: Array) -> Array | None:
    """Return the lower factor, or None if the matrix is not positive definite."""
    try:
        factor = spec.xp.linalg.cholesky(matrix)
    except Exception as error:
        if not type(error).__name__.endswith("LinAlgError"):
            raise
        return None
    return factor if spec.xp.all(spec.diagonal(factor) > 0) else None  # JAX gives NaN


def unit_rows(spec: ArraySpec, x: Array) -> Array:
    lengths = spec.xp.linalg.vector_norm(x, axis=-1, keepdims=True)
    return x / safe_divisor(spec, lengths)


def safe_divisor(spec: ArraySpec, x: Array) -> Array:
    """Return `x` with 1 in place of anything that is not positive."""
    return spec.xp.where(x > 0, x, 1.0)


def padded(spec: ArraySpec, x: Array, length: int, axis: int) -> Array:
    """Append zeros along an axis until it has at least this length."""
    if x.shape[axis] >= length:
        return x
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return spec.xp.concat([x, spec.zeros(*shape)], axis=axis)
