"""Rows with missing values: their observed parts, and the rows filled as they are read."""

from collections.abc import Callable, Iterator
from functools import partial

from .._backends import Array, ArraySpec
from .._core.centring import Centring, centre
from .blocks import cut
from .matrix import DataMatrix
from .sparse import Sparse

_HOST_ENTRIES, _DEVICE_ENTRIES = 2**16, 2**24  # of a block
_FEWEST_ROWS = 16

# Returns some columns of a block, or all of them, with no NaN left.
Fill = Callable[[ArraySpec, Array, slice | None], Array]


class Filled(DataMatrix):
    inner: DataMatrix
    fill: Fill

    def __init__(self, rows: DataMatrix, fill: Fill) -> None:
        vars(self).update(vars(rows), inner=rows, fill=fill, stored=None)

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        return self.fill(self.spec, self.inner.read(rows, columns), columns)


def filled_with(values: Array, data: DataMatrix) -> DataMatrix:
    """Return the rows with its column's value in each gap."""
    if isinstance(data, Sparse):
        return data.replace(fill=values)
    return Filled(data, partial(_with_values, values))


def block_entries(spec: ArraySpec) -> int:
    return _HOST_ENTRIES if spec.hardware.on_host else _DEVICE_ENTRIES


def observed_part(spec: ArraySpec, x: Array, by: Centring) -> tuple[Array, Array]:
    """Return centred rows with zeros for missing values, and 1 for each observed one."""
    z = centre(spec, x, by)
    seen = ~spec.xp.isnan(z)
    if by.inv_scale is not None:
        seen &= by.inv_scale > 0
    return spec.keep_entries(z, seen), spec.asarray(seen)


def observed_blocks(
    data: DataMatrix, by: Centring, held: int = 0
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each block's `observed_part` and weights.

    `held` is the number of entries that the caller needs for each row. It limits the size
    of a block.
    """
    spec, given = data.spec.accumulation, data.weights.given
    by = by.converted(spec.asarray)
    for span in cut(
        data.n, max(_FEWEST_ROWS, block_entries(spec) // max(data.d, held))
    ):
        z, seen = observed_part(spec, data.read(span), by)
        w = spec.ones(z.shape[0], 1) if given is None else given[span, :]
        # A row with no observed value gets no weight.
        w = w * spec.xp.sign(seen @ spec.ones(data.d, 1))
        yield z if given is None else spec.xp.where(w > 0, z, 0.0), seen, w


def _with_values(
    values: Array, spec: ArraySpec, x: Array, columns: slice | None
) -> Array:
    x, values = spec.asarray(x), spec.asarray(values)[columns or ...]
    return spec.xp.where(spec.xp.isnan(x), values, x)
