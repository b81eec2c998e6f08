"""Every head, position and layer of a real model, beside hand-written float32 torch."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import data
import harness
import torch
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from anypca import PCA, IncrementalPCA, stats, svd
from anypca.torch import PCALayer, record

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOLLM, RESNET = "HuggingFaceTB/SmolLM2-135M", "microsoft/resnet-50"
OURS, BY_HAND = "anypca", "by hand"


def tokens(name: str, batches: int, texts: int, length: int) -> Tensor:
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False)
    return ids.input_ids[0, : batches * texts * length].reshape(batches, texts, length)


def crops(name: str, count: int, size: int) -> Tensor:
    photo = torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 64 - 2
    corners = zip(
        *(torch.randint(n - size, (count,)) for n in photo.shape[1:]), strict=True
    )
    return torch.stack([photo[:, y : y + size, x : x + size] for y, x in corners])


def relative_to(right: Tensor) -> Callable[[Tensor], float]:
    return lambda found: float((found - right).abs().max() / right.abs().max())


@cache
def keys() -> list[Tensor]:
    """Return batches of GPT-2's keys, of shape (text, 144 heads, token, 64)."""
    model = AutoModel.from_pretrained(GPT2)
    caches = (model(batch).past_key_values for batch in tokens(GPT2, 8, 8, 128))
    return [torch.cat([layer.keys for layer in each.layers], 1) for each in caches]


def heads(k: int = 16) -> None:
    streamed(keys(), k)
    streamed([text for batch in keys() for text in batch.split(1)], k)
    streamed([batch.bfloat16() for batch in keys()], k)


def streamed(batches: list[Tensor], k: int) -> None:
    def ours() -> Tensor:
        stream = IncrementalPCA(k, stack_axis=1, feature_axis=-1)
        return stream.fit_batches(batches).explained_variance_

    def by_hand(dtype: torch.dtype) -> Tensor:
        n, sums, scatter = 0, 0, 0
        for batch in batches:
            rows = batch.to(dtype).transpose(0, 1).flatten(1, 2)
            n, sums = n + rows.shape[1], sums + rows.sum(1, keepdim=True)
            scatter = scatter + rows.mT @ rows
        covariance = (scatter - sums.mT * sums / n) / (n - 1)
        return torch.linalg.eigh(covariance)[0].flip(-1)[:, :k]

    harness.race(
        f"144 heads of 64 features, 8,192 tokens in {len(batches)} batches of "
        f"{batches[0].dtype}, k={k}",
        {BY_HAND: partial(by_hand, torch.float32), OURS: ours},
        data.worst_error(by_hand(torch.float64).numpy()),
        promise=1e-4,
    )


def decoding(k: int = 16) -> None:
    fitted = PCA(k, stack_axis=1, feature_axis=-1).fit(keys()[0])
    layer, mean = PCALayer.from_pca(fitted), fitted.mean_[:, None]
    matrix = fitted.components_.mT.contiguous()
    for texts in (1, 8):
        step = keys()[1][:texts, :, 5:6].contiguous()
        harness.race(
            f"One decoding step of {texts} text(s) through 144 heads, k={k}",
            {BY_HAND: lambda x=step: (x - mean) @ matrix, OURS: partial(layer, step)},
            relative_to((step.double() - mean) @ matrix.double()),
        )


def padim(eps: float = 0.01) -> None:
    model, channels = AutoModel.from_pretrained(RESNET), torch.randperm(512)[:100]
    each = (
        model(x, output_hidden_states=True)
        for x in crops("china.jpg", 300, 224).split(20)
    )
    maps = torch.cat([out.hidden_states[2][:, channels] for out in each])
    train, test = maps[:200], maps[200:]

    def ours() -> Tensor:
        fitted = PCA(whiten=True, whiten_eps=eps, stack_axis=(2, 3)).fit(train)
        return fitted.transform(test).square().sum(1)

    def by_hand(dtype: torch.dtype) -> Tensor:
        x, y = (
            v.to(dtype).flatten(2).permute(2, 0, 1).contiguous() for v in (train, test)
        )
        z = x - (mean := x.mean(1, keepdim=True))
        values, vectors = torch.linalg.eigh(z.mT @ z / (len(train) - 1))
        scores = (y - mean) @ vectors / (values[:, None] + eps).sqrt()
        return scores.square().sum(-1).T.reshape(-1, 28, 28)

    harness.race(
        "PaDiM: 784 positions of 100 features, fit of 200 images and scores of 100",
        {BY_HAND: partial(by_hand, torch.float32), OURS: ours},
        relative_to(by_hand(torch.float64)),
    )


def linear_inputs() -> None:
    """Time the hooks alone, by replaying the inputs that a real pass has given them."""
    model = AutoModel.from_pretrained(SMOLLM, dtype=torch.float32)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    calls: list[tuple[nn.Module, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers.values():
            note = layer.register_forward_pre_hook(lambda m, x: calls.append((m, *x)))
            hooks.enter_context(note)
        for batch in tokens(SMOLLM, 4, 8, 256):
            model(batch)
    for layer in layers.values():
        layer.forward = lambda x: x
    last = next(reversed(layers))

    def replay() -> None:
        for layer, x in calls:
            layer(x)

    def ours(**options: Any) -> Tensor:
        with record(model, nn.Linear, IncrementalPCA(**options), at="input") as fits:
            replay()
        for fit in fits.values():
            fit.moments()
        return fits[last].moments().covariance

    def by_hand(dtype: torch.dtype) -> Tensor:
        sums: dict[str, list[Any]] = {name: [0, 0, 0] for name in layers}

        def add(totals: list[Any], _: Any, args: Any) -> None:
            x = args[0].flatten(0, 1).to(dtype)
            for i, term in enumerate((len(x), x.sum(0), x.T @ x)):
                totals[i] += term

        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(
                    layer.register_forward_pre_hook(partial(add, sums[name]))
                )
            replay()
        for n, x, xx in sums.values():
            covariance = (xx - x.outer(x) / n) / (n - 1)
        return covariance

    right = by_hand(torch.float64)
    # An inverse, as SVD-LLM takes, depends on the smallest variances.
    worst = data.worst_error(torch.linalg.eigvalsh(right).numpy())
    harness.race(
        f"The input moments of SmolLM2's {len(layers)} Linear layers, on 8,192 tokens",
        {
            BY_HAND: partial(by_hand, torch.float32),
            "by hand in float64": partial(by_hand, torch.float64),
            OURS: ours,
            "the same, with compute_dtype='float32'": partial(
                ours, compute_dtype="float32"
            ),
        },
        lambda found: worst(torch.linalg.eigvalsh(found.double())),
    )


def fid() -> None:
    model = AutoModel.from_pretrained(RESNET)
    sets = [
        [model(x).pooler_output.flatten(1) for x in crops(name, 5_000, 64).split(250)]
        for name in ("china.jpg", "flower.jpg")
    ]

    def ours() -> float:
        return stats.frechet_distance(*(IncrementalPCA().fit_batches(x) for x in sets))

    def moments(batches: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        n, sums, scatter = 0, 0, 0
        for batch in batches:
            x = batch.to(dtype)
            n, sums, scatter = n + len(x), sums + x.sum(0), scatter + x.T @ x
        return sums / n, (scatter - sums.outer(sums) / n) / (n - 1)

    def by_hand(dtype: torch.dtype, symmetric: bool) -> float:
        (m, a), (n, b) = (moments(batches, dtype) for batches in sets)
        if symmetric:
            values, vectors = torch.linalg.eigh(a)
            root = vectors * values.clamp(min=0).sqrt()
            cross = torch.linalg.eigvalsh(root.T @ b @ root).clamp(min=0).sqrt().sum()
        else:
            cross = torch.linalg.eigvals(a @ b).sqrt().real.sum()
        return float((m - n).square().sum() + a.trace() + b.trace() - 2 * cross)

    right = by_hand(torch.float64, True)
    harness.race(
        "FID of two sets of 5,000 images at 2,048 features",
        {
            "by hand, with eigvals": partial(by_hand, torch.float32, False),
            "by hand, with eigh": partial(by_hand, torch.float32, True),
            OURS: ours,
        },
        lambda found: abs(found / right - 1),
    )


def gradient(k: int = 128) -> None:
    model = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    optimiser, steps = torch.optim.SGD(model.parameters(), 1e-3), []
    with torch.enable_grad():
        for batch in tokens(DISTILGPT2, 2, 16, 128):
            optimiser.zero_grad()
            model(batch, labels=batch).loss.backward()
            steps.append(model.transformer.h[3].mlp.c_fc.weight.grad.clone())
            optimiser.step()
    before, now = svd(steps[0], k, tol=0.01), steps[1]
    most = torch.linalg.svdvals(now.double())[:k].square().sum()
    harness.race(
        f"SVD of a gradient, {data.label(now, k)}; the error is in the kept squared norm",
        {
            "torch.svd_lowrank": lambda: torch.svd_lowrank(now, k)[1],
            "anypca, tol=0.01, from the last step's": lambda: (
                svd(now, k, init=before, tol=0.01).S
            ),
            "anypca, tol=0.01": lambda: svd(now, k, tol=0.01).S,
            "anypca, exact": lambda: svd(now, k).S,
        },
        lambda found: abs(float(1 - found.double().square().sum() / most)),
        promise=0.01,
    )


def main() -> None:
    with torch.no_grad():
        for job in (heads, decoding, padim, linear_inputs, fid, gradient):
            if not harness.ONLY or job.__name__ in harness.ONLY:
                torch.manual_seed(0)
                job()
