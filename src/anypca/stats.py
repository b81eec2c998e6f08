"""Statistics to interpret a fit and to find outliers.

A result for the features is in the library of the fit, and a result for samples is in
the library of `X`. T², Q and contributions are float32 or better, as squares would
overflow float16. No result depends on `whiten` or on `set_output`.

Each function raises `TypeError` if `fitted` is not from anypca's main classes.
`hotelling_t2`, `q_residuals`, `effective_rank` and `principal_angles` take stacks and fits
of complex data. The others raise `ValueError` for those.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

from ._api.comparisons import effective_rank, frechet_distance, principal_angles
from ._api.estimator import Estimator, checked_model
from ._api.projection import Projection, applied
from ._backends import HOST, Array, ArraySpec, noise, spec_of
from ._core.accuracy import PRODUCT_ERROR
from ._core.eigen import safe_divisor
from ._data import matrix_of
from ._docs import documented
from ._fit.missing import calibration
from ._interop import frames, labelled
from ._model import maps, quantiles
from ._model.apply import map_parts, projector
from ._model.likelihood import count_real
from ._model.maps import RowParts, squared_length
from ._model.model import Model
from ._moments.passes import moments_of
from ._options import one_of
from ._shapes import Shape

__all__ = [
    "contributions",
    "control_limits",
    "correlations",
    "cos2",
    "effective_rank",
    "frechet_distance",
    "hotelling_t2",
    "principal_angles",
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
# A long row is rounded more coarsely, by up to this many times the average variance.
_LONGEST_ROW = 4


@documented
class ControlLimits(NamedTuple):
    """The named tuple that `control_limits` returns.

    Attributes
    ----------
    $limits
    """

    t2: float
    q: float


@documented
class Rotated(NamedTuple):
    """The named tuple that `varimax` returns.

    Attributes
    ----------
    $rotated
    """

    loadings: Array
    rotation: Array


@documented
def correlations(fitted: Estimator) -> Array:
    """Return the correlation of each feature with the scores of each component.

    With `center=False` the results are cosines about the origin.

    Parameters
    ----------
    $fitted

    Returns
    -------
    array of shape (n_features, n_components)
        The correlations, from -1 to 1. A constant feature has 0.

    $stats_example
    >>> stats.correlations(fitted).round(2).tolist()
    [[1.0], [0.0]]
    """
    checked_model(fitted, "correlations")
    return fitted._derived(_correlations)


@documented
def contributions(fitted: Estimator, X: Any = None) -> Array:
    """Return the percentage of each component's variance that each feature gives.

    With `X`, return the percentage that each of its samples gives. A sample counts
    once, whatever its weight was in the fit.

    Parameters
    ----------
    $fitted
    $optional_samples

    Returns
    -------
    array of shape (n_features, n_components) or (..., n_samples, n_components)
        The percentages. Each column sums to 100 over the features, or over the fitted
        samples multiplied by their weights.

    $stats_example
    >>> stats.contributions(fitted).round(2).tolist()
    [[100.0], [0.0]]
    """
    model = checked_model(fitted, "contributions")
    if X is None:
        return fitted._derived(lambda model, _: 100 * model.components.T**2)
    each = 100 / (model.weight - model.ddof)
    return _of_rows(fitted, X, lambda rows: each * rows.whitened**2, (model.k,))


@documented
def cos2(fitted: Estimator, X: Any = None) -> Array:
    """Return the squared cosines, which say how well each component shows a feature.

    A feature's squared cosine is the fraction of its variance that the component
    explains. With `X`, the result is for samples: the fraction of a sample's squared
    distance from the mean that lies along the component. With `center=False`, both are
    measured from the origin.

    Parameters
    ----------
    $fitted
    $optional_samples

    Returns
    -------
    array of shape (n_features, n_components) or (..., n_samples, n_components)
        The fractions, from 0 to 1.

    $stats_example
    >>> stats.cos2(fitted, [[5, 5]]).round(2).tolist()
    [[0.36]]
    """
    model = checked_model(fitted, "cos2")
    if X is None:
        return fitted._derived(
            lambda model, float64: _correlations(model, float64) ** 2
        )
    unit = math.sqrt(model.total) or 1.0

    def shares(rows: RowParts) -> Array:
        scores = rows.scores / unit
        distance = squared_length(scores) + squared_length(rows.residuals / unit)
        return scores**2 / safe_divisor(spec_of(scores), distance)[:, None]

    return _of_rows(fitted, X, shares, (model.k,), halves=True)


@documented
def hotelling_t2(fitted: Estimator | Projection, X: Any) -> Array:
    """Return Hotelling's T², which finds outliers along the kept components.

    T² is the sum of a sample's squared scores, each divided by its explained variance.
    That is its squared Mahalanobis distance from the mean, within the kept components.

    Parameters
    ----------
    $fitted_or_frozen
    $samples

    Returns
    -------
    array of shape (..., n_samples)
        The T² of each sample. `control_limits` says which values are unusual.

    $sample_errors

    $stats_example
    >>> stats.hotelling_t2(fitted, [[2, 9], [6, 1]]).round(2).tolist()
    [0.0, 3.0]
    """
    if isinstance(fitted, Projection):
        return applied(fitted, X, "t2")
    return _of_rows(fitted, X, maps.hotelling_t2, (), calibrated="whitened")


@documented
def q_residuals(fitted: Estimator | Projection, X: Any) -> Array:
    """Return the Q statistic, which finds outliers that the components do not explain.

    Q is also called the squared prediction error (SPE). It is the squared distance of a
    sample from its reconstruction, after any scaling.

    Parameters
    ----------
    $fitted_or_frozen
    $samples

    Returns
    -------
    array of shape (..., n_samples)
        The Q of each sample. `control_limits` says which values are unusual.

    $sample_errors

    Notes
    -----
    The Q of a sample with missing values is scaled according to which are missing, so
    that one control limit serves all samples.

    $stats_example
    >>> stats.q_residuals(fitted, [[2, 9], [6, 1]]).round(2).tolist()
    [64.0, 0.0]
    """
    if isinstance(fitted, Projection):
        return applied(fitted, X, "q")
    return _of_rows(fitted, X, maps.q_residuals, (), calibrated="residuals")


@documented
def t2_contributions(fitted: Estimator, X: Any) -> Array:
    """Split each sample's T² among the features, to show why it is an outlier.

    Parameters
    ----------
    $fitted
    $samples

    Returns
    -------
    array of shape (..., n_samples, n_features)
        Each feature's part. A sample's parts sum to its T², and some may be negative.

    $sample_errors
    """
    model = checked_model(fitted, "t2_contributions")

    def each(rows: RowParts) -> Array:
        fit = projector(model, spec_of(rows.scores))
        z = rows.scores @ fit.components + rows.residuals
        # With missing values, the whitened scores have been scaled.
        plain = maps.squared_length(rows.scores * fit.inv_deviations)
        gains = maps.hotelling_t2(rows) / safe_divisor(spec_of(z), plain)
        pull = (rows.scores * fit.inv_deviations * fit.inv_deviations) @ fit.components
        return z * pull * gains[:, None]

    return _of_rows(fitted, X, each, fitted._feature_shape(), calibrated="whitened")


@documented
def q_contributions(fitted: Estimator, X: Any) -> Array:
    """Split each sample's Q among the features, to show why it is an outlier.

    Parameters
    ----------
    $fitted
    $samples

    Returns
    -------
    array of shape (..., n_samples, n_features)
        Each feature's squared residual, after any scaling. A sample's parts sum to its Q.

    $sample_errors
    """
    checked_model(fitted, "q_contributions")
    shape = fitted._feature_shape()
    return _of_rows(
        fitted, X, lambda rows: rows.residuals**2, shape, calibrated="residuals"
    )


@documented
def supplementary(fitted: Estimator, X: Any, columns: Any) -> Array:
    """Return the correlations of the scores with variables that were not in the fit.

    Parameters
    ----------
    $fitted
    $samples
    columns : array or data frame of shape (n_samples, n_columns) or (n_samples,)
        The supplementary variables, with a row for each sample of `X`. A missing value
        leaves its sample out of that variable's correlations.

    Returns
    -------
    array of shape (n_columns, n_components)
        The correlation of each variable with the scores of `X` on each component.

    Raises
    ------
    ValueError
        If `columns` does not have one row for each sample of `X`.
    """
    k, axis = checked_model(fitted, "supplementary").k, fitted._axis
    columns = labelled.for_rows(columns, X, fitted._labels, axis, "columns")
    extra, _ = frames.read(columns, name="columns")
    white = _of_rows(fitted, X, lambda rows: rows.whitened, (k,))
    rows = matrix_of(*fitted._as_one_array(white), fitting=False)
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
            moments = moments_of(both, covariance=True)
            sizes = safe_divisor(moments.spec, moments.variances) ** 0.5
            return moments.covariance[0, 1:] / sizes[0] / sizes[1:]

        each = [of(extra[:, j : j + 1]) for j in range(extra.shape[1])]
        return rows.spec.asarray(spec.factorization.xp.stack(each))


@documented
def table(
    fitted: Estimator,
    what: Literal["components", "loadings", "correlations", "contributions", "cos2"],
) -> Any:
    """Return the components, or a statistic of the features, as a pandas data frame.

    Parameters
    ----------
    $fitted
    what : {"components", "loadings", "correlations", "contributions", "cos2"}
        The fitted attribute, or the function of this module, that gives the values.

    Returns
    -------
    pandas.DataFrame of shape (n_features, n_components)
        The values, labelled by feature and by component: `PC1`, `PC2` and so on. For
        `"components"` the frame is transposed, so that it has the shape of `components_`.

    Raises
    ------
    ValueError
        If `what` is unknown.

    Examples
    --------
    >>> import pandas as pd
    >>> from anypca import PCA, stats
    >>> sizes = pd.DataFrame({"width": [0, 3, 6], "height": [0, 4, 8]})
    >>> stats.table(PCA(1).fit(sizes), "loadings")
            PC1
    width   3.0
    height  4.0
    """
    import pandas

    model = checked_model(fitted, "table")
    makers: dict[str, Callable[[Estimator], Array]] = {
        "components": lambda _: model.components.T,
        "loadings": lambda _: fitted.loadings_,
        "correlations": correlations,
        "contributions": contributions,
        "cos2": cos2,
    }
    values = HOST.copy(makers[one_of("what", what, tuple(makers))](fitted))
    labels = fitted._columns().flat.to_pandas()
    frame = pandas.DataFrame(values, labels, model.titles)
    return frame.T if what == "components" else frame


@documented
def control_limits(fitted: Estimator, alpha: float = 0.05) -> ControlLimits:
    """Return the values of T² and Q above which a new sample counts as an outlier.

    The limits assume that new samples come from the same Gaussian distribution as the
    fitted ones. Data with heavy tails exceeds them more often. The fitted samples exceed
    them less often, as they have drawn the components towards themselves.

    Parameters
    ----------
    $fitted
    alpha : float, default=0.05
        The false alarm rate: the fraction of ordinary samples that exceed each limit.

    Returns
    -------
    $limits

    Raises
    ------
    ValueError
        If `alpha` is not strictly between 0 and 1, or the fit had no more than
        `n_components + 1` samples.

    Notes
    -----
    The limit for T² comes from a scaled F distribution. The limit for Q comes from a
    shifted χ² distribution that matches the mean, variance and skewness of the
    residuals' Q, multiplied by a factor for the sample's leverage.

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, stats
    >>> X = np.random.default_rng(0).standard_normal((200, 3)) * [5, 1, 1]
    >>> fitted = PCA(1).fit(X)
    >>> limits = stats.control_limits(fitted, alpha=0.01)
    >>> (stats.q_residuals(fitted, [[5, 1, 0], [5, 9, 0]]) > limits.q).tolist()
    [False, True]
    """
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} must lie strictly between 0 and 1.")
    model = checked_model(fitted, "control_limits")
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


@documented
def varimax(fitted: Estimator) -> Rotated:
    """Rotate the loadings so that each feature loads on few components.

    Such loadings are easier to interpret. The rotation is found with Kaiser
    normalisation, which first gives each feature's loadings the same length.

    Parameters
    ----------
    $fitted

    Returns
    -------
    $rotated

    Raises
    ------
    ValueError
        If the rotation does not converge.

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, stats
    >>> fitted = PCA(2).fit(np.random.default_rng(0).random((50, 4)))
    >>> loadings, rotation = stats.varimax(fitted)
    >>> np.allclose(loadings, fitted.loadings_ @ rotation)
    True
    """
    model = checked_model(fitted, "varimax")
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
    raise ValueError(
        f"varimax did not settle in {_ROTATION_STEPS:,} steps. Lower n_components."
    )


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
    of_products = model.spec.eps**2 * (PRODUCT_ERROR**2 * model.total + (mean**2).sum())
    return float(of_products + _LONGEST_ROW * model.input_rounding)


def _of_rows(
    fitted: Estimator,
    X: Any,
    function: Callable[[RowParts], Array],
    gives: Shape,
    *,
    halves: bool = False,
    calibrated: calibration.Part | None = None,
) -> Array:
    """Squares would overflow float16, so only results that ask for `halves` get them."""
    model, width = checked_model(fitted, None), math.prod(gives) if gives else None
    adjust = (
        partial(calibration.as_if_complete, model, calibrated) if calibrated else None
    )
    each = partial(map_parts, function, width, halves, adjust=adjust)
    return fitted._map(each, X, gives, halves=halves)
