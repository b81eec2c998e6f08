"""A more accurate float32 covariance.

The rounding error of ZᵀZ is proportional to the columns' variances, and on real data a few
directions dominate those. Given rough directions V, write Z = R + TV, where T holds the
rows' scores and R is the small remainder. The product of [R T] with itself then has a
rounding error proportional to R, and ZᵀZ is assembled from it in float64. The identity
holds for any V, so poor directions only fail to improve the accuracy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from .._backends import RUN, Array, Buffer
from .._core.eigen import padded
from .._data.blocks import cut
from .._data.matrix import Block, DataMatrix, scatter_bytes
from .probes import ProbedSums, Rounding, measured_rounding, probes

# On the host, a block is split into R and T this many rows at a time, to avoid a second
# copy of the whole block.
_SPLIT_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class Deflation:
    """How a pass splits rows into R and T. With no directions, it only measures error."""

    directions: Array  # (r, d): V, from the smallest variance up
    duals: Array  # (d, r): T is Z times these
    # (d + r,): about 1 over the standard deviation of each column of [R T], or 0 where that
    # is unknown. `probes.py` measures the error in these units.
    gains: Array


def assembled(extended: Array, directions: Array) -> Array:
    """Return ZᵀZ, given the product of [R T] with itself."""
    r, d = directions.shape
    if not r:
        return extended
    cross = (extended[:d, d:] + directions.mT @ extended[d:, d:] / 2) @ directions
    return extended[:d, :d] + (cross + cross.mT)


def deflated_sums(data: DataMatrix, by: Deflation) -> tuple[Array, Array, Rounding]:
    """Return ZᵀZ, the weighted sum of the rows, and the measured rounding error."""
    spec, float64 = data.spec, data.spec.accumulation
    (r, d), q = by.directions.shape, probes(spec, by.gains)
    # A spare column of the images takes the rows' weights, so one product gives both sums.
    p = q.shape[1]
    wider = padded(spec, q, p + 1, -1)

    def work(mine: Iterator[slice], _: Buffer | None) -> list[Array]:
        buffer, scratch, inner = Buffer(), Buffer(), float64.zeros(p + 1, p + 1)

        def pairs() -> Iterator[Block]:
            nonlocal inner
            for span in mine:
                if r:
                    block = _split(data, span, by, buffer, scratch)
                else:
                    block = data.block(span, None, buffer)
                images = block @ wider
                images[:, p:] = data.sqrt_weights(span)
                wide = float64.asarray(images)
                inner += wide.mT @ wide
                yield block, images

        return [*spec.scatter(pairs()), inner]

    spans = data.spans(least=RUN, lanes=True, copies=int(r > 0))
    square, thin, inner = data.reduce(spans, work, scatter_bytes(d + r))
    mass, directions = data.weights.mass, float64.asarray(by.directions)
    probed = ProbedSums(square=square, cross=thin, inner=inner, weight=mass)
    rounding = measured_rounding(float64, probed, q, by.gains, directions)
    rows = thin[p, :d] + thin[p, d:] @ directions
    products = assembled(square, directions)
    return products, rows, rounding


def _split(
    data: DataMatrix, span: slice, by: Deflation, buffer: Buffer, scratch: Buffer
) -> Array:
    """Return [R T] for a span of rows."""
    spec, (r, d), length = data.spec, by.directions.shape, span.stop - span.start
    block, negated = buffer.shaped(spec, (length, d + r)), -by.directions
    for part in cut(length, _SPLIT_ROWS if spec.hardware.on_host else length):
        rows = slice(span.start + part.start, span.start + part.stop)
        z = data.block(rows, None, scratch)
        block[part, d:] = scores = z @ by.duals
        spec.addmm(scores, negated, z, block[part, :d])
    return block
