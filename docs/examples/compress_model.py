"""Compress distilgpt2's weights to a low rank, guided by the inputs that they get.

A plain SVD keeps what is large in a weight matrix. Weighing it by the inputs' second
moments keeps what is large in the layer's outputs, as SVD-LLM does. The text is the Python
language reference, which ships with Python.
"""

import copy
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anypca import IncrementalPCA, svd
from anypca.torch import record

NAME, LAYERS, RANK = "distilbert/distilgpt2", "*.mlp.c_*", 512

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME)
text = " ".join(" ".join(topics.values()).split())
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False)
*batches, unseen = tokens.input_ids[0, : 80 * 128].reshape(5, 16, 128)


def perplexity(model) -> float:
    return model(unseen, labels=unseen).loss.exp().item()


with record(model, LAYERS, IncrementalPCA(center=False), at="input") as fits:
    for batch in batches:
        model.transformer(batch)

plain, aware = copy.deepcopy(model), copy.deepcopy(model)
for name, inputs in fits.items():
    weight = model.get_submodule(name).weight  # GPT-2 computes inputs @ weight
    root = torch.linalg.cholesky(inputs.moments().covariance).T.float()
    for compressed, matrix in ((plain, weight), (aware, root @ weight)):
        kept = svd(matrix, RANK).Vh
        compressed.get_submodule(name).weight.copy_(weight @ kept.T @ kept)

whole, by_weights, by_inputs = map(perplexity, (model, plain, aware))
print(f"Perplexity on unseen text, with {len(fits)} matrices at rank {RANK}")
print(f"  not compressed    {whole:5.1f}")
print(f"  activation-aware  {by_inputs:5.1f}")
print(f"  plain SVD         {by_weights:5.1f}")
assert by_inputs < 1.1 * whole < by_weights
