"""Long products and sums that keep their digits."""

import math
from typing import Any

from .place import Array, Place

# Rows added up in the input's precision before float64 takes over.
RUN = 4096
# Rows that share one accumulator. Rounding does not cancel on discrete data, where a
# whole run in one was 500 eps off.
PANEL = 256
# Width of the tiles that let a plain matmul skip half of a symmetric product.
TILE = 256
_MOST_PANEL_ENTRIES = 2**26


def gram(place: Place, z: Array) -> Array:
    """Return `z.mT @ z`, adding no more than `RUN` rows in the type of `z`."""
    xp, (*batch, rows, width) = place.xp, z.shape
    whole = rows - rows % RUN
    if rows <= RUN or place.bits == 64:
        return _symmetric_product(place, z)
    runs = xp.reshape(z[..., :whole, :], (*batch, whole // RUN, RUN, width))
    total = xp.sum(_symmetric_product(place, runs), axis=-3, dtype=place.widest.dtype)
    if whole < rows:
        total += place.widest.put(_symmetric_product(place, z[..., whole:, :]))
    return total


def _symmetric_product(place: Place, z: Array) -> Array:
    xp, width = place.xp, z.shape[-1]
    # NumPy turns this into a syrk; CuPy would copy every strided tile, twice.
    if place.library == "numpy" or width < 2 * TILE:
        return _product(place, z, z)
    half = width // 2 // 64 * 64
    left, right = z[..., :half], z[..., half:]
    if place.library == "cupy":
        left, right = xp.ascontiguousarray(left), xp.ascontiguousarray(right)
    corner = _product(place, left, right)
    top = xp.concat([_symmetric_product(place, left), corner], axis=-1)
    bottom = [xp.matrix_transpose(corner), _symmetric_product(place, right)]
    return xp.concat([top, xp.concat(bottom, axis=-1)], axis=-2)


def _product(place: Place, a: Array, b: Array) -> Array:
    """Return `a.mT @ b` as a sum over panels of rows."""
    xp, (*batch, rows, width) = place.xp, a.shape
    # A CPU's BLAS works in panels by itself, unless the matrix is very narrow.
    if rows <= PANEL or (place.on_host and width >= 16):
        return xp.matrix_transpose(a) @ b

    def panels(x: Array, start: int) -> Array:
        part = x[..., start : min(start + step, whole), :]
        return xp.reshape(part, (*batch, -1, PANEL, x.shape[-1]))

    whole, entries = rows - rows % PANEL, math.prod(batch) * width * b.shape[-1]
    step = PANEL * max(1, _MOST_PANEL_ENTRIES // entries)
    total: Array = 0.0
    for at in range(0, whole, step):
        total += xp.sum(xp.matrix_transpose(panels(a, at)) @ panels(b, at), axis=-3)
    if whole < rows:
        total += _product(place, a[..., whole:, :], b[..., whole:, :])
    return total


def svd(place: Place, x: Array) -> Any:
    """Return the reduced SVD, accurate for graded and singular matrices too."""
    if place.library == "torch" and x.ndim == 2 and not place.on_host:  # GPU only
        return place.xp.linalg.svd(x, full_matrices=False, driver="gesvd")
    return place.xp.linalg.svd(x, full_matrices=False)


class Total:
    """A running sum on the device: in float64, or else with Kahan's compensation."""

    def __init__(self, place: Place) -> None:
        self._place = place.widest
        self._sum: Array = None
        self._excess: Array = None

    def add(self, term: Array) -> None:
        """Add `term`, which the total may keep and change."""
        place = self._place
        if self._sum is None:
            self._sum = place.put(term)
        elif place.bits == 64:
            self._sum += term
        else:
            term = term if self._excess is None else term - self._excess
            larger = self._sum + term
            self._sum, self._excess = larger, (larger - self._sum) - term

    def value(self) -> Array:
        """Return the sum in float64."""
        put = self._place.wide.put
        total = put(self._sum)
        return total if self._excess is None else total - put(self._excess)
