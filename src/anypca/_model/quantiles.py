"""The χ² and F distributions on a grid, good to about seven digits."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._backends import HOST, Array

xp = HOST.xp


class Law(NamedTuple):
    logs: Array  # the logarithms of the grid's values, in descending order
    tail: Array  # the probability of exceeding each value

    def upper(self, alpha: float) -> float:
        return float(xp.exp(xp.interp(alpha, self.tail, self.logs)))


def chi_squared(freedom: float) -> Law:
    half = freedom / 2
    logs, tail = _integrated(lambda t: half * (t - xp.expm1(t)), half**-0.5)
    return Law(logs + math.log(freedom), tail)


def fisher(top: float, bottom: float) -> Law:
    def log_density(t: Array) -> Array:
        return top / 2 * t - (top + bottom) / 2 * xp.logaddexp(0, t + shift)

    shift = math.log(top / bottom)
    return _integrated(log_density, math.sqrt(2 / top + 2 / bottom))


def upper_of_product(
    alpha: float,
    a: Law,
    of_a: Callable[[Array], Array],
    b: Law,
    of_b: Callable[[Array], Array],
) -> float:
    """Return the upper `alpha` quantile of `of_a(A) * of_b(B)`.

    A and B are independent, with the distributions `a` and `b`. Both functions must
    increase.
    """
    with xp.errstate(all="ignore"):
        first, second = of_a(xp.exp(a.logs[::-1])), of_b(xp.exp(b.logs[32::64]))
        shares, low, high = xp.diff(b.tail[63::64], prepend=0), -50.0, 50.0
        for _ in range(50):
            middle = (low + high) / 2
            tail = shares @ xp.interp(math.exp(middle) / second, first, a.tail[::-1])
            low, high = (middle, high) if tail > alpha else (low, middle)
    return math.exp(high)


def _integrated(log_density: Callable[[Array], Array], width: float) -> Law:
    """Integrate the density of log x, which peaks at 0, on a grid dense around it."""
    edges = width * xp.sinh(xp.linspace(7, -7, 2**16 + 1))
    with xp.errstate(all="ignore"):
        logs = log_density((edges[1:] + edges[:-1]) / 2)
        tail = xp.cumsum(xp.exp(logs - logs.max()) * -xp.diff(edges))
    return Law(edges[1:], tail / tail[-1])
