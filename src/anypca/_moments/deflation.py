"""A more accurate float32 covariance.

The rounding error of ZᵀZ is proportional to the columns' variances, and on real data a few
directions dominate those. Given rough directions V, write Z = R + TV, where T holds the
rows' scores and R is the small remainder. The product of [R T] with itself then has a
rounding error proportional to R, and ZᵀZ is assembled from it in float64. The identity
holds for any V, so poor directions only fail to improve the accuracy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from .._backends import Array, Buffer, spec_of
from .._core.accuracy import PRODUCT_ERROR, error_factors
from .._core.eigen import padded
from .._data.blocks import cut
from .._data.matrix import Block, DataMatrix, scatter_bytes
from .probes import ProbedSums, Rounding, measured_rounding, probes

# On the host, a block is split into R and T this many rows at a time, to avoid a second
# copy of the whole block.
_SPLIT_ROWS = 256
# Rounding R adds noise to the rows. The error that this gives a variance is at most
# `OF_NOISE` times the variance, plus the noise's variance over four times `OF_NOISE`.
OF_NOISE = 1e-5


@dataclass(frozen=True, kw_only=True)
class Directions:
    directions: Array  # (r, d): V, from the smallest variance up
    duals: Array  # (d, r): T is Z times these


@dataclass(frozen=True, kw_only=True)
class Deflation(Directions):
    """How a pass splits rows into R and T. With no directions, it only measures error."""

    # (d + r,): about 1 over the standard deviation of each column of [R T], or 0 where that
    # is unknown. `probes.py` measures the error in these units.
    gains: Array


def assembled(square: Array, thin: Array, directions: Array) -> Array:
    """Return ZᵀZ, given RᵀR and the product of Tᵀ with [R T]."""
    r, d = directions.shape
    if not r:
        return square
    # One product gives the term and its transpose, which would be slow to add.
    xp, half = spec_of(square).xp, thin[:, :d] + thin[:, d:] @ directions / 2
    whole = xp.concat([half, directions]).mT @ xp.concat([directions, half])
    whole += square
    return whole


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

    spans = data.product_spans(copies=int(r > 0))
    square, thin, inner = data.reduce(spans, work, scatter_bytes(d + r))
    mass, directions = data.weights.mass, float64.asarray(by.directions)
    probed = ProbedSums(square=square, cross=thin, inner=inner, weight=mass)
    rounding = measured_rounding(float64, probed, q, by.gains, directions)
    rows = thin[p, :d] + thin[p, d:] @ directions
    products = assembled(square[:d, :d], square[d:, :], directions)
    return products, rows, rounding


def bounded_sums(data: DataMatrix, by: Directions) -> tuple[Array, Array, Array]:
    """Return ZᵀZ, the weighted sum of the rows, and a bound on each column's error.

    The products with T are made in float64. So the bound holds along any direction, which
    suits a stream, as later rows may change its eigenvectors.
    """
    spec, float64, (r, d) = data.spec, data.spec.accumulation, by.directions.shape
    directions, duals = spec.asarray(by.directions), spec.asarray(by.duals)

    def work(mine: Iterator[slice], _: Buffer | None) -> list[Array]:
        buffer, scratch, wide = Buffer(), Buffer(), Buffer()
        thin, negated = float64.zeros(r + 1, d + r + 1), -directions

        def remainder(span: slice) -> Block:
            nonlocal thin
            block = buffer.shaped(spec, (span.stop - span.start, d))
            for part in cut(block.shape[0], _SPLIT_ROWS):
                rows = slice(span.start + part.start, span.start + part.stop)
                z = data.block(rows, None, scratch)
                # [R T], and the weights' roots, whose products are the rows' sums.
                both = wide.shaped(float64, (z.shape[0], d + r + 1))
                both[:, d:-1] = scores = z @ duals
                both[:, :d] = spec.addmm(scores, negated, z, block[part])
                both[:, -1:] = data.sqrt_weights(rows)
                thin += both[:, d:].mT @ both
            return block, None

        return [*spec.scatter(map(remainder, mine)), thin]

    square, thin = data.reduce(data.product_spans(), work, scatter_bytes(d))
    v, of_scores = float64.asarray(directions), thin[:r, d:-1]
    errors = error_factors(float64, square, spec.eps) * float64.diagonal(square)
    noise = float64.diagonal(square) + float64.diagonal(of_scores) @ (v * v)
    errors = PRODUCT_ERROR * spec.eps * errors + spec.eps**2 * noise / (4 * OF_NOISE)
    rows = thin[r, :d] + thin[r, d:-1] @ v
    return assembled(square, thin[:r, :-1], v), rows, errors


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
