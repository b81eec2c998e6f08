"""Lists and tuples of arrays, which need not have the same length.

The list counts as the first axis, so `feature_axis` is that of the stacked items.
"""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from .._backends import (
    HOST,
    Array,
    TorchSpec,
    as_array,
    is_complex,
    is_dtensor,
    library_of,
    spec_of,
)
from .._data.parts import Parts, joined_if_small
from .._interop import frames
from .._labels import Labels
from .._shapes import Axis, Shape, feature_positions
from .alignment import aligned
from .given import Input, Mode, flat_values, shape_of

# Viewing a tensor in NumPy takes about as long as copying this many entries.
_WORTH_A_VIEW = 4096


class Sequences(list[Any]):
    """Matrices that are known to hold rows, even if all have the same length."""


def opened(X: Sequence[Any], axis: Axis, expected: Labels | None, mode: Mode) -> Input:
    """Read a list as the stacked array, or as the rows of all its items."""
    has_rows = isinstance(X, Sequences) or all(map(frames.is_frame, X))
    listed, labels = aligned(X, axis, expected)
    if library_of(listed[0]).is_sparse(listed[0]) or is_dtensor(listed[0]):
        raise TypeError(
            "X is a list of sparse or distributed matrices. Join them into one, or pass "
            "the list to IncrementalPCA.fit_batches."
        )
    if not (items := _arrays(listed)):
        return Input(x=as_array(listed), axis=axis, labels=labels)
    shapes, first = set(map(attrgetter("shape"), items)), tuple(items[0].shape)
    grid = expected.shape if axis is None and expected is not None else ()
    if is_ragged := len(shapes) > 1:
        _check_ragged(shapes, axis, mode)
    elif (
        len(first) == 1
        or mode == "stack"
        or isinstance(axis, tuple)
        or axis in (0, -1 - len(first))
        or (grid[1:] and first[-len(grid) :] == grid)
    ):
        return Input(x=_stacked(items, mode), axis=axis, labels=labels)
    holds_rows = len(first) == 2 and (is_ragged or has_rows)
    (position,) = feature_positions(
        (len(items), *first), axis, fitting=mode == "fit" and not holds_rows
    )
    form = _Form(items, position - 1, is_ragged, type(X))
    rows = _concatenated(form.rows(items), mode)
    return Input(
        x=rows, axis=-1, labels=labels, restore=form.restore, flatten=form.flatten
    )


def _arrays(items: Sequence[Any]) -> Sequence[Array]:
    """Return arrays of one library, device and type, or none if these are only numbers."""
    kinds = set(map(type, items))
    are_alike = len(kinds) == 1 and hasattr(items[0], "__dlpack__")
    if hasattr(items[0], "_mask") or not (are_alike or all(map(TorchSpec.owns, items))):
        if not _is_ragged(items):
            return ()
        items = [as_array(item) for item in items]
        if len(set(map(library_of, items))) > 1:
            raise TypeError(
                "X mixes the arrays of several libraries. Convert them to one."
            )
    library = library_of(first := items[0])
    if not shape_of(first) or as_array(first) is not first:  # as for objects
        return ()
    if library is TorchSpec and len(found := set(map(attrgetter("device"), items))) > 1:
        raise ValueError(
            f"The items of X are on the devices {sorted(map(str, found))}. Move them to "
            "one, or pass them to fit_batches."
        )
    if len(types := set(map(attrgetter("dtype"), items))) > 1:
        xp = library.namespace(first)
        kind = xp.result_type(*types)
        items = [xp.astype(item, kind, copy=False) for item in items]
    return items


def _is_ragged(items: Sequence[Any]) -> bool:
    return len(shape_of(items[0])) > 1 and len(set(map(shape_of, items))) > 1


def _check_ragged(shapes: set[Shape], axis: Axis, mode: Mode) -> None:
    one, other, *_ = sorted(map(tuple, shapes), key=lambda shape: (len(shape), shape))
    found = f"X holds items of different shapes, such as {one} and {other}."
    if len(one) < 2 or len(set(map(len, shapes))) > 1:
        raise ValueError(
            f"{found} So it is not one rectangular array. Give every row the same length, "
            "and pass y and sample_weight as arguments of their own."
        )
    if mode == "stack":
        raise ValueError(ragged_in_a_stack(found))
    if isinstance(axis, tuple) or axis in (0, -1 - len(one)):
        raise ValueError(
            f"{found} Such a list can have only one feature axis, which is not its own: "
            f"feature_axis={axis} is not possible. Pass it to fit_batches."
        )


def ragged_in_a_stack(found: str) -> str:
    return (
        f"{found} For one PCA of all their rows, use anypca.PCA. For one PCA of each, pad "
        "them to one length, and pass the mask as sample_weight."
    )


def _is_joined_whole(items: Sequence[Array], mode: Mode) -> bool:
    """Say whether the rows are needed at once: for a stack, a tracer or gradients."""
    spec = spec_of(items[0])
    # JAX would compile each block's concatenation by itself.
    if mode == "stack" or not spec.mutable or spec.is_traced(items[0]):
        return True
    is_tracked = attrgetter("requires_grad")
    return mode != "fit" and isinstance(spec, TorchSpec) and any(map(is_tracked, items))


def _stacked(items: Sequence[Array], mode: Mode) -> Array:
    xp, shape = spec_of(items[0]).xp, tuple(items[0].shape)
    if _is_joined_whole(items, mode):  # `stack` would first give each item a new axis
        return xp.reshape(xp.concat(items), (len(items), *shape))
    items, join = _quick_to_join(items)

    def read(span: slice) -> Array:
        return xp.reshape(join(items[span]), (span.stop - span.start, *shape))

    def read_columns(span: slice, columns: slice) -> Array:
        joined = join([row[columns] for row in items[span]])
        return xp.reshape(joined, (span.stop - span.start, -1))

    return joined_if_small(Parts(len(items), read, None if shape[1:] else read_columns))


def _concatenated(matrices: Sequence[Array], mode: Mode) -> Array:
    starts = [0, *accumulate(x.shape[0] for x in matrices)]
    if not starts[-1] or _is_joined_whole(matrices, mode):
        return spec_of(matrices[0]).xp.concat(matrices)
    matrices, join = _quick_to_join(matrices)

    def overlapping(span: slice) -> list[Array]:
        first, last = bisect(starts, span.start) - 1, bisect(starts, span.stop - 1) - 1
        found = list(matrices[first : last + 1])
        found[-1] = found[-1][: span.stop - starts[last]]
        found[0] = found[0][span.start - starts[first] :]
        return found

    def read_columns(span: slice, columns: slice) -> Array:
        return join([x[:, columns] for x in overlapping(span)])

    parts = Parts(starts[-1], lambda span: join(overlapping(span)), read_columns)
    return joined_if_small(parts)


def _quick_to_join(
    items: Sequence[Array],
) -> tuple[Sequence[Array], Callable[[Sequence[Array]], Array]]:
    """Return the items, as NumPy's views if that pays, and a function that joins some.

    torch's threads would compete with those of the BLAS that multiplies each block.
    """
    spec, first = spec_of(items[0]), items[0]
    is_viewed = (
        math.prod(first.shape) >= _WORTH_A_VIEW
        and spec_of(spec.fastest_view(first)) is not spec
        and not is_complex(first)  # some may be lazy conjugates, which have no view
    )
    items = list(map(spec.fastest_view, items)) if is_viewed else items
    xp = spec_of(items[0]).xp

    def join(some: Sequence[Array]) -> Array:
        joined = xp.concat(some) if some[1:] else some[0]
        return spec.from_numpy(joined) if is_viewed else joined

    return items, join


def concatenated(matrices: Sequence[Array]) -> Array:
    """Return the rows of NumPy matrices, such as the chunks of a column, as one."""
    return _concatenated(matrices, "fit") if matrices[1:] else matrices[0]


class _Form:
    """The shapes of a list's items, for the way to rows and back."""

    def __init__(
        self, items: Sequence[Array], position: int, is_ragged: bool, kind: type
    ) -> None:
        shapes = [tuple(item.shape) for item in items]
        if len(widths := {shape[position] for shape in shapes}) > 1:
            raise ValueError(
                f"The items of X have from {min(widths)} to {max(widths)} features. Check "
                "feature_axis, for which the list counts as axis 0."
            )
        self.samples = [shape[:position] + shape[position + 1 :] for shape in shapes]
        self.spec, self.position = spec_of(items[0]), position
        self.is_last = position == len(shapes[0]) - 1
        # NumPy has always taken a list of equal arrays for one array.
        self.is_array = not is_ragged and self.spec.single is HOST.single
        self.kind = tuple if issubclass(kind, tuple) else list

    def rows(self, items: Sequence[Array]) -> Sequence[Array]:
        xp, d = self.spec.xp, items[0].shape[self.position]
        if not self.is_last:
            items = [xp.moveaxis(item, self.position, -1) for item in items]
        if items[0].ndim == 2:
            return items
        pairs = zip(items, self.samples, strict=True)
        return [xp.reshape(item, (math.prod(shape), d)) for item, shape in pairs]

    def restore(self, y: Array) -> Any:
        spec, rest = spec_of(y), tuple(y.shape[1:])

        def shaped(rows: Array, samples: Shape, position: int) -> Array:
            rows = spec.xp.reshape(rows, (*samples, *rest)) if samples[1:] else rows
            if self.is_last or not rest:
                return rows
            return spec.contiguous(spec.xp.moveaxis(rows, -1, position))

        if self.is_array:
            return shaped(y, (len(self.samples), *self.samples[0]), self.position + 1)
        parts = spec.split_rows(y, list(map(math.prod, self.samples)))
        if self.is_last and not self.samples[0][1:]:
            return self.kind(parts)
        pairs = zip(parts, self.samples, strict=True)
        return self.kind(shaped(*pair, self.position) for pair in pairs)

    def flatten(self, values: Any) -> Array:
        """Return a value for each row, from one array for each item, or a padded one."""
        if getattr(values, "is_nested", False):
            values = values.unbind()
        if len(shape_of(values)) < 2:
            return values
        if not isinstance(values, list | tuple):
            values = self._unpadded(as_array(values, "sample_weight"))
        values = [as_array(each, "sample_weight") for each in values]
        if [tuple(each.shape) for each in values] != self.samples:
            raise ValueError(
                "sample_weight does not match the items of X. Give one array for each "
                "item, with the item's shape less its feature axis."
            )
        return flat_values(values)

    def _unpadded(self, mask: Array) -> list[Array]:
        """Cut each row of a mask to its item's length, if only zeros lie beyond that."""
        xp, rows = spec_of(mask).xp, [mask[i, ...] for i in range(mask.shape[0])]
        if mask.ndim > 2 or len(rows) != len(self.samples):
            return rows
        kept = [row[: shape[0]] for row, shape in zip(rows, self.samples, strict=True)]
        return (
            kept
            if xp.count_nonzero(xp.concat(kept)) == xp.count_nonzero(mask)
            else rows
        )
