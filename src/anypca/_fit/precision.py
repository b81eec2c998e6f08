"""Choose the products of each float32 batch, which cannot be read again later.

More rows only raise the eigenvalues of a scatter. So rounding that is small beside the
wanted ones now will stay so, and they need another look only once it has doubled.
"""

import math
from typing import Any, NamedTuple

from .._backends import HOST, Array, noise
from .._core.moments import Moments, unscaled
from .._core.pca import Centring, eigenpairs
from .._core.scaling import split
from .._core.spectrum import nonzero, orthonormal
from .._data import DataMatrix
from .._options import Options
from .run import moments_of
from .summaries import merged


class Margin(NamedTuple):
    """What the last look showed, for these options."""

    options: Options | None = None
    allowed: float = 0.0  # the rounding that the scatter may have
    wide_until: float = 0.0  # the weight before which float32 is not tried again


def added(
    before: Moments | None,
    data: DataMatrix,
    options: Options,
    margin: Margin,
    output: Any,
) -> tuple[Moments, Margin]:
    """Return moments with one more batch, in products that resolve what is wanted."""
    margin = margin if margin.options == options else Margin(options)

    def including(batch: Moments) -> Any:
        return merged(before, unscaled(batch).to(output))

    rough = None
    if not before or before.weight >= margin.wide_until:
        rough = moments_of(data, None, full=True)
        both = including(rough)
        rounding = -math.inf if rough.eps <= HOST.eps else _rounding(both, options)
        if rounding <= margin.allowed:
            return both, margin
        if rounding <= (allowed := _allowed(both, options)) / 2:
            return both, Margin(options, allowed)
        margin = Margin(options, margin.allowed, 8 * both.weight)
    if data.spec.accumulation.bits == 64:
        return including(moments_of(data, 64, full=True)), margin
    return including(_refined(data, rough or moments_of(data, None, full=True))), margin


def _units(moments: Moments, options: Options) -> Array:
    """Return what each column is multiplied by."""
    wide = moments.spec
    roots = wide.asarray(options.roots(moments.origin.shape[-1]))
    if not options.standardize:
        return roots
    return roots * nonzero(wide, moments.variances) ** -0.5


def _rounding(moments: Moments, options: Options) -> float:
    """Return the most that rounding may have moved an eigenvalue of the scatter."""
    variances = moments.variances * _units(moments, options) ** 2
    largest = float(moments.spec.xp.max(variances))
    cluster = 1 + math.sqrt(moments.origin.shape[-1]) / 64
    return 32 * cluster * moments.eps * largest * moments.weight


def _allowed(moments: Moments, options: Options) -> float:
    """Return the rounding at which a wanted variance, or the rest, would be in doubt."""
    wide, matrix, asked = moments.spec, moments.covariance, options.n_components
    unit, d = _units(moments, options), matrix.shape[-1]
    variances = HOST.asarray(moments.variances * unit**2)
    matrix = matrix * unit * unit[:, None]
    varying, total = int((variances > 0).sum()), float(variances.sum())
    if not varying:
        return 0.0
    k = min(asked, varying) if isinstance(asked, int) else varying
    values = HOST.asarray(_lower_bounds(wide, matrix / total, k)) * total
    if isinstance(asked, float):
        k = min(k, 1 + int((values.cumsum() <= asked * total).sum()))
    elif asked == "kaiser":
        k = max(1, int((values > total / d).sum()))
    rest = (total - values[:k].sum()) / d if k < varying else math.inf
    return float(min(1e-4 * values[k - 1], 1e-2 * rest) * moments.weight)


def _lower_bounds(wide: Any, matrix: Array, k: int) -> Array:
    """Return at least k falling values, each no more than the eigenvalue of its rank."""
    d = matrix.shape[-1]
    if 4 * (k + 8) < d:
        # Two power steps are enough for a bound, and far quicker than converging.
        basis = noise(wide, 0x5EED_B0D, slice(0, k + 8), d) @ matrix
        basis = orthonormal(wide, basis @ matrix, nearly=False)
        matrix = basis @ matrix @ basis.mT
    return -wide.xp.sort(-wide.xp.linalg.eigvalsh(matrix))


def _refined(data: DataMatrix, rough: Moments) -> Moments:
    """Without float64, multiply again in a basis of the batch's rough eigenvectors."""
    spec, wide, unit = data.spec, rough.spec, rough.inv_scale
    basis = spec.asarray(eigenpairs(wide, rough.covariance).vectors)
    mean = map(spec.asarray, split(spec.bits, rough.origin, rough.offset))
    by = Centring(next(mean), next(mean), unit if unit is None else spec.asarray(unit))
    scatter = data.replace(centring=by).gram(transposed=False, basis=basis)
    back = wide.xp.linalg.inv(wide.asarray(basis))
    matrix = back @ scatter @ back.mT / data.weights.mass
    matrix = (matrix + matrix.mT) / 2  # `eigh` reads one triangle, and its rounding
    return rough._replace(covariance=matrix, eps=spec.eps**2)
