"""How long a block is, and how the results of blocks are put together."""

import math
from collections.abc import Callable, Iterator

from .._backends import RUN, Array, ArraySpec, Buffer, threads
from .._backends.sums import PANEL

# A host block is small enough to stay in the CPU cache. It may grow to `LONGEST_HOST_BYTES`
# if the rows are so long that it would hold too few of them.
HOST_BYTES, LONGEST_HOST_BYTES = 2**20, 2**26
# A device block must be large enough to outweigh the cost of its kernel launches, but stay
# a small fraction of the input and of the device's memory.
DEVICE_BYTES, LONGEST_DEVICE_BYTES, DEVICE_SHARE = 2**27, 3 * 2**29, 1 / 6
_MEMORY_SHARE = 1 / 12
# The portable passes make about this many copies of each block.
_PORTABLE_COPIES = 4


def cut(length: int, step: int) -> list[slice]:
    """Cover a range with slices that never end past it, as the Array API demands."""
    return [slice(at, min(at + step, length)) for at in range(0, length, step)]


def cut_evenly(length: int, most: int) -> list[slice]:
    """Cut an even number of slices of one size, which keep threads equally busy."""
    count = math.ceil(length / most)
    return cut(length, math.ceil(length / (count + count % 2)) if count > 1 else most)


def device_workspace(spec: ArraySpec, input_bytes: float) -> float:
    most = min(LONGEST_DEVICE_BYTES, _MEMORY_SHARE * spec.hardware.memory or math.inf)
    share = DEVICE_SHARE if spec.mutable else DEVICE_SHARE / _PORTABLE_COPIES
    return max(DEVICE_BYTES, min(share * input_bytes, most))


def host_spans(length: int, line: int, least: int) -> list[slice]:
    """Cut `length` rows or columns, of `line` bytes each, into blocks.

    A block has at least `least` of them, if memory allows.
    """
    step = max(1, HOST_BYTES // line, min(least, LONGEST_HOST_BYTES // line))
    if length <= step:
        return [slice(0, length)][:length]
    if step > RUN:
        return cut(length, step - step % RUN)
    return cut_evenly(length, step)


def device_spans(length: int, line: float, workspace: float) -> list[slice]:
    """Cut rows or columns into blocks of whole panels. Only the last may be partial."""
    step = max(1, int(workspace / line))
    if length <= step:
        return [slice(0, length)][:length]
    unit = min(RUN // 2, 2 ** int(math.log2(step)))
    return cut(length, step - step % (unit if step >= RUN else min(unit, PANEL)))


def join(
    spec: ArraySpec,
    part: Callable[[slice, Buffer | None, Array], Array],
    spans: list[slice],
    shape: tuple[int, ...],
    dtype: Array,
    workers: int,
    axis: int = 0,
) -> Array:
    """Join the results of `part` for spans of an axis. It may write into its `out`."""
    if len(spans) == 1:
        return part(spans[0], None, None)
    if not spec.mutable:
        parts = [part(span, None, None) for span in spans]
        return spec.xp.concat(parts, axis=axis)
    whole = spec.xp.empty(shape, dtype=dtype, device=spec.device)

    def fill(mine: Iterator[slice]) -> None:
        buffer = Buffer()
        for span in mine:
            out = whole[:, span] if axis else whole[span]
            y = part(span, buffer, out if out.dtype == spec.dtype else None)
            if y is not out:
                out[...] = y

    threads.share(fill, spans, workers)
    return whole
