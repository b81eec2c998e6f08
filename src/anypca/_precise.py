"""A centred product with extra digits, for devices that have no float64.

Splitting each factor into a coarse part and a remainder makes the large product exact
(K. Ozaki et al., Numerical Algorithms 59, 2012). What is left to round is small.
"""

import math

from ._backend import Array, Place
from ._linalg import nonzero, transpose


def difference(x: Array, shift: Array, tail: Array) -> tuple[Array, Array]:
    """Return `x - shift - tail` as a sum of two arrays, by Knuth's two-sum."""
    z = x - shift
    taken = x - z
    return z, (x - (z + taken)) + (taken - shift) - tail


def product(place: Place, z: Array, low: Array, gain: Array, basis: Array) -> Array:
    """Return `((z + low) * gain) @ basis.mT`."""
    exact_gain = _power_of_two(place, gain)
    z, low, basis = z * exact_gain, low * exact_gain, basis * (gain / exact_gain)
    # Products of this many bits still add up exactly in float32's 24.
    bits = (24 - math.ceil(math.log2(z.shape[-1]))) // 2
    coarse, axes = _coarse(place, z, bits), _coarse(place, basis, bits)
    small = coarse @ transpose(place, basis - axes)
    small = small + ((z - coarse) + low) @ transpose(place, basis)
    return coarse @ transpose(place, axes) + small


def _coarse(place: Place, x: Array, bits: int) -> Array:
    """Round each row to a grid of 2**bits steps up to its largest entry."""
    xp = place.xp
    peak = xp.max(xp.abs(x), axis=-1, keepdims=True)
    step = _power_of_two(place, peak * 2.0**-bits)
    return xp.round(x / step) * step


def _power_of_two(place: Place, x: Array) -> Array:
    """Return the power of two at or above `x`, by rounding: `pow` need not be exact."""
    xp = place.xp
    x = nonzero(place, x)
    large = x * 2.0**24
    above = (large + x) - large
    return xp.where(above > 0, above, x)
