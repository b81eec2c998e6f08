"""The pass that `_core/deflation.py` describes, for a library that writes in place."""

from collections.abc import Iterator

from .._backends import RUN, Array, Buffer
from .._backends.sums import add_up
from .._core.deflation import Deflation, Rounding, assembled, measured_rounding
from .._core.moments import Sums
from .blocks import cut
from .matrix import DataMatrix, scatter_bytes

# A block is split so many rows at a time, so that it needs no second copy.
_SPLIT_ROWS = 256


def deflated_sums(data: DataMatrix, by: Deflation) -> tuple[Sums, Rounding]:
    """Return what `data.sums` would for the covariance, and its measured rounding."""
    spec, float64 = data.spec, data.spec.accumulation
    r, d = by.directions.shape

    def terms(span: slice, buffer: Buffer) -> list[Array]:
        block = _split(data, span, by, buffer) if r else data.block(span, None, buffer)
        probed = float64.asarray(block[:, :d] @ by.probes)
        sums = data.sqrt_weights(span)[:, 0] @ block
        return [block.mT @ block, sums, probed.mT @ probed]

    def work(mine: Iterator[slice], _: Buffer | None) -> list[Array]:
        buffer = Buffer()
        return add_up(spec, (terms(span, buffer) for span in mine))

    extended, sums, probed = data.reduce(
        data.spans(least=RUN), work, scatter_bytes(d + r)
    )
    mass, directions = data.weights.mass, float64.asarray(by.directions)
    rounding = measured_rounding(float64, extended, probed, by, mass)
    rows = sums[:d] + sums[d:] @ directions
    products = assembled(extended, directions)
    return Sums(products=products, rows=rows, weights=mass), rounding


def _split(data: DataMatrix, span: slice, by: Deflation, buffer: Buffer) -> Array:
    """Return [R T] for a span of rows."""
    spec, (r, d), scratch = data.spec, by.directions.shape, Buffer()
    block = buffer.shaped(spec, (span.stop - span.start, d + r))
    negated = -by.directions
    for part in cut(block.shape[0], _SPLIT_ROWS):
        rows = slice(span.start + part.start, span.start + part.stop)
        z = data.block(rows, None, scratch)
        block[part, d:] = scores = z @ by.duals
        remainder = spec.addmm(scores, negated, None, block[part, :d])
        remainder += z
    return block
