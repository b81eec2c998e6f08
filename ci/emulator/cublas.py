"""cuBLAS's products and sums, in NumPy. The parameters have the names of its manual."""

import numpy as np

from . import memory, products
from .exports import Long, Pointer, export, export_no_ops, new_handle
from .memory import FLOAT32, FLOAT64, matrix, vector
from .products import Operand

VERSION = 13_01_00
UPPER = 1  # cublasFillMode_t
# cublasMath_t. The higher bits of a mode are flags for reductions in half precision.
DEFAULT_MATH, TF32_MATH, MATH_BITS = 0, 3, 0xF

_math_modes: dict[int, int] = {}  # by handle

# A pointer mode says whether alpha is on the host or the device, which here are one.
export_no_ops(
    "cublasDestroy_v2",
    "cublasSetStream_v2",
    "cublasSetWorkspace_v2",
    "cublasSetPointerMode_v2",
)


@export("cublasCreate_v2")
def create(out: Pointer) -> None:
    _math_modes[new_handle(out)] = DEFAULT_MATH


@export("cublasGetVersion_v2")
def get_version(handle: Pointer, out: Pointer) -> None:
    memory.put(out, VERSION)


@export("cublasGetPointerMode_v2")
def get_pointer_mode(handle: Pointer, out: Pointer) -> None:
    memory.put(out, 0)


@export("cublasSetMathMode")
def set_math_mode(handle: Pointer, mode: int) -> None:
    _math_modes[handle] = mode


@export("cublasGetMathMode")
def get_math_mode(handle: Pointer, out: Pointer) -> None:
    memory.put(out, _math_modes[handle])


def _compute_type(handle: int, kind: int, asked: int | None = None) -> int:
    """Return the compute type in force: a handle's math mode can lower float32's."""
    default = products.COMPUTE_64F if kind == FLOAT64 else products.COMPUTE_32F
    asked = default if asked is None else asked
    lowered = _math_modes[handle] & MATH_BITS == TF32_MATH
    if lowered and kind == FLOAT32 and asked == products.COMPUTE_32F:
        return products.COMPUTE_32F_FAST_TF32
    return asked


@export("cublasGemmStridedBatchedEx")
def gemm_strided_batched_ex(
    handle: Pointer, transa: int, transb: int, m: int, n: int, k: int, alpha: Pointer,
    a: Pointer, a_type: int, lda: int, stride_a: Long,
    b: Pointer, b_type: int, ldb: int, stride_b: Long, beta: Pointer,
    c: Pointer, c_type: int, ldc: int, stride_c: Long, count: int, compute: int,
) -> None:  # fmt: skip
    left = Operand(
        pointer=a, kind=a_type, leading=lda, apart=stride_a, transposed=transa
    )
    right = Operand(
        pointer=b, kind=b_type, leading=ldb, apart=stride_b, transposed=transb
    )
    out = memory.stack(c, c_type, (count, m, n), ldc, stride_c)
    compute = _compute_type(handle, a_type, compute)
    products.gemm(
        alpha, left.view(count, m, k), right.view(count, k, n), beta, out, compute
    )


@export("cublasGemmEx")
def gemm_ex(
    handle: Pointer, transa: int, transb: int, m: int, n: int, k: int, alpha: Pointer,
    a: Pointer, a_type: int, lda: int, b: Pointer, b_type: int, ldb: int, beta: Pointer,
    c: Pointer, c_type: int, ldc: int, compute: int,
) -> None:  # fmt: skip
    gemm_strided_batched_ex(
        handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
        beta, c, c_type, ldc, 0, 1, compute,
    )  # fmt: skip


@export("cublas?gemmStridedBatched")
def gemm_strided_batched(
    kind: int, handle: Pointer, transa: int, transb: int, m: int, n: int, k: int,
    alpha: Pointer, a: Pointer, lda: int, stride_a: Long, b: Pointer, ldb: int,
    stride_b: Long, beta: Pointer, c: Pointer, ldc: int, stride_c: Long, count: int,
) -> None:  # fmt: skip
    gemm_strided_batched_ex(
        handle, transa, transb, m, n, k, alpha, a, kind, lda, stride_a, b, kind, ldb,
        stride_b, beta, c, kind, ldc, stride_c, count, _compute_type(handle, kind),
    )  # fmt: skip


@export("cublas?gemm_v2")
def gemm(
    kind: int, handle: Pointer, transa: int, transb: int, m: int, n: int, k: int,
    alpha: Pointer, a: Pointer, lda: int, b: Pointer, ldb: int, beta: Pointer,
    c: Pointer, ldc: int,
) -> None:  # fmt: skip
    gemm_strided_batched(
        kind, handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
        c, ldc, 0, 1,
    )  # fmt: skip


@export("cublas?gemmBatched")
def gemm_batched(
    kind: int, handle: Pointer, transa: int, transb: int, m: int, n: int, k: int,
    alpha: Pointer, a: Pointer, lda: int, b: Pointer, ldb: int, beta: Pointer,
    c: Pointer, ldc: int, count: int,
) -> None:  # fmt: skip
    lists = (memory.pointers(each, count) for each in (a, b, c))
    for one_a, one_b, one_c in zip(*lists, strict=True):
        gemm(
            kind, handle, transa, transb, m, n, k, alpha, one_a, lda, one_b, ldb, beta,
            one_c, ldc,
        )  # fmt: skip


@export("cublas?syrk_v2")
def syrk(
    kind: int, handle: Pointer, uplo: int, trans: int, n: int, k: int, alpha: Pointer,
    a: Pointer, lda: int, beta: Pointer, c: Pointer, ldc: int,
) -> None:  # fmt: skip
    x = Operand(pointer=a, kind=kind, leading=lda, transposed=trans).view(1, n, k)[0]
    out = matrix(c, kind, n, n, ldc)
    whole = out.copy()
    products.gemm(alpha, x, x.T, beta, whole, _compute_type(handle, kind))
    triangle = np.triu_indices(n) if uplo == UPPER else np.tril_indices(n)
    out[triangle] = whole[triangle]


@export("cublas?gemv_v2")
def gemv(
    kind: int, handle: Pointer, trans: int, m: int, n: int, alpha: Pointer, a: Pointer,
    lda: int, x: Pointer, incx: int, beta: Pointer, y: Pointer, incy: int,
) -> None:  # fmt: skip
    stored = matrix(a, kind, m, n, lda)
    left = stored.T if trans else stored
    right, out = vector(x, kind, left.shape[1], incx), vector(y, kind, len(left), incy)
    products.gemm(alpha, left, right, beta, out, _without_tensor_cores(kind))


@export("cublasDotEx")
def dot_ex(
    handle: Pointer, n: int, x: Pointer, x_type: int, incx: int, y: Pointer, y_type: int,
    incy: int, result: Pointer, result_type: int,
) -> None:  # fmt: skip
    left, right = vector(x, x_type, n, incx), vector(y, y_type, n, incy)
    out = vector(result, result_type, 1)
    product = products.multiply(left[None], right, out, _without_tensor_cores(x_type))
    products.store(out, product)


@export("cublas?dot_v2")
def dot(
    kind: int, handle: Pointer, n: int, x: Pointer, incx: int, y: Pointer, incy: int,
    result: Pointer,
) -> None:  # fmt: skip
    dot_ex(handle, n, x, kind, incx, y, kind, incy, result, kind)


def _without_tensor_cores(kind: int) -> int:
    """Return the compute type of a product with a vector, which no math mode lowers."""
    return products.COMPUTE_64F if kind == FLOAT64 else products.COMPUTE_32F_PEDANTIC


@export("cublas?geam")
def geam(
    kind: int, handle: Pointer, transa: int, transb: int, m: int, n: int, alpha: Pointer,
    a: Pointer, lda: int, beta: Pointer, b: Pointer, ldb: int, c: Pointer, ldc: int,
) -> None:  # fmt: skip
    x = Operand(pointer=a, kind=kind, leading=lda, transposed=transa).view(1, m, n)[0]
    y = Operand(pointer=b, kind=kind, leading=ldb, transposed=transb).view(1, m, n)[0]
    matrix(c, kind, m, n, ldc)[...] = products.combine(alpha, x, beta, y, kind)
