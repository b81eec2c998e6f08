"""Turn what users pass into a real-valued array or sparse matrix, without copying."""

import sys
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from .place import Array, library_of, place_of, type_name
from .sparse import Sparse, is_sparse

# NumPy's syrk halves a fit's multiplications, and a CPU tensor is viewed for free.
VIEW_CPU_TENSORS = True


def is_dask(x: object) -> bool:
    return bool(compat.is_dask_array(x))


def as_array(x: Any, name: str = "X") -> Array:
    """Return `x` as an array of real numbers in its own library, or as `Sparse`."""
    if is_dask(x) and name != "X":
        raise TypeError(f"{name} is a Dask array. Compute it first.")
    if is_sparse(x):
        _check_real(x, name)
        return Sparse.of(x)
    if type(x).__name__ == "FakeTensor":  # its stand-ins would end up in a fit's cache
        raise TypeError("torch cannot export an estimator. Use anypca.torch.PCALayer.")
    if library_of(x) == "numpy" or not compat.is_array_api_obj(x):
        x = _as_numpy(x, name)
    _check_real(x, name)
    return x


def _as_numpy(x: Any, name: str) -> Array:
    # np.ma is slow to import, and only a subclass can be masked.
    if type(x) is not np.ndarray and hasattr(x, "_mask") and np.ma.is_masked(x):
        first = tuple(np.argwhere(np.ma.getmaskarray(x))[0].tolist())
        raise ValueError(
            f"{name} has masked values, the first at index {first}. Fill them, or "
            "drop those rows."
        )
    try:
        array = np.asarray(x)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{name} cannot be read as one rectangular array ({error}). Give every "
            "row the same length, and stack a list of tensors first."
        ) from error
    if array.dtype != object:
        return array
    if array.ndim == 0:
        raise TypeError(
            f"{name} must be an array, not {type(x).__name__}. For an iterable of "
            "batches use IncrementalPCA.fit_batches."
        )
    if any(isinstance(value, str | bytes) for value in array.flat):
        return array.astype(str)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold only real numbers: {error}. Drop it, or encode it as "
            "numbers."
        ) from error


def _check_real(x: Array, name: str) -> None:
    kind = type_name(x)
    if kind.startswith("complex"):
        raise ValueError(
            f"Complex data not supported: {name} has type {kind}. Pass the real and "
            "imaginary parts as separate features."
        )
    if kind.startswith(("str", "bytes", "String")):
        raise ValueError(f"{name} holds text. Convert or encode it as numbers first.")
    if not kind.startswith(("float", "bfloat", "int", "uint", "bool", "longdouble")):
        raise TypeError(f"{name} has type {kind}. Convert it to real numbers first.")


def float_type(x: Array) -> Any:
    """Return the type of results computed from `x`."""
    if type_name(x) in ("float16", "bfloat16"):
        return np.float16 if x.dtype == np.dtype(">f2") else x.dtype
    return place_of(x).dtype


def mark(x: Array) -> Array:
    """Return an empty array that stands for the place of `x` and can be pickled."""
    place = place_of(x.values if isinstance(x, Sparse) else x)
    with place.current():
        return place.zeros(0)


def tracks_gradient(x: Array) -> bool:
    if not hasattr(x, "requires_grad"):
        return False
    dual = sys.modules["torch"].autograd.forward_ad.unpack_dual
    return bool(x.requires_grad) or dual(x).tangent is not None


def is_traced(x: Array) -> bool:
    """Say whether `x` stands for values under JAX's `jit` or `grad`."""
    return library_of(x) == "jax" and isinstance(x, sys.modules["jax"].core.Tracer)


def detach(x: Array) -> Array:
    return x.detach() if tracks_gradient(x) else x


def fastest_view(x: Array) -> Array:
    """Return `x` detached, in the library that fits it fastest without a copy."""
    x = detach(x)
    if VIEW_CPU_TENSORS and library_of(x) == "torch" and x.device.type == "cpu":
        unknown_to_numpy = type_name(x).startswith(("bfloat16", "float8"))
        return x if unknown_to_numpy else x.numpy(force=True)
    return x


def on_fastest_view(function: Callable[[Array], Array], x: Array) -> Array:
    """Return `function(x)`, by way of NumPy for a large CPU tensor with no gradient."""
    large = library_of(x) == "torch" and x.numel() >= 2**22 and not tracks_gradient(x)
    if not large or library_of(view := fastest_view(x)) == "torch":
        return function(x)
    return sys.modules["torch"].from_numpy(function(view))
