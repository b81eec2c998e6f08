"""Apply a function of a `DataMatrix` to rows as users have them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._backends import Array, is_complex, is_dask, spec_of, type_name
from .._data import DataMatrix, matrix_of
from .._errors import check_width
from .._inputs import Input
from .._interop import dask
from .._interop.stores import Store, is_store
from .._options import Names
from .._shapes import Axis, Shape, check_feature_shape, feature_positions, last_axes

# From this size on, a CPU tensor gains more from NumPy's threads than the switch costs.
_VIEWED = 2**22


@dataclass(frozen=True, kw_only=True)
class RowMap:
    function: Callable[[DataMatrix], Array]
    # The shapes of one sample, before and after. A result may be a single number.
    takes: Shape
    gives: Shape
    owner: str  # for errors: who expects the inputs, and what they are called
    inputs: str = "features"
    halves: bool = True  # rows of a half type give results of that type
    only_projects: bool = False  # its only products are those of `DataMatrix.project`
    is_complex: bool = False  # it takes and gives pairs of real numbers

    @property
    def width(self) -> int | None:
        return math.prod(self.gives) if self.gives else None


def over_input(how: RowMap, given: Input, *, view: bool = True) -> Any:
    """Apply a map to what the reader gave, and return results in the input's form."""
    return given.restore(over_rows(how, given.axis, given.labels, given.x, view=view))


def over_rows(
    how: RowMap, axis: Axis, names: Names | None, x: Array, *, view: bool = True
) -> Array:
    """Apply a map with the features last, and put its results where they were."""
    shape, width = tuple(x.shape), how.width
    source = feature_positions(shape, axis, len(how.takes))
    _check_input(how, tuple(shape[at] for at in source), axis)
    target, n_axes = source[: len(how.gives)], len(shape) - len(source) + len(how.gives)
    if isinstance(axis, tuple) and how.gives:
        target = feature_positions((0,) * n_axes, axis, len(how.gives))
    if not how.is_complex and is_complex(x):
        raise ValueError(
            f"Complex data not supported by this {how.owner}, which was fitted to real "
            "data. Fit it to complex data."
        )
    if is_store(x):
        store = Store(x, source, None, fitting=False)
        each = partial(over_rows, how, axis, names, view=view)
        return store.map(each, target, n_axes)
    # Counted from the end, as a stack of fits adds axes at the front.
    target = tuple(at - n_axes for at in target)
    if is_dask(x):
        return _lazily(how, source, target, names, x)
    spec = spec_of(x)
    # NumPy could not round the results to bfloat16.
    large = view and math.prod(shape) >= _VIEWED and type_name(x) != "bfloat16"
    viewed = large and not (spec.tracks_gradient(x) or spec.is_traced(x))
    with spec.exact():
        x = spec.fastest_view(x) if viewed else x
        data = matrix_of(x, source, names, fitting=False, as_complex=how.is_complex)
        data = data.for_products(width if how.only_projects else None)
        y = how.function(data)
        y = y if data.spec.single is spec.single else spec.from_numpy(y)
        spec = spec_of(y)  # a fit with derivatives gives results in its own library
        y = spec.as_complex(y) if how.is_complex and width else y
        return spec.contiguous(_placed(spec.xp, y, how.gives, target))


def _check_input(how: RowMap, found: Shape, axis: Axis) -> None:
    if found == how.takes or any(map(math.isnan, found)):  # Dask may not know
        return
    if len(found) == 1:
        check_width(found[0], how.takes[0], how.owner, how.inputs)
    check_feature_shape(found, how.takes, axis)


def _lazily(
    how: RowMap, source: Shape, target: Shape, names: Names | None, x: Any
) -> Array:
    import dask.array as da

    flat = replace(
        how, takes=(math.prod(how.takes),), gives=(how.width,) if how.width else ()
    )
    each = partial(over_rows, flat, -1, names)
    y = dask.map_chunks(
        each,
        dask.features_last(x, source),
        how.width,
        halves=how.halves,
        as_complex=how.is_complex,
    )
    return _placed(da, y, how.gives, target)


def _placed(xp: Any, y: Array, shape: Shape, positions: Shape) -> Array:
    """Give the last axis this shape, and move its parts to these positions."""
    if len(shape) > 1:
        y = xp.reshape(y, (*y.shape[:-1], *shape))
    last = last_axes(len(shape))
    return y if positions == last else xp.moveaxis(y, last, positions)
