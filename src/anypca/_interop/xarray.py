"""xarray's arrays: their labels read, their dimensions arranged, and results labelled."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._backends import Array, as_array, is_dask, reshaped, to_numpy
from .._labels import Coordinate, Dimension, Labels, match
from .._labels.plain import plain, restored
from .._shapes import Axis, feature_positions, interleaved
from .stores import chunk_shape, is_store
from .transposed import Index, reader


def is_labelled(x: Any) -> bool:
    return hasattr(type(x), "isel") and hasattr(type(x), "variable")


def labels_along(x: Any, dims: Any) -> Labels:
    """Record the labels along some dimensions, and the coordinates that lie within them."""
    coordinates = []
    for name, variable in x.coords.variables.items():
        own = [dim for dim in dims if dim in variable.dims]
        if not own or len(own) < variable.ndim:
            continue
        indexed = own == [name] or (own[0] in x.indexes and name in _levels(x, own[0]))
        if variable.attrs or not indexed:
            coordinate = Coordinate(
                name=plain(name),
                dims=tuple(map(plain, own)),
                values=None if indexed else plain(variable.transpose(*own).values),
                attrs=plain(dict(variable.attrs)),
            )
            coordinates.append(coordinate)
    dimensions = tuple(_dimension(x, dim) for dim in dims)
    return Labels(dimensions=dimensions, coordinates=tuple(coordinates))


def features_of(x: Any, dims: Any) -> Labels:
    """Record the labels, name and attributes to restore on rows of these features."""
    return named_like(x, labels_along(x, dims))


def named_like(x: Any, labels: Labels) -> Labels:
    return replace(labels, name=plain(x.name), attrs=plain(dict(x.attrs)))


def in_order(x: Any, dims: Any, expected: Labels, what: str) -> Any:
    """Return an array with its labels along `dims` in the expected order."""
    orders = zip(dims, match(labels_along(x, dims), expected, what), strict=True)
    moves = {dim: order for dim, order in orders if order is not None}
    return x.isel(moves) if moves else x


def with_features(x: Any, fitted: Labels, axis: Axis) -> tuple[Any, list[Any]]:
    """Return an array with its features placed and ordered as a fit's, and their dims."""
    dims = feature_dims(x, fitted, axis)
    if len(dims) > len(fitted.dimensions):
        x = _stacked(x, dims)
        dims = [x.dims[-1]]
    x = in_order(x, dims, fitted, "X")
    others = [dim for dim in x.dims if dim not in dims]
    return x.transpose(*_in_place(others, dims, axis)), dims


def _in_place(samples: list[Any], features: list[Any], axis: Axis) -> list[Any]:
    """Return all dimensions, with those of the features where `axis` says."""
    ndim = len(samples) + len(features)
    if isinstance(axis, tuple):
        positions = feature_positions((0,) * ndim, axis, len(features))
        return interleaved(samples, features, positions)
    at = len(samples) if axis is None else axis % (len(samples) + 1)
    return [*samples[:at], *features, *samples[at:]]


def feature_dims(x: Any, fitted: Labels, axis: Axis) -> list[Any]:
    """Return the dimensions named as in the fit, or else those at the feature axes."""
    dims, d = fitted.dims, math.prod(fitted.shape)
    if set(dims) <= set(x.dims):
        return dims
    positions = feature_positions(x.shape, axis, len(dims)) if x.ndim > 1 else (0,)
    if len(positions) > 1:
        return [x.dims[at] for at in positions]
    last = x.dims[positions[0]]
    if len(dims) > 1 and (x.sizes[last] != d or not set(dims).isdisjoint(x.dims)):
        raise ValueError(
            f"X has the dimensions {x.dims}, but the features had {dims}. Rename them."
        )
    joined = axis is None and x.sizes[last] != d == math.prod(x.shape[1:])
    return list(x.dims[1:]) if joined else [last]


def spread(values: Any, expected: Labels, what: str) -> Any:
    """Broadcast `values` to all dimensions of `expected`, in the order of its labels."""
    dims, sizes = expected.dims, dict(zip(expected.dims, expected.shape, strict=True))
    if set(values.dims) <= set(dims):
        lacking = {dim: size for dim, size in sizes.items() if dim not in values.dims}
        values = values.expand_dims(lacking).transpose(*dims)
    elif len(dims) == 1 < values.ndim and values.size == math.prod(expected.shape):
        values = _stacked(values, values.dims)
    elif values.shape not in (expected.shape, (math.prod(expected.shape),)) or (
        set(values.dims) & set(dims)
    ):
        raise ValueError(
            f"{what} has the dimensions {dict(values.sizes)}, but needs {sizes} or some "
            "of them. Rename or select its dimensions."
        )
    return in_order(values, values.dims, expected, what)


def flattened(x: Any, shape: tuple[int, ...], *, fitting: bool) -> Any:
    """Join the last axes, which have this shape, into one; a file stays in its file."""
    if len(shape) < 2 or tuple(getattr(x, "shape", ())[-len(shape) :]) != shape:
        return x
    flat = *x.shape[: -len(shape)], math.prod(shape)
    if is_labelled(x) and (not is_store(x) or (x.chunks and fitting)):
        x = x.data
    return _Flat(x, flat) if is_store(x) else reshaped(x, flat)


class _Flat:
    chunks: Any = None

    def __init__(self, x: Any, shape: tuple[int, ...]) -> None:
        self.read, self.shape, self.dtype = reader(x), shape, x.dtype
        self.chunks = chunk_shape(x)

    def __getitem__(self, index: slice | Index) -> Array:
        rows = as_array(self.read(index if isinstance(index, tuple) else (index,)))
        return reshaped(rows, (*rows.shape[: len(self.shape) - 1], self.shape[-1]))


def write(y: Array, features: Labels, source: Any, taken: Any, axis: Axis) -> Any:
    """Label results with `features`, and with the dimensions of `source` not `taken`."""
    import xarray

    y = y if is_dask(y) else to_numpy(y)
    # With a tuple, the features have their shape already.
    if not isinstance(axis, tuple):
        at = y.ndim - 1 if axis is None else axis % y.ndim
        y = y.reshape(*y.shape[:at], *features.shape, *y.shape[at + 1 :])
    count = y.ndim - len(features.dimensions)
    dims = ["sample", *(f"sample_{i}" for i in range(1, count))][:count]
    coords = []
    if is_labelled(source):
        dims = [dim for dim in source.dims if dim not in taken]
        gone = [n for n, c in source.coords.items() if not set(c.dims) <= set(dims)]
        coords.append(source.coords.to_dataset().drop_vars(gone).coords)
    elif hasattr(source, "columns") and hasattr(source, "iloc") and not is_dask(y):
        coords.append(_as_coordinates("sample", source.index))
    dims = _in_place(dims, features.dims, axis)
    for dim, each in zip(features.dims, features.dimensions, strict=True):
        if each.labels is not None:
            coords.append(_as_coordinates(dim, restored(each.labels)))
    result = xarray.DataArray(y, dims=dims, attrs=restored(features.attrs))
    # Otherwise a Dask array's own name would be used.
    result.name = restored(features.name)
    for part in coords:
        result = result.assign_coords(part)
    for other in features.coordinates:
        name = restored(other.name)
        if other.values is not None:
            result.coords[name] = (
                tuple(map(restored, other.dims)),
                restored(other.values),
            )
        result[name].attrs.update(restored(other.attrs))
    return result


def _stacked(x: Any, dims: Any) -> Any:
    """Join dimensions into a last one, whose labels are like the levels of a frame's."""
    labelled = all(dim in x.indexes for dim in dims)
    return x.stack({" × ".join(map(str, dims)): list(dims)}, create_index=labelled)


def _dimension(x: Any, dim: Any) -> Dimension:
    variable = x.coords.variables.get(dim)
    if variable is None or variable.dims != (dim,):
        return Dimension(name=plain(dim), size=x.sizes[dim])
    if isinstance(variable.dtype, np.dtype) and variable.dtype.kind != "O":
        return Dimension.of(variable.values, plain(dim))
    index = variable.to_index()
    return Dimension.of(index if index.nlevels > 1 else index.rename(None), plain(dim))


def _levels(x: Any, dim: Any) -> Any:
    return x.indexes[dim].names


def _as_coordinates(dim: Any, labels: Any) -> Any:
    import xarray

    if hasattr(labels, "levels"):
        return xarray.Coordinates.from_pandas_multiindex(labels, dim)
    # NumPy would convert all labels to text if the list has any text.
    if isinstance(labels, list) and len(set(map(type, labels))) > 1:
        labels = np.fromiter(labels, object)
    return {dim: ((dim,), labels)}
