"""Estimate absorption: the error that a few huge rows cause in a float32 product.

Once a sum holds a huge term, the small terms that follow are rounded away, or *absorbed*.
The later variances then all lose the same fraction. Unlike ordinary rounding error, this
loss adds up across the columns, and one outlier among a million rows can make it 3e-4.
"""

from dataclasses import dataclass

from .._backends import HOST, Array, ArraySpec, NDArray, highest
from .._core.accuracy import ABSORPTION_ERROR

np, _EPS = HOST.xp, HOST.single.eps

# A loss on the diagonal affects an eighth of the probes' entries, so their root mean square
# shows about a third of its size.
_DIAGONAL_OVER_TYPICAL = 3
# A bound below this fraction of each variance is not worth making tighter.
_NEGLIGIBLE = 5e-6


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """What `absorption_errors` needs to know of a matrix of float32 products."""

    terms: int  # the number of terms in each entry's sum
    diagonal: Array
    vectors: Array
    entry_errors: Array | None = None  # the entries' typical errors, if measured


def absorption_errors(
    spec: ArraySpec, exposure: Exposure, values: NDArray, total: NDArray, needed: int
) -> Array:
    """Estimate the loss from each eigenvalue. The values and the result are on the host."""
    later = total - values.cumsum(axis=-1) + values
    if values.shape[-1] > (half := exposure.diagonal.shape[-1] // 2):
        # If huge rows spanned over half of the directions, no variance could be trusted. So
        # assume that they span at most half.
        later = np.maximum(later, later[..., half, None])
    later = np.maximum(later, _EPS * total + HOST.tiny)

    def shares(reach: NDArray, loss: NDArray) -> Array:
        # Terms are absorbed only if the later variances are small compared with the
        # rounding error of the sum.
        possible = np.minimum(reach / later * (_EPS * exposure.terms / 2), 1.0)
        return loss / later * possible

    # `_reach` never exceeds the total variance. Trying that bound first can save a device a
    # transfer.
    lost = shares(total, ABSORPTION_ERROR * _EPS * total)
    if highest(lost[..., :needed]) > _NEGLIGIBLE:
        reach = _reach(spec, exposure.vectors, exposure.diagonal)
        loss = ABSORPTION_ERROR * _EPS * reach
        if exposure.entry_errors is not None:
            loss = _DIAGONAL_OVER_TYPICAL * _reach(
                spec, exposure.vectors, exposure.entry_errors
            )
        lost = shares(reach, loss)
    return abs(values) * lost


def _reach(spec: ArraySpec, vectors: Array, variances: Array) -> Array:
    """Return the variance along each vector if the columns were perfectly correlated."""
    xp = spec.xp
    sums = xp.abs(vectors) @ xp.sqrt(xp.abs(variances))[..., None]
    return HOST.asarray(sums[..., 0]) ** 2
