"""NumPy, with SciPy's sparse matrices."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, SupportsIndex

import numpy as np

from .device import Device
from .hardware import Hardware
from .layouts import ViewsComplex
from .library import Array
from .operations import InPlace
from .spec import ArraySpec, library_of
from .sums import Buffer

# NumPy starts an inner loop for each row, which is slow for short rows. With 8 columns,
# adding a bias is 3 times faster if this many rows are viewed as one long row.
_JOINED_ROWS = 64
# For the same reason, a large array with rows of up to `_SHORT_ROW` entries is processed
# column by column. With 3 columns, subtraction is then 2.5 times faster, and finding maxima
# is 15 times faster.
_SHORT_ROW, _MANY_ENTRIES = 6, 1024
# A temporary array of this many entries stays in the cache. A large one takes new pages,
# which cost more than filling them.
_CACHED_ENTRIES = 2**15
# NumPy has no bfloat16, so the bits of a tensor are viewed as this type. NumPy refuses to
# compute on it, which leaves `_widened` as the only way to its values.
BFLOAT16 = np.dtype([("bfloat16", "V2")])


def _widened(x: Array, out: Array = None) -> Array:
    """Return `BFLOAT16` in float32, whose first 16 bits are the same."""
    bits = None if out is None else out.view("u4")
    return np.left_shift(x.view("u2"), 16, out=bits, dtype="u4").view("f4")


class _Checkpointable(np.ndarray[Any, Any]):
    """A NumPy array that `torch.save` writes as a tensor, which `torch.load` accepts."""

    def __array_wrap__(self, array: Any, _: Any = None, scalar: bool = False, /) -> Any:
        plain = np.asarray(array)  # results of arithmetic are not part of the state
        return plain if plain.ndim else plain[()]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain, torch = np.asarray(self), sys.modules.get("torch")
        if torch is not None and protocol == torch.serialization.DEFAULT_PROTOCOL:
            return torch.from_numpy(plain.copy()).__reduce_ex__(protocol)
        return plain.__reduce_ex__(protocol)


def _has_short_rows(x: Array) -> bool:
    return bool(x.size >= _MANY_ENTRIES and 1 < x.shape[-1] <= _SHORT_ROW)


def _over_rows(function: np.ufunc) -> Any:
    """Return a method that reduces rows. On small arrays, `np.sum` takes twice as long."""

    def reduced(_: Any, x: Array) -> Array:
        if x.ndim > 1 and _has_short_rows(x) and x.dtype.kind == "f":
            return functools.reduce(function, np.moveaxis(x, -1, 0))[..., None]
        return function.reduce(x, -1, keepdims=True)

    return reduced


class NumPySpec(ViewsComplex, ArraySpec):
    mutable = has_syrk = True
    hardware = Hardware(on_host=True)

    @staticmethod
    def owns(x: object) -> bool:
        return isinstance(x, np.ndarray | np.generic) or NumPySpec.is_sparse(x)

    @staticmethod
    def to_numpy(x: Array) -> Array:
        return np.asarray(x)

    @staticmethod
    def is_sparse(x: Array) -> bool:
        sparse = type(x) is not np.ndarray and sys.modules.get("scipy.sparse")
        return bool(sparse and sparse.issparse(x))

    @staticmethod
    def addmm(z: Array, matrix: Array, bias: Array | None, out: Array = None) -> Array:
        y = z @ matrix if out is None else np.matmul(z, matrix, out=out)
        if bias is None:
            return y
        rest = y
        if len(y) >= _JOINED_ROWS**2 and y.ndim == 2 and y.flags.c_contiguous:
            whole = len(y) - len(y) % _JOINED_ROWS
            joined, rest = y[:whole].reshape(whole // _JOINED_ROWS, -1), y[whole:]
            joined += np.tile(bias, _JOINED_ROWS)
        rest += bias
        return y

    def exact(self, *, host: bool = True) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")  # callers check the results for overflow

    def asarray(self, x: Array) -> Array:
        host = x if type(x) is np.ndarray else library_of(x).to_numpy(x)
        host = _widened(host) if host.dtype == BFLOAT16 else host
        return np.asarray(host, self.dtype)

    def copy(self, x: Array) -> Array:
        host = x if type(x) is np.ndarray else library_of(x).to_numpy(x)
        return np.array(host, self.dtype, order="C")

    def is_contiguous(self, x: Array) -> bool:
        return bool(x.flags.c_contiguous)

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        out = None
        if buffer is not None:
            by_columns = abs(x.strides[-2]) < abs(x.strides[-1])
            out = buffer.shaped(self, (x.mT if by_columns else x).shape)
            out = out.mT if by_columns else out
        if x.dtype == BFLOAT16:
            x = _widened(x, out if self.bits == 32 else None)
        if x.ndim > 2 and _has_short_rows(x):
            return np.subtract(x.mT, shift.mT, dtype=self.dtype, order="C").mT
        if out is not None and x.dtype != self.dtype:
            out[...] = x  # `subtract` would convert it in small pieces, which is slower
            x = out
        return np.subtract(x, shift, out=out, dtype=self.dtype)

    def probe(self, y: Array) -> Array:
        return np.vdot(y, y) if y.dtype == self.dtype else super().probe(y)

    def sum_of_squares(self, x: Array) -> float:
        flat = self.asarray(x.ravel("K"))
        return float(np.vdot(flat, flat))

    def update(
        self, matrix: Array, how: InPlace, term: Callable[[slice], Array]
    ) -> Array:
        n = matrix.shape[-2]
        step = max(1, _CACHED_ENTRIES // n) if matrix.ndim == 2 else n
        for at in range(0, n, step):
            how(matrix[..., at : at + step, :], term(slice(at, at + step)))
        return matrix

    def for_checkpoint(self, x: Array) -> Array:
        return x.copy().view(_Checkpointable)

    def keep_entries(self, z: Array, keep: Array) -> Array:
        # `where` branches on each entry, which is 4 times slower on a random mask.
        bits = z.view(f"i{z.itemsize}")
        bits *= keep
        return z

    def ones(self, *shape: int) -> Array:
        ones = np.empty(shape, self.dtype)
        ones.fill(1)
        return ones

    row_sum = _over_rows(np.add)
    row_max = _over_rows(np.maximum)
    row_min = _over_rows(np.minimum)

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1)

    def take_rows(self, x: Array, order: Array) -> Array:
        if x.ndim == 2:
            return x.take(order, axis=0)
        return x[*np.indices((*x.shape[:-2], 1), sparse=True)[:-1], order]

    def first_where(self, x: Array, mask: Array) -> Array:
        if x.ndim > 2:
            return super().first_where(x, mask)
        return x[np.arange(len(x)), mask.argmax(axis=-1), None]

    def descending_eigh(self, matrix: Array) -> tuple[Array, Array]:
        if matrix.ndim > 2:
            return super().descending_eigh(matrix)
        values, vectors = np.linalg.eigh(matrix)
        order = (-values).argsort(kind="stable")
        return values[order], vectors.T[order]

    def csr_pair(self, parts: tuple[Array, ...], shape: tuple[int, int]) -> Any:
        def filled(matrix: Any) -> Any:
            # SciPy's constructor would copy arrays that are views of larger ones.
            matrix.data, matrix.indices, matrix.indptr = parts
            return matrix

        sparse = sys.modules["scipy.sparse"]
        matrix = filled(sparse.csr_array(shape, dtype=self.dtype))
        return matrix, lambda: filled(sparse.csc_array(shape[::-1], dtype=self.dtype))


def lowest(x: Array) -> float:
    """Return the minimum of a host array. For one value, `item` is faster than `min`."""
    return float(x.item() if x.size == 1 else x.min())


def highest(x: Array) -> float:
    return float(x.item() if x.size == 1 else x.max())


HOST: ArraySpec = NumPySpec(np, "cpu").accumulation
ArraySpec.host = Device.host = HOST
