"""The streams of a stack, in groups that share their batched operations.

A *group* is an ordinary `Stream` whose moments have a leading axis. Its fits have had the
same rows with the same weights. When one of them needs anything else, the group falls apart
into single streams, which can do all that a stream can.
"""

import itertools
import math
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..._backends import HOST, Array, ArraySpec, NDArray, lazy, memory, threads
from ..._data import blocks
from ..._data.matrix import ProgressBar
from ..._data.stack import MOST_WORKERS, Stack, chunk_workers, in_threads
from ..._model import stacks
from ..._model.model import Model
from ..._moments import allowance
from ..._moments.moments import Moments
from ..._moments.sketch import SLACK
from ..._options import Options
from ..._shapes import Shape
from ..stacks import can_be_batched, together_or_alone
from . import origins
from .state import Stream, start
from .waiting import Batch, Intake

Result = TypeVar("Result")

# The covariances of a group have up to this many entries, on the host and on a device.
_HOST_GROUP, _DEVICE_GROUP = 2**19, 2**24
_SMALL_GROUP = 2**15
# A wider fit gains more from the kernels of a single stream than from a group.
_WIDEST = 256
# A covariance is held before and after a batch, beside rows that wait and the components.
_BYTES_PER_ENTRY = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class Stacked(Stream):
    """It has no moments of its own."""

    groups: tuple[Stream, ...]
    data_ndim: int  # as in `Model`

    @lazy
    def cuts(self) -> list[int]:
        """The number of each group's first fit, and then the number of fits."""
        return [0, *itertools.accumulate(math.prod(g.stack) for g in self.groups)]

    @property
    def weight(self) -> float:
        """That of the fit that has the most."""
        return max(group.weight for group in self.groups)

    @property
    def weights(self) -> NDArray:
        """(..., 1): the weight of each fit."""
        each = [group.weight for group in self.groups]
        weights: NDArray = HOST.xp.repeat(each, HOST.xp.diff(self.cuts))
        return weights.reshape(*self.stack, 1)

    def piece(self, span: slice) -> Stream:
        """Return the stream of some fits that are in one group. One fit has no stack."""
        number = bisect(self.cuts, span.start) - 1
        group, first = self.groups[number], self.cuts[number]
        if span.stop - span.start == math.prod(group.stack):
            return group
        return _part(group, slice(span.start - first, span.stop - first), first)

    def cut_at(self, cuts: Iterable[int]) -> "Stacked":
        """Return the same streams, in groups that also begin at these fits."""
        pairs = itertools.pairwise(sorted({*self.cuts, *cuts}))
        return replace(self, groups=tuple(self.piece(slice(*pair)) for pair in pairs))

    def each(
        self, work: Callable[[Stream, slice], Result], entries: int = 0
    ) -> list[Result]:
        """Apply a function to each group and its span, or to its fits if it refuses them.

        `entries` says how much work there is in all, if threads may share it.
        """

        def of(span: slice) -> Result:
            return work(self.piece(span), span)

        def of_group(span: slice) -> list[Result]:
            together = of if span.stop - span.start > 1 else None
            return together_or_alone(
                self.stack, span, together, lambda at: of(slice(at, at + 1))
            )

        spans = [slice(*pair) for pair in itertools.pairwise(self.cuts)]
        tasks = sum(bool(group.stack) for group in self.groups)
        workers = chunk_workers(self.output.home, tasks, entries)
        return [x for found in in_threads(of_group, spans, workers) for x in found]

    def changed(
        self, work: Callable[[Stream, slice], Stream], entries: int = 0
    ) -> "Stacked":
        return replace(self, groups=tuple(self.each(work, entries)))

    def with_batch(
        self, rows: Stack, intake: Intake, bar: ProgressBar | None
    ) -> "Stacked":
        def add(group: Stream, span: slice) -> Stream:
            data = rows.lazily(span) if group.stack else rows.one(span.start)
            group = group.add(data, intake)
            if bar is not None:
                bar.update(span.stop - span.start)
            return group.with_origin()

        if bar is not None:
            bar.reset(total=rows.count)
        is_alike = rows.shares_weights and rows.spec.accumulation.bits == 64
        stream = self if is_alike else self.cut_at(range(rows.count))
        in_numpy = rows.spec.single is HOST.single
        stream = stream.changed(add, rows.count * rows.n * self.d * in_numpy)
        return replace(stream, batches=self.batches + 1)

    def unstacked(self) -> list[Stream]:
        """Return the single streams, each with its part of the last solution."""
        streams = [
            replace(each, names=self.names, batches=self.batches)
            for each in self.cut_at(range(self.cuts[-1])).groups
        ]
        for options, model in self.solved.items():
            for each, own in zip(streams, stacks.unstacked(model), strict=True):
                each.solved[options] = own
        return streams

    def blank(self) -> "Stacked":
        groups = tuple(group.blank() for group in self.groups)
        return replace(self, groups=groups, names=None, batches=0)

    def joined(self, other: Stream, options: Options) -> "Stacked":
        assert isinstance(other, Stacked)
        theirs = other.settled()
        first = self if self.weight or not other.weight else other

        def join(group: Stream, span: slice) -> Stream:
            # A group that had no rows would follow the other's library and type.
            both = group.joined(theirs.piece(span), options)
            with first.output.exact():
                return replace(both.to(first.output), like=first.like)

        both = self.settled().cut_at(theirs.cuts).changed(join)
        return replace(both, like=first.like, batches=self.batches + other.batches)

    def checked(self, options: Options) -> "Stacked":
        return self.changed(lambda group, _: group.checked(options))

    def settled(self) -> "Stacked":
        if not any(group.waiting for group in self.groups):
            return self
        in_numpy = all(
            group.waiting.spec.single is HOST.single
            for group in self.groups
            if group.waiting
        )
        return self.changed(lambda group, _: group.settled(), self._entries * in_numpy)

    def to(self, spec: ArraySpec) -> "Stacked":
        spec = spec.with_bits(self.output.bits)
        other = self.settled().changed(lambda group, _: group.to(spec))
        other = replace(other, like=spec.zeros(0))
        other.solved.update({key: m.to(spec) for key, m in self.solved.items()})
        return other

    def check_solvable(self, options: Options, *, faded: bool) -> None:
        if options not in self.solved:
            self.each(lambda group, _: group.check_solvable(options, faded=faded))

    def solution(self, options: Options) -> Model:
        stream = self if can_be_batched(options) else self.cut_at(range(self.cuts[-1]))
        parts = stream.each(lambda group, _: group.solution(options), self._entries)
        model = stacks.joined(parts, self.stack)
        return replace(model, names=self.names, data_ndim=self.data_ndim)

    def spectrum(self, options: Options) -> Model:
        parts = self.each(lambda group, _: group.spectrum(options), self._entries)
        return stacks.joined(parts, self.stack)

    def mean_and_covariance(self, options: Options) -> list[Array]:
        def flat(group: Stream, span: slice) -> list[Array]:
            arrays = group.mean_and_covariance(options)
            return arrays if group.stack else [x[None, ...] for x in arrays]

        xp = self.output.xp
        both = (xp.concat(each) for each in zip(*self.each(flat), strict=True))
        return [xp.reshape(x, (*self.stack, *x.shape[1:])) for x in both]

    @property
    def _entries(self) -> int:
        return int(self.cuts[-1] * self.d**2)


def start_stack(
    empty: Stream, shape: Shape, data_ndim: int, cuts: Sequence[int] = ()
) -> Stacked:
    """Return a stack of streams like an empty one, if their state fits in memory.

    Without `cuts`, its groups suit the device.
    """
    spec, d, sketch_size, count = (
        empty.output,
        empty.d,
        empty.sketch_size,
        math.prod(shape),
    )
    one = start(spec, d, None, sketch_size, empty.is_complex)
    size = _BYTES_PER_ENTRY * count * d * min(d, SLACK * sketch_size or d)
    task = f"A stack of {count:,} streams of {one.n_features:,} features"
    remedy = "Stream fewer at a time, set a sketch_size, or fit all the rows with PCA."
    memory.require(spec.factorization, size, task, remedy)
    most = _DEVICE_GROUP // d**2
    if spec.hardware.on_host:  # each thread should have a group, if that is not tiny
        share = math.ceil(count / min(threads.CORES, MOST_WORKERS))
        most = min(_HOST_GROUP // d**2, max(share, _SMALL_GROUP // d**2))
    spans = blocks.cut_evenly(count, 1 if sketch_size or d > _WIDEST else most)
    spans = [slice(*pair) for pair in itertools.pairwise(cuts)] or spans
    return Stacked(
        like=one.like,
        d=d,
        names=empty.names,
        sketch_size=sketch_size,
        is_complex=empty.is_complex,
        stack=shape,
        batches=empty.batches,
        groups=tuple(replace(one, stack=_stack_of(span)) for span in spans),
        data_ndim=data_ndim,
    )


def _stack_of(span: slice) -> Shape:
    count = span.stop - span.start
    return (count,) if count > 1 else ()


def _part(group: Stream, span: slice, first: int) -> Stream:
    """Return some fits of a group whose first fit has the number `first`."""
    stack = _stack_of(span)
    at = span if stack else span.start

    def own(moments: Moments | None) -> Moments | None:
        if moments is None:
            return None
        with moments.spec.exact():
            names = "origin", "offset", "covariance"
            arrays = {n: moments.spec.copy(getattr(moments, n)[at, ...]) for n in names}
            return replace(moments, **arrays)

    if waiting := group.waiting:
        with waiting.spec.exact():
            batches = tuple(Batch(x[at, ...], w) for x, w in waiting.batches)
        waiting = waiting._replace(batches=batches)
    # The fits have different rows, so their streams may be merged with each other.
    number = 0 if stack else first + span.start
    return replace(
        group,
        stack=stack,
        local=own(group.local),
        shared=own(group.shared),
        waiting=waiting,
        margin=allowance.UNKNOWN_MARGIN,
        local_origins=origins.of_fit(group.local_origins, number),
        shared_origins=origins.of_fit(group.shared_origins, number),
    )
