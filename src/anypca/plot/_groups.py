"""What users give for each sample: a group, a number to colour it by, or a label."""

from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj

from .._backends import Array, is_dask, to_numpy
from .._interop import frames
from ._canvas import PLAIN, label

_GROUPS = 20
GREY = 0.7, 0.7, 0.7, 1.0  # for missing values
# How NumPy and pandas print their missing values.
_MISSING = {"None", "nan", "NaT", "<NA>"}


class Group(NamedTuple):
    name: str
    colour: Array
    is_one: bool = True  # it stands neither for several groups nor for missing values


class Colours(NamedTuple):
    values: Array | None  # a number for each sample, or the index of its group
    groups: list[Group]  # empty if the numbers are on a scale


def on_host(x: Any) -> Array:
    return to_numpy(x) if is_array_api_obj(x) and not is_dask(x) else np.asarray(x)


def colours(color: Any, n: int, continuous: bool) -> Colours:
    """Read a value for each sample as a group, or else as a number on a scale.

    With `continuous`, whole numbers are never taken as groups.
    """
    if color is None:
        return Colours(None, [])
    known, is_known = _one_each(color, "color", n)
    categories = _categories(color)
    is_numeric = known.dtype.kind in "iuf"
    found, codes, sizes = np.unique(
        known if is_numeric else known.astype(str),
        return_inverse=True,
        return_counts=True,
    )
    is_whole = is_numeric and (np.isfinite(found) & (found == found.round())).all()
    can_be_groups = is_whole and not continuous and len(found) <= _GROUPS
    if is_numeric and not (categories or can_be_groups):
        numbers = np.full(n, np.nan)
        numbers[is_known] = known
        return Colours(numbers, [])
    distinct = [int(each) for each in found] if is_whole else found.tolist()
    groups, group_of = _groups(distinct, sizes, categories)
    indices = np.full(n, len(groups))
    indices[is_known] = group_of[codes]
    if not is_known.all():
        groups.append(Group("missing", np.array(GREY), is_one=False))
    return Colours(indices, groups)


def _groups(
    distinct: list[Any], sizes: Array, categories: list[Any]
) -> tuple[list[Group], Array]:
    """Return the entries of the legend, and the entry of each distinct value."""
    # A category has its colour whichever others are present, so that panels agree.
    places = {each: at for at, each in enumerate(categories or distinct)}
    ranks, palette = np.array([places[each] for each in distinct], int), _palette()
    is_pooled = len(distinct) > _GROUPS
    common = np.argsort(-sizes, stable=True)[: _GROUPS - is_pooled]
    common = common[np.argsort(ranks[common])]
    shades = palette[ranks[common] if len(places) <= _GROUPS else range(len(common))]
    groups = [
        Group(label(distinct[i]), shade)
        for i, shade in zip(common, shades, strict=True)
    ]
    if is_pooled:
        others = f"{len(distinct) - len(common):,} others"
        groups.append(Group(others, palette[-1], is_one=False))
    group_of = np.full(len(distinct), len(common))
    group_of[common] = range(len(common))
    return groups, group_of


def point_names(labels: Any, X: Any, n: int) -> list[str]:
    """Return the text for each sample, which is empty if it is to have no label."""
    given = np.ones(n, bool) if labels is True else labels
    hint = " To label a few, pass a mask such as X.index.isin(names)."
    known, is_known = _one_each(given, "labels", n, hint)
    names = np.full(n, "", object)
    if known.dtype == bool:
        names[is_known] = np.where(known, _row_names(X, n)[is_known], "")
    elif known.dtype.kind == "M":
        names[is_known] = np.datetime_as_string(known, "auto")
    else:
        names[is_known] = [str(each) for each in known]
    return list(names)


def add_legend(ax: Any, groups: list[Group]) -> None:
    from matplotlib.lines import Line2D

    dots = [Line2D([], [], marker="o", ls="", color=each.colour) for each in groups]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Only a layout engine makes room beside the axes.
    where = beside if ax.figure.get_layout_engine() else {"loc": "upper right"}
    blanks = ["?"] * len(groups)
    legend = ax.legend(dots, blanks, fontsize="small", handletextpad=0.1, **where)
    # Set afterwards, because a legend drops labels that start with an underscore.
    for text, group in zip(legend.get_texts(), groups, strict=True):
        text.set(text=group.name, **PLAIN)


def _one_each(given: Any, what: str, n: int, hint: str = "") -> tuple[Array, Array]:
    """Return the values that are not missing, and which samples have them."""
    if isinstance(given, str):
        raise TypeError(
            f"{what} takes one entry per sample, not a name. Pass the column itself, "
            f"such as table[{given!r}]."
        )
    values = on_host(given).ravel()
    if isinstance(given, list | tuple) and values.dtype.kind == "U":
        values = np.array(given, object).ravel()  # or NaN would have become text
    if len(values) != n:
        raise ValueError(
            f"{what} has {len(values)} entries, but X has {n} samples.{hint}"
        )
    if values.dtype == object:
        is_known = np.array(
            [isinstance(x, str) or str(x) not in _MISSING for x in values], bool
        )
        known = values[is_known]
        is_plain = all(isinstance(x, int | float | np.number | np.bool_) for x in known)
        return np.array(known.tolist()) if is_plain else known, is_known
    is_known = np.asarray(values == values)
    if np.ma.isMaskedArray(given):
        is_known &= ~np.ma.getmaskarray(given).ravel()
    return np.asarray(values)[is_known], is_known


def _categories(color: Any) -> list[Any]:
    """Return those of a pandas Categorical or a polars Enum, as numbers or text."""
    kind = getattr(color, "dtype", None)
    if type(kind).__name__ not in ("CategoricalDtype", "Enum"):
        return []
    found = np.asarray(getattr(kind, "categories", ()))
    return list((found if found.dtype.kind in "iuf" else found.astype(str)).tolist())


def _row_names(X: Any, n: int) -> Array:
    if (index := frames.index_of(X)) is None:
        return np.arange(n).astype(str)
    return np.asarray(index.to_flat_index().astype(str), object)


def _palette() -> Array:
    from matplotlib import colormaps

    paired = colormaps["tab20"](range(_GROUPS))
    return np.concatenate([paired[::2], paired[1::2]])
