"""The inner loops: portable forms, with NumPy's shortcuts beside them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .place import Array, Place
from .threads import share

# Rows added up in the input's precision before float64 takes over.
RUN = 4096
# Width of the tiles that let a plain matmul skip half of a symmetric product.
TILE = 256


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
    if isinstance(y, np.ndarray) and y.flags.c_contiguous and len(y) >= RUN:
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


def gram(place: Place, z: Array) -> Array:
    """Return `z.mT @ z`, adding no more than `RUN` rows in the type of `z`."""
    xp, (*batch, rows, width) = place.xp, z.shape
    whole = rows - rows % RUN
    if rows <= RUN or place.bits == 64:
        return _symmetric_product(place, z)
    runs = xp.reshape(z[..., :whole, :], (*batch, whole // RUN, RUN, width))
    total = xp.sum(_symmetric_product(place, runs), axis=-3, dtype=place.widest.dtype)
    if whole < rows:
        total += place.widest.put(_symmetric_product(place, z[..., whole:, :]))
    return total


def _symmetric_product(place: Place, z: Array) -> Array:
    xp, width = place.xp, z.shape[-1]
    # NumPy turns this into a syrk; CuPy would copy every strided tile, twice.
    if place.library == "numpy" or width < 2 * TILE:
        return xp.matrix_transpose(z) @ z
    half = width // 2 // 64 * 64
    left, right = z[..., :half], z[..., half:]
    if place.library == "cupy":
        left, right = xp.ascontiguousarray(left), xp.ascontiguousarray(right)
    corner = xp.matrix_transpose(left) @ right
    top = xp.concat([_symmetric_product(place, left), corner], axis=-1)
    bottom = [xp.matrix_transpose(corner), _symmetric_product(place, right)]
    return xp.concat([top, xp.concat(bottom, axis=-1)], axis=-2)


class Total:
    """A running sum on the device: in float64, or else with Kahan's compensation."""

    def __init__(self, place: Place) -> None:
        self._place = place.widest
        self._sum: Array = None
        self._excess: Array = None

    def add(self, term: Array) -> None:
        """Add `term`, which the total may keep and change."""
        place = self._place
        if self._sum is None:
            self._sum = place.put(term)
        elif place.bits == 64:
            self._sum += term
        else:
            term = term if self._excess is None else term - self._excess
            larger = self._sum + term
            self._sum, self._excess = larger, (larger - self._sum) - term

    def value(self) -> Array:
        """Return the sum in float64."""
        put = self._place.wide.put
        total = put(self._sum)
        return total if self._excess is None else total - put(self._excess)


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


def noise(place: Place, seed: int, rows: slice, columns: int) -> Array:
    """Return some rows of an endless random matrix, the same in every library.

    Each row has a length of about 1.
    """
    bits = np.random.PCG64(seed).advance(rows.start * columns)
    reach = math.sqrt(3 / columns)
    shape = rows.stop - rows.start, columns
    return place.put(np.random.Generator(bits).uniform(-reach, reach, shape))


def seed_from(state: object) -> int:
    """Return a seed for a `random_state`, drawing from it if it is a generator."""
    if state is None:
        return 0
    if isinstance(state, int | np.integer) and state >= 0:
        return int(state)
    if isinstance(state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(state.bytes(4))
    raise ValueError(
        f"random_state={state!r} is not None, an integer of at least 0, or a NumPy "
        "Generator or RandomState."
    )
