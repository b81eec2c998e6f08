"""NumPy behind modules named `cupy` and `cupyx`.

This is not CuPy. It runs our CuPy code under CuPy's rules: no implicit transfer, work on
the current one of two devices, and cuBLAS by raw pointers and columns.
"""

import contextlib
import ctypes
import operator
import sys
import threading
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from .tensor_cores import truncated_product

# Of the Array API's names, CuPy 14.2 lacks these, and has only these in `linalg`.
_ABSENT = "vecdot", "unstack"
_LINALG = (
    "cholesky", "cross", "det", "eigh", "eigvalsh", "inv", "lstsq", "matrix_power",
    "matrix_rank", "norm", "pinv", "qr", "slogdet", "solve", "svd", "LinAlgError",
    "matmul", "matrix_transpose",
)  # fmt: skip
_TYPES = {0: np.float32, 1: np.float64, 2: np.float16}
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_state = threading.local()
card = {
    "name": b"NVIDIA GeForce RTX 4090",
    "major": 8,
    "minor": 9,
    "totalGlobalMem": 24 << 30,
}
compute_types = {np.float32: 1}


class Device:
    def __init__(self, device=None):
        self.id = getattr(_state, "device", 0) if device is None else int(device)
        self._before = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        self._before.append(Device().id)
        _state.device = self.id
        return self

    def __exit__(self, *_):
        _state.device = self._before.pop()


def _unwrap(x):
    if isinstance(x, ndarray):
        if x.device != Device():
            raise ValueError(
                f"The array is on device {x.device.id}, not the current one."
            )
        return x._host
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(x)(map(_unwrap, x)) if type(x) in (tuple, list) else x


def _wrap(x):
    if isinstance(x, np.ndarray | np.generic):
        return ndarray(np.asarray(x))
    return tuple(map(_wrap, x)) if isinstance(x, tuple | list) else x


def _on_device(function):
    @wraps(function)
    def call(*args, **kwargs):
        result = function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()})
        return _wrap(result) if kwargs.get("out") is None else kwargs["out"]

    return call


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None

    def __init__(self, host):
        self._host, self.device = host, Device()

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, types, args, kwargs):
        return getattr(sys.modules["cupy"], function.__name__)(*args, **kwargs)

    def __reduce__(self):
        return ndarray, (self._host.copy(),)

    def get(self):
        return _unwrap(self).copy()

    @property
    def data(self):
        return SimpleNamespace(ptr=self._host.ctypes.data)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(found := getattr(self._host, name)):
            method = _on_device(getattr(np.ndarray, name))
            return lambda *args, **kwargs: method(self, *args, **kwargs)
        return _wrap(getattr(_unwrap(self), name)) if name in ("T", "mT") else found

    def __getitem__(self, index):
        with Device(self.device):  # a view needs no current device
            return _wrap(self._host[_unwrap(index)])

    def __len__(self):
        return len(self._host)


def _add_operators():
    binary = "add sub mul truediv floordiv pow matmul and or".split()  # noqa: SIM905
    names = [f"{kind}{name}" for name in binary for kind in ("", "r")]
    others = "lt le gt ge eq ne neg abs invert setitem bool float int"
    for name in [*names, *others.split()]:
        setattr(ndarray, f"__{name}__", _on_device(getattr(np.ndarray, f"__{name}__")))
    for name in binary:

        def in_place(self, other, function=getattr(operator, f"i{name}")):  # noqa: B008
            function(_unwrap(self), _unwrap(other))
            return self

        setattr(ndarray, f"__i{name}__", in_place)


def _array(x, dtype=None, copy=True, **kwargs):
    if isinstance(x, ndarray):
        host = np.array(_unwrap(x), dtype, copy=copy or None, **kwargs)
        return x if host is x._host else ndarray(host)
    return ndarray(np.array(x, dtype, **kwargs))


def _gemm(_, flip_a, flip_b, m, n, k, alpha, *rest):
    """cublasGemmStridedBatchedEx: C = alpha op(A) op(B) + beta C, all stored by columns."""
    a, b, beta, c, (count, compute, _) = (
        rest[:4],
        rest[4:8],
        rest[8],
        rest[9:13],
        rest[13:],
    )

    def view(pointer, kind, leading, apart, rows, columns, flipped):
        rows, columns = (columns, rows) if flipped else (rows, columns)
        assert leading >= rows, "CUBLAS_STATUS_INVALID_VALUE"
        size = np.dtype(_TYPES[kind]).itemsize
        first = np.frombuffer(
            (ctypes.c_char * size).from_address(pointer), _TYPES[kind]
        )
        strides = apart * size, size, leading * size
        x = np.lib.stride_tricks.as_strided(first, (count, rows, columns), strides)
        return x.mT if flipped else x

    alpha, beta = (view(at, c[1], 1, 0, 1, 1, False)[0, 0, 0] for at in (alpha, beta))
    a, b, c = view(*a, m, k, flip_a), view(*b, k, n, flip_b), view(*c, m, n, False)
    assert a.dtype == b.dtype
    assert compute == (_COMPUTE_64F if c.dtype == np.float64 else _COMPUTE_32F)
    c[...] = (
        alpha * (a @ b if a.dtype == c.dtype else truncated_product(a, b)) + beta * c
    )


def _syrk(trans, a, out, alpha, beta):
    a, out = _unwrap((a if trans == "T" else a.T, out))
    out[...] = np.triu(alpha * a.T @ a + beta * out) + np.tril(out, -1)


class csr_matrix:
    __module__ = "cupyx.scipy.sparse"
    ndim = 2

    def __init__(self, source, shape=None):
        from scipy import sparse

        given = source if sparse.issparse(source) else _unwrap(source)
        self._host = given if given is source else sparse.csr_matrix(given, shape)
        parts = self._host.data, self._host.indices, self._host.indptr
        self.data, self.indices, self.indptr = _wrap(parts)
        self.shape, self.dtype = self._host.shape, self._host.dtype
        self.has_canonical_format = self._host.has_canonical_format

    def tocsr(self):
        return self

    @property
    def T(self):
        return csr_matrix(self._host.T)

    def __matmul__(self, other):
        return ndarray(self._host @ _unwrap(other))


def _module(name, **contents):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __all__=list(contents), __path__=[])
    module.__spec__ = ModuleSpec(name, None)
    return module


def _functions(source, names):
    found = {name: getattr(source, name) for name in names}
    return {
        name: _on_device(x) if callable(x) and not isinstance(x, type) else x
        for name, x in found.items()
        if not isinstance(x, ModuleType) and not name.startswith("_")
    }


def install():
    """Put the modules in `sys.modules`, for good: array-api-compat keeps hold of them."""
    _add_operators()
    runtime = SimpleNamespace(
        is_hip=False, getDeviceCount=lambda: 2, getDeviceProperties=lambda _: card,
        CUDA_R_32F=0, CUDA_R_64F=1, CUDA_R_16F=2,
    )  # fmt: skip
    cublas = SimpleNamespace(
        gemmStridedBatchedEx=_gemm, CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_GEMM_DEFAULT=-1,
        CUBLAS_COMPUTE_32F=_COMPUTE_32F, CUBLAS_COMPUTE_64F=_COMPUTE_64F,
    )  # fmt: skip
    cuda = _module(
        "cupy.cuda", Device=Device, runtime=runtime, cublas=cublas,
        is_available=lambda: False,
        get_cublas_handle=lambda: 0, Stream=type("Stream", (), {}),
    )  # fmt: skip
    _module("cupy.cuda.device", Device=Device)
    core = SimpleNamespace(
        get_compute_type=compute_types.get, set_compute_type=compute_types.__setitem__
    )
    ours = {
        "ndarray": ndarray, "array": _array, "cuda": cuda, "_core": core,
        "asarray": lambda x, dtype=None: _array(x, dtype, False),
        "linalg": _module("cupy.linalg", **_functions(np.linalg, _LINALG)),
        "fft": _module("cupy.fft", **_functions(np.fft, np.fft.__all__)),
        "cublas": _module("cupy.cublas", syrk=_syrk),
    }  # fmt: skip
    _module(
        "cupy", **_functions(np, set(np.__all__) - set(_ABSENT)) | ours
    ).stand_in = True
    sparse = _module(
        "cupyx.scipy.sparse", csr_matrix=csr_matrix,
        issparse=lambda x: isinstance(x, csr_matrix),
    )  # fmt: skip
    scipy = _module("cupyx.scipy", sparse=sparse)
    _module("cupyx", scipy=scipy, errstate=lambda linalg: contextlib.nullcontext())
