"""Join the streams of all ranks.

A stream keeps the rows that every rank already counts (`shared`) apart from its own
(`local`). Only local rows are exchanged, so none is ever counted twice.

This module imports torch, so it is itself imported only when it is needed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

import torch
import torch.distributed as dist

from .._backends import HOST, ArraySpec, Precision, TorchSpec, spec_of
from .._data.weights import RowCounts
from .._fit.stream import origins
from .._fit.stream.origins import Origins
from .._fit.stream.stacked import Stacked, start_stack
from .._fit.stream.state import Stream, start
from .._labels import fuller
from .._moments.merging import merged_streams
from .._moments.moments import Moments
from .._moments.sketch import Sketch
from .._options import Options
from .._shapes import Axis, Shape
from .joining import Description, check_match

Group: TypeAlias = "dist.ProcessGroup | None"


@dataclass(frozen=True, kw_only=True)
class _SketchScalars:
    n_rows: int
    size: int
    standardize: bool
    lossy: bool


@dataclass(frozen=True, kw_only=True)
class _Scalars:
    """All of some moments but their arrays."""

    counts: RowCounts
    eps: float
    precision: Precision
    sketch: _SketchScalars | None
    has_errors: bool


@dataclass(frozen=True, kw_only=True)
class _Report:
    """What a rank tells the others before any matrix moves."""

    description: Description
    failure: str | None = None
    in_torch: bool = False
    bits: int = 32
    local: _Scalars | None = None
    shared: _Scalars | None = None
    reduction: bytes | None = None
    sketch_size: int = 0
    judged_for: frozenset[Options] = frozenset()
    has_rows: bool = False
    cuts: Sequence[int] = ()  # as in `Stacked`
    data_ndim: int = 0
    local_origins: Origins = field(default_factory=lambda: origins.NONE)
    shared_origins: Origins = field(default_factory=lambda: origins.NONE)


def across(
    groups: Sequence[Group],
    local: Callable[[], Stream],
    describe: Callable[[Stream | None], Description],
) -> Stream:
    """Return the stream of all ranks' rows. If one rank fails, all raise, so none hangs."""
    stream, failure = None, None
    try:
        stream = local().settled()
    except (ValueError, TypeError) as error:
        failure = f"On rank {dist.get_rank()}: {error}"
    for group in groups:
        try:
            found = reduced(stream, describe(stream), group, failure)
            stream = found[0] if found else stream
        except ValueError as error:
            failure = str(error)
    if failure:
        raise ValueError(failure)
    assert stream is not None
    return stream


def reduced(
    stream: Stream | None,
    description: Description,
    group: Group,
    failure: str | None = None,
) -> tuple[Stream, tuple[Axis, Axis]] | None:
    """Return the stream of all ranks' rows, and their feature and stack axes, if any."""
    reports = _exchange(replace(_report(description, stream), failure=failure), group)
    if any(report.cuts for report in reports):
        return _reduced_stack(stream, reports, group)
    filled = [report for report in reports if report.local or report.shared]
    if not filled:
        return None
    # Each result of an earlier call counts once, and is sent by the last rank that has it.
    holders = {r.reduction: rank for rank, r in enumerate(reports) if r.shared}.values()
    each = [reports[rank].shared_origins for rank in holders]
    if description["half_life"] < math.inf and len({*map(bytes, each)}) < len(each):
        raise ValueError(
            "With half_life, these ranks have let their common rows fade by different "
            "amounts. Give all ranks the same number of rows between calls to all_reduce."
        )
    sources = reduce(origins.union, each + [r.local_origins for r in reports])
    is_complex = filled[0].description["being complex"]
    d = filled[0].description["number of features"] * (1 + is_complex)
    names = reduce(fuller, (report.description["labels"] for report in reports))
    wire = _wire(group)
    if stream is None or not stream.weight:
        output = (wire if filled[0].in_torch else HOST).with_bits(filled[0].bits)
        empty = start(output, d, names, filled[0].sketch_size, is_complex)
        stream = replace(empty, stack=stream.stack if stream else ())
    shape = *stream.stack, d

    with wire.exact():
        total = None
        # Merging in rank order gives every rank the same bits.
        for rank in holders:
            if part := _broadcast(
                stream.shared, reports[rank].shared, rank, shape, wire, group
            ):
                total = merged_streams(total, part, filled[0].bits)
        for rank, report in enumerate(reports):
            if part := _broadcast(stream.local, report.local, rank, shape, wire, group):
                total = merged_streams(total, part, filled[0].bits)
    assert total is not None
    shared = total.to(stream.output.home)
    after = replace(
        stream,
        names=names,
        local=None,
        shared=shared,
        local_origins=origins.NONE,
        shared_origins=sources,
        judged_for=frozenset().union(*(report.judged_for for report in reports)),
    )
    return after, filled[0].description["axes"]


def _reduced_stack(
    stream: Stream | None, reports: list[_Report], group: Group
) -> tuple[Stream, tuple[Axis, Axis]] | None:
    """Reduce the groups of a stack in turn, once all ranks have cut theirs alike."""
    filled = [report for report in reports if report.has_rows]
    if not filled:
        return None
    first, about = filled[0], filled[0].description
    if not (isinstance(stream, Stacked) and stream.weight):
        output = (_wire(group) if first.in_torch else HOST).with_bits(first.bits)
        d = about["number of features"] * (1 + about["being complex"])
        empty = start(output, d, None, first.sketch_size, about["being complex"])
        shape = about["shape of the stack"]
        stream = start_stack(empty, shape, first.data_ndim, first.cuts)
    like, output = stream.like, stream.output

    def of_group(mine: Stream, _: slice) -> Stream:
        found = reduced(mine, about | {"labels": None}, group)
        return replace(found[0].to(output), like=like) if found else mine

    # Whatever makes a group fall apart does so on every rank, as all have the same facts.
    stream = stream.cut_at(cut for report in filled for cut in report.cuts)
    names = reduce(fuller, (report.description["labels"] for report in reports))
    return replace(stream.changed(of_group), names=names), about["axes"]


def _report(description: Description, stream: Stream | None) -> _Report:
    if stream is None:
        return _Report(description=description)
    return _Report(
        description=description,
        in_torch=isinstance(stream.output, TorchSpec),
        bits=stream.output.bits,
        local=_scalars(stream.local),
        shared=_scalars(stream.shared),
        reduction=stream.reduction,
        sketch_size=stream.sketch_size,
        judged_for=stream.judged_for,
        has_rows=bool(stream.weight),
        cuts=stream.cuts if isinstance(stream, Stacked) else (),
        data_ndim=stream.data_ndim if isinstance(stream, Stacked) else 0,
        local_origins=stream.local_origins,
        shared_origins=stream.shared_origins,
    )


def _scalars(moments: Moments | None) -> _Scalars | None:
    if moments is None:
        return None
    sketch = None
    if moments.sketch:
        sketch = _SketchScalars(
            n_rows=moments.sketch.n_rows,
            size=moments.sketch.size,
            standardize=moments.sketch.standardize,
            lossy=moments.sketch.lossy,
        )
    return _Scalars(
        counts=moments.counts,
        eps=moments.eps,
        precision=moments.precision,
        sketch=sketch,
        has_errors=moments.errors is not None,
    )


def _exchange(mine: _Report, group: Group) -> list[_Report]:
    """Return all ranks' reports. A mismatch raises on every rank, so none hangs."""
    reports = [mine] * dist.get_world_size(group)
    dist.all_gather_object(reports, mine, group=group)
    if failure := next(filter(None, (report.failure for report in reports)), None):
        raise ValueError(failure)
    agreed = dict(reports[0].description)
    for report in reports:
        check_match(agreed, report.description)
        labels = fuller(agreed["labels"], report.description["labels"])
        agreed |= {k: v for k, v in report.description.items() if v is not None}
        agreed["labels"] = labels
    return reports


def _wire(group: Group) -> ArraySpec:
    """Return the spec that the group can send from."""
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
    return spec_of(torch.empty(0, dtype=torch.float64, device=device))


def _broadcast(
    mine: Moments | None,
    scalars: _Scalars | None,
    source: int,
    shape: Shape,
    wire: ArraySpec,
    group: Group,
) -> Moments | None:
    """Return the moments that the rank `source` has reported, on every rank."""
    if scalars is None:
        return None
    about, (*stack, d) = scalars.sketch, shape
    # The rows are the origin and the offset. Then come the covariance and any errors, or
    # else its diagonal, what the sketch has lost and the sketch itself.
    if mine is not None and dist.get_rank(group) == source:
        more = (mine.sketch.lost, *mine.sketch.blocks) if mine.sketch else ()
        more = (mine.errors,) if scalars.has_errors else more
        parts = mine.origin, mine.offset, mine.covariance, *more
        rows = [wire.asarray(part).reshape(*stack, -1, d) for part in parts]
        packed = torch.cat(rows, dim=-2)
    else:
        packed = wire.zeros(
            *stack, 4 + about.n_rows if about else 2 + d + scalars.has_errors, d
        )
    sender = source if group is None else dist.get_global_rank(group, source)
    dist.broadcast(packed, sender, group=group)
    sketch = None
    if about:
        sketch = Sketch(
            lost=packed[3],
            blocks=(packed[4:],),
            size=about.size,
            standardize=about.standardize,
            lossy=about.lossy,
        )
    return Moments(
        counts=scalars.counts,
        origin=packed[..., 0, :],
        offset=packed[..., 1, :],
        covariance=packed[2] if about else packed[..., 2 : 2 + d, :],
        errors=packed[-1] if scalars.has_errors else None,
        eps=scalars.eps,
        precision=scalars.precision,
        sketch=sketch,
    )
