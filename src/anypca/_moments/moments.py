"""Weight, mean and covariance: made from sums, and merged."""

import math
import operator
from dataclasses import dataclass, field, replace

from .._backends import EXACT, HOST, Array, ArraySpec, Precision, spec_of
from .._core.accuracy import PRODUCT_ERROR, error_factors, one_pass_error
from .._core.centring import Centring
from .._data.weights import RowCounts
from .probes import Rounding
from .sketch import Sketch


@dataclass(frozen=True, kw_only=True)
class Moments:
    """The first two moments of some rows, in float64.

    The mean is `origin + offset`. The two are kept apart so that a large mean does not
    round away the digits of a small spread.
    """

    counts: RowCounts
    origin: Array
    offset: Array
    covariance: Array  # divided by the weight; d × d, or only its diagonal
    eps: float  # the epsilon of the least precise products that were used
    precision: Precision = EXACT  # of the rows, as they were given
    # If set, `covariance` is that of the columns multiplied by these factors.
    inv_scale: Array | None = None
    sketch: Sketch | None = None  # approximates the rest of a diagonal covariance
    # (d,), in the units of `covariance`: how far rounding may have moved it along each
    # column. It is given if some products were deflated, which `eps` alone cannot show.
    errors: Array | None = None
    d: int = field(init=False)
    weight: float = field(init=False)
    is_diagonal: bool = field(init=False)
    variances: Array = field(init=False)  # the diagonal of `covariance`

    def __post_init__(self) -> None:
        matrix, is_diagonal = self.covariance, self.covariance.ndim == self.origin.ndim
        vars(self).update(
            d=int(self.origin.shape[-1]),
            weight=self.counts.weight,
            is_diagonal=is_diagonal,
            variances=matrix if is_diagonal else spec_of(matrix).diagonal(matrix),
        )

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.origin)

    def mean_minus(self, other: "Moments") -> Array:
        return (self.origin - other.origin) + (self.offset - other.offset)

    def to(self, spec: ArraySpec) -> "Moments":
        """Move to `spec.factorization`. A sketch's rows go to the device of `spec`."""
        convert = spec.factorization.asarray
        return replace(
            self,
            origin=convert(self.origin),
            offset=convert(self.offset),
            covariance=convert(self.covariance),
            inv_scale=None if self.inv_scale is None else convert(self.inv_scale),
            errors=None if self.errors is None else convert(self.errors),
            sketch=self.sketch and self.sketch.to(spec),
        )


@dataclass(frozen=True, kw_only=True)
class Sums:
    """Sums over weighted rows z that are centred on a rough mean, and their error."""

    products: Array  # of z.mT @ z, or only its diagonal
    rows: Array
    weights: float
    centring: Centring  # what made z from the rows
    eps: float  # the epsilon of a float type whose products are about as accurate
    limits: ArraySpec | None = None  # the type whose range the squares had to stay in
    rounding: Rounding | None = None  # if the error was measured
    errors: Array | None = None  # of `products`, as in `Moments`


def moments_from_sums(
    spec: ArraySpec, sums: Sums, counts: RowCounts, precision: Precision
) -> Moments:
    """Return the moments of the rows themselves. It overwrites `sums.products`."""
    centring = sums.centring
    offset = sums.rows / sums.weights
    if sums.products.ndim == offset.ndim:
        second = sums.products / sums.weights - offset * offset
    else:
        second = covariance(sums.products, offset, sums.weights)
    inv_scale = None if centring.inv_scale is None else spec.asarray(centring.inv_scale)
    return Moments(
        counts=counts,
        origin=spec.asarray(centring.shift),
        offset=offset if inv_scale is None else offset / inv_scale,
        covariance=second,
        eps=sums.eps,
        precision=precision,
        inv_scale=inv_scale,
        errors=None if sums.errors is None else sums.errors / sums.weights,
    )


def covariance(scatter: Array, mean: Array, weight: float) -> Array:
    """Turn `z.mT @ z` into the covariance in place, given the small mean of `z`."""
    scatter /= weight
    return spec_of(scatter).update(
        scatter, operator.isub, lambda rows: mean[..., rows, None] * mean[..., None, :]
    )


@dataclass(frozen=True, kw_only=True)
class MomentsStatus:
    """Summary of the columns' mean squares about the rough mean, in the pass's units."""

    smallest: Array  # among the columns that are not all zero
    largest: Array  # NaN if the data holds a NaN
    # The largest fraction of a mean square that comes from the rough mean's error.
    mean_share: Array


def moments_status(moments: Moments) -> MomentsStatus:
    spec, offset = moments.spec, moments.offset
    if moments.inv_scale is not None:
        offset = offset * moments.inv_scale
    of_mean = offset * offset
    squares = moments.variances + of_mean
    nonzero = spec.xp.where(squares + abs(offset) > 0, squares, math.inf)
    return MomentsStatus(
        smallest=spec.row_min(nonzero),
        largest=spec.row_max(squares),
        mean_share=spec.row_max(of_mean / nonzero),
    )


def unscaled(moments: Moments) -> Moments:
    """Return moments in the data's own units, in which a stream keeps them."""
    if moments.inv_scale is None:
        return moments
    spec, converted = moments.spec, rescaled(moments, None)
    # A variance that underflowed must not be mistaken for that of a constant column.
    underflowed = (moments.variances > 0) & (converted.variances < spec.tiny)
    lift = spec.tiny * spec.asarray(underflowed)
    if not moments.is_diagonal:
        lift = lift[..., None] * spec.eye(moments.d)
    return replace(converted, covariance=converted.covariance + lift)


def rescaled(moments: Moments, inv_scale: Array | None) -> Moments:
    """Return the same moments, with the covariance of the columns times `inv_scale`."""
    gain = moments.spec.ones(moments.d) if inv_scale is None else inv_scale
    if moments.inv_scale is not None:
        gain = gain / moments.inv_scale
    if moments.is_diagonal:
        matrix = moments.covariance * gain * gain
    else:
        matrix = moments.covariance * gain[..., :, None] * gain[..., None, :]
    errors = None if moments.errors is None else moments.errors * gain * gain
    return replace(moments, covariance=matrix, inv_scale=inv_scale, errors=errors)


def diagonal_of(moments: Moments) -> Moments:
    return replace(moments, covariance=moments.variances, sketch=None, errors=None)


def relative_errors(moments: Moments) -> Array:
    """Return the errors of products that were not deflated, over the columns' variances."""
    if moments.eps < HOST.single.eps or moments.is_diagonal:
        return one_pass_error(moments.d) * moments.eps
    factors = error_factors(moments.spec, moments.covariance, moments.eps)
    return PRODUCT_ERROR * moments.eps * factors
