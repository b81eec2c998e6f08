"""`ArraySpec`: where an array lives, and how arrays are brought there."""

import itertools
import zlib
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from .layouts import ComplexPairs, SparseRows
from .library import Array
from .operations import Operations


class ArraySpec(Operations, ComplexPairs, SparseRows):
    """A library, a device and a float type to compute in. Compare specs with `is`.

    This class serves any Array API library, and each subclass says how one differs. Its
    bases hold the other topics: `Library`, `Device`, `Operations` and the layouts.
    """

    host: ClassVar["ArraySpec"]
    # `lazy` cannot tell a type checker that these have the class of their owner.
    accumulation: "ArraySpec"
    factorization: "ArraySpec"

    def asarray(self, x: Array) -> Array:
        library = library_of(x)
        if library is type(self) and self.locate(x)[0] == self.device:
            return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)
        # A fresh C-ordered copy: torch refuses negative strides and big-endian data.
        host = np.array(library.to_numpy(x), f"float{self.bits}", order="C")
        return self.from_numpy(host)

    def from_numpy(self, x: Array) -> Array:
        return self.xp.asarray(x, dtype=self.dtype, device=self.device)

    def copy(self, x: Array) -> Array:
        """Return a compact copy in this spec, which shares no memory with `x`."""
        y = self.asarray(x)
        return self.xp.asarray(y, copy=True) if y is x else y

    @property
    def home(self) -> "ArraySpec":
        """The spec that fits this one's arrays fastest, and can view them."""
        return self

    def fastest_view(self, x: Array) -> Array:
        """Return `x` detached, and in the library of `home` if that needs no copy."""
        return self.detach(x)

    def is_contiguous(self, x: Array) -> bool:
        """Say whether `x` is known to be reshapable without a copy."""
        return False

    def contiguous(self, x: Array) -> Array:
        """Return `x` in C order, as safetensors and `view` need it."""
        return x

    def split_rows(self, x: Array, lengths: list[int]) -> Sequence[Array]:
        starts = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return [x[start:stop, ...] for start, stop in starts]

    def is_sharded(self, x: Array) -> bool:
        return False

    def rows(self, x: Array, start: int, stop: int) -> Array:
        return x[start:stop, ...]

    def checksum(self, x: Array) -> int:
        """Return a number that changes with the entries of `x`."""
        return zlib.crc32(np.ascontiguousarray(self.to_numpy(x)).data)

    def for_checkpoint(self, x: Array) -> Array:
        """Return a copy for a `state_dict` of an array on this device or on the host."""
        if isinstance(x, np.ndarray):
            return x.copy()
        with self.exact():
            return self.xp.asarray(x, copy=True)


_LIBRARIES: dict[type, type[ArraySpec]] = {}


def library_of(x: object) -> type[ArraySpec]:
    """Return the class for an array's library, without importing any."""
    if (library := _LIBRARIES.get(type(x))) is None:
        known = (each for each in ArraySpec.__subclasses__() if each.owns(x))
        library = _LIBRARIES[type(x)] = next(known, ArraySpec)
    return library
