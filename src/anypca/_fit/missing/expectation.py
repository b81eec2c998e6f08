"""The E-step: the moments that the complete data is expected to have, given a Gaussian."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._backends import HOST, Array, ArraySpec, spec_of
from ..._backends.sums import add_up, inner
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.filled import Filled, with_values
from ..._data.weights import RowCounts
from ..._moments.merging import merged
from ..._moments.moments import Moments, Sums, moments_from_sums, unscaled
from ..._moments.passes import in_eigenbasis, moments_of
from .expected_rows import filled_blocks, sorted_blocks
from .gaussian import Frame, Gaussian


@dataclass(frozen=True, kw_only=True)
class Expectation:
    gaussian: Gaussian
    moments: Moments  # without the noise of the missing values
    missing: Array  # the share of each column's weight that is missing

    @property
    def missing_share(self) -> float:
        """The fraction of the values that are missing, in the columns that are used."""
        used = self.gaussian.frame.used
        return float(self.missing @ used / (used @ used))

    def from_scaled(self, variances: Array) -> Array:
        """Take the columns' variances from the Gaussian's units to the data's."""
        gains = safe_divisor(self.gaussian.spec, self.gaussian.gains)
        return variances / gains / gains

    def noise(self) -> Array:
        """Return what the Gaussian's noise in the missing values adds to each variance."""
        return self.from_scaled(self.missing * self.gaussian.noise)

    def own_noise(self) -> Array:
        """Return `noise()`, capped for each column at what its observed values show.

        The model's noise is equal in all columns, so it would swamp a column in small
        units.
        """
        gaussian, float64 = self.gaussian, self.gaussian.spec
        explained = self.from_scaled(gaussian.excess @ gaussian.vectors**2)
        observed = float64.xp.maximum(self.moments.variances - explained, 0.0)
        observed = observed * self.missing / safe_divisor(float64, 1 - self.missing)
        return float64.xp.minimum(self.noise(), observed)


def of_complete_rows(
    data: DataMatrix, frame: Frame, *, covariance: bool
) -> Moments | None:
    """Return the moments of the rows with no missing value, which no EM step changes."""
    each: Any = partial(_of_complete_rows, frame, covariance)  # which may give None
    return data.over_pieces(each, _merged)


def expectation(
    data: DataMatrix, gaussian: Gaussian, complete: Moments | None, *, covariance: bool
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
        eps=float64.with_bits(gaussian.frame.bits).eps,
    )
    counts = RowCounts(weight=weight, nonzero=round(nonzero), effective=nonzero)
    with_gaps = moments_from_sums(float64, sums, counts, data.precision)
    moments = merged(complete, unscaled(with_gaps))
    return Expectation(
        gaussian=gaussian, moments=moments, missing=missing / moments.weight
    )


def covariance_times(
    data: DataMatrix, expected: Expectation, added: Array, block: Array
) -> Array:
    """Multiply rows by the expected covariance, with `added` on its diagonal."""
    gaussian, moments = expected.gaussian, expected.moments
    float64 = gaussian.spec
    inverse = gaussian.frame.used / safe_divisor(float64, gaussian.gains)
    (image,) = data.total(partial(_scatter_times, gaussian, block * inverse))
    offset = (
        (moments.origin - gaussian.frame.shift) + moments.offset
    ) * gaussian.frame.used
    image = float64.asarray(image) * (inverse / moments.weight)
    return image - (block @ offset)[:, None] * offset + block * added


def _of_complete_rows(
    frame: Frame, covariance: bool, data: DataMatrix
) -> Moments | None:
    spec = data.spec.accumulation
    blocks = sorted_blocks(data, frame.used)
    weights = spec.xp.concat([b.weights * spec.asarray(~b.has_gap) for b in blocks])
    data = data.weighted(spec.xp.reshape(weights, data.shape[:-1]))
    if not data.weights.counts.nonzero:
        return None
    # These rows may still lack values in the columns that are not used.
    all_used = bool(spec_of(frame.used).xp.all(frame.used > 0))
    rows = data if all_used else Filled(data, partial(with_values, frame.shift))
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
        for block in filled_blocks(data, gaussian, complete_too=False):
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
        for block in filled_blocks(data, gaussian, complete_too=True):
            yield [(v @ block.filled.mT * block.weights.mT) @ block.filled]
            for rows in block.uncertainty(spec, loadings):
                yield [(v @ rows.mT) @ rows]

    return add_up(spec, terms())
