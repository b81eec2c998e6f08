"""Long sums and matrix products with little rounding error, for any library."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from .device import Device
from .library import Array

# A *run* of this many rows is summed in float32. The runs are then added in float64.
RUN = 4096
# A *panel* of this many rows shares one float32 accumulator. On discrete data rounding
# errors do not cancel, and one accumulator for a whole run gave an error of 500 eps.
PANEL = 256
# Width of the tiles that let a plain matmul skip half of a symmetric product.
TILE = 256
_MOST_PANEL_ENTRIES = 2**26


class Buffer:
    """One worker's reusable memory. Allocating new pages costs more than a subtraction."""

    _flat: Array = None

    def shaped(self, spec: Device, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape)
        if self._flat is None or self._flat.shape[0] < size:
            self._flat = spec.xp.empty(size, dtype=spec.dtype, device=spec.device)
        return self._flat[:size].reshape(shape)


def add_up(spec: Device, terms: Iterable[Iterable[Array]]) -> list[Array]:
    """Add up tuples of arrays, position by position, and return the sums in float64.

    The first tuple's arrays may be overwritten. A device without float64 uses Kahan
    summation, and only its final sums go to the host.
    """
    terms, spec, widen = iter(terms), spec.accumulation, spec.factorization.asarray
    totals, excess = list(map(spec.asarray, next(terms))), dict[int, Array]()
    for parts in terms:
        for i, term in enumerate(parts):
            if spec.bits == 64:
                totals[i] += term
            else:
                term = term - excess.get(i, 0.0)
                before, totals[i] = totals[i], totals[i] + term
                excess[i] = (totals[i] - before) - term
    totals = list(map(widen, totals))
    return [x - widen(excess[i]) for i, x in enumerate(totals)] if excess else totals


def scatter(spec: Device, blocks: Iterable[tuple[Array, Array]]) -> list[Array]:
    def terms(z: Array, r: Array | None) -> tuple[Array, ...]:
        product = inner(spec, z, z)
        return (product,) if r is None else (product, inner(spec, r, z))

    return add_up(spec, (terms(*block) for block in blocks))


def inner(spec: Device, a: Array, b: Array) -> Array:
    """Return `a.mT @ b`, adding no more than `RUN` rows in float32."""
    rows = a.shape[-2]
    if rows <= RUN or spec.bits == 64:
        return _tiled(spec, a, b)
    whole, widest = rows - rows % RUN, spec.accumulation
    runs = _tiled(spec, *_cut(spec, a, b, slice(0, whole), RUN))
    total = spec.xp.sum(runs, axis=-3, dtype=widest.dtype)
    if whole < rows:
        total += widest.asarray(_tiled(spec, a[..., whole:, :], b[..., whole:, :]))
    return total


def _cut(spec: Device, a: Array, b: Array, span: slice, rows: int) -> list[Array]:
    """Return the rows in `span` of `a` and `b`, as stacks of matrices of `rows` rows."""
    stacks = [
        spec.xp.reshape(x[..., span, :], (*x.shape[:-2], -1, rows, x.shape[-1]))
        for x in ((a,) if a is b else (a, b))
    ]
    return [stacks[0], stacks[-1]]


def _tiled(spec: Device, a: Array, b: Array) -> Array:
    if spec.has_syrk or a is not b:
        return _panelled(spec, a, b)
    return triangular(spec, a, TILE, partial(_panelled, spec))


def triangular(
    spec: Device, z: Array, tile: int, product: Callable[[Array, Array], Array]
) -> Array:
    """Return `z.mT @ z` from its upper tiles, which are about `tile` wide or wider."""
    if z.shape[-1] < 2 * tile:
        return product(z, z)
    xp, half = spec.xp, z.shape[-1] // 2 // 64 * 64
    left, right = z[..., :half], z[..., half:]
    corner = product(left, right)
    top = xp.concat([triangular(spec, left, tile, product), corner], axis=-1)
    bottom = xp.concat([corner.mT, triangular(spec, right, tile, product)], axis=-1)
    return xp.concat([top, bottom], axis=-2)


def _panelled(spec: Device, a: Array, b: Array) -> Array:
    rows, on_host = a.shape[-2], spec.hardware.on_host
    # A CPU's BLAS already sums in panels, unless the matrix is very narrow.
    safe = b.shape[-1] >= 16 or a is not b if on_host else spec.bits == 64
    if rows <= PANEL or safe:
        return a.mT @ b
    whole = rows - rows % PANEL
    entries = math.prod(b.shape[:-2]) * a.shape[-1] * b.shape[-1]
    step = PANEL * max(1, _MOST_PANEL_ENTRIES // entries)
    total = a[..., whole:, :].mT @ b[..., whole:, :]
    for at in range(0, whole, step):
        left, right = _cut(spec, a, b, slice(at, min(at + step, whole)), PANEL)
        total += spec.xp.sum(left.mT @ right, axis=-3)
    return total
