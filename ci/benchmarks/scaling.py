"""What ten times the rows cost a fit."""

from typing import Any

import data
from harness import race

from anypca import PCA


def compare(n: int, d: int, k: int) -> None:
    large = data.falling(10 * n, d)
    inputs = large[:n], large
    errors = {len(x): data.worst_error(data.variances(x, k)) for x in inputs}

    def error(fitted: Any) -> float:
        return errors[fitted.n_samples_](fitted.explained_variance_)

    contenders = {f"{len(x):,} rows": lambda x=x: PCA(k).fit(x) for x in inputs}
    race(f"Ten times the rows, {d} features, k={k}", contenders, error)


def main() -> None:
    compare(1_000_000, 64, 8)
    compare(50_000, 768, 64)
