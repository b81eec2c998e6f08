"""The moments of each column's observed entries."""

from dataclasses import dataclass
from functools import partial

from ..._backends import HOST, Array, NDArray
from ..._backends.sums import add_up
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor
from ..._core.moments import Moments, RowCounts
from ..._data import DataMatrix
from ..._data.filled import observed_blocks


@dataclass(frozen=True, kw_only=True)
class Columns:
    means: NDArray
    variances: NDArray
    observed: NDArray  # the weight of the rows that have a value
    missing: NDArray  # and of those that have none

    @property
    def weight(self) -> float:
        return float((self.observed + self.missing).max())

    def moments(self) -> Moments:
        """Return them as if every row were complete."""
        weight = self.weight
        return Moments(
            counts=RowCounts(weight=weight, nonzero=round(weight), effective=weight),
            origin=self.means,
            offset=0 * self.means,
            covariance=self.variances,
            eps=HOST.eps,
        )


def observed_columns(data: DataMatrix) -> Columns:
    means = HOST.zeros(data.d)
    for _ in range(2):  # measured about the first mean, the second is exact
        totals = data.total(partial(_observed_sums, means))
        observed, sums, squares, missing = map(HOST.asarray, totals)
        offset = sums / safe_divisor(HOST, observed)
        means = means + offset
        variances = squares / safe_divisor(HOST, observed) - offset**2
    if not HOST.xp.isfinite(variances).all():
        raise ValueError("X has infinity, or values too large to square. Mask them.")
    return Columns(means=means, variances=variances, observed=observed, missing=missing)


def _observed_sums(shift: Array, data: DataMatrix) -> list[Array]:
    def terms(z: Array, seen: Array, w: Array) -> list[Array]:
        return [(w.T @ y)[0, :] for y in (seen, z, z * z, 1 - seen)]

    blocks = observed_blocks(data, Centring(shift=shift))
    return add_up(data.spec, (terms(*block) for block in blocks))
