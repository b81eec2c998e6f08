"""Fit rows with gaps: exactly where only whole columns are missing, or else by EM."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._backends import HOST, Array, ArraySpec, memory
from .._backends.sums import add_up
from .._core.model import Model
from .._core.pca import Centring
from .._core.spectrum import nonzero
from .._data import DataMatrix
from .._data.filled import filled_with, observed_blocks
from .._errors import GapsError
from .._options import Options
from . import em

np = HOST.xp  # for what is known of each column

# Fits the data, with each piece first passed through a function if one is given.
Fit = Callable[[Options, Callable[[DataMatrix], DataMatrix] | None], Model]


class Columns(NamedTuple):
    """Of each column's observed entries."""

    means: Array
    variances: Array
    weights: Array
    missing: Array  # the weight of the others


def fit(exact: Fit, data: DataMatrix, options: Options, output: ArraySpec) -> Model:
    try:
        return exact(options, None)
    except GapsError:
        columns = _columns(data)
    absent, at_means = columns.weights == 0, partial(filled_with, columns.means)
    if absent.all():
        raise ValueError("X has no observed value. Check its mask or fill value.")
    if absent.any():
        weights = np.where(absent, 0.0, options.feature_weight or 1.0)
        options = options._replace(feature_weight=tuple(weights.tolist()))
    if not columns.missing[~absent].any():
        model = exact(options, at_means)
    else:
        weight = float((columns.weights + columns.missing).max())
        k = _count(options, data.d, weight, output.factorization)
        deviations = _deviations(columns, weight, options, output.eps)
        # The fit with the gaps at their means is the start, and checks all else.
        weights = tuple(((options.roots(data.d) / deviations) ** 2).tolist())
        plain = options._replace(n_components=k, standardize=False, tol=0.0)
        start = exact(plain._replace(feature_weight=weights), at_means)
        model = em.fit(data, start, columns.means, deviations, options)
    return replace(model, absent=output.copy(absent * 1.0)) if absent.any() else model


def _count(options: Options, width: int, weight: float, wide: ArraySpec) -> int:
    """Return how many components EM is to find, if it can."""
    asked, d = options.n_components, options.dimension(width)
    if not isinstance(asked, int | None) or (asked or d) > weight - 2 or d < 2:
        raise ValueError(
            f"With gaps, n_components={asked!r} cannot be estimated from {weight:g} "
            f"samples of {d} features. Pass a count, well below the number of samples."
        )
    k = asked or d
    if not memory.fits(wide, size := 40.0 * width * min(k + 1, d) ** 2):
        raise memory.too_large(wide, size, f"EM for {k} components", "Ask for fewer.")
    return k


def _deviations(columns: Columns, weight: float, options: Options, eps: float) -> Array:
    """Return what standardising divides each column by."""
    varies = options.standardize & (columns.variances > (eps * columns.means) ** 2)
    variances = columns.variances * weight / (weight - options.ddof)
    return np.sqrt(np.where(varies, variances, 1.0))


def _columns(data: DataMatrix) -> Columns:
    means = HOST.zeros(data.d)
    for _ in range(2):  # measured about the first mean, the second is exact
        totals = data.total(partial(_observed_sums, means))
        weights, sums, squares, missing = map(HOST.asarray, totals)
        offset = sums / nonzero(HOST, weights)
        means, variances = means + offset, squares / nonzero(HOST, weights) - offset**2
    if not np.isfinite(variances).all():
        raise ValueError("X has infinity, or values too large to square. Mask them.")
    return Columns(means, variances, weights, missing)


def _observed_sums(shift: Array, data: DataMatrix) -> list[Array]:
    def terms(z: Array, seen: Array, w: Array) -> Any:
        return [(w.T @ y)[0, :] for y in (seen, z, z * z, 1 - seen)]

    blocks = observed_blocks(data, Centring(shift))
    return add_up(data.spec, (terms(*block) for block in blocks))
