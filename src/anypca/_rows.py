"""The input as an n × d matrix that is read in blocks and never copied whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from . import _precise
from ._backend import (
    RUN,
    Array,
    Place,
    Scratch,
    Sparse,
    Total,
    gram,
    share,
    subtract,
    workers,
)

# A host block stays in cache; a device block outweighs the cost of launching kernels.
HOST_BLOCK_BYTES = 2**20
DEVICE_BLOCK_BYTES = 2**28
# A block of very long rows is cut short, so that it stays a small share of memory.
_LONGEST_BLOCK_BYTES = 2**26

# Fewer entries than this do not repay the start of a thread.
THREADED = 2**20

Names = tuple[str | int, ...]


@dataclass(frozen=True, eq=False)
class Weights:
    """Row weights as square roots, scaled so that the largest is 1."""

    roots: Array | None  # (n, 1); None if all rows count once
    total: float  # of the weights as given
    mass: float  # of the squared roots
    live: int  # rows with any weight
    heaviest: int = 0
    given: Array | None = None

    @classmethod
    def equal(cls, n: int) -> "Weights":
        return cls(None, float(n), float(n), n)


@dataclass(frozen=True, eq=False)
class Rows:
    """The matrix Z = roots * (data - shift - tail) * gain.

    `data` has its features last; all other axes are flattened into rows.
    """

    data: Array | Sparse
    place: Place
    weights: Weights
    shift: Array | None = None
    tail: Array | None = None
    gain: Array | None = None
    names: Names | None = None
    bar: Any = None

    @property
    def n(self) -> int:
        return math.prod(self.data.shape[:-1])

    @property
    def d(self) -> int:
        return int(self.data.shape[-1])

    def raw(self, span: slice, columns: slice | None = None) -> Array:
        """Return part of the data as a matrix, often a view, in its own type."""
        if isinstance(self.data, Sparse):
            return self.data.rows(span).dense(columns or slice(0, self.d), self.place)
        data = self.data if columns is None else self.data[..., columns]
        return flat_slice(self.place.xp, data, span.start, span.stop)

    def block(
        self, span: slice, columns: slice | None = None, scratch: Scratch | None = None
    ) -> Array:
        """Return part of Z, valid until `scratch` is used again."""
        place, part = self.place, columns or slice(None)
        z = self.raw(span, columns)
        if self.shift is None:
            return self._weighted(place.put(z), span)
        z = subtract(place, z, self.shift[part], scratch)
        if self.tail is not None:
            z -= self.tail[part]
        if self.gain is not None:
            z *= self.gain[part]
        return self._weighted(z, span)

    def roots(self, span: slice) -> Array:
        """Return the square roots of some rows' weights, as a column."""
        if self.weights.roots is None:
            return self.place.ones(span.stop - span.start, 1)
        return self.place.put(self.weights.roots[span, :])

    def _weighted(self, z: Array, span: slice) -> Array:
        if self.weights.roots is None:
            return z
        roots = self.roots(span)
        if self.weights.live < self.n:  # a row left out may hold NaN
            z = self.place.xp.where(roots > 0, z, self.place.zeros(1))
        return z * roots

    def slab(self, span: slice, wide: bool, scratch: Scratch | None = None) -> Array:
        """Return some rows of Z, or of its transpose if `wide`."""
        if wide:
            return self.block(slice(0, self.n), span, scratch).T
        return self.block(span, None, scratch)

    def spans(self, *, wide: bool = False, least: int = 1) -> list[slice]:
        """Cut the rows, or the columns if `wide`, into blocks."""
        length, width = (self.d, self.n) if wide else (self.n, self.d)
        line = max(width, 1) * self.place.bits // 8
        target = HOST_BLOCK_BYTES if self.place.on_host else DEVICE_BLOCK_BYTES
        step = max(1, target // line, min(least, _LONGEST_BLOCK_BYTES // line))
        if step > RUN:
            return cut(length, step - step % RUN)
        # Blocks of one size, and an even number of them, keep threads equally busy.
        count = math.ceil(length / step)
        return cut(
            length, math.ceil(length / (count + count % 2)) if count > 1 else step
        )

    def workers(self, spans: list[slice], bytes_each: int) -> int:
        """Return how many threads should share some blocks."""
        entries = (
            self.data.stored * 8 if isinstance(self.data, Sparse) else self.n * self.d
        )
        return workers(self.place, len(spans), bytes_each) if entries >= THREADED else 1

    def sum_over(
        self,
        spans: list[slice],
        term: Callable[[slice, Scratch], tuple[Array, ...]],
        bytes_each: int = 0,
    ) -> list[Array]:
        """Add up `term` over blocks, in float64, with no host read on the way."""
        if self.bar is not None:
            self.bar.reset(total=len(spans))

        def work(mine: Iterator[slice]) -> list[Total]:
            scratch = Scratch()
            totals: list[Total] = []
            for span in mine:
                parts = term(span, scratch)
                totals = totals or [Total(self.place) for _ in parts]
                for total, part in zip(totals, parts, strict=True):
                    total.add(part)
                if self.bar is not None:
                    self.bar.update()
            return totals

        first, *others = share(work, spans, self.workers(spans, bytes_each))
        for totals in others:
            for total, other in zip(first, totals, strict=True):
                total.add(other.value())
        return [total.value() for total in first]

    def scatter(self, *, wide: bool, basis: Array | None = None) -> Array:
        """Return ZᵀZ, or ZZᵀ if `wide`, in the coordinates of `basis` if given."""

        def term(span: slice, scratch: Scratch) -> tuple[Array]:
            if basis is not None and self.place.bits == 32:
                return (gram(self.place, self._precise_scores(span, wide, basis)),)
            z = self.slab(span, wide, scratch)
            return (gram(self.place, z if basis is None else z @ basis.T),)

        spans = self.spans(wide=wide, least=RUN)
        return self.sum_over(spans, term, scatter_bytes(self.n if wide else self.d))[0]

    def _precise_scores(self, span: slice, wide: bool, basis: Array) -> Array:
        """Return `slab @ basis.T`, with more digits than float32 would leave it."""
        place, xp = self.place, self.place.xp
        down, across = (slice(0, self.n), span) if wide else (span, slice(0, self.d))
        shift, tail, gain = (
            place.ones(1) * default if vector is None else vector[across]
            for vector, default in ((self.shift, 0), (self.tail, 0), (self.gain, 1))
        )
        roots = self.roots(down)
        x = xp.where(roots > 0, place.put(self.raw(down, across)), shift)
        z, low = _precise.difference(x, shift, tail)
        if wide:
            return _precise.product(place, z.T, low.T, roots.T, basis) * gain[:, None]
        return _precise.product(place, z, low, gain, basis) * roots


def cut(length: int, step: int) -> list[slice]:
    """Cover a range with slices that end inside it, as the standard demands."""
    return [slice(at, min(at + step, length)) for at in range(0, length, step)]


def scatter_bytes(size: int) -> int:
    """Return what one thread holds while it sums a size × size product."""
    return 8 * RUN * size + 16 * size**2


def flat_slice(xp: Any, x: Array, start: int, stop: int, kept: int = 1) -> Array:
    """Slice all but the last `kept` axes as one; a reshape could copy `x` whole."""
    if x.ndim == kept + 1:
        return x[start:stop, ...]
    inner = math.prod(x.shape[1:-kept])
    parts = []
    while start < stop:
        index, skip = divmod(start, inner)
        whole = 0 if skip else (stop - start) // inner
        if whole:
            part = xp.reshape(
                x[index : index + whole, ...], (whole * inner, *x.shape[-kept:])
            )
        else:
            end = min(inner, skip + stop - start)
            part = flat_slice(xp, x[index, ...], skip, end, kept)
        parts.append(part)
        start += part.shape[0]
    return parts[0] if len(parts) == 1 else xp.concat(parts)
