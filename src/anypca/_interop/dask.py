"""Dask arrays: moments reduced as a tree, and lazy projections."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from .._backends import HOST, Array, as_array, float_type, is_dask, spec_of, threads
from .._data import matrix_of
from .._errors import feature_position
from .._fit.stream import Stream, start

_FAN_IN = 4


def gather(X: Any, sample_weight: Any, axis: int | None, bits: int | None) -> Stream:
    """Return the stream of all rows, reading each chunk once on the user's scheduler."""
    import dask
    import dask.array as da
    import dask.threaded

    if (position := feature_position(X.shape, axis, fitting=True)) != X.ndim - 1:
        X = da.moveaxis(X, position, -1)
    if not math.isnan(X.shape[-1]):
        start(HOST, X.shape[-1], None)  # refuses too wide an array before it is read
    # Optimised apart, X and weights derived from it would each compute its chunks.
    chunks = X.to_delayed(optimize_graph=False)
    weights = None
    if sample_weight is not None:
        weights = _aligned(sample_weight, X).to_delayed(optimize_graph=False)
    level = [
        dask.delayed(_measure)(
            list(chunks[at]), None if weights is None else weights[at], at, bits
        )
        for at in np.ndindex(X.numblocks[:-1])
    ]
    while len(level) > 1:
        groups = (level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN))
        level = [dask.delayed(_join)(group) for group in groups]
    # Local threads that each woke BLAS's own would fight for the cores.
    local = dask.base.get_scheduler(collections=level) is dask.threaded.get
    with threads.one_blas_thread(threads.workers(HOST, chunks.size, 0) if local else 1):
        stream: Stream = level[0].compute()
    return replace(stream, batches=1)


def _aligned(sample_weight: Any, X: Any) -> Any:
    import dask.array as da

    w = sample_weight
    w = w if is_dask(w) else as_array(w, "sample_weight")
    if tuple(w.shape) == X.shape[:-1] and not math.isnan(sum(w.shape)):
        return da.asarray(w).rechunk(X.chunks[:-1])
    if is_dask(w) and math.isnan(sum(X.shape)) and w.numblocks == X.numblocks[:-1]:
        return w
    raise ValueError(
        f"sample_weight has shape {tuple(w.shape)}, but the samples of X have shape "
        f"{X.shape[:-1]}. Give one weight per sample; if chunk sizes are unknown, as a "
        "Dask array chunked like X."
    )


def _measure(
    parts: list[Array], weights: Any, at: tuple[int, ...], bits: int | None
) -> Stream:
    try:
        parts = [as_array(part) for part in parts]
        spec = spec_of(parts[0])
        with spec.exact():
            x = parts[0] if len(parts) == 1 else spec.xp.concat(parts, axis=-1)
            data = matrix_of(x, -1, fitting=True).weighted(weights)
            stream = start(spec, data.d, None).add(data, bits)
        return stream.settled()
    except ValueError as error:
        raise ValueError(f"In chunk {at}: {error}") from error


def _join(streams: list[Stream]) -> Stream:
    return reduce(Stream.joined, streams)


def map_chunks(
    function: Callable[[Array], Array], X: Any, position: int, width: int | None
) -> Any:
    """Apply a function lazily to whole rows; it yields `width` values, or a scalar."""
    import dask.array as da

    axes = tuple(range(X.ndim))
    out = (*axes[:position], *([X.ndim] if width else []), *axes[position + 1 :])
    meta = X._meta.astype(float_type(X._meta, halves=bool(width))).reshape(
        (0,) * len(out)
    )
    new_axes = {X.ndim: width} if width else None
    return da.blockwise(
        function, out, X, axes, new_axes=new_axes, concatenate=True, meta=meta
    )
