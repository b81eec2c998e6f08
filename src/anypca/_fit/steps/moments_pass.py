"""One pass over rows in memory, and how to repeat the pass if it was inaccurate.

Rows are centred on a rough mean before any product, which avoids cancellation. The pass is
repeated if that mean was too rough, or if a square overflowed or underflowed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..._backends import Array, ArraySpec, highest, lowest, read
from ..._core.centring import Centring, centring_on, dithered
from ..._core.deflation import Deflation
from ..._core.eigen import eigenpairs
from ..._core.moments import (
    Moments,
    MomentsStatus,
    inverse_power_of_two,
    moments_from_sums,
    moments_status,
)
from ..._core.probes import Rounding
from ..._core.scaling import Scaling
from ..._data import DataMatrix
from ..._data.deflated import deflated_sums
from ..._data.integers import exact_sums, holds_bytes
from ..._data.small import Small
from ..._data.split import split_sums
from ..._errors import out_of_range

# The largest fraction of a column's mean square that may come from the rough mean's error.
_MEAN_SHARE = 0.75
# The same limit for tensor cores, which multiply uncentred rows. The error estimates allow
# for the mean, so this limit only keeps the column's own variance from being lost.
_UNCENTRED_MEAN_SHARE = 0.97
# Each new centring gains several digits, so this many are enough for any mean.
_MOST_CENTRINGS = 4


@dataclass(frozen=True, kw_only=True)
class MomentsPass:
    """How to make the pass."""

    products: ArraySpec
    covariance: bool  # the whole covariance is wanted, and not only its diagonal
    at_once: bool = False  # process a small matrix in one step
    tensor_cores: bool = False  # multiply half-precision rows as stored, uncentred
    split: bool = False  # use split products, which are accurate even under TF32
    centring: Centring | None = None  # from an earlier pass, or else from a sample
    centrings: int = 0  # how often the mean has been corrected
    unit_columns: bool = False  # the centring scales every column by its largest entry
    deflation: Deflation | None = None  # for accuracy, and to measure rounding error


@dataclass(frozen=True, kw_only=True)
class Measured:
    moments: Moments
    rows: DataMatrix | None  # as the pass read them; None if they cannot be read again
    status: MomentsStatus | None = None  # None if each part was checked separately
    scaling: Scaling | None = None  # `scaling` and `times` come from `KnownMoments`
    times: Callable[[Array], Array] | None = None
    start: Array | None = None  # random rows times the covariance, for Krylov
    rounding: Rounding | None = None  # if the pass has measured it


def run_pass(data: DataMatrix, how: MomentsPass) -> Measured:
    float64, products = how.products.factorization, _multiplied_in(data, how)
    rounding, eps = None, products.eps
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
        rows, eps = rows.replace(centring=centring), float64.eps
    else:
        centring = how.centring or rows.rough_centring(covariance=how.covariance)
        rows = rows.replace(centring=centring)
        if how.deflation:
            sums, rounding = deflated_sums(rows, how.deflation)
        elif how.split:
            sums, eps = split_sums(rows)
        else:
            sums = rows.sums(covariance=how.covariance, products=products)
    moments = moments_from_sums(
        float64, sums, centring, data.weights.counts, eps, data.precision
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
    """Return how to repeat a pass that was inaccurate, or None if it was accurate.

    `status` is on the host. `bits` gives the float type of the results.
    """
    products, centring = _multiplied_in(rows, how), rows.centring
    # Split products scale each column, so they have the range of float64.
    if how.split and not how.tensor_cores:
        products = products.accumulation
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
        centring = replace(centring, shift=rows.spec.asarray(_near_mean(moments)))
        return replace(how, centring=centring, centrings=how.centrings + 1)
    if not finite:
        raise out_of_range("The variances", f"float{bits}")
    return None


def moments_of(data: DataMatrix, products: ArraySpec, *, covariance: bool) -> Moments:
    """Return the moments of a batch or a chunk, from plain products."""
    how = MomentsPass(products=products.for_products(), covariance=covariance)
    return checked_moments(data, how)


def split_pass(spec: ArraySpec) -> MomentsPass:
    return MomentsPass(products=spec.single, covariance=True, split=True)


def checked_moments(data: DataMatrix, how: MomentsPass) -> Moments:
    """Make a pass, and repeat it until `safer_pass` accepts it."""
    while True:
        measured = run_pass(data, how)
        assert measured.rows is not None
        (status,) = read(measured.status)
        safer = safer_pass(how, measured.rows, measured.moments, status, 64)
        if safer is None:
            return measured.moments
        how = safer


def precise_moments(data: DataMatrix, rough: Moments | None = None) -> Moments:
    """Return moments as accurate as the device allows. `rough` moments may save a pass."""
    if (widest := data.spec.accumulation).bits == 64:
        return moments_of(data, widest, covariance=True)
    return _refined(data, rough or moments_of(data, widest, covariance=True))


def _refined(data: DataMatrix, rough: Moments) -> Moments:
    """Without float64, multiply again in a basis of the batch's rough eigenvectors."""
    spec, float64 = data.spec, rough.spec
    basis = spec.asarray(eigenpairs(float64, rough.covariance).vectors)
    centring = centring_on(spec, rough.origin, rough.offset, rough.inv_scale)
    scatter = data.replace(centring=centring).gram(transposed=False, basis=basis)
    back = float64.xp.linalg.inv(float64.asarray(basis))
    matrix = back @ scatter @ back.mT / data.weights.mass
    # `eigh` reads one triangle, so average the rounding errors of both.
    matrix = (matrix + matrix.mT) / 2
    return replace(rough, covariance=matrix, eps=spec.eps**2)


def _multiplied_in(data: DataMatrix, how: MomentsPass) -> ArraySpec:
    if how.tensor_cores:
        return how.products.single
    # The diagonal of a sparse matrix costs as little in float64.
    sparse = data.stored is not None and not how.covariance
    return how.products.accumulation if sparse else how.products


def _near_mean(moments: Moments) -> Array:
    float64 = moments.spec
    spread = float64.xp.sqrt(float64.xp.abs(moments.variances))
    spread = spread if moments.inv_scale is None else spread / moments.inv_scale
    return dithered(float64, moments.origin + moments.offset, spread)


def _with_unit_columns(rows: DataMatrix, centring: Centring) -> Centring:
    """Scale each column to about 1 by a power of two, which is exact."""
    spec, xp = rows.spec, rows.spec.xp
    shift = xp.where(xp.isfinite(centring.shift), centring.shift, 0.0)
    peaks = rows.replace(centring=Centring(shift=shift)).peaks()
    return Centring(
        shift=shift, inv_scale=spec.asarray(inverse_power_of_two(spec, peaks))
    )
