"""Choose the products of each float32 batch, which cannot be read again later.

More rows only raise the eigenvalues of a scatter matrix. So a rounding error that is small
beside the wanted ones now will stay so, and they need checking only when it has doubled.
"""

import math
from dataclasses import dataclass, replace

from ..._backends import HOST, Array, ArraySpec, noise
from ..._core.accuracy import (
    DISCARDED_TOLERANCE,
    PRODUCT_ERROR,
    PROMISES,
    one_pass_error,
)
from ..._core.centring import centring_on
from ..._core.eigen import eigenpairs, orthonormal
from ..._core.moments import Moments, unscaled
from ..._core.scaling import Scaling, column_scaling, scaled_covariance
from ..._data import DataMatrix
from ..._options import Options
from ..._solvers.absorption import ABSORPTION_ERROR
from ..merging import merged
from ..steps.moments_pass import moments_of
from ..steps.plan import product_spec

# Once float32 has failed, it is tried again when the weight has grown by this factor.
_RETRY_GROWTH = 8
# The bounds on k eigenvalues come from a subspace with this many more dimensions, if that
# is under this share of all.
_SPARE_DIMENSIONS, _SUBSPACE_SHARE = 8, 1 / 4
_SUBSPACE_SEED = 0x5EED_B0D


@dataclass(frozen=True, kw_only=True)
class Margin:
    """What the last check of the eigenvalues showed, for these options."""

    options: Options | None
    allowed: float = 0.0  # the rounding error that the scatter matrix may have
    precise_until: float = 0.0  # the weight before which float32 is not tried again

    def faded(self, share: float) -> "Margin":
        allowed, until = self.allowed * share, self.precise_until * share
        return replace(self, allowed=allowed, precise_until=until)


UNKNOWN_MARGIN = Margin(options=None)


def with_batch(
    before: Moments | None,
    data: DataMatrix,
    options: Options,
    margin: Margin,
    output: ArraySpec,
) -> tuple[Moments, Margin]:
    """Return moments with one more batch, in products that resolve what is wanted."""
    margin = margin if margin.options == options else Margin(options=options)
    products = product_spec(data.spec, "covariance_eigh")

    def including(batch: Moments) -> Moments:
        return merged(before, unscaled(batch).to(output))

    rough = None
    if not before or before.weight >= margin.precise_until:
        rough = moments_of(data, products, covariance=True)
        both = including(rough)
        if rough.eps <= HOST.eps:
            return both, margin
        # Only the products are judged here, so neither the mean nor `ddof` matters.
        scaling = column_scaling(
            both, replace(options, center=True, ddof=0), output.eps
        )
        error = _rounding_error(both, scaling)
        if error <= margin.allowed:
            return both, margin
        if error <= (allowed := _allowed_error(both, scaling, options)) / 2:
            return both, Margin(options=options, allowed=allowed)
        margin = replace(margin, precise_until=_RETRY_GROWTH * both.weight)
    if data.spec.accumulation.bits == 64:
        return including(
            moments_of(data, data.spec.accumulation, covariance=True)
        ), margin
    rough = rough or moments_of(data, products, covariance=True)
    return including(_refined(data, rough)), margin


def _rounding_error(moments: Moments, scaling: Scaling) -> float:
    """Return the most that rounding may have moved an eigenvalue of the scatter matrix."""
    largest = float(moments.spec.xp.max(scaling.variances))
    return one_pass_error(moments.d) * moments.eps * largest * moments.weight


def _allowed_error(moments: Moments, scaling: Scaling, options: Options) -> float:
    """Return the error at which a wanted variance, or the rest, would miss the promise."""
    asked, d, variances = (
        options.n_components,
        moments.d,
        HOST.asarray(scaling.variances),
    )
    varying, total = int((variances > 0).sum()), float(variances.sum())
    if not varying:
        return 0.0
    k = min(asked, varying) if isinstance(asked, int) else varying
    matrix = scaled_covariance(moments, scaling) / total
    values = HOST.asarray(_lower_bounds(moments.spec, matrix, k)) * total
    if isinstance(asked, float):
        k = min(k, 1 + int((values.cumsum() <= asked * total).sum()))
    elif asked == "kaiser":
        k = max(1, int((values > total / d).sum()))
    rest = (total - values[:k].sum()) / d if k < varying else math.inf
    allowed = min(PROMISES[32].tolerance * values[k - 1], DISCARDED_TOLERANCE * rest)
    # Huge rows could absorb a share of the later variances: see `_solvers/absorption.py`.
    later = (total - values[: min(k - 1, d // 2)].sum()) / d
    bearable = max(
        PROMISES[32].tolerance / ABSORPTION_ERROR, 1 / moments.counts.nonzero
    )
    return float(min(allowed, PRODUCT_ERROR * bearable * later) * moments.weight)


def _lower_bounds(float64: ArraySpec, matrix: Array, k: int) -> Array:
    """Return at least k descending values, each at most the eigenvalue of its rank."""
    d, size = matrix.shape[-1], k + _SPARE_DIMENSIONS
    if size < _SUBSPACE_SHARE * d:
        # Two power steps are enough for a bound, and far quicker than converging.
        basis = noise(float64, _SUBSPACE_SEED, slice(0, size), d) @ matrix
        basis = orthonormal(float64, basis @ matrix)
        matrix = basis @ matrix @ basis.mT
    return -float64.xp.sort(-float64.xp.linalg.eigvalsh(matrix))


def _refined(data: DataMatrix, rough: Moments) -> Moments:
    """Without float64, multiply again in a basis of the batch's rough eigenvectors."""
    spec, float64 = data.spec, rough.spec
    basis = spec.asarray(eigenpairs(float64, rough.covariance).vectors)
    centring = centring_on(spec, rough.origin, rough.offset, rough.inv_scale)
    scatter = data.replace(centring=centring).gram(transposed=False, basis=basis)
    back = float64.xp.linalg.inv(float64.asarray(basis))
    matrix = back @ scatter @ back.mT / data.weights.mass
    matrix = (matrix + matrix.mT) / 2  # `eigh` reads one triangle, and its rounding
    return replace(rough, covariance=matrix, eps=spec.eps**2)
