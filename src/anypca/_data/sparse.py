"""A sparse matrix of SciPy, CuPy or torch, in compressed rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from .._backends import HOST, Array, ArraySpec, NDArray
from .._backends.sums import add_up
from .._core.affine import Affine
from .._core.centring import Centring
from .._options import Names
from .blocks import cut
from .matrix import DataMatrix, Operands

# The fewest stored entries in a block: on the host, on a device, and per column of X.
_HOST_ENTRIES, _DEVICE_ENTRIES, _COLUMN_ENTRIES = 2**18, 2**27, 8


@dataclass(frozen=True, kw_only=True)
class _Rows:
    """Some rows, as views."""

    values: Array
    columns: Array
    starts: Array

    def numbers(self, spec: ArraySpec) -> Array:
        """Return the row of each stored entry."""
        return spec.csr_rows(self.starts, self.values.shape[0])


class Sparse(DataMatrix):
    stored: int
    fill: Array | None = None  # for each column, what is read in place of NaN

    def __init__(self, x: Array, spec: ArraySpec, names: Names | None) -> None:
        values, columns, starts = spec.csr_parts(x)
        self.rows = _Rows(values=values, columns=columns, starts=starts)
        super().__init__(values, spec, names, tuple(x.shape))
        self.stored = int(values.shape[0])

    def in_pairs(self) -> Self:
        """Return the rows with two columns for each: real and imaginary part."""
        spec, xp, rows = self.spec, self.spec.xp, self.rows
        columns, starts = 2 * rows.columns, 2 * rows.starts
        if 2 * max(self.stored, self.d) >= 2**31:
            columns, starts = (
                2 * xp.astype(x, xp.int64) for x in (rows.columns, rows.starts)
            )
        columns = xp.reshape(xp.stack([columns, columns + 1], axis=-1), (-1,))
        rows = _Rows(values=spec.as_real(rows.values), columns=columns, starts=starts)
        return self._holding(rows, 2 * self.d)

    def columns(self, at: NDArray) -> Self:
        xp, rows, device = self.spec.xp, self.rows, self.spec.device
        kind = rows.columns.dtype
        numbers = xp.full(self.d, -1, dtype=kind, device=device)
        numbers[xp.asarray(at, device=device)] = xp.arange(
            len(at), dtype=kind, device=device
        )
        kept = self.spec.true_indices((numbers >= 0)[rows.columns])
        starts = xp.searchsorted(kept, xp.astype(rows.starts, kept.dtype))
        rows = _Rows(
            values=rows.values[kept],
            columns=numbers[rows.columns[kept]],
            starts=xp.astype(starts, rows.starts.dtype),
        )
        fill = None if self.fill is None else HOST.asarray(self.fill)[at]
        return self._holding(rows, len(at)).replace(names=None, fill=fill)

    def _holding(self, rows: _Rows, d: int) -> Self:
        stored, shape = int(rows.values.shape[0]), (self.n, d)
        return self.replace(rows=rows, x=rows.values, stored=stored, d=d, shape=shape)

    def _part(self, span: slice) -> _Rows:
        starts = self.rows.starts[span.start : span.stop + 1]
        first, last = int(starts[0]), int(starts[-1])
        values, columns = self.rows.values[first:last], self.rows.columns[first:last]
        if self.fill is not None and self.may_be_bad(span):
            spec, values = self.spec, self.spec.asarray(values)
            fills = spec.asarray(self.fill)[columns]
            values = spec.xp.where(spec.xp.isnan(values), fills, values)
        return _Rows(values=values, columns=columns, starts=starts - first)

    def may_be_bad(self, rows: slice) -> bool:
        xp, starts = self.spec.xp, self.rows.starts
        values = self.rows.values[int(starts[rows.start]) : int(starts[rows.stop])]
        return not xp.all(xp.isfinite(values))

    def _native(self, part: _Rows) -> Array:
        parts = self.spec.asarray(part.values), part.columns, part.starts
        return self.spec.csr_pair(parts, (part.starts.shape[0] - 1, self.d))

    def _sparse_spans(self, width: int = 0) -> list[slice]:
        """Cut the rows into blocks whose entries outweigh a result of d × `width`."""
        least = _HOST_ENTRIES if self.spec.hardware.on_host else _DEVICE_ENTRIES
        entries = max(least, max(_COLUMN_ENTRIES, width // 2) * self.d)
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

    def squares(self, products: ArraySpec) -> list[Array]:
        """Return what dense blocks would give, from the stored entries alone."""
        widest, weights = self.spec.accumulation, self.weights
        assert self.centring is not None
        scale = self.centring.inv_scale
        xp, shift = widest.xp, widest.asarray(self.centring.shift)
        inv_scale = widest.ones(self.d) if scale is None else widest.asarray(scale)
        plain = weights.sqrt is None and scale is None and not xp.any(shift != 0)

        def terms(span: slice) -> Iterator[Array]:
            part = self._part(span)
            z, at = widest.asarray(part.values), part.columns
            entries: tuple[Array, ...] = z * z, z
            if not plain:
                w = xp.ones_like(z)
                if weights.sqrt is not None:
                    w = weights.sqrt[span, 0][part.numbers(widest)] ** 2
                z = xp.where(w > 0, (z - shift[at]) * inv_scale[at], w)
                entries = w * z * z, w * z, w, widest.asarray(w > 0)
            return (widest.column_sums(at, each, self.d) for each in entries)

        squares, sums, *stored = self.reduce(
            self._sparse_spans(), lambda mine, _: add_up(widest, map(terms, mine))
        )
        if not plain:  # the entries that are not stored are zeros, and were shifted too
            stored_mass, stored_count = stored
            # Find full columns by counting entries. Subtracting sums of weights could leave
            # a rounding error, where the weight of the unstored zeros must be exactly 0.
            has_zeros = stored_count < weights.counts.nonzero
            mass = xp.where(has_zeros, weights.mass - stored_mass, 0.0)
            zero = -shift * inv_scale
            squares, sums = squares + mass * zero * zero, sums + mass * zero
        return [squares, sums]

    def rough_centring(self, *, covariance: bool) -> Centring:
        if covariance:
            return super().rough_centring(covariance=True)
        return Centring(shift=self.spec.zeros(self.d))

    def raw_blocks(self, width: int) -> tuple[list[slice], Operands]:
        spans = self._sparse_spans(width)
        natives = {span.start: self._native(self._part(span)) for span in spans}
        pairs = {at: (matrix, flip()) for at, (matrix, flip) in natives.items()}
        return spans, lambda span: pairs[span.start]

    def checksum(self) -> int:
        return hash(tuple(map(self.spec.checksum, vars(self.rows).values())))

    def raw_is_bounded(self, bound: float) -> bool:
        xp = self.spec.xp
        parts = map(self._part, self._sparse_spans())
        is_bounded = (xp.all(xp.abs(part.values) < bound) for part in parts)
        return super().raw_is_bounded(bound) or all(is_bounded)

    def project(self, steps: Sequence[Affine]) -> Array:
        spec, (first, *rest) = self.spec, steps

        def part(_: DataMatrix, span: slice, *__: object) -> Array:
            y = self._product(self._part(span), first)
            return spec.addmm(y, rest[0].matrix, rest[0].bias) if rest else y

        if not self.n or steps[-1].skip is not None:
            return super().project(steps)
        return self.map(part, steps[-1].matrix.shape[-1], cheap=True)

    def map_spans(self, cheap: bool) -> list[slice]:
        return self._sparse_spans() if cheap else super().map_spans(cheap)

    def _product(self, part: _Rows, step: Affine) -> Array:
        spec, xp = self.spec, self.spec.xp
        shift, matrix, bias = step.shift, step.matrix, step.bias
        native, n = self._native(part)[0], part.starts.shape[0] - 1
        if shift is None:
            return spec.addmm(native, matrix, bias)
        # Shifting would make the matrix dense. Only a column whose entries are mostly
        # stored can have a mean far above its standard deviation, so only those columns are
        # made dense and shifted.
        ones = spec.ones(part.columns.shape[0])
        filled = spec.column_sums(part.columns, ones, self.d) > n // 2
        inside = filled[part.columns]
        positions = xp.cumulative_sum(xp.astype(filled, xp.int64))
        dense = spec.zeros(n, int(positions[-1]))
        at = part.numbers(spec)[inside], positions[part.columns[inside]] - 1
        dense[at] = spec.asarray(part.values[inside])
        others = matrix * spec.asarray(~filled)[:, None]
        y = spec.addmm(dense - shift[filled], matrix[filled], bias - shift @ others)
        return y + native @ others
