"""The moments of each column's observed entries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ..._backends import HOST, Array, NDArray, Precision
from ..._backends.sums import add_up
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.weights import RowCounts
from ..._moments.moments import Moments
from .expected_rows import blocks_with_gaps, with_values


@dataclass(frozen=True, kw_only=True)
class Columns:
    means: NDArray
    variances: NDArray
    missing: NDArray  # for each column, the total weight of the rows that have no value
    n_observed: NDArray  # how many rows of any weight have one
    counts: RowCounts  # of the rows that have any value
    n_with_gaps: int
    precision: Precision

    @property
    def varies(self) -> NDArray:
        found: NDArray = self.variances > (HOST.eps * self.means) ** 2
        return found

    def moments(self) -> Moments:
        """Return the moments as if every row were complete."""
        return Moments(
            counts=self.counts,
            origin=self.means,
            offset=0 * self.means,
            covariance=self.variances,
            eps=HOST.eps,
            precision=self.precision,
        )


def observed_columns(data: DataMatrix) -> Columns:
    missing, n_missing, n_with_gaps = map(HOST.asarray, data.total(_gaps))
    means = HOST.zeros(data.d)
    # The second round is centred on the first round's mean, which makes it accurate.
    for _ in range(2):
        # Round the means to the type in which they are subtracted.
        means = HOST.asarray(data.spec.accumulation.asarray(means))
        found = data.over_pieces(partial(_sums, means), _added)
        assert found is not None
        counts, squares, sums = found
        n_observed = (counts.nonzero if counts else 0) - n_missing
        weight = counts.weight if counts else 0
        observed = safe_divisor(HOST, (weight - missing) * (n_observed > 0))
        offset = sums / observed
        means, variances = means + offset, squares / observed - offset**2
    if not HOST.xp.isfinite(variances).all():
        raise ValueError("X has infinity, or values too large to square. Mask them.")
    return Columns(
        means=means,
        variances=variances,
        missing=missing,
        n_observed=n_observed,
        counts=counts or RowCounts.unweighted(0),
        n_with_gaps=round(n_with_gaps.item()),
        precision=data.precision,
    )


def _gaps(data: DataMatrix) -> list[Array]:
    spec = data.spec.accumulation

    def terms() -> Iterator[list[Array]]:
        yield [spec.zeros(data.d), spec.zeros(data.d), spec.zeros(1)]
        for block in blocks_with_gaps(data, spec.ones(data.d)):
            missing, w = spec.asarray(spec.xp.isnan(block.x)), block.weights.mT
            counted = spec.asarray(w > 0)
            sums = [(each @ missing)[0, :] for each in (w, counted)]
            yield [*sums, (counted @ spec.asarray(block.has_gap))[0, :]]

    return add_up(spec, terms())


_Sums = tuple[RowCounts | None, NDArray, NDArray]  # and the squares, and the values


def _sums(shift: NDArray, data: DataMatrix) -> _Sums:
    """A missing value is taken to equal the shift, so that it adds nothing."""
    spec = data.spec.accumulation
    rows = with_values(shift, data.replace(spec=spec))
    if not rows.weights.counts.nonzero:
        return None, 0 * shift, 0 * shift
    rows = rows.replace(centring=Centring(shift=spec.asarray(shift)))
    squares, sums = (HOST.asarray(y) * rows.weights.largest for y in rows.squares(spec))
    return rows.weights.counts, squares, sums


def _added(a: _Sums, b: _Sums) -> _Sums:
    counts = a[0] + b[0] if a[0] and b[0] else a[0] or b[0]
    with HOST.exact():
        return counts, a[1] + b[1], a[2] + b[2]
