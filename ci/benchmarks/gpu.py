"""One case on a CUDA card: every kernel beside the peers. `ci/gpu.sh` runs them all."""

import argparse
import sys
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import data
import gpu_kernels
import harness
import numpy as np
import routes
import torch
from harness import Call
from races import Rows

from anypca import PCA, IncrementalPCA, pca
from anypca import svd as anypca_svd

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))
from real_spectra import SPECTRA, variances_of  # noqa: E402

DEVICE = "cuda"
PROMISE = 1e-4  # every case has float32 or half input


def falling(*shape: int) -> torch.Tensor:
    """Return what `data.falling` does, made on the device."""
    *stack, n, d = shape
    rank = min(n, d)
    basis = torch.linalg.qr(torch.randn(d, rank, device=DEVICE))[0].T
    basis *= torch.arange(1, rank + 1, device=DEVICE)[:, None] ** -0.5
    x = torch.randn(*stack, n, rank, device=DEVICE) @ basis
    return x.add_(basis.norm(dim=0) * torch.randn(d, device=DEVICE))


def like_real(name: str, n: int, d: int) -> torch.Tensor:
    """Return rows with a real matrix's spectrum, stretched over d features."""
    deviations = torch.tensor(variances_of(name, d) ** 0.5, device=DEVICE).float()
    basis = torch.linalg.qr(torch.randn(d, d, device=DEVICE))[0] * deviations[:, None]
    mean = SPECTRA[name].mean * deviations.square().mean().sqrt()
    return (torch.randn(n, d, device=DEVICE) @ basis).add_(mean)


def variances(x: torch.Tensor, k: int) -> np.ndarray:
    n, d = x.shape[-2:]
    if n >= d:
        parts = x.split(data.STEP, -2)
        mean = sum(part.double().sum(-2, keepdim=True) for part in parts) / n
        scatter = sum((z := part.double() - mean).mT @ z for part in parts)
    else:
        parts = (part.double() for part in x.split(data.STEP, -1))
        scatter = sum((z := p - p.mean(-2, keepdim=True)) @ z.mT for p in parts)
    return (torch.linalg.eigvalsh(scatter).flip(-1)[..., :k] / (n - 1)).cpu().numpy()


def on_cupy(x: torch.Tensor) -> Any:
    import cupy

    return cupy.from_dlpack(x) if x.is_cuda else cupy.asarray(x.numpy())


def fit(x: Any, k: int, path: str | None = None) -> Any:
    with gpu_kernels.forced(path, x) if path else nullcontext():
        return PCA(k).fit(x).explained_variance_


def bare(x: torch.Tensor) -> None:
    x.mT @ x if x.shape[-2] >= x.shape[-1] else x @ x.mT


def by_hand(x: torch.Tensor, k: int) -> torch.Tensor:
    """`torch.cov` and `eigh`, or what takes their place for a wide matrix or a stack."""
    x = x.float()
    n, d = x.shape[-2:]
    if x.ndim == 2 and n >= d:
        return torch.linalg.eigh(torch.cov(x.T))[0].flip(0)[:k]
    z = x - x.mean(-2, keepdim=True)
    scatter = z.mT @ z if n >= d else z @ z.mT
    return torch.linalg.eigh(scatter / (n - 1))[0].flip(-1)[..., :k]


def stream_by_hand(batches: tuple[torch.Tensor, ...], k: int) -> torch.Tensor:
    n, d = sum(map(len, batches)), batches[0].shape[1]
    sums, scatter = torch.zeros(d, device=DEVICE), torch.zeros(d, d, device=DEVICE)
    for batch in batches:
        rows = batch.float()
        sums += rows.sum(0)
        scatter.addmm_(rows.T, rows)
    covariance = (scatter - sums.outer(sums) / n) / (n - 1)
    return torch.linalg.eigh(covariance)[0].flip(0)[:k]


def flashlib(x: torch.Tensor, k: int) -> torch.Tensor:
    from flashlib import PCA

    n = len(x)
    return PCA(k).fit(x.float()).explained_variance_ * n / (n - 1)  # it divides by n


def cuml(name: str, x: torch.Tensor, k: int) -> Any:
    import cuml

    return (
        getattr(cuml, name)(n_components=k).fit(on_cupy(x.float())).explained_variance_
    )


def device_memory(call: Call) -> float:
    """Return what a call adds to torch's pool, and to CuPy's."""
    pools = (
        [sys.modules["cupy"].get_default_memory_pool()] if "cupy" in sys.modules else []
    )
    for pool in pools:
        pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = sum(pool.total_bytes() for pool in pools) + torch.cuda.memory_allocated()
    call()
    return (
        sum(p.total_bytes() for p in pools) + torch.cuda.max_memory_allocated() - before
    )


def on_card(x: torch.Tensor) -> dict[str, Any]:
    """Return how to measure there. The wait is for the whole device, CuPy's work too."""
    card = {"memory": device_memory, "synchronise": torch.cuda.synchronize}
    return {"promise": PROMISE, "starts_cold": True} | (card if x.is_cuda else {})


def race(note: str, x: torch.Tensor, k: int, ours: dict[str, Call]) -> None:
    single = x.float()
    contenders = {"bare float32 product": partial(bare, single)} | ours
    contenders["hand-written"] = partial(by_hand, x, k)
    contenders["torch.pca_lowrank"] = lambda: (
        torch.pca_lowrank(x.float(), q=k)[1] ** 2 / (x.shape[-2] - 1)
    )
    if x.ndim == 2 and find_spec("cuml"):
        contenders["cuML"] = partial(cuml, "PCA", x, k)
    # Between these shapes flashlib decomposes an n × n matrix, which would use up the time.
    n, d = x.shape[-2:]
    if x.ndim == 2 and x.is_cuda and not d < n < 4 * d and find_spec("flashlib"):
        contenders["flashlib"] = partial(flashlib, x, k)
    error = data.worst_error(variances(x, k))
    harness.race(f"{note} {data.label(x, k)}", contenders, error, **on_card(x))


def fits(
    note: str, x: torch.Tensor, k: int, paths: tuple[str, ...], **more: Call
) -> None:
    ours = {"anypca, torch": partial(fit, x, k)}
    ours |= {f"anypca, torch, {path}": partial(fit, x, k, path) for path in paths}
    if x.dtype != torch.bfloat16:  # which CuPy takes only with ml_dtypes
        for path in (None, *paths[:2]):
            name = ", ".join(filter(None, ("anypca, CuPy", path)))
            ours[name] = lambda path=path: fit(on_cupy(x), k, path)
    race(note, x, k, ours | {f"candidate: {name}": call for name, call in more.items()})


def tall(n: int = 2_000_000, d: int = 1_024, k: int = 128) -> None:
    x = falling(n, d)
    split, syrk = (
        partial(gpu_kernels.split_precision, x, k),
        lambda: gpu_kernels.cupy_syrk(on_cupy(x), k),
    )
    fits(
        "Tall",
        x,
        k,
        ("float64", "float32", "portable"),
        split_precision=split,
        syrk=syrk,
    )


def half(n: int = 2_000_000, d: int = 1_024, k: int = 128) -> None:
    for kind in ("bfloat16", "float16"):
        fits(
            kind,
            falling(n, d).to(getattr(torch, kind)),
            k,
            ("tensor cores", "float64", "float32"),
        )


def wide(n: int = 2_000, d: int = 500_000, k: int = 32) -> None:
    fits("Wide", falling(n, d), k, ("float64", "float32", "portable"))


def square(n: int = 20_000, d: int = 8_192, k: int = 50) -> None:
    fits("Square", falling(n, d), k, ())


def narrow(
    n: int = 200_000, widths: tuple[int, ...] = (64, 256, 512), k: int = 16
) -> None:
    """cuSOLVER takes about 5 ms to start, so four CPU threads may decompose sooner."""
    torch.set_num_threads(4)  # flashlib sets this for the whole process in any case
    for d in widths:
        x = falling(n, d)
        ours = {
            "anypca, torch": partial(fit, x, k),
            "anypca, torch, eigh on the CPU": partial(fit, x, k, "eigh on the CPU"),
        }
        race("Narrow", x, k, ours)


# The patch features of some images, the heads of a key-value cache, and image positions.
STACKS = (64, 196, 384, 3), (144, 4_096, 64, 32), (784, 200, 100, 16)


def stack(*shapes: tuple[int, int, int, int]) -> None:
    def fitted(x: Any, k: int, convert: Any = lambda x: x) -> Any:
        return pca(convert(x), k).explained_variance

    for *shape, k in shapes or STACKS:
        x = falling(*shape)
        ours = {
            "anypca, torch": partial(fitted, x, k),
            "anypca, CuPy": partial(fitted, x, k, on_cupy),
        }
        race("Stack", x, k, ours)


def streamed(batches: Any, k: int, convert: Any = lambda x: x) -> Any:
    return IncrementalPCA(k).fit_batches(map(convert, batches)).explained_variance_


def streams(note: str, x: torch.Tensor, k: int, sizes: tuple[int, ...]) -> None:
    error = data.worst_error(variances(x, k))
    for size in sizes:
        batches = x.split(size)
        contenders = {
            "hand-written": partial(stream_by_hand, batches, k),
            "anypca, torch": partial(streamed, batches, k),
            "anypca, torch, all rows in one fit": partial(fit, x, k),
        }
        if x.dtype != torch.bfloat16:
            contenders["anypca, CuPy"] = partial(streamed, batches, k, on_cupy)
        if size == max(sizes) and find_spec("cuml"):
            contenders["cuML"] = partial(cuml, "IncrementalPCA", x, k)
        title = f"{note} {data.label(x, k)}, in batches of {size:,}"
        harness.race(title, contenders, error, **on_card(x))


def stream(n: int = 1_000_000, d: int = 1_024, k: int = 128) -> None:
    streams("Stream", falling(n, d), k, (1_024, 65_536))


def half_stream(n: int = 1_000_000, d: int = 1_024, k: int = 128) -> None:
    streams("bfloat16 stream", falling(n, d).bfloat16(), k, (1_024, 65_536))


def svd(n: int = 8_192, d: int = 2_048, k: int = 128) -> None:
    """The leading singular triplets of a layer's weights."""

    def from_eigh() -> torch.Tensor:
        squares, v = torch.linalg.eigh(x.T @ x)
        values = squares[-k:].sqrt()
        x @ v[:, -k:] / values  # the left vectors, which the others return too
        return values.flip(0)

    x = falling(n, d)
    contenders = {
        "hand-written": from_eigh,
        "anypca, torch": lambda: anypca_svd(x, k).S,
        "anypca, CuPy": lambda: anypca_svd(on_cupy(x), k).S,
        "torch.linalg.svd": lambda: torch.linalg.svd(x, full_matrices=False).S[:k],
        "torch.svd_lowrank": lambda: torch.svd_lowrank(x, q=k)[1],
    }
    right = torch.linalg.eigvalsh(x.double().T @ x.double()).flip(0)[:k].cpu().numpy()
    of_squares = data.worst_error(right)
    title = f"SVD {data.label(x, k)}"
    harness.race(title, contenders, lambda found: of_squares(found**2), **on_card(x))


def all_components(title: str, x: torch.Tensor, paths: tuple[str | None, ...]) -> None:
    """Race fits of every component. Only the variances that are promised are judged."""
    right = variances(x, x.shape[1])
    k = int((right >= 1e-8 * right[0]).sum())

    def fitted(estimator: Any, path: str | None) -> Any:
        with gpu_kernels.forced(path, x) if path else nullcontext():
            return estimator().fit(x).explained_variance_[:k]

    ours = {
        ", ".join(filter(None, ("anypca", estimator.__name__, path))): partial(
            fitted, estimator, path
        )
        for estimator in (PCA, IncrementalPCA)
        for path in paths
    }
    contenders = {"bare float32 product": partial(bare, x)} | ours
    contenders["hand-written"] = partial(by_hand, x, k)
    error = data.worst_error(right[:k])
    harness.race(f"{title} {data.label(x, k)}", contenders, error, **on_card(x))


def spectra(n: int = 500_000, d: int = 1_024) -> None:
    for name in SPECTRA:
        all_components(name.capitalize(), like_real(name, n, d), (None, "consumer"))


def tf32(n: int = 1_000_000, d: int = 1_024, k: int = 128) -> None:
    """With the switch on, a real card shows whether split products keep their digits."""
    rows = {name: like_real(name, n, d) for name in ("image patches", "patch features")}
    torch.backends.cuda.matmul.allow_tf32 = True  # each case has a process of its own
    for name, x in rows.items():
        all_components(f"TF32, {name}", x, (None, "consumer"))
    all_components("TF32, fewer rows", x[: n // 20], (None, "consumer"))
    fitted = PCA(k, whiten=True).fit(x)
    mean, matrix = (
        fitted.mean_,
        fitted.components_.T / fitted.explained_variance_.sqrt(),
    )
    right = (x[: data.STEP].double() - mean) @ matrix.double()

    def as_consumer() -> torch.Tensor:
        with gpu_kernels.forced("consumer", x):
            return fitted.transform(x)

    contenders = {
        "hand-written": lambda: (x - mean) @ matrix,
        "anypca": partial(fitted.transform, x),
        "anypca, consumer": as_consumer,
    }
    harness.race(
        "TF32, whitened scores",
        contenders,
        lambda scores: float(
            (scores[: data.STEP] - right).abs().max() / right.abs().max()
        ),
        **on_card(x),
    )


def embeddings(k: int = 64) -> None:
    if not (path := ROOT / "wheels/embeddings.npy").exists():
        print("Skipped: `ci/gpu.sh --prepare` made no wheels/embeddings.npy.")
        return
    x = torch.from_numpy(np.load(path)).to(DEVICE)
    fits("Sentence embeddings", x, k, ("float64", "float32"))
    fitted = PCA(k).fit(x)
    mean, matrix = fitted.mean_, fitted.components_.T
    right = ((x.double() - mean) @ matrix.double()).cpu().numpy()
    contenders = {
        "hand-written": lambda: (x - mean) @ matrix,
        "anypca, torch": partial(fitted.transform, x),
        "anypca, CuPy": lambda: fitted.transform(on_cupy(x)),
    }
    harness.race(
        "Their transform",
        contenders,
        lambda scores: abs(np.array(scores.tolist()) - right).max() / abs(right).max(),
        **on_card(x),
    )


def every_route(library: str, n: int, small: int) -> None:
    """Run the races of `routes.py`, on rows with the spectra of the real ones."""
    inputs = [Rows(like_real("patch features", small, 384), library, is_large=False)]
    if n:
        inputs += [Rows(like_real("token activations", n, 768), library, is_large=True)]
    harness.SAMPLE_SECONDS /= 4
    routes.report(
        inputs,
        synchronise=on_card(inputs[0].tensor).get("synchronise", int),
        starts_cold=True,
    )


def torch_routes(n: int = 2**18, small: int = 4_096) -> None:
    every_route("torch", n, small)


def cupy_routes(n: int = 2**18, small: int = 4_096) -> None:
    every_route("CuPy", n, small)


def jax_routes(n: int = 2**18, small: int = 4_096) -> None:
    every_route("JAX", n, small)


# Each case, with its sizes in a rehearsal.
CASES = {
    tall: (3000, 160, 8), half: (3000, 160, 8), wide: (160, 3000, 8), square: (900, 800, 4),
    narrow: (3000, (64,), 8), stack: ((12, 40, 48, 3), (12, 90, 16, 4)), svd: (600, 160, 8),
    stream: (3000, 160, 8), half_stream: (3000, 160, 8), spectra: (3000, 160),
    tf32: (3000, 160, 8), embeddings: (),
    torch_routes: (0, 2048), cupy_routes: (0, 2048), jax_routes: (0, 2048),
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[case.__name__ for case in CASES])
    parser.add_argument(
        "--rehearse", action="store_true", help="small, with CuPy on the emulator"
    )
    options = parser.parse_args()
    case = globals()[options.case]
    torch.manual_seed(0)
    harness.ROUNDS, harness.PAUSE = 3, 0.0
    if options.rehearse:
        from stand_ins import cards

        DEVICE, harness.ROUNDS, harness.SAMPLE_SECONDS = "cpu", 1, 0.0
        with (
            cards.torch_as("as-h100"),
            patch("anypca._moments.ladder.HALF_PRODUCT_ENTRIES", 0),
        ):
            case(*CASES[case])
    else:
        case()
    sys.exit(harness.failures(everyone=options.rehearse))
