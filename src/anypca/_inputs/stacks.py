"""Read the input of an estimator or a `Projection` that has a `stack_axis`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._backends import (
    Array,
    as_array,
    is_complex,
    is_dask,
    is_dtensor,
    library_of,
    spec_of,
)
from .._data.stack import Stack
from .._data.weights import check_shape, checked_weights
from .._interop.stores import in_memory, is_store
from .._labels import Labels
from .._shapes import Axis, Layout, Shape, last_axes, with_ones
from .alignment import is_labelled
from .containers import opened
from .reader import read_to_fit


def array_of(X: Any, name: str = "X") -> Array:
    """Return the dense array in `X`, or refuse what a stack cannot take."""
    given = None if is_dtensor(X) else opened(X, None, None, "stack")
    if given is None:
        remedy = (
            "Pass each rank's to_local() to an IncrementalPCA, and call all_reduce."
        )
    elif given.labels is not None or is_labelled(given.x):
        remedy = "Its labels could not be matched. Pass its values."
    elif is_dask(given.x) or is_store(X):
        remedy = "Read it in slices, and pass them to an IncrementalPCA."
    elif library_of(given.x).is_sparse(given.x):
        remedy = "Fit each sparse matrix by itself."
    else:
        return as_array(in_memory(given.x), name)
    raise TypeError(
        f"With stack_axis, {name} must be a plain array in memory, not this "
        f"{type(X).__name__}. {remedy}"
    )


def stack_of(x: Array, layout: Layout, count: int, *, as_complex: bool) -> Stack:
    """View an array whose features take `count` axes."""
    x = spec_of(x).xp.permute_dims(x, layout.order(count))
    return Stack(
        x=x,
        shape=tuple(x.shape[: len(layout.stack)]),
        features=tuple(x.shape[-count:]),
        is_complex=as_complex or is_complex(x),
        data_ndim=layout.ndim,
    )


def read_stack_to_fit(
    x: Array,
    layout: Layout,
    fitted: Labels | None,
    sample_weight: Any,
    others: Sequence[Any],
) -> Stack:
    """`others` are as in `read_to_fit`."""
    count, spec = len(layout.features), spec_of(x)
    stack = stack_of(spec.fastest_view(x), layout, count, as_complex=False)
    if not stack.count or not stack.d:
        raise ValueError(f"X has shape {tuple(x.shape)}, which leaves nothing to fit.")
    others = [each for each in others if each is not None and sample_weight is None]
    if others or count > 1:
        # A mask in the place of `y` may have the axes of the stack, or lack them.
        first = stack.matrix(0)
        axis: Axis = last_axes(count) if count > 1 else -1
        stack = replace(
            stack, names=read_to_fit(first, axis, fitted, None, others).labels
        )
        read_to_fit(x, layout.features, None, None, others)
    if sample_weight is None:
        return stack
    weights = weights_of_stack(
        library_of(sample_weight).detach(sample_weight), x, layout
    )
    wide = stack.spec.accumulation
    weights = wide.asarray(weights)
    if weights.ndim > 1 and wide.xp.all(weights == weights[:1, :]):
        weights = weights[0, :]
    if weights.ndim > 1:
        return replace(stack, weights=weights)
    shared = checked_weights(wide, weights, (stack.n,), "sample_weight")
    return replace(stack, weights=weights, shared_weights=shared)


def weights_of_stack(sample_weight: Any, x: Array, layout: Layout) -> Array:
    """Return what `per_sample` does, for weights that lack only the axes of the stack."""
    weights, grid = (
        array_of(sample_weight, "sample_weight"),
        layout.grid(tuple(x.shape)),
    )
    samples = layout.in_grid(layout.samples)
    if weights.ndim != len(grid):
        check_shape(weights, tuple(grid[at] for at in samples), "sample_weight")
    return per_sample(weights, x, layout, "sample_weight", known=samples)


def per_sample(
    values: Array, x: Array, layout: Layout, name: str, known: Shape = ()
) -> Array:
    """Return values as (n,) if they lack the axes of the stack, or else as (count, n)."""
    xp, grid = spec_of(values).xp, layout.grid(tuple(x.shape))
    stack, samples = layout.in_grid(layout.stack), layout.in_grid(layout.samples)
    axes = layout.axes_of(found := tuple(values.shape), grid, name, known=known)
    values = xp.reshape(values, with_ones(found, axes, len(grid)))
    is_shared = all(values.shape[at] == 1 for at in stack)
    grid = tuple(1 if is_shared and at in stack else n for at, n in enumerate(grid))
    values = xp.permute_dims(xp.broadcast_to(values, grid), (*stack, *samples))
    count, n = (math.prod(grid[at] for at in axes) for axes in (stack, samples))
    return xp.reshape(values, (n,) if is_shared else (count, n))
