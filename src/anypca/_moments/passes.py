"""A pass over rows with one kernel of the ladder, and how to repeat it if it lost digits.

It is repeated if its rough mean was too rough, or if a square overflowed or underflowed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from .._backends import Array, ArraySpec, highest, lowest, to_host
from .._core.centring import Centring, centring_on, dithered, inverse_power_of_two
from .._core.eigen import eigenpairs
from .._data import DataMatrix
from .._errors import out_of_range
from .kernels import Bounded, Deflated, Kernel
from .ladder import Ladder, ladder
from .moments import Moments, MomentsStatus, moments_from_sums, moments_status
from .probes import Rounding
from .scaling import Scaling

# Each new centring gains several digits, so this many are enough for any mean.
_MOST_CENTRINGS = 4


@dataclass(frozen=True, kw_only=True)
class Pass:
    """How to make a pass: with the first of the kernels that are left."""

    kernels: Ladder
    covariance: bool  # the whole covariance is wanted, and not only its diagonal
    centring: Centring | None = None  # from an earlier pass, or else the kernel's own
    centrings: int = 0  # how often the mean has been corrected
    unit_columns: bool = False  # the centring scales every column by its largest entry

    @property
    def kernel(self) -> Kernel:
        return self.kernels[0]

    def climbed(self) -> "Pass | None":
        """Return the pass of the next kernel, or None at the top."""
        rest = self.kernels[1:]
        return Pass(kernels=rest, covariance=self.covariance) if rest else None


@dataclass(frozen=True, kw_only=True)
class Measured:
    moments: Moments
    # As the pass read them; None if they cannot be read again.
    rows: DataMatrix | None = None
    status: MomentsStatus | None = None  # None if each part was checked separately
    is_centred: bool = True  # the rows were centred before they were multiplied
    limits: ArraySpec | None = None  # as in `Sums`
    rounding: Rounding | None = None  # if the pass has measured it
    start: Array | None = None  # random rows times the covariance, for Krylov
    # For moments that come without rows: the scaling, if it is not the one that they imply,
    # and a function that multiplies rows by the covariance, if they hold only its diagonal.
    scaling: Scaling | None = None
    times: Callable[[Array], Array] | None = None


def run_pass(rows: DataMatrix, how: Pass) -> Measured:
    kernel = how.kernels[0]
    if kernel.products.bits > rows.spec.bits:
        rows = rows.replace(spec=kernel.products)
    by = how.centring or kernel.rough_centring(rows, how.covariance)
    sums = kernel.sums(rows, by, how.covariance)
    float64 = kernel.products.factorization
    moments = moments_from_sums(float64, sums, rows.weights.counts, rows.precision)
    return Measured(
        moments=moments,
        rows=rows.replace(centring=sums.centring if kernel.is_centred else None),
        status=moments_status(moments),
        is_centred=kernel.is_centred,
        limits=sums.limits,
        rounding=sums.rounding,
    )


def safer_pass(
    how: Pass, measured: Measured, status: MomentsStatus, bits: int
) -> Pass | None:
    """Return how to repeat a pass that lost digits, or None if it lost none.

    `status` is on the host. `bits` gives the float type of the results.
    """
    kernel, rows = how.kernels[0], measured.rows
    assert rows is not None
    limits = measured.limits or kernel.products
    finite = highest(status.largest) < math.inf
    smallest = min(lowest(status.smallest), lowest(status.largest))
    in_range = finite and smallest >= limits.tiny / limits.eps
    is_off_centre = highest(status.mean_share) > kernel.most_mean_share
    if (centring := rows.centring) is None:
        return how.climbed() if is_off_centre or not in_range else None
    if not in_range and not how.unit_columns:
        if error := rows.first_bad_value():
            raise error
        if isinstance(
            kernel, Deflated | Bounded
        ):  # its directions are in the old units
            plain = Kernel(products=kernel.products)
            how = replace(how, kernels=(plain, *how.kernels[1:]))
        centring = _with_unit_columns(rows, centring)
        return replace(how, centring=centring, unit_columns=True)
    if is_off_centre and how.centrings < _MOST_CENTRINGS:
        shift = rows.spec.asarray(_near_mean(measured.moments))
        centring = replace(centring, shift=shift)
        return replace(how, centring=centring, centrings=how.centrings + 1)
    if not finite:
        raise out_of_range("The variances", f"float{bits}")
    return None


def moments_by(kernel: Kernel, rows: DataMatrix, *, covariance: bool = True) -> Moments:
    """Make a pass, and repeat it until `safer_pass` accepts it."""
    how: Pass | None = Pass(kernels=(kernel,), covariance=covariance)
    while how:
        measured = run_pass(rows, how)
        how = safer_pass(how, measured, to_host(measured.status)[0], 64)
    return measured.moments


def moments_of(rows: DataMatrix, *, covariance: bool) -> Moments:
    """Return moments from the top of the ladder."""
    kernel = ladder(rows, covariance=covariance)[-1]
    return moments_by(kernel, rows, covariance=covariance)


def in_eigenbasis(data: DataMatrix, rough: Moments | None) -> Moments:
    """Without float64, multiply again in a basis of the batch's rough eigenvectors."""
    rough = rough or moments_of(data, covariance=True)
    spec, float64 = data.spec, rough.spec
    basis = spec.asarray(eigenpairs(float64, rough.covariance).vectors)
    centring = centring_on(spec, rough.origin, rough.offset, rough.inv_scale)
    scatter = data.replace(centring=centring).gram(transposed=False, basis=basis)
    back = float64.xp.linalg.inv(float64.asarray(basis))
    matrix = back @ scatter @ back.mT / data.weights.mass
    # `eigh` reads one triangle, so average the rounding errors of both.
    matrix = (matrix + matrix.mT) / 2
    return replace(rough, covariance=matrix, eps=spec.eps**2)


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
