"""Compress distilgpt2's key-value cache, with one PCA for each head's keys or values.

The text is the Python language reference, which ships with Python.
"""

from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anypca import IncrementalPCA
from anypca.torch import PCALayer, record

NAME, HEADS, WIDTH, KEPT = "distilbert/distilgpt2", 12, 64, 32

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME)
text = " ".join(" ".join(topics.values()).split())
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False)
*batches, unseen = tokens.input_ids[0, : 80 * 128].reshape(5, 16, 128)


def cached(output: torch.Tensor) -> torch.Tensor:
    """View the keys and values, after the queries, as (text, token, 24, 64)."""
    return output[..., HEADS * WIDTH :].unflatten(-1, (2 * HEADS, WIDTH))


def through(layer: PCALayer, module, inputs, output) -> None:
    scores = layer(cached(output))  # these are what a cache would hold
    cached(output).copy_(layer.inverse(scores))


def perplexity(layers: dict[str, PCALayer]) -> float:
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = partial(through, layer)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        return model(unseen, labels=unseen).loss.exp().item()


def layers_of(estimator: IncrementalPCA) -> dict[str, PCALayer]:
    with record(model, "*.c_attn", estimator, select=cached) as fits:
        for batch in batches:
            model.transformer(batch)
    return {name: PCALayer.from_pca(fit) for name, fit in fits.items()}


whole = perplexity({})
per_head = perplexity(layers_of(IncrementalPCA(KEPT, stack_axis=2)))
pooled = perplexity(layers_of(IncrementalPCA(KEPT)))
print(f"Perplexity on unseen text, with {KEPT} of each head's {WIDTH} dimensions")
print(f"  not compressed          {whole:5.1f}")
print(f"  one fit for each head   {per_head:5.1f}")
print(f"  one fit for each block  {pooled:5.1f}")
assert whole < per_head < 0.7 * pooled
