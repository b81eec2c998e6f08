"""Row weights, checked."""

import math
from dataclasses import dataclass
from typing import Any

from .._backends import HOST, Array, ArraySpec, as_array, library_of
from .._errors import check_total


@dataclass(frozen=True, kw_only=True)
class RowCounts:
    """Three ways to count weighted rows. Without weights they are equal."""

    weight: float  # the sum of the weights
    nonzero: int  # the rows that have any weight
    effective: float  # the effective sample size, (Σw)² / Σw²

    @classmethod
    def unweighted(cls, n: int) -> "RowCounts":
        return cls(weight=float(n), nonzero=n, effective=float(n))

    def __add__(self, other: "RowCounts") -> "RowCounts":
        weight, nonzero = self.weight + other.weight, self.nonzero + other.nonzero
        p, q = self.weight / weight, other.weight / weight
        effective = 1 / (p * p / self.effective + q * q / other.effective)
        return RowCounts(weight=weight, nonzero=nonzero, effective=effective)


@dataclass(frozen=True, kw_only=True)
class Weights:
    counts: RowCounts
    mass: float  # the sum of the weights, once scaled so that the largest is 1
    given: Array | None = None  # (n, 1); None if all rows count once
    sqrt: Array | None = None  # (n, 1), of the scaled weights
    heaviest: int = 0  # the index of the row with the largest weight

    @classmethod
    def equal(cls, n: int) -> "Weights":
        return cls(counts=RowCounts.unweighted(n), mass=float(n))

    @property
    def largest(self) -> float:
        return self.counts.weight / self.mass


def check_shape(given: Array, shape: tuple[int, ...], name: str) -> None:
    if tuple(given.shape) != shape:
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, but the samples have shape "
            f"{shape}. Give one value per sample."
        )


def checked_weights(
    spec: ArraySpec, sample_weight: Any, shape: tuple[int, ...], name: str
) -> Weights:
    """Return weights that have the shape of the sample axes."""
    given, xp, n = as_array(sample_weight, name), spec.xp, math.prod(shape)
    check_shape(given, shape, name)
    if not n:
        return Weights.equal(0)
    w = xp.reshape(spec.asarray(library_of(given).detach(given)), (-1, 1))
    w = spec.rows(w, 0, n)  # replicate the weights on every shard
    nonzero = xp.count_nonzero(w, axis=0)[0]  # with no axis, older NumPy gives an int
    largest, heaviest = xp.max(w), xp.argmax(w)
    with spec.exact():  # bad weights are refused below, and need no warning here
        scaled = w / largest
        facts = xp.min(w), largest, xp.sum(w), xp.sum(scaled**2), heaviest, nonzero
    joined = xp.stack([spec.asarray(fact) for fact in facts])  # for one transfer
    least, most, total, squares, *integers = HOST.asarray(joined).tolist()
    if n * spec.eps >= 1:  # the float type may have rounded these two integers
        integers = [heaviest, nonzero]
    heaviest, nonzero = map(int, integers)
    if not 0 <= least <= most < math.inf:
        raise ValueError(
            f"{name} holds {least if least < 0 else most}. A weight says how many times "
            "a row counts, so each must be finite and not negative."
        )
    if most == 0:
        return Weights(counts=RowCounts.unweighted(0), mass=0.0, given=w, sqrt=w)
    check_total(total)
    mass = total / most
    counts = RowCounts(weight=total, nonzero=nonzero, effective=mass * mass / squares)
    return Weights(
        counts=counts, mass=mass, given=w, sqrt=xp.sqrt(scaled), heaviest=heaviest
    )
