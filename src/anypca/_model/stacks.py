"""Join fits into a stack, and take a stack apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from .._backends import HOST, Array, NDArray, spec_of
from .._core.eigen import padded
from .._data.stack import matrix_name
from .._shapes import Shape
from .axes import Axes
from .model import ON_HOST, Discarded, Model, per_fit

AxesT = TypeVar("AxesT", bound=Axes)


def reshaped(axes: AxesT, stack: Shape) -> AxesT:
    """Give the same fits another shape of stack."""
    before = len(axes.stack)
    if stack == axes.stack:
        return axes
    return _changed(
        axes, lambda x: spec_of(x).xp.reshape(x, (*stack, *x.shape[before:]))
    )


def flattened(axes: AxesT) -> AxesT:
    return reshaped(axes, (math.prod(axes.stack),))


def part(axes: AxesT, at: int | slice) -> AxesT:
    """Return some fits of a flat stack, or one, with any padding."""
    return _changed(axes, lambda x: x[at, ...])


def joined(parts: Sequence[AxesT], stack: Shape) -> AxesT:
    """Join single fits and flat stacks. Zeros stand for whatever a part lacks."""
    spec, first = parts[0].spec, parts[0]
    if len(parts) == 1:
        return reshaped(first, stack)
    parts = [flattened(each) for each in parts]
    each_has, arrays = [each.arrays() for each in parts], {}
    for name in {name for found in each_has for name in found}:
        shapes = (found[name].shape[1:] for found in each_has if name in found)
        shape = tuple(map(max, zip(*shapes, strict=True)))
        pieces = [
            _padded(found[name], shape)
            if name in found
            else spec.zeros(*each.stack, *shape)
            for each, found in zip(parts, each_has, strict=True)
        ]
        arrays[name] = spec.xp.concat(pieces)
    whole = first.with_arrays(arrays)
    if isinstance(whole, Model):
        models = cast(list[Model], parts)
        numbers = [_statistics(each) for each in models]
        both = {name: HOST.xp.concat([n[name] for n in numbers]) for name in numbers[0]}
        solver = ", ".join(sorted({each.solver for each in models}))
        whole = _with_statistics(replace(whole, solver=solver), both)
    return reshaped(whole, stack)


def unstacked(axes: AxesT) -> list[AxesT]:
    """Return each fit of a stack without its padding, in arrays of its own."""
    flat = flattened(axes)
    is_traced = axes.spec.is_traced(axes.spec.detach(axes.components))
    masks = HOST.ones(*flat.stack, axes.k) > 0 if is_traced else flat.is_kept
    if not (has_any := masks.any(axis=-1)).all():
        name = matrix_name(axes.stack, int(has_any.argmin()))
        raise ValueError(
            f"The fit of {name} has none of the selected components. Call unstack before "
            "select."
        )
    return [_trimmed(part(flat, at), mask) for at, mask in enumerate(masks)]


def _trimmed(axes: AxesT, is_kept: NDArray) -> AxesT:
    spec, at = axes.spec, tuple(HOST.true_indices(is_kept).tolist())
    # Multiplying makes a copy that keeps any gradient.
    arrays = {name: 1 * x for name, x in axes.arrays().items()}
    if not is_kept.all():
        arrays |= axes.taken(at)
    if not isinstance(axes, Model):
        return axes.with_arrays(arrays)
    if axes.spans_rows is not None and not spec.xp.any(axes.spans_rows > 0):
        arrays["spans_rows"] = None
    if axes.first_discarded is not None:
        count = int(spec.xp.count_nonzero(axes.first_discarded[1, :]))
        arrays["first_discarded"] = axes.first_discarded[:, :count] if count else None
    numbers = axes.selection or range(axes.n_components)
    selection = tuple(numbers[i // axes.parts] for i in at[:: axes.parts])
    selection = () if selection == tuple(range(len(selection))) else selection
    return axes.with_arrays(arrays, selection=selection, data_ndim=0)


def _padded(x: Array, shape: Shape) -> Array:
    for axis, length in enumerate(shape, 1):
        x = padded(spec_of(x), x, length, axis)
    return x


def _changed(axes: AxesT, change: Callable[[Array], Array]) -> AxesT:
    """Apply a function to all that has the axes of the stack."""
    other = axes.with_arrays({name: change(x) for name, x in axes.arrays().items()})
    if not isinstance(other, Model):
        return other
    numbers = {name: change(x) for name, x in _statistics(other).items()}
    return _with_statistics(other, numbers)


def _statistics(model: Model) -> dict[str, NDArray]:
    """Return the numbers that a model keeps on the host, each of shape (..., 1)."""
    numbers = {name: getattr(model, name) for name in ON_HOST} | vars(model.discarded)
    zeros = HOST.zeros(*model.totals.shape)
    return {name: x + zeros for name, x in numbers.items()}


def _with_statistics(model: AxesT, numbers: dict[str, NDArray]) -> AxesT:
    fields = {name: per_fit(x) for name, x in numbers.items()}
    discarded = Discarded(**{name: fields.pop(name) for name in vars(Discarded())})
    return model.with_arrays(
        fields | {"totals": numbers["totals"]}, discarded=discarded
    )
