"""A centred product with extra digits, for devices that have no float64.

Splitting each factor into a coarse part and a remainder makes the large product exact
(K. Ozaki et al., Numerical Algorithms 59, 2012). What is left to round is small.
"""

import math

from .._backends import Array, ArraySpec
from .eigen import safe_divisor

_FLOAT32_BITS = 24  # of its significand


def difference(x: Array, shift: Array, shift_lo: Array) -> tuple[Array, Array]:
    """Return `x - shift - shift_lo` as a sum of two arrays, by Knuth's two-sum."""
    z = x - shift
    taken = x - z
    return z, (x - (z + taken)) + (taken - shift) - shift_lo


def product(
    spec: ArraySpec, z: Array, low: Array, factors: Array, basis: Array
) -> Array:
    """Return `((z + low) * factors) @ basis.mT`."""
    exact = _power_of_two(spec, factors)
    z, low, basis = z * exact, low * exact, basis * (factors / exact)
    # Products of this many bits still add up exactly in float32.
    bits = (_FLOAT32_BITS - math.ceil(math.log2(z.shape[-1]))) // 2
    coarse, axes = _coarse(spec, z, bits), _coarse(spec, basis, bits)
    small = coarse @ (basis - axes).mT
    small = small + ((z - coarse) + low) @ basis.mT
    return coarse @ axes.mT + small


def _coarse(spec: ArraySpec, x: Array, bits: int) -> Array:
    """Round each row to a grid of 2**bits steps up to its largest entry."""
    xp = spec.xp
    peak = xp.max(xp.abs(x), axis=-1, keepdims=True)
    step = _power_of_two(spec, peak * 2.0**-bits)
    return xp.round(x / step) * step


def _power_of_two(spec: ArraySpec, x: Array) -> Array:
    """Return the power of two at or above `x`, by rounding: `pow` need not be exact."""
    xp = spec.xp
    x = safe_divisor(spec, x)
    large = x * 2.0**_FLOAT32_BITS
    above = (large + x) - large
    return xp.where(above > 0, above, x)
