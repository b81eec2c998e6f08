"""Tables with gaps, and a frame of very many columns."""

from functools import partial

import data
import numpy as np
import pandas as pd
from fit import ours, sklearn
from harness import race
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

from anypca import PCA

K = 5


def holed(n: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of five factors and noise with gaps, and their variances without."""
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((K, 100)) * np.linspace(2, 1, K)[:, None]
    x = rng.standard_normal((n, K)) @ loadings + rng.standard_normal((n, 100))
    return np.where(rng.random(x.shape) < share, np.nan, x), data.variances(x, K)


def em(x: np.ndarray, k: int | None = K) -> np.ndarray:
    return PCA(k, missing="em").fit(x).explained_variance_


def fill_em(x: np.ndarray, k: int = K) -> np.ndarray:
    fitted = StatsmodelsPCA(x, k, standardize=False, missing="fill-em")
    return fitted.eigenvals / (len(x) - 1)


def wide_and_sparse() -> None:
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.1, 0.9, 2_000) + 0.1 * rng.standard_normal((4, 2_000))
    x = rng.binomial(2, frequencies.clip(0.02, 0.98)[np.arange(200) % 4]).astype(float)
    gappy = np.where(rng.random(x.shape) < 0.02, np.nan, x)
    contenders = {
        "anypca": partial(em, gappy, 10),
        "statsmodels, fill-em": partial(fill_em, gappy, 10),
    }
    title = f"Genotypes of four populations, 2% missing, {data.label(x, 10)}"
    race(title, contenders, data.worst_error(data.variances(x, 10)))

    x = sparse.random_array((6_000, 3_000), density=0.01, rng=0).tocsr()
    x = (x * (1 + rng.pareto(2, 3_000))).tocsr()
    gappy = x.copy()
    gappy.data[0] = np.nan
    contenders = {
        "anypca, complete": partial(em, x, 10),
        "anypca, one value missing": partial(em, gappy, 10),
    }
    right = data.variances(x.toarray(), 10)
    race(f"Sparse {data.label(x, 10)}", contenders, data.worst_error(right))


def main() -> None:
    wide_and_sparse()
    for share in (0.2, 0.6):
        x, right = holed(5_000, share)
        contenders = {
            "anypca": partial(em, x),
            "statsmodels, fill-em": partial(fill_em, x),
        }
        race(
            f"{share:.0%} missing, {data.label(x, K)}",
            contenders,
            data.worst_error(right),
        )

    x, right = holed(2_000, 0.2)
    contenders = {f"anypca, k={k}": lambda k=k: em(x, k)[:K] for k in (K, 2 * K)}
    race("Components past the rank, 20% missing", contenders, data.worst_error(right))

    table = load_breast_cancer().data
    one_gap = table.copy()
    one_gap[0, -1] = np.nan
    contenders = {
        "anypca, complete": lambda: PCA().fit(table).explained_variance_,
        "anypca, one value missing": partial(em, one_gap, None),
    }
    race("Breast cancer", contenders, data.worst_error(data.variances(table, 30)))

    def error(x: np.ndarray, right: np.ndarray) -> float:
        return data.worst_error(right)(em(x))

    contenders = {
        f"anypca, {n:,} rows": partial(error, *holed(n, 0.2)) for n in (20_000, 200_000)
    }
    race("Ten times the rows, 20% missing", contenders, float)

    counts = np.random.default_rng(0).poisson(np.exp(8 * data.falling(100, 20_000)))
    frame = pd.DataFrame(counts).add_prefix("gene")
    contenders = {
        "anypca": partial(ours, frame, K),
        "scikit-learn": partial(sklearn, frame, K),
    }
    title = f"A frame of counts, {data.label(counts, K)}"
    race(title, contenders, data.worst_error(data.variances(counts, K)))
