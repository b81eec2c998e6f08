"""Small dense factorisations, on one matrix or a stack. Vectors are rows."""

from typing import NamedTuple

from ._backend import Array, Place, noise, place_of, svd

# Not one that users pick, or their random data could repeat the filler.
_FILLER_SEED = 0x5EED_F111
# Close variances widen the margin of a tie by at most this factor.
_MOST_TIES = 50


class Eigen(NamedTuple):
    values: Array  # (..., k), falling
    vectors: Array  # (..., k, size)

    def leading(self, k: int) -> "Eigen":
        k = min(k, self.values.shape[-1])
        return Eigen(self.values[..., :k], self.vectors[..., :k, :])


def transpose(place: Place, x: Array) -> Array:
    return place.xp.matrix_transpose(x)


def eigh(wide: Place, matrix: Array) -> Eigen:
    """Return every eigenpair of a symmetric matrix, largest first."""
    xp = wide.xp
    values, vectors = xp.linalg.eigh(matrix)
    order = xp.argsort(-values, axis=-1, stable=True)  # the standard promises no order
    vectors = transpose(wide, vectors)
    if matrix.ndim == 2:
        return Eigen(xp.take(values, order), xp.take(vectors, order, axis=0))
    order_rows = xp.broadcast_to(order[..., None], vectors.shape)
    return Eigen(
        xp.take_along_axis(values, order, axis=-1),
        xp.take_along_axis(vectors, order_rows, axis=-2),
    )


def squared_svd(wide: Place, factor: Array) -> Eigen:
    """Return the eigenpairs of `factor.mT @ factor` without forming it."""
    _, singular, vectors = svd(wide, factor)
    return Eigen(singular**2, vectors)


def graded_eigh(wide: Place, scatter: Array, basis: Array) -> Eigen:
    """Decompose a scatter taken in a basis of rough eigenvectors.

    Such a matrix is nearly diagonal, and each entry is accurate beside its own row
    and column. Scaling to a unit diagonal keeps that, where a plain `eigh` would
    blur every value by a rounding of the largest.
    """
    xp = wide.xp
    lengths = xp.sqrt(xp.linalg.diagonal(scatter))
    # A tiny square may have underflowed, and would then be too small for its own row.
    least = 1e-9 * xp.max(lengths, axis=-1, keepdims=True)
    lengths = nonzero(wide, xp.maximum(lengths, least))
    values, axes = eigh(wide, scatter / lengths[..., None] / lengths[..., None, :])
    roots = xp.sqrt(xp.maximum(values, xp.zeros_like(values)))
    values, rotation = squared_svd(
        wide, roots[..., None] * axes * lengths[..., None, :]
    )
    return Eigen(values, rotation @ basis)


def nonzero(place: Place, x: Array) -> Array:
    """Return `x` with 1 in place of 0, to divide by."""
    return place.xp.where(x > 0, x, place.xp.ones_like(x))


def orthonormal(wide: Place, vectors: Array, null: Array) -> Array:
    """Make rows orthonormal in order, filling the `null` ones from a fixed seed.

    Any directions would do for components of no variance. Choosing the same ones
    makes every solver give one answer.
    """
    xp, (k, d) = wide.xp, vectors.shape[-2:]
    missing = int(xp.max(xp.count_nonzero(null, axis=-1)))
    if missing:
        filler = noise(wide, _FILLER_SEED, slice(k - missing, k), d)
        filler = xp.concat([wide.zeros(k - missing, d), filler])
        vectors = xp.where(null[..., None], filler, vectors)
    overlap = vectors @ transpose(wide, vectors)
    lengths = nonzero(wide, xp.sqrt(xp.linalg.diagonal(overlap)))
    overlap = overlap / lengths[..., None] / lengths[..., None, :]
    if float(xp.max(xp.linalg.matrix_norm(overlap - wide.eye(k)))) < 0.75:
        # Nearly orthogonal rows make Cholesky safe, and it is several times faster.
        undo = xp.linalg.inv(xp.linalg.cholesky(overlap))
        return (undo / lengths[..., None, :]) @ vectors
    return transpose(wide, xp.linalg.qr(transpose(wide, vectors))[0])


def signs(vectors: Array, values: Array, bits: int) -> Array:
    """Return the factor, ±1, that makes each row's largest entry positive.

    Entries equal within the rounding of a `bits` fit are tied, and the first wins.
    That rounding grows as a row's value nears another of the `values` found.
    """
    place = place_of(vectors)
    xp, tie = place.xp, 1e-9 if bits == 64 else 2e-5
    most = xp.max(vectors, axis=-1, keepdims=True)
    lead = most + xp.min(vectors, axis=-1, keepdims=True)
    if xp.all(xp.abs(lead) > 2 * _MOST_TIES * tie * most):
        return xp.sign(lead)
    steps = [values[..., :1], values[..., :-1] - values[..., 1:], values[..., -1:]]
    gaps, k = xp.concat(steps, axis=-1), vectors.shape[-2]
    gap, own = xp.minimum(gaps[..., :k], gaps[..., 1 : k + 1]), values[..., :k]
    crowding = own / nonzero(place, xp.maximum(10 * gap, own / _MOST_TIES))
    margin = tie * xp.maximum(crowding, xp.ones_like(own))[..., None]
    size = xp.abs(vectors)
    tied = size >= (1 - margin) * xp.max(size, axis=-1, keepdims=True)
    first = xp.argmax(xp.astype(tied, xp.int8), axis=-1, keepdims=True)
    return xp.sign(xp.take_along_axis(vectors, first, axis=-1))
