"""The biplot and the correlation circle, which draw features as arrows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import stats
from .._api.estimator import Estimator
from .._backends import HOST, Array
from .._docs import documented
from .._interop import frames
from .._model.summary import feature_labels, strongest
from ._arrows import Arrow, draw_arrows
from ._canvas import axes, note_above
from ._groups import on_host
from ._scatter import check_components, name_axes, scatter

_ARROWS = 30
_ARROW_REACH = 0.9  # as a fraction of the largest score
_RED = "#7a1f1f"


@documented
def biplot(
    fitted: Estimator,
    X: Any,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    features: Sequence[Any] | None = None,
    ellipses: bool | float = False,
    labels: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the samples as points and the features as arrows, on two components.

    Each arrow shows the loadings of one feature, and points to where that feature is
    large. All arrows are multiplied by one factor to match the spread of the
    points, so compare them with each other and not with the ticks.

    Parameters
    ----------
    $plotted_fit
    X : array or data frame of shape (n_samples, n_features)
        The samples to draw, in any form that `transform` accepts.
    color : array-like of shape (n_samples,), optional
        A group, number or time for each sample, as in `scores`.
    $plane
    $features
    $ellipses
    $point_labels
    $ax

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex, if `components` does not name two
        of its components, if a feature is unknown, or if `scores` would refuse the samples.
    TypeError
        If `fitted` is not an anypca estimator, or if `color` or `labels` is one string.
    $needs_matplotlib

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, plot
    >>> X = np.random.default_rng(0).normal(size=(100, 4)) * [4, 3, 2, 1]
    >>> ax = plot.biplot(PCA(2).fit(X), X, color=X[:, 0] > 0)
    >>> [text.get_text() for text in ax.texts if text.get_text()]
    ['x0', 'x1', 'x2', 'x3']
    """
    check_components(fitted, components, (2,))
    loadings = HOST.asarray(fitted.loadings_)[:, list(components)]
    rows = _chosen(fitted, features, loadings)
    drawn = scatter(
        fitted,
        X,
        color,
        components,
        ellipses=ellipses,
        labels=labels,
        ax=ax,
        size=(8.0, 5.6),
    )
    tips = _stretched(loadings[rows], drawn.points)
    _draw_features(drawn.ax, fitted, rows, tips, features is not None)
    drawn.label_points()
    return drawn.ax


@documented
def circle(
    fitted: Estimator,
    X: Any = None,
    supplementary: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    features: Sequence[Any] | None = None,
    ax: Any = None,
) -> Any:
    """Draw the correlation circle of two components.

    Each feature is an arrow, whose coordinates are the feature's correlations with the
    scores of the two components. An arrow that reaches the unit circle belongs to a
    feature that these components explain completely.

    Parameters
    ----------
    $plotted_fit
    X : array or data frame of shape (n_samples, n_features), optional
        The samples that `supplementary` describes. Pass both or neither.
    supplementary : array or data frame of shape (n_samples, n_columns), optional
        Numeric columns that were not part of the fit, to add as blue arrows. A single
        column may have the shape (n_samples,).
    $plane
    $features
    $ax

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex, if `components` does not name two
        of its components, if a feature is unknown, if only one of `X` and `supplementary`
        is given, or if their numbers of rows differ.
    TypeError
        If `fitted` is not an anypca estimator.
    $needs_matplotlib

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, plot
    >>> X = np.random.default_rng(0).normal(size=(100, 4)) * [4, 3, 2, 1]
    >>> ax = plot.circle(PCA(2).fit(X), X, supplementary=X.sum(axis=1))
    >>> [text.get_text() for text in ax.texts if text.get_text()]
    ['x0', 'x1', 'x2', 'x3', 's0']
    """
    check_components(fitted, components, (2,))
    tips = HOST.asarray(stats.correlations(fitted))[:, list(components)]
    rows, extra = _chosen(fitted, features, tips), []
    if (X is None) != (supplementary is None):
        raise ValueError(
            "Pass both X and supplementary, or neither: supplementary columns need the "
            "rows of X, to be correlated with their scores."
        )
    if X is not None:
        more = HOST.asarray(stats.supplementary(fitted, X, supplementary))
        given = frames.read(supplementary)[1] or [
            getattr(supplementary, "name", None) or f"s{j}" for j in range(len(more))
        ]
        extra = [
            Arrow(tip=tip, name=str(name), colour="C0", is_asked_for=True)
            for tip, name in zip(more[:, list(components)], given, strict=True)
        ]
    ax, turn = axes(ax, (7.2, 5.6)), np.linspace(0, 2 * np.pi, 200)
    ax.plot(np.cos(turn), np.sin(turn), color="0.6", lw=0.8)
    name_axes(ax, fitted, components)
    _draw_features(ax, fitted, rows, tips[rows], features is not None, extra)
    return ax


def _chosen(fitted: Estimator, features: Any, tips: Array) -> list[int]:
    """Return the positions of the features to draw."""
    if features is None:
        return strongest(tips, _ARROWS)
    known = feature_labels(fitted._model())
    places = {name: i for i, name in enumerate(known)}
    if not fitted._model().names:
        places |= {str(i): i for i in places.values()}
    asked = (
        features if isinstance(features, list | tuple) else on_host(features).ravel()
    )
    names = [str(each) for each in asked]
    unknown = [name for name in names if name not in places]
    if unknown or not names:
        raise ValueError(
            f"features must name some of the fit's features, such as {known[0]!r}; got "
            f"{unknown[:3]}."
        )
    return list(dict.fromkeys(places[name] for name in names))


def _draw_features(
    ax: Any,
    fitted: Estimator,
    rows: list[int],
    tips: Array,
    are_asked_for: bool,
    extra: Sequence[Arrow] = (),
) -> None:
    names = feature_labels(fitted._model())
    arrows = [
        Arrow(tip=tip, name=names[row], colour=_RED, is_asked_for=are_asked_for)
        for row, tip in zip(rows, tips, strict=True)
    ]
    note = note_above(ax, "left")
    n_named = draw_arrows(ax, [*arrows, *extra]) - len(extra)
    drawn = f"{len(rows)} arrows"
    if len(rows) < len(names):
        drawn = f"the {len(rows)} longest of {len(names):,} arrows"
    if not are_asked_for and n_named < len(names):
        note.set_text(f"Labels on {n_named} of {drawn}")


def _stretched(loadings: Array, points: Array) -> Array:
    """Multiply all loadings by one factor, to reach about as far as the points."""
    reach = abs(points).max(axis=0, initial=0)
    if not reach.any() or not loadings.any():
        return loadings
    # Otherwise, points that lie along one axis could shrink the arrows to nothing.
    reach = np.maximum(reach, reach.max() / 2)
    return loadings * (_ARROW_REACH / abs(loadings / reach).max())
