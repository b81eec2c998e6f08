"""Everything a one-pass fit remembers, as a value that is replaced, never changed."""

import math
from dataclasses import dataclass, field, replace

from ._backend import (
    Array,
    Place,
    Sparse,
    full_precision,
    lazy,
    place_of,
    require,
    to_host,
)
from ._model import Model, build
from ._moments import Moments, measure, merge
from ._options import Options
from ._rank import most_components
from ._rows import Names, Rows
from ._solvers import Problem, covariance
from ._validation import as_rows, check_enough, check_total, warn, weigh

MAX_FEATURES = 16_384
# Small batches wait until they have this many rows, so they share one d × d pass.
_GATHER_ROWS = 8192
_GATHER_BATCHES = 1024


@dataclass(frozen=True, eq=False)
class Waiting:
    """Copies of small batches that are known to be finite."""

    rows: tuple[Array, ...]
    weights: tuple[Array | None, ...]
    n: int
    weight: float
    key: tuple[object, ...]  # batches wait together only if this is equal
    bits: int | None


@dataclass(frozen=True, eq=False)
class Stream:
    like: Array  # an empty array in the place of the results
    d: int
    names: Names | None
    batches: int = 0
    local: Moments | None = None
    shared: Moments | None = None  # rows that every rank of a group already counts
    waiting: Waiting | None = None
    solved: dict[Options, Model] = field(default_factory=dict, init=False)

    @property
    def home(self) -> Place:
        return place_of(self.like)

    @property
    def weight(self) -> float:
        parts = self.local, self.shared, self.waiting
        return sum(part.weight for part in parts if part)

    def add(self, rows: Rows, bits: int | None) -> "Stream":
        """Return the stream with one more batch, whose products take `bits`."""
        check_total(self.weight + rows.weights.total)
        stream = replace(self, batches=self.batches + 1)
        if not rows.weights.live:
            return stream
        with full_precision(rows.place):
            copy = _small_finite_copy(rows)
            if copy is None:
                return stream.including(measure(rows, full=True, bits=bits))
        key = rows.place.key, bits
        if stream.waiting and stream.waiting.key != key:
            stream = stream.settled()
        old, given = (
            stream.waiting or Waiting((), (), 0, 0.0, key, bits),
            rows.weights.given,
        )
        waiting = replace(
            old,
            rows=(*old.rows, copy),
            weights=(
                *old.weights,
                None if given is None else place_of(given).own(given),
            ),
            n=old.n + rows.n,
            weight=old.weight + rows.weights.total,
        )
        stream = replace(stream, waiting=waiting)
        enough = waiting.n >= _GATHER_ROWS or len(waiting.rows) >= _GATHER_BATCHES
        return stream.settled() if enough else stream

    def including(self, moments: Moments | None) -> "Stream":
        with full_precision(self.home):
            moved = moments and moments.to(self.home.wide)
            return replace(self, local=merge(self.local, moved))

    def settled(self) -> "Stream":
        """Return the stream with no batch left waiting."""
        return self if self.waiting is None else self._settled

    @lazy
    def _settled(self) -> "Stream":
        """Kept here, so that a reader never writes to an estimator that is being fed."""
        assert self.waiting is not None
        batches, weights = self.waiting.rows, self.waiting.weights
        place = place_of(batches[0])
        with full_precision(place):
            rows = as_rows(place.xp.concat(batches), None, fitting=True)
            if any(w is not None for w in weights):
                filled = [
                    place.widest.ones(x.shape[0], 1) if w is None else w
                    for x, w in zip(batches, weights, strict=True)
                ]
                rows = weigh(rows, place.xp.concat(filled)[:, 0])
            moments = measure(rows, full=True, bits=self.waiting.bits)
        return replace(self, waiting=None).including(moments)

    def moments(self) -> Moments | None:
        stream = self.settled()
        with full_precision(self.home):
            return merge(stream.shared, stream.local)

    def joined(self, other: "Stream") -> "Stream":
        """Return the stream of both sets of rows."""
        check_total(self.weight + other.weight)
        first = (
            self if self.weight or not other.weight else replace(self, like=other.like)
        )
        both = replace(
            first, batches=self.batches + other.batches, names=self.names or other.names
        )
        return both.including(other.moments())

    def to(self, place: Place) -> "Stream":
        stream, place = self.settled(), place.with_bits(self.home.bits)
        moved = replace(
            stream,
            like=place.zeros(0),
            local=stream.local and stream.local.to(place.wide),
            shared=stream.shared and stream.shared.to(place.wide),
        )
        moved.solved.update(
            {key: model.to(place) for key, model in stream.solved.items()}
        )
        return moved

    def check_solvable(self, options: Options) -> None:
        """Raise if the rows so far are too few; the stream must be settled."""
        live = sum(part.live for part in (self.local, self.shared) if part)
        check_enough(live, self.weight, options.ddof)
        most_components(options, live, self.weight, self.d)

    def model(self, options: Options) -> Model:
        """Solve for `options`, or recall having done so."""
        if (model := self.solved.get(options)) is None:
            moments = self.moments()
            assert moments is not None
            with full_precision(self.home):
                model = _solve(Problem.of(moments, options, self.home), self.names)
            self.solved.clear()
            self.solved[options] = model
        return model


def start(like: Array, d: int, names: Names | None) -> Stream:
    """Return an empty stream, if its d × d state is within the limits."""
    check_size(d, place_of(like))
    return Stream(like, d, names)


def check_size(d: int, place: Place) -> None:
    remedy = (
        "Use PCA on an array, a memmap or a sparse matrix, which needs no such state."
    )
    if d > MAX_FEATURES:
        raise ValueError(
            f"A stream is limited to {MAX_FEATURES:,} features, but X has {d:,}: its "
            f"d × d state would take {8 * d * d / 2**30:,.1f} GiB. {remedy}"
        )
    require(place.wide, 48.0 * d * d, f"A stream of {d:,} features", remedy)


def _small_finite_copy(rows: Rows) -> Array | None:
    """Return a copy of a batch that can wait; later is too late to refuse it."""
    if rows.n >= _GATHER_ROWS // 2:
        return None
    place = rows.place
    copy = rows.raw(slice(0, rows.n))
    copy = copy if isinstance(rows.data, Sparse) else place.own(copy)
    flat = place.xp.reshape(copy, (-1,))
    size = float(flat @ flat)
    # Values so extreme that a square may leave the range are measured at once too.
    return (
        copy
        if size == 0 == place.xp.count_nonzero(flat) or 1e-200 < size < 1e200
        else None
    )


def _solve(problem: Problem, names: Names | None) -> Model:
    spectrum = covariance.solve(problem, None)
    d, eps = problem.rule.d, problem.moments.eps
    # No second pass will check these, so they must also cover a cluster of noise.
    spectrum = replace(spectrum, errors=spectrum.errors * (1 + math.sqrt(d) / 64))
    model = build(problem, spectrum, names)
    values = to_host(model.variances)[: problem.scaling.rank]
    bound = (64 + math.sqrt(d)) * eps
    if doubtful := int((values < bound * values[:1]).sum()):
        wider = ", refit with compute_dtype='float64'" if eps > problem.wide.eps else ""
        warn(
            f"{doubtful} of {model.k} variances are below {bound:.1e} of the first, the "
            f"error bound of a single pass. Lower n_components{wider}, or use PCA on an "
            "array that can be read twice."
        )
    return model
