"""Samples as points, coloured by labels or values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._api.estimator import Estimator, checked_model
from .._backends import HOST, Array
from .._docs import documented
from .._interop import labelled
from .._model.apply import transform
from .._options import is_integer
from ._canvas import axes, note_above
from ._ellipses import coverage_of, draw_ellipse
from ._groups import GREY, Group, add_legend, colours, on_host, point_names
from ._labels import name_points
from ._times import time_scale

_POINTS = 20_000
# A plot of a random subset still shows this many samples from each end of each axis, and
# from each group.
_RARE = 25


class Scatter(NamedTuple):
    ax: Any
    points: Array  # those that were drawn
    label_points: Callable[[], None]  # to be called once the limits are final


@documented
def scores(
    fitted: Estimator,
    X: Any,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    ellipses: bool | float = False,
    labels: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the samples as a scatter plot of their scores on two or three components.

    With more than 20,000 samples, the plot shows a random subset of that size, plus the
    most extreme samples and some samples of every group.

    Parameters
    ----------
    $plotted_fit
    X : array or data frame of shape (n_samples, n_features)
        The samples to draw, in any form that `transform` accepts.
    color : array-like of shape (n_samples,), optional
        A value for each sample. Text, categories and up to 20 distinct whole
        numbers get a legend; if there are more than 20 groups, the smallest share one
        entry. Other numbers, dates, periods of one frequency and time spans get a colour
        bar. Missing values are grey. A category keeps its colour in every plot.
    components : sequence of 2 or 3 ints, default (0, 1)
        The components on the axes, counted from 0. Three give a 3-D plot, which has
        no ellipses or labels.
    $ellipses
    $point_labels
    $ax
        Three components need axes made with ``projection="3d"``.

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex, if `components` does not name two
        or three of its components, if `X`, `color` or `labels` has the wrong shape, if
        `ax` has the wrong number of dimensions, or if ellipses have no groups.
    TypeError
        If `fitted` is not an anypca estimator, or if `color` or `labels` is one string.
    $needs_matplotlib

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, plot
    >>> X = np.random.default_rng(0).normal(size=(100, 4)) * [4, 3, 2, 1]
    >>> ax = plot.scores(PCA(2).fit(X), X, color=np.where(X[:, 0] > 0, "high", "low"))
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['high', 'low']
    """
    check_components(fitted, components, (2, 3))
    drawn = scatter(
        fitted,
        X,
        color,
        components,
        ellipses=ellipses,
        labels=labels,
        ax=ax,
        size=(6.8, 5.2),
    )
    drawn.label_points()
    return drawn.ax


def scatter(
    fitted: Estimator,
    X: Any,
    color: Any,
    components: Sequence[int],
    *,
    ellipses: Any,
    labels: Any,
    ax: Any,
    size: tuple[float, float],
) -> Scatter:
    """Draw all of a scores plot but the labels, which must wait for its final limits."""
    is_3d, coverage = len(components) == 3, coverage_of(ellipses)
    has_labels = labels is not None and labels is not False
    if is_3d and (coverage or has_labels):
        raise ValueError(
            "ellipses and labels need a plot of two components, not three."
        )
    points = _points(fitted, X, components)

    def for_rows(values: Any, what: str) -> Any:
        return labelled.for_rows(values, X, fitted._labels, fitted._axis, what)

    color = for_rows(color, "color")
    times = None if color is None else time_scale(on_host(color).ravel())
    values, groups = colours(
        times.numbers if times else color, len(points), bool(times)
    )
    if coverage and values is not None and not groups:
        raise ValueError(
            "ellipses need groups, but color holds numbers or times on a scale. Pass a "
            "group for each sample, or no color."
        )
    names = (
        point_names(for_rows(labels, "labels"), X, len(points)) if has_labels else []
    )
    shown = _thinned(points, values if groups else None, names)

    ax = axes(ax, size, is_3d=is_3d)
    dots = _draw_dots(ax, points, values, groups, shown)
    if groups:
        add_legend(ax, groups)
    elif values is not None:
        dots.set_cmap(dots.get_cmap().with_extremes(bad=GREY))
        bar = ax.figure.colorbar(dots, ax=ax, shrink=0.8)
        bar.solids.set_alpha(1)
        if times:
            times.label_bar(bar)
    if coverage and not groups:
        draw_ellipse(ax, points, coverage, "0.4")
    for index, group in enumerate(groups):
        if coverage and group.is_one:
            draw_ellipse(ax, points[values == index], coverage, group.colour)
    name_axes(ax, fitted, components)
    if len(shown) < len(points):
        note_above(ax, "right").set_text(f"{len(shown):,} of {len(points):,} samples")

    def label_points() -> None:
        if n_given := sum(map(bool, names)):
            name_points(ax, points[shown], [names[i] for i in shown], n_given)

    return Scatter(ax, points[shown], label_points)


def _draw_dots(
    ax: Any, points: Array, values: Array | None, groups: list[Group], shown: Array
) -> Any:
    crowd = max(1.0, len(shown) / 500)
    style: dict[str, Any] = {
        "s": 18 / crowd**0.5,
        "alpha": 0.8 / crowd**0.15,
        "linewidths": 0,
    }
    if points.shape[1] == 3:
        style["depthshade"] = False
        ax.set_box_aspect(None, zoom=0.88)  # or the third label falls off the figure
        ax.locator_params(nbins=5)  # more ticks would run into each other
    if groups and values is not None:
        rare = (np.bincount(values) <= _RARE) & (crowd > 4)
        shown = shown[np.argsort(rare[values[shown]], stable=True)]  # rare ones on top
        style["c"] = np.array([each.colour for each in groups])[values[shown]]
        style["s"] = np.where(rare[values[shown]], 18, style["s"])
    elif values is not None:
        style |= {"c": values[shown], "plotnonfinite": True}
    return ax.scatter(*points[shown].T, rasterized=crowd > 10, **style)


def name_axes(ax: Any, fitted: Estimator, components: Sequence[int]) -> None:
    shares = HOST.asarray(fitted.explained_variance_ratio_)
    titles = checked_model(fitted, "anypca.plot").titles
    for axis, i in zip("xyz", components, strict=False):
        ax.set(**{f"{axis}label": f"{titles[i]} ({shares[i]:.1%})"})


def check_components(fitted: Estimator, chosen: Any, counts: tuple[int, ...]) -> None:
    k = checked_model(fitted, "anypca.plot").k
    if k == 1:
        raise ValueError(
            "This plot needs two components, but the fit has one. Keep more."
        )
    valid = np.ndim(chosen) == 1 and all(is_integer(i) and 0 <= i < k for i in chosen)
    if not valid or len(chosen) not in counts:
        raise ValueError(
            f"components={chosen!r} must be {' or '.join(map(str, counts))} indices "
            f"from 0 to {k - 1}, as the fit has {k} components."
        )


def _points(fitted: Estimator, X: Any, components: Sequence[int]) -> Array:
    model, whitening = fitted._model(), fitted._whitening()
    # ZCA rotates the whitened scores back to the features, so draw them before that step.
    whitening = replace(whitening, kind=bool(whitening.kind))
    found = fitted._map(partial(transform, whitening, "forward"), X, (model.k,))
    found, axis = fitted._as_one_array(found)
    index: list[Any] = [slice(None)] * found.ndim
    columns = []
    for i in components:
        index[axis] = int(i)
        columns.append(on_host(found[tuple(index)]).ravel())
    return np.stack(columns, axis=1).astype(float)


def _thinned(points: Array, codes: Array | None, names: list[str]) -> Array:
    """Return the rows to draw, shuffled so that no group hides another."""
    order = np.random.default_rng(0).permutation(len(points))
    keep = np.arange(len(order)) < _POINTS
    if len(order) > _POINTS:
        ranks = np.argpartition(points[order], (_RARE, -_RARE), axis=0)
        keep[ranks[:_RARE]] = keep[ranks[-_RARE:]] = True
        if codes is not None:
            codes = codes[order]
            for group in range(codes.max() + 1):
                keep[np.flatnonzero(codes == group)[:_RARE]] = True
        if len(named := np.flatnonzero(np.array(names, object))) <= _POINTS:
            keep |= np.isin(order, named)
    return order[keep]
