"""Rows whose products add up to the expected products of the complete data.

A row with missing values contributes two terms. The first is the row with each missing
value replaced by its expectation. The second is the covariance of the missing values, given
the observed ones. That covariance is q more rows, which are zero in the observed columns,
plus the noise, which the caller adds.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._backends import RUN, Array, ArraySpec
from ..._core import ppca
from ..._data import DataMatrix
from ..._data.blocks import cut
from ..._data.filled import block_entries, filled_with, observed_part
from .gaussian import Gaussian


@dataclass(frozen=True, kw_only=True)
class Block:
    """Rows that had missing values, in the units of a `Gaussian`'s factors."""

    filled: Array
    weights: Array  # (n, 1)
    missing: Array  # 1 for each value that was filled in
    posterior: ppca.Posterior

    def uncertainty(self, spec: ArraySpec, loadings: Array) -> Iterator[Array]:
        """Yield weighted rows whose products are the covariance of the filled values."""
        (n, d), q = self.filled.shape, loadings.shape[1]
        roots = self.posterior.covariance_root() * self.weights[:, :, None] ** 0.5
        # With fewer rows, adding up the d × d products would cost more than making them.
        rows = max(2 * block_entries(spec) // d, min(d, RUN // 4, 2**24 // d))
        for part in cut(n, max(1, rows // q)):
            each = spec.xp.reshape(roots[part, ...], (-1, q)) @ loadings.mT
            each = spec.xp.reshape(each, (-1, q, d))
            each *= self.missing[part, :][:, None, :]
            yield spec.xp.reshape(each, (-1, d))


@dataclass(frozen=True, kw_only=True)
class Sorted:
    """Rows as they were read, and which of them have missing values."""

    span: slice
    x: Array
    weights: Array  # (n, 1); 0 for a row with no value, which does not count
    has_gap: Array  # (n, 1)


def blocks_with_gaps(data: DataMatrix, used: Array) -> Iterator[Sorted]:
    """Yield the blocks that may hold a NaN. `has_gap` marks one in a `used` column."""
    spec, given = data.spec.accumulation, data.weights.given
    xp, used = spec.xp, spec.asarray(used) > 0
    for span in filter(
        data.may_be_bad, cut(data.n, max(1, 2 * block_entries(spec) // data.d))
    ):
        x = data.spec.asarray(data.read(span))
        missing = xp.isnan(x)
        weights = spec.asarray(~xp.all(missing, axis=1, keepdims=True))
        yield Sorted(
            span=span,
            x=x,
            weights=weights if given is None else weights * given[span, :],
            has_gap=xp.any(missing & used, axis=1, keepdims=True),
        )


def with_values(values: Array, data: DataMatrix, used: Array = None) -> DataMatrix:
    """Put its column's value in each gap, and take the weight from rows with no value.

    Rows with a gap in a `used` column lose their weight too.
    """
    spec, given = data.spec.accumulation, data.weights.given
    given = spec.ones(data.n, 1) if given is None else given
    parts, done = [], 0
    for block in blocks_with_gaps(data, spec.zeros(1) if used is None else used):
        if done < block.span.start:
            parts.append(given[done : block.span.start, :])
        parts.append(block.weights * spec.asarray(~block.has_gap))
        done = block.span.stop
    w = spec.xp.concat([*parts, given[done:, :]] if done < data.n else parts)
    if data.weights.counts.nonzero > int(spec.xp.count_nonzero(w)):
        data = data.weighted(spec.xp.reshape(w, data.shape[:-1]))
    return filled_with(values, data)


def filled_blocks(data: DataMatrix, gaussian: Gaussian) -> Iterator[Block]:
    """Yield the rows that have missing values."""
    spec, used = data.spec.accumulation, gaussian.frame.used
    xp, by, factors = spec.xp, gaussian.centring(spec), gaussian.factors(spec)
    most = max(1, 4 * block_entries(spec) // ppca.entries_per_row(data.d, gaussian.q))
    for block in blocks_with_gaps(data, used):
        at = spec.true_indices((block.has_gap & (block.weights > 0))[:, 0])
        for part in cut(at.shape[0], most):
            x, weights = (
                xp.take(y, at[part], axis=0) for y in (block.x, block.weights)
            )
            z, seen = observed_part(spec, x, by)
            t = ppca.posterior(spec, factors, z, seen)
            missing = spec.asarray(used) - seen
            z += missing * factors.fitted(t.mean)
            yield Block(filled=z, weights=weights, missing=missing, posterior=t)
