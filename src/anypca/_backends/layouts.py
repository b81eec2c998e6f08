"""Complex numbers as pairs of real ones, and sparse matrices in compressed rows."""

import sys
from typing import Any

from .device import Device
from .library import Array


class ComplexPairs(Device):
    def as_real(self, x: Array) -> Array:
        """Return the real and imaginary parts, interleaved along the last axis."""
        xp = self.xp
        if xp.isdtype(x.dtype, "complex floating"):
            parts = [xp.real(x), xp.imag(x)]
        else:
            parts = [real := self.asarray(x), xp.zeros_like(real)]
        return xp.reshape(xp.stack(parts, axis=-1), (*x.shape[:-1], 2 * x.shape[-1]))

    def as_complex(self, x: Array) -> Array:
        """Undo `as_real`. The result may share its memory with `x`."""
        xp = self.xp
        kind = xp.complex64 if x.dtype == xp.float32 else xp.complex128
        return xp.astype(x[..., ::2], kind) + 1j * xp.astype(x[..., 1::2], kind)

    def views_as_real(self, x: Array) -> bool:
        """Say whether `as_real` needs no copy."""
        return False


class ViewsComplex:
    """For NumPy and CuPy, whose arrays can be viewed as another type."""

    bits: int

    def contiguous(self, x: Array) -> Array:
        return x if x.flags.c_contiguous else x.copy(order="C")

    def views_as_real(self, x: Array) -> bool:
        return bool(x.dtype.kind == "c" and x.dtype.isnative and x.flags.c_contiguous)

    def as_real(self, x: Array) -> Array:
        kind = f"c{x.itemsize}" if x.dtype.kind == "c" else f"c{self.bits // 4}"
        x = x.astype(kind, order="C", copy=False)
        return x.view(x.real.dtype)

    def as_complex(self, x: Array) -> Array:
        return x.astype(x.dtype, order="C", copy=False).view(f"c{2 * x.itemsize}")


class SparseRows(Device):
    """For the libraries whose `is_sparse` can be true."""

    def csr_parts(self, x: Any) -> tuple[Array, Array, Array]:
        """Return the values, columns and row starts, with no entry stored twice."""
        x = x.tocsr()
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
        return x.data, x.indices, x.indptr

    def concat(self, parts: list[Any], axis: int) -> Any:
        """Join arrays that may be sparse."""
        if not self.is_sparse(parts[0]):
            return self.xp.concat(parts, axis=axis)
        sparse = sys.modules[type(parts[0]).__module__.rpartition(".")[0]]
        return (sparse.hstack if axis else sparse.vstack)(parts, format="csr")

    def csr_pair(self, parts: tuple[Array, ...], shape: tuple[int, int]) -> Any:
        """Return the library's own matrix, and a function that gives its transpose."""
        raise NotImplementedError

    def csr_rows(self, starts: Array, stored: int) -> Array:
        """Return the row of each stored entry."""
        rows = self.xp.arange(starts.shape[0] - 1, device=self.device)
        return self.xp.repeat(rows, starts[1:] - starts[:-1])

    def column_sums(self, columns: Array, entries: Array, width: int) -> Array:
        """Sum `entries`, which has one number for each stored entry, by column."""
        return self.asarray(self.xp.bincount(columns, entries, width))
