"""Apply a function of a `DataMatrix` to rows as users have them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._backends import (
    Array,
    ArraySpec,
    is_complex,
    is_dask,
    is_dtensor,
    spec_of,
    type_name,
)
from .._data import DataMatrix, blocks, matrix_of
from .._data.stack import Stack, in_threads
from .._errors import check_width
from .._inputs import Input
from .._inputs.stacks import array_of, stack_of
from .._interop import dask
from .._interop.stores import Store, is_store
from .._model import stacks
from .._model.apply import RowFunction
from .._model.axes import Axes
from .._options import Names
from .._shapes import (
    Axis,
    Layout,
    Shape,
    as_tuple,
    check_feature_shape,
    check_stack,
    feature_positions,
    last_axes,
)

# From this size on, a CPU tensor gains more from NumPy's threads than the switch costs.
_VIEWED = 2**22


@dataclass(frozen=True, kw_only=True)
class RowMap:
    function: RowFunction
    axes: Axes
    # The shapes of one sample, before and after. A result may be a single number.
    takes: Shape
    gives: Shape
    owner: str  # for errors: who expects the inputs, and what they are called
    inputs: str = "features"
    halves: bool = True  # rows of a half type give results of that type
    only_projects: bool = False  # its only products are those of `DataMatrix.project`

    @property
    def width(self) -> int | None:
        return math.prod(self.gives) if self.gives else None


def over_input(how: RowMap, given: Input) -> Any:
    """Apply a map to what the reader gave, and return results in the input's form."""
    return given.restore(over_rows(how, given.axis, given.labels, given.x))


def over_rows(how: RowMap, axis: Axis, names: Names | None, x: Array) -> Array:
    """Apply a map with the features last, and put its results where they were."""
    shape, width = tuple(x.shape), how.width
    source = feature_positions(shape, axis, len(how.takes))
    _check_input(how, tuple(shape[at] for at in source), axis)
    target, n_axes = source[: len(how.gives)], len(shape) - len(source) + len(how.gives)
    if isinstance(axis, tuple) and how.gives:
        target = feature_positions((0,) * n_axes, axis, len(how.gives))
    _check_kind(how, x)
    if is_store(x):
        store = Store(x, source, None, fitting=False)
        each = partial(over_rows, how, axis, names)
        return store.map(each, target, n_axes)
    # Counted from the end, as a stack of fits adds axes at the front.
    target = tuple(at - n_axes for at in target)
    if is_dask(x):
        return _lazily(how, source, target, names, x)
    spec = spec_of(x)
    with spec.exact():
        x = _viewed(how, x)
        data = matrix_of(
            x, source, names, fitting=False, as_complex=how.axes.is_complex
        )
        data = data.for_products(width if how.only_projects else None)
        y = _as_given(how, how.function(how.axes, data), data.spec, spec)
        spec = spec_of(y)  # a fit with derivatives gives results in its own library
        return spec.contiguous(_placed(spec.xp, y, how.gives, target))


def over_stack(how: RowMap, axis: Axis, stack_axis: Axis, X: Any) -> Array:
    """Apply each fit of a stack to its own rows, and keep all axes where they are."""
    if len(as_tuple(stack_axis)) != len(how.axes.stack):
        raise ValueError(
            f"stack_axis={stack_axis} does not suit this fit, whose stack has the shape "
            f"{how.axes.stack}. Set it back, or fit again."
        )
    x, count = array_of(X), len(how.takes)
    layout, spec = Layout.of(x.ndim, stack_axis, axis, count), spec_of(x)
    _check_kind(how, x)
    with spec.exact():
        rows = stack_of(_viewed(how, x), layout, count, as_complex=how.axes.is_complex)
        _check_input(how, rows.features, axis)
        check_stack(rows.shape, how.axes.stack, stack_axis)
        try:
            y = _as_given(how, _by_chunks(how, rows), rows.spec, spec)
        except ValueError as error:  # this names the sample in the whole array
            at = layout.features if count > 1 else layout.of_scores().features
            raise matrix_of(x, at, fitting=False).first_bad_value() or error from None
        spec, back = spec_of(y), layout.back(len(how.gives))
        y = spec.xp.reshape(y, (*rows.shape, *rows.samples, *how.gives))
        return spec.contiguous(spec.xp.permute_dims(y, back))


def gathered(y: Any) -> Any:
    """Return results that may be lazy or sharded as a whole, in memory."""
    if is_dask(y):
        return y.compute()
    return y.full_tensor() if is_dtensor(y) else y


def _by_chunks(how: RowMap, rows: Stack) -> Array:
    axes, spec = how.axes, rows.spec
    if axes.is_live:
        flat = stacks.flattened(axes)
    else:
        flat = axes.cached(axes.spec, stacks.flattened, partial(stacks.flattened, axes))

    def of(some: Axes, data: DataMatrix) -> Array:
        return how.function(some, data.for_products())

    def of_chunk(span: slice) -> Array:
        if not rows.is_large:
            return of(stacks.part(flat, span), rows.some(span))
        y = of(stacks.part(flat, span.start), rows.one(span.start))
        return spec.xp.reshape(y, (1, rows.n, *y.shape[len(rows.samples) :]))

    # The gradient of each chunk would be as large as the whole input.
    is_whole = (
        axes.is_live or spec.may_have_derivative(rows.x) or spec.is_traced(rows.x)
    )
    spans = blocks.cut(rows.count, 1) if rows.is_large else rows.chunks()
    if is_whole or (len(spans) == 1 and not rows.is_large):
        return of(flat, rows.some(slice(0, rows.count)))
    # Another library's fit would bring its own threads.
    is_shared = axes.spec.home.xp is spec.xp and not rows.is_large
    workers = rows.workers(len(spans)) if is_shared else 1
    return spec.xp.concat(in_threads(of_chunk, spans, workers))


def _viewed(how: RowMap, x: Array) -> Array:
    spec = spec_of(x)
    # NumPy could not round the results to bfloat16.
    if math.prod(x.shape) < _VIEWED or type_name(x) == "bfloat16" or how.axes.is_live:
        return x
    return x if spec.tracks_gradient(x) or spec.is_traced(x) else spec.fastest_view(x)


def _as_given(how: RowMap, y: Array, viewed_in: ArraySpec, spec: ArraySpec) -> Array:
    """Return results in the input's library, and as complex numbers if the fit is."""
    y = y if viewed_in.single is spec.single else spec.from_numpy(y)
    return spec_of(y).as_complex(y) if how.axes.is_complex and how.gives else y


def _check_kind(how: RowMap, x: Array) -> None:
    if not how.axes.is_complex and is_complex(x):
        raise ValueError(
            f"Complex data not supported by this {how.owner}, which was fitted to real "
            "data. Fit it to complex data."
        )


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
        as_complex=how.axes.is_complex,
    )
    return _placed(da, y, how.gives, target)


def _placed(xp: Any, y: Array, shape: Shape, positions: Shape) -> Array:
    """Give the last axis this shape, and move its parts to these positions."""
    if len(shape) > 1:
        y = xp.reshape(y, (*y.shape[:-1], *shape))
    last = last_axes(len(shape))
    return y if positions == last else xp.moveaxis(y, last, positions)
