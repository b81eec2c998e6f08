"""Layers that receive the same tensor share one stream, and so one product.

A stream's state is a value that each batch replaces. So if two estimators hold the same
state and get the same batch, the second can take the result of the first.
"""

import weakref
from collections.abc import Collection
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .._api.incremental import PARAMETERS, IncrementalPCA
from .._backends import Array, spec_of
from .._fit.stream.state import Stream


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one batch has made of a stream."""

    source: "weakref.ref[Tensor]"  # the layer's own tensor
    # Copies of the rows and the weights. A layer may work in place, and in inference mode
    # nothing but the values shows that.
    x: "_Copy"
    weights: "_Copy | None"
    parameters: tuple[Any, ...]
    before: Stream | None
    after: Stream | None

    def serves(self, fit: IncrementalPCA, source: Any, x: Any, weights: Any) -> bool:
        return (
            self.source() is source
            and fit._state is self.before
            and all(map(is_, PARAMETERS(fit), self.parameters))
            and self.x.equals(x)
            and (self.weights.equals(weights) if self.weights else weights is None)
        )


def add(
    fit: IncrementalPCA,
    label: str,
    source: Any,
    x: Any,
    weights: Any,
    last: Step | None,
    fits: Collection[IncrementalPCA],
) -> Step | None:
    """Add a batch to one of `fits`, and return a step that another of them may repeat."""
    with fit._turn():
        if last and last.serves(fit, source, x, weights):
            fit._state = last.after
            return last
        before = fit._state
        fit._add(label, x, weights)
        is_plain = _is_plain(source) and _is_plain(x)
        if not (is_plain and (weights is None or _is_plain(weights))):
            return None
        if not any(other._state is before for other in fits):
            return None
        return Step(
            source=weakref.ref(source),
            x=_Copy.of(x),
            weights=None if weights is None else _Copy.of(weights),
            parameters=PARAMETERS(fit),
            before=before,
            after=fit._state,
        )


def settle(fits: Collection[IncrementalPCA]) -> None:
    """Measure the rows that are waiting, once for all the fits that share them."""
    sharing: dict[int, list[IncrementalPCA]] = {}
    for fit in fits:
        if fit._state is not None:
            sharing.setdefault(id(fit._state), []).append(fit)
    for first, *others in sharing.values():
        state = first._settled()
        for other in others:
            other._state = state


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and not (x.is_nested or x.is_sparse or x.is_sparse_csr)


def _values(x: Tensor) -> Array:
    """View a tensor in NumPy if it can be. torch's threads would hold up the next pass."""
    x = x.detach().view(torch.int16) if x.dtype == torch.bfloat16 else x
    return spec_of(x).fastest_view(x)


@dataclass(frozen=True)
class _Copy:
    kind: tuple[Any, ...]
    values: Array

    @classmethod
    def of(cls, x: Tensor) -> "_Copy":
        values = _values(x)
        kind = x.shape, x.dtype, x.device
        return cls(kind, spec_of(values).xp.asarray(values, copy=True))

    def equals(self, x: Any) -> bool:
        is_alike = _is_plain(x) and self.kind == (x.shape, x.dtype, x.device)
        return is_alike and bool((self.values == _values(x)).all())
