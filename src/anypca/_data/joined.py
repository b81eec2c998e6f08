"""An array with several feature axes that cannot be flattened without a copy."""

import math

from .._backends import Array, ArraySpec
from .._options import Names
from .._shapes import last_axes
from .dense import Dense, flat_slice
from .matrix import DataMatrix


def joined(x: Array, count: int, spec: ArraySpec, names: Names | None) -> DataMatrix:
    """View an array whose last `count` axes are the features."""
    shape = *x.shape[:-count], math.prod(x.shape[-count:])
    # Under a tracer or with gradients, the input is processed whole in any case.
    whole = spec.is_traced(x) or spec.tracks_gradient(x) or not math.prod(shape)
    if whole or spec.is_contiguous(x):
        return Dense(spec.xp.reshape(x, shape), spec, names)
    return Joined(x, shape, spec, names)


class Joined(DataMatrix):
    """Flattens the feature axes one block at a time."""

    def __init__(
        self, x: Array, shape: tuple[int, ...], spec: ArraySpec, names: Names | None
    ) -> None:
        super().__init__(x, spec, names, shape)

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        spec, x, n_axes = self.spec, self.x, len(self.shape) - 1
        if columns is None:
            part = flat_slice(spec, x, rows.start, rows.stop, kept=x.ndim - n_axes)
            return spec.xp.reshape(part, (-1, self.d))
        x = spec.xp.moveaxis(x, tuple(range(n_axes)), last_axes(n_axes))
        part = flat_slice(spec, x, columns.start, columns.stop, kept=n_axes)
        return spec.xp.reshape(part, (-1, self.n)).mT[rows, :]
