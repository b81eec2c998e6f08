"""Rows whose gaps are filled as they are read."""

from collections.abc import Callable

from .._backends import Array, ArraySpec
from .matrix import DataMatrix

# Returns some columns of a block, or all of them, with no NaN left.
Fill = Callable[[ArraySpec, Array, slice | None], Array]


class Filled(DataMatrix):
    inner: DataMatrix
    fill: Fill

    def __init__(self, rows: DataMatrix, fill: Fill) -> None:
        vars(self).update(vars(rows), inner=rows, fill=fill, stored=None)

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        return self.fill(self.spec, self.inner.read(rows, columns), columns)


def with_values(
    values: Array, spec: ArraySpec, x: Array, columns: slice | None
) -> Array:
    """Fill each column's gaps with its own value."""
    x, values = spec.asarray(x), spec.asarray(values)
    return spec.xp.where(
        spec.xp.isnan(x), values if columns is None else values[columns], x
    )
