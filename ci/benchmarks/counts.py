"""What torch would ask of a card, counted on stand-ins. No GPU is needed."""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from stand_ins import budgets, cards

WORK = {
    "Moments of 2,000,000 × 1,024": partial(
        budgets.moments_pass, 2_000_000, 1_024, "float32"
    ),
    "The same in bfloat16": partial(budgets.moments_pass, 2_000_000, 1_024, "bfloat16"),
    "The same on tensor cores": partial(
        budgets.moments_pass, 2_000_000, 1_024, "bfloat16", uncentred=True
    ),
    "Moments of 500,000 × 4,096": partial(
        budgets.moments_pass, 500_000, 4_096, "float32"
    ),
    "A whole fit of 5,000 × 768, k=64": budgets.fit,
    "`transform` of 2,048 × 768 to 64": partial(budgets.transform, 0),
    "The same with a large mean": partial(budgets.transform, 100),
    "The same to 768, with a large mean": partial(budgets.transform, 100, 768),
    "The same to 64, in bfloat16": partial(budgets.transform, 0, kind="bfloat16"),
    "`partial_fit` of 256 × 768": budgets.partial_fit,
    "That batch in bfloat16": partial(budgets.partial_fit, "bfloat16"),
    "`pca` on 64 × 196 × 384, k=3": budgets.stack,
}


def main() -> None:
    print("\n### Counts on an H100, and on an RTX 4090\n")
    print(
        "| Work | Launches | Host reads | Traffic | Extra memory |\n|---|--:|--:|--:|--:|"
    )
    for name, work in WORK.items():
        columns = []
        for card in cards.CARDS:
            with cards.torch_as(card):
                counts, x, *_ = work()
            traffic, peak = (
                f"{counts.traffic / x.nbytes:.1f}",
                f"{counts.peak / x.nbytes:.2f}",
            )
            columns.append(
                (f"{counts.launches:,}", str(len(counts.reads)), traffic, peak)
            )
        cells = (" / ".join(dict.fromkeys(pair)) for pair in zip(*columns, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
