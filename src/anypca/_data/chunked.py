"""Data that is not in memory, and is read again, piece by piece, for every pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from .._backends import Array, ArraySpec, spec_of
from .matrix import DataMatrix
from .weights import Weights

Combine = Callable[[Any, Any], Any]


class Source(Protocol):
    """A file's array or a Dask array, with its feature axis and its weights."""

    n: int | None  # None until a pass has counted the rows
    d: int
    pieces: int
    spec: ArraySpec
    sparse: bool
    ordered: bool  # its pieces are visited in turn, in this thread

    def reduce(
        self, function: Callable[[DataMatrix], Any], combine: Combine, tick: Any
    ) -> Any:
        """Combine a function's results for all pieces, calling `tick` as they finish."""

    def whole(self) -> DataMatrix:
        """Read it all into memory."""

    def counted(self) -> "Source":
        """Return it with `n` known."""


def ticker(bar: Any, source: Source) -> Callable[[int], Any]:
    """Start a progress bar, if there is one, on a pass; return what advances it."""
    if bar is None:
        return lambda _: None
    bar.reset(total=source.pieces)
    return partial(bar.update)


class Chunked(DataMatrix):
    """Each piece is a `Dense` or a `Sparse`, whose own passes run where the piece is."""

    def __init__(
        self, source: Source, names: Any, bar: Any, prepare: Any = None
    ) -> None:
        self.source, self.spec, self.names, self.bar = source, source.spec, names, bar
        self.n, self.d, self.prepare = source.n or 0, source.d, prepare
        self.checksums: list[int] = []  # of each pass so far; all replacements share it

    @property
    def is_sparse(self) -> bool:
        return self.source.sparse

    def with_totals(self, n: int, weight: float, n_nonzero: int) -> "Chunked":
        return self.replace(n=n, weights=Weights(weight, weight, n_nonzero))

    def over_pieces(
        self, function: Callable[[DataMatrix], Any], combine: Combine
    ) -> Any:
        """Make one pass. Pieces without weight are left out, and give None."""
        tick = ticker(self.bar, self.source)
        if self.bar is not None:
            self.bar.set_postfix_str(f"pass {len(self.checksums) + 1}")
        each = partial(_with_checksum, function, self.names, self.prepare)
        checksum, result = self.source.reduce(each, partial(_both, combine), tick)
        self.checksums.append(checksum)
        if checksum != self.checksums[0]:
            raise ValueError(
                f"X changed between passes 1 and {len(self.checksums)}. Stop whatever "
                "writes to it, persist it if it is random, or use IncrementalPCA."
            )
        return result

    def summed(self, function: Callable[[DataMatrix], Array]) -> Array:
        """Add up a function of each piece's Z that is linear in the weights."""
        by = self.centring
        by = by and by._make(v if v is None else self.spec.host.asarray(v) for v in by)
        each = partial(_weighted, function, by, self.spec.bits)
        return self.spec.factorization.asarray(self.over_pieces(each, _add))

    def total(self, function: Callable[[DataMatrix], list[Array]]) -> Any:
        return self.over_pieces(function, _add_each)

    def gram(self, *, transposed: bool, basis: Array | None = None) -> Array:
        return self.summed(partial(_gram, basis))


# Dask must pickle these, and a spec cannot be.


def _with_checksum(
    function: Any, names: Any, prepare: Any, piece: DataMatrix
) -> tuple[int, Any]:
    piece = piece.replace(names=names)
    with piece.spec.exact():
        checksum = piece.checksum()
        piece = prepare(piece) if prepare and piece.n else piece
        return checksum, function(piece) if piece.weights.n_nonzero else None


def _both(combine: Combine, a: tuple[int, Any], b: tuple[int, Any]) -> tuple[int, Any]:
    if a[1] is None or b[1] is None:
        return hash((a[0], b[0])), a[1] if b[1] is None else b[1]
    return hash((a[0], b[0])), combine(a[1], b[1])


def _weighted(function: Any, by: Any, bits: int, piece: DataMatrix) -> Array:
    spec = piece.spec.with_bits(bits)
    by = by and by._make(v if v is None else spec.asarray(v) for v in by)
    result = function(piece.replace(spec=spec, centring=by))
    result *= piece.weights.total / piece.weights.mass  # its heaviest row counted as 1
    return result


def _add(a: Array, b: Array) -> Array:
    with spec_of(a).exact():
        return a + b


def _add_each(a: list[Array], b: list[Array]) -> list[Array]:
    return list(map(_add, a, b))


def _gram(basis: Array, piece: DataMatrix) -> Array:
    return piece.gram(transposed=False, basis=piece.spec.asarray(basis))
