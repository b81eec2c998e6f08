"""Ways to make a covariance on a card: anypca's own, and candidates."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from anypca._backends import ArraySpec, spec_of

# What a card must seem to be for anypca to take each path.
PATHS = {
    "float64": {"fast_float64": True, "half_products": ()},
    "float32": {"fast_float64": False, "half_products": ()},
    "consumer": {"fast_float64": False, "slow_float64": True},
    "tensor cores": {"half_products": ("float16", "bfloat16")},
    "portable": {"fast_float64": False, "half_products": ()},
    "eigh on the CPU": {},
}
BLOCK = 2**16


@contextmanager
def forced(path: str, x: Any) -> Iterator[None]:
    single = spec_of(x).single
    with ExitStack() as stack:
        for spec in (single, single.accumulation):
            stack.enter_context(
                patch.object(spec, "hardware", replace(spec.hardware, **PATHS[path]))
            )
        if path == "portable":
            stack.enter_context(
                patch.object(type(single), "scatter", ArraySpec.scatter)
            )
        if path == "eigh on the CPU":
            stack.enter_context(patch.object(type(single), "eigh", _eigh_on_the_cpu))
        yield


def _eigh_on_the_cpu(_: ArraySpec, matrix: torch.Tensor) -> list[torch.Tensor]:
    return [each.to(matrix.device) for each in torch.linalg.eigh(matrix.cpu())]


def split_precision(x: torch.Tensor, k: int) -> torch.Tensor:
    """Split float32 into two halves for tensor cores, after Ootomo and Yokota (2022)."""
    (n, d), mean = x.shape, x.mean(0)
    unit, cross = (x[:BLOCK] - mean).abs().max() / 1024, x.new_zeros(1, d, d)

    def high_parts() -> Iterator[tuple[torch.Tensor, None]]:
        for block in x.split(BLOCK):
            z = (block - mean).div_(unit)
            high = z.half()
            low = z.sub_(high).mul_(2048).half()
            # This term is 2,048 times smaller, so its truncation is not felt.
            torch.baddbmm(cross, high.T[None], low[None], out_dtype=x.dtype, out=cross)
            yield high, None

    scatter = spec_of(x).scatter(high_parts())[0] + (cross[0] + cross[0].T) / 2048
    return torch.linalg.eigh(scatter)[0].flip(0)[:k] * unit**2 / (n - 1)


def cupy_syrk(x: Any, k: int) -> Any:
    import cupy
    import cupy.cublas

    (n, d), total = x.shape, cupy.zeros((x.shape[1],) * 2)
    mean = (cupy.ones(n, x.dtype) @ x).astype(float) / n
    for start in range(0, n, BLOCK):
        cupy.cublas.syrk(
            "T", x[start : start + BLOCK] - mean, out=total, alpha=1.0, beta=1.0
        )
    return cupy.linalg.eigh(total, "U")[0][::-1][: min(k, d)] / (n - 1)
