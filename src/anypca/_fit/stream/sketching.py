"""Add a batch to moments that keep a sketch in place of the d × d covariance."""

import math
from dataclasses import replace

from ..._backends import RUN, ArraySpec
from ..._core.centring import centring_on
from ..._core.eigen import graded_root
from ..._data import DataMatrix
from ..._moments.merging import compacted, merged, with_sketch
from ..._moments.moments import Moments, unscaled
from ..._moments.passes import moments_of
from ..._moments.sketch import ROWS_SHARE, SHRINK_ERROR, SLACK, Sketch

# Above this many features, an exact stream keeps its first rows in place of a covariance.
# Below it, the covariance is about as quick to update and to decompose.
WIDE = 1024


def keeps_rows(before: Moments | None, data: DataMatrix) -> bool:
    """Say whether the rows of an exact stream are still its smaller and quicker state."""
    if data.d <= WIDE or (before and not before.sketch):
        return False
    n_rows = data.n + (before.sketch.n_rows if before and before.sketch else 0)
    return n_rows < ROWS_SHARE * data.d


def with_batch(
    before: Moments | None,
    data: DataMatrix,
    size: int,
    standardize: bool,
    output: ArraySpec,
) -> Moments:
    """Return sketched moments with more rows, on the device of `output`.

    A `size` of 0 keeps all rows.
    """
    spec, own = data.spec.accumulation, output.home.accumulation
    empty = Sketch(
        blocks=(own.zeros(0, data.d),),
        lost=own.factorization.zeros(data.d),
        size=size,
        standardize=standardize,
    )
    if size >= data.d and output.bits < spec.bits:
        # A square root of the float64 covariance is more accurate than the results need.
        batch = unscaled(moments_of(data, covariance=True)).to(own)
        null = SHRINK_ERROR * spec.eps * data.d
        root = graded_root(batch.spec, batch.covariance * batch.weight, null)
        rows = replace(empty, blocks=(own.asarray(root),))
        return merged(
            before,
            replace(batch, covariance=batch.spec.copy(batch.variances), sketch=rows),
        )
    batch = unscaled(moments_of(data, covariance=False))
    z = data.replace(spec=spec, centring=centring_on(spec, batch.origin, batch.offset))
    moments, done = merged(before, replace(batch.to(own), sketch=empty)), 0
    while done < data.n:
        sketch = moments.sketch
        assert sketch is not None
        # A sketch that loses nothing can take any number of rows at once.
        shrinks = 0 < size < data.d
        room = SLACK * size - sketch.n_rows if shrinks else max(RUN, SLACK * data.d)
        span = slice(done, min(data.n, done + room))
        block = z.block(span)
        block *= math.sqrt(data.weights.largest)
        blocks = (*sketch.blocks, own.asarray(block))
        moments = with_sketch(moments, replace(sketch, blocks=blocks), output.bits)
        moments = compacted(moments, output.bits)
        done = span.stop
    return moments
