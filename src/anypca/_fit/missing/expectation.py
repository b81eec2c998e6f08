"""The E-step: the moments that the complete data is expected to have, given a Gaussian."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..._backends import HOST, Array, ArraySpec, lazy
from ..._backends.sums import add_up, inner
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.chunked import Chunked
from ..._data.weights import RowCounts
from ..._moments.merging import merged
from ..._moments.moments import Moments, Sums, moments_from_sums, unscaled
from ..._moments.passes import in_eigenbasis, moments_of
from ..._moments.scaling import column_scaling
from ..._options import Options
from ..._solvers.operator import CovarianceOperator
from .expected_rows import filled_blocks, with_values
from .gaussian import Frame, Gaussian

_CENTRED = Options(n_components=None, center=True, standardize=False, ddof=0)


@dataclass(frozen=True, kw_only=True)
class Complete:
    """The rows with no missing value, which no step of EM changes."""

    rows: DataMatrix
    moments: Moments

    @lazy
    def _operator(self) -> tuple[CovarianceOperator, float]:
        rows, moments = self.rows, self.moments
        if isinstance(rows, Chunked):
            rows = rows.with_counts(moments.counts.nonzero, moments.counts)
        scaling = column_scaling(moments, _CENTRED, 0.0)
        total = HOST.asarray(moments.spec.row_sum(scaling.variances))
        rows = rows.replace(spec=rows.spec.accumulation)
        return CovarianceOperator(rows, scaling, total, 0.0), total.item() or 1.0

    def times(self, block: Array) -> Array:
        """Multiply rows by the covariance."""
        operator, trace = self._operator
        return self.moments.spec.asarray(operator(operator.spec.asarray(block))) * trace


@dataclass(frozen=True, kw_only=True)
class Expectation:
    data: DataMatrix
    gaussian: Gaussian
    complete: Complete | None
    moments: Moments
    missing: Array  # the share of each column's weight that is missing

    def offset(self) -> Array:
        """Return the mean, in the units of the frame."""
        return (
            _from_shift(self.moments, self.gaussian.frame)
            / self.gaussian.frame.deviations
        )

    def variances(self) -> Array:
        frame = self.gaussian.frame
        return self.moments.variances * frame.used / frame.deviations / frame.deviations

    def times(self, block: Array) -> Array:
        """Multiply rows by the expected covariance."""
        gaussian, weight = self.gaussian, self.moments.weight
        float64, frame = gaussian.spec, gaussian.frame

        def of_mean(moments: Moments) -> Array:
            offset = _from_shift(moments, frame)
            return (block @ offset)[:, None] * offset

        inverse = frame.used / safe_divisor(float64, gaussian.gains)
        (image,) = self.data.total(partial(_scatter_times, gaussian, block * inverse))
        image = float64.asarray(image) * (inverse / weight)
        if complete := self.complete:
            about_shift = complete.times(block) + of_mean(complete.moments)
            image += complete.moments.weight / weight * about_shift
        return image - of_mean(self.moments) + block * _noise(gaussian, self.missing)


def of_complete_rows(
    data: DataMatrix, frame: Frame, *, covariance: bool
) -> Complete | None:
    rows = data.prepared(partial(with_values, frame.shift, used=frame.used))
    each: Any = partial(_moments_if_any, covariance)  # which may give None
    if (moments := rows.over_pieces(each, _merged)) is None:
        return None
    return Complete(rows=rows, moments=moments.to(data.spec))


def expectation(
    data: DataMatrix, gaussian: Gaussian, complete: Complete | None, *, covariance: bool
) -> Expectation:
    float64 = gaussian.spec
    totals = data.total(partial(_sums_of_gaps, gaussian, covariance))
    products, rows, missing, counts = map(float64.asarray, totals)
    weight, nonzero = HOST.asarray(counts).tolist()
    gains = safe_divisor(float64, gaussian.gains)
    sums = Sums(
        products=products,
        rows=rows,
        weights=weight,
        centring=Centring(shift=gaussian.frame.shift, inv_scale=gains),
        eps=data.spec.accumulation.eps,
    )
    counts = RowCounts(weight=weight, nonzero=round(nonzero), effective=nonzero)
    with_gaps = moments_from_sums(float64, sums, counts, data.precision)
    moments = merged(complete.moments if complete else None, unscaled(with_gaps))
    missing = missing / moments.weight
    noise = _noise(gaussian, missing)
    noise = noise * float64.eye(data.d) if covariance else noise
    return Expectation(
        data=data,
        gaussian=gaussian,
        complete=complete,
        moments=replace(moments, covariance=moments.covariance + noise),
        missing=missing,
    )


def _from_shift(moments: Moments, frame: Frame) -> Array:
    return ((moments.origin - frame.shift) + moments.offset) * frame.used


def _noise(gaussian: Gaussian, missing: Array) -> Array:
    """Return what the noise in the missing values adds to each variance."""
    return missing * gaussian.noises * gaussian.frame.deviations**2


def _moments_if_any(covariance: bool, rows: DataMatrix) -> Moments | None:
    if not rows.weights.counts.nonzero:
        return None
    moments = moments_of(rows, covariance=covariance)
    if covariance and rows.spec.accumulation.bits == 32:
        moments = in_eigenbasis(rows, moments)
    return unscaled(moments)


def _merged(a: Moments, b: Moments) -> Moments:
    with a.spec.exact():
        return merged(a, b)


def _sums_of_gaps(
    gaussian: Gaussian, covariance: bool, data: DataMatrix
) -> list[Array]:
    spec, d = data.spec.accumulation, data.d
    xp, loadings = spec.xp, gaussian.factors(spec).loadings

    def products(y: Array) -> Array:
        return inner(spec, y, y) if covariance else xp.sum(y * y, axis=0)

    def terms() -> Iterator[list[Array]]:
        none = spec.zeros(d, d) if covariance else spec.zeros(d)
        yield [none, spec.zeros(d), spec.zeros(d), spec.zeros(2)]
        for block in filled_blocks(data, gaussian):
            w = block.weights[:, 0]
            counts = xp.stack([xp.sum(w), xp.sum(xp.ones_like(w))])
            second = products(block.filled * block.weights**0.5)
            yield [second, w @ block.filled, w @ block.missing, counts]
            for rows in block.uncertainty(spec, loadings):
                yield [products(rows)]

    return add_up(spec, terms())


def _scatter_times(gaussian: Gaussian, v: Array, data: DataMatrix) -> list[Array]:
    spec: ArraySpec = data.spec.accumulation
    v, loadings = spec.asarray(v), gaussian.factors(spec).loadings

    def terms() -> Iterator[list[Array]]:
        yield [spec.zeros(*v.shape)]
        for block in filled_blocks(data, gaussian):
            yield [(v @ block.filled.mT * block.weights.mT) @ block.filled]
            for rows in block.uncertainty(spec, loadings):
                yield [(v @ rows.mT) @ rows]

    return add_up(spec, terms())
