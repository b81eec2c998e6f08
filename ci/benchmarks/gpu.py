"""`PCA.fit` on CuPy and torch CUDA arrays, beside the GPU peers."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import cupy
import data
import torch
from harness import Call, race

from anypca import PCA

os.environ["SCIPY_ARRAY_API"] = (
    "1"  # scikit-learn's dispatch needs it before SciPy loads
)

SHAPES = ((2_000_000, 1_024, 128), (20_000, 8_192, 50))


def falling(n: int, d: int) -> torch.Tensor:
    """Return what `data.falling` does, made on the device."""
    basis = torch.linalg.qr(torch.randn(d, d, device="cuda"))[0]
    basis *= torch.arange(1, d + 1, device="cuda")[:, None] ** -0.5
    x = torch.randn(n, d, device="cuda") @ basis
    return x.add_(basis.norm(dim=0) * torch.randn(d, device="cuda"))


def variances(x: torch.Tensor, k: int) -> Any:
    parts = x.split(data.STEP)
    mean = sum(part.double().sum(0) for part in parts) / len(x)
    scatter = sum((z := part.double() - mean).T @ z for part in parts)
    return (torch.linalg.eigvalsh(scatter).flip(0)[:k] / (len(x) - 1)).cpu().numpy()


def fit(estimator: Callable[..., Any], x: Any, k: int, **options: Any) -> Any:
    return estimator(n_components=k, **options).fit(x).explained_variance_


def dispatched(x: Any, k: int, **options: Any) -> Any:
    from sklearn import config_context, decomposition

    with config_context(array_api_dispatch=True):
        return fit(decomposition.PCA, x, k, **options)


def bare(x: Any) -> None:
    x.T @ x


def device_memory(call: Call) -> float:
    """Return what a call adds to both libraries' pools."""
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = pool.total_bytes() + torch.cuda.memory_allocated()
    call()
    return pool.total_bytes() + torch.cuda.max_memory_allocated() - before


def compare(n: int, d: int, k: int) -> None:
    x = falling(n, d)
    contenders: dict[str, Call] = {}
    randomized = {"svd_solver": "randomized", "power_iteration_normalizer": "QR"}
    for name, array in (("torch", x), ("CuPy", cupy.from_dlpack(x))):
        peer = partial(dispatched, array, k)
        contenders |= {
            f"anypca, {name}": partial(fit, PCA, array, k),
            f"bare product, {name}": partial(bare, array),
            f"scikit-learn, exact, {name}": partial(peer, svd_solver="covariance_eigh"),
            f"scikit-learn, randomized, {name}": partial(peer, **randomized),
        }
    contenders |= {
        "torch.pca_lowrank": lambda: torch.pca_lowrank(x, q=k)[1] ** 2 / (n - 1),
        "torch.cov, eigh": lambda: torch.linalg.eigh(torch.cov(x.T))[0].flip(0)[:k],
    }
    if find_spec("cuml"):
        import cuml

        contenders["cuML"] = partial(fit, cuml.PCA, cupy.from_dlpack(x), k)
    race(
        f"Fit {data.label(x, k)} on {torch.cuda.get_device_name()}",
        contenders,
        data.worst_error(variances(x, k)),
        memory=device_memory,
        synchronise=torch.cuda.synchronize,  # waits for the whole device, CuPy too
    )


def main() -> None:
    torch.manual_seed(0)
    for shape in SHAPES:
        compare(*shape)
