"""Data that is not in memory, and is read again, piece by piece, for every pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from .._backends import Array, ArraySpec, Precision, spec_of
from .._core.centring import Centring
from .._options import Names
from .matrix import DataMatrix, ProgressBar
from .weights import RowCounts, Weights

Result = TypeVar("Result")
# Called with the number of pieces that have just finished.
Tick = Callable[[int], object]
Prepare = Callable[[DataMatrix], DataMatrix]


class Source(Protocol):
    """A file's array or a Dask array, with its feature axis and its weights."""

    n: int | None  # None until a pass has counted the rows
    d: int
    pieces: int
    spec: ArraySpec
    precision: Precision
    sparse: bool
    is_complex: bool  # if so, d is twice the number of features
    ordered: bool  # its pieces are visited in turn, in this thread

    def reduce(
        self,
        function: Callable[[DataMatrix], Result],
        combine: Callable[[Result, Result], Result],
        tick: Tick,
    ) -> Result:
        """Combine a function's results for all pieces, calling `tick` as they finish."""

    def whole(self) -> DataMatrix:
        """Read all pieces into memory."""

    def counted(self) -> "Source":
        """Return the source with `n` known."""


def ticker(bar: ProgressBar | None, source: Source) -> Tick:
    """Reset the progress bar, if any, for a pass. Return a function that advances it."""
    if bar is None:
        return lambda _: None
    bar.reset(total=source.pieces)
    return bar.update


class Chunked(DataMatrix):
    """Each piece is a `Dense` or a `Sparse`, whose own passes run where the piece is."""

    prepare: Prepare | None = None  # is applied to each piece as it is read

    def __init__(self, source: Source, names: Names | None, bar: ProgressBar | None):
        self.source, self.spec, self.names, self.bar = source, source.spec, names, bar
        self.n, self.d, self.is_complex = source.n or 0, source.d, source.is_complex
        self.precision = source.precision
        # One for each pass so far; copies made by `replace` share this list.
        self.checksums: list[int] = []

    @property
    def is_sparse(self) -> bool:
        return self.source.sparse

    def prepared(self, prepare: Prepare) -> "Chunked":
        return self.replace(prepare=prepare, checksums=[])

    def whole(self) -> DataMatrix:
        """Read all rows into memory."""
        rows = self.source.whole().replace(names=self.names, bar=self.bar)
        return self.prepare(rows) if self.prepare else rows

    def with_counts(self, n: int, counts: RowCounts) -> "Chunked":
        return self.replace(n=n, weights=Weights(counts=counts, mass=counts.weight))

    def over_pieces(
        self,
        function: Callable[[DataMatrix], Result],
        combine: Callable[[Result, Result], Result],
    ) -> Result | None:
        """Make one pass. Pieces without weight are left out; if all are, return None."""
        tick = ticker(self.bar, self.source)
        if self.bar is not None:
            self.bar.set_postfix_str(f"pass {len(self.checksums) + 1}")
        each = partial(_with_checksum, function, self.names, self.prepare)
        total: _Checked[Result] = self.source.reduce(
            each, partial(_both, combine), tick
        )
        self.checksums.append(total.checksum)
        if total.checksum != self.checksums[0]:
            raise ValueError(
                f"X changed between passes 1 and {len(self.checksums)}, and PCA needs "
                "the same values in each pass. Stop whatever writes to it, call "
                "persist() on a random Dask array, or use IncrementalPCA, which reads X "
                "once."
            )
        return total.result

    def summed(self, function: Callable[[DataMatrix], Array]) -> Array:
        """Add up a function of each piece's Z that is linear in the weights."""
        by = self.centring and self.centring.converted(self.spec.host.asarray)
        each = partial(_weighted, function, by, self.spec.bits)
        return self.spec.factorization.asarray(self.over_pieces(each, _add))

    def total(self, function: Callable[[DataMatrix], list[Array]]) -> list[Array]:
        return self.over_pieces(function, _add_each) or []

    def gram(self, *, transposed: bool, basis: Array | None = None) -> Array:
        return self.summed(partial(_gram, basis))


# Dask must pickle the records and functions below, and an `ArraySpec` cannot be pickled. So
# none of them stores a spec.


@dataclass(frozen=True, kw_only=True)
class _Checked(Generic[Result]):
    checksum: int
    result: Result | None


def _with_checksum(
    function: Callable[[DataMatrix], Result],
    names: Names | None,
    prepare: Prepare | None,
    piece: DataMatrix,
) -> _Checked[Result]:
    piece = piece.replace(names=names)
    with piece.spec.exact():
        checksum = piece.checksum()
        piece = prepare(piece) if prepare and piece.n else piece
        result = function(piece) if piece.weights.counts.nonzero else None
        return _Checked(checksum=checksum, result=result)


def _both(
    combine: Callable[[Result, Result], Result],
    a: _Checked[Result],
    b: _Checked[Result],
) -> _Checked[Result]:
    if a.result is None or b.result is None:
        result = a.result if b.result is None else b.result
    else:
        result = combine(a.result, b.result)
    return _Checked(checksum=hash((a.checksum, b.checksum)), result=result)


def _weighted(
    function: Callable[[DataMatrix], Array],
    by: Centring | None,
    bits: int,
    piece: DataMatrix,
) -> Array:
    spec = piece.spec.with_bits(bits)
    result = function(
        piece.replace(spec=spec, centring=by and by.converted(spec.asarray))
    )
    result *= piece.weights.largest  # the piece's weights were divided by their largest
    return result


def _add(a: Array, b: Array) -> Array:
    with spec_of(a).exact():
        return a + b


def _add_each(a: list[Array], b: list[Array]) -> list[Array]:
    return list(map(_add, a, b))


def _gram(basis: Array, piece: DataMatrix) -> Array:
    return piece.gram(transposed=False, basis=piece.spec.asarray(basis))
