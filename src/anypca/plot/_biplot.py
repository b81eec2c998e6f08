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
from ._arrows import draw_arrows
from ._canvas import axes
from ._scatter import check_components, name_axes, scores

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
    ax: Any = None,
) -> Any:
    """Draw the samples as points and the features as arrows, on two components.

    Each arrow shows the loadings of one feature, and points to where that feature is
    large. All arrows are multiplied by one factor to match the spread of the
    points, so compare them with each other and not with the ticks. Only the 30 longest
    are drawn. Their labels stand beside the data, and get smaller on small axes.

    Parameters
    ----------
    $plotted_fit
    X : array or data frame of shape (n_samples, n_features)
        The samples to draw, in any form that `transform` accepts.
    color : array-like of shape (n_samples,), optional
        A group, number or time for each sample, as in `scores`.
    $plane
    $ax

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex, if `components` does not name two
        of its components, or if `X` or `color` has the wrong shape.
    TypeError
        If `fitted` is not an anypca estimator, or if `color` is a single string.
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
    names, rows = feature_labels(fitted._model()), strongest(loadings, _ARROWS)
    is_new = ax is None
    ax = scores(fitted, X, color, components=components, ax=axes(ax, (9.5, 6.0)))
    tips = _stretched(loadings[rows], np.asarray(ax.collections[-1].get_offsets()))
    names, colours = [names[row] for row in rows], [_RED] * len(rows)
    _note_omitted(ax, fitted)
    draw_arrows(ax, tips, names, colours, shrink_figure=is_new)
    return ax


@documented
def circle(
    fitted: Estimator,
    X: Any = None,
    supplementary: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    ax: Any = None,
) -> Any:
    """Draw the correlation circle of two components.

    Each feature is an arrow, whose coordinates are the feature's correlations with the
    scores of the two components. An arrow that reaches the unit circle belongs to a
    feature that these components explain completely. Only the 30 longest are drawn.

    Parameters
    ----------
    $plotted_fit
    X : array or data frame of shape (n_samples, n_features), optional
        The samples that `supplementary` describes. Pass both or neither.
    supplementary : array or data frame of shape (n_samples, n_columns), optional
        Numeric columns that were not part of the fit, to add as blue arrows. A single
        column may have the shape (n_samples,).
    $plane
    $ax

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex, if `components` does not name two
        of its components, if only one of `X` and `supplementary` is given, or if their
        numbers of rows differ.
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
    names, rows = feature_labels(fitted._model()), strongest(tips, _ARROWS)
    tips, names, colours = tips[rows], [names[row] for row in rows], [_RED] * len(rows)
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
        tips, names = np.r_[tips, more[:, list(components)]], [*names, *map(str, given)]
        colours += ["C0"] * len(more)
    is_new = ax is None
    ax, turn = axes(ax, (9.5, 5.6)), np.linspace(0, 2 * np.pi, 200)
    ax.plot(np.cos(turn), np.sin(turn), color="0.6", lw=0.8)
    name_axes(ax, fitted, components)
    _note_omitted(ax, fitted)
    draw_arrows(ax, tips, names, colours, shrink_figure=is_new)
    return ax


def _note_omitted(ax: Any, fitted: Estimator) -> None:
    if (d := fitted._model().d) > _ARROWS:
        ax.set_title(f"{_ARROWS} longest of {d:,} arrows", loc="left", size="small")


def _stretched(loadings: Array, points: Array) -> Array:
    """Multiply all loadings by one factor, to reach about as far as the points."""
    reach = abs(points).max(axis=0, initial=0)
    if not reach.any() or not loadings.any():
        return loadings
    # Otherwise, points that lie along one axis could shrink the arrows to nothing.
    reach = np.maximum(reach, reach.max() / 2)
    return loadings * (_ARROW_REACH / abs(loadings / reach).max())
