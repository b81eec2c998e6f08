"""The array libraries under test, each behind one small record."""

import importlib
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import array_api_compat as compat
import numpy as np
from stand_ins import cards, numpy_as_cupy

from anypca._backends import spec_of

# "torch-as-..." and "cupy-stand-in" run on the CPU; stand_ins/ says how.
USUAL = (
    "numpy", "torch-cpu", "torch-as-h100", "torch-as-rtx", "torch-cuda", "torch-mps",
    "cupy", "cupy-stand-in", "jax", "jax-cuda", "strict-device", "strict-no-float64",
    "dpnp",
)  # fmt: skip
# These differ from the others in few places, so by default they run only where marked.
NAMES = (*USUAL, "torch-portable", "torch-as-mps", "jax-portable")


class Missing(Exception):
    """A backend cannot run on this machine."""


@dataclass(frozen=True)
class Backend:
    name: str
    convert: Callable
    has_float64: bool = True
    active: Callable = nullcontext  # the context that makes a stand-in of it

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
        with x.device:
            x = x.get()
    elif type(x).__module__.startswith(("array_api_strict", "dpnp")):
        x = np.from_dlpack(x, device="cpu")
    return np.asarray(x, dtype=np.float64)


def in_float64(backend):
    """Say whether this is a card that makes the products of any data in float64."""
    return spec_of(backend(np.ones(1))).hardware.fast_float64


def find(name):
    library, _, variant = name.partition("-")
    if library == "cupy":
        return _cupy(name)
    try:
        module = importlib.import_module(library.replace("strict", "array_api_strict"))
    except ImportError as error:
        raise Missing(f"{library} is not installed") from error
    if library == "torch":
        return _torch(name, module, variant)
    if library == "jax":
        try:
            device = module.devices("cuda" if variant == "cuda" else "cpu")[0]
        except RuntimeError as error:
            raise Missing(f"JAX has no {variant} device") from error
        active = cards.jax_portable if variant == "portable" else nullcontext
        return Backend(name, lambda x: module.device_put(x, device), False, active)
    if library == "strict":
        wide = variant == "device"
        device = module.Device("device1" if wide else "no_float64")
        return Backend(name, lambda x: module.asarray(x, device=device), wide)
    return Backend(name, module.asarray)


def _torch(name, torch, variant):
    wide = not variant.endswith("mps")
    if variant not in ("cpu", "cuda", "mps"):
        return Backend(name, torch.from_numpy, wide, lambda: cards.torch_as(variant))
    if not getattr(torch, variant).is_available():
        raise Missing(f"torch has no {variant} device")
    return Backend(name, lambda x: torch.from_numpy(x).to(variant), wide)


def _cupy(name):
    """A process has either the real CuPy or the stand-in, whichever was asked for first."""
    if name == "cupy-stand-in" and "cupy" not in sys.modules:
        numpy_as_cupy.install()
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise Missing("cupy is not installed") from error
    if hasattr(cupy, "stand_in") != (name == "cupy-stand-in"):
        raise Missing("the other of CuPy and its stand-in is loaded")
    if name == "cupy" and not cupy.cuda.is_available():
        raise Missing("CuPy has no device")
    return Backend(name, cupy.asarray)
