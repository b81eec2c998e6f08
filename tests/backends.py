"""The array libraries under test, each behind one small record."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import array_api_compat as compat
import numpy as np
from stand_ins import cards

from anypca._backends import spec_of

# "torch-as-..." run on the CPU; stand_ins/ says how. "cupy" and "torch-cuda" need a card,
# or the emulator in ci/.
USUAL = (
    "numpy", "torch-cpu", "torch-as-h100", "torch-as-rtx", "torch-cuda", "torch-mps",
    "cupy", "jax", "jax-cuda", "strict-device", "strict-no-float64", "dpnp",
)  # fmt: skip
# These differ from the others in few places, so by default they run only where marked.
# A "...-consumer" is any real card, given the methods of one whose float64 is slow.
NAMES = (
    *USUAL, "torch-portable", "torch-as-t4", "torch-as-mps", "jax-portable",
    "torch-cuda-consumer", "cupy-consumer",
)  # fmt: skip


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
        if x.dtype in (np.float64, np.complex128) and not self.has_float64:
            x = x.astype(np.complex64 if np.iscomplexobj(x) else np.float32)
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
    """Return any backend's array as float64 or complex128, without anypca's help."""
    if compat.is_torch_array(x):
        x = x.detach().cpu().resolve_conj()
        x = x if x.is_complex() else x.double()
    elif compat.is_cupy_array(x):
        with x.device:
            x = x.get()
    elif type(x).__module__.startswith(("array_api_strict", "dpnp")):
        x = np.from_dlpack(x, device="cpu")
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64, copy=False)


def in_float64(backend):
    """Say whether this is a card that makes the products of any data in float64."""
    return spec_of(backend(np.ones(1))).hardware.fast_float64


def find(name):
    library, _, variant = name.partition("-")
    if name.endswith("-consumer"):
        card = find(name.removesuffix("-consumer"))
        return replace(card, name=name, active=lambda: cards.as_consumer(library))
    try:
        module = importlib.import_module(library.replace("strict", "array_api_strict"))
    except ImportError as error:
        raise Missing(f"{library} is not installed") from error
    if library == "torch":
        return _torch(name, module, variant)
    if library == "cupy" and not module.cuda.is_available():
        raise Missing("CuPy has no device")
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
    # torch 2.4 has no `torch.mps.is_available`.
    if not getattr(
        torch.backends if variant == "mps" else torch, variant
    ).is_available():
        raise Missing(f"torch has no {variant} device")
    return Backend(name, lambda x: torch.from_numpy(x).to(variant), wide)
