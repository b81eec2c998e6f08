"""One pass over rows in memory, and how to repeat it if it lost digits.

Rows are centred on a rough mean before any product, which is what keeps the digits. The
pass is repeated if that mean was too rough, or if a square left the type's range.
"""

import math
from dataclasses import dataclass, replace

from ..._backends import Array, ArraySpec, highest, lowest, read
from ..._core.centring import Centring
from ..._core.deflation import Deflation, Rounding
from ..._core.moments import (
    Moments,
    MomentsStatus,
    inverse_power_of_two,
    moments_from_sums,
    moments_status,
)
from ..._data import DataMatrix
from ..._data.deflated import deflated_sums
from ..._data.integers import exact_sums, holds_bytes
from ..._data.small import Small
from ..._errors import out_of_range

# The largest share of a column's mean square that may be due to the rough mean's error.
_MEAN_SHARE = 0.75
# Tensor cores leave the whole mean in. The error estimates allow for that, so the limit
# only keeps the column's own variance from being lost.
_UNCENTRED_MEAN_SHARE = 0.97
# Each new centring gains several digits, so this many are enough for any mean.
_MOST_CENTRINGS = 4


@dataclass(frozen=True, kw_only=True)
class MomentsPass:
    """How to make the pass."""

    products: ArraySpec
    covariance: bool  # the whole covariance is wanted, and not only its diagonal
    at_once: bool = False  # take a small matrix whole
    tensor_cores: bool = False  # multiply halves as they are stored, with no centring
    centring: Centring | None = None  # from an earlier pass, or else from a sample
    centrings: int = 0  # how often the mean has been corrected
    unit_columns: bool = False  # the centring scales every column by its largest entry
    deflation: Deflation | None = None  # for more digits, and to measure the rounding


@dataclass(frozen=True, kw_only=True)
class Measured:
    moments: Moments
    rows: DataMatrix | None  # as the pass read them; None if they cannot be read again
    status: MomentsStatus | None = None  # None if each part was checked by itself
    start: Array | None = None  # random rows times the covariance, for Krylov
    rounding: Rounding | None = None  # if the pass has measured it


def run_pass(data: DataMatrix, how: MomentsPass) -> Measured:
    float64, products = how.products.factorization, _multiplied_in(data, how)
    rounding = None
    rows = Small(data) if how.at_once else data
    if (
        how.products.bits == 64
        and rows.spec is not how.products
        and not how.tensor_cores
    ):
        rows = rows.replace(spec=how.products)
    if how.tensor_cores:
        centring = Centring(shift=float64.zeros(data.d))
        sums = rows.sums(covariance=True, products=products)
    elif how.covariance and holds_bytes(rows):
        sums, centring = exact_sums(rows)
        rows, products = rows.replace(centring=centring), float64
    else:
        centring = how.centring or rows.rough_centring(covariance=how.covariance)
        rows = rows.replace(centring=centring)
        if how.deflation:
            sums, rounding = deflated_sums(rows, how.deflation)
        else:
            sums = rows.sums(covariance=how.covariance, products=products)
    moments = moments_from_sums(
        float64, sums, centring, data.weights.counts, products.eps
    )
    status = moments_status(moments)
    return Measured(moments=moments, rows=rows, status=status, rounding=rounding)


def safer_pass(
    how: MomentsPass,
    rows: DataMatrix,
    moments: Moments,
    status: MomentsStatus,
    bits: int,
) -> MomentsPass | None:
    """Return how to repeat a pass that lost digits, or None if it did not.

    `status` is on the host, and the results are to have so many `bits`.
    """
    products, centring = _multiplied_in(rows, how), rows.centring
    finite = highest(status.largest) < math.inf
    smallest = min(lowest(status.smallest), lowest(status.largest))
    in_range = finite and smallest >= products.tiny / products.eps
    if how.tensor_cores:
        if in_range and highest(status.mean_share) <= _UNCENTRED_MEAN_SHARE:
            return None
        return replace(how, tensor_cores=False)
    assert centring is not None
    if not in_range and not how.unit_columns:
        if error := rows.first_bad_value():
            raise error
        centring = _with_unit_columns(rows, centring)
        return replace(how, centring=centring, unit_columns=True, deflation=None)
    if highest(status.mean_share) > _MEAN_SHARE and how.centrings < _MOST_CENTRINGS:
        mean = rows.spec.asarray(moments.origin + moments.offset)
        centring = replace(centring, shift=mean)
        return replace(how, centring=centring, centrings=how.centrings + 1)
    if not finite:
        raise out_of_range("The variances", f"float{bits}")
    return None


def moments_of(data: DataMatrix, products: ArraySpec, *, covariance: bool) -> Moments:
    """Return the moments of a batch or a chunk, repeating the pass as often as it needs."""
    how = MomentsPass(products=products.for_products(), covariance=covariance)
    while True:
        measured = run_pass(data, how)
        assert measured.rows is not None
        (status,) = read(measured.status)
        safer = safer_pass(how, measured.rows, measured.moments, status, 64)
        if safer is None:
            return measured.moments
        how = safer


def _multiplied_in(data: DataMatrix, how: MomentsPass) -> ArraySpec:
    if how.tensor_cores:
        return how.products.single
    # The diagonal of a sparse matrix costs as little in float64.
    sparse = data.stored is not None and not how.covariance
    return how.products.accumulation if sparse else how.products


def _with_unit_columns(rows: DataMatrix, centring: Centring) -> Centring:
    """Scale each column to about 1 by a power of two, which is exact."""
    spec, xp = rows.spec, rows.spec.xp
    shift = xp.where(xp.isfinite(centring.shift), centring.shift, 0.0)
    peaks = rows.replace(centring=Centring(shift=shift)).peaks()
    return Centring(
        shift=shift, inv_scale=spec.asarray(inverse_power_of_two(spec, peaks))
    )
