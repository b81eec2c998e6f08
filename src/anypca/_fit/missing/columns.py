"""The moments of each column's observed entries."""

from dataclasses import dataclass
from functools import partial

from ..._backends import HOST, Array, NDArray, Precision
from ..._backends.sums import add_up
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.filled import observed_blocks
from ..._data.weights import RowCounts
from ..._moments.moments import Moments


@dataclass(frozen=True, kw_only=True)
class Columns:
    means: NDArray
    variances: NDArray
    observed: NDArray  # for each column, the total weight of the rows that have a value
    missing: NDArray  # the total weight of the rows that have no value
    n_rows: int  # the number of rows that have any weight
    n_observed: NDArray  # for each column, how many of those rows have a value
    precision: Precision

    @property
    def weight(self) -> float:
        return float((self.observed + self.missing).max())

    def moments(self) -> Moments:
        """Return the moments as if every row were complete."""
        n = self.n_rows
        return Moments(
            counts=RowCounts(weight=self.weight, nonzero=n, effective=n),
            origin=self.means,
            offset=0 * self.means,
            covariance=self.variances,
            eps=HOST.eps,
            precision=self.precision,
        )


def observed_columns(data: DataMatrix) -> Columns:
    means = HOST.zeros(data.d)
    # The second round is centred on the first round's mean, which makes it accurate.
    for _ in range(2):
        # Round the means to the type in which they are subtracted.
        means = HOST.asarray(data.spec.accumulation.asarray(means))
        totals = data.total(partial(_observed_sums, means))
        observed, sums, squares, missing, n_rows, n_observed = map(HOST.asarray, totals)
        offset = sums / safe_divisor(HOST, observed)
        means = means + offset
        variances = squares / safe_divisor(HOST, observed) - offset**2
    if not HOST.xp.isfinite(variances).all():
        raise ValueError("X has infinity, or values too large to square. Mask them.")
    return Columns(
        means=means,
        variances=variances,
        observed=observed,
        missing=missing,
        n_rows=round(n_rows.item()),
        n_observed=n_observed,
        precision=data.precision,
    )


def _observed_sums(shift: Array, data: DataMatrix) -> list[Array]:
    def terms(z: Array, seen: Array, w: Array) -> list[Array]:
        counted = data.spec.accumulation.asarray(w > 0)
        sums = [(w.T @ y)[0, :] for y in (seen, z, z * z, 1 - seen)]
        return [*sums, data.spec.xp.sum(counted, axis=0), (counted.T @ seen)[0, :]]

    blocks = observed_blocks(data, Centring(shift=shift))
    return add_up(data.spec, (terms(*block) for block in blocks))
