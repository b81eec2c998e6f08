"""Subtract a mean from rows, accurately even if the mean is far above the spread."""

from collections.abc import Callable
from dataclasses import dataclass

from .._backends import Array, ArraySpec, Buffer, noise, spec_of

# `dithered` moves a shift by up to about this fraction of its column's spread. That changes
# a product by far more than a long sum rounds it, and a mean square by next to nothing.
_DITHER, _DITHER_SEED = 2.0**-9, 0xD17E_C3
# The shared errors of fewer columns than this stay within the usual estimate.
DITHERED_COLUMNS = 16


@dataclass(frozen=True, kw_only=True)
class Centring:
    """The map (x - shift - shift_lo) * inv_scale; the last two may be left out."""

    shift: Array
    shift_lo: Array | None = None  # the part of the mean that `shift` cannot hold
    inv_scale: Array | None = None

    def converted(self, convert: Callable[[Array], Array]) -> "Centring":
        return Centring(
            shift=convert(self.shift),
            shift_lo=None if self.shift_lo is None else convert(self.shift_lo),
            inv_scale=None if self.inv_scale is None else convert(self.inv_scale),
        )


def centre(
    spec: ArraySpec, x: Array, by: Centring, buffer: Buffer | None = None
) -> Array:
    z = spec.subtract(x, by.shift[..., None, :], buffer)
    if by.shift_lo is not None:
        z -= by.shift_lo[..., None, :]
    if by.inv_scale is not None:
        z *= by.inv_scale[..., None, :]
    return z


def dithered(spec: ArraySpec, shift: Array, spread: Array) -> Array:
    """Move each column's shift a little, by a random amount of its own.

    Columns that hold the same few values, as in a factorial design, would otherwise share
    their rounding errors. Those would add up as d does, and not as √d.
    """
    if shift.shape[-1] < DITHERED_COLUMNS:
        return shift
    amounts = noise(spec, _DITHER_SEED, slice(0, shift.shape[-1]), 1)[:, 0]
    return shift + _DITHER * spread * amounts


def split_mean(bits: int, origin: Array, offset: Array) -> tuple[Array, Array]:
    """Round the mean `origin + offset` to a float type; return it and the remainder."""
    float64 = spec_of(origin)
    mean = origin + offset
    if bits < float64.bits:
        mean = float64.single.asarray(mean)
    return mean, (origin - float64.asarray(mean)) + offset


def centring_on(
    spec: ArraySpec, origin: Array, offset: Array, inv_scale: Array | None = None
) -> Centring:
    """Return in `spec` the centring on the float64 mean `origin + offset`."""
    shift, shift_lo = split_mean(spec.bits, origin, offset)
    centring = Centring(shift=shift, shift_lo=shift_lo, inv_scale=inv_scale)
    return centring.converted(spec.asarray)


def inverse_power_of_two(spec: ArraySpec, sizes: Array) -> Array:
    """Return in float64 the exact factors that take columns of these sizes to about 1."""
    float64 = spec.factorization
    xp, sizes = float64.xp, float64.asarray(sizes)
    sizes = xp.where(sizes > 0, xp.clip(sizes, spec.tiny, 1 / spec.tiny), 1.0)
    return 2.0 ** -xp.floor(xp.log2(sizes))
