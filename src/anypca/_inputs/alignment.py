"""Put the features of a list's labelled items in one order. NumPy would drop the labels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .._axes import Axis, feature_positions
from .._backends import Array, as_array
from .._interop import frames, xarray
from .._labels import Dimension, Labels, match, overlap
from .given import shape_of

_ITEM = "an item of X"


def is_labelled(item: Any) -> bool:
    return frames.is_frame(item) or frames.is_pandas(item) or xarray.is_labelled(item)


def aligned(
    items: Sequence[Any], axis: Axis, fitted: Labels | None
) -> tuple[Sequence[Any], Labels | None]:
    """Return the items in the order of the fit, or else of the first labelled one.

    Also return their labels, unless those differ, as in the windows of a series.
    """
    one_of_each = dict(zip(map(type, items), items, strict=True))
    if not any(map(is_labelled, one_of_each.values())):
        return items, None
    first = next(filter(is_labelled, items))
    shape = len(items), *shape_of(first)
    if len(shape) < 2:
        return items, None
    positions = _positions(shape, axis, fitted)
    if are_columns := 0 in positions:  # then their samples must be matched
        positions, fitted = tuple(range(1, len(shape))), None
    axes = [position - 1 for position in positions]
    dims = _dims_in_order(first, axes, fitted)
    own = _labels_along(_transposed(first, dims), axes)
    if own is None:
        return items, None
    target = _target(own, fitted)

    arrays, are_alike = [], not are_columns
    for item in items:
        if is_labelled(item) and len(shape_of(item)) == len(shape) - 1:
            item = _transposed(item, dims)
            item, is_matched = _in_order(item, axes, target, fitted is not None)
            are_alike &= is_matched
        arrays.append(item)
    return arrays, target if are_alike else None


def _positions(shape: tuple[int, ...], axis: Axis, fitted: Labels | None) -> Any:
    grid = () if fitted is None or axis is not None else fitted.shape
    if grid[1:] and sorted(shape[1:][-len(grid) :]) == sorted(grid):
        return tuple(range(len(shape) - len(grid), len(shape)))
    return feature_positions(shape, axis)


def _dims_in_order(first: Any, axes: list[int], fitted: Labels | None) -> list[Any]:
    """Return an xarray item's dimensions, with those of the fit on the feature axes."""
    dims = list(first.dims) if xarray.is_labelled(first) else []
    if fitted is None or len(fitted.dims) != len(axes) or not {*fitted.dims} <= {*dims}:
        return dims
    placed = dict(zip(axes, fitted.dims, strict=True))
    others = (dim for dim in dims if dim not in fitted.dims)
    return [placed[at] if at in placed else next(others) for at in range(len(dims))]


def _transposed(item: Any, dims: list[Any]) -> Any:
    is_alike = xarray.is_labelled(item) and set(item.dims) == set(dims)
    return item.transpose(*dims) if is_alike and list(item.dims) != dims else item


def _labels_along(item: Any, axes: list[int]) -> Labels | None:
    if xarray.is_labelled(item):
        return xarray.labels_along(item, [item.dims[at] for at in axes])
    if frames.is_pandas(item):
        each = [Dimension.of(item.axes[at]) for at in axes]
    elif (columns := frames.labels_of(item)) is not None:
        each = [columns.flat if at else Dimension(size=len(item)) for at in axes]
    else:
        return None
    if each[1:]:  # only a frame's one dimension has no name
        each = [replace(one, name=f"feature_{i}") for i, one in enumerate(each)]
    return Labels(dimensions=tuple(each))


def _target(own: Labels, fitted: Labels | None) -> Labels:
    """Return the fit's labels in each dimension where it has any, and else the first's."""
    if fitted is None:
        return own
    wanted = fitted.dimensions if len(own.dimensions) > 1 else (fitted.flat,)
    if len(wanted) != len(own.dimensions):
        return own
    each = (
        ours if theirs.labels is None or theirs.is_numbered else theirs
        for ours, theirs in zip(own.dimensions, wanted, strict=True)
    )
    dimensions = tuple(each)
    return replace(
        own if dimensions == own.dimensions else fitted, dimensions=dimensions
    )


def _in_order(
    item: Any, axes: list[int], target: Labels, is_fitted: bool
) -> tuple[Array, bool]:
    """Return an item's numbers, and whether its labels were those of `target`."""
    x = frames.read(item)[0] if frames.is_frame(item) else as_array(item)
    found, is_matched = _labels_along(item, axes), True
    if found is None or found == target:
        return x, True
    if found.dims == target.dims and found.coordinates and not found:
        match(found, target, _ITEM)  # other coordinates show a flipped grid
    for at, ours, theirs in zip(axes, found.dimensions, target.dimensions, strict=True):
        pair = [
            Labels(dimensions=(replace(d, name=theirs.name),)) for d in (ours, theirs)
        ]
        if None in (ours.labels, theirs.labels) or ours.is_numbered:
            continue
        if not overlap(*pair) or (not is_fitted and _is_later_window(ours, theirs)):
            is_matched = False
        elif order := match(pair[0], pair[1], _ITEM)[0]:
            x = x.take(order, at)
    return x, is_matched


def _is_later_window(ours: Dimension, theirs: Dimension) -> bool:
    """Say whether both are runs of numbers or dates, and one is the other moved along."""
    if ours.is_text or ours.size != theirs.size:
        return False
    a, b = ours.objects, theirs.objects
    try:
        steps = {x < y for each in (a, b) for x, y in pairwise(each)}
    except TypeError:
        return False
    return len(steps) == 1 and all(x != y for x, y in zip(a, b, strict=True))
