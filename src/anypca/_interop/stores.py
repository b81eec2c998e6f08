"""Arrays in files: h5py, zarr, netCDF4, xarray and AnnData, found by duck typing."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from .._backends import (
    Array,
    as_array,
    is_complex,
    is_dask,
    memory,
    precision_of,
    spec_of,
)
from .._data import DataMatrix, matrix_of
from .._data.blocks import cut
from .._data.chunked import Result, Tick
from .._data.weights import check_shape
from .._errors import within
from .._shapes import Axis, feature_positions
from .transposed import Index, reader

# A *piece*, which is read at once, is a whole number of the file's chunks and has about
# `PIECE_BYTES`. It cuts through chunks only if it would otherwise exceed
# `LONGEST_PIECE_BYTES`.
PIECE_BYTES, LONGEST_PIECE_BYTES = 2**24, 2**28
_FEWEST_PIECES = 8


def is_store(x: Any) -> bool:
    """Say whether `x` is an array that is read from elsewhere when it is sliced."""
    kind = type(x)
    chunked = any(hasattr(kind, name) for name in ("chunks", "chunking", "to_memory"))
    sliced = chunked and hasattr(x, "dtype") and len(getattr(x, "shape", ())) > 1
    return sliced and not is_dask(x) and not getattr(x, "_in_memory", False)


def in_memory(x: Any) -> Array:
    """Read a store whole, and return anything else as it is."""
    return as_array(x[:]) if is_store(x) else x


class Store:
    """A `Source` that is sliced along one axis of samples."""

    ordered = True

    def __init__(
        self,
        x: Any,
        axis: Axis,
        weights: Any,
        *,
        fitting: bool,
        in_order: bool = False,
    ) -> None:
        self.reader, shape = reader(x), tuple(map(int, x.shape))
        self.positions = feature_positions(shape, axis, fitting=fitting)
        axes = [at for at in range(len(shape)) if at not in self.positions]
        samples = tuple(shape[at] for at in axes)
        self.along = _sliced_axis(x, axes, in_order)
        self.sample_axis = axes.index(self.along)
        if weights is not None:
            weights = as_array(weights, "sample_weight")
            check_shape(weights, samples, "sample_weight")
        empty, length = self.read(slice(0, 0)), shape[self.along]
        self.weights, self.spec = weights, spec_of(empty)
        self.is_complex, self.precision = is_complex(empty), precision_of(empty)
        self.d = math.prod(shape[at] for at in self.positions) * (1 + self.is_complex)
        self.n: int | None = math.prod(samples)
        self.sparse = self.spec.is_sparse(empty)
        line = math.prod(shape) / max(1, length) * self.spec.bits / 8
        line *= 1 + self.is_complex
        # Sparse pieces are larger, as each piece gives a dense row of results.
        if self.sparse:
            head = self.read(slice(0, min(64, length)))
            first = matrix_of(head, -1, fitting=False)
            line = 2 * (1 + (first.stored or 0) / max(1, first.n))
        line, unit = max(1, line), chunk_shape(x)[self.along]
        unit = math.ceil(unit / max(1, math.ceil(unit * line / LONGEST_PIECE_BYTES)))
        step = unit * max(1, int(PIECE_BYTES / line / unit))
        self.spans = cut(length, step) or [slice(0, 0)]
        self.pieces = len(self.spans)

    def read(self, span: slice) -> Array:
        return as_array(self.reader(_along(self.along, span)))

    def piece(self, span: slice) -> DataMatrix:
        weights = self.weights
        if weights is not None:
            weights = weights[(*_along(self.sample_axis, span), ...)]
        return matrix_of(self.read(span), self.positions, fitting=True).weighted(
            weights
        )

    def reduce(
        self,
        function: Callable[[DataMatrix], Result],
        combine: Callable[[Result, Result], Result],
        tick: Tick,
    ) -> Result:
        total = None
        for span in self.spans:
            with _counted_from(span):
                result = function(self.piece(span))
            total = result if total is None else combine(total, result)
            del result  # free it before the next piece's result is made
            tick(1)
        return cast(Result, total)

    def whole(self) -> DataMatrix:
        return self.piece(slice(0, self.spans[-1].stop))

    def counted(self) -> "Store":
        return self

    def map(
        self, function: Callable[[Array], Array], target: tuple[int, ...], n_axes: int
    ) -> Array:
        """Join a function's results, which have their features on the `target` axes.

        A stack of fits may put more axes in front of those `n_axes`.
        """
        along = [at for at in range(n_axes) if at not in target][self.sample_axis]
        whole, parts = None, []
        for span in self.spans:
            with _counted_from(span):
                y = function(self.read(span))
            spec, axis = spec_of(y), along + y.ndim - n_axes
            if not spec.mutable or spec.may_have_derivative(y):
                parts.append(y)
                continue
            if whole is None:
                whole = _empty(y, axis, self.spans[-1].stop)
            whole[_along(axis, span)] = y
        return spec.xp.concat(parts, axis=axis) if parts else whole


def _empty(y: Array, axis: int, length: int) -> Array:
    """Return room for results like `y` that have this length along an axis."""
    spec, shape = spec_of(y), (*y.shape[:axis], length, *y.shape[axis + 1 :])
    remedy = "Pass a slice at a time, or a Dask array, which stays lazy."
    memory.require_result(spec, shape, remedy, copies=y.itemsize * 8 / spec.bits)
    return spec.xp.empty(shape, dtype=y.dtype, device=spec.device)


def _sliced_axis(x: Any, axes: list[int], in_order: bool) -> int:
    """Return the axis to slice: the first sample axis, unless its pieces are too large.

    Slicing a later axis changes the order of the rows, unless the earlier sample axes have
    length 1.
    """
    # Once read, each entry takes at least 4 bytes.
    size, chunks = math.prod(x.shape) * 4, chunk_shape(x)
    pieces = {axis: size * chunks[axis] / max(1, x.shape[axis]) for axis in axes}
    if pieces[axes[0]] <= max(
        PIECE_BYTES, min(size / _FEWEST_PIECES, LONGEST_PIECE_BYTES)
    ):
        return axes[0]
    if in_order:
        return next((axis for axis in axes if x.shape[axis] > 1), axes[0])
    return min(axes, key=lambda axis: pieces[axis])


def _along(axis: int, span: slice) -> Index:
    return (*[slice(None)] * axis, span)


def chunk_shape(x: Any) -> Any:
    encoding = getattr(x, "encoding", {})
    found = x.chunking() if hasattr(x, "chunking") else getattr(x, "chunks", None)
    found = found or encoding.get("chunksizes") or encoding.get("chunks")
    if not isinstance(found, tuple | list):
        return [1] * len(x.shape)
    return [max(size) if isinstance(size, tuple) else size for size in found]


@contextmanager
def _counted_from(span: slice) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not span.start or isinstance(error, MemoryError):
            raise
        raise within(
            f"the rows from {span.start:,}, counted from there", error
        ) from error
