"""What every solver is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._backends import HOST, Array, ArraySpec, lazy
from .._core.moments import Moments
from .._core.scaling import Scaling, ScalingStatus
from .._data import DataMatrix
from .._data.scaled import scaled
from .._options import Options
from .costs import Shape


@dataclass(frozen=True, eq=False)
class Problem:
    """A fit whose columns have been measured."""

    data: Any  # a `DataMatrix`; a stream has none, which only "covariance_eigh" allows
    moments: Moments
    scaling: Scaling
    columns: ScalingStatus  # on the host
    options: Options
    output: ArraySpec  # its float type sets the accuracy to reach
    shape: Shape
    mean_share: float | None = None  # given if the mean was left in the products
    start: Array = None  # rows for Krylov to start from, before scaling

    @lazy
    def rank(self) -> Array:
        """No more variances than this can differ from zero."""
        rows = self.moments.n_nonzero_weights - self.options.center
        return HOST.xp.minimum(self.columns.n_varying, rows)

    @lazy
    def z(self) -> DataMatrix:
        """The scaled data: `z.factor` times its ZᵀZ is the covariance."""
        if self.moments.sketch:
            return self.data  # type: ignore[no-any-return]
        return scaled(self.data, self.scaling, self.columns.total)

    @lazy
    def gram(self) -> Array:
        return self.z.gram(transposed=True) * self.z.factor

    @property
    def matrix_shape(self) -> Shape:
        """For Lanczos on a matrix. A stack repays a device's waits, as a host would."""
        quick = self.moments.spec.hardware.on_host or self.moments.origin.ndim > 1
        return self.shape._replace(on_host=quick, chunked=False)

    def needed(self, values: Array) -> int:
        """Return how many pairs settle the count; more than are given, if they do not."""
        if self.shape.k:
            return self.shape.k
        values, asked = HOST.asarray(values), self.options.n_components
        passed = self.above_mean(values)
        if isinstance(asked, float):
            passed = int((values.cumsum() <= asked * self.columns.total).sum())
        return max(1, min(passed + 1, int(self.rank.item())))

    def above_mean(self, values: Array) -> int:
        d = self.options.dimension(self.shape.d)
        # The margin keeps rounding from deciding a tie with the mean.
        return int((values > (1 + 1e-6) * self.columns.total / d).sum())

    def count(self, values: Array) -> int:
        """Return how many of these pairs `n_components` asks about."""
        return min(self.needed(values), int(values.shape[-1]))


class Spectrum(NamedTuple):
    """The leading variances and their directions, in float64."""

    values: Array  # (..., m), falling; at least those needed
    vectors: Array  # (..., j, d) for at least those needed, of any sign
    errors: Array  # (..., m): how far rounding may have moved each value
    trace_error: float  # and their sum, as a share of the total; 0 if not squared
    basis: Callable[[], Array]  # rough eigenvectors to refine from
    transposed: bool = False  # `basis` is of ZZᵀ; `vectors` are nearly orthogonal
    residual_sq_norm: Array | None = None  # squared shares that are not in `values`
    resolved: int = 0  # the leading pairs that a search which stopped short vouches for
