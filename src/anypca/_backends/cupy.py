"""CuPy, with its sparse matrices."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat as compat
import numpy as np

from .hardware import Hardware, MatmulType, amd, nvidia
from .layouts import ViewsComplex
from .lazy import lazy
from .library import Array
from .spec import ArraySpec
from .strips import strip_bytes, strip_scatter
from .sums import Buffer

_CUDA_TYPES = {"float16": "16F", "bfloat16": "16BF", "float32": "32F", "float64": "64F"}
# Keyed by CuPy's compute type: default (1), pedantic (2) and TF32 (7).
_MATMUL_TYPES: dict[int, MatmulType] = {1: "float32", 2: "float32", 7: "tf32"}


def _cupy() -> Any:
    return sys.modules["cupy"]


class CuPySpec(ViewsComplex, ArraySpec):
    mutable = has_current_device = True

    @staticmethod
    def owns(x: object) -> bool:
        return compat.is_cupy_array(x) or CuPySpec.is_sparse(x)

    @staticmethod
    def locate(x: Array) -> tuple[Any, Any]:
        device = (x.data if CuPySpec.is_sparse(x) else x).device
        return device, device.id

    @staticmethod
    def namespace(x: Array) -> Any:
        return compat.array_namespace(x.data if CuPySpec.is_sparse(x) else x)

    @staticmethod
    def to_numpy(x: Array) -> Array:
        with x.device:  # otherwise `get` waits for another device's stream
            return x.get()

    @staticmethod
    def is_sparse(x: Array) -> bool:
        sparse = sys.modules.get("cupyx.scipy.sparse")
        return bool(sparse and sparse.issparse(x))

    @staticmethod
    def addmm(z: Array, matrix: Array, bias: Array | None, out: Array = None) -> Array:
        y = z @ matrix if out is None else _cupy().matmul(z, matrix, out=out)
        if bias is not None:
            y += bias
        return y

    @lazy
    def hardware(self) -> Hardware:
        runtime = _cupy().cuda.runtime
        card = runtime.getDeviceProperties(self.device.id)
        if runtime.is_hip:
            return amd(card["gcnArchName"].decode(), card["totalGlobalMem"])
        capability = card["major"], card["minor"]
        return nvidia(card["name"].decode(), capability, card["totalGlobalMem"])

    def _has_float64(self) -> bool:
        return True

    def _asked_matmul_type(self) -> MatmulType:
        return _MATMUL_TYPES.get(_cupy()._core.get_compute_type(np.float32), "half")

    @contextmanager
    def exact(self, *, host: bool = True) -> Iterator[None]:
        import cupyx

        # CuPy works on its current device, and its solvers fail silently.
        with super().exact(), self._current(), cupyx.errstate(linalg="raise"):
            yield

    def _current(self) -> Any:
        # Use a new `Device` each time: a `Device` context stores the device that was
        # current before it.
        return _cupy().cuda.Device(self.device.id)

    def from_numpy(self, x: Array) -> Array:
        with self._current():
            return _cupy().asarray(x)

    def copy(self, x: Array) -> Array:
        with self._current():
            y = self.asarray(x)
            return y.copy() if y is x else y

    def is_contiguous(self, x: Array) -> bool:
        return bool(x.flags.c_contiguous)

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        out = buffer and buffer.shaped(self, x.shape)
        return _cupy().subtract(x, shift, out=out, dtype=self.dtype)

    def checksum(self, x: Array) -> int:
        # Only the sums of each column's bits leave the device.
        bits = x.reshape(-1).view(f"u{min(x.itemsize, 4)}")
        return super().checksum(bits.reshape(max(1, len(x)), -1).sum(axis=0))

    def keep_rows(self, z: Array, keep: Array) -> Array:
        _cupy().copyto(z, 0.0, where=~keep)
        return z

    def scatter(self, blocks: Iterable[tuple[Array, Array | None]]) -> list[Array]:
        return strip_scatter(self, _add_product, blocks)

    def panel_bytes(self, width: int) -> float:
        return strip_bytes(self, width)

    def csr_pair(self, parts: tuple[Array, ...], shape: tuple[int, int]) -> Any:
        matrix = sys.modules["cupyx.scipy.sparse"].csr_matrix(parts, shape)
        return matrix, lambda: matrix.T

    def csr_rows(self, starts: Array, stored: int) -> Array:
        # CuPy's repeat takes no array of counts.
        return self.xp.searchsorted(starts, self.xp.arange(stored), side="right") - 1

    def column_sums(self, columns: Array, entries: Array, width: int) -> Array:
        if not columns.size:  # CuPy 14.0's `bincount` refuses empty input
            return self.zeros(width)
        return super().column_sums(columns, entries, width)


def _add_product(c: Array, a: Array, b: Array) -> None:
    """Add `a.mT @ b` to `c`, for stacks of matrices.

    This calls cuBLAS directly, as CuPy's `matmul` copies strided stacks and cannot add to
    its output. Each matrix must be a slice of a contiguous matrix, in C or Fortran order.
    """
    cuda = _cupy().cuda
    cublas, one = cuda.cublas, np.ones(1, c.dtype)

    def operand(x: Array) -> tuple[int, tuple[int, ...]]:
        """Return the transpose flag and the arguments that give cuBLAS `x.mT`."""
        (_, rows, width), size = x.shape, x.dtype.itemsize
        apart, down, across = (stride // size for stride in x.strides)
        by_rows = across == 1 or width == 1
        leading = max(down, width) if by_rows else max(across, rows)
        kind = getattr(cuda.runtime, f"CUDA_R_{_CUDA_TYPES[x.dtype.name]}")
        operation = cublas.CUBLAS_OP_N if by_rows else cublas.CUBLAS_OP_T
        return operation, (x.data.ptr, kind, leading, apart)

    # cuBLAS is column-major, so the sum that it computes is cᵀ += bᵀ a.
    (first, left), (second, right) = operand(b), operand(a)
    # On ROCm, the compute type is given by the same constants as an array's type.
    kinds, prefix = (
        (cuda.runtime, "CUDA_R") if cuda.runtime.is_hip else (cublas, "CUBLAS_COMPUTE")
    )
    compute = getattr(kinds, f"{prefix}_{_CUDA_TYPES[c.dtype.name]}")
    cublas.gemmStridedBatchedEx(
        cuda.get_cublas_handle(), first, cublas.CUBLAS_OP_T - second,
        c.shape[2], c.shape[1], a.shape[1],
        one.ctypes.data, *left, *right, one.ctypes.data, *operand(c)[1], c.shape[0],
        compute, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
