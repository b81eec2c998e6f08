"""What every solver is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from .._backends import HOST, Array, ArraySpec, NDArray, lazy
from .._core.accuracy import error_factors
from .._core.components import rank_bound
from .._core.moments import Moments, MomentsStatus
from .._core.probes import Rounding
from .._core.scaling import Scaling, ScalingStatus
from .._data import DataMatrix
from .._data.pairs import Rotated
from .._data.scaled import scaled, scaled_sketch
from .._options import Options
from .absorption import Exposure
from .costs import Shape

# For "kaiser", a variance must exceed the mean variance by this factor. Otherwise rounding
# error would decide ties.
_ABOVE_MEAN = 1 + 1e-6


def count_above_mean(values: NDArray, total: Array, d: int) -> int:
    return int((values > _ABOVE_MEAN * total / d).sum())


def count_by_rule(values: NDArray, asked: object, total: Array, d: int) -> int:
    """Return how many values a fraction or "kaiser" needs, up to one more than given."""
    if isinstance(asked, float):
        return 1 + int((values.cumsum() <= asked * total).sum())
    return 1 + count_above_mean(values, total, d)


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
    options: Options
    output: ArraySpec  # its float type sets the accuracy to reach
    shape: Shape
    # Multiplies by the covariance, if there are no rows.
    times: Callable[[Array], Array] | None = None
    start: Array | None = None  # rows for Krylov to start from, before scaling
    tensor_cores: bool = False  # the pass multiplied uncentred rows on tensor cores
    rounding: Rounding | None = None  # if the pass has measured it

    @property
    def has_only_covariance(self) -> bool:
        return self.rows is None and not self.moments.is_diagonal

    @property
    def mean_share(self) -> float | None:
        """The mean's share of the squares, if tensor cores multiplied uncentred rows."""
        if not self.tensor_cores or self.pass_status is None:
            return None
        return float(self.pass_status.mean_share.item())

    def error_factors(self, matrix: Array, eps: float) -> Array | float:
        """Return `accuracy.error_factors`, or 1 for products with digits to spare."""
        if eps < self.output.eps:
            return 1.0
        return error_factors(self.moments.spec, matrix, eps)

    @lazy
    def rank(self) -> Array:
        """No more variances than this can differ from zero."""
        n_rows = self.moments.counts.nonzero
        return rank_bound(HOST, self.columns.n_varying, n_rows, self.options)

    @lazy
    def z(self) -> DataMatrix:
        """The scaled rows: `z.factor` times ZᵀZ is the covariance."""
        if self.rows is None:
            z = scaled_sketch(self.moments, self.scaling, self.columns.total)
        else:
            z = scaled(self.rows, self.scaling, self.columns.total)
        return Rotated(z) if self.options.is_complex else z

    def needed(self, values: Array) -> int:
        """Return how many eigenpairs are needed; `len(values) + 1` if more are needed."""
        if self.shape.k:
            return self.shape.k
        asked, d = self.options.n_components, self.options.dimension(self.shape.d)
        count = count_by_rule(HOST.asarray(values), asked, self.columns.total, d)
        return self.options.whole(min(count, int(self.rank.item())))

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
    graded: bool = False  # small values do not share the rounding error of large ones
    # For the errors from absorption, which `errors` leaves out.
    exposure: Exposure | None = None
