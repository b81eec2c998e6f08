"""How finely a float type holds the input. A variance within that rounding is no signal."""

import math
import re
from dataclasses import astuple, dataclass
from functools import cache

from .arrays import type_name
from .portable import Array

# The bits of the exponent and of the fraction. A float8 type has them in its name.
_HALVES = {"float16": (5, 10), "bfloat16": (8, 7)}
# Data in float32 has usually been computed in float32, and carries a few roundings of it.
_FLOAT32_EPS, _FLOAT32_ROUNDINGS = 2.0**-23, 8
# Rounding once to a narrow type adds a variance of 1/48 to 1/12 of (eps x)², and 1/22 on
# average. This share covers about three roundings. In 4,096 rows of language models'
# bfloat16 activations, the smallest real components were about 1.5 times (eps x)².
_NARROW_SHARE = 1 / 8


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The standard deviation that rounding may give a column. It is 0 for exact values."""

    of_spread: float = 0.0  # relative to the column's standard deviation
    of_mean: float = 0.0  # relative to its mean: half of the step between two values
    least: float = 0.0  # half of the step between two subnormal values

    def mixed(self, other: "Precision", share: float) -> "Precision":
        """Return the precision of rows of which this `share` has the `other` one."""
        if other == self:
            return self
        of_spread, of_mean, least = (
            math.sqrt((1 - share) * ours**2 + share * theirs**2)
            for ours, theirs in zip(astuple(self), astuple(other), strict=True)
        )
        return Precision(of_spread=of_spread, of_mean=of_mean, least=least)


EXACT = Precision()


def precision_of(x: Array) -> Precision:
    """Return `EXACT` for float64 too, as no fit is more precise than that."""
    return precision_named(type_name(x))


@cache
def precision_named(name: str) -> Precision:
    if name in ("float32", "complex64"):
        eps = _FLOAT32_EPS
        return Precision(of_spread=_FLOAT32_ROUNDINGS * eps, of_mean=eps / 2)
    if float8 := re.match(r"float8_e(\d)m(\d)", name):
        exponent, fraction = map(int, float8.groups())
    elif name in _HALVES:
        exponent, fraction = _HALVES[name]
    else:
        return EXACT
    eps, tiny = 2.0**-fraction, 2.0 ** (2 - 2 ** (exponent - 1))
    return Precision(
        of_spread=math.sqrt(_NARROW_SHARE) * eps, of_mean=eps / 2, least=tiny * eps / 2
    )
