"""A sparse matrix of SciPy, CuPy or torch, in compressed rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec
from .._backends.sums import add_up
from .._core.affine import Affine
from .._core.pca import project
from .._options import Names
from .blocks import cut
from .matrix import DataMatrix


class _Rows(NamedTuple):
    """Some rows, as views."""

    values: Array
    columns: Array
    starts: Array

    def numbers(self, spec: ArraySpec) -> Array:
        """Return the row of each stored entry."""
        return spec.csr_rows(self.starts, self.values.shape[0])


class Sparse(DataMatrix):
    stored: int

    def __init__(self, x: Array, spec: ArraySpec, names: Names | None) -> None:
        self.rows = _Rows(*spec.csr_parts(x))
        super().__init__(x, spec, names)
        self.x, self.stored = self.rows.values, int(self.rows.values.shape[0])

    def _part(self, span: slice) -> _Rows:
        values, columns, starts = self.rows
        starts = starts[span.start : span.stop + 1]
        first, last = int(starts[0]), int(starts[-1])
        return _Rows(values[first:last], columns[first:last], starts - first)

    def _native(self, part: _Rows) -> Any:
        parts = self.spec.asarray(part.values), *part[1:]
        return self.spec.csr_pair(parts, (part.starts.shape[0] - 1, self.d))

    def _sparse_spans(self, width: int = 0) -> list[slice]:
        """Cut the rows into blocks whose entries outweigh a result of d × `width`."""
        least = 2**18 if self.spec.hardware.on_host else 2**27
        entries = max(least, max(8, width // 2) * self.d)
        return cut(self.n, max(1, entries * self.n // max(self.stored, entries)))

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        part, first, last = self._part(rows), 0, self.d
        at, to, values = part.numbers(self.spec), part.columns, part.values
        if columns is not None:
            first, last = columns.start, columns.stop
            inside = (to >= first) & (to < last)
            at, to, values = at[inside], to[inside] - first, values[inside]
        block = self.spec.zeros(rows.stop - rows.start, last - first)
        block[at, to] = self.spec.asarray(values)
        return block

    def moments(self, *, full: bool, products: ArraySpec) -> list[Array]:
        """Return what dense blocks would give; the diagonal needs only stored entries."""
        if full:
            return super().moments(full=full, products=products)
        wide, weights = self.spec.accumulation, self.weights
        scale = self.centring.inv_scale
        xp, shift = wide.xp, wide.asarray(self.centring.shift)
        inv_scale = wide.ones(self.d) if scale is None else wide.asarray(scale)
        plain = weights.sqrt is None and scale is None and not xp.any(shift != 0)

        def terms(span: slice) -> Iterator[Array]:
            part = self._part(span)
            z, at = wide.asarray(part.values), part.columns
            entries: tuple[Array, ...] = z * z, z
            if not plain:
                w = xp.ones_like(z)
                if weights.sqrt is not None:
                    w = weights.sqrt[span, 0][part.numbers(wide)] ** 2
                z = xp.where(w > 0, (z - shift[at]) * inv_scale[at], w)
                entries = w * z * z, w * z, w, wide.asarray(w > 0)
            return (wide.column_sums(at, each, self.d) for each in entries)

        squares, sums, *stored = self.reduce(
            self._sparse_spans(), lambda mine, _: add_up(wide, map(terms, mine))
        )
        if plain:
            return [squares, sums]
        # Counting entries, not weights, keeps a full column's missing mass exactly zero.
        missing = xp.where(stored[1] < weights.n_nonzero, weights.mass - stored[0], 0.0)
        gap = shift * inv_scale
        return [squares + missing * gap * gap, sums - missing * gap]

    def first_shift(self, *, full: bool) -> Array:
        return super().first_shift(full=full) if full else self.spec.zeros(self.d)

    def raw_blocks(
        self, width: int
    ) -> tuple[list[slice], Callable[[slice], tuple[Any, Any]]]:
        spans = self._sparse_spans(width)
        natives = {span.start: self._native(self._part(span)) for span in spans}
        pairs = {at: (matrix, flip()) for at, (matrix, flip) in natives.items()}
        return spans, lambda span: pairs[span.start]

    def checksum(self) -> int:
        return hash(tuple(map(self.spec.checksum, self.rows)))

    def raw_is_bounded(self, bound: float) -> bool:
        xp = self.spec.xp
        return super().raw_is_bounded(bound) or bool(xp.all(xp.abs(self.x) < bound))

    def project(self, steps: Sequence[Affine]) -> Array:
        spec, (first, *rest) = self.spec, steps

        def part(_: DataMatrix, span: slice, *__: Any) -> Array:
            y = self._product(self._part(span), first)
            return project(spec, y, rest[0].matrix, rest[0].bias) if rest else y

        if not self.n or steps[-1].skip is not None:
            return super().project(steps)
        return self.map(part, steps[-1].matrix.shape[-1], cheap=True)

    def map_spans(self, cheap: bool) -> list[slice]:
        return self._sparse_spans() if cheap else super().map_spans(cheap)

    def _product(self, part: _Rows, step: Affine) -> Array:
        spec, xp, (shift, matrix, bias, _) = self.spec, self.spec.xp, step
        native, n = self._native(part)[0], part.starts.shape[0] - 1
        if shift is None:
            return project(spec, native, matrix, bias)
        # Shifting would fill the matrix in. Only a column that is mostly filled can have
        # a mean far above its spread, so those alone are made dense and shifted.
        filled = xp.bincount(part.columns, minlength=self.d) > n // 2
        inside = filled[part.columns]
        positions = xp.cumulative_sum(xp.astype(filled, xp.int64))
        dense = spec.zeros(n, int(positions[-1]))
        at = part.numbers(spec)[inside], positions[part.columns[inside]] - 1
        dense[at] = spec.asarray(part.values[inside])
        others = matrix * spec.asarray(~filled)[:, None]
        y = project(spec, dense - shift[filled], matrix[filled], bias - shift @ others)
        return y + native @ others
