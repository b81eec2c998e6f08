"""Every public call by every route, beside another way to do it. The worst come first."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import harness
import torch
from harness import Result
from races import Race, Rows, races


class Line(NamedTuple):
    race: Race
    library: str
    ours: Result
    other: Result

    @property
    def ratio(self) -> float:
        return self.ours.seconds / self.other.seconds

    def __str__(self) -> str:
        race = self.race
        errors = (self.ours.error, self.other.error)[: 1 + race.is_alike]
        cells = (
            race.title,
            self.library,
            race.against,
            f"{self.ours.seconds * 1e3:.3g}",
            f"{self.ratio:.2f}",
            "; ".join("" if error is None else f"{error:.0e}" for error in errors),
        )
        return f"| {' | '.join(cells)} |"


def lines(inputs: Sequence[Rows], **how: Any) -> Iterator[Line]:
    for rows in inputs:
        for race in races(rows):
            name = f"{race.title}, {rows.library}"
            if not all(word in name for word in harness.ONLY):
                continue
            ours = f"anypca: {name}"
            found = harness.measure(
                {ours: race.ours, name: race.other},
                race.error,
                memory=lambda _: 0,
                promise=race.promise,
                **how,
            )
            if len(found) == 2:
                yield Line(race, rows.library, found[ours], found[name])


def report(inputs: Sequence[Rows], **how: Any) -> None:
    """Print a line for each race that has ended, also after an interruption."""
    done: list[Line] = []
    try:
        done.extend(lines(inputs, **how))
    finally:
        print("\n### Routes\n")
        print("| Work | Library | The other way | ms | Time ratio | Errors |")
        print("|---|---|---|--:|--:|--:|")
        print(*sorted(done, key=lambda line: -line.ratio), sep="\n")


def main() -> None:
    import matrices

    small = matrices.load("patch features")[:4_096]
    large = matrices.load("token activations")
    each = itertools.product(("torch", "NumPy", "JAX"), (small, large))
    report([Rows(torch.from_numpy(x), name, x is large) for name, x in each])
