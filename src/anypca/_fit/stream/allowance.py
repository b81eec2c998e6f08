"""How much rounding error a stream's scatter matrix may have, and keep the promise.

More rows only raise the eigenvalues of a scatter matrix. So an error that is small beside
the wanted eigenvalues now will stay small, and the eigenvalues need checking again only
when the error has doubled.
"""

import math
from dataclasses import dataclass, replace

from ..._backends import HOST, Array, ArraySpec, NDArray, noise
from ..._core.accuracy import (
    DISCARDED_TOLERANCE,
    PRODUCT_ERROR,
    PROMISES,
    error_factors,
    one_pass_error,
)
from ..._core.eigen import eigenpairs, orthonormal, safe_divisor
from ..._core.moments import Moments
from ..._core.scaling import Scaling, scaled_covariance
from ..._options import Options
from ..._solvers.absorption import ABSORPTION_ERROR

_TOLERANCE = PROMISES[32].tolerance
# The bounds on k eigenvalues come from a subspace of k + `_SPARE_DIMENSIONS` dimensions, if
# that is less than `_SUBSPACE_SHARE` times d.
_SPARE_DIMENSIONS, _SUBSPACE_SHARE = 8, 1 / 4
_SUBSPACE_SEED = 0x5EED_B0D
# With split products, up to this fraction of the directions may be null directions, which
# are multiplied in float64.
_NULL_SHARE = 1 / 32


@dataclass(frozen=True, kw_only=True)
class NullDirections:
    """Directions of no variance, such as layer normalisation leaves. All on the host."""

    rows: NDArray  # (m, d), in the units of the data
    duals: NDArray  # (m, d): `rows @ duals.T` is the identity


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """The error that the last eigenvalue check allowed for one kind of products."""

    errors: NDArray | float = 0.0  # for each column, or for all
    null: NullDirections | None = None  # these directions must be multiplied in float64
    # Do not try these products again until the stream has this weight.
    retry_at: float = 0.0

    def faded(self, share: float) -> "Allowance":
        return replace(self, errors=self.errors * share, retry_at=self.retry_at * share)


def rounding_errors(moments: Moments, scaling: Scaling) -> NDArray:
    """Return the most that rounding may have moved the scatter along each column."""
    roundings: Array = one_pass_error(moments.d)
    if moments.eps >= HOST.single.eps:  # plain products
        factors = error_factors(moments.spec, moments.covariance, moments.eps)
        roundings = PRODUCT_ERROR * factors
    errors: NDArray = HOST.asarray(scaling.variances * roundings)
    return errors * moments.eps * moments.weight


def for_plain_products(
    moments: Moments, scaling: Scaling, options: Options
) -> Allowance:
    if (wanted := _wanted(moments, scaling, options)) is None:
        return Allowance()
    # Huge rows could absorb a share of the later variances: see `_solvers/absorption.py`.
    d = moments.d
    later = (1 - wanted.values[: min(len(wanted.values) - 1, d // 2)].sum()) / d
    bearable = max(_TOLERANCE / ABSORPTION_ERROR, 1 / moments.counts.nonzero)
    allowed = min(wanted.allowed(d), PRODUCT_ERROR * bearable * later)
    return Allowance(errors=allowed * wanted.total * moments.weight)


def for_split_products(
    moments: Moments, scaling: Scaling, options: Options
) -> Allowance:
    """Return the allowance for split products, which do not suffer from absorption.

    If one bound for all columns is too tight, allow each an error in proportion to its
    size.
    """
    if (wanted := _wanted(moments, scaling, options)) is None:
        return Allowance()
    float64, d, unit = moments.spec, moments.d, wanted.total * moments.weight
    if rounding_errors(moments, scaling).max() <= wanted.allowed(d) * unit / 2:
        return Allowance(errors=wanted.allowed(d) * unit)

    # Let λ be the last wanted eigenvalue of S. By Weyl's inequality, an error within t
    # times S + λI changes each wanted eigenvalue by a fraction of at most 2t. To find t,
    # the columns are scaled to a variance of 1, and the term added to the diagonal is
    # capped at 1, as a larger one would not help.
    np, shares = HOST.xp, HOST.asarray(float64.diagonal(wanted.matrix))
    sizes = safe_divisor(HOST, shares) ** 0.5
    lift = np.where(shares > 0, np.clip(wanted.values[-1] / sizes**2, 0, 1), 1.0)
    divisors = float64.asarray(sizes)
    matrix = wanted.matrix / divisors / divisors[:, None]
    eigen = eigenpairs(float64, matrix + float64.asarray(lift) * float64.eye(d))
    values, null = HOST.asarray(eigen.values), None
    count = int((values <= one_pass_error(d) * moments.eps).sum())
    if 0 < count <= _NULL_SHARE * d:
        values, vectors = values[:-count], HOST.asarray(eigen.vectors[-count:, :])
        gain = HOST.asarray(scaling.inv_scale) / sizes
        duals = vectors * (gain > 0) / safe_divisor(HOST, gain)
        null = NullDirections(rows=vectors * gain, duals=duals)
    allowed = min(_TOLERANCE / 2 * values[-1], DISCARDED_TOLERANCE * wanted.rest)
    return Allowance(errors=allowed * shares * unit, null=null)


@dataclass(frozen=True, kw_only=True)
class _Wanted:
    """Lower bounds on the wanted variances, as fractions of the total variance."""

    values: NDArray
    rest: float  # the sum of the others; infinite if there are none
    matrix: Array  # the covariance, over the total
    total: float

    def allowed(self, d: int) -> float:
        """Return the error that every one of d columns may have."""
        return float(
            min(_TOLERANCE * self.values[-1], DISCARDED_TOLERANCE * self.rest / d)
        )


def _wanted(moments: Moments, scaling: Scaling, options: Options) -> _Wanted | None:
    asked, variances = options.n_components, HOST.asarray(scaling.variances)
    varying, total = int((variances > 0).sum()), float(variances.sum())
    if not varying:
        return None
    k = min(options.count or varying, varying)
    matrix = scaled_covariance(moments, scaling) / total
    values = HOST.asarray(_lower_bounds(moments.spec, matrix, k))
    if isinstance(asked, float):
        k = min(k, 1 + int((values.cumsum() <= asked).sum()))
    elif asked == "kaiser":
        k = max(1, int((values > 1 / moments.d).sum()))
    k = min(options.whole(k), len(values))
    rest = 1 - values[:k].sum() if k < varying else math.inf
    return _Wanted(values=values[:k], rest=rest, matrix=matrix, total=total)


def _lower_bounds(float64: ArraySpec, matrix: Array, k: int) -> Array:
    """Return at least k descending values, each at most the eigenvalue of its rank."""
    d, size = matrix.shape[-1], k + _SPARE_DIMENSIONS
    if size < _SUBSPACE_SHARE * d:
        # Two power steps are enough for a bound, and far quicker than converging.
        basis = noise(float64, _SUBSPACE_SEED, slice(0, size), d) @ matrix
        basis = orthonormal(float64, basis @ matrix)
        matrix = basis @ matrix @ basis.mT
    return -float64.xp.sort(-float64.xp.linalg.eigvalsh(matrix))
