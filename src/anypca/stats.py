"""Read a fit: correlations, contributions, outlier statistics and rotation.

Functions of the fit alone return arrays like the fit's; functions of rows return
arrays like `X`, in float32 or better if they are squares. All of them ignore `whiten`.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

from ._analysis import quantiles
from ._analysis.likelihood import count_real, map_parts, on_device
from ._analysis.summary import feature_labels
from ._api.estimator import Estimator, checked_model
from ._backends import HOST, Array, ArraySpec, is_dask, noise, spec_of
from ._core.accuracy import PRODUCT_ERROR
from ._core.affine import RowParts
from ._core.eigen import safe_divisor
from ._core.model import Model
from ._data import matrix_of
from ._errors import warn
from ._fit.steps.moments_pass import moments_of
from ._interop import frames
from ._options import one_of

__all__ = [
    "contributions",
    "control_limits",
    "correlations",
    "cos2",
    "hotelling_t2",
    "q_contributions",
    "q_residuals",
    "supplementary",
    "t2_contributions",
    "table",
    "varimax",
]

# Varimax takes up to so many steps, until the rotation changes by less than this.
_ROTATION_STEPS, _ROTATION_TOL = 20_000, 1e-10
# Symmetric data starts on a stationary point, so the first step is nudged by this much.
_NUDGE = 1e-4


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
    return _of_rows(fitted, X, lambda rows: each * rows.whitened**2, model.k)


def cos2(fitted: Estimator, X: Any = None) -> Array:
    """Return the share of each feature's variance that each component shows, d × k.

    With `X`, return that share of each row's squared distance from the centre.
    """
    if X is None:
        return _of_fit(
            fitted, lambda model, float64: _correlations(model, float64) ** 2
        )
    model = checked_model(fitted)
    unit = math.sqrt(model.total) or 1.0

    def shares(rows: RowParts) -> Array:
        scores = rows.scores / unit
        distance = _squared_length(scores) + _squared_length(rows.residuals / unit)
        return scores**2 / safe_divisor(spec_of(scores), distance)[:, None]

    return _of_rows(fitted, X, shares, model.k, halves=True)


def hotelling_t2(fitted: Estimator, X: Any) -> Array:
    """Return each row's squared Mahalanobis distance within the kept subspace."""
    return _of_rows(fitted, X, lambda rows: _squared_length(rows.whitened), None)


def q_residuals(fitted: Estimator, X: Any) -> Array:
    """Return each row's squared distance from the kept subspace, after any scaling."""
    return _of_rows(fitted, X, lambda rows: _squared_length(rows.residuals), None)


def t2_contributions(fitted: Estimator, X: Any) -> Array:
    """Return each feature's part of each row's T². They sum to it, and may be negative."""
    model = checked_model(fitted)

    def each(rows: RowParts) -> Array:
        fit = on_device(model, spec_of(rows.scores))
        z = rows.scores @ fit.components + rows.residuals
        return z * ((rows.whitened * fit.inv_deviations) @ fit.components)

    return _of_rows(fitted, X, each, model.d)


def q_contributions(fitted: Estimator, X: Any) -> Array:
    """Return each feature's part of each row's Q. They sum to it."""
    return _of_rows(fitted, X, lambda rows: rows.residuals**2, checked_model(fitted).d)


def supplementary(fitted: Estimator, X: Any, columns: Any) -> Array:
    """Return the correlations, p × k, of further columns with the scores of `X`.

    `columns` has a row for each sample of `X`. A missing value leaves its row out of that
    column.
    """
    k, extra = checked_model(fitted).k, frames.read(columns, name="columns")[0]
    frames.warn_of_row_order(X, columns, "columns")
    white = _of_rows(fitted, X, lambda rows: rows.whitened, k)
    white = white.compute() if is_dask(white) else white
    rows = matrix_of(white, fitted.feature_axis, fitting=False)
    spec, xp = rows.spec.accumulation, rows.spec.xp
    if extra.shape[0] != rows.n:
        raise ValueError(
            f"columns has {extra.shape[0]} rows, but X has {rows.n} samples."
        )
    with spec.exact():
        scores = spec.asarray(rows.read(slice(0, rows.n)))
        extra = xp.reshape(spec.asarray(extra), (rows.n, -1))

        def of(column: Array) -> Array:
            both = matrix_of(xp.concat([column, scores], axis=1), -1, fitting=False)
            both = both.weighted(~xp.isnan(column[:, 0]))
            if not both.weights.counts.nonzero:
                return spec.factorization.zeros(k)
            moments = moments_of(both, spec, covariance=True)
            sizes = safe_divisor(moments.spec, moments.variances) ** 0.5
            return moments.covariance[0, 1:] / sizes[0] / sizes[1:]

        each = [of(extra[:, j : j + 1]) for j in range(extra.shape[1])]
        return rows.spec.asarray(spec.factorization.xp.stack(each))


def table(
    fitted: Estimator,
    what: Literal["components", "loadings", "correlations", "contributions", "cos2"],
) -> Any:
    """Return one of these as a pandas frame, labelled by feature and by component.

    "components" has a row for each component, as `components_` does; the others have a
    row for each feature.
    """
    import pandas

    model = checked_model(fitted)
    makers: dict[str, Callable[[Estimator], Array]] = {
        "components": lambda _: model.components.T,
        "loadings": lambda _: fitted.loadings_,
        "correlations": correlations,
        "contributions": contributions,
        "cos2": cos2,
    }
    values = HOST.copy(makers[one_of("what", what, tuple(makers))](fitted))
    labels = list(model.names or feature_labels(model))
    frame = pandas.DataFrame(values, labels, fitted._score_names())
    return frame.T if what == "components" else frame


def control_limits(fitted: Estimator, alpha: float = 0.05) -> ControlLimits:
    """Return `(t2, q)`: the values that a share `alpha` of new, clean rows exceed.

    Rows are taken to be Gaussian. T² follows a scaled F distribution. Q is a shifted χ²
    of the discarded variance's mean, spread and skew, times the row's own leverage.
    """
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie strictly between 0 and 1.")
    model = checked_model(fitted)
    k = count_real(model)
    n = model.weight
    if n <= k + 1:
        raise ValueError(
            f"Control limits need more than {k + 1} samples for {k} components, got "
            f"{n:g}; weights count rows. Fit on more, or lower n_components."
        )
    # A new row also carries the error of the estimated mean.
    growth = (n + 1) / n * (n - model.ddof)
    within = quantiles.fisher(max(1, k), n - k)
    t2 = growth * k / (n - k) * within.upper(alpha)
    # The fitted rows lie nearer the subspace than new ones, and make its discarded
    # variances look less even than they are.
    mean = model.discarded.variance * growth / (n - 1 - k)
    squares = max(
        model.discarded.squares - 1 / (n - k), 1 / max(1, model.dimension - k)
    )
    cubes = model.discarded.cubes - (3 * squares + 1 / (n - k)) / (n - k)
    squares *= 1 + 1 / (n - k)  # that mean is an estimate too
    step = min(max(cubes / squares, squares), math.sqrt(squares))
    freedom = squares / step**2
    # The subspace is itself a little off, which a row feels in proportion to its T².
    q = mean * quantiles.upper_of_product(
        alpha,
        quantiles.chi_squared(freedom),
        lambda x: 1 + step * (x - freedom),
        within,
        lambda f: 1 + k / (n - k) * f,
    )
    return ControlLimits(t2, max(q, _rounding_distance(model)))


def varimax(fitted: Estimator) -> Rotated:
    """Return `(loadings, rotation)`, rotated so that each feature loads few components.

    Rows are given equal length first (Kaiser normalisation). The loadings are
    `fitted.loadings_ @ rotation`.
    """
    model = checked_model(fitted)
    spec, float64 = model.spec, model.spec.factorization
    with spec.exact():
        loadings = float64.asarray(model.loadings)
        lengths = float64.xp.linalg.vector_norm(loadings, axis=1)
        # Normalising would turn a constant feature's rounding into a direction.
        varies = float64.xp.sign(float64.asarray(model.feature_deviations))
        unit_rows = loadings * (varies / safe_divisor(float64, lengths))[:, None]
        rotation = _varimax_rotation(float64, unit_rows, model.dimension)
        return Rotated(spec.asarray(loadings @ rotation), spec.asarray(rotation))


def _varimax_rotation(float64: ArraySpec, rows: Array, d: int) -> Array:
    """Only d rows count; the others, of features that are left out, are zero."""
    xp, k = float64.xp, rows.shape[1]
    target = float64.eye(k) + _NUDGE * noise(float64, 0, slice(0, k), k)
    rotation = float64.zeros(k, k)
    for _ in range(_ROTATION_STEPS):
        left, _, right = float64.svd(target)
        before, rotation = rotation, left @ right
        if float(xp.max(xp.abs(rotation - before))) < _ROTATION_TOL:
            return rotation
        turned = rows @ rotation
        gradient = rows.T @ (turned * (turned**2 - xp.sum(turned**2, axis=0) / d))
        # Undamped, the steps can swing between two rotations for ever.
        target = gradient + d / k**2 / 2 * rotation
    warn(f"varimax did not settle in {_ROTATION_STEPS:,} steps. Lower n_components.")
    return rotation


def _correlations(model: Model, float64: ArraySpec) -> Array:
    spread = float64.asarray(model.feature_deviations)[:, None]
    ratio = (
        float64.asarray(model.loadings)
        / safe_divisor(float64, spread)
        * float64.xp.sign(spread)
    )
    return float64.xp.clip(ratio, -1.0, 1.0)


def _rounding_distance(model: Model) -> float:
    """Return the Q that rounding alone may give a row inside the subspace."""
    scale = 1.0 if model.scale is None else HOST.asarray(model.scale)
    mean = HOST.asarray(model.mean) / scale
    return float(model.spec.eps**2 * (PRODUCT_ERROR**2 * model.total + (mean**2).sum()))


def _squared_length(x: Array) -> Array:
    return spec_of(x).xp.sum(x**2, axis=1)


def _of_fit(fitted: Estimator, function: Callable[[Model, ArraySpec], Array]) -> Array:
    checked_model(fitted)
    return fitted._derived(function)


def _of_rows(
    fitted: Estimator,
    X: Any,
    function: Callable[[RowParts], Array],
    width: int | None,
    *,
    halves: bool = False,
) -> Array:
    """Squares would overflow float16, so only results that ask for `halves` get them."""
    each = partial(map_parts, checked_model(fitted), function, width, halves)
    return fitted._map(each, X, width, halves=halves)
