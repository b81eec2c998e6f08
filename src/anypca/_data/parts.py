"""An array that lies in memory in many parts, and is joined only a block at a time."""

import math
from collections.abc import Callable
from typing import Any

from .._backends import Array
from .blocks import HOST_BYTES, cut
from .matrix import DataMatrix

# `Parts` of up to this many bytes are joined at once, as that is only a few blocks.
_JOINED_BYTES = 2**23


class Parts:
    """A list or table in memory that is sliced like one array.

    Unlike an array in a file, it is quick enough to slice that a fit can make many passes.

    `read` returns a span of the first axis. For a matrix, `read_columns` may be a quicker
    way to a few columns of many rows.
    """

    chunks = None

    def __init__(
        self,
        length: int,
        read: Callable[[slice], Array],
        read_columns: Callable[[slice, slice], Array] | None = None,
    ) -> None:
        self.read, self.read_columns = read, read_columns
        self.first = first = read(slice(0, 1))
        self.shape, self.dtype = (length, *first.shape[1:]), first.dtype
        self.entry_bytes = math.prod(first.shape) * getattr(first, "itemsize", 4)

    def __getitem__(self, index: Any) -> Array:
        span, *others = index if isinstance(index, tuple) else (index,)
        start, stop, _ = span.indices(self.shape[0])
        x = self.read(slice(start, stop)) if start < stop else self.first[:0]
        return x[:, *others] if others else x


def joined_if_small(parts: Parts) -> Array:
    is_small = parts.shape[0] * parts.entry_bytes <= _JOINED_BYTES
    return parts[:] if is_small or len(parts.shape) < 2 else parts


class Gathered(DataMatrix):
    """The rows of `Parts` whose first axis holds samples."""

    def __init__(self, parts: Parts, rows_of: Callable[[Array], DataMatrix]) -> None:
        first = rows_of(parts.first)
        shape = parts.shape[0], *first.shape[1:]
        super().__init__(first.x, first.spec, first.names, shape)
        self.parts, self.rows_of, self.each = parts, rows_of, first.n

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        if columns is None:
            start, stop = rows.start // self.each, -(-rows.stop // self.each)
            block, skipped = self.rows_of(self.parts[start:stop]), start * self.each
            return block.read(slice(rows.start - skipped, rows.stop - skipped))
        if self.parts.read_columns:
            block = self.rows_of(self.parts.read_columns(rows, columns))
            return block.read(slice(0, block.n))
        xp, step = self.spec.xp, max(1, HOST_BYTES // (self.d * self.itemsize))
        spans = cut(rows.stop - rows.start, step)
        blocks = (slice(rows.start + s.start, rows.start + s.stop) for s in spans)
        return xp.concat(
            [xp.asarray(self.read(b)[:, columns], copy=True) for b in blocks]
        )
