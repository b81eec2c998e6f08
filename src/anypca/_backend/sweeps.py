"""Sweeps over blocks: portable forms, with NumPy's in-place ones beside them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .place import Array, Place
from .threads import share


class Scratch:
    """One worker's reusable buffer: fresh pages cost more than the subtraction."""

    def __init__(self) -> None:
        self._buffer: Array = None

    def like(self, x: Array, dtype: Any) -> Array:
        if self._buffer is None or self._buffer.size < x.size:
            self._buffer = np.empty(x.size, dtype)
        order = "F" if abs(x.strides[0]) < abs(x.strides[-1]) else "C"
        return self._buffer[: x.size].reshape(x.shape, order=order)


def subtract(place: Place, x: Array, shift: Array, scratch: Scratch | None) -> Array:
    """Return `x - shift` in the place's type, valid until `scratch` is used again."""
    if place.library != "numpy" or scratch is None:
        z = place.put(x)
        if x.dtype == place.dtype:
            return z - shift
        z -= shift  # widening has already made a copy
        return z
    return np.subtract(x, shift, out=scratch.like(x, place.dtype), dtype=place.dtype)


def add_to_rows(y: Array, row: Array) -> Array:
    """Return `y + row`, changing `y` if its library allows."""
    if isinstance(y, np.ndarray) and y.flags.c_contiguous and len(y) >= 4096:
        # NumPy starts a loop for each row: on 8 columns, joining rows is 3 times faster.
        whole = len(y) - len(y) % 64
        joined, rest = y[:whole].reshape(whole // 64, -1), y[whole:]
        joined += np.tile(row, 64)
        rest += row
        return y
    y += row
    return y


def divide(place: Place, x: Array, divisor: Array) -> Array:
    """Return `x / divisor` rounded to the place's type, with no wide copy if possible."""
    if place.library != "numpy":
        return place.put(x / divisor)
    return np.divide(x, divisor, out=np.empty(x.shape, place.dtype))


def join(
    place: Place,
    part: Callable[[slice, Scratch], Array],
    spans: list[slice],
    threads: int = 1,
) -> Array:
    """Concatenate the parts for some spans of rows; NumPy fills one array in place."""
    if len(spans) == 1:
        return part(spans[0], Scratch())
    if place.library != "numpy":
        return place.xp.concat([part(span, Scratch()) for span in spans])
    sample = part(slice(0, 1), Scratch())
    out = np.empty((spans[-1].stop, *sample.shape[1:]), sample.dtype)

    def fill(mine: Iterator[slice]) -> None:
        scratch = Scratch()
        for span in mine:
            out[span] = part(span, scratch)

    share(fill, spans, threads)
    return out
