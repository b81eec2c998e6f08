"""Put the features of a list's labelled items in one order. NumPy would drop the labels."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._backends import Array, as_array, spec_of
from .._interop import frames, labelled, xarray
from .._labels import Dimension, Labels, Order, match, overlap
from .._shapes import Axis, feature_positions
from .given import shape_of

_ITEM = "an item of X"


def is_labelled(item: Any) -> bool:
    return frames.is_frame(item) or frames.is_pandas(item) or xarray.is_labelled(item)


def aligned(
    items: Sequence[Any], axis: Axis, fitted: Labels | None
) -> tuple[Sequence[Any], Labels | None]:
    """Return the items in the order of the fit, or else of the first labelled one.

    Also return their labels, but for those that differ, as in the windows of a series.
    """
    one_of_each = dict(zip(map(type, items), items, strict=True))
    if not any(map(is_labelled, one_of_each.values())):
        return _aligned_within(items, axis, fitted)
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
    known = () if fitted is None else (*fitted.dimensions, fitted.flat)
    orders = [
        _Order(at, wanted, any(wanted is each for each in known), len(items))
        for at, wanted in zip(axes, target.dimensions, strict=True)
    ]

    arrays = []
    for item in items:
        if is_labelled(item) and len(shape_of(item)) == len(shape) - 1:
            item = _in_order(_transposed(item, dims), orders, target)
        arrays.append(item)
    kept = tuple(order.kept() for order in orders)
    if are_columns or (
        all(each.labels is None for each in kept) and not target.coordinates
    ):
        return arrays, None
    return arrays, replace(target, dimensions=kept)


def _aligned_within(
    items: Sequence[Any], axis: Axis, fitted: Labels | None
) -> tuple[Sequence[Any], Labels | None]:
    """Align lists of lists of labelled rows."""
    first = items[0]
    is_nested = isinstance(first, list | tuple) and first and is_labelled(first[0])
    if not is_nested or axis not in (None, -1, len(shape_of(items)) - 1):
        return items, None
    rows, labels = aligned([row for item in items for row in item], -1, fitted)
    remaining = iter(rows)
    return [[next(remaining) for _ in item] for item in items], labels


def weights_for(items: Sequence[Any], axis: Axis, weights: Any) -> Any:
    """Match labelled weights, one for each row or an array for each item, to the rows."""
    if isinstance(weights, list | tuple) and len(weights) == len(items):
        if not is_labelled(weights[0]) or isinstance(axis, tuple):
            return weights
        within = axis - 1 if axis and axis > 0 else axis
        pairs = zip(weights, items, strict=True)
        return [
            labelled.for_rows(*pair, None, within, "sample_weight") for pair in pairs
        ]
    if not (frames.is_pandas(weights) and all(map(frames.is_pandas, items))):
        return weights
    pandas = sys.modules["pandas"]
    if items[0].ndim == 2:
        index = items[0].index.append([item.index for item in items[1:]])
    else:  # `iterrows` names each row by its label
        index = pandas.Index([item.name for item in items])
    if len(index) != len(weights) or (
        not index.isin(weights.index).all() and items[0].ndim == 1
    ):
        return weights
    return labelled.for_samples(
        weights, pandas.DataFrame(index=index), (), "sample_weight"
    )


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
        ours if theirs.labels is None or _is_unrelated(theirs, ours) else theirs
        for ours, theirs in zip(own.dimensions, wanted, strict=True)
    )
    dimensions = tuple(each)
    return replace(
        own if dimensions == own.dimensions else fitted, dimensions=dimensions
    )


def _is_unrelated(one: Dimension, other: Dimension) -> bool:
    """Say whether `one` has only default numbers, which the other does not use."""
    return one.is_numbered and (
        other.labels is None or set(one.text) != set(other.text)
    )


class _Order:
    """The labels wanted along one axis of the items, and whether all have had them."""

    def __init__(self, at: int, wanted: Dimension, is_fitted: bool, count: int) -> None:
        self.at, self.wanted, self.is_fitted = at, wanted, is_fitted
        has_labels = wanted.labels is not None
        self.may_slide = has_labels and not is_fitted and not wanted.is_text
        self.index = (
            wanted.to_pandas() if has_labels and "pandas" in sys.modules else None
        )
        # One item's numbers or dates may be those of a window.
        self.is_kept = count > 1 or not self.may_slide

    def of(self, item: Any) -> Order:
        if (wanted := self.wanted).labels is None:
            return None
        if (index := _index_along(item, self.at)) is not None:
            if index.equals(self.index):
                return None
            if self.may_slide and _is_moved_along(index, self.index):
                self.is_kept = False
                return None
        labels = _labels_along(item, [self.at])
        if labels is None or not labels or _is_unrelated(labels.flat, wanted):
            return None
        found = Labels(dimensions=(replace(labels.flat, name=wanted.name),))
        if not overlap(found, expected := Labels(dimensions=(wanted,))):
            self.is_kept = False
            return None
        return match(found, expected, _ITEM)[0]

    def kept(self) -> Dimension:
        return self.wanted if self.is_kept else replace(self.wanted, labels=None)


def _in_order(item: Any, orders: list[_Order], target: Labels) -> Array:
    if xarray.is_labelled(item) and target.coordinates and not target:
        found = _labels_along(item, [order.at for order in orders])
        if found is not None and found.dims == target.dims:
            match(found, target, _ITEM)  # other coordinates show a flipped grid
    x = frames.read(item)[0] if frames.is_frame(item) else as_array(item)
    for each in orders:
        if order := each.of(item):
            x = x[:, order] if spec_of(x).is_sparse(x) else x.take(order, each.at)
    return x


def _index_along(item: Any, at: int) -> Any:
    if xarray.is_labelled(item):
        return item.indexes.get(item.dims[at])
    return item.axes[at] if frames.is_pandas(item) else None


def _is_moved_along(ours: Any, theirs: Any) -> bool:
    """Say whether two indexes are windows on one run of numbers or dates."""
    if len(ours) != len(theirs) or ours.dtype != theirs.dtype:
        return False
    rise = ours.is_monotonic_increasing and theirs.is_monotonic_increasing
    is_run = rise or (ours.is_monotonic_decreasing and theirs.is_monotonic_decreasing)
    return bool(is_run and (ours.values != theirs.values).all())
