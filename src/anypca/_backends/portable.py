"""`ArraySpec`: where an array lives, and the portable form of all that libraries vary."""

import sys
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np

from .lazy import lazy
from .sums import Buffer, scatter


class _Exchangeable(Protocol):
    def __dlpack_device__(self) -> Any: ...


Array: TypeAlias = Any
# For users' type checkers: an array in gives its own class out, but NumPy's element
# type may change.
ArrayT = TypeVar("ArrayT", bound=_Exchangeable)
NDArray: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a device is good at. Paths follow from this alone, so results repeat."""

    on_host: bool = False
    memory: float = 0.0  # bytes, if it has its own
    fast_float64: bool = False  # multiplies float64 about as fast as float32
    half_products: tuple[str, ...] = ()  # types that it multiplies into float32


def nvidia(name: str, capability: tuple[int, int], memory: float) -> Hardware:
    """Describe a CUDA card."""
    # These share the H100's chip, with most of its float64 units disabled.
    capped = not {"H20", "H800"}.isdisjoint(name.replace("-", " ").split())
    halves = ("float16", "bfloat16")[: (capability >= (7, 0)) + (capability >= (8, 0))]
    fast = capability in ((8, 0), (9, 0)) and not capped
    return Hardware(memory=memory, fast_float64=fast, half_products=halves)


class ArraySpec:
    """A library, a device and a float type to compute in. Equal specs are identical.

    This class serves any Array API library, and each subclass says how one differs.
    """

    host: ClassVar["ArraySpec"]  # NumPy in float64
    mutable = False  # arrays can be written in place
    has_syrk = False  # `z.mT @ z` takes half the multiplications by itself

    def __init__(self, xp: Any, device: Any, single: "ArraySpec | None" = None) -> None:
        self.xp, self.device, self.single = xp, device, single or self
        self.bits = 64 if single else 32
        self.dtype = xp.float64 if single else xp.float32
        limits = np.finfo(f"float{self.bits}")
        self.eps, self.tiny = float(limits.eps), float(limits.tiny)
        self.huge = float(limits.max)

    # What can be asked of a library with no device at hand.

    @staticmethod
    def owns(x: object) -> bool:
        return True

    @staticmethod
    def locate(x: Array) -> tuple[Any, Any]:
        """Return the device of `x`, and a key that is equal for equal devices."""
        device = compat.device(x)
        return device, device if device.__hash__ else str(device)

    @staticmethod
    def namespace(x: Array) -> Any:
        return compat.array_namespace(x)

    @staticmethod
    def to_numpy(x: Array) -> Array:
        """Return `x` on the host, in its own type where NumPy has it."""
        return np.from_dlpack(x, device="cpu")

    @staticmethod
    def picklable(x: Array) -> Any:
        """Return something that unpickles as `x`."""
        return x

    @staticmethod
    def is_sparse(x: Array) -> bool:
        return False

    @staticmethod
    def is_traced(x: Array) -> bool:
        """Say whether `x` only stands for values, which cannot be read."""
        return False

    @staticmethod
    def tracks_gradient(x: Array) -> bool:
        return False

    @staticmethod
    def detach(x: Array) -> Array:
        return x

    @staticmethod
    def addmm(z: Array, matrix: Array, bias: Array | None, out: Array = None) -> Array:
        """Return `z @ matrix + bias`; a mutable library may write it to `out`."""
        return z @ matrix if bias is None else z @ matrix + bias

    # The device and its float types.

    @lazy
    def hardware(self) -> Hardware:
        return Hardware()

    @lazy
    def accumulation(self) -> "ArraySpec":
        """The same device, in float64 if it has that type."""
        wider = self.bits == 32 and self._has_float64()
        return type(self)(self.xp, self.device, self) if wider else self

    @lazy
    def factorization(self) -> "ArraySpec":
        """Where small matrices are factorised: float64 here, or else on the host."""
        return self.accumulation if self.accumulation.bits == 64 else self.host

    def _has_float64(self) -> bool:
        info = self.xp.__array_namespace_info__()
        return "float64" in info.dtypes(device=self.device)

    def with_bits(self, bits: int) -> "ArraySpec":
        """The same device, as close to a float type as it can get."""
        return self.accumulation if bits == 64 else self.single

    def for_products(self) -> "ArraySpec":
        """This spec, or float64 while a process-wide switch lowers float32 products."""
        return self

    def exact(self, *, host: bool = True) -> AbstractContextManager[object]:
        """Return a context that keeps this thread's ambient settings out.

        Unless `host` is set, only this library's own arrays may be computed on.
        """
        return np.errstate(all="ignore")  # overflow is looked for in results

    # Making and moving arrays.

    def asarray(self, x: Array) -> Array:
        """Return any library's array in this spec, sharing memory if it can."""
        library = library_of(x)
        if library is type(self) and self.locate(x)[0] == self.device:
            return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)
        # A fresh C-ordered copy: torch refuses negative strides and big-endian data.
        host = np.array(library.to_numpy(x), f"float{self.bits}", order="C")
        return self.from_numpy(host)

    def from_numpy(self, x: Array) -> Array:
        return self.xp.asarray(x, dtype=self.dtype, device=self.device)

    def copy(self, x: Array) -> Array:
        """Return a compact copy in this spec that is safe to keep."""
        y = self.asarray(x)
        return self.xp.asarray(y, copy=True) if y is x else y

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype, device=self.device)

    def ones(self, *shape: int) -> Array:
        return self.xp.ones(shape, dtype=self.dtype, device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.dtype, device=self.device)

    def fastest_view(self, x: Array) -> Array:
        """Return `x` detached, in the library that fits it fastest without a copy."""
        return self.detach(x)

    def is_contiguous(self, x: Array) -> bool:
        """Say whether any reshape of `x` is known to be free."""
        return False

    def is_sharded(self, x: Array) -> bool:
        return False

    def rows(self, x: Array, start: int, stop: int) -> Array:
        return x[start:stop, ...]

    # Arithmetic.

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        """Return `x - shift` in this spec's type, in `buffer` if the library allows."""
        return self.asarray(x) - shift

    def probe(self, y: Array) -> Array:
        """Return one number that is finite only if all of `y` is."""
        dtype = self.single.dtype if y.dtype != self.dtype else None
        return self.xp.sum(y, dtype=dtype)

    def checksum(self, x: Array) -> int:
        """Return a number that changes with the entries of `x`."""
        return zlib.crc32(np.ascontiguousarray(self.to_numpy(x)).data)

    def keep_rows(self, z: Array, keep: Array) -> Array:
        """Return `z`, which may be changed, with zeros in the rows not kept."""
        return self.xp.where(keep, z, self.zeros(1))

    def scatter(self, blocks: Iterable[tuple[Array, Array | None]]) -> list[Array]:
        """Sum `z.mT @ z`, and `r.mT @ z` if there is an `r`, over blocks `(z, r)`."""
        return scatter(self, blocks)

    def panel_bytes(self, width: int) -> float:
        """Return what `scatter` holds for each row of a block, beside the block."""
        return 0.0

    # Rows. A reduction keeps its axis.

    def row_sum(self, x: Array) -> Array:
        return self.xp.sum(x, axis=-1, keepdims=True)

    def row_max(self, x: Array) -> Array:
        return self.xp.max(x, axis=-1, keepdims=True)

    def row_min(self, x: Array) -> Array:
        return self.xp.min(x, axis=-1, keepdims=True)

    def diagonal(self, x: Array) -> Array:
        return self.xp.linalg.diagonal(x)

    def take_rows(self, x: Array, order: Array) -> Array:
        """Return the rows of each matrix in its own `order`."""
        if x.ndim == 2:
            return self.xp.take(x, order, axis=0)
        order = self.xp.broadcast_to(order[..., None], (*order.shape, x.shape[-1]))
        return self.xp.take_along_axis(x, order, axis=-2)

    def first_where(self, x: Array, mask: Array) -> Array:
        """Return each row's first entry at which `mask` is true, as a column."""
        first = self.xp.argmax(self.xp.astype(mask, self.xp.int8), axis=-1)
        return self.xp.take_along_axis(x, first[..., None], axis=-1)

    def eigh(self, matrix: Array) -> Array:
        return self.xp.linalg.eigh(matrix)

    def descending_eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return the eigenvalues from the largest down, and their vectors as rows."""
        values, vectors = self.eigh(matrix)
        # The standard does not say in which order `eigh` gives them.
        order = self.xp.argsort(-values, axis=-1, stable=True)
        values = self.take_rows(values[..., None], order)[..., 0]
        return values, self.take_rows(vectors.mT, order)

    def svd(self, x: Array) -> Array:
        return self.xp.linalg.svd(x, full_matrices=False)

    # Compressed sparse rows, for the libraries whose `is_sparse` can be true.

    def csr_parts(self, x: Any) -> tuple[Array, Array, Array]:
        """Return the values, columns and row starts, with no entry stored twice."""
        x = x.tocsr()
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
        return x.data, x.indices, x.indptr

    def concat(self, parts: list[Any], axis: int) -> Any:
        """Join arrays that may be sparse."""
        if not self.is_sparse(parts[0]):
            return self.xp.concat(parts, axis=axis)
        sparse = sys.modules[type(parts[0]).__module__.rpartition(".")[0]]
        return (sparse.hstack if axis else sparse.vstack)(parts, format="csr")

    def csr_pair(self, parts: tuple[Array, ...], shape: tuple[int, int]) -> Any:
        """Return the library's own matrix, and a function that gives its transpose."""
        raise NotImplementedError

    def csr_rows(self, starts: Array, stored: int) -> Array:
        """Return the row of each stored entry."""
        rows = self.xp.arange(starts.shape[0] - 1, device=self.device)
        return self.xp.repeat(rows, starts[1:] - starts[:-1])

    def column_sums(self, columns: Array, entries: Array, width: int) -> Array:
        """Add up one number for each stored entry, column by column."""
        return self.asarray(self.xp.bincount(columns, entries, width))


_LIBRARIES: dict[type, type[ArraySpec]] = {}


def library_of(x: object) -> type[ArraySpec]:
    """Return the class for an array's library, without importing any."""
    if (library := _LIBRARIES.get(type(x))) is None:
        known = (each for each in ArraySpec.__subclasses__() if each.owns(x))
        library = _LIBRARIES[type(x)] = next(known, ArraySpec)
    return library
