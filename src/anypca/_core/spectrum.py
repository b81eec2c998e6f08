"""What is done to eigenpairs once they are found. Vectors are rows."""

from .._backends import Array, ArraySpec, noise
from .pca import Eigen, eigenpairs

# Not one that users pick, or their random data could repeat the filler.
_FILLER_SEED = 0x5EED_F111
# The margin of a tie, by bits, and the most that close variances widen it.
_TIE, _MOST_TIES = {32: 2e-5, 64: 1e-9}, 50


def leading(eigen: Eigen, k: int) -> Eigen:
    k = min(k, eigen.values.shape[-1])
    return Eigen(eigen.values[..., :k], eigen.vectors[..., :k, :])


def nonzero(spec: ArraySpec, x: Array) -> Array:
    """Return `x` with 1 in place of 0, to divide by."""
    return spec.xp.where(x > 0, x, 1.0)


def unit_rows(spec: ArraySpec, x: Array) -> Array:
    return x / nonzero(spec, spec.xp.linalg.vector_norm(x, axis=-1, keepdims=True))


def squared_svd(spec: ArraySpec, factor: Array) -> Eigen:
    """Return the eigenpairs of `factor.mT @ factor` without forming it."""
    _, singular, vectors = spec.svd(factor)
    return Eigen(singular**2, vectors)


def graded_eigenpairs(spec: ArraySpec, scatter: Array, basis: Array) -> Eigen:
    """Decompose a scatter taken in a basis of rough eigenvectors."""
    values, rotation = squared_svd(spec, graded_root(spec, scatter))
    return Eigen(values, rotation @ basis)


def graded_root(spec: ArraySpec, scatter: Array) -> Array:
    """Return R, with RᵀR the scatter.

    Each entry of a scatter is accurate beside its own row and column. Scaling to a
    unit diagonal keeps that, where a plain `eigh` would blur every value by a rounding
    of the largest.
    """
    xp = spec.xp
    lengths = xp.sqrt(xp.linalg.diagonal(scatter))
    # A tiny square may have underflowed, and would then be too small for its own row.
    least = 1e-9 * xp.max(lengths, axis=-1, keepdims=True)
    lengths = nonzero(spec, xp.maximum(lengths, least))[..., None, :]
    values, axes = eigenpairs(spec, scatter / lengths.mT / lengths)
    roots = xp.sqrt(xp.where(values > 0, values, 0.0))
    return roots[..., None] * axes * lengths


def filled(spec: ArraySpec, vectors: Array, null: Array, count: int) -> Array:
    """Replace the `null` rows, which are among the last `count`, from a fixed seed.

    Any directions would do for components of no variance. Choosing the same ones
    makes every solver give one answer.
    """
    xp, k, d = spec.xp, int(vectors.shape[-2]), int(vectors.shape[-1])
    filler = noise(spec, _FILLER_SEED, slice(k - count, k), d)
    filler = xp.concat([spec.zeros(k - count, d), filler])
    return xp.where(null[..., None], filler, vectors)


def orthonormal(spec: ArraySpec, vectors: Array, *, nearly: bool) -> Array:
    """Make rows orthonormal in order; Cholesky is quicker, if they `nearly` are."""
    linalg = spec.xp.linalg
    if nearly:
        return linalg.inv(linalg.cholesky(vectors @ vectors.mT)) @ vectors
    return linalg.qr(vectors.mT)[0].mT


def nearest_gaps(spec: ArraySpec, values: Array, k: int) -> Array:
    """Return the distance from each of the first k values to its nearest."""
    xp, first, m = spec.xp, values[..., :1], min(k + 1, values.shape[-1])
    edges = xp.concat([2 * first, values[..., :m], 0 * first], axis=-1)
    gaps = edges[..., :-1] - edges[..., 1:]
    return xp.minimum(gaps[..., :k], gaps[..., 1 : k + 1]) + spec.tiny


def tie_margins(spec: ArraySpec, values: Array, gaps: Array, bits: int) -> Array:
    """Return how near each component's entries must be to count as equal.

    That is the rounding of a `bits` fit, which grows as a value nears another.
    """
    xp = spec.xp
    crowding = xp.maximum(values[..., : gaps.shape[-1]] / (10 * gaps), 1.0)
    return _TIE[bits] * xp.minimum(crowding, _MOST_TIES)


def mixing(spec: ArraySpec, values: Array, gaps: Array, errors: Array) -> Array:
    """Return how far these errors of a float32 fit may have turned each vector."""
    xp = spec.xp
    angles = xp.minimum(errors, values[..., : gaps.shape[-1]]) / gaps
    return xp.minimum(angles, _TIE[32] * _MOST_TIES)


def odd(spec: ArraySpec, vectors: Array, within: Array) -> Array:
    """Say which unit rows have entries that cancel in pairs, as mirrored data gives."""
    skew = vectors[..., None, :] @ spec.xp.abs(vectors)[..., None]
    return spec.xp.abs(skew[..., 0, 0]) <= within


def signed(spec: ArraySpec, vectors: Array, near: Array) -> Array:
    """Flip rows so that each one's largest entry is positive.

    Entries of at least `near` times that size are tied, and the first wins.
    """
    xp, size = spec.xp, spec.xp.abs(vectors)
    tied = size >= near[..., None] * xp.max(size, axis=-1, keepdims=True)
    lead = spec.first_where(vectors, tied)
    return vectors * (lead / xp.abs(lead))
