"""Where an array lives (library, device, float type) and how to put one there."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from .lazy import lazy

Array: TypeAlias = Any
_NUMPY = np.ndarray, np.generic


def library_of(x: Array) -> str:
    """Name the library of an array without importing any."""
    if isinstance(x, _NUMPY):
        return "numpy"
    if compat.is_torch_array(x):
        return "torch"
    if compat.is_cupy_array(x):
        return "cupy"
    return "jax" if compat.is_jax_array(x) else "other"


def type_name(x: Array) -> str:
    """Name an array's element type in words that all libraries share."""
    kind: Any = type(x.dtype)
    return _name_of(kind, x.dtype)


# The class is in the key because comparing types of two libraries can warn.
@lru_cache
def _name_of(_: type, dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class Place:
    """A library, a device and a float type to compute in."""

    xp: Any
    library: str
    device: Any
    bits: int

    @lazy
    def dtype(self) -> Any:
        return self.xp.float64 if self.bits == 64 else self.xp.float32

    @property
    def eps(self) -> float:
        return 2.0**-52 if self.bits == 64 else 2.0**-23

    @property
    def tiny(self) -> float:
        return 2.0**-1022 if self.bits == 64 else 2.0**-126

    @property
    def huge(self) -> float:
        return sys.float_info.max if self.bits == 64 else (2 - self.eps) * 2.0**127

    @property
    def key(self) -> tuple[str, str, int]:
        """Equal for equal places; devices themselves need not be hashable."""
        return self.library, str(self.device), self.bits

    @lazy
    def on_host(self) -> bool:
        if self.library == "torch":
            return bool(self.device.type == "cpu")
        if self.library == "jax":
            return getattr(self.device, "platform", "") == "cpu"
        return self.library == "numpy"

    @lazy
    def widest(self) -> "Place":
        """The same device, in float64 if it has that type."""
        if self.bits == 64:
            return self
        if self.library in ("numpy", "cupy"):
            return replace(self, bits=64)
        types = self.xp.__array_namespace_info__().dtypes(device=self.device)
        return replace(self, bits=64) if "float64" in types else self

    @lazy
    def wide(self) -> "Place":
        """Where small matrices are factorised: float64 here, or else on the host."""
        return self.widest if self.widest.bits == 64 else HOST

    def with_bits(self, bits: int) -> "Place":
        """The same device, as close to a float type as it can get."""
        if bits == 64:
            return self.widest
        return self if self.bits == 32 else self._single

    @lazy
    def _single(self) -> "Place":
        return replace(self, bits=32)

    def current(self) -> Any:
        """Return a context for the device: CuPy works on its current one regardless."""
        return self.device if self.library == "cupy" else nullcontext()

    def put(self, x: Array) -> Array:
        """Return any library's array in this place, sharing memory if it can."""
        library = library_of(x)
        if library == self.library == "numpy":
            return np.asarray(x, self.dtype)
        if library == self.library and compat.device(x) == self.device:
            return self.xp.astype(x, self.dtype, copy=False)
        # Only small state crosses libraries, so the host is a cheap and safe route.
        host = to_numpy(x)
        if self.library == "numpy":
            return np.asarray(host, dtype=self.dtype)
        # A fresh C-ordered copy: torch refuses negative strides and big-endian data.
        host = np.array(host, dtype=f"float{self.bits}", order="C")
        with self.current():
            return self.xp.asarray(host, dtype=self.dtype, device=self.device)

    def own(self, x: Array) -> Array:
        """Return a compact copy in this place that is safe to keep."""
        if self.library == "numpy":
            return np.array(to_numpy(x), dtype=self.dtype, order="C")
        if self.library != "torch":
            with self.current():
                return self.xp.asarray(self.put(x), copy=True)
        torch = sys.modules["torch"]
        # A tensor made under inference_mode could never take part in training.
        with torch.inference_mode(False):
            return self.put(x).detach().clone(memory_format=torch.contiguous_format)

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype, device=self.device)

    def ones(self, *shape: int) -> Array:
        return self.xp.ones(shape, dtype=self.dtype, device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, dtype=self.dtype, device=self.device)


HOST = Place(np, "numpy", "cpu", 64)
_HOST_SINGLE = HOST.with_bits(32)


def place_of(x: Array) -> Place:
    """Return the place to compute on `x`: narrow floats widen, integers go widest."""
    if type(x) is np.ndarray and x.dtype == np.float64:  # most calls of a small fit
        return HOST
    library, name = library_of(x), type_name(x)
    if library == "numpy":
        single = _HOST_SINGLE
    else:
        single = Place(compat.array_namespace(x), library, compat.device(x), 32)
    narrow = name.startswith(("float32", "float16", "bfloat16", "float8"))
    return single if narrow else single.widest


def to_host(x: Array) -> Array:
    """Return a small array as NumPy float64."""
    return HOST.put(x)


def to_numpy(x: Array) -> Array:
    """Return any library's array on the host, in its own type where NumPy has it."""
    library = library_of(x)
    if library == "torch":
        return (x.float() if type_name(x) == "bfloat16" else x).numpy(force=True)
    if library == "cupy":
        return x.get()
    return np.from_dlpack(x, device="cpu") if library == "other" else np.asarray(x)
