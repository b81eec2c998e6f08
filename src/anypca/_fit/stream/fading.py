"""`half_life`: a row's weight halves each time that many more rows have followed it."""

import math
from dataclasses import replace

from ..._backends import Array, ArraySpec
from ..._data import DataMatrix
from ..._moments.moments import Moments

# Moments with less total weight than this are dropped, before the weight underflows.
_LEAST_WEIGHT = 1e-300


def faded_batch(data: DataMatrix, half_life: float) -> DataMatrix:
    """Weigh each row of a batch by how many rows follow it there."""
    spec, given = data.spec.accumulation, data.weights.given
    w = faded_weights(
        spec, spec.ones(data.n) if given is None else given[:, 0], half_life
    )
    return data.weighted(spec.xp.reshape(w, data.shape[len(data.batch) : -1]))


def faded_weights(spec: ArraySpec, w: Array, half_life: float) -> Array:
    so_far = spec.xp.cumulative_sum(spec.asarray(w > 0), axis=-1)
    return w * 0.5 ** ((so_far[..., -1:] - so_far) / half_life)


def faded(moments: Moments | None, share: float) -> Moments | None:
    """Return the moments of the same rows at a share of their weight, if any is left."""
    if moments is None or moments.weight * share <= _LEAST_WEIGHT:
        return None
    counts = replace(moments.counts, weight=moments.weight * share)
    sketch = moments.sketch and moments.sketch.faded(share)
    return replace(moments, counts=counts, sketch=sketch)


def with_capped_count(moments: Moments, half_life: float) -> Moments:
    """Cap the row count at the effective sample size, or at d + 1 if that is larger."""
    most = max(2 * half_life / math.log(2), moments.d + 1)
    nonzero = math.ceil(min(moments.counts.nonzero, most))
    return replace(moments, counts=replace(moments.counts, nonzero=nonzero))
