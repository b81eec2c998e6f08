"""A dense array with its features last, or a stack of such matrices."""

import math
from collections.abc import Iterator
from typing import Self

from .._backends import Array, ArraySpec, NDArray
from .._options import Names
from .._shapes import last_axes
from .matrix import DataMatrix, Part
from .weights import Weights


class Dense(DataMatrix):
    unblocked = False  # read all rows at once, without moving them between shards

    @classmethod
    def flattened(cls, x: Array, spec: ArraySpec, names: Names | None) -> Self:
        """View an array with its axes of samples as one, if that needs no copy."""
        rows = cls(x, spec, names)
        if x.ndim > 2 and (spec.is_contiguous(x) or not rows.n):
            rows.x = spec.xp.reshape(x, (rows.n, rows.d))
        return rows

    @classmethod
    def stack(cls, x: Array, spec: ArraySpec) -> Self:
        """View a 3-D array as a stack of matrices that are fitted separately."""
        count, n, _ = x.shape
        weights = Weights.equal(n)
        return cls(x, spec, None).replace(x=x, batch=(count,), n=n, weights=weights)

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        x = self.x if columns is None else self.x[..., columns]
        if self.batch:
            return x if rows.stop - rows.start == self.n else x[:, rows, :]
        if self.unblocked:
            return x if x.ndim == 2 else self.spec.xp.reshape(x, (self.n, self.d))
        return flat_slice(self.spec, x, rows.start, rows.stop)

    def columns(self, at: NDArray) -> DataMatrix | None:
        return Picked(self, at) if self.spec.mutable and self.x.ndim == 2 else None

    def _line_bytes(self, entries: int) -> float:
        copies = 0 if self.x.ndim == 2 or self.batch else 2  # to flatten, and to join
        return entries * (self.spec.bits / 8 + copies * self.itemsize)

    def is_plain(self) -> bool:
        return self.spec.mutable and not self.batch and self.x.dtype == self.spec.dtype

    def rmatmat(self, left: Array, *, small_mean: bool = False) -> Array:
        x, by, spec = self.x, self.centring, self.spec
        assert by is not None
        direct = self.is_plain() and x.ndim == 2 and spec.is_contiguous(x)
        unscaled = by.inv_scale is None and self.weights.sqrt is None
        if not (small_mean and direct and unscaled):
            return super().rmatmat(left)
        product = left.mT @ x
        product -= spec.xp.sum(left, axis=0)[:, None] * by.shift
        return product.mT

    def map(
        self, part: Part, width: int | None, *, cheap: bool = False, halves: bool = True
    ) -> Array:
        spec, x = self.spec, self.x
        if spec.is_sharded(x) and not self.batch:  # each shard maps its own rows
            return DataMatrix.map(
                self.replace(unblocked=True), part, width, halves=halves
            )
        return super().map(part, width, cheap=cheap, halves=halves)

    def map_spans(self, cheap: bool) -> list[slice]:
        x, spec = self.x, self.spec
        in_place = cheap and x.ndim == 2 and x.dtype == spec.dtype
        return [] if in_place or self.unblocked else super().map_spans(cheap)


class Picked(DataMatrix):
    """Some columns of a matrix, which are gathered one block at a time."""

    def __init__(self, whole: Dense, at: NDArray) -> None:
        vars(self).update(vars(whole), names=None, d=len(at), shape=(whole.n, len(at)))
        self.at = whole.spec.xp.asarray(at, device=whole.spec.device)

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        return self.x[rows, self.at if columns is None else self.at[columns]]


def flat_slice(
    spec: ArraySpec, x: Array, start: int, stop: int, kept: int = 1
) -> Array:
    """Slice the leading axes as if they were flattened, leaving the last `kept` axes.

    Reshaping first could copy all of `x`.
    """
    if x.ndim == kept + 1:
        return spec.rows(x, start, stop)
    parts = [
        spec.xp.reshape(box, (math.prod(box.shape[:-kept]), *x.shape[-kept:]))
        for box in boxes(spec, x, start, stop, kept)
    ]
    return parts[0] if len(parts) == 1 else spec.xp.concat(parts)


def boxes(
    spec: ArraySpec, x: Array, start: int, stop: int, kept: int
) -> Iterator[Array]:
    """Cover a span of the flattened leading axes with views, which keep the last axes."""
    inner = math.prod(x.shape[1:-kept])
    while start < stop:
        index, skip = divmod(start, inner)
        if whole := 0 if skip else (stop - start) // inner:
            yield spec.rows(x, index, index + whole)
            start += whole * inner
        else:
            one, end = spec.rows(x, index, index + 1), min(inner, skip + stop - start)
            yield from boxes(spec, one[0, ...], skip, end, kept)
            start += end - skip


def joined(x: Array, count: int, spec: ArraySpec, names: Names | None) -> DataMatrix:
    """View an array whose last `count` axes are the features."""
    shape = *x.shape[:-count], math.prod(x.shape[-count:])
    # Under a tracer or with gradients, the input is processed whole in any case.
    whole = spec.is_traced(x) or spec.tracks_gradient(x) or not math.prod(shape)
    if whole or spec.is_contiguous(x):
        return Dense.flattened(spec.xp.reshape(x, shape), spec, names)
    return Joined(x, shape, spec, names)


class Joined(DataMatrix):
    """Flattens the feature axes one block at a time."""

    def __init__(
        self, x: Array, shape: tuple[int, ...], spec: ArraySpec, names: Names | None
    ) -> None:
        super().__init__(x, spec, names, shape)

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        spec, x, n_axes = self.spec, self.x, len(self.shape) - 1
        if columns is None:
            part = flat_slice(spec, x, rows.start, rows.stop, kept=x.ndim - n_axes)
            return spec.xp.reshape(part, (-1, self.d))
        x = spec.xp.moveaxis(x, tuple(range(n_axes)), last_axes(n_axes))
        part = flat_slice(spec, x, columns.start, columns.stop, kept=n_axes)
        return spec.xp.reshape(part, (-1, self.n)).mT[rows, :]
