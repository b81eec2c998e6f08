"""The array libraries under test, each behind one small record."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import array_api_compat as compat
import numpy as np

NAMES = (
    "numpy", "torch-cpu", "torch-portable", "torch-cuda", "torch-mps", "cupy", "jax",
    "strict-device", "strict-no-float64",
)  # fmt: skip


class Missing(Exception):
    """A backend cannot run on this machine."""


@dataclass(frozen=True)
class Backend:
    name: str
    convert: Callable
    has_float64: bool = True

    def __call__(self, x):
        """Return a NumPy array on this backend, narrowed if it lacks float64."""
        x = np.array(x, order="C")
        if x.dtype == np.float64 and not self.has_float64:
            x = x.astype(np.float32)
        return self.convert(x)

    @property
    def library(self):
        return self.name.partition("-")[0]

    def holds(self, x, dtype=None):
        """Say whether `x` has this backend's library and device, and a given type."""
        like = self(np.zeros(1, dtype or np.float32))
        same = type(x) is type(like) and compat.device(x) == compat.device(like)
        return same and (dtype is None or x.dtype == like.dtype)


def host(x):
    """Return any backend's array as NumPy float64, without anypca's help."""
    if compat.is_torch_array(x):
        x = x.detach().cpu().double()
    elif compat.is_cupy_array(x):
        x = x.get()
    elif type(x).__module__.startswith("array_api_strict"):
        x = np.from_dlpack(x)
    return np.asarray(x, dtype=np.float64)


def find(name):
    library, _, variant = name.partition("-")
    try:
        module = importlib.import_module(library.replace("strict", "array_api_strict"))
    except ImportError as error:
        raise Missing(f"{library} is not installed") from error
    if library == "torch":
        device = variant.replace("portable", "cpu")
        if not getattr(module, device).is_available():
            raise Missing(f"torch has no {device} device")
        return Backend(name, lambda x: module.from_numpy(x).to(device), device != "mps")
    if library == "cupy" and not module.cuda.is_available():
        raise Missing("CuPy has no device")
    if library == "jax":
        return Backend(name, module.numpy.asarray, has_float64=False)
    if library == "strict":
        wide = variant == "device"
        device = module.Device("device1" if wide else "no_float64")
        return Backend(name, lambda x: module.asarray(x, device=device), wide)
    return Backend(name, module.asarray)
