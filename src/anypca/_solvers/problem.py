"""What every solver is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

from .._backends import HOST, Array, ArraySpec
from .._core.moments import Moments
from .._core.scaling import Scaling
from .._data import DataMatrix
from .._options import Options


class Problem(NamedTuple):
    """A fit whose columns have been measured."""

    data: DataMatrix  # a stream has none, and only "covariance_eigh" can do without
    moments: Moments
    scaling: Scaling
    options: Options
    output: ArraySpec  # its float type sets the accuracy to reach
    total: Array  # the sum of the variances, (..., 1) on the host
    k: int | None  # None if it depends on the variances
    needed: Callable[[Array], int]  # pairs, given the leading values on the host
    uncentred: bool = False  # the mean was taken out only after the products
    tol: float = 0.0  # Lanczos's residual on a matrix, if not the usual one

    def count(self, values: Array) -> int:
        """Return how many of these pairs `n_components` asks about."""
        return min(self.k or self.needed(HOST.asarray(values)), int(values.shape[-1]))


class Spectrum(NamedTuple):
    """The leading variances and their directions, in float64."""

    values: Array  # (..., m), falling; at least those needed
    vectors: Array  # (..., j, d) for at least those needed, of any sign
    errors: Array  # (..., m): how far rounding may have moved each value
    trace_error: (
        float  # and their sum, as a share of the total; 0 if nothing was squared
    )
    basis: Callable[[], Array]  # rough eigenvectors to refine from
    transposed: bool = (
        False  # `basis` is of ZZᵀ, and `vectors` are only nearly orthogonal
    )
    residual_sq_norm: Array | None = None  # squared shares that are not in `values`
