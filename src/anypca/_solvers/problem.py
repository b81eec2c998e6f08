"""What every solver is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from .._backends import HOST, Array, ArraySpec, NDArray, lazy
from .._core.components import rank_bound
from .._core.deflation import Rounding
from .._core.moments import Moments, MomentsStatus
from .._core.scaling import Scaling, ScalingStatus
from .._data import DataMatrix
from .._data.scaled import scaled, scaled_sketch
from .._options import Options
from .absorption import Exposure
from .costs import Shape

# For "kaiser", a variance must exceed the mean by this factor, or rounding would decide.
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

    Pairs are counted in three ways. `shape.k` is what the options ask for, if that is known
    beforehand. `needed` also works it out for a rule, from the values found so far. `count`
    is `needed`, but no more than were found.
    """

    rows: DataMatrix | None  # None if they cannot be read again
    moments: Moments
    scaling: Scaling
    input_rounding: Array  # the variance that rounding the input could give each column
    columns: ScalingStatus  # on the host
    pass_status: MomentsStatus | None  # likewise; None for moments merged from parts
    options: Options
    output: ArraySpec  # its float type sets the accuracy to reach
    shape: Shape
    start: Array | None = None  # rows for Krylov to start from, before scaling
    tensor_cores: bool = False  # multiplied the rows with their mean left in
    rounding: Rounding | None = None  # if the pass has measured it

    @property
    def has_only_covariance(self) -> bool:
        return self.rows is None and self.moments.sketch is None

    @property
    def mean_share(self) -> float | None:
        """The mean's share of the squares, if tensor cores multiplied uncentred rows."""
        if not self.tensor_cores or self.pass_status is None:
            return None
        return float(self.pass_status.mean_share.item())

    @lazy
    def rank(self) -> Array:
        """No more variances than this can differ from zero."""
        n_rows, center = self.moments.counts.nonzero, self.options.center
        return rank_bound(HOST, self.columns.n_varying, n_rows, center)

    @lazy
    def z(self) -> DataMatrix:
        """The scaled rows: `z.factor` times ZᵀZ is the covariance."""
        if self.rows is None:
            return scaled_sketch(self.moments, self.scaling, self.columns.total)
        return scaled(self.rows, self.scaling, self.columns.total)

    def needed(self, values: Array) -> int:
        """Return how many pairs `n_components` needs; if these are too few, one more."""
        if self.shape.k:
            return self.shape.k
        asked, d = self.options.n_components, self.options.dimension(self.shape.d)
        count = count_by_rule(HOST.asarray(values), asked, self.columns.total, d)
        return max(1, min(count, int(self.rank.item())))

    def count(self, values: Array) -> int:
        """Return how many of these pairs `n_components` asks about."""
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
    trace_error: float  # and their sum, over the total; 0 if nothing was squared
    basis: Callable[[], Array]  # gives rough eigenvectors to refine from
    # `basis` is of ZZᵀ, and `vectors` are only nearly orthogonal.
    transposed: bool = False
    # The sum of the squared shares of the variances that are not in `values`, if any.
    residual_sq_norm: Array | None = None
    # Their sum, if it is known better than as the total less `values`.
    not_found: Estimate | None = None
    exposure: Exposure | None = None  # to absorption, which `errors` leave out
