"""Labelled arrays: features matched by their coordinates, and results labelled again."""

import math
from typing import Any

import numpy as np

from .._backends import Array, is_dask, to_numpy
from .._errors import feature_position
from .stores import chunk_shape, is_store
from .transposed import Index, reader

# Each dimension of the features: its name, its length, and its coordinates if it has any.
Grid = tuple[tuple[str, int, tuple[Any, ...] | None], ...]


def is_labelled(x: Any) -> bool:
    return hasattr(type(x), "isel") and hasattr(type(x), "variable")


def grid_of(x: Any, axis: int | None) -> Grid | None:
    """Describe the features: those along `axis`, or else all but the first dimension."""
    if not is_labelled(x) or x.ndim < 2:
        return None
    dims = x.dims[1:]
    if axis is not None:
        dims = [x.dims[feature_position(x.shape, axis, fitting=True)]]
    return tuple((str(dim), x.sizes[dim], _coordinates(x, dim)) for dim in dims)


def shape_of(grid: Grid) -> tuple[int, ...]:
    return tuple(size for _, size, _ in grid)


def matched(x: Any, grid: Grid, axis: int | None) -> Any:
    """Return a labelled array with its features placed and ordered as a fit had them."""
    dims = [dim for dim, _, _ in grid]
    if not set(dims) <= set(x.dims):
        if len(grid) == 1:  # by position, as for any array
            return x
        raise ValueError(f"X has the dimensions {x.dims}, but the features had {dims}.")
    for dim, _, fitted in grid:
        found = _coordinates(x, dim)
        if fitted is None or found is None or found == fitted:
            continue
        places = {label: at for at, label in enumerate(found)}
        if len(places) < len(found) or places.keys() != set(fitted):
            raise ValueError(
                f"The coordinates along {dim!r} differ from those of the fit. Select or "
                "interpolate X onto the fitted ones."
            )
        x = x.isel({dim: [places[label] for label in fitted]})
    others = [dim for dim in x.dims if dim not in dims]
    at = len(others) if axis is None else axis % x.ndim
    return x.transpose(*others[:at], *dims, *others[at:])


def flattened(x: Any, shape: tuple[int, ...], *, fitting: bool) -> Any:
    """Join the last axes, which have this shape, into one; a file stays in its file."""
    if len(shape) < 2 or tuple(getattr(x, "shape", ())[-len(shape) :]) != shape:
        return x
    flat = *x.shape[: -len(shape)], math.prod(shape)
    if is_labelled(x) and (not is_store(x) or (x.chunks and fitting)):
        x = x.data
    return _Flat(x, flat) if is_store(x) else x.reshape(flat)


class _Flat:
    chunks: Any = None

    def __init__(self, x: Any, shape: tuple[int, ...]) -> None:
        self.read, self.shape, self.dtype = reader(x), shape, x.dtype
        self.chunks = chunk_shape(x)

    def __getitem__(self, index: slice | Index) -> Array:
        rows = np.asanyarray(self.read(index if isinstance(index, tuple) else (index,)))
        return rows.reshape(*rows.shape[: len(self.shape) - 1], self.shape[-1])


def spread(weights: Any, grid: Grid | None) -> Any:
    """Return a weight for each feature, given labelled ones along some dimensions."""
    if grid is None or not is_labelled(weights):
        return weights
    if not set(weights.dims) <= {dim for dim, _, _ in grid}:
        raise ValueError(
            f"feature_weight has the dimensions {weights.dims}, unlike X's features."
        )
    lacking = {dim: size for dim, size, _ in grid if dim not in weights.dims}
    return matched(weights.expand_dims(lacking), grid, None).values


def write(y: Array, features: Grid, source: Any, taken: Any, axis: int | None) -> Any:
    """Label results with `features`, and with the dimensions of `source` not `taken`."""
    import xarray

    y = y if is_dask(y) else to_numpy(y)
    at = y.ndim - 1 if axis is None else axis % y.ndim
    y = y.reshape(*y.shape[:at], *shape_of(features), *y.shape[at + 1 :])
    count, coords = y.ndim - len(features), {}
    dims = ["sample", *(f"sample_{i}" for i in range(1, count))][:count]
    if is_labelled(source):
        taken = taken if set(taken) <= set(source.dims) else [source.dims[at]]
        dims = [dim for dim in source.dims if dim not in taken]
        coords = {n: c for n, c in source.coords.items() if set(c.dims) <= set(dims)}
    elif hasattr(source, "columns") and hasattr(source, "index"):
        coords = {"sample": np.asarray(source.index)}
    coords |= {
        dim: [math.nan if x is None else x for x in labels]
        for dim, _, labels in features
        if labels is not None
    }
    dims[at:at] = [dim for dim, _, _ in features]
    return xarray.DataArray(y, coords, dims)


def _coordinates(x: Any, dim: Any) -> tuple[Any, ...] | None:
    """Return labels as a file can hold them: finite numbers or None, or else text."""
    if dim not in x.coords:
        return None
    labels = x[dim].values
    if labels.dtype.kind not in "biuf":
        return tuple(map(str, labels))
    return tuple(label if math.isfinite(label) else None for label in labels.tolist())
