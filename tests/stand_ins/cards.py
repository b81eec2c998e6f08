"""CPU arrays that anypca takes for a GPU's, so its off-host code sees real values."""

import os
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from anypca._backends import ArraySpec, TorchSpec, arrays
from anypca._backends.hardware import nvidia
from anypca._backends.jax import JaxSpec

CARDS = {
    "as-h100": ("NVIDIA H100 80GB HBM3", 9, 0, 80),
    "as-rtx": ("NVIDIA GeForce RTX 4090", 8, 9, 24),
    "as-t4": ("Tesla T4", 7, 5, 16),
}


@cache
def _add_half_products():
    """Give the CPU, and meta tensors, the product into float32 that only CUDA has."""
    import torch

    from .tensor_cores import truncated_product

    def baddbmm(start, a, b, out_dtype, *, beta=1, alpha=1, out):
        assert (start.dtype, out_dtype, a.itemsize) == (out.dtype, torch.float32, 2)
        assert a.dtype == b.dtype
        if (
            a.dtype == torch.float16
            and torch.backends.cuda.matmul.allow_fp16_accumulation
        ):
            raise RuntimeError("CUDA refuses an out_dtype under this switch")
        if not out.is_meta:
            out.copy_(start + truncated_product(a, b))
        return out

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(
        action="ignore"
    ):  # of replacing torch's own meta kernel
        for key in ("CPU", "Meta"):
            library.impl("baddbmm.dtype_out", baddbmm, key, allow_override=True)
    return library


@contextmanager
def tf32(backend):
    """Switch TF32 on. A fake card that has it then rounds as a real one does."""
    if backend.library == "cupy":
        with _cupy_tf32():
            yield
        return
    import torch

    matmul = torch.backends.cuda.matmul
    name, on = (
        ("fp32_precision", "tf32")
        if hasattr(torch.backends, "fp32_precision")
        else ("allow_tf32", True)
    )
    before = getattr(matmul, name)
    setattr(matmul, name, on)
    try:
        with _rounding(backend, lambda: getattr(matmul, name) == on):
            yield
        assert getattr(matmul, name) == on
    finally:
        setattr(matmul, name, before)


@contextmanager
def tf32_override(backend, value):
    """Set the variable that overrides every library's switch. Real cuBLAS reads it once."""
    with (
        patch.dict(os.environ, NVIDIA_TF32_OVERRIDE=value),
        _rounding(backend, lambda: False),
    ):
        yield


def _rounding(backend, is_switched_on):
    """Return a context in which a fake card rounds its factors when a real one would."""
    card = CARDS.get(backend.name.removeprefix("torch-"))
    if card is None or card[1] < 8:
        return nullcontext()
    from .tensor_cores import Tf32Products

    def is_on():
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        return override == "1" if override else is_switched_on()

    return Tf32Products(is_on)


@contextmanager
def _cupy_tf32():
    from cupy import _core

    before, compute_type_tf32 = _core.get_compute_type("float32"), 7
    with warnings.catch_warnings(action="ignore"):  # that a T4 has none
        _core.set_compute_type("float32", compute_type_tf32)
    try:
        yield
    finally:
        _core.set_compute_type("float32", before)


@contextmanager
def as_consumer(library):
    """Give a real card the methods of one with slow float64. Its own kernels run them."""

    def slowed(*description):
        return replace(nvidia(*description), fast_float64=False, slow_float64=True)

    with (
        patch.dict(arrays._SPECS, clear=True),
        patch(f"anypca._backends.{library}.nvidia", slowed),
    ):
        yield


def jax_portable():
    """Keep JAX's CPU arrays from being viewed as NumPy, as a GPU's cannot be."""
    return patch.multiple(JaxSpec, home=ArraySpec.home, calls_back=False)


@contextmanager
def torch_as(variant):
    """Pass CPU tensors off as those of a card, of MPS, or of a host with no NumPy view."""
    import torch

    # `xp` copies torch's names when first imported, and would keep the patched ones.
    from array_api_compat import torch as xp

    real_svd = torch.linalg.svd

    def svd(x, full_matrices, driver=None):
        assert driver is None or variant in CARDS, "only CUDA takes a driver"
        return real_svd(x, full_matrices)

    patches = [patch.dict(arrays._SPECS, clear=True), patch("torch.linalg.svd", svd)]
    if variant in CARDS:
        if torch.__version__ >= "2.8":
            _add_half_products()
        name, major, minor, size = CARDS[variant]
        card = SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=size << 30
        )
        patches += [
            patch.object(TorchSpec, "kind", "cuda"),
            patch("torch.cuda.get_device_properties", lambda _: card),
        ]
    elif variant == "as-mps":
        patches += [
            patch.object(TorchSpec, "kind", "mps"),
            patch.object(TorchSpec, "_has_float64", lambda _: False),
            patch.object(xp.linalg, "qr", None),
            patch.object(TorchSpec, "svd", None),
            patch("torch.backends.mps.is_macos_or_newer", lambda *_: True),
        ]
    else:
        patches.append(patch.object(TorchSpec, "home", ArraySpec.home))
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield
