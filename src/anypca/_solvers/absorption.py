"""What a few huge rows cost a float32 product.

Once a huge product is in a sum, the small ones that follow it round to nothing. The later
variances then all lose the same share. Unlike ordinary rounding, that loss adds up across
the columns, and one outlier among a million rows can make it 3e-4.
"""

from dataclasses import dataclass

from .._backends import HOST, Array, ArraySpec, NDArray, highest

np, _EPS = HOST.xp, HOST.single.eps

# The loss from each entry, in roundings of the huge rows' share of that entry.
ABSORPTION_ERROR = 16
# Probes see a loss on the diagonal in an eighth of their entries, so at a third its size.
_DIAGONAL_OVER_TYPICAL = 3
# A bound below this share of each variance is not worth making tighter.
_NEGLIGIBLE = 5e-6


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """A matrix of float32 products, and its eigenvectors."""

    terms: int  # in each sum
    diagonal: Array
    vectors: Array
    entry_errors: Array | None = None  # typical ones, if they were measured


def absorption_errors(
    spec: ArraySpec, exposure: Exposure, values: NDArray, total: NDArray, needed: int
) -> Array:
    """Estimate the loss from each eigenvalue. The values and the result are on the host."""
    later = total - values.cumsum(axis=-1) + values
    if values.shape[-1] > (half := exposure.diagonal.shape[-1] // 2):
        # Huge rows that span more directions than that leave nothing that could be trusted.
        later = np.maximum(later, later[..., half, None])
    later = np.maximum(later, _EPS * total + HOST.tiny)

    def shares(reach: NDArray, loss: NDArray) -> Array:
        # Nothing is lost unless the later variances are small beside the rounding of a sum.
        possible = np.minimum(reach / later * (_EPS * exposure.terms / 2), 1.0)
        return loss / later * possible

    # No vector reaches more than the total. That bound spares a device a transfer.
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
    """Return the variance along each vector, if columns with these all added up."""
    xp = spec.xp
    sums = xp.abs(vectors) @ xp.sqrt(xp.abs(variances))[..., None]
    return HOST.asarray(sums[..., 0]) ** 2
