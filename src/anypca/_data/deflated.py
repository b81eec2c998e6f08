"""The pass of `_core/deflation.py` and `_core/probes.py`. It writes arrays in place."""

from collections.abc import Iterator

from .._backends import RUN, Array, Buffer
from .._core.deflation import Deflation, assembled
from .._core.eigen import padded
from .._core.moments import Sums
from .._core.probes import ProbedSums, Rounding, measured_rounding, probes
from .blocks import cut
from .matrix import Block, DataMatrix, scatter_bytes

# On the host, a block is split into R and T this many rows at a time, to avoid a second
# copy of the whole block.
_SPLIT_ROWS = 256


def deflated_sums(data: DataMatrix, by: Deflation) -> tuple[Sums, Rounding]:
    """Return what `data.sums` would for the covariance, and its measured rounding."""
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
    rounding = measured_rounding(float64, probed, q, by)
    rows = thin[p, :d] + thin[p, d:] @ directions
    products = assembled(square, directions)
    return Sums(products=products, rows=rows, weights=mass), rounding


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
