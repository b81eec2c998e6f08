"""Join the streams of all ranks.

A stream keeps the rows that every rank already counts (`shared`) apart from its own
(`local`). Only local rows are exchanged, so none is ever counted twice.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from .._api.incremental import IncrementalPCA, check_match
from .._backends import HOST, ArraySpec, TorchSpec, spec_of
from .._core.moments import Moments
from .._fit.stream import Stream, merged, start

Scalars = tuple[float, int, float]  # weight, n_nonzero_weights and eps of some moments


@dataclass(frozen=True)
class _Report:
    """What a rank tells the others before any matrix moves."""

    description: dict[str, Any]
    in_torch: bool = False
    bits: int = 32
    local: Scalars | None = None
    shared: Scalars | None = None
    fingerprint: bytes | None = None  # of the shared moments


def all_reduce(
    incremental: IncrementalPCA, group: "dist.ProcessGroup | None" = None
) -> IncrementalPCA:
    """Give every rank of `group` the same fit of all their rows, in place.

    Every rank must call it, with or without rows of its own. Calling it again counts
    no row twice. With NCCL, call `torch.cuda.set_device` first.
    """
    if not isinstance(incremental, IncrementalPCA):
        raise TypeError(
            f"all_reduce takes an IncrementalPCA, not a {type(incremental).__name__}."
        )
    stream = incremental._state and incremental._settled()
    reports = _exchange(_report(incremental._description(), stream), group)
    filled = [report for report in reports if report.local or report.shared]
    if not filled:
        return incremental
    d = filled[0].description["number of features"]
    names = next(filter(None, (r.description["feature names"] for r in reports)), None)
    wire = _wire(group)
    if stream is None or not stream.weight:
        output = (wire if filled[0].in_torch else HOST).with_bits(filled[0].bits)
        stream = start(output, d, names)

    with wire.exact():
        total = None
        if holders := [rank for rank, r in enumerate(reports) if r.shared]:
            scalars = reports[holders[0]].shared
            total = _broadcast(stream.shared, scalars, holders[0], d, wire, group)
        # Merging in rank order gives every rank the same bits.
        for rank, report in enumerate(reports):
            part = _broadcast(stream.local, report.local, rank, d, wire, group)
            total = merged(total, part)
    assert total is not None
    shared = total.to(stream.output.factorization)
    incremental._state = replace(stream, names=names, local=None, shared=shared)
    return incremental


def _report(description: dict[str, Any], stream: Stream | None) -> _Report:
    if stream is None:
        return _Report(description)
    local, shared = (
        (part.weight, part.n_nonzero_weights, part.eps) if part else None
        for part in (stream.local, stream.shared)
    )
    fingerprint = None
    if stream.shared:
        with stream.output.exact():
            vectors = stream.shared.origin, stream.shared.variances
            content = b"".join(HOST.asarray(vector).tobytes() for vector in vectors)
        fingerprint = hashlib.sha256(content + repr(shared).encode()).digest()
    output = stream.output
    in_torch = isinstance(output, TorchSpec)
    return _Report(description, in_torch, output.bits, local, shared, fingerprint)


def _exchange(mine: _Report, group: Any) -> list[_Report]:
    """Return all ranks' reports. A mismatch raises on every rank, so none hangs."""
    reports = [mine] * dist.get_world_size(group)
    dist.all_gather_object(reports, mine, group=group)
    agreed = dict(reports[0].description)
    for report in reports:
        check_match(agreed, report.description)
        agreed |= {k: v for k, v in report.description.items() if v is not None}
    if len({report.fingerprint for report in reports} - {None}) > 1:
        raise ValueError(
            "These ranks hold the results of different earlier all_reduce calls, whose "
            "rows may overlap. Reduce over the same group each time."
        )
    return reports


def _wire(group: Any) -> ArraySpec:
    """Return the spec that the group can send from."""
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
    return spec_of(torch.empty(0, dtype=torch.float64, device=device))


def _broadcast(
    mine: Moments | None,
    scalars: Scalars | None,
    source: int,
    d: int,
    wire: ArraySpec,
    group: Any,
) -> Moments | None:
    """Return the moments that the rank `source` has reported, on every rank."""
    if scalars is None:
        return None
    if mine is not None and dist.get_rank(group) == source:
        mine = mine.to(wire)
        packed = torch.vstack([mine.origin, mine.offset, mine.covariance])
    else:
        packed = wire.zeros(d + 2, d)
    dist.broadcast(packed, group=group, group_src=source)
    weight, count, eps = scalars
    return Moments(weight, count, packed[0], packed[1], packed[2:], eps)
