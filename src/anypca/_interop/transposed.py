"""Read slices of an xarray that was transposed while it was still in its file.

xarray stores such a transpose as an index for every entry, which takes over ten times the
time and memory to read. It has no public way to ask for the file's own order, so this
module looks into its lazy wrappers. If they are not as expected, it reads the slow way.
"""

import copy
from collections.abc import Callable
from typing import Any

Index = tuple[slice, ...]


def reader(x: Any) -> Callable[[Index], Any]:
    """Return a function that reads `x[index]`, for any array in a file."""
    found = _in_file_order(getattr(getattr(x, "variable", None), "_data", None))
    if found is None:
        return lambda index: x[index if index[1:] else index[0]]
    data, axes = found
    stored = type(x.variable)([x.dims[axis] for axis in axes], data)

    def read(index: Index) -> Any:
        part = stored.isel(dict(zip(x.dims, index, strict=False)))
        return part.load().transpose(*x.dims).values

    return read


def _in_file_order(data: Any) -> tuple[Any, list[int]] | None:
    """Undo a lazy transpose. Also return where each of the file's axes had gone."""
    if not hasattr(data, "array"):
        return None
    if type(data).__name__ != "LazilyVectorizedIndexedArray":
        if (found := _in_file_order(data.array)) is None:
            return None
        wrapper = copy.copy(data)  # such as the one that decodes packed values
        wrapper.array, axes = found
        return wrapper, axes
    from xarray.core import indexing

    keys = data.key.tuple
    long = [[axis for axis, size in enumerate(key.shape) if size > 1] for key in keys]
    if any(len(each) > 1 for each in long) or len(keys) != keys[0].ndim:
        return None
    single = (axis for axis in range(len(keys)) if [axis] not in long)
    axes = [each[0] if each else next(single) for each in long]
    if len(set(axes)) < len(axes):
        return None
    outer = indexing.OuterIndexer(tuple(key.ravel() for key in keys))
    return indexing.LazilyIndexedArray(data.array, outer), axes
