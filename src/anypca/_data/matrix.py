"""`DataMatrix`: the input as n × d rows that are read in blocks and never copied whole."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Protocol, Self, TypeVar

from .._backends import (
    HOST,
    RUN,
    Array,
    ArraySpec,
    Buffer,
    NDArray,
    float_type,
    memory,
    precision_named,
    spec_of,
    split,
    threads,
    type_name,
)
from .._backends.sums import add_up, inner, scatter
from .._core import precise
from .._core.affine import Affine, apply
from .._core.centring import Centring, centre, dithered
from .._errors import MissingValuesError
from .._options import Names
from . import blocks, sampling
from .weights import Weights, checked_weights

# For fewer entries than this, starting a thread costs more than it saves.
THREADED = 2**20
# With fewer rows than this for each column, adding two products costs too much beside them.
_ROWS_EACH = 2
_CACHED_BYTES = 2**21  # of the matrices that a pass over a stack takes at a time
# A stored entry of a sparse matrix takes about as long as this many dense ones.
_SPARSE_COST = 8
# The fewest rows or columns in a block for each kind of pass. With fewer, the overhead of
# the calls would dominate.
_SWEEP_LINES, THIN_PRODUCT_LINES, _PROJECTION_LINES, _PRODUCT_LINES = 16, 256, 512, 1024

Result = TypeVar("Result")
# Computes the results for a span of rows. It may write them into its last argument.
Part = Callable[[Any, slice, Buffer | None, Array], Array]
Work = Callable[[Iterator[slice], Buffer | None], list[Array]]
# Rows z, and optional columns r for the weighted sums `r.mT @ z`.
Block = tuple[Array, Array | None]
Operands = Callable[[slice], tuple[Array, Array]]  # gives a span's matrix and transpose


class ProgressBar(Protocol):
    """The part of a tqdm bar that is used."""

    def reset(self, total: int) -> object: ...
    def update(self, n: int = 1) -> object: ...
    def set_postfix_str(self, s: str) -> object: ...


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Part of Z with more digits: `(high + low) * inv_scale * sqrt_weights`."""

    high: Array
    low: Array
    inv_scale: Array
    sqrt_weights: Array


class DataMatrix:
    """The matrix Z = sqrt(weights) * centre(X), or a stack of them.

    A subclass says how to `read` part of X, and may have quicker forms of the passes.
    Instances are replaced, never changed.
    """

    batch: tuple[int, ...] = ()  # (count,) for a stack
    centring: Centring | None = None
    factor: Array = 1.0  # makes ZᵀZ the covariance
    stored: int | None = None  # the number of stored entries, if sparse
    bar: ProgressBar | None = None
    is_complex: bool = False  # each feature is two columns: real and imaginary part
    halves: bool = True  # rows of a half type may give results of that type

    def __init__(
        self,
        x: Array,
        spec: ArraySpec,
        names: Names | None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """`shape` is the sample axes followed by d. It defaults to the shape of `x`."""
        self.x, self.spec, self.names = x, spec, names
        self.shape = shape or tuple(x.shape)
        self.n, self.d = n, _ = math.prod(self.shape[:-1]), self.shape[-1]
        self.weights, self.precision = Weights.equal(n), precision_named(type_name(x))

    def replace(self, **changes: object) -> Self:
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | changes
        return other

    def weighted(self, sample_weight: Any, name: str = "sample_weight") -> Self:
        if sample_weight is None:
            return self
        # The matrices of a stack share their weights.
        spec, shape = self.spec.accumulation, self.shape[len(self.batch) : -1]
        return self.replace(weights=checked_weights(spec, sample_weight, shape, name))

    @property
    def is_sparse(self) -> bool:
        return self.stored is not None

    def unweighted(self) -> Self:
        return self.replace(weights=Weights.equal(self.n))

    def prepared(self, prepare: Callable[["DataMatrix"], "DataMatrix"]) -> "DataMatrix":
        """Pass each piece through a function; data in memory is one piece."""
        return prepare(self)

    def columns(self, at: NDArray) -> "DataMatrix | None":
        """Return only the columns at these ascending positions, if that is cheap."""
        return None

    def in_cache(self) -> list[Self]:
        """Cut a stack on the host into runs of matrices that a pass can keep in the cache.

        Cutting its rows instead would leave BLAS many short products.
        """
        assert self.centring is not None
        by, size = self.centring, min(self.n, RUN) * self.d * 8
        return [
            self.matrices(span).replace(
                batch=(count := span.stop - span.start,),
                shape=(count, self.n, self.d),
                centring=by.converted(itemgetter((span, ...))),
            )
            for span in blocks.cut(self.batch[0], max(1, _CACHED_BYTES // size))
        ]

    def matrices(self, span: slice) -> Self:
        """Make a stack read only some of its matrices. The caller corrects its shape."""
        return self.replace(x=self.x[span, ...])

    # Reading.

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        """Return part of X as a dense matrix, often a view, in its own type."""
        raise NotImplementedError

    def sqrt_weights(self, rows: slice) -> Array:
        if self.weights.sqrt is None:
            return self.spec.ones(rows.stop - rows.start, 1)
        return self.spec.asarray(self.weights.sqrt[rows, :])

    def block(
        self, rows: slice, columns: slice | None = None, buffer: Buffer | None = None
    ) -> Array:
        """Return part of Z, valid until `buffer` is used again."""
        by = self.centring
        assert by is not None
        if columns is not None:
            by = by.converted(lambda vector: vector[..., columns])
        z = centre(self.spec, self.read(rows, columns), by, buffer)
        plain = self.weights.sqrt is None
        return z if plain else self._weigh(z, self.sqrt_weights(rows))

    def _weigh(self, z: Array, sqrt_weights: Array) -> Array:
        if self.weights.counts.nonzero < self.n:  # a row left out may hold NaN
            z = self.spec.keep_rows(z, sqrt_weights > 0)
        z *= sqrt_weights
        return z

    def slab(
        self, span: slice, transposed: bool, buffer: Buffer | None = None
    ) -> Array:
        """Return some rows of Z, or of its transpose."""
        if transposed:
            return self.block(slice(0, self.n), span, buffer).mT
        return self.block(span, None, buffer)

    def spans(
        self,
        *,
        transposed: bool = False,
        least: int = 1,
        lanes: bool = False,
        copies: int = 0,
    ) -> list[slice]:
        """Cut the rows, or the columns, into blocks.

        On a device, leave room for the `lanes` of `scatter`, and for `copies` of a block.
        """
        spec = self.spec
        length, width = (self.d, self.n) if transposed else (self.n, self.d)
        entries = max(1, width * math.prod(self.batch))
        if spec.hardware.on_host:
            return blocks.host_spans(length, entries * spec.bits // 8, least)
        line = self._line_bytes(entries) + (spec.panel_bytes(width) if lanes else 0)
        line += copies * entries * spec.bits / 8
        size = length * entries * self.itemsize
        return blocks.device_spans(length, line, blocks.device_workspace(spec, size))

    def product_spans(self, copies: int = 0) -> list[slice]:
        """Cut the rows for their covariance, so that a short pass can be shared too."""
        is_worth = self.n * self.d >= THREADED and self.n >= _ROWS_EACH * self.d
        least = min(RUN, math.ceil(self.n / 2)) if is_worth else RUN
        return self.spans(least=least, lanes=True, copies=copies)

    @property
    def itemsize(self) -> int:
        return int(getattr(self.x, "itemsize", self.spec.bits // 8))

    def _line_bytes(self, entries: int) -> float:
        """Return the bytes that `entries` entries need while a block is being centred."""
        return entries * self.spec.bits / 4

    def workers(self, spans: list[slice], bytes_each: int) -> int:
        """Return how many threads should share some blocks."""
        entries = self.n * self.d if self.stored is None else _SPARSE_COST * self.stored
        tasks = len(spans) if entries >= THREADED else 1
        return threads.workers(self.spec, tasks, bytes_each)

    def product_workers(self) -> int:
        """Return how many threads share the pass for the covariance."""
        return self.workers(self.product_spans(), scatter_bytes(self.d))

    def reduce(
        self, spans: list[slice], work: Work, bytes_each: int = 0
    ) -> list[Array]:
        """Share the spans among threads, and add up the float64 sums from `work`."""
        if self.bar is not None:
            self.bar.reset(total=len(spans))
        elif len(spans) == 1:
            return work(iter(spans), None if self.spec.hardware.on_host else Buffer())

        def counted(mine: Iterator[slice]) -> Iterator[slice]:
            for span in mine:
                yield span
                if self.bar is not None:
                    self.bar.update()

        count = self.workers(spans, bytes_each)
        sums = threads.share(lambda mine: work(counted(mine), Buffer()), spans, count)
        return sums[0] if count == 1 else add_up(self.spec, sums)

    def over_pieces(
        self,
        function: Callable[["DataMatrix"], Result],
        combine: Callable[[Result, Result], Result],
    ) -> Result | None:
        """Combine a function's results over the pieces. Data in memory is one piece."""
        return function(self)

    def total(self, function: Callable[["DataMatrix"], list[Array]]) -> list[Array]:
        """Add up a function's arrays over the pieces."""
        return function(self)

    # Passes that solvers ask for.

    def is_plain(self) -> bool:
        """Say whether X is a matrix of NumPy, torch or CuPy that needs no conversion."""
        return False

    def rough_centring(self, *, covariance: bool) -> Centring:
        """Estimate the mean from a few runs of rows; exact for a constant column."""
        spec, n, at = self.spec, self.n, self.weights.heaviest
        first = self.read(slice(at, at + 1))
        anchor = spec.asarray(first)[..., 0, :]
        runs = sampling.runs_for_mean(n, self.d)

        def sample(read: Callable[[slice], Array]) -> Array:
            parts = [read(run) for run in runs]
            return parts[0] if len(parts) == 1 else spec.xp.concat(parts, axis=-2)

        z = centre(spec, sample(self.read), Centring(shift=anchor))
        if self.weights.sqrt is None:
            r, mass = spec.ones(z.shape[-2]), z.shape[-2] + 1  # the anchor counts too
        else:
            z = self._weigh(z, r := sample(self.sqrt_weights))
            # A sampled row stands for many rows, but the anchor only for itself. Counted in
            # full, it would outweigh the sample if the weights are very uneven.
            r, mass = r[:, 0], spec.xp.sum(r * r) + z.shape[-2] / n
        shift = anchor + (r @ z) / mass
        # Products in a wider type than the data's have digits to spare.
        if covariance and spec_of(first).bits == spec.bits:
            shift = dithered(spec, shift, (r @ spec.xp.abs(z)) / mass)
        if len(runs) == 1 or self.batch or not spec.hardware.on_host:
            return Centring(shift=shift)
        return Centring(shift=shift, inv_scale=sampling.lift_of_tiny_columns(spec, z))

    def sample(self, rows: int) -> Array:
        """Return up to `rows` rows of Z with nonzero weight, in runs spread over Z."""
        runs, spec = sampling.runs_for_spectrum(self.n, rows), self.spec
        if self.weights.sqrt is not None:
            z = spec.xp.concat([self.block(run) for run in runs])
            return z[spec.xp.concat([self.sqrt_weights(run)[:, 0] for run in runs]) > 0]
        assert self.centring is not None
        return centre(
            spec, spec.xp.concat([self.read(run) for run in runs]), self.centring
        )

    def squares(self, products: ArraySpec) -> list[Array]:
        """Return the diagonal of ZᵀZ, and the weighted sum of Z's rows, in float64."""
        spans = self.spans(least=_SWEEP_LINES)

        def terms(mine: Iterator[slice], buffer: Buffer | None) -> Iterator[Block]:
            ones = products.ones(spans[0].stop, 1)
            for span in mine:
                z = products.asarray(self.block(span, None, buffer))
                r = same = ones[: span.stop - span.start, :]
                if self.weights.sqrt is not None:
                    r = products.asarray(self.sqrt_weights(span))
                sums = inner(products, r, z)[..., 0, :]
                z *= z
                yield inner(products, same, z)[..., 0, :], sums

        def work(mine: Iterator[slice], buffer: Buffer | None) -> list[Array]:
            return add_up(products, terms(mine, buffer))

        return self.reduce(spans, work, line_bytes(_SWEEP_LINES) * self.d)

    def gram(self, *, transposed: bool, basis: Array | None = None) -> Array:
        """Return ZᵀZ, or ZZᵀ if `transposed`, in the coordinates of `basis` if given."""

        def block(span: slice, buffer: Buffer | None) -> Array:
            if basis is not None and self.spec.bits == 32:
                return self._precise_scores(span, transposed, basis)
            z = self.slab(span, transposed, buffer)
            return z if basis is None else z @ basis.mT

        def work(mine: Iterator[slice], buffer: Buffer | None) -> list[Array]:
            return self.scatter(self.spec, ((block(s, buffer), None) for s in mine))

        spans = self.spans(transposed=transposed, least=RUN, lanes=True)
        held = scatter_bytes(self.n if transposed else self.d)
        return self.reduce(spans, work, held)[0]

    def scatter(self, spec: ArraySpec, pairs: Iterable[Block]) -> list[Array]:
        """Return what `ArraySpec.scatter` does."""
        # A stack has enough matrices to keep a GPU busy, so it uses the portable `scatter`.
        return scatter(spec, pairs) if self.batch else spec.scatter(pairs)

    def _precise_scores(self, span: slice, transposed: bool, basis: Array) -> Array:
        """Return `slab @ basis.mT`, with more digits than float32 would leave it."""
        spec, everything = self.spec, slice(0, self.n if transposed else self.d)
        z = self.difference(*((everything, span) if transposed else (span, everything)))
        inv_scale, r = z.inv_scale, z.sqrt_weights
        if transposed:
            return (
                precise.product(spec, z.high.mT, z.low.mT, r.mT, basis) * inv_scale.mT
            )
        return precise.product(spec, z.high, z.low, inv_scale, basis) * r

    def difference(self, rows: slice, columns: slice) -> Difference:
        spec = self.spec
        assert self.centring is not None
        by = self.centring.converted(lambda vector: vector[..., None, columns])
        shift, shift_lo = by.shift, 0.0 if by.shift_lo is None else by.shift_lo
        inv_scale = (
            spec.ones(1, shift.shape[-1]) if by.inv_scale is None else by.inv_scale
        )
        r = self.sqrt_weights(rows)
        x = spec.xp.where(r > 0, spec.asarray(self.read(rows, columns)), shift)
        high, low = precise.difference(x, shift, shift_lo)
        return Difference(high=high, low=low, inv_scale=inv_scale, sqrt_weights=r)

    def rmatmat(self, left: Array, *, small_mean: bool = False) -> Array:
        """Return Zᵀ @ left. A `small_mean` may be taken out after the product."""
        spec, spans = self.spec, self.spans(transposed=True, least=_PRODUCT_LINES)

        def part(span: slice, buffer: Buffer | None, out: Array) -> Array:
            return spec.addmm(self.slab(span, True, buffer), left, None, out)

        shape = *self.batch, self.d, left.shape[-1]
        # This follows an `eigh`, after which BLAS's threads would compete with ours.
        return blocks.join(spec, part, spans, shape, spec.dtype, 1, len(self.batch))

    def raw_blocks(self, width: int) -> tuple[list[slice], Operands]:
        """Return spans of X, and a function that gives a span's matrix and transpose.

        They are to be multiplied by `width` vectors.
        """

        def pair(span: slice) -> tuple[Array, Array]:
            x = self.spec.asarray(self.read(span))
            return x, x.mT

        return self.spans(least=THIN_PRODUCT_LINES), pair

    def raw_is_bounded(self, bound: float) -> bool:
        """Say whether X can be multiplied as stored, with entries below `bound`.

        A row of zero weight may hold NaN or huge values, and only `block` masks them.
        """
        return self.weights.counts.nonzero == self.n

    def checksum(self) -> int:
        """Return a checksum of X, to detect a source that changes between passes."""
        return hash((self.shape, self.spec.checksum(self.x)))

    def peaks(self) -> Array:
        """Return the largest magnitude in each column of Z."""
        xp, peak = self.spec.xp, self.spec.zeros(1)
        for span in self.spans():
            peak = xp.maximum(peak, xp.max(xp.abs(self.block(span)), axis=-2))
        return peak

    def may_be_bad(self, rows: slice) -> bool:
        """Say whether some rows must be read to rule out NaN and infinity in them."""
        return True

    def first_bad_value(self) -> ValueError | None:
        """Return the error for the first NaN or infinity in X, or None if it has none."""
        flat = self.replace(batch=(), n=math.prod(self.shape[:-1]))
        spec, xp = self.spec, self.spec.xp
        if self.batch and self.weights.sqrt is not None:
            roots = xp.tile(self.weights.sqrt, (*self.batch, 1))
            flat.weights = replace(self.weights, sqrt=roots)
        spans = list(filter(flat.may_be_bad, flat.spans()))
        for span in spans:
            x = spec.detach(spec.asarray(flat.read(span)))
            bad = ~xp.isfinite(x) & (flat.sqrt_weights(span) > 0)
            if xp.any(bad):
                first = spec.true_indices(xp.reshape(bad, (-1,)))[0]
                row, column = divmod(int(first), bad.shape[-1])
                at = HOST.xp.unravel_index(span.start + row, self.shape[:-1])
                index = tuple(map(int, at))
                feature = column // (1 + self.is_complex)
                name = self.names[feature] if self.names else feature
                where = (
                    f"first at row {index if index[1:] else index[0]}, column {name!r}"
                )
                if not xp.isnan(x[row, column]):
                    return ValueError(f"X contains infinity, {where}. Drop or mask it.")
                missing = (
                    xp.isnan(spec.asarray(flat.read(s))) & (flat.sqrt_weights(s) > 0)
                    for s in spans
                )
                count = sum(int(xp.count_nonzero(each)) for each in missing)
                if self.is_complex:
                    return ValueError(f"X contains NaN, {where}. Drop or mask it.")
                return MissingValuesError(
                    f"X contains NaN: {count:,} missing value(s), null or masked, {where}. "
                    "Drop those rows, impute them, or use anypca.PCA(missing='em')."
                )
        return None

    # Passes that give a result for each row.

    def for_products(self, projected_to: int | None = None) -> Self:
        """Return the rows in a type whose products settings such as TF32 do not affect.

        If the rows will only be projected, to `projected_to` values each, they may stay in
        float32: `project` then uses split products.
        """
        if (products := self.spec.for_products()) is self.spec:
            return self
        if projected_to and not (self.batch or self.is_sparse):
            splits = split.pays(self.spec, self.n * self.d * projected_to)
            return self if splits else self.replace(spec=products)
        return self.replace(spec=products)

    def project(self, steps: Sequence[Affine]) -> Array:
        """Return the rows of X after some affine maps."""
        spec, shift, last = self.spec, steps[0].shift, steps[-1]
        tf32 = spec.hardware.slow_float64 and spec.for_products() is not spec

        def part(data: Self, span: slice, buffer: Buffer | None, out: Array) -> Array:
            return apply(spec, steps, data.read(span), buffer, out, under_tf32=tf32)

        cheap = shift is None and len(steps) == 1 and not tf32 and last.factors is None
        return self.map(part, last.matrix.shape[-1], cheap=cheap)

    def map_spans(self, cheap: bool) -> list[slice]:
        """Cut the rows for `map`, or return no spans if they are best taken at once."""
        # The gradient of each slice would be as large as the whole input.
        is_whole = self.spec.may_have_derivative(self.x)
        return [] if is_whole else self.spans(least=_PROJECTION_LINES)

    def map(
        self, part: Part, width: int | None, *, cheap: bool = False, halves: bool = True
    ) -> Array:
        """Apply `part` to blocks of rows, and join the results: `width` values a row, or 1.

        The results have the input's float type, or at least float32 if `halves` is false.
        `cheap` says that `part` does not copy its rows.
        """
        halves = halves and self.halves and bool(width)
        spec, dtype = self.spec, float_type(self.x, halves=halves)
        if width and not spec.is_traced(self.x):
            shape = *self.batch, self.n, width
            memory.require_result(spec, shape, "Pass fewer rows at a time.")
        if self.n < 2 or len(spans := self.map_spans(cheap)) < 2:
            y = part(self, slice(0, self.n), None, None)
        else:
            shape = (*self.batch, self.n, *([width] if width else []))
            count = self.workers(
                spans, 0 if self.stored else line_bytes(_PROJECTION_LINES) * self.d
            )
            each, axis = partial(part, self), len(self.batch)
            with threads.one_blas_thread(count):
                y = blocks.join(spec, each, spans, shape, dtype, count, axis)
        return y if y.dtype == dtype else spec.xp.astype(y, dtype)


def line_bytes(lines: int) -> int:
    """Return a thread's bytes for each column of a block and of a result of its size."""
    return 16 * lines


def scatter_bytes(size: int) -> int:
    """Return the bytes that one thread needs to sum a size × size product."""
    return 8 * RUN * size + 16 * size**2
