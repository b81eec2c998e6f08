"""Cut sentence embeddings from 384 dimensions to 64, and ship the cut inside the model.

The text is the Python language reference, which ships with Python.
"""

import argparse
import importlib
import re
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from anypca import IncrementalPCA
from anypca.torch import PCALayer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(nn.Module):
    """Averages a transformer's tokens into one unit vector, then applies `head`."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.transformer = AutoModel.from_pretrained(NAME)
        self.head = head

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        hidden = self.transformer(**tokens).last_hidden_state
        total = (hidden * tokens["attention_mask"][..., None]).sum(1)
        return self.head(nn.functional.normalize(total))


def encode(encoder: Encoder, sentences: list[str]) -> Iterator[Tensor]:
    for start in range(0, len(sentences), 64):
        batch = sentences[start : start + 64]
        yield encoder(
            tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        )


def surviving(full: Tensor, cut: Tensor) -> float:
    """Return the share of each row's ten nearest neighbours that the cut keeps."""
    a, b = (
        torch.cdist(x, x).fill_diagonal_(torch.inf).topk(10, largest=False).indices
        for x in (full, cut)
    )
    return (a[:, :, None] == b[:, None, :]).any(2).float().mean().item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--on", default="torch", help="the library that fits: cupy, dpnp, ..."
)
parser.add_argument("--save", help="write all the embeddings to this .npy file")
options = parser.parse_args()
library = importlib.import_module(options.on)

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)
text = " ".join(" ".join(topics.values()).split())
sentences = sorted({s for s in re.split(r"(?<=\.) ", text) if 40 < len(s) < 300})
seen, unseen = sentences[::2], sentences[1::2]

encoder = Encoder(nn.Identity())
batches = list(encode(encoder, seen))
stream = IncrementalPCA(64).fit_batches(library.asarray(x.numpy()) for x in batches)
share = float(stream.explained_variance_ratio_.sum())
print(f"64 components hold {share:.0%} of the variance of {len(seen):,} sentences")
full = torch.cat(list(encode(encoder, unseen)))
scores = stream.transform(library.asarray(full.numpy()))
print(f"Fitted and projected by {options.on}, on {scores.device}")
if options.save:
    np.save(options.save, torch.cat([*batches, full]))

# The state_dict carries the fit, so whoever loads it needs only an empty layer.
encoder.head = PCALayer.from_pca(stream)
shipped = Encoder(PCALayer(384, 64))
shipped.load_state_dict(encoder.state_dict())
cut = torch.cat(list(encode(shipped, unseen)))
torch.testing.assert_close(
    cut, torch.from_numpy(np.from_dlpack(scores, device="cpu").copy())
)

print(f"Nearest neighbours that survive, among {len(unseen):,} other sentences:")
print(f"  64 components         {surviving(full, cut):.0%}")
print(f"  first 64 dimensions   {surviving(full, full[:, :64]):.0%}")
for power in (0.25, 0.5):
    stream.set_params(whiten=True, whiten_power=power)
    whitened = PCALayer.from_pca(stream)(full)
    print(f"  whitened, power {power:<5} {surviving(full, whitened):.0%}")
