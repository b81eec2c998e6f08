"""Dask arrays: a pass is a tree reduction on the user's scheduler. Projections are lazy."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from .._backends import (
    HOST,
    Array,
    as_array,
    float_type,
    is_complex,
    is_dask,
    precision_of,
    spec_of,
    threads,
)
from .._data import DataMatrix, matrix_of
from .._data.chunked import Result, Tick
from .._errors import within
from .._shapes import Axis, feature_positions, last_axes

_FAN_IN = 4


class Graph:
    """A `Source` whose pieces are the rows of chunks of a Dask array."""

    ordered = False

    def __init__(self, x: Any, axis: Axis, weights: Any) -> None:
        x = features_last(x, feature_positions(x.shape, axis, fitting=True))
        self.x = x = x.copy().compute_chunk_sizes() if math.isnan(x.shape[-1]) else x
        self.weights = weights if weights is None else _aligned(weights, x)
        self.is_complex, self.precision = is_complex(x._meta), precision_of(x._meta)
        n, self.d = math.prod(x.shape[:-1]), int(x.shape[-1]) * (1 + self.is_complex)
        self.n = None if math.isnan(n) else int(n)
        self.pieces, self.spec = math.prod(x.numblocks[:-1]), spec_of(as_array(x._meta))
        self.sparse = self.spec.is_sparse(x._meta)

    def reduce(
        self,
        function: Callable[[DataMatrix], Result],
        combine: Callable[[Result, Result], Result],
        tick: Tick,
    ) -> Result:
        import dask
        import dask.threaded

        # One copy of the function's arrays goes to each worker, not one for each task.
        shared = dask.delayed([function], traverse=False)
        level = [dask.delayed(_run)(shared, *piece) for piece in self._pieces()]
        while len(level) > 1:
            groups = (level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN))
            level = [dask.delayed(reduce)(combine, group) for group in groups]
        # If each of Dask's local threads used BLAS's threads, they would compete for cores.
        local = dask.base.get_scheduler(collections=level) is dask.threaded.get
        count = threads.workers(HOST, self.pieces, 0) if local else 1
        with threads.one_blas_thread(count):
            result: Result = level[0].compute()
        tick(self.pieces)
        return result

    def whole(self) -> DataMatrix:
        import dask

        (pieces,) = dask.compute(self._pieces())
        joined = [_joined(parts, -1) for parts, _, _ in pieces]
        if not self.sparse:
            joined = [x.reshape(-1, x.shape[-1]) for x in joined]
        x = _joined(joined, 0)
        weights = [w.reshape(-1) for _, w, _ in pieces if w is not None]
        data = matrix_of(x, -1, fitting=True)
        return data.weighted(_joined(weights, 0) if weights else None)

    def counted(self) -> "Graph":
        if self.n is not None:
            return self
        x, w = (
            v if v is None else v.copy().compute_chunk_sizes()
            for v in (self.x, self.weights)
        )
        return Graph(x, -1, w)

    def _pieces(self) -> list[tuple[list[Any], Any, tuple[int, ...]]]:
        # If X and weights derived from X were optimised separately, X's chunks would be
        # computed twice.
        x, w = self.x, self.weights
        chunks = x.to_delayed(optimize_graph=False)
        weights = w if w is None else w.to_delayed(optimize_graph=False)
        return [
            (list(chunks[at]), None if weights is None else weights[at], at)
            for at in np.ndindex(x.numblocks[:-1])
        ]


def features_last(x: Any, positions: tuple[int, ...]) -> Any:
    """Return the array with these axes joined into its last."""
    import dask.array as da

    count = len(positions)
    if positions != (x.ndim - 1,):
        x = da.moveaxis(x, positions, last_axes(count))
    if count == 1:
        return x
    return x.reshape((*x.shape[:-count], math.prod(x.shape[-count:])))


def is_partitioned(x: Any) -> bool:
    """Say whether `x` is a Dask frame or series."""
    return hasattr(type(x), "to_dask_array")


def computed(x: Any) -> Any:
    """Return a Dask frame or series in memory, where its labels can be read."""
    return x.compute() if is_partitioned(x) else x


def from_frames(numbers: Callable[..., Array], *frames: Any) -> Any:
    """Return a Dask array whose chunks are `numbers` of a partition of each frame."""
    import dask
    import dask.array as da

    meta = numbers(*(frame._meta for frame in frames))
    partitions = (frame.to_delayed(optimize_graph=False) for frame in frames)
    arrays = [
        da.from_delayed(part, (math.nan, *meta.shape[1:]), meta=meta)
        for part in map(dask.delayed(numbers), *partitions)
    ]
    return da.concatenate(arrays)


def map_chunks(
    function: Callable[[Array], Array],
    X: Any,
    width: int | None,
    *,
    halves: bool,
    as_complex: bool,
) -> Any:
    """Apply a function lazily to the last axis; it yields `width` values, or one."""
    import dask.array as da

    axes = tuple(range(X.ndim))
    out = (*axes[:-1], X.ndim) if width else axes[:-1]
    dtype = float_type(X._meta, halves=halves and bool(width))
    spec = spec_of(X._meta)
    if as_complex and width:
        dtype = spec.as_complex(spec.zeros(0)).dtype
    meta = spec.xp.empty((0,) * len(out), dtype=dtype)
    new_axes = {X.ndim: width} if width else None
    each = partial(_on_joined, function)
    return da.blockwise(each, out, X, axes, new_axes=new_axes, meta=meta)


def _aligned(w: Any, X: Any) -> Any:
    import dask.array as da

    w = w.to_dask_array() if is_partitioned(w) else w
    w = w if is_dask(w) else as_array(w, "sample_weight")
    if tuple(w.shape) == X.shape[:-1] and not math.isnan(sum(w.shape)):
        return da.asarray(w).rechunk(X.chunks[:-1])
    if is_dask(w) and math.isnan(sum(X.shape)) and w.numblocks == X.numblocks[:-1]:
        return w
    raise ValueError(
        f"sample_weight has shape {tuple(w.shape)}, but the samples of X have shape "
        f"{X.shape[:-1]}. Give one weight per sample; if their number is unknown, as a "
        "Dask array or series with the same partitions as X."
    )


def _joined(parts: list[Any], axis: int) -> Array:
    first, *rest = parts = [as_array(part) for part in parts]
    return spec_of(first).concat(parts, axis) if rest else first


def _on_joined(function: Callable[[Array], Array], parts: list[Any]) -> Array:
    try:
        return function(_joined(parts, -1))
    except ValueError as error:
        raise within("one chunk, counted from its first row", error) from error


def _run(shared: list[Any], parts: list[Any], weights: Any, at: tuple[int, ...]) -> Any:
    try:
        rows = matrix_of(_joined(parts, -1), -1, fitting=True)
        return shared[0](rows.weighted(weights))
    except ValueError as error:
        raise within(f"chunk {at}", error) from error
