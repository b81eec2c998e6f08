"""Everything a stream remembers, as a value that each batch replaces."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from ..._backends import HOST, Array, ArraySpec, memory, spec_of, threads
from ..._backends.tracing import outside_trace
from ..._core import pairs
from ..._data import DataMatrix
from ..._data.weights import RowCounts
from ..._errors import check_enough, check_total, out_of_range
from ..._model.model import Model
from ..._moments import allowance
from ..._moments.kernels import Kernel
from ..._moments.merging import (
    check_single,
    merged,
    merged_streams,
    with_covariance,
    with_rows,
)
from ..._moments.moments import Moments, diagonal_of, unscaled
from ..._moments.passes import moments_by
from ..._moments.sketch import SLACK
from ..._options import Names, Options
from ..._shapes import Shape
from ..._solvers.costs import MATRIX_BYTES
from ..plan import known_count
from . import fading, origins, sketching
from .origins import Origins
from .solving import solved, whole_spectrum
from .waiting import (
    Batch,
    Intake,
    Waiting,
    batch_that_can_wait,
    checked_copy,
    is_short,
)

# Values that are this many times smaller than the square root of the type's largest number
# can be subtracted, squared and averaged without overflow.
_HEADROOM = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream:
    like: Array  # an empty array in the spec of the results
    d: int
    names: Names | None
    is_complex: bool = False  # if so, d is twice the number of features
    stack: Shape = ()  # see `stacked.py`
    batches: int = 0
    sketch_size: int = 0  # 0 for an exact stream
    local: Moments | None = None
    shared: Moments | None = None  # rows that every rank of a group already counts
    waiting: Waiting | None = None
    margin: allowance.Margin = allowance.UNKNOWN_MARGIN
    # The options that the batches' kernels were chosen for, as `judged` gives them.
    judged_for: frozenset[Options] = frozenset()
    # What decided how the last batch was read, if it is waiting and was a plain matrix.
    last: tuple[object, ...] = ()
    # The mean is so large that any batch might cause an overflow and have to be refused. So
    # batches are measured at once, and are not buffered.
    extreme: bool = False
    # The local origins cover the rows that are waiting too.
    local_origins: Origins = field(default_factory=lambda: origins.NONE)
    shared_origins: Origins = field(default_factory=lambda: origins.NONE)
    # The covariance would not fit in memory, so there are no moments, only one solution.
    is_final: bool = False
    # The last solution, which is the one thing that is filled in afterwards.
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
        """The rows that are waiting count in full, as they fade only when measured."""
        if self.is_final:
            return float(next(iter(self.solved.values())).weight)
        parts = self.local, self.shared, self.waiting
        return sum(part.weight for part in parts if part)

    @property
    def reduction(self) -> bytes | None:
        """Equal for the streams whose `shared` rows are the result of one `all_reduce`."""
        if (shared := self.shared) is None:
            return None
        with shared.spec.exact():
            counts = shared.counts.weight, shared.counts.nonzero
            rows = origins.fingerprint(shared.origin, shared.variances, *counts)
        return rows + self.shared_origins.tobytes()

    def blank(self) -> "Stream":
        """Return a stream that could take the same rows, and has none."""
        empty = start(self.output, self.d, None, self.sketch_size, self.is_complex)
        return replace(empty, stack=self.stack)

    def with_origin(self) -> "Stream":
        """Mark the first rows that a stream has been given itself."""
        if len(self.local_origins) or not (self.local or self.waiting):
            return self
        return replace(self, local_origins=origins.new())

    def add(self, data: DataMatrix, intake: Intake) -> "Stream":
        """Return the stream with one more batch."""
        counts = data.weights.counts
        check_total(counts.weight + (0 if intake.half_life else self.weight))
        intake.options.dimension(data.d)
        stream = replace(self, batches=self.batches + 1, last=())
        if not counts.nonzero:
            return stream
        if (
            0 < self.sketch_size < self.d
            or self.extreme
            or (batch := batch_that_can_wait(data, intake)) is None
        ):
            return stream.settled()._measuring(data, intake)
        if self.waiting and not self.waiting.accepts(data.spec, intake, batch.rows):
            stream = stream.settled()
        waiting = stream.waiting or Waiting(data.spec, intake, intake.room(self.d))
        stream = replace(stream, waiting=waiting.with_batch(batch, counts.weight))
        return (
            stream._flushed() if stream.waiting and stream.waiting.is_full else stream
        )

    def with_more(self, x: Array) -> "Stream | None":
        """Do what `add` does with an unweighted matrix like the last, if it only waits.

        For a few rows, working out what kind of input it is would cost more than the rest.
        """
        waiting, (n, d) = self.waiting, x.shape
        if not (
            waiting and n and d == self.d and is_short(n, d, x.itemsize, waiting.intake)
        ):
            return None
        if (copy := checked_copy(waiting.spec, x)) is None:
            return None
        if (waiting := waiting.with_batch(Batch(copy), n)).is_full:
            return None
        other = object.__new__(Stream)  # `replace` would double the time
        vars(other).update(
            vars(self), batches=self.batches + 1, waiting=waiting, solved={}
        )
        return other

    def joined(self, other: "Stream", options: Options) -> "Stream":
        """Return the stream of both sets of rows."""
        mine, theirs = self.settled(), other.settled()
        if theirs.shared and theirs.reduction == mine.reduction:
            theirs = replace(theirs, shared=None, shared_origins=origins.NONE)
        check_total(mine.weight + theirs.weight)
        first = mine if mine.weight or not theirs.weight else theirs
        output = first.output
        with output.exact():
            if theirs.shared and not mine.shared:  # other ranks' streams may follow
                shared, sources = theirs.shared.to(output.home), theirs.shared_origins
                mine = replace(mine, shared=shared, shared_origins=sources)
                theirs = replace(theirs, shared=None, shared_origins=origins.NONE)
            added = origins.union(theirs.local_origins, theirs.shared_origins)
            sources, local = origins.union(mine.local_origins, added), mine.local
            origins.union(sources, mine.shared_origins)
            for part in filter(None, (theirs.shared, theirs.local)):
                local = merged_streams(local, part.to(output.home), output.bits)
            both = replace(
                mine,
                like=first.like,
                batches=mine.batches + theirs.batches,
                sketch_size=max(mine.sketch_size, theirs.sketch_size),
                local=local,
                local_origins=sources,
                judged_for=mine.judged_for | theirs.judged_for,
            )
            return both.checked(options)

    def checked(self, options: Options) -> "Stream":
        """Raise if the new moments are out of range, so that no result could be read."""
        if self.local or self.shared:
            # The range check needs only the diagonals, which are quick to merge.
            shared, local = (m and diagonal_of(m) for m in (self.shared, self.local))
            both = merged(shared, local) if local else shared
            assert both is not None
            check_moments(self.output, both, options.standardize)
        return self.with_extreme_noted()

    def with_extreme_noted(self) -> "Stream":
        parts = filter(None, (self.local, self.shared))
        extreme = any(has_extreme_mean(self.output, part) for part in parts)
        return self if extreme == self.extreme else replace(self, extreme=extreme)

    def settled(self) -> "Stream":
        """Return the stream with all buffered batches merged into its moments."""
        if self.waiting is None:
            return self
        with outside_trace(), self.waiting.spec.exact():
            return self._flushed()

    def to(self, spec: ArraySpec) -> "Stream":
        stream, spec = self.settled(), spec.with_bits(self.output.bits)
        local, shared = (m and m.to(spec.home) for m in (stream.local, stream.shared))
        other = replace(stream, like=spec.zeros(0), local=local, shared=shared)
        other = other.with_extreme_noted()
        other.solved.update({key: m.to(spec) for key, m in stream.solved.items()})
        return other

    def check_solvable(self, options: Options, *, faded: bool) -> None:
        """Raise if the rows so far are too few; the stream must be settled."""
        if self.is_final:
            return
        parts = [part.counts for part in (self.local, self.shared) if part]
        counts = sum(parts[1:], parts[0]) if parts else RowCounts.unweighted(0)
        check_enough(counts.nonzero, counts.weight, options.ddof, faded=faded)
        known_count(options, counts, self.d)

    def moments(self) -> Moments:
        """Return the moments of all rows. The stream must be settled, and not empty."""
        if self.local:
            return merged_streams(self.shared, self.local, self.output.bits)
        assert self.shared is not None
        return self.shared

    def model(self, options: Options) -> Model:
        """Return the model of a settled stream for `options`. The last one is cached."""
        if (model := self.solved.get(options)) is None:
            if self.is_final:
                raise ValueError(
                    "The options have changed, and this fit is too wide to have kept its "
                    "covariance. Call fit again, or select to keep fewer components."
                )
            with outside_trace(), self.output.exact():
                model = self.solution(options)
            self.solved.clear()
            self.solved[options] = model
        return model

    def solution(self, options: Options) -> Model:
        return solved(self.moments(), self.names, options, self.output, self.judged_for)

    def spectrum(self, options: Options) -> Model:
        return whole_spectrum(self.moments(), options, self.output)

    def mean_and_covariance(self, options: Options) -> list[Array]:
        """Return those of a settled stream as users know them, in new arrays."""
        n_rows = sum(part.counts.nonzero for part in (self.local, self.shared) if part)
        check_enough(n_rows, self.weight, options.ddof)
        moments, spec = self.moments(), self.output.accumulation
        if moments.sketch and moments.sketch.lossy:
            raise ValueError(
                "A sketch has not kept the covariance. Feed the batches again without a "
                "sketch_size."
            )
        memory.require_square(moments.spec, self.d, "Read the components instead.")
        moments = with_covariance(moments)
        mean, matrix = moments.origin + moments.offset, moments.covariance
        if not options.center:
            matrix = matrix + mean[..., :, None] * mean[..., None, :]
            mean = moments.spec.xp.zeros_like(mean)
        matrix = matrix * (moments.weight / (moments.weight - options.ddof))
        if self.is_complex:
            matrix = pairs.complex_covariance(moments.spec, matrix)
        arrays = [spec.asarray(mean), spec.asarray(matrix)]
        return list(map(spec.as_complex, arrays)) if self.is_complex else arrays

    def _flushed(self) -> "Stream":
        assert self.waiting is not None
        rows, intake = self.waiting.rows(), self.waiting.intake
        return replace(self, waiting=None, last=())._measuring(rows, intake)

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
        is_alike = data.spec.single in (output.single, output.home.single)
        # The checks would wake BLAS's threads, to busy-wait through the next pass.
        limit = threads.one_blas_thread(data.product_workers())
        with limit, nullcontext() if is_alike else output.exact():
            local, margin = stream._with_batch(data, intake)
            if half_life:
                local = fading.with_capped_count(local, half_life)
            judged_for = stream.judged_for | {intake.judged_for}
            stream = replace(stream, local=local, margin=margin, judged_for=judged_for)
            return stream.checked(options)

    def _with_batch(
        self, data: DataMatrix, intake: Intake
    ) -> tuple[Moments, allowance.Margin]:
        before, margin = self.local, self.margin
        output, options = self.output, intake.options
        if not (self.sketch_size or sketching.keeps_rows(before, data)):
            if intake.bits == 32:  # the user's choice, which is not judged
                kernel = Kernel(products=data.spec.single.for_products())
                batch = unscaled(moments_by(kernel, data)).to(output.home)
                return merged(before, batch), margin
            kernels, wanted = intake.kernels(data), intake.judged_for
            both, margin = allowance.with_batch(
                before, data, kernels, wanted, margin, output
            )
            if both is not None:
                return both, margin
            # Squaring loses the small variances. Rows keep them, as they do in an SVD.
            check_single(self.stack)
            before = before and with_rows(before)
        size, standardize = self.sketch_size, options.standardize
        return sketching.with_batch(before, data, size, standardize, output), margin

    def _faded(self, share: float) -> "Stream":
        return replace(
            self,
            local=fading.faded(self.local, share),
            shared=fading.faded(self.shared, share),
            margin=self.margin.faded(share),
        )


def start(
    spec: ArraySpec, d: int, names: Names | None, sketch_size: int, is_complex: bool
) -> Stream:
    """Return an empty stream, if its state fits in memory."""
    # Shrinking a sketch needs two copies of its rows, and two arrays of the result's size.
    float64, each = spec.factorization, 8.0 * d * (2 * SLACK + 2)
    parts = 1 + is_complex
    size = each * min(sketch_size, d) or MATRIX_BYTES * d * d
    eigh = 0 if sketch_size else d
    if not memory.fits(float64, size, eigh=eigh):
        most = min(
            memory.capacity(float64) / each, float64.hardware.largest_eigh / SLACK
        )
        kind = "A sketch" if sketch_size else "An exact stream"
        remedy = (
            f"For an approximate result, a sketch_size of up to {most // parts:,.0f} would "
            "fit. For an exact one, call fit on an array, a file or a Dask array."
        )
        task = f"{kind} of {d // parts:,} features"
        memory.require(float64, size, task, remedy, eigh=eigh)
    return Stream(
        like=spec.zeros(0),
        d=d,
        names=names,
        sketch_size=sketch_size,
        is_complex=is_complex,
    )


def check_moments(output: ArraySpec, moments: Moments, standardize: bool) -> None:
    """Raise if a stream with these moments could not be solved."""
    spec = HOST if standardize else output
    if not float(moments.spec.xp.sum(moments.variances)) <= spec.huge:
        raise out_of_range("The variances", f"float{spec.bits}")


def has_extreme_mean(output: ArraySpec, moments: Moments) -> bool:
    """Say whether the mean is so large that adding ordinary rows could overflow."""
    xp = moments.spec.xp
    return float(xp.max(xp.abs(moments.origin))) > math.sqrt(output.huge) / _HEADROOM
