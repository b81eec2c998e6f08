"""Read a fit: correlations, contributions, outlier statistics and rotation.

Functions of the fit alone return arrays like the fit's; functions of rows return
arrays like `X`. All of them ignore `whiten`.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from ._analysis import quantiles
from ._analysis.likelihood import count_real, map_parts
from ._api.estimator import Estimator, checked_model
from ._backends import HOST, Array, ArraySpec, noise, spec_of
from ._core.model import Model
from ._core.spectrum import nonzero
from ._errors import warn

__all__ = [
    "contributions",
    "control_limits",
    "correlations",
    "cos2",
    "hotelling_t2",
    "q_residuals",
    "varimax",
]

_ROTATION_STEPS = 20_000


class ControlLimits(NamedTuple):
    t2: float
    q: float


class Rotated(NamedTuple):
    loadings: Array
    rotation: Array


def correlations(fitted: Estimator) -> Array:
    """Return each feature's correlation with each component's scores, d × k.

    A constant feature has 0. With `center=False` these are cosines about the origin.
    """
    return _of_fit(fitted, _correlations)


def contributions(fitted: Estimator, X: Any = None) -> Array:
    """Return the percentage of each component's variance that is due to each feature.

    With `X`, return that due to each row, counted once. Over the features, or over
    the fitted rows times their weights, each column sums to 100.
    """
    if X is None:
        return _of_fit(fitted, lambda model, _: 100 * model.components.T**2)
    model = checked_model(fitted)
    each = 100 / (model.weight - model.ddof)
    return _of_rows(fitted, X, lambda _, white, __: each * white**2, model.k)


def cos2(fitted: Estimator, X: Any = None) -> Array:
    """Return the share of each feature's variance that each component shows, d × k.

    With `X`, return that share of each row's squared distance from the centre.
    """
    if X is None:
        return _of_fit(fitted, lambda model, wide: _correlations(model, wide) ** 2)
    model = checked_model(fitted)
    unit = math.sqrt(model.total) or 1.0

    def shares(scores: Array, _: Array, residual: Array) -> Array:
        squares = (scores / unit) ** 2
        distance = _squared_length(scores / unit) + _squared_length(residual / unit)
        return squares / nonzero(spec_of(scores), distance)[:, None]

    return _of_rows(fitted, X, shares, model.k)


def hotelling_t2(fitted: Estimator, X: Any) -> Array:
    """Return each row's squared Mahalanobis distance within the kept subspace."""
    return _of_rows(fitted, X, lambda _, white, __: _squared_length(white), None)


def q_residuals(fitted: Estimator, X: Any) -> Array:
    """Return each row's squared distance from the kept subspace, after any scaling."""
    return _of_rows(fitted, X, lambda _, __, residual: _squared_length(residual), None)


def control_limits(fitted: Estimator, alpha: float = 0.05) -> ControlLimits:
    """Return `(t2, q)`: the values that a share `alpha` of new, clean rows exceed.

    Rows are taken to be Gaussian. T² follows a scaled F distribution, and Q is
    matched to a shifted χ² of the same mean, variance and skew.
    """
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie strictly between 0 and 1.")
    model = checked_model(fitted)
    k = count_real(model)
    n = model.weight
    if n <= k + 1:
        raise ValueError(
            f"Control limits need more than {k + 1} samples for {k} components, got "
            f"{n:g}. Fit on more rows, or lower n_components."
        )
    # A new row also carries the error of the estimated mean.
    growth = (n + 1) / n * (n - model.ddof)
    t2 = growth * k / (n - k) * quantiles.fisher(alpha, k, n - k) if k else 0.0
    # The fitted rows lie nearer the subspace than new ones, and make its discarded
    # variances look less even than they are.
    mean = model.residual_variance * growth * (n - 1) / (n - 1 - k) ** 2
    squares = max(model.residual_squares - 1 / (n - k), 1 / max(1, model.d - k))
    cubes = model.residual_cubes - (3 * squares + 1 / (n - k)) / (n - k)
    step = min(max(cubes / squares, squares), math.sqrt(squares))
    freedom = squares / step**2
    q = mean * (1 + step * (quantiles.chi_squared(alpha, freedom) - freedom))
    return ControlLimits(t2, max(q, _rounding_distance(model)))


def varimax(fitted: Estimator) -> Rotated:
    """Return `(loadings, rotation)`, rotated so that each feature loads few components.

    Rows are given equal length first (Kaiser normalisation). The loadings are
    `fitted.loadings_ @ rotation`.
    """
    model = checked_model(fitted)
    spec, wide = model.spec, model.spec.factorization
    with spec.exact():
        loadings = wide.asarray(model.loadings)
        lengths = wide.xp.linalg.vector_norm(loadings, axis=1)
        # Normalising would turn a constant feature's rounding into a direction.
        varies = wide.xp.sign(wide.asarray(model.feature_deviations))
        unit_rows = loadings * (varies / nonzero(wide, lengths))[:, None]
        rotation = _varimax_rotation(wide, unit_rows)
        return Rotated(spec.asarray(loadings @ rotation), spec.asarray(rotation))


def _varimax_rotation(wide: ArraySpec, rows: Array) -> Array:
    xp, (d, k) = wide.xp, rows.shape
    # Symmetric data starts on a stationary point, so the first step is nudged.
    target = wide.eye(k) + 1e-4 * noise(wide, 0, slice(0, k), k)
    rotation = wide.zeros(k, k)
    for _ in range(_ROTATION_STEPS):
        left, _, right = wide.svd(target)
        before, rotation = rotation, left @ right
        if float(xp.max(xp.abs(rotation - before))) < 1e-10:
            return rotation
        turned = rows @ rotation
        gradient = rows.T @ (turned * (turned**2 - xp.mean(turned**2, axis=0)))
        # Undamped, the steps can swing between two rotations for ever.
        target = gradient + d / k**2 / 2 * rotation
    warn(f"varimax did not settle in {_ROTATION_STEPS:,} steps. Lower n_components.")
    return rotation


def _correlations(model: Model, wide: ArraySpec) -> Array:
    spread = wide.asarray(model.feature_deviations)[:, None]
    ratio = wide.asarray(model.loadings) / nonzero(wide, spread) * wide.xp.sign(spread)
    return wide.xp.clip(ratio, -1.0, 1.0)


def _rounding_distance(model: Model) -> float:
    """Return the Q that rounding alone may give a row inside the subspace."""
    scale = 1.0 if model.scale is None else HOST.asarray(model.scale)
    mean = HOST.asarray(model.mean) / scale
    return float(model.spec.eps**2 * (32**2 * model.total + (mean**2).sum()))


def _squared_length(x: Array) -> Array:
    return spec_of(x).xp.sum(x**2, axis=1)


def _of_fit(fitted: Estimator, function: Callable[[Model, ArraySpec], Array]) -> Array:
    checked_model(fitted)
    return fitted._derived(function)


def _of_rows(
    fitted: Estimator,
    X: Any,
    function: Callable[[Array, Array, Array], Array],
    width: int | None,
) -> Array:
    model = checked_model(fitted)
    return fitted._map(partial(map_parts, model, function, width), X, width)
