"""What every solver is given, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .._backends import HOST, Array, ArraySpec, NDArray, highest, lazy
from .._core.accuracy import PROMISES, ROUNDING_SHARE, error_factors
from .._core.centring import Centring, split_mean
from .._core.components import count_by_rule
from .._data import DataMatrix
from .._data.dense import Dense
from .._data.pairs import Rotated
from .._moments.moments import Moments, MomentsStatus
from .._moments.probes import Rounding
from .._moments.scaling import Scaling, ScalingStatus
from .._options import Options
from .absorption import Exposure
from .costs import Shape

# `shift_lo`, the part of the mean that the data's type cannot hold, is ignored while it is
# below this many eps times the standard deviation.
_NEGLIGIBLE_SHIFT = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """A fit whose columns have been measured and scaled.

    Eigenpairs are counted in three ways. `shape.k` is the number that the options ask for,
    if it is known beforehand. `needed` also works out the number for a fraction or
    "kaiser", from the values found so far. `count` is `needed`, capped at the number found.
    """

    rows: DataMatrix | None  # None if they cannot be read again
    moments: Moments
    scaling: Scaling
    input_rounding: Array  # the variance that rounding the input could give each column
    columns: ScalingStatus  # on the host
    # Also on the host; None for moments that were merged from parts.
    pass_status: MomentsStatus | None
    rank: NDArray  # no more variances than this can differ from zero
    options: Options
    output: ArraySpec  # its float type sets the accuracy to reach
    shape: Shape
    needs_rest: bool  # the sum of the discarded variances is part of the result
    # Multiplies by the covariance, if there are no rows.
    times: Callable[[Array], Array] | None = None
    start: Array | None = None  # rows for Krylov to start from, before scaling
    # The mean's largest share of a column's squares, if the rows were multiplied uncentred.
    mean_share: float | None = None
    rounding: Rounding | None = None  # if the pass has measured it

    @property
    def has_only_covariance(self) -> bool:
        return self.rows is None and not self.moments.is_diagonal

    @property
    def lanczos_residual(self) -> float:
        usual = PROMISES[self.shape.bits].lanczos_residual
        return max(usual, ROUNDING_SHARE * self.options.norm_tol)

    def error_factors(self, matrix: Array, eps: float) -> Array | float:
        """Return `accuracy.error_factors`, or 1 for products with digits to spare."""
        if eps < self.output.eps:
            return 1.0
        return error_factors(self.moments.spec, matrix, eps)

    @lazy
    def z(self) -> DataMatrix:
        """The scaled rows: `z.factor` times ZᵀZ is the covariance."""
        if self.rows is None:
            z = scaled_sketch(self.moments, self.scaling, self.columns.total)
        else:
            z = scaled(self.rows, self.scaling, self.columns.total)
        return Rotated(z) if self.options.is_complex else z

    def needed(self, values: Array) -> int:
        """Return how many eigenpairs any fit needs; `len(values) + 1` if it is more."""
        if self.shape.k:
            return self.shape.k
        asked, d = self.options.n_components, self.options.dimension(self.shape.d)
        count = count_by_rule(HOST.asarray(values), asked, self.columns.total, d)
        count += asked == "kaiser"  # only the next variance shows that it is the last
        most = highest(HOST.xp.minimum(count, self.rank))
        return self.options.whole(min(most, self.options.limit))

    def count(self, values: Array) -> int:
        """Return `needed(values)`, capped at the number of values."""
        return min(self.needed(values), int(values.shape[-1]))


@dataclass(frozen=True, kw_only=True)
class Estimate:
    value: float
    error: float


@dataclass(frozen=True, kw_only=True)
class Spectrum:
    """The leading variances and their directions, in float64."""

    values: Array  # (..., m), in descending order; at least those needed
    vectors: Array  # (..., j, d), of any sign; at least those needed
    errors: Array  # (..., m): how far rounding may have moved each value
    # The error of the sum of all variances, relative to the total; 0 if the method squared
    # nothing.
    trace_error: float
    basis: Callable[[], Array]  # gives rough eigenvectors to refine from
    # True if `basis` holds eigenvectors of ZZᵀ. `vectors` are then only nearly orthogonal.
    transposed: bool = False
    # The sum of the squared explained variance ratios that are not in `values`, if any.
    residual_sq_norm: Array | None = None
    # The sum of the variances not in `values`, if it is known more accurately than the
    # total minus `values`.
    not_found: Estimate | None = None
    is_complete: bool = False  # all variances past these are known to be null
    graded: bool = False  # small values do not share the rounding error of large ones
    # For the errors from absorption, which `errors` leaves out.
    exposure: Exposure | None = None


def scaled(data: DataMatrix, scaling: Scaling, total: Array) -> DataMatrix:
    """Return the data as Z. `total` is the total variance, as a host array."""
    spec, float64, np = data.spec, data.spec.factorization, HOST.xp
    mean = split_mean(spec.bits, scaling.origin, scaling.offset)
    shift, shift_lo = map(spec.asarray, mean)
    # `shift_lo` and `inv_scale` each cost a pass over the block, so omit them if possible.
    squares = (float64.asarray(shift_lo) * scaling.inv_scale) ** 2
    negligible = (_NEGLIGIBLE_SHIFT * spec.eps) ** 2 * scaling.variances
    shift_lo = shift_lo if float64.xp.any(squares > negligible) else None
    inv_scale = None if scaling.scale is None else scaling.inv_scale
    factor: Array = scaling.ddof_factor / data.weights.mass
    exponent = np.log2(np.where(total > 0, total, 1.0))
    if np.abs(exponent).max() > math.log2(spec.huge) / 4:  # squares could overflow
        unit = 2.0 ** np.round(exponent / 2)
        inv_scale = scaling.inv_scale / float64.asarray(unit)
        factor = factor * unit * unit
        factor = float64.asarray(factor[..., None]) if data.batch else factor.item()
    inv_scale = None if inv_scale is None else spec.asarray(inv_scale)
    centring = Centring(shift=shift, shift_lo=shift_lo, inv_scale=inv_scale)
    return data.replace(centring=centring, factor=factor)


def scaled_sketch(moments: Moments, scaling: Scaling, total: Array) -> DataMatrix:
    """Return the rows of a sketch as Z, with one more for a mean that is left in."""
    assert moments.sketch is not None
    spec, rows = moments.sketch.spec, moments.sketch.rows()
    rows *= spec.asarray(scaling.inv_scale / math.sqrt(moments.weight))
    if scaling.remaining_mean is not None:
        rows = spec.xp.concat([rows, spec.asarray(scaling.remaining_mean)[None, :]])
    # With a trace of 1, squares stay in range whatever the units.
    trace = total.item() or 1.0
    rows *= math.sqrt(scaling.ddof_factor / trace)
    centring = Centring(shift=spec.zeros(moments.d))
    return Dense(rows, spec, None).replace(centring=centring, factor=trace)
