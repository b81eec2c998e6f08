"""Apply a function of a `DataMatrix` to rows as users have them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .._backends import Array, is_dask, spec_of
from .._data import DataMatrix, matrix_of
from .._errors import check_width, feature_position
from .._interop import dask
from .._interop.stores import Store, is_store
from .._options import Names

# From this size on, a CPU tensor gains more from NumPy's threads than the switch costs.
_VIEWED = 2**22


@dataclass(frozen=True, kw_only=True)
class RowMap:
    function: Callable[[DataMatrix], Array]
    n_inputs: int
    n_outputs: int | None  # None for a single number, which has no axis
    owner: str  # for errors: who expects the inputs, and what they are called
    inputs: str = "features"
    halves: bool = True  # rows of a half type give results of that type


def over_rows(
    how: RowMap, axis: int | None, names: Names | None, x: Array, *, view: bool = True
) -> Array:
    """Apply a map with the features last, and put its results where they were."""
    shape, width = tuple(x.shape), how.n_outputs
    position = feature_position(shape, axis, fitting=False)
    if shape[position] != how.n_inputs and not math.isnan(shape[position]):
        check_width(shape[position], how.n_inputs, how.owner, how.inputs)
    each = partial(over_rows, how, position, names)
    if is_store(x):
        return Store(x, position, None, fitting=False).map(each, bool(width))
    if is_dask(x):
        return dask.map_chunks(each, x, position, width, halves=how.halves)
    spec = spec_of(x)
    large = view and math.prod(shape) >= _VIEWED
    viewed = large and not (spec.tracks_gradient(x) or spec.is_traced(x))
    with spec.exact():
        x = spec.fastest_view(x) if viewed else x
        data = matrix_of(x, position, names, fitting=False)
        if (products := data.spec.for_products()) is not data.spec:
            data = data.replace(spec=products)
        y = how.function(data)
        if width and position != len(shape) - 1:
            y = data.spec.xp.moveaxis(y, -1, position)
        return y if data.spec.single is spec.single else spec.from_numpy(y)
