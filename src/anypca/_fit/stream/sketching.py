"""Add a batch to moments that keep a sketch in place of the d × d covariance."""

import math
from dataclasses import replace

from ..._backends import ArraySpec
from ..._core.centring import centring_on
from ..._core.moments import Moments, unscaled
from ..._core.sketch import SLACK, Sketch
from ..._data import DataMatrix
from ..merging import merged, with_sketch
from ..steps.moments_pass import moments_of

MAX_FEATURES = 16_384  # of a d × d state that nobody asked for by name
# An automatic sketch keeps at least this many directions, and so many for each component:
# a variance's error falls with the number of directions past it.
_LEAST_SIZE, _SIZE_PER_COMPONENT = 256, 8


def sketch_size_for(asked: int | str, n_components: object, d: int) -> int:
    """Return the directions that a new stream's sketch keeps, or 0 if it needs none."""
    if asked != "auto":
        return int(asked)
    k = n_components if isinstance(n_components, int) else 0
    return 0 if d <= MAX_FEATURES else max(_LEAST_SIZE, _SIZE_PER_COMPONENT * k)


def with_batch(
    before: Moments | None,
    data: DataMatrix,
    size: int,
    standardize: bool,
    output: ArraySpec,
) -> Moments:
    """Return sketched moments with more rows, on the device of `output`."""
    spec, own = data.spec.accumulation, output.accumulation
    batch = unscaled(moments_of(data, spec, covariance=False))
    z = data.replace(spec=spec, centring=centring_on(spec, batch.origin, batch.offset))
    empty = Sketch(
        blocks=(own.zeros(0, data.d),),
        lost=own.factorization.zeros(data.d),
        size=size,
        standardize=standardize,
    )
    moments, done = merged(before, replace(batch.to(own), sketch=empty)), 0
    while done < data.n:
        sketch = moments.sketch
        assert sketch is not None
        span = slice(done, min(data.n, done + SLACK * size - sketch.n_rows))
        block = z.block(span)
        block *= math.sqrt(data.weights.largest)
        blocks = (*sketch.blocks, own.asarray(block))
        moments, done = with_sketch(moments, replace(sketch, blocks=blocks)), span.stop
    return moments
