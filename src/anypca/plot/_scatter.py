"""Samples as points, coloured by labels or values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from .._api.estimator import Estimator, checked_model
from .._backends import HOST, Array, is_dask, to_numpy
from .._docs import documented
from .._interop import labelled
from .._model.apply import transform
from .._options import is_integer
from ._canvas import PLAIN, axes, label
from ._times import time_scale

_POINTS, _GROUPS = 20_000, 20
# A plot of a random subset still shows this many samples from each end of each axis, and
# from each group.
_RARE = 25


@documented
def scores(
    fitted: Estimator,
    X: Any,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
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
        A value for each sample. Text, ordered categories and up to 20 distinct whole
        numbers get a legend; if there are more than 20 groups, the smallest share one
        entry. Other numbers, dates, periods of one frequency and time spans get a colour
        bar, and their missing values are grey.
    components : sequence of 2 or 3 ints, default (0, 1)
        The components on the axes, counted from 0. Three give a 3-D plot.
    $ax
        Three components need axes made with ``projection="3d"``.

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex, if `components` does not name two
        or three of its components, if `X` or `color` has the wrong shape, or if `ax`
        has the wrong number of dimensions.
    TypeError
        If `fitted` is not an anypca estimator, or if `color` is a single string.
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
    points = _points(fitted, X, components)
    is_3d = len(components) == 3
    color = labelled.for_rows(color, X, fitted._labels, fitted._axis, "color")
    times = None if color is None else time_scale(_on_host(color).ravel())
    values, names = _colours(
        times.numbers if times else color, len(points), bool(times)
    )
    ax = axes(ax, (6.8, 5.2), is_3d=is_3d)
    shown = _thinned(points, values if names else None)
    crowd = max(1.0, len(shown) / 500)
    style: dict[str, Any] = {
        "s": 18 / crowd**0.5,
        "alpha": 0.8 / crowd**0.15,
        "linewidths": 0,
    }
    if is_3d:
        style["depthshade"] = False
        ax.set_box_aspect(None, zoom=0.88)  # or the third label falls off the figure
        ax.locator_params(nbins=5)  # more ticks would run into each other
    if names and values is not None:
        rare = (np.bincount(values) <= _RARE) & (crowd > 4)
        shown = shown[
            np.argsort(rare[values[shown]], stable=True)
        ]  # rare groups on top
        style["c"] = _palette(len(names))[values[shown]]
        style["s"] = np.where(rare[values[shown]], 18, style["s"])
    elif values is not None:
        style |= {"c": values[shown], "plotnonfinite": True}
    dots = ax.scatter(*points[shown].T, rasterized=crowd > 10, **style)
    if names:
        _legend(ax, names)
    elif values is not None:
        dots.set_cmap(dots.get_cmap().with_extremes(bad="0.7"))
        bar = ax.figure.colorbar(dots, ax=ax, shrink=0.8)
        bar.solids.set_alpha(1)
        if times:
            times.label_bar(bar)
    name_axes(ax, fitted, components)
    if len(shown) < len(points):
        note = f"{len(shown):,} of {len(points):,} samples"
        ax.set_title(note, loc="right", size="small")
    return ax


def name_axes(ax: Any, fitted: Estimator, components: Sequence[int]) -> None:
    shares = HOST.asarray(fitted.explained_variance_ratio_)
    titles = checked_model(fitted, "anypca.plot").titles
    for axis, i in zip("xyz", components, strict=False):
        ax.set(**{f"{axis}label": f"{titles[i]} ({shares[i]:.1%})"})


def check_components(fitted: Estimator, chosen: Any, counts: tuple[int, ...]) -> None:
    k = checked_model(fitted, "anypca.plot").k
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
        columns.append(_on_host(found[tuple(index)]).ravel())
    return np.stack(columns, axis=1).astype(float)


def _on_host(x: Any) -> Array:
    return to_numpy(x) if is_array_api_obj(x) and not is_dask(x) else np.asarray(x)


def _order(color: Any) -> list[str]:
    """Return the categories of an ordered column, as text."""
    kind = getattr(color, "dtype", None)
    ordered = getattr(kind, "ordered", type(kind).__name__ == "Enum")  # pandas, polars
    return [str(each) for each in getattr(kind, "categories", ())] if ordered else []


def _colours(color: Any, n: int, continuous: bool) -> tuple[Array | None, list[str]]:
    """Return a number for each sample, and the names of the groups if there are groups.

    With `continuous`, whole numbers are never taken as groups.
    """
    if color is None:
        return None, []
    if isinstance(color, str):
        raise TypeError(
            f"color takes one entry per sample, not a name. Pass the column itself, "
            f"such as table[{color!r}]."
        )
    values = _on_host(color).ravel()
    if len(values) != n:
        raise ValueError(f"color has {len(values)} entries, but X has {n} samples.")
    order = {name: at for at, name in enumerate(_order(color))}
    numeric = values.dtype.kind in "iuf" and not order
    labels = values if numeric else values.astype(str)
    groups, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if order:
        places = [order.get(group, len(order)) for group in groups]
        ranks = np.argsort(places, stable=True)
        groups, codes, sizes = groups[ranks], np.argsort(ranks)[codes], sizes[ranks]
    if numeric and (
        continuous or len(groups) > _GROUPS or (groups != groups.round()).any()
    ):
        return values, []
    names = [label(int(group) if numeric else group) for group in groups]
    if len(groups) <= _GROUPS:
        return codes, names
    common = np.sort(np.argsort(-sizes, stable=True)[: _GROUPS - 1])
    renumbered = np.full(len(groups), _GROUPS - 1)
    renumbered[common] = range(_GROUPS - 1)
    others = f"{len(groups) - len(common):,} others"
    return renumbered[codes], [*(names[i] for i in common), others]


def _thinned(points: Array, codes: Array | None) -> Array:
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
    return order[keep]


def _palette(count: int) -> Array:
    from matplotlib import colormaps

    paired = colormaps["tab20"](range(_GROUPS))
    return np.concatenate([paired[::2], paired[1::2]])[:count]


def _legend(ax: Any, names: list[str]) -> None:
    from matplotlib.lines import Line2D

    dots = [Line2D([], [], marker="o", ls="", color=c) for c in _palette(len(names))]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Only a layout engine makes room beside the axes.
    where = beside if ax.figure.get_layout_engine() else {"loc": "upper right"}
    blanks = ["?"] * len(names)
    legend = ax.legend(dots, blanks, fontsize="small", handletextpad=0.1, **where)
    # Set afterwards, because a legend drops labels that start with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
