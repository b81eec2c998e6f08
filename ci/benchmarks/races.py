"""The work that `routes.py` times: each public call, and another way to get its result."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import by_hand
import numpy as np
import torch
from harness import Call

from anypca import PCA, IncrementalPCA, Projection, pca, svd
from anypca.torch import BatchWhitening, PCALayer, record

HAND = "by hand"
# The promise for float32 input, and the share of the first variance down to which it holds.
PROMISE, COVERED = 1e-4, 1e-8


@dataclass(frozen=True)
class Race:
    title: str
    against: str
    ours: Call
    other: Call
    error: Callable[[Any], float]  # of what either call returns
    promise: float = PROMISE
    is_alike: bool = True  # the other call has the same right answer


@dataclass(frozen=True)
class Rows:
    """A float32 matrix, and the library in which it is given to the calls."""

    tensor: torch.Tensor
    library: str
    is_large: bool

    def given(self, x: torch.Tensor | None = None) -> Any:
        """Return the matrix, or another tensor, in the library and on the same device."""
        x = self.tensor if x is None else x
        if self.library == "CuPy":
            import cupy

            return cupy.from_dlpack(x) if x.is_cuda else cupy.asarray(x.numpy())
        if self.library == "JAX":
            import jax

            return jax.numpy.from_dlpack(x.contiguous())
        return x.numpy() if self.library == "NumPy" else x

    def timed(self, call: Callable[..., Any], *arguments: Any) -> Call:
        """Return a call that waits for its result, as JAX would not."""
        if self.library != "JAX":
            return partial(call, *arguments)
        import jax

        return lambda: jax.block_until_ready(call(*arguments))

    def head(self, *shape: int) -> torch.Tensor:
        """Return a matrix or a stack from the first rows, and from their first features."""
        *lead, d = shape
        rows = self.tensor[: int(np.prod(lead))]
        while len(rows) < np.prod(lead):  # the next features stand in for more rows
            rows = torch.cat([rows, rows.roll(-d, 1)])[: int(np.prod(lead))]
        return rows[:, :d].reshape(shape).contiguous()


def size(x: Any) -> str:
    return " × ".join(f"{side:,}" for side in x.shape)


def count(k: int | None) -> str:
    return f"k={k}" if k else "all components"


def on_host(found: Any) -> np.ndarray:
    """Return a result in float64. Of a tuple, only the first item is judged."""
    found = found[0] if isinstance(found, tuple) else found
    if isinstance(found, torch.Tensor):
        found = found.detach().double().cpu()
    return np.asarray(found.get() if hasattr(found, "get") else found, np.float64)


def of_variances(exact: Call) -> Callable[[Any], float]:
    """Judge the variances that the promise covers. `exact` is called only if need be."""
    right = functools.cache(lambda: on_host(exact()))

    def error(found: Any) -> float:
        covered = right() >= COVERED * right()[..., :1]
        return float(abs(on_host(found)[covered] / right()[covered] - 1).max())

    return error


def of_rows(x: torch.Tensor, k: int | None) -> Callable[[Any], float]:
    return of_variances(lambda: by_hand.variances(x.double(), k))


def of_entries(exact: Call) -> Callable[[Any], float]:
    """Judge the first rows of an array, against its largest entry there."""
    right = functools.cache(lambda: on_host(exact()[:1000]))
    return lambda found: float(
        abs(on_host(found[:1000]) - right()).max() / abs(right()).max()
    )


def fit(x: Any, k: Any, **options: Any) -> Any:
    return PCA(k, **options).fit(x).explained_variance_


def function(x: Any, k: int | None) -> tuple[Any, Any]:
    found = pca(x, k)
    return found.explained_variance, found.scores


def squares(x: Any, k: int) -> tuple[Any, Any]:
    found = svd(x, k)
    return found.S**2, found.U


def streamed(batches: Any, k: int | None) -> Any:
    stream = IncrementalPCA(k)
    for batch in batches:
        stream.partial_fit(batch)
    return stream.explained_variance_


def fits(rows: Rows) -> Iterator[Race]:
    x, tensor, timed = rows.given(), rows.tensor, rows.timed
    for k in (8, 64, None):
        ours, other = timed(fit, x, k), timed(by_hand.variances, x, k)
        yield Race(
            f"`fit`, {size(x)}, {count(k)}", HAND, ours, other, of_rows(tensor, k)
        )
    ours, other = timed(function, x, 8), timed(by_hand.pca, x, 8)
    yield Race(f"`pca`, {size(x)}, k=8", HAND, ours, other, of_rows(tensor, 8))
    ours, other = timed(squares, x, 16), timed(by_hand.svd, x, 16)
    error = of_variances(lambda: by_hand.svd(tensor.double(), 16))
    yield Race(f"`svd`, {size(x)}, k=16", HAND, ours, other, error)


def transforms(rows: Rows) -> Iterator[Race]:
    x, timed = rows.given(), rows.timed
    fitted = PCA(64).fit(x)
    mean, matrix = fitted.mean_, fitted.components_.T
    error = of_entries(
        lambda: (on_host(x[:1000]) - on_host(mean)) @ on_host(fitted.components_).T
    )
    calls = {
        "`transform`": fitted.transform,
        "`Projection`": fitted.to_projection().transform,
    }
    if rows.library == "torch":
        calls["`PCALayer`"] = PCALayer.from_pca(fitted)
    for name, call in calls.items():
        ours, other = timed(call, x), timed(lambda: (x - mean) @ matrix)
        yield Race(f"{name}, {size(x)}, k=64", HAND, ours, other, error)


def streams(rows: Rows) -> Iterator[Race]:
    x, tensor, timed = rows.given(), rows.tensor, rows.timed
    for length, k in ((32, 64), (1_024, 64), (4_096, 64), (1_024, None)):
        if len(x) > 2_000 * length:
            continue
        batches = [rows.given(batch) for batch in tensor.split(length)]
        title = f"A stream of {size(x)}, in batches of {length:,}, {count(k)}"
        ours, error = timed(streamed, batches, k), of_rows(tensor, k)
        yield Race(title, "`PCA.fit`", ours, timed(fit, x, k), error)
        if (length, k) == (1_024, 64):
            yield Race(title, HAND, ours, timed(by_hand.stream, batches, k), error)
            if rows.library == "torch" and find_spec("torchdr"):
                yield Race(title, "TorchDR", ours, partial(torchdr, batches, k), error)


def torchdr(batches: list[torch.Tensor], k: int) -> torch.Tensor:
    from torchdr import ExactIncrementalPCA

    n = sum(map(len, batches))
    fitted = ExactIncrementalPCA(k).fit(batches)
    return fitted.explained_variance_ * n / (n - 1)  # it divides by n


def halves(rows: Rows) -> Iterator[Race]:
    for kind in ("bfloat16", "float16") if rows.library == "torch" else ():
        half = rows.tensor.to(getattr(torch, kind))
        single, against = half.float(), "the same in float32"
        title, error = f"{kind} {size(half)}, k=64", of_rows(single, 64)
        ours, other = partial(fit, half, 64), partial(fit, single, 64)
        yield Race(f"`fit`, {title}", against, ours, other, error)
        ours, other = (partial(streamed, x.split(1_024), 64) for x in (half, single))
        yield Race(f"A stream of {title}", against, ours, other, error)


def hooks(rows: Rows) -> Iterator[Race]:
    def recorded() -> torch.Tensor:
        with record(model, "0", IncrementalPCA(64)) as found:
            for batch in batches:
                model(batch)
        return found["0"].explained_variance_

    if rows.library == "torch":
        model, x = torch.nn.Sequential(torch.nn.Identity()), rows.tensor
        batches = [part.view(-1, 128, x.shape[1]) for part in x.split(2_048)]
        other = partial(by_hand.stream, x.split(2_048), 64)
        yield Race(f"`record`, {size(x)}, k=64", HAND, recorded, other, of_rows(x, 64))


def files(rows: Rows) -> Iterator[Race]:
    if rows.library != "NumPy":
        return
    import dask.array
    import h5py

    x, error = rows.given(), of_rows(rows.tensor, 64)
    chunks, title = dask.array.from_array(x, (4_096, -1)), f"{size(x)}, k=64"
    ours, other = partial(fit, chunks, 64), partial(fit, x, 64)
    yield Race(f"A Dask array of {title}", "`PCA.fit` in memory", ours, other, error)
    with tempfile.TemporaryDirectory() as at, h5py.File(Path(at) / "x", "w") as file:
        stored = file.create_dataset("x", data=x)
        ours, other = partial(fit, stored, 64), lambda: fit(stored[:], 64)
        yield Race(f"An HDF5 file of {title}", "reading it first", ours, other, error)


def slope(call: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Any:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(call(x).pow(4).sum(), x)[0]


def gradients(rows: Rows) -> Iterator[Race]:
    if rows.library != "torch":
        return
    for x in (rows.tensor,) if rows.is_large else (rows.tensor, rows.head(64, 32)):
        ours = partial(slope, lambda x: pca(x, 8).scores, x)
        other = partial(slope, lambda x: by_hand.pca(x, 8)[1])
        title = f"`pca` forward and backward, {size(x)}, k=8"
        error = of_entries(partial(other, x.double()))
        yield Race(title, HAND, ours, partial(other, x), error)
    weight = torch.nn.Parameter(rows.tensor[:3_072])
    ours, other = partial(squares, weight, 16), partial(squares, weight.detach(), 16)
    error = of_variances(lambda: by_hand.svd(weight.detach().double(), 16))
    title = f"`svd` of a parameter, {size(weight)}, k=16"
    yield Race(title, "the same, detached", ours, other, error)

    x = rows.head(4_096, 256) if rows.is_large else rows.head(256, 64)
    layer = BatchWhitening(x.shape[1]).to(x.device)
    other = partial(slope, partial(by_hand.whitened, eps=1e-5))
    title = f"`BatchWhitening` forward and backward, {size(x)}"
    error = of_entries(partial(other, x.double()))
    yield Race(title, HAND, partial(slope, layer, x), partial(other, x), error)


def compiled(rows: Rows) -> Iterator[Race]:
    if rows.library == "JAX":
        import jax

        x = rows.head(50_000, 384) if rows.is_large else rows.tensor
        ours, other = (
            rows.timed(jax.jit(partial(call, k=8)), rows.given(x))
            for call in (function, by_hand.pca)
        )
        yield Race(f"`jax.jit(pca)`, {size(x)}, k=8", HAND, ours, other, of_rows(x, 8))


def stacks(rows: Rows) -> Iterator[Race]:
    large = (96, 512, 64, 16), (64, 196, 384, 3), (784, 200, 100, 16)
    for *shape, k in large if rows.is_large else ((768, 64, 32, 8), (20_000, 24, 3, 3)):
        x = rows.head(*shape)
        ours, other = (rows.timed(f, rows.given(x), k) for f in (function, by_hand.pca))
        yield Race(f"`pca`, {size(x)}, k={k}", HAND, ours, other, of_rows(x, k))
    if rows.is_large:
        x = rows.given(rows.head(784, 200, 100))
        whitening = Projection.from_data(x, None, whiten="zca", whiten_eps=0.01)
        (matrix, bias), image = whitening.affine(), x[:, :1, :]
        ours = rows.timed(whitening.transform, image)
        other = rows.timed(lambda: image @ matrix + bias)
        error = of_entries(lambda: on_host(image) @ on_host(matrix) + on_host(bias))
        title = f"One image through a ZCA stack of {size(matrix)}"
        yield Race(title, "its `affine()`", ours, other, error)


def ranks(rows: Rows) -> Iterator[Race]:
    """Ask for as many directions as a product of thin factors has, and for more."""
    x = rows.tensor[:2_048, :16] @ rows.tensor[-16:]
    if rows.is_large:
        x = rows.tensor[:4_096, :16] @ rows.tensor[-4_096:, :16].T
    exact = functools.cache(lambda: on_host(by_hand.svd(x.double(), 15)))
    for k in (16, 32):
        ours, other = (rows.timed(squares, rows.given(x), each) for each in (k, 15))

        def error(found: Any) -> float:
            return of_variances(exact)(found[0][:15])

        yield Race(f"`svd` at rank 16, {size(x)}, k={k}", "k=15", ours, other, error)


def cliffs(rows: Rows) -> Iterator[Race]:
    """Give a fit what might slow it down, beside the plain fit of the same size."""
    tensor, d = rows.tensor, rows.tensor.shape[1]
    noise = torch.randn_like(tensor)
    kinds = {
        "a flat spectrum": noise,
        "tied variances": torch.linalg.qr(noise - noise.mean(0))[0].contiguous(),
        "rank 16": tensor[:, :16] @ tensor[:16],
        "repeated columns": tensor[:, : d // 8].repeat(1, 8),
        "a large mean": tensor + 1_000,
        "Fortran order": tensor.T.contiguous().T,
        "every other column": tensor.repeat_interleave(2, 1)[:, ::2],
    }
    plain = rows.timed(fit, rows.given(), 64)

    def race(kind: str, ours: Call, x: torch.Tensor) -> Race:
        title = f"`fit` with {kind}, {size(x)}, k=64"
        return Race(title, "a plain `fit`", ours, plain, of_rows(x, 64), is_alike=False)

    for kind, x in kinds.items():
        yield race(kind, rows.timed(fit, rows.given(x), 64), x)
    x, ones = rows.given(), rows.given(torch.ones_like(tensor[:, 0]))
    weighted = lambda: PCA(64).fit(x, sample_weight=ones).explained_variance_  # noqa: E731
    yield race("sample weights", rows.timed(weighted), tensor)
    ours, other = (
        rows.timed(partial(fit, x, 16, svd_solver="krylov", tol=tol))
        for tol in (1e-2, 0)
    )
    title = f"Krylov with tol=0.01, {size(x)}, k=16"
    yield Race(title, "tol=0", ours, other, of_rows(tensor, 16), promise=1e-2)


def beside_sklearn(rows: Rows) -> Iterator[Race]:
    if rows.library != "NumPy":
        return
    from sklearn import decomposition

    def whitened(estimator: Any) -> np.ndarray:
        fitted = estimator(None, whiten=True)
        with warnings.catch_warnings(action="ignore"):  # of a direction of no variance
            fitted.fit_transform(rows.given())
        return fitted.explained_variance_

    def in_turn(estimator: Any) -> np.ndarray:
        stream = estimator(64)
        for batch in wide.numpy().reshape(-1, 256, wide.shape[1]):
            stream.partial_fit(batch).transform(batch)
        return stream.explained_variance_

    ours, other = partial(whitened, PCA), partial(whitened, decomposition.PCA)
    title = f"`fit_transform`, {size(rows.tensor)}, all components whitened"
    yield Race(title, "scikit-learn", ours, other, of_rows(rows.tensor, None))
    d = 3_072 if rows.is_large else 384
    wide = rows.tensor.reshape(-1, d)[:2_560]
    ours, other = (
        partial(in_turn, each)
        for each in (IncrementalPCA, decomposition.IncrementalPCA)
    )
    title = f"`partial_fit` then `transform`, {size(wide)}, in batches of 256, k=64"
    yield Race(title, "scikit-learn", ours, other, of_rows(wide, 64))


def few_sparse_columns(rows: Rows) -> Iterator[Race]:
    if rows.library != "NumPy" or not rows.is_large:
        return
    from scipy import sparse

    x = sparse.random_array((10_000, 15_000), density=0.03, dtype="f4", rng=0).tocsr()
    x = (x * np.random.default_rng(0).pareto(2, 15_000).astype("f4")).tocsr()
    weights = np.arange(15_000) % 15 == 0
    kept = torch.from_numpy(x[:, weights].toarray())
    ours = partial(fit, x, 50, feature_weight=weights)
    title = f"A `feature_weight` that keeps 1,000 columns of sparse {size(x)}, k=50"
    other = partial(lambda: fit(x[:, weights], 50))
    yield Race(title, "fitting those columns", ours, other, of_rows(kept, 50))


def races(rows: Rows) -> Iterator[Race]:
    kinds = fits, transforms, halves, streams, hooks, gradients, compiled, stacks, ranks
    for kind in (*kinds, cliffs, files, beside_sklearn, few_sparse_columns):
        yield from kind(rows)
