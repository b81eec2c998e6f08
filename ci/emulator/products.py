"""The matrix product behind every form of gemm, at the precision that was asked for."""

import os
from dataclasses import dataclass

import numpy as np

from . import memory, rounding, settings
from .memory import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array

# cublasComputeType_t
COMPUTE_16F, COMPUTE_32F, COMPUTE_32F_PEDANTIC = 64, 68, 69
COMPUTE_64F, COMPUTE_64F_PEDANTIC, COMPUTE_32F_FAST_TF32 = 70, 71, 77

# The input and output types that cuBLAS takes with each compute type.
_SINGLE = {
    (FLOAT32, FLOAT32), (FLOAT16, FLOAT16), (FLOAT16, FLOAT32),
    (BFLOAT16, BFLOAT16), (BFLOAT16, FLOAT32),
}  # fmt: skip
_ALLOWED = {
    COMPUTE_16F: {(FLOAT16, FLOAT16)},
    COMPUTE_32F: _SINGLE,
    COMPUTE_32F_PEDANTIC: _SINGLE,
    COMPUTE_32F_FAST_TF32: {(FLOAT32, FLOAT32)},
    COMPUTE_64F: {(FLOAT64, FLOAT64)},
    COMPUTE_64F_PEDANTIC: {(FLOAT64, FLOAT64)},
}


@dataclass(frozen=True, kw_only=True)
class Operand:
    """A stack of matrices as cuBLAS is given it: by columns, and perhaps transposed."""

    pointer: int
    kind: int
    leading: int
    apart: int = 0
    transposed: int = 0

    def view(self, count: int, rows: int, columns: int) -> Array:
        shape = (count, columns, rows) if self.transposed else (count, rows, columns)
        x = memory.stack(self.pointer, self.kind, shape, self.leading, self.apart)
        return x.mT if self.transposed else x


def numbers(x: Array) -> Array:
    """Return stored entries in the type that sums are made in."""
    if x.dtype == memory.DTYPES[BFLOAT16]:
        return rounding.from_bfloat16_bits(x)
    return x.astype(np.float32) if x.dtype == np.float16 else x


def store(out: Array, x: Array) -> None:
    is_bfloat16 = out.dtype == memory.DTYPES[BFLOAT16]
    out[...] = rounding.to_bfloat16_bits(x) if is_bfloat16 else x


def _uses_tf32(compute: int) -> bool:
    lowered = {"0": (), "1": (COMPUTE_32F, COMPUTE_32F_FAST_TF32)}.get(
        os.environ.get("NVIDIA_TF32_OVERRIDE", ""), (COMPUTE_32F_FAST_TF32,)
    )
    return compute in lowered and settings.card().has_tf32


def multiply(a: Array, b: Array, out: Array, compute: int) -> Array:
    """Return `a @ b` as it is computed on the way into `out`."""
    kinds = {np.dtype(dtype): kind for kind, dtype in memory.DTYPES.items()}
    if (
        a.dtype != b.dtype
        or (kinds[a.dtype], kinds[out.dtype]) not in _ALLOWED[compute]
    ):
        raise TypeError(
            f"Compute type {compute} has no {a.dtype} product to {out.dtype}."
        )
    if _uses_tf32(compute) and kinds[a.dtype] == FLOAT32 == kinds[out.dtype]:
        a, b = rounding.to_tf32(a), rounding.to_tf32(b)
    with np.errstate(all="ignore"):  # a card overflows in silence
        product: Array = numbers(a) @ numbers(b)
    return product


def combine(alpha: int, x: Array, beta: int, y: Array, scale_kind: int) -> Array:
    """Return `*alpha * x + *beta * y`. As in BLAS, a zero beta means that y is not read."""
    first, second = (
        numbers(memory.vector(at, scale_kind, 1))[0] for at in (alpha, beta)
    )
    with np.errstate(all="ignore"):
        total: Array = first * x + second * numbers(y) if second else first * x
    return total


def gemm(alpha: int, a: Array, b: Array, beta: int, c: Array, compute: int) -> None:
    """Set `c` to `*alpha * a @ b + *beta * c`."""
    total = combine(alpha, multiply(a, b, c, compute), beta, c, scale_kind(compute))
    with np.errstate(all="ignore"):
        store(c, total)


def scale_kind(compute: int) -> int:
    """Return the type of alpha and beta."""
    if compute in (COMPUTE_64F, COMPUTE_64F_PEDANTIC):
        return FLOAT64
    return FLOAT16 if compute == COMPUTE_16F else FLOAT32
