"""CPU arrays that anypca takes for a GPU's, so its off-host code sees real values."""

import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from anypca._backends import ArraySpec, TorchSpec, arrays
from anypca._backends.jax import JaxSpec

from .tensor_cores import truncated_product

CARDS = {
    "as-h100": ("NVIDIA H100 80GB HBM3", 9, 0, 80),
    "as-rtx": ("NVIDIA GeForce RTX 4090", 8, 9, 24),
}


@cache
def _add_half_products():
    """Give the CPU, and meta tensors, the product into float32 that only CUDA has."""
    import torch

    def baddbmm(start, a, b, out_dtype, *, beta=1, alpha=1, out):
        assert (start.dtype, out_dtype, a.itemsize) == (out.dtype, torch.float32, 2)
        assert a.dtype == b.dtype
        if not out.is_meta:
            product = truncated_product(a.float().numpy(), b.float().numpy())
            out.copy_(start + torch.from_numpy(product))
        return out

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(
        action="ignore"
    ):  # of replacing torch's own meta kernel
        for key in ("CPU", "Meta"):
            library.impl("baddbmm.dtype_out", baddbmm, key, allow_override=True)
    return library


def jax_portable():
    """Keep JAX's CPU arrays from being viewed as NumPy, as a GPU's cannot be."""
    return patch.object(JaxSpec, "fastest_view", ArraySpec.fastest_view)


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
        _add_half_products()
        name, major, minor, size = CARDS[variant]
        card = SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=size << 30
        )
        patches += [
            patch.object(TorchSpec, "kind", "cuda"),
            patch("torch.cuda.get_device_properties", lambda _: card),
            patch("torch.__version__", torch.torch_version.TorchVersion("2.11.0")),
        ]
    elif variant == "as-mps":
        patches += [
            patch.object(TorchSpec, "kind", "mps"),
            patch.object(TorchSpec, "_has_float64", lambda _: False),
            patch.object(xp.linalg, "qr", None),
            patch("torch.backends.mps.is_macos_or_newer", lambda *_: True),
        ]
    else:
        patches.append(patch.object(TorchSpec, "fastest_view", lambda _, x: x.detach()))
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield
