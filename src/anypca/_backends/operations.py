"""Arithmetic and linear algebra in portable form, which a library may do faster."""

import math
from collections.abc import Callable, Iterable

from .device import Device
from .library import Array
from .sums import Buffer, scatter

# The bits of a float32 that TF32 keeps: the sign, the exponent and ten more.
TF32_MASK = -(2**13)
InPlace = Callable[[Array, Array], Array]


class Operations(Device):
    """A reduction of rows keeps the reduced axis, with length 1."""

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        """Return `x - shift` in this spec's type, in `buffer` if the library allows."""
        return self.asarray(x) - shift

    def tf32_part(self, x: Array) -> Array:
        """Return the leading bits of float32 values, in a library that has TF32."""
        return (x.view(self.xp.int32) & TF32_MASK).view(self.dtype)

    def probe(self, y: Array) -> Array:
        """Return one number that is finite only if all of `y` is."""
        dtype = self.single.dtype if y.dtype != self.dtype else None
        return self.xp.sum(y, dtype=dtype)

    def sum_of_squares(self, x: Array) -> float:
        """Return about that sum. For float16, it only shows whether `x` is finite."""
        flat = self.xp.reshape(x, (-1,))
        if flat.dtype == getattr(self.xp, "float16", None):  # squares would overflow
            return abs(float(self.probe(flat)))
        return float(flat @ flat)

    def update(
        self, matrix: Array, how: InPlace, term: Callable[[slice], Array]
    ) -> Array:
        """Return `matrix` after `+=` or `-=` of a term that is given by its rows."""
        return how(matrix, term(slice(0, matrix.shape[-2])))

    def keep_rows(self, z: Array, keep: Array) -> Array:
        """Return `z`, which may be changed, with zeros in the rows not kept."""
        return self.xp.where(keep, z, self.zeros(1))

    def keep_entries(self, z: Array, keep: Array) -> Array:
        """Return `z`, which may be changed, with zeros for the entries not kept."""
        return self.xp.where(keep, z, 0.0)

    def scatter(self, blocks: Iterable[tuple[Array, Array | None]]) -> list[Array]:
        """Sum `z.mT @ z`, and `r.mT @ z` if there is an `r`, over blocks `(z, r)`."""
        return scatter(self, blocks)

    def panel_bytes(self, width: int) -> float:
        """Return the extra bytes that `scatter` needs for each row of a block."""
        return 0.0

    def row_sum(self, x: Array) -> Array:
        return self.xp.sum(x, axis=-1, keepdims=True)

    def row_max(self, x: Array) -> Array:
        return self.xp.max(x, axis=-1, keepdims=True)

    def row_min(self, x: Array) -> Array:
        return self.xp.min(x, axis=-1, keepdims=True)

    def diagonal(self, x: Array) -> Array:
        return self.xp.linalg.diagonal(x)

    def take(self, x: Array, indices: tuple[int, ...], axis: int) -> Array:
        return self.xp.take(x, self.xp.asarray(indices, device=self.device), axis=axis)

    def take_rows(self, x: Array, order: Array) -> Array:
        """Return the rows of each matrix in its own `order`."""
        if x.ndim == 2:
            return self.xp.take(x, order, axis=0)
        order = self.xp.broadcast_to(order[..., None], (*order.shape, x.shape[-1]))
        return self.xp.take_along_axis(x, order, axis=-2)

    def true_indices(self, mask: Array) -> Array:
        """Return the positions at which a vector is true."""
        return self.xp.nonzero(mask)[0]

    def first_where(self, x: Array, mask: Array) -> Array:
        """Return each row's first entry at which `mask` is true, as a column."""
        first = self.xp.argmax(self.xp.astype(mask, self.xp.int8), axis=-1)
        return self.xp.take_along_axis(x, first[..., None], axis=-1)

    def eigh(self, matrix: Array) -> Array:
        xp, (*stack, _, size) = self.xp, matrix.shape
        most, count = self.hardware.eighs_at_once, math.prod(stack)
        if most is None or count <= most:
            return xp.linalg.eigh(matrix)
        flat = xp.reshape(matrix, (count, size, size))
        parts = [xp.linalg.eigh(flat[at : at + most]) for at in range(0, count, most)]
        values, vectors = (xp.concat(each) for each in zip(*parts, strict=True))
        return xp.reshape(values, (*stack, size)), xp.reshape(vectors, matrix.shape)

    def descending_eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return the eigenvalues from the largest down, and their vectors as rows."""
        values, vectors = self.eigh(matrix)
        # The standard does not say in which order `eigh` gives them.
        order = self.xp.argsort(-values, axis=-1, stable=True)
        values = self.take_rows(values[..., None], order)[..., 0]
        return values, self.take_rows(vectors.mT, order)

    def svd(self, x: Array) -> Array:
        return self.xp.linalg.svd(x, full_matrices=False)
