"""Merge the moments of two sets of rows, with the sketch that they may carry."""

import hashlib
import math

from .._backends import HOST, ArraySpec, spec_of
from .._core import sketch
from .._core.moments import Moments, merge, unscaled
from .._core.pca import Centring
from .._core.scaling import split
from .._core.spectrum import nonzero
from .._data import DataMatrix
from .._errors import out_of_range
from .run import moments_of


def merged(a: Moments | None, b: Moments | None) -> Moments | None:
    if not (a and b):
        return a or b
    both, xp = merge(a, b), a.spec.xp
    # Each side's rounding counts only as far as that side makes up a column's variance.
    blur = sum(part.weight / both.weight * part.eps * part.variances for part in (a, b))
    facts = xp.sum(both.variances), xp.max(blur / nonzero(a.spec, both.variances))
    total, eps = HOST.asarray(xp.stack(facts)).tolist()
    if not math.isfinite(total):
        raise out_of_range("The variances", "float64")
    both = both._replace(eps=max(eps, HOST.eps))
    if not (a.sketch and b.sketch):
        return both
    between = math.sqrt(a.weight / both.weight * b.weight) * b.mean_less(a)
    between = spec_of(a.sketch.blocks[0]).asarray(between)
    joined = sketch.joined(a.sketch, b.sketch, between)
    return _within_size(both._replace(sketch=joined))


def faded(moments: Moments, share: float) -> Moments | None:
    """Return the moments of the same rows at a share of their weight, if any is left."""
    if sketch := moments.sketch:
        blocks = tuple(block * math.sqrt(share) for block in sketch.blocks)
        sketch = sketch._replace(blocks=blocks, lost=sketch.lost * share)
    weight = moments.weight * share
    return moments._replace(weight=weight, sketch=sketch) if weight > 1e-300 else None


def with_effective_count(moments: Moments | None, half_life: float) -> Moments | None:
    """Count fading rows as the (Σw)² / Σw² that their noise is like, or as full rank."""
    if moments is None:
        return None
    most = max(2 * half_life / math.log(2), moments.origin.shape[-1] + 1)
    count = math.ceil(min(moments.n_nonzero_weights, most))
    return moments._replace(n_nonzero_weights=count)


def fingerprint(moments: Moments) -> bytes:
    """Return what is equal only for the moments of the same rows."""
    with moments.spec.exact():
        parts = moments.origin, moments.variances
        content = [HOST.asarray(x).tobytes() for x in parts]
    return hashlib.sha256(b"".join(content) + repr(moments[:2]).encode()).digest()


def with_sketch_of(
    before: Moments | None,
    data: DataMatrix,
    size: int,
    standardize: bool,
    own: ArraySpec,
) -> Moments:
    """Return sketched moments with more rows; `own` is the device that holds them."""
    spec, wide, own = data.spec.accumulation, own.factorization, own.accumulation
    moments = unscaled(moments_of(data, 64, full=False))
    by = Centring(*map(spec.asarray, split(spec.bits, moments.origin, moments.offset)))
    z = data.replace(spec=spec, centring=by)
    root = math.sqrt(data.weights.total / data.weights.mass)
    nothing = (own.zeros(0, data.d),)
    empty = sketch.Sketch(nothing, wide.zeros(data.d), size, standardize)
    both = merged(before, moments.to(own)._replace(sketch=empty))
    assert both is not None
    at = 0
    while at < data.n:
        assert both.sketch is not None
        span = slice(at, min(data.n, at + sketch.SLACK * size - both.sketch.length))
        block = z.block(span)
        block *= root
        blocks, at = (*both.sketch.blocks, own.asarray(block)), span.stop
        both = _within_size(both._replace(sketch=both.sketch._replace(blocks=blocks)))
    return both


def _within_size(moments: Moments) -> Moments:
    old, wide = moments.sketch, moments.spec
    assert old is not None
    if old.length < sketch.SLACK * old.size:
        return moments
    spec, units = spec_of(old.blocks[0]), wide.ones(moments.origin.shape[-1])
    if old.standardize:
        units = nonzero(wide, moments.variances)
    new, share = sketch.shrunk(spec, old, units)
    lossy = old.lossy or float(share) > 64 * spec.eps
    return moments._replace(sketch=new._replace(lossy=lossy))
