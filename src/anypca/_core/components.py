"""The rules that turn eigenpairs into one answer, whichever route or solver found them.

A component is *null* if its variance is only rounding error. Its variance becomes zero and
its direction comes from a fixed seed. Then each component's largest entry is made positive.
"""

from dataclasses import dataclass

from .._backends import HOST, Array, ArraySpec, NDArray, noise
from . import pairs
from .eigen import orthonormal

# An unusual seed. With a common one, a user's random data could equal the null directions.
_NULL_SEED = 0x5EED_F111
# Entries of a component are tied if their relative difference is below this margin. It is
# the usual rounding error of a fit, keyed by the bits of its float type.
_TIE_MARGIN = {32: 2e-5, 64: 1e-9}
# The rounding error grows once the eigengap is below this fraction of the variance.
_CLOSE_EIGENGAP = 0.1
# The tie margin grows with that error, by up to this factor.
_MAX_MARGIN_GROWTH = 50
WIDEST_MARGIN = {bits: x * _MAX_MARGIN_GROWTH for bits, x in _TIE_MARGIN.items()}
# For "kaiser", a variance must exceed the mean variance by this factor. Otherwise rounding
# error would decide ties.
_ABOVE_MEAN = 1 + 1e-6


def without_null_variances(
    spec: ArraySpec, values: Array, errors: Array, rank: Array
) -> Array:
    """Zero the values that are past the rank, or no larger than the smallest error."""
    xp = spec.xp
    index = xp.arange(values.shape[-1], dtype=spec.dtype, device=spec.device)
    above_errors = values > spec.row_min(errors)
    return xp.where(above_errors & (index < rank), values, 0.0)


def with_null_directions(
    spec: ArraySpec, vectors: Array, is_null: Array, n_null: int
) -> Array:
    """Replace the null rows, which are among the last `n_null`, by seeded random ones.

    Any directions would do. Choosing the same ones makes every solver give one answer.
    """
    xp, k, d = spec.xp, int(vectors.shape[-2]), int(vectors.shape[-1])
    filler = noise(spec, _NULL_SEED, slice(k - n_null, k), d)
    filler = xp.concat([spec.zeros(k - n_null, d), filler])
    return xp.where(is_null[..., None], filler, vectors)


def orthonormal_within(
    spec: ArraySpec, vectors: Array, in_use: Array | None, *, nearly: bool = False
) -> Array:
    """Make rows orthonormal, and exactly zero in the columns where `in_use` is 0."""
    if in_use is None:
        return orthonormal(spec, vectors, nearly=nearly)
    in_use = in_use[..., None, :]
    return orthonormal(spec, vectors * in_use, nearly=nearly) * in_use


def with_null_rows(
    spec: ArraySpec,
    vectors: Array,
    k: int,
    in_use: Array | None,
    is_null: Array | None = None,
) -> Array:
    """Extend orthonormal rows to k rows, or replace the last ones where `is_null`.

    The result is that of `with_null_directions` and `orthonormal_within`, for less work.
    """
    xp, d = spec.xp, vectors.shape[-1]
    known = vectors.shape[-2] if is_null is None else k - is_null.shape[-1]
    filler = noise(spec, _NULL_SEED, slice(known, k), d)
    if is_null is not None:
        filler = xp.where(is_null[..., None], filler, vectors[..., known:, :])
        vectors = vectors[..., :known, :]
    for _ in range(2):  # the second round removes what rounding left in the first
        filler = filler if in_use is None else filler * in_use
        filler = filler - (filler @ vectors.mT) @ vectors
    return xp.concat([vectors, orthonormal_within(spec, filler, in_use)], axis=-2)


def spans_all_rows(
    *, k: Array, dimension: int, n_samples: Array, discarded: Array
) -> Array:
    """Say whether all components were kept, although there are fewer than features.

    ZCA with a `whiten_eps` then whitens the directions outside them too. All but the
    `dimension` may be arrays with a value for each matrix.
    """
    return (n_samples < k + 1) & (discarded == 0) & (k < dimension)


@dataclass(frozen=True, kw_only=True)
class SignMargins:
    """How far below a component's largest entry another may be, relatively, and tie.

    Mirrored data gives *odd* components, whose entries come in pairs of opposite sign. A
    tie is certain in those, so their margin also covers the solver's own error. In other
    components a near tie is a coincidence, and the larger entry decides the sign.
    """

    usual: Array  # (..., k)
    if_odd: Array | None = None  # None if it is no wider than `usual`


def sign_margins(
    spec: ArraySpec, values: Array, errors: Array, bits: int
) -> SignMargins:
    """Return the margins of the components that have these `errors` in their variances."""
    xp, k = spec.xp, errors.shape[-1]
    eigengaps, kept = _eigengaps(spec, values, k), values[..., :k]
    growth = xp.maximum(_CLOSE_EIGENGAP * kept / eigengaps, 1.0)
    usual = _TIE_MARGIN[bits] * xp.minimum(growth, _MAX_MARGIN_GROWTH)
    if bits == 64:
        return SignMargins(usual=usual)
    # An error in the matrix turns an eigenvector by about that error over its eigengap.
    angles = xp.minimum(errors, kept) / eigengaps
    angles = xp.minimum(angles, WIDEST_MARGIN[bits])
    return SignMargins(usual=usual, if_odd=xp.maximum(angles, usual))


def with_signs(spec: ArraySpec, vectors: Array, margins: SignMargins) -> Array:
    """Flip rows so that each one's largest entry is positive; of tied ones, the first.

    A complex row is multiplied by a phase that also makes that entry real.
    """
    xp, margin = spec.xp, margins.usual
    sizes = xp.abs(vectors)
    if margins.if_odd is not None:
        imbalance = xp.sum(vectors * sizes, axis=-1)
        margin = xp.where(xp.abs(imbalance) <= margins.if_odd, margins.if_odd, margin)
    largest = spec.row_max(sizes)
    deciding = spec.first_where(vectors, sizes >= (1 - margin[..., None]) * largest)
    return vectors / (deciding / xp.abs(deciding))


def in_pairs(spec: ArraySpec, vectors: Array, margins: SignMargins) -> Array:
    """Turn 2k real eigenvectors into the real form of k complex components.

    `margins` has one value for each complex component.
    """
    rows = spec.as_complex(pairs.one_of_each_pair(spec, vectors))
    return pairs.with_rotations(spec, spec.as_real(with_signs(spec, rows, margins)))


def _eigengaps(spec: ArraySpec, values: Array, k: int) -> Array:
    """Return the distance from each of the first k values to its nearest neighbour."""
    xp, first = spec.xp, values[..., :1]
    inner = values[..., : min(k + 1, values.shape[-1])]
    edges = xp.concat([2 * first, inner, 0 * first], axis=-1)
    steps = edges[..., :-1] - edges[..., 1:]
    return xp.minimum(steps[..., :k], steps[..., 1 : k + 1]) + spec.tiny


def count_by_rule(values: NDArray, asked: object, total: Array, d: int) -> Array:
    """Return how many of d variances a fraction or "kaiser" keeps, given the first few.

    A fraction that these do not reach gets one more than there are. The result has the
    shape (..., 1).
    """
    if isinstance(asked, float):
        return 1 + HOST.row_sum(values.cumsum(axis=-1) <= asked * total)
    return HOST.xp.maximum(1, HOST.row_sum(values > _ABOVE_MEAN * total / d))
