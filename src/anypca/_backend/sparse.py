"""One face for the sparse matrices of SciPy, CuPy and torch."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .place import Array, Place, library_of, place_of


def is_sparse(x: object) -> bool:
    for name in ("scipy.sparse", "cupyx.scipy.sparse"):
        if name in sys.modules and sys.modules[name].issparse(x):
            return True
    return str(getattr(x, "layout", "")).startswith("torch.sparse")


@dataclass(frozen=True, eq=False)
class Sparse:
    """A matrix in compressed rows, with no entry stored twice."""

    values: Array
    columns: Array
    starts: Array
    shape: tuple[int, int]
    ndim = 2

    @classmethod
    def of(cls, x: Any) -> "Sparse":
        if x.ndim != 2:
            raise ValueError(
                f"Sparse input must be 2-D, got shape {tuple(x.shape)}. Reshape your "
                "data to (rows, features)."
            )
        shape = x.shape[0], x.shape[1]
        if library_of(x) == "torch":
            if x.is_mps:  # GPU only
                raise TypeError("MPS has no compressed sparse tensors. Pass X.cpu().")
            x = x.detach().to_sparse_csr()
            return cls(x.values(), x.col_indices(), x.crow_indices(), shape)
        on_gpu = library_of(getattr(x, "data", None)) == "cupy"
        with x.data.device if on_gpu else nullcontext():
            x = x.tocsr()
            if not x.has_canonical_format:
                x = x.copy()
                x.sum_duplicates()
        return cls(x.data, x.indices, x.indptr, shape)

    @property
    def stored(self) -> int:
        return int(self.values.shape[0])

    @cached_property
    def place(self) -> Place:
        return place_of(self.values)

    def rows(self, span: slice) -> "Sparse":
        """Return some rows as a view."""
        starts = self.starts[span.start : span.stop + 1]
        stored = slice(int(starts[0]), int(starts[-1]))
        shape = span.stop - span.start, self.shape[1]
        return Sparse(
            self.values[stored], self.columns[stored], starts - stored.start, shape
        )

    def row_numbers(self) -> Array:
        """Return the row of each stored entry."""
        xp, device = self.place.xp, self.place.device
        if self.place.library == "cupy":  # its repeat takes no array of counts
            return (
                xp.searchsorted(self.starts, xp.arange(self.stored), side="right") - 1
            )
        counts = self.starts[1:] - self.starts[:-1]
        return xp.repeat(xp.arange(self.shape[0], device=device), counts)

    def column_sums(self, entries: Array) -> Array:
        """Add up one float64 number per stored entry, column by column."""
        wide = self.place.wide
        if not self.stored:
            return wide.zeros(self.shape[1])
        return wide.xp.bincount(self.columns, weights=entries, minlength=self.shape[1])

    def dense(self, columns: slice, place: Place) -> Array:
        """Return some columns as an ordinary array."""
        at, to, values = self.row_numbers(), self.columns, place.put(self.values)
        if columns.stop - columns.start < self.shape[1]:
            inside = (to >= columns.start) & (to < columns.stop)
            at, to, values = at[inside], to[inside] - columns.start, values[inside]
        block = place.zeros(self.shape[0], columns.stop - columns.start)
        block[at, to] = values
        return block

    def dense_where(self, chosen: Array) -> Array:
        """Return the columns that a mask chooses as an ordinary array."""
        xp, inside = self.place.xp, chosen[self.columns]
        positions = xp.cumulative_sum(xp.astype(chosen, xp.int64)) - 1
        block = self.place.zeros(self.shape[0], int(positions[-1]) + 1)
        at = self.row_numbers()[inside], positions[self.columns[inside]]
        block[at] = self.place.put(self.values[inside])
        return block

    def native(self, place: Place, *, transposed: bool = False) -> Any:
        """Return the library's own matrix, which multiplies dense arrays with `@`."""
        values = place.put(self.values)
        if place.library == "torch":
            matrix = sys.modules["torch"].sparse_csr_tensor(
                self.starts, self.columns, values, self.shape,
                device=place.device, check_invariants=False,
            )  # fmt: skip
            return matrix.t().to_sparse_csr() if transposed else matrix
        if place.library == "cupy":
            parts = values, self.columns, self.starts
            matrix = sys.modules["cupyx.scipy.sparse"].csr_matrix(parts, self.shape)
            return matrix.T if transposed else matrix
        # SciPy's constructor would copy arrays that are views of larger ones.
        matrix = sys.modules["scipy.sparse"].csr_array(self.shape, dtype=place.dtype)
        matrix = matrix.T if transposed else matrix
        matrix.data, matrix.indices, matrix.indptr = values, self.columns, self.starts
        return matrix
