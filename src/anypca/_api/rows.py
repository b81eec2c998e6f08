"""Apply a function of a `DataMatrix` to rows as users have them."""

import math
from collections.abc import Callable
from functools import partial

from .._backends import Array, is_dask, spec_of
from .._data import DataMatrix, matrix_of
from .._errors import check_width, feature_position
from .._interop import dask
from .._interop.stores import Store, is_store
from .._options import Names

# From this size on, a CPU tensor gains more from NumPy's threads than the switch costs.
_VIEWED = 2**22


def over_rows(
    function: Callable[[DataMatrix], Array],
    width: int | None,
    expected: tuple[int, str, str],
    axis: int | None,
    names: Names | None,
    x: Array,
    *,
    view: bool = True,
) -> Array:
    """Apply a function with the features last, and put its `width` results where they were.

    `expected` is the number of features, with who expects them and what they are called.
    """
    shape = tuple(x.shape)
    position = feature_position(shape, axis, fitting=False)
    if shape[position] != expected[0] and not math.isnan(shape[position]):
        check_width(shape[position], *expected)
    each = partial(over_rows, function, width, expected, position, names)
    if is_store(x):
        return Store(x, position, None, fitting=False).map(each, bool(width))
    if is_dask(x):
        return dask.map_chunks(each, x, position, width)
    spec = spec_of(x)
    large = view and math.prod(shape) >= _VIEWED
    viewed = large and not (spec.tracks_gradient(x) or spec.is_traced(x))
    with spec.exact():
        x = spec.fastest_view(x) if viewed else x
        data = matrix_of(x, position, names, fitting=False)
        if (products := data.spec.for_products()) is not data.spec:
            data = data.replace(spec=products)
        y = function(data)
        if width and position != len(shape) - 1:
            y = data.spec.xp.moveaxis(y, -1, position)
        return y if data.spec.single is spec.single else spec.from_numpy(y)
