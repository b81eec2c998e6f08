"""Complex numbers as pairs of real ones, so that the real fit serves complex data.

A row of d complex numbers is read as 2d real ones: real part, imaginary part, and so on.
Complex PCA is then the real PCA of those rows together with their *rotations*, which are
the same rows times i. Each complex component v appears as two real ones, v and iv, of equal
variance. A row's scores on them are the real and imaginary parts of its score on v.

So a fit's arrays stay in that *real form*, and projecting needs nothing new.
"""

from .._backends import Array, ArraySpec


def rotated(spec: ArraySpec, rows: Array) -> Array:
    """Multiply by i."""
    return _interleaved(spec, -rows[..., 1::2], rows[..., ::2])


def with_rotations(spec: ArraySpec, rows: Array) -> Array:
    """Follow each row with its rotation."""
    *stack, n, d = rows.shape
    both = spec.xp.stack([rows, rotated(spec, rows)], axis=-2)
    return spec.xp.reshape(both, (*stack, 2 * n, d))


def folded(spec: ArraySpec, covariance: Array) -> Array:
    """Add to the covariance of some rows that of their rotations."""
    return covariance + rotated(spec, rotated(spec, covariance).mT).mT


def complex_covariance(spec: ArraySpec, covariance: Array) -> Array:
    """Return the pairs of the means of zᵢ conj(zⱼ), from the covariance of the parts."""
    rows = folded(spec, covariance)[..., ::2, :]
    return _interleaved(spec, rows[..., ::2], -rows[..., 1::2])


def folded_product(spec: ArraySpec, images: Array) -> Array:
    """Return rows times the `folded` covariance.

    `images` is `with_rotations` of those rows, times the covariance before folding.
    """
    return images[::2, :] - rotated(spec, images[1::2, :])


def twice(spec: ArraySpec, x: Array) -> Array:
    return _interleaved(spec, x, x)


def pair_sums(spec: ArraySpec, x: Array) -> Array:
    """Give both entries of each pair their sum."""
    return twice(spec, x[..., ::2] + x[..., 1::2])


def pair_lengths(spec: ArraySpec, x: Array) -> Array:
    """Give both entries of each pair its absolute value as a complex number."""
    return twice(spec, spec.xp.hypot(x[..., ::2], x[..., 1::2]))


def both_parts(indices: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(2 * i + part for i in indices for part in (0, 1))


def one_of_each_pair(spec: ArraySpec, vectors: Array) -> Array:
    """Turn 2k real eigenvectors, in order, into k that are orthonormal as complex rows.

    Where variances tie, a solver may return any basis of their span, so taking every second
    vector would be wrong. The result is the leading right singular vectors of the complex
    rows. The rows get weights that decrease from pair to pair, which keeps their order
    without relying on the accuracy of small variances.
    """
    xp, k = spec.xp, vectors.shape[-2] // 2
    falling = 2 - xp.arange(k, dtype=spec.dtype, device=spec.device) / k
    rows = vectors * xp.sqrt(twice(spec, falling))[:, None]
    turned = rotated(spec, rows)
    gram = spec.as_complex(_interleaved(spec, rows @ rows.mT, rows @ turned.mT))
    values, left = spec.descending_eigh(gram)
    left = spec.as_real(left[..., :k, :]) / xp.sqrt(values[..., :k, None])
    return left[..., ::2] @ rows - left[..., 1::2] @ turned


def _interleaved(spec: ArraySpec, even: Array, odd: Array) -> Array:
    shape = *even.shape[:-1], 2 * even.shape[-1]
    return spec.xp.reshape(spec.xp.stack([even, odd], axis=-1), shape)
