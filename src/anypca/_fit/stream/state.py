"""Everything a stream remembers, as a value that is replaced and never changed."""

import hashlib
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from ..._backends import HOST, Array, ArraySpec, lazy, memory, spec_of
from ..._backends.tracing import outside_trace
from ..._core.model import Model
from ..._core.moments import Moments, RowCounts, unscaled
from ..._core.sketch import SLACK
from ..._data import DataMatrix
from ..._errors import check_enough, check_total
from ..._options import Names, Options
from ..._solvers.costs import MATRIX_BYTES
from ..merging import merged
from ..move import moved
from ..steps.moments_pass import moments_of
from ..steps.n_components import known_count
from ..steps.ranges import check_moments, has_extreme_mean
from . import fading, precision, sketching
from .solving import solved
from .waiting import Intake, Waiting, copy_that_can_wait


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream:
    like: Array  # an empty array in the spec of the results
    d: int
    names: Names | None
    is_complex: bool = False  # if so, d is twice the number of features
    batches: int = 0
    sketch_size: int = 0  # 0 for the whole covariance
    local: Moments | None = None
    shared: Moments | None = None  # rows that every rank of a group already counts
    waiting: Waiting | None = None
    margin: precision.Margin = precision.UNKNOWN_MARGIN
    # The mean is so large that any batch might cause an overflow and have to be refused. So
    # batches are measured at once, and are not buffered.
    extreme: bool = False
    # The fingerprints of the checkpoints whose rows are in `local`.
    loaded: frozenset[bytes] = frozenset()
    solved: dict[Options, Model] = field(default_factory=dict, init=False)

    @property
    def output(self) -> ArraySpec:
        return spec_of(self.like)

    @property
    def parts(self) -> int:
        return 1 + self.is_complex

    @property
    def n_features(self) -> int:
        return self.d // self.parts

    @property
    def weight(self) -> float:
        if self.waiting and self.waiting.intake.half_life:
            return self.settled().weight
        parts = self.local, self.shared, self.waiting
        return sum(part.weight for part in parts if part)

    @property
    def lossy(self) -> bool:
        return any(m and m.sketch and m.sketch.lossy for m in (self.local, self.shared))

    def add(self, data: DataMatrix, intake: Intake) -> "Stream":
        """Return the stream with one more batch."""
        counts = data.weights.counts
        check_total(counts.weight + (0 if intake.half_life else self.weight))
        intake.options.dimension(data.d)
        # Reading a result may have measured the buffered batches already.
        stream: Stream = vars(self).get("_settled", self)
        batches = self.batches + 1
        if not counts.nonzero:
            return replace(stream, batches=batches)
        if (
            0 < self.sketch_size < self.d
            or self.extreme
            or (copy := copy_that_can_wait(data)) is None
        ):
            return replace(stream, batches=batches).settled()._measuring(data, intake)
        if stream.waiting and not stream.waiting.accepts(data.spec, intake, copy):
            stream = stream.settled()
        waiting = stream.waiting or Waiting(spec=data.spec, intake=intake)
        waiting = waiting.with_batch(data, copy)
        stream = replace(stream, batches=batches, waiting=waiting)
        return stream._flushed() if waiting.is_full else stream

    def joined(self, other: "Stream", options: Options) -> "Stream":
        """Return the stream of both sets of rows."""
        check_total(self.weight + other.weight)
        mine, theirs = self.settled(), other.settled()
        first = mine if mine.weight or not theirs.weight else theirs
        output, local = first.output, mine.local
        with output.exact():
            shared = None if _same_rows(mine.shared, theirs.shared) else theirs.shared
            for part in filter(None, (shared, theirs.local)):
                local = merged(local, part.to(output))
            both = replace(
                mine,
                like=first.like,
                batches=mine.batches + theirs.batches,
                sketch_size=max(mine.sketch_size, theirs.sketch_size),
                local=local,
                loaded=mine.loaded | theirs.loaded,
            )
            return both.checked(options)

    def shares_rows(self, other: "Stream") -> bool:
        """Say whether both streams are known to hold the rows of the same checkpoint."""
        if not (self.loaded or other.loaded):
            return False
        # A stream that has had no batch since it was saved counts as that checkpoint.
        mine, theirs = (
            each.loaded | {fingerprint(m) for m in [each.settled().local] if m}
            for each in (self, other)
        )
        return not mine.isdisjoint(theirs)

    def checked(self, options: Options) -> "Stream":
        """Raise if the new moments are out of range, so that no result could be read."""
        if self.local or self.shared:
            # The range check does not need the sketches, which would be costly to merge.
            parts = (
                part and replace(part, sketch=None)
                for part in (self.shared, self.local)
            )
            check_moments(self.output, _all_of(*parts), options.standardize)
        return self.with_extreme_noted()

    def with_extreme_noted(self) -> "Stream":
        parts = filter(None, (self.local, self.shared))
        extreme = any(has_extreme_mean(self.output, part) for part in parts)
        return self if extreme == self.extreme else replace(self, extreme=extreme)

    def settled(self) -> "Stream":
        """Return the stream with all buffered batches merged into its moments."""
        return self if self.waiting is None else self._settled

    def to(self, spec: ArraySpec) -> "Stream":
        stream, spec = self.settled(), spec.with_bits(self.output.bits)
        local, shared = (m and m.to(spec) for m in (stream.local, stream.shared))
        other = replace(stream, like=spec.zeros(0), local=local, shared=shared)
        other = other.with_extreme_noted()
        other.solved.update({key: moved(m, spec) for key, m in stream.solved.items()})
        return other

    def check_solvable(self, options: Options, *, faded: bool) -> None:
        """Raise if the rows so far are too few; the stream must be settled."""
        parts = [part.counts for part in (self.local, self.shared) if part]
        counts = sum(parts[1:], parts[0]) if parts else RowCounts.unweighted(0)
        check_enough(counts.nonzero, counts.weight, options.ddof, faded=faded)
        known_count(options, counts, self.d)

    def moments(self) -> Moments:
        """Return the moments of all rows. The stream must be settled, and not empty."""
        return _all_of(self.shared, self.local)

    def model(self, options: Options) -> Model:
        """Return the model of a settled stream for `options`. The last one is cached."""
        if (model := self.solved.get(options)) is None:
            with outside_trace(), self.output.exact():
                model = solved(self.moments(), self.names, options, self.output)
            self.solved.clear()
            self.solved[options] = model
        return model

    @lazy
    def _settled(self) -> "Stream":
        """Cached here, so that reading never writes to an estimator that is being fed."""
        assert self.waiting is not None
        with outside_trace(), self.waiting.spec.exact():
            return self._flushed()

    def _flushed(self) -> "Stream":
        assert self.waiting is not None
        rows, intake = self.waiting.rows(), self.waiting.intake
        return replace(self, waiting=None)._measuring(rows, intake)

    def _measuring(self, data: DataMatrix, intake: Intake) -> "Stream":
        """Return the stream with the moments of some rows merged in."""
        stream, output, options = self, self.output, intake.options
        same_library = type(data.spec) is type(output)
        if (
            output.has_current_device
            and same_library
            and data.spec.device != output.device
        ):
            stream = self.to(data.spec)._measuring(data, intake)
            with output.exact():
                return stream.to(output)
        if half_life := intake.half_life:
            stream = self._faded(0.5 ** (data.weights.counts.nonzero / half_life))
            data = fading.faded_batch(data, half_life)
        local, margin = stream.local, stream.margin
        with nullcontext() if data.spec.single is output.single else output.exact():
            if size := self.sketch_size:
                local = sketching.with_batch(
                    local, data, size, options.standardize, output
                )
            elif intake.bits or data.spec.bits == 64 or output.bits == 64:
                batch = moments_of(
                    data, data.spec.with_bits(intake.bits or 64), covariance=True
                )
                local = merged(local, unscaled(batch).to(output))
            else:
                local, margin = precision.with_batch(
                    local, data, options, margin, output
                )
            if half_life:
                local = fading.with_capped_count(local, half_life)
            return replace(stream, local=local, margin=margin).checked(options)

    def _faded(self, share: float) -> "Stream":
        local, shared = (
            fading.faded(self.local, share),
            fading.faded(self.shared, share),
        )
        return replace(
            self, local=local, shared=shared, margin=self.margin.faded(share)
        )


def start(
    spec: ArraySpec, d: int, names: Names | None, sketch_size: int, is_complex: bool
) -> Stream:
    """Return an empty stream, if its state fits in memory."""
    # Shrinking a sketch needs two copies of its rows, and two arrays of the result's size.
    float64, each = spec.factorization, 8.0 * d * (2 * SLACK + 2)
    if not memory.fits(
        float64, size := each * min(sketch_size, d) or MATRIX_BYTES * d * d
    ):
        parts = 1 + is_complex
        most = int(memory.capacity(float64) / each / parts)
        remedy = (
            f"A sketch_size of up to {most:,} would fit, and PCA.fit needs no state."
        )
        raise memory.too_large(
            float64, size, f"A stream of {d // parts:,} features", remedy
        )
    if not sketch_size:
        memory.check_eigh(float64, d, "An exact stream", "Set sketch_size.")
    return Stream(
        like=spec.zeros(0),
        d=d,
        names=names,
        sketch_size=sketch_size,
        is_complex=is_complex,
    )


def fingerprint(moments: Moments) -> bytes:
    """Return a hash that is equal only for the moments of the same rows."""
    with moments.spec.exact():
        content = [
            HOST.asarray(x).tobytes() for x in (moments.origin, moments.variances)
        ]
    counts = moments.counts.weight, moments.counts.nonzero
    return hashlib.sha256(b"".join(content) + repr(counts).encode()).digest()


def _same_rows(a: Moments | None, b: Moments | None) -> bool:
    return a is not None and b is not None and fingerprint(a) == fingerprint(b)


def _all_of(shared: Moments | None, local: Moments | None) -> Moments:
    moments = merged(shared, local) if local else shared
    assert moments is not None
    return moments
