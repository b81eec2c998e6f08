"""Everything a one-pass fit remembers, as a value that is replaced, never changed."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._backends import (
    HOST,
    Array,
    ArraySpec,
    float_type,
    lazy,
    memory,
    spec_of,
    type_name,
)
from .._backends.tracing import outside_trace
from .._core.model import Model
from .._core.moments import Moments, unscaled
from .._core.sketch import SLACK
from .._data import DataMatrix, matrix_of
from .._errors import check_enough, check_total, out_of_range
from .._options import Names, Options
from . import precision
from .finish import moved
from .one_pass import fit_moments
from .rank import known_count
from .run import moments_of
from .summaries import faded, merged, with_effective_count, with_sketch_of

MAX_FEATURES = 16_384  # of a d × d state that nobody asked for by name
# Small batches wait until they have this many rows, so they share one d × d pass.
_GATHER_ROWS = 8192
_GATHER_BATCHES = 1024


class Intake(NamedTuple):
    """How batches are to be measured."""

    options: Options
    bits: int | None  # of the products; None resolves what the options ask for
    half_life: float | None = None


class Waiting(NamedTuple):
    """Copies of small batches that are known to be finite."""

    rows: tuple[Array, ...]
    weights: tuple[Array | None, ...]
    n: int
    weight: float
    key: tuple[ArraySpec, Intake, str]  # equal for batches that wait together


@dataclass(frozen=True, eq=False)
class Stream:
    like: Array  # an empty array in the spec of the results
    d: int
    names: Names | None
    batches: int = 0
    sketch_size: int = 0  # 0 for the whole covariance
    local: Moments | None = None
    shared: Moments | None = None  # rows that every rank of a group already counts
    waiting: Waiting | None = None
    margin: precision.Margin = precision.Margin()  # noqa: RUF009
    extreme: bool = False  # its mean is so large that any batch might not fit beside it
    loaded: frozenset[bytes] = frozenset()  # the checkpoints that `local` holds rows of
    solved: dict[Options, Model] = field(default_factory=dict, init=False)

    @property
    def output(self) -> ArraySpec:
        return spec_of(self.like)

    @property
    def weight(self) -> float:
        if self.waiting and self.waiting.key[1].half_life:
            return self.settled().weight
        parts = self.local, self.shared, self.waiting
        return sum(part.weight for part in parts if part)

    @property
    def lossy(self) -> bool:
        return any(m and m.sketch and m.sketch.lossy for m in (self.local, self.shared))

    def add(self, data: DataMatrix, intake: Intake) -> "Stream":
        """Return the stream with one more batch."""
        check_total(data.weights.total + (0 if intake.half_life else self.weight))
        intake.options.dimension(data.d)
        # A reader may have measured the waiting batches already.
        stream: Stream = vars(self).get("_settled", self)
        stream = replace(stream, batches=self.batches + 1)
        if not data.weights.n_nonzero:
            return stream
        if self.sketch_size or self.extreme or (copy := _small_copy(data)) is None:
            return stream.settled()._with(data, intake)
        key, given = (data.spec, intake, type_name(copy)), data.weights.given
        if stream.waiting and stream.waiting.key != key:
            stream = stream.settled()
        old = stream.waiting or Waiting((), (), 0, 0.0, key)
        weights = None if given is None else data.spec.accumulation.copy(given)
        n, weight = old.n + data.n, old.weight + data.weights.total
        waiting = Waiting((*old.rows, copy), (*old.weights, weights), n, weight, key)
        stream = replace(stream, waiting=waiting)
        enough = n >= _GATHER_ROWS or len(waiting.rows) >= _GATHER_BATCHES
        return stream._flushed() if enough else stream

    def _with(self, data: DataMatrix, intake: Intake) -> "Stream":
        output, (options, bits, half_life), margin = self.output, intake, self.margin
        if half_life:
            older, newer = self._faded(data, half_life)
            stream = older._with(newer, intake._replace(half_life=None))
            return replace(stream, local=with_effective_count(stream.local, half_life))
        wide, local = output.factorization, self.local
        with nullcontext() if data.spec.single is output.single else output.exact():
            if size := self.sketch_size:
                local = with_sketch_of(local, data, size, options.standardize, output)
            elif bits or data.spec.bits == 64 or output.bits == 64:
                batch = moments_of(data, bits or 64, full=True)
                local = merged(local, unscaled(batch).to(output))
            else:
                local, margin = precision.added(local, data, options, margin, output)
            assert local is not None
            facts = wide.xp.sum(local.variances), wide.xp.max(wide.xp.abs(local.origin))
            total, mean = HOST.asarray(wide.xp.stack(facts)).tolist()
        # Taken, such a batch would leave no result that could be read.
        kind = HOST if options.standardize else output
        if not total <= kind.huge:
            raise out_of_range("The variances", f"float{kind.bits}")
        extreme = mean > math.sqrt(output.huge) / 8
        return replace(self, local=local, margin=margin, extreme=extreme)

    def _faded(self, data: DataMatrix, half_life: float) -> tuple["Stream", DataMatrix]:
        """Weigh the rows so far, and those of a batch, by how many follow them."""
        spec, count = data.spec.accumulation, data.weights.n_nonzero
        w = data.weights.given
        w = spec.ones(data.n) if w is None else w[:, 0]
        following = count - spec.xp.cumulative_sum(spec.asarray(w > 0))
        w = spec.xp.reshape(w * 0.5 ** (following / half_life), data.shape[:-1])
        share = 0.5 ** (count / half_life)
        local, shared = (m and faded(m, share) for m in (self.local, self.shared))
        options, allowed, wide_until = self.margin
        margin = precision.Margin(options, allowed * share, wide_until * share)
        older = replace(self, local=local, shared=shared, margin=margin)
        return older, data.weighted(w)

    def settled(self) -> "Stream":
        """Return the stream with no batch left waiting."""
        return self if self.waiting is None else self._settled

    @lazy
    def _settled(self) -> "Stream":
        """Kept here, so that a reader never writes to an estimator that is being fed."""
        assert self.waiting is not None
        with outside_trace(), self.waiting.key[0].exact():
            return self._flushed()

    def _flushed(self) -> "Stream":
        assert self.waiting is not None
        (spec, intake, _), (batches, weights) = self.waiting.key, self.waiting[:2]
        data = rows_of(batches)
        if any(w is not None for w in weights):
            filled = [
                spec.accumulation.ones(x.shape[0], 1) if w is None else w
                for x, w in zip(batches, weights, strict=True)
            ]
            data = data.weighted(spec.xp.concat(filled)[:, 0])
        return replace(self, waiting=None)._with(data, intake)

    def joined(self, other: "Stream") -> "Stream":
        """Return the stream of both sets of rows."""
        check_total(self.weight + other.weight)
        first = self if self.weight or not other.weight else other
        other = other.settled()
        output, local = first.output, self.local
        with output.exact():
            for part in (other.shared, other.local):
                local = merged(local, part and part.to(output))
        return replace(
            self,
            like=first.like,
            names=self.names or other.names,
            batches=self.batches + other.batches,
            sketch_size=max(self.sketch_size, other.sketch_size),
            local=local,
            loaded=self.loaded | other.loaded,
        )

    def to(self, spec: ArraySpec) -> "Stream":
        stream, spec = self.settled(), spec.with_bits(self.output.bits)
        local, shared = (m and m.to(spec) for m in (stream.local, stream.shared))
        other = replace(stream, like=spec.zeros(0), local=local, shared=shared)
        other.solved.update({key: moved(m, spec) for key, m in stream.solved.items()})
        return other

    def check_solvable(self, options: Options, *, faded: bool) -> None:
        """Raise if the rows so far are too few; the stream must be settled."""
        n = sum(part.n_nonzero_weights for part in (self.local, self.shared) if part)
        check_enough(n, self.weight, options.ddof, faded=faded)
        known_count(options, n, self.weight, self.d)

    def moments(self) -> Any:
        """Return those of all rows of a settled stream."""
        return merged(self.shared, self.local)

    def model(self, options: Options) -> Model:
        """Solve a settled stream for `options`, or recall having done so."""
        if (model := self.solved.get(options)) is None:
            with outside_trace(), self.output.exact():
                model = fit_moments(self.moments(), options, self.output, self.names)
            self.solved.clear()
            self.solved[options] = model
        return model


def rows_of(batches: tuple[Array, ...]) -> DataMatrix:
    return matrix_of(spec_of(batches[0]).xp.concat(batches), None, fitting=True)


def start(spec: ArraySpec, d: int, names: Names | None, sketch_size: int) -> Stream:
    """Return an empty stream, if its state fits in memory."""
    wide, each = spec.factorization, 8.0 * d * (2 * SLACK + 2)
    if not memory.fits(wide, size := each * sketch_size or 48.0 * d * d):
        most = int(memory.capacity(wide) / each)
        remedy = (
            f"A sketch_size of up to {most:,} would fit, and PCA.fit needs no state."
        )
        raise memory.too_large(wide, size, f"A stream of {d:,} features", remedy)
    return Stream(spec.zeros(0), d, names, sketch_size=sketch_size)


def sketch_size_for(asked: Any, n_components: Any, d: int) -> int:
    """Return the directions that a new stream's sketch keeps, or 0 if it needs none."""
    if asked != "auto":
        return int(asked)
    k = n_components if isinstance(n_components, int) else 0
    return 0 if d <= MAX_FEATURES else max(256, 8 * k)


def _small_copy(data: DataMatrix) -> Array | None:
    """Return a copy of a batch that can wait; later is too late to refuse it."""
    if data.n >= _GATHER_ROWS // 2:
        return None
    spec, xp, x = data.spec, data.spec.xp, data.read(slice(0, data.n))
    copy = xp.astype(x, float_type(x), copy=True)
    flat = xp.reshape(copy, (-1,))
    # Values so extreme that a square may leave the range are measured at once too.
    size = float(spec.probe(flat) if type_name(copy) == "float16" else flat @ flat)
    if spec.bits == 32:
        return copy if abs(size) < spec.huge / 64 else None
    usual = 1e-200 < size < 1e200 or size == 0 == xp.count_nonzero(flat)
    return copy if usual else None
