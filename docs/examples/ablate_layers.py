"""Fit a PCA to every block of distilgpt2, resume it, and ablate a direction.

The text is the Python language reference, which ships with Python.
"""

import re
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anypca import IncrementalPCA
from anypca.torch import record

NAME = "distilbert/distilgpt2"

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
text = " ".join(" ".join(topics.values()).split())
sentences = sorted({s for s in re.split(r"(?<=\.) ", text) if 80 < len(s) < 140})
*batches, unseen = (
    tokenizer(sentences[start::50], padding=True, return_tensors="pt")
    for start in range(7)
)
blocks = [f"transformer.h.{i}" for i in range(model.config.n_layer)]


def feed(fits, batches) -> None:
    for batch in batches:
        fits.sample_weight = batch.attention_mask  # padding has weight 0
        model.transformer(**batch)


def loss() -> float:
    """Return the cross-entropy of the next token, on sentences that no fit has seen."""
    labels = unseen.input_ids.masked_fill(unseen.attention_mask == 0, -100)
    return model(**unseen, labels=labels).loss.item()


def ablated_loss(block: str, direction, keep_mean: bool) -> float:
    def hook(module, inputs, output):
        return direction.residual(output, keep_mean=keep_mean)

    with model.get_submodule(block).register_forward_hook(hook):
        return loss()


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/half.pt"
    with record(model, blocks, IncrementalPCA(8)) as whole:
        feed(whole, batches[:3])
        torch.save({name: whole[name].state_dict() for name in blocks}, path)
        feed(whole, batches[3:])  # only to check the resumed fits against

    with record(model, blocks, IncrementalPCA(8)) as fits:
        for name, state in torch.load(path).items():
            fits[name].load_state_dict(state)
        feed(fits, batches[3:])

tokens = sum(batch.attention_mask.sum().item() for batch in batches)
print(f"Explained variance ratio of PC1, PC2 and PC3, on {tokens:,} tokens")
for name in blocks:
    print(f"  {name}", *(f"{r:7.2%}" for r in fits[name].explained_variance_ratio_[:3]))
    assert fits[name].n_samples_seen_ == tokens
difference = max(
    (fits[name].components_ - whole[name].components_).abs().max() for name in blocks
)
print(f"Resumed and uninterrupted components differ by {difference:.0e}")
assert difference < 1e-5

block, intact = blocks[2], loss()
print(f"Loss on unseen sentences: {intact:.3f}. After ablation in {block}:")
for component in (0, 1):
    direction = fits[block].select([component])
    kept, lost = (ablated_loss(block, direction, keep) for keep in (True, False))
    print(f"  PC{component + 1}: {kept:.3f} with keep_mean, {lost:.3f} without")
    assert intact < kept < lost
