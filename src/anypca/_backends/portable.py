"""`ArraySpec`: where an array lives, and portable forms of what differs by library."""

import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np

from .hardware import Hardware, MatmulType
from .lazy import lazy
from .sums import Buffer, scatter


class _Exchangeable(Protocol):
    def __dlpack_device__(self) -> Any: ...


Array: TypeAlias = Any
# For users' type checkers: a result has the same array class as the input, but the dtype of
# a NumPy array may change.
ArrayT = TypeVar("ArrayT", bound=_Exchangeable)
NDArray: TypeAlias = np.ndarray[Any, Any]
# Takes the highest order of derivative that is needed, some constants, and some inputs.
Rule: TypeAlias = Callable[[int, list[Array], list[Array]], list[Array]]
# The bits of a float32 that TF32 keeps: the sign, the exponent and ten more.
TF32_MASK = -(2**13)


class ArraySpec:
    """A library, a device and a float type to compute in. Compare specs with `is`.

    This class serves any Array API library, and each subclass says how one differs.
    """

    host: ClassVar["ArraySpec"]  # NumPy in float64
    mutable = False  # arrays can be written in place
    has_current_device = False  # only the device of the innermost `exact` can be used
    has_syrk = False  # the library's `z.mT @ z` skips half of the multiplications

    def __init__(self, xp: Any, device: Any, single: "ArraySpec | None" = None) -> None:
        self.xp, self.device, self.single = xp, device, single or self
        self.bits = 64 if single else 32
        self.dtype = xp.float64 if single else xp.float32
        limits = np.finfo(f"float{self.bits}")
        self.eps, self.tiny = float(limits.eps), float(limits.tiny)
        self.huge = float(limits.max)

    # Methods that depend only on the library, and not on a device.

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
        """Say whether `x` is a tracer: a placeholder whose values cannot be read."""
        return False

    @staticmethod
    def tracks_gradient(x: Array) -> bool:
        return False

    @staticmethod
    def may_have_derivative(x: Array) -> bool:
        """Say whether `x` tracks a gradient, or is a tracer that may come to."""
        return False

    @staticmethod
    def with_derivatives(
        rule: Rule, values: list[Array], constants: list[Array], inputs: list[Array]
    ) -> list[Array]:
        """Return `values`, with the derivatives that the rule's results have in `inputs`.

        A library runs the rule only once a derivative is asked for, if it can.
        """
        return values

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
        """The spec for factorising small matrices: float64, on the host if need be."""
        return self.accumulation if self.accumulation.bits == 64 else self.host

    def _has_float64(self) -> bool:
        info = self.xp.__array_namespace_info__()
        return "float64" in info.dtypes(device=self.device)

    def with_bits(self, bits: int) -> "ArraySpec":
        """The spec on this device whose float type is closest to `bits` bits."""
        return self.accumulation if bits == 64 else self.single

    def matmul_type(self) -> MatmulType:
        """Return the precision that global settings now give float32 products."""
        return self.hardware.matmul_type(self._asked_matmul_type())

    def _asked_matmul_type(self) -> MatmulType:
        """Return the precision that the library's own switches ask for."""
        return "float32"

    def for_products(self) -> "ArraySpec":
        """This spec, or float64 while a global setting makes float32 products coarser."""
        return self if self.matmul_type() == "float32" else self.accumulation

    def multiplies_into_float32(self, half_type: str) -> bool:
        """Say whether `scatter` can take blocks of this type as they are."""
        return half_type in self.hardware.half_products

    def exact(self, *, host: bool = True) -> AbstractContextManager[object]:
        """Return a context that overrides this thread's settings, such as autocast.

        With `host=False`, the code inside must compute only on this library's arrays, as
        NumPy's error state may be left unchanged.
        """
        return np.errstate(all="ignore")  # callers check the results for overflow

    def with_float64(
        self, function: Callable[..., dict[str, Array]], *arrays: Array
    ) -> dict[str, Array]:
        """Call a function of stacks with float64, if only a setting denies that type.

        Neither the arrays nor the results may be float64, or have derivatives.
        """
        return function(*arrays)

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
        """Return a compact copy in this spec, which shares no memory with `x`."""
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

    def as_real(self, x: Array) -> Array:
        """Return the real and imaginary parts, interleaved along the last axis."""
        xp = self.xp
        if xp.isdtype(x.dtype, "complex floating"):
            parts = [xp.real(x), xp.imag(x)]
        else:
            parts = [real := self.asarray(x), xp.zeros_like(real)]
        return xp.reshape(xp.stack(parts, axis=-1), (*x.shape[:-1], 2 * x.shape[-1]))

    def as_complex(self, x: Array) -> Array:
        """Undo `as_real`. The result may share its memory with `x`."""
        xp = self.xp
        kind = xp.complex64 if x.dtype == xp.float32 else xp.complex128
        return xp.astype(x[..., ::2], kind) + 1j * xp.astype(x[..., 1::2], kind)

    def views_as_real(self, x: Array) -> bool:
        """Say whether `as_real` needs no copy."""
        return False

    def rows(self, x: Array, start: int, stop: int) -> Array:
        return x[start:stop, ...]

    # Arithmetic.

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        """Return `x - shift` in this spec's type, in `buffer` if the library allows."""
        return self.asarray(x) - shift

    def tf32_part(self, x: Array) -> Array:
        """Return the leading bits of float32 values, in a library that has TF32."""
        return (x.view(self.xp.int32) & TF32_MASK).view(self.dtype)

    def probe(self, y: Array) -> Array:
        """Return one number that is finite only if all of `y` is."""
        dtype = self.single.dtype if y.dtype != self.dtype else None
        return self.xp.sum(y, dtype=dtype)

    def checksum(self, x: Array) -> int:
        """Return a number that changes with the entries of `x`."""
        return zlib.crc32(np.ascontiguousarray(self.to_numpy(x)).data)

    def for_checkpoint(self, x: Array) -> Array:
        """Return a copy for a `state_dict` of an array on this device or on the host."""
        if isinstance(x, np.ndarray):
            return x.copy()
        with self.exact():
            return self.xp.asarray(x, copy=True)

    def keep_rows(self, z: Array, keep: Array) -> Array:
        """Return `z`, which may be changed, with zeros in the rows not kept."""
        return self.xp.where(keep, z, self.zeros(1))

    def keep_entries(self, z: Array, keep: Array) -> Array:
        """Return `z`, which may be changed, with zeros for the entries not kept."""
        return self.xp.where(keep, z, 0.0)

    def scatter(self, blocks: Iterable[tuple[Array, Array | None]]) -> list[Array]:
        """Sum `z.mT @ z`, and `r.mT @ z` if there is an `r`, over blocks `(z, r)`."""
        return scatter(self, blocks)

    def panel_bytes(self, width: int) -> float:
        """Return the extra bytes that `scatter` needs for each row of a block."""
        return 0.0

    # Operations on rows. A reduction keeps the reduced axis, with length 1.

    def row_sum(self, x: Array) -> Array:
        return self.xp.sum(x, axis=-1, keepdims=True)

    def row_max(self, x: Array) -> Array:
        return self.xp.max(x, axis=-1, keepdims=True)

    def row_min(self, x: Array) -> Array:
        return self.xp.min(x, axis=-1, keepdims=True)

    def diagonal(self, x: Array) -> Array:
        return self.xp.linalg.diagonal(x)

    def take(self, x: Array, indices: tuple[int, ...], axis: int) -> Array:
        return self.xp.take(x, self.xp.asarray(indices, device=self.device), axis=axis)

    def take_rows(self, x: Array, order: Array) -> Array:
        """Return the rows of each matrix in its own `order`."""
        if x.ndim == 2:
            return self.xp.take(x, order, axis=0)
        order = self.xp.broadcast_to(order[..., None], (*order.shape, x.shape[-1]))
        return self.xp.take_along_axis(x, order, axis=-2)

    def true_indices(self, mask: Array) -> Array:
        """Return the positions at which a vector is true."""
        return self.xp.nonzero(mask)[0]

    def first_where(self, x: Array, mask: Array) -> Array:
        """Return each row's first entry at which `mask` is true, as a column."""
        first = self.xp.argmax(self.xp.astype(mask, self.xp.int8), axis=-1)
        return self.xp.take_along_axis(x, first[..., None], axis=-1)

    def eigh(self, matrix: Array) -> Array:
        xp, (*stack, _, size) = self.xp, matrix.shape
        most, count = self.hardware.eighs_at_once, math.prod(stack)
        if most is None or count <= most:
            return xp.linalg.eigh(matrix)
        flat = xp.reshape(matrix, (count, size, size))
        parts = [xp.linalg.eigh(flat[at : at + most]) for at in range(0, count, most)]
        values, vectors = (xp.concat(each) for each in zip(*parts, strict=True))
        return xp.reshape(values, (*stack, size)), xp.reshape(vectors, matrix.shape)

    def descending_eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return the eigenvalues from the largest down, and their vectors as rows."""
        values, vectors = self.eigh(matrix)
        # The standard does not say in which order `eigh` gives them.
        order = self.xp.argsort(-values, axis=-1, stable=True)
        values = self.take_rows(values[..., None], order)[..., 0]
        return values, self.take_rows(vectors.mT, order)

    def check_traceable(self) -> None:
        """Raise if a fit cannot run under a tracer on this device, or in this release."""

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
        """Sum `entries`, which has one number for each stored entry, by column."""
        return self.asarray(self.xp.bincount(columns, entries, width))


class ViewsComplex:
    """For NumPy and CuPy, whose arrays can be viewed as another type."""

    bits: int

    def contiguous(self, x: Array) -> Array:
        return x if x.flags.c_contiguous else x.copy(order="C")

    def views_as_real(self, x: Array) -> bool:
        return bool(x.dtype.kind == "c" and x.dtype.isnative and x.flags.c_contiguous)

    def as_real(self, x: Array) -> Array:
        kind = f"c{x.itemsize}" if x.dtype.kind == "c" else f"c{self.bits // 4}"
        x = x.astype(kind, order="C", copy=False)
        return x.view(x.real.dtype)

    def as_complex(self, x: Array) -> Array:
        return x.astype(x.dtype, order="C", copy=False).view(f"c{2 * x.itemsize}")


_LIBRARIES: dict[type, type[ArraySpec]] = {}


def library_of(x: object) -> type[ArraySpec]:
    """Return the class for an array's library, without importing any."""
    if (library := _LIBRARIES.get(type(x))) is None:
        known = (each for each in ArraySpec.__subclasses__() if each.owns(x))
        library = _LIBRARIES[type(x)] = next(known, ArraySpec)
    return library
