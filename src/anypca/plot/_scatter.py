"""Samples as points, coloured by labels or values."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from .._api.estimator import Estimator, checked_model
from .._backends import HOST, Array, is_dask, to_numpy
from .._fit.project import transform
from .._options import is_integer
from ._canvas import PLAIN, axes, label

_POINTS, _GROUPS = 20_000, 20
# A thinned plot still shows this many extremes of each axis, and rows of each group.
_RARE = 25


def scores(
    fitted: Estimator,
    X: Any,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    ax: Any = None,
) -> Any:
    """Draw the samples of `X` on two or three components; return `ax`.

    `color` has one entry per sample. Text, categories or up to 20 distinct whole numbers
    get a legend; dates and other numbers get a colour bar. Past 20,000 samples a random
    share is drawn, with the most extreme ones and some of every group.
    """
    check_components(fitted, components, (2, 3))
    points = _points(fitted, X, components)
    solid = len(components) == 3
    dates = None if color is None else _dates(color)
    dated = dates is not None
    values, names = _colours(dates if dated else color, len(points), dated)
    ax = axes(ax, (6.8, 5.2), solid=solid)
    shown = _thinned(points, values if names else None)
    crowd = max(1.0, len(shown) / 500)
    style: dict[str, Any] = {
        "s": 18 / crowd**0.5,
        "alpha": 0.8 / crowd**0.15,
        "linewidths": 0,
    }
    if solid:
        style["depthshade"] = False
        ax.set_box_aspect(None, zoom=0.88)  # or the third label falls off the figure
    if names and values is not None:
        rare = (np.bincount(values) <= _RARE) & (crowd > 4)
        shown = shown[np.argsort(rare[values[shown]], stable=True)]  # those on top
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
        if dates is not None:
            from matplotlib import dates as calendar

            bar.locator = calendar.AutoDateLocator()  # type: ignore[no-untyped-call]
            bar.formatter = calendar.ConciseDateFormatter(bar.locator)  # type: ignore[no-untyped-call]
    name_axes(ax, fitted, components)
    if len(shown) < len(points):
        note = f"{len(shown):,} of {len(points):,} samples"
        ax.set_title(note, loc="right", size="small")
    return ax


def name_axes(ax: Any, fitted: Estimator, components: Sequence[int]) -> None:
    shares = HOST.asarray(fitted.explained_variance_ratio_)
    for axis, i in zip("xyz", components, strict=False):
        ax.set(**{f"{axis}label": f"PC{i + 1} ({shares[i]:.1%})"})


def check_components(fitted: Estimator, chosen: Any, counts: tuple[int, ...]) -> None:
    k = checked_model(fitted).k
    valid = np.ndim(chosen) == 1 and all(is_integer(i) and 0 <= i < k for i in chosen)
    if not valid or len(chosen) not in counts:
        raise ValueError(
            f"components={chosen!r} must be {' or '.join(map(str, counts))} indices "
            f"from 0 to {k - 1}, as the fit has {k} components."
        )


def _points(fitted: Estimator, X: Any, components: Sequence[int]) -> Array:
    model, whitening = fitted._model(), fitted._whitening()
    # ZCA output has no component axes, so it is drawn before its last rotation.
    whitening = replace(whitening, kind=bool(whitening.kind))
    found = fitted._map(partial(transform, model, whitening, "forward"), X, model.k)
    index: list[Any] = [slice(None)] * found.ndim
    columns = []
    for i in components:
        index[-1 if fitted.feature_axis is None else fitted.feature_axis] = int(i)
        columns.append(_on_host(found[tuple(index)]).ravel())
    return np.stack(columns, axis=1).astype(float)


def _on_host(x: Any) -> Array:
    return to_numpy(x) if is_array_api_obj(x) and not is_dask(x) else np.asarray(x)


def _dates(color: Any) -> Array | None:
    """Return dates as matplotlib's numbers, or None if these are no dates."""
    values = _on_host(color).ravel()
    if values.dtype.kind != "M" and not any(isinstance(v, date) for v in values[:100]):
        return None
    from matplotlib import dates

    number: Any = dates.date2num
    if values.dtype.kind == "M":
        return number(values)
    days = [number(v) if isinstance(v, date) and v == v else np.nan for v in values]
    return np.array(days)


def _order(color: Any) -> list[str]:
    """Return the categories of an ordered column, as text."""
    kind = getattr(color, "dtype", None)
    ordered = getattr(kind, "ordered", type(kind).__name__ == "Enum")  # pandas, polars
    return [str(each) for each in getattr(kind, "categories", ())] if ordered else []


def _colours(color: Any, n: int, scale: bool) -> tuple[Array | None, list[str]]:
    """Return a number for each sample and, if those number groups, their names."""
    if color is None:
        return None, []
    if isinstance(color, str):
        raise TypeError(f"color takes one entry per sample, such as table[{color!r}].")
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
    if numeric and (scale or len(groups) > _GROUPS or (groups != groups.round()).any()):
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
