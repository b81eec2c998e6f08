"""Row weights, checked."""

import math
from typing import Any, NamedTuple

from .._backends import HOST, Array, ArraySpec, as_array, library_of
from .._errors import check_total


class Weights(NamedTuple):
    total: float  # of the weights as given
    mass: float  # of the weights scaled so that the largest is 1
    n_nonzero: int
    given: Array | None = None  # (n, 1); None if all rows count once
    sqrt: Array | None = None  # (n, 1), of the scaled weights
    heaviest: int = 0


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
        return Weights(0.0, 0.0, 0)
    w = xp.reshape(spec.asarray(library_of(given).detach(given)), (-1, 1))
    w = spec.rows(w, 0, n)  # whole on every shard
    nonzero = xp.count_nonzero(w, axis=0)[0]  # with no axis, older NumPy gives an int
    facts = xp.min(w), xp.max(w), xp.sum(w), xp.argmax(w), nonzero
    joined = xp.stack([spec.asarray(fact) for fact in facts])
    least, most, total, *counts = HOST.asarray(joined).tolist()
    heaviest, n_nonzero = map(int, counts if n * spec.eps < 1 else facts[3:])
    if not 0 <= least <= most < math.inf:
        raise ValueError(
            f"{name} holds {least if least < 0 else most}. Weights count rows, "
            "so each must be finite and not negative."
        )
    if most == 0:
        return Weights(0.0, 0.0, 0, w, w)
    check_total(total)
    return Weights(total, total / most, n_nonzero, w, xp.sqrt(w / most), heaviest)
