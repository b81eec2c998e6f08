"""Split products: accurate float32 products under TF32, for cards with slow float64.

TF32 rounds each factor to 11 bits, and tensor cores truncate as they add. Neither changes
a product of small integers. So each column is scaled and split into whole numbers, whose
products add up exactly, and fractions, whose products are too small for their rounding to
matter. The method is that of K. Ozaki et al., Numerical Algorithms 59, 2012.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .library import Array
from .random import noise
from .spec import ArraySpec
from .sums import PANEL, RUN, add_up, inner, triangular

# Work of fewer multiplications than this is quicker in float64, even where that is slow.
LEAST_WORK = 2**26

# A *run* is a group of rows that share one scale. In a run, each column is scaled to a norm
# of at most `_LENGTH` and entries of at most `_PEAK`. The limits are 2¹² for exact sums and
# 2¹¹ for TF32, and the difference leaves room for the dither.
_LENGTH, _PEAK = 3800.0, 2040.0
# Dither adds up to about this much to each scaled entry.
_DITHER, _DITHER_SEED = 3.0, 0xD17E2
# An extra column records each row's dither, times this factor. Its norm is then close to
# the norms of the other columns.
_RECORD = _LENGTH / RUN**0.5
# TF32 represents a fraction exactly if it is a multiple of this step.
_TF32_STEP = 2.0**-12
# TF32's rounding errors in the fractions average out if the data has at least `_MANY_ROWS`
# rows, and at least `_MANY_ROWS_EACH` rows for each column.
_MANY_ROWS, _MANY_ROWS_EACH = 2**19, 128
# Tensor cores are fastest if the rows are a multiple of this many entries long.
_ALIGNMENT = 4
_NARROWEST_TILE = 128
# The bytes that a run needs for each of its entries, and for each entry of its product.
_ENTRY_BYTES, _PRODUCT_BYTES = 16, 24
# With very wide rows, one run and the running sums need `_WIDE_RUN_BYTES` for each entry of
# the d × d product. They may use up to `_MEMORY_SHARE` of the card's memory.
_WIDE_RUN_BYTES, _MEMORY_SHARE = 64, 1 / 4


@dataclass(frozen=True, kw_only=True)
class Method:
    """How to split. Each method's `eps` was measured, and the tests check it."""

    eps: float  # the epsilon of a float type whose products are about as accurate
    run: int = RUN  # rows that share one scale, and one float32 sum
    # Split fractions into a part exact in TF32, and the rest.
    splits_fractions: bool = False

    def block_rows(self, d: int, room: float) -> int:
        """Return the number of rows for which `scatter` needs about `room` bytes."""
        run = (
            self.run * d * _ENTRY_BYTES
            + (_PRODUCT_BYTES + 4 * self.run / PANEL) * d * d
        )
        return self.run * max(1, round(room / run))


def pays(spec: ArraySpec, multiplications: float) -> bool:
    """Say whether split products should replace float64 for this many multiplications."""
    usable = spec.bits == 32 and spec.hardware.slow_float64
    return usable and multiplications >= LEAST_WORK and spec.matmul_type() != "half"


def pays_for_covariance(spec: ArraySpec, n: float, d: int) -> bool:
    fits = _WIDE_RUN_BYTES * d * d <= _MEMORY_SHARE * spec.hardware.memory
    return fits and pays(spec, n * d * d)


def method_for(spec: ArraySpec, n: int, d: int) -> Method:
    if spec.matmul_type() == "float32":
        return Method(eps=2.0**-36)
    if n >= max(_MANY_ROWS, _MANY_ROWS_EACH * d):
        return Method(eps=2.0**-34)
    # Shorter sums lose less to truncation.
    return Method(eps=2.0**-36, run=RUN // 2, splits_fractions=True)


def scatter(
    spec: ArraySpec, blocks: Iterable[tuple[Array, Array]], d: int, how: Method
) -> list[Array]:
    """Sum `z.mT @ z` and `r.mT @ z` in float64, over blocks `(z, r)` of d columns."""
    # Equal entries would all be rounded the same way, so their errors would add up. Each
    # row therefore gets *dither*: a random multiple of one vector. A last column records
    # the multiple, so that the dither can be subtracted from the product.
    width = _ALIGNMENT * math.ceil((d + 2) / _ALIGNMENT)
    amounts = noise(spec, _DITHER_SEED, slice(0, RUN), 1) / 3**0.5
    gains = _DITHER + noise(spec, _DITHER_SEED + 1, slice(0, width), 1).mT / 2

    def terms(z: Array, r: Array) -> Iterator[tuple[Array]]:
        rows, whole = z.shape[0], z.shape[0] - z.shape[0] % how.run
        for start, stop in ((0, whole), (whole, rows)):
            if length := min(how.run, stop - start):
                spare = spec.zeros(stop - start, width - d - 1)
                y = spec.xp.concat([z[start:stop], r[start:stop], spare], axis=1)
                runs = spec.xp.reshape(y, (-1, length, width))
                yield (_of_runs(spec, runs, amounts[:length], gains, how),)

    (total,) = add_up(spec, (term for block in blocks for term in terms(*block)))
    return [total[:d, :d], total[d : d + 1, :d]]


def _of_runs(
    spec: ArraySpec, y: Array, amounts: Array, gains: Array, how: Method
) -> Array:
    """Sum `y.mT @ y` over a stack of runs. `y` is overwritten; its last column is spare."""
    xp, float64 = spec.xp, spec.accumulation
    # Dividing by the peaks first keeps the squares in range, whatever the units.
    peaks = xp.linalg.vector_norm(y, axis=-2, keepdims=True, ord=math.inf)
    y /= xp.where(peaks > 0, peaks, 1.0)
    lengths = xp.linalg.vector_norm(y, axis=-2, keepdims=True)
    scales = _LENGTH / xp.maximum(lengths, _LENGTH / _PEAK)
    y *= scales
    y += amounts * gains
    y[..., -1:] = amounts * _RECORD

    whole = xp.round(y)
    y -= whole
    product = float64.asarray(_square(spec, whole))
    product += _terms_with_fractions(spec, whole, y, how)

    # Remove the dither: a column minus a multiple of the last column is the original.
    units = (float64.asarray(peaks) / scales)[..., :-1]
    shares = float64.asarray(gains[:, :-1]) / _RECORD
    with_last = (product[:, -1:, :-1] - shares * product[:, -1:, -1:] / 2) * units
    dither = with_last[:, 0, :].mT @ (shares * units)[:, 0, :]
    product = product[:, :-1, :-1]
    product *= units
    product *= units.mT
    return xp.sum(product, axis=0) - (dither + dither.mT)


def _terms_with_fractions(
    spec: ArraySpec, whole: Array, fractions: Array, how: Method
) -> Array:
    if not how.splits_fractions:
        cross = _in_panels(spec, whole, fractions)
        return cross + cross.mT + _square(spec, fractions)
    coarse = spec.xp.round(fractions / _TF32_STEP)
    coarse *= _TF32_STEP
    fractions -= coarse
    cross = _in_panels(spec, whole, coarse) + (whole + coarse).mT @ fractions
    return cross + cross.mT + _square(spec, coarse)


def _in_panels(spec: ArraySpec, a: Array, b: Array) -> Array:
    """Return `a.mT @ b` from short sums, so that a huge row spoils only its own panel."""
    runs, length, width = a.shape
    # A single run may end in a partial panel, or be too wide to multiply all its panels at
    # once.
    if runs == 1:
        return inner(spec, a, b)
    a, b = (spec.xp.reshape(x, (runs, length // PANEL, PANEL, width)) for x in (a, b))
    return spec.xp.sum(a.mT @ b, axis=1)


def _square(spec: ArraySpec, x: Array) -> Array:
    """Return `x.mT @ x` from the upper tiles of about a 4 × 4 grid: 5/8 of the work."""
    tile = max(_NARROWEST_TILE, x.shape[-1] // 5)
    return triangular(spec, x, tile, lambda a, b: a.mT @ b)


def addmm(spec: ArraySpec, z: Array, matrix: Array, bias: Array | None) -> Array:
    """Return `z @ matrix + bias` about as accurately as float32 would without TF32."""
    z_high, matrix_high = (spec.tf32_part(spec.detach(x)) for x in (z, matrix))
    # Written this way, the gradients for both `z` and `matrix` are complete.
    y = spec.addmm(z, matrix - matrix_high, bias)
    y = spec.addmm(z - z_high, matrix_high, y)
    return spec.addmm(z_high, matrix_high, y)
