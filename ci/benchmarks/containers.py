"""Each container, against its own quickest conversion to an array and the same call."""

import tempfile
from functools import partial
from pathlib import Path

import anndata
import datasets
import matrices
import numpy as np
import pyarrow as pa
import torch
from data import worst_error
from harness import measure
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.utils import rnn

from anypca import PCA

K = 64


def containers(x: np.ndarray, folder: Path) -> dict[str, tuple]:
    """Return each container of the rows, with a function that converts it."""
    n, d = x.shape
    tensor, order = torch.from_numpy(x), np.random.default_rng(0).permutation(n)
    cuts = np.sort(order[: n // 100])  # sequences of 100 rows on average
    sequences = [
        part.clone() for part in tensor.tensor_split(cuts.tolist()) if len(part)
    ]
    save_file({"x": tensor}, path := folder / "rows.safetensors")
    vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), d)
    table = pa.Table.from_batches(pa.table({"x": vectors}).to_batches(1000))
    data_set = datasets.Dataset(table)
    shuffled = data_set.select(order)
    numbers = pa.record_batch({f"x{i}": column for i, column in enumerate(x.T)})

    def formatted(column: datasets.Column) -> np.ndarray:
        return column.source.with_format("numpy")["x"][:]

    return {
        "A list of rows": ([row.clone() for row in tensor], torch.stack),
        "A list of sequences": (sequences, torch.cat),
        "The same, in bfloat16": ([part.bfloat16() for part in sequences], torch.cat),
        "A jagged tensor": (
            torch.nested.nested_tensor(sequences, layout=torch.jagged),
            lambda jagged: jagged.values(),
        ),
        "A packed sequence": (rnn.pack_sequence(sequences, False), lambda p: p.data),
        "A record batch": (numbers, lambda batch: batch.to_tensor().to_numpy()),
        "A `datasets` column": (data_set["x"], formatted),
        "The same, shuffled": (shuffled["x"], formatted),
        "The same, in torch": (data_set.with_format("torch")["x"], lambda c: c[:]),
        "A safetensors slice": (safe_open(path, "pt").get_slice("x"), lambda s: s[:]),
        "The same, in NumPy": (safe_open(path, "np").get_slice("x"), lambda s: s[:]),
        "An AnnData": (anndata.AnnData(x), lambda cells: cells.X),
    }


def converted(call, convert, container):
    return call(convert(container))


def main() -> None:
    x = matrices.load("token_activations")
    fitted = PCA(K).fit(x)

    def fit(rows):
        return np.asarray(PCA(K).fit(rows).explained_variance_)

    def transform(rows) -> None:
        fitted.transform(rows)

    print(f"\n### {len(x):,} × {x.shape[1]} activations, {K} components\n")
    print("| Container | `fit` | Error | `transform` | Extra MB of `fit`, both ways |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (container, convert) in containers(x, Path(folder)).items():
            rows = torch.as_tensor(convert(container)).double()
            right = np.linalg.eigvalsh(rows.T.cov().numpy())[: -K - 1 : -1]
            (ours, theirs), (applied, by_hand) = (
                measure(
                    {
                        "anypca": partial(call, container),
                        "converted": partial(converted, call, convert, container),
                    },
                    worst_error(right),
                ).values()
                for call in (fit, transform)
            )
            print(
                f"| {name} | {theirs.seconds / ours.seconds:.2f} | {ours.error:.0e} "
                f"| {by_hand.seconds / applied.seconds:.2f} "
                f"| {ours.memory / 1e6:.0f}, {theirs.memory / 1e6:.0f} |",
                flush=True,
            )
