"""Upper quantiles of the χ² and F distributions, good to about seven digits."""

import math
from collections.abc import Callable

from .._backends import HOST, Array

xp = HOST.xp


def chi_squared(alpha: float, freedom: float) -> float:
    half = freedom / 2
    return freedom * _upper(alpha, lambda t: half * (t - xp.expm1(t)), half**-0.5)


def fisher(alpha: float, top: float, bottom: float) -> float:
    def log_density(t: Array) -> Array:
        return top / 2 * t - (top + bottom) / 2 * xp.logaddexp(0, t + shift)

    shift = math.log(top / bottom)
    return _upper(alpha, log_density, math.sqrt(2 / top + 2 / bottom))


def _upper(alpha: float, log_density: Callable[[Array], Array], width: float) -> float:
    """Integrate the density of log x, which peaks at 0, on a grid dense around it."""
    edges = width * xp.sinh(xp.linspace(7, -7, 2**16 + 1))
    with xp.errstate(all="ignore"):
        logs = log_density((edges[1:] + edges[:-1]) / 2)
        tail = xp.cumsum(xp.exp(logs - logs.max()) * -xp.diff(edges))
        return float(xp.exp(xp.interp(alpha * tail[-1], tail, edges[1:])))
