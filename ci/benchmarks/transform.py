"""`transform` beside scikit-learn's, on the same components."""

from functools import partial
from typing import Any

import data
import numpy as np
import torch
from harness import race
from sklearn.decomposition import PCA as SklearnPCA

from anypca import PCA


def compare(n: int, d: int, k: int) -> None:
    x = data.falling(n, d)
    ours, theirs = PCA(k).fit(x), SklearnPCA(k).fit(x)
    theirs.components_, theirs.mean_ = ours.components_, ours.mean_
    right = (x[:10_000].astype(np.float64) - ours.mean_) @ ours.components_.T

    def error(scores: Any) -> float:
        return float(abs(np.asarray(scores[:10_000]) - right).max() / abs(right).max())

    contenders = {
        "anypca": partial(ours.transform, x),
        "anypca, torch tensor": partial(ours.transform, torch.from_numpy(x)),
        "scikit-learn": partial(theirs.transform, x),
    }
    race(f"Transform {data.label(x, k)}", contenders, error)


def main() -> None:
    compare(1_000_000, 64, 8)
    compare(100_000, 768, 64)
