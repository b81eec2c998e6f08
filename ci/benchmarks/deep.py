"""Stacks of small PCAs, the layer, and half precision."""

from functools import partial

import data
import numpy as np
import torch
from fit import lowrank, ours, sklearn
from harness import race

from anypca import PCA, pca
from anypca.torch import BatchWhitening, PCALayer


def stack() -> None:
    x, k = np.stack([data.falling(196, 384, seed) for seed in range(256)]), 3
    tensor = torch.from_numpy(x)
    contenders = {
        "anypca.pca": lambda: pca(x, k).explained_variance,
        "anypca.pca, torch tensor": lambda: pca(tensor, k).explained_variance,
        "scikit-learn, in a loop": lambda: np.stack([sklearn(one, k) for one in x]),
        "torch.pca_lowrank": partial(lowrank, tensor, k),
    }
    right = np.stack([data.variances(one, k) for one in x])
    race(f"Stack {data.label(x, k)}", contenders, data.worst_error(right))


def normals() -> None:
    """Fit the neighbourhoods of a point cloud: many matrices, each of them tiny."""
    x = data.noise(60_000 * 24, 3).reshape(60_000, 24, 3)

    def by_hand(x: np.ndarray) -> np.ndarray:
        z = x - x.mean(axis=1, keepdims=True)
        values, vectors = np.linalg.eigh(z.mT @ z / (x.shape[1] - 1))
        z @ vectors[..., ::-1]  # the scores, which `pca` returns too
        return values[:, ::-1]

    contenders = {
        "anypca": lambda: pca(x, 3).explained_variance,
        "batched eigh by hand": lambda: by_hand(x),
    }
    race(
        f"Stack {data.label(x, 3)}",
        contenders,
        data.worst_error(by_hand(x.astype("f8"))),
    )


def layer(k: int) -> None:
    x = torch.from_numpy(data.falling(4_096, 768))
    fitted = PCA(k).fit(x)
    module = PCALayer.from_pca(fitted)
    right = (x.double() - fitted.mean_.double()) @ fitted.components_.double().T
    contenders = {
        "nn.Linear": partial(module.to_linear().requires_grad_(False), x),
        "PCALayer": partial(module, x),
    }
    race(
        f"Layer {data.label(x, k)}",
        contenders,
        lambda scores: float((scores - right).abs().max() / right.abs().max()),
    )


def whitening() -> None:
    x = torch.from_numpy(data.falling(4_096, 256)).requires_grad_()
    module, pull = BatchWhitening(256), torch.randn(x.shape)

    def by_hand(x: torch.Tensor) -> torch.Tensor:
        values, vectors = torch.linalg.eigh(torch.cov(x.T, correction=0))
        return (x - x.mean(0)) @ (vectors * (values + 1e-5).rsqrt() @ vectors.T)

    def slope(function, x: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(function(x), x, pull.to(x.dtype))[0]

    right = slope(by_hand, x.double())
    contenders = {
        "cov and eigh, by hand": partial(slope, by_hand, x),
        "anypca BatchWhitening": partial(slope, module, x),
    }
    race(
        "Whitening 4,096 × 256, forward and backward",
        contenders,
        lambda found: float((found - right).abs().max() / right.abs().max()),
    )


def half() -> None:
    x, k = torch.from_numpy(data.falling(100_000, 768)).bfloat16(), 64
    contenders = {
        "anypca": partial(ours, x, k),
        "scikit-learn, widened first": lambda: sklearn(x.float().numpy(), k),
    }
    title = f"bfloat16 {data.label(x, k)} ({x.nbytes / 1e6:.0f} MB)"
    race(title, contenders, data.worst_error(data.variances(x.float(), k)))


def main() -> None:
    torch.manual_seed(0)
    stack()
    normals()
    layer(64)
    layer(768)
    whitening()
    half()
