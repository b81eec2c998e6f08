"""What users give for each sample: a group, a number to colour it by, or a label."""

from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj

from .._backends import Array, is_dask, to_numpy
from .._interop import frames
from ._canvas import PLAIN, label

_GROUPS = 20
_MISSING = {"None", "nan", "NaT", "<NA>"}  # as NumPy and pandas print a missing value


class Colours(NamedTuple):
    values: Array | None  # a number for each sample, or the index of its name
    names: list[str]  # the entries of the legend
    n_groups: int  # the names that stand for one group each; a last may pool the rest


def on_host(x: Any) -> Array:
    return to_numpy(x) if is_array_api_obj(x) and not is_dask(x) else np.asarray(x)


def point_names(labels: Any, X: Any, n: int) -> list[str]:
    """Return the text for each sample, which is empty if it is to have no label."""
    values = np.full(n, True) if labels is True else _one_each(labels, "labels", n)
    if values.dtype == bool:
        index = frames.index_of(X)
        own = (
            np.arange(n).astype(str)
            if index is None
            else index.to_flat_index().astype(str)
        )
        return list(np.where(values, own, ""))
    if values.dtype.kind == "M":
        return [_text(each) for each in np.datetime_as_string(values, "auto")]
    return [_text(each) for each in values]


def _text(value: Any) -> str:
    text = str(value)
    return "" if text in _MISSING else text


def _one_each(given: Any, what: str, n: int) -> Array:
    if isinstance(given, str):
        raise TypeError(
            f"{what} takes one entry per sample, not a name. Pass the column itself, "
            f"such as table[{given!r}]."
        )
    values = on_host(given).ravel()
    if len(values) != n:
        raise ValueError(f"{what} has {len(values)} entries, but X has {n} samples.")
    return values


def _order(color: Any) -> list[str]:
    """Return the categories of an ordered column, as text."""
    kind = getattr(color, "dtype", None)
    ordered = getattr(kind, "ordered", type(kind).__name__ == "Enum")  # pandas, polars
    return [str(each) for each in getattr(kind, "categories", ())] if ordered else []


def colours(color: Any, n: int, continuous: bool) -> Colours:
    """Read a value for each sample as a group, or else as a number on a scale.

    With `continuous`, whole numbers are never taken as groups.
    """
    if color is None:
        return Colours(None, [], 0)
    values = _one_each(color, "color", n)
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
        return Colours(values, [], 0)
    names = [label(int(group) if numeric else group) for group in groups]
    if len(groups) <= _GROUPS:
        return Colours(codes, names, len(names))
    common = np.sort(np.argsort(-sizes, stable=True)[: _GROUPS - 1])
    renumbered = np.full(len(groups), _GROUPS - 1)
    renumbered[common] = range(_GROUPS - 1)
    others = f"{len(groups) - len(common):,} others"
    return Colours(
        renumbered[codes], [*(names[i] for i in common), others], len(common)
    )


def palette(count: int) -> Array:
    from matplotlib import colormaps

    paired = colormaps["tab20"](range(_GROUPS))
    return np.concatenate([paired[::2], paired[1::2]])[:count]


def add_legend(ax: Any, names: list[str]) -> None:
    from matplotlib.lines import Line2D

    dots = [Line2D([], [], marker="o", ls="", color=c) for c in palette(len(names))]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Only a layout engine makes room beside the axes.
    where = beside if ax.figure.get_layout_engine() else {"loc": "upper right"}
    blanks = ["?"] * len(names)
    legend = ax.legend(dots, blanks, fontsize="small", handletextpad=0.1, **where)
    # Set afterwards, because a legend drops labels that start with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
