"""Merge the moments of two sets of rows, with the sketch that they may carry."""

import math
import operator
from dataclasses import replace

from .._backends import HOST, Array, sums
from .._core.accuracy import one_pass_error
from .._core.centring import inverse_power_of_two
from .._core.eigen import graded_root, safe_divisor
from .._errors import out_of_range
from .._options import Options
from . import sketch
from .moments import Moments, diagonal_of, relative_errors, rescaled
from .scaling import column_scaling

_STANDARDISED = Options(n_components=None, center=True, standardize=True, ddof=0)
# Rounding error may add this fraction to the bound on what a sketch has lost.
_SMALL_SHARE = 0.1
# A merge may raise a column's scatter by this factor, within the margin of the allowances.
_MOST_GROWTH = 4


def merged(a: Moments | None, b: Moments) -> Moments:
    if a is None:
        return b
    if bool(a.sketch) != bool(b.sketch):
        a, b = with_covariance(a), with_covariance(b)
    if a.inv_scale is not None or b.inv_scale is not None:
        a, b = _in_common_units(a, b)
    both, xp = _pooled(a, b), a.spec.xp
    # Weight each side's rounding error by that side's part of the column's variance.
    errors = sum(
        part.weight / both.weight * part.eps * part.variances for part in (a, b)
    )
    facts = (
        xp.sum(both.variances),
        xp.max(errors / safe_divisor(a.spec, both.variances)),
    )
    total, eps = HOST.asarray(xp.stack(facts)).tolist()
    if not math.isfinite(total):
        raise out_of_range("The variances", "float64")
    both = replace(both, eps=max(eps, HOST.eps), errors=_column_errors(a, b))
    if not (a.sketch and b.sketch):
        return both
    between = math.sqrt(a.weight / both.weight * b.weight) * b.mean_minus(a)
    return with_sketch(both, sketch.joined(a.sketch, b.sketch, between))


def _column_errors(*parts: Moments) -> Array | None:
    if all(part.errors is None for part in parts):
        return None
    weight = sum(part.weight for part in parts)
    each = (
        (m.weight / weight)
        * (relative_errors(m) * m.variances if m.errors is None else m.errors)
        for m in parts
    )
    return sum(each)


def with_sketch(moments: Moments, rows: sketch.Sketch, bits: int = 64) -> Moments:
    """Return moments with this sketch, which is shrunk if it has grown too long.

    `bits` gives the float type of the results.
    """
    moments = replace(moments, sketch=rows)
    if not rows.size or rows.n_rows < sketch.SLACK * min(rows.size, moments.d):
        return moments
    eps = rows.spec.eps
    scale = _ranking_scale(moments, eps) if rows.standardize else None
    if rows.size >= moments.d:
        return replace(moments, sketch=sketch.squared_off(rows, scale))
    products = rows.spec
    if bits == 32:
        trace = moments.weight * float(moments.spec.xp.sum(moments.variances))
        if _float32_will_do(rows, moments.counts.nonzero, trace):
            products = products.single.for_products()
    shrunk, dropped = sketch.shrunk(rows, scale, products)
    lossy = rows.lossy or float(dropped) > sketch.SHRINK_ERROR * eps
    return replace(moments, sketch=replace(shrunk, lossy=lossy))


def merged_streams(a: Moments | None, b: Moments, bits: int) -> Moments:
    """Merge the moments of two streams whose results have `bits` bits."""
    if a and bits == 64 and not (a.sketch and b.sketch) and _outgrows_covariance(a, b):
        a, b = with_rows(a), with_rows(b)
    return compacted(merged(a, b), bits)


def _outgrows_covariance(a: Moments, b: Moments) -> bool:
    """Say whether a joint covariance would round more than the parts' own were allowed."""
    xp, share = a.spec.xp, a.weight / (a.weight + b.weight) * b.weight
    joint = (
        a.weight * a.variances + b.weight * b.variances + share * b.mean_minus(a) ** 2
    )
    allowed = sum(part.weight * part.variances for part in (a, b) if not part.sketch)
    return bool(xp.any(joint > _MOST_GROWTH * allowed))


def compacted(moments: Moments, bits: int) -> Moments:
    """Keep the rows of an exact stream from outgrowing its covariance."""
    rows = moments.sketch
    if not rows or rows.size or rows.n_rows < sketch.ROWS_SHARE * moments.d:
        return moments
    if bits == 32:  # a float64 covariance has all the digits that the results need
        return with_covariance(moments)
    if rows.n_rows <= moments.d:
        return moments
    square = sketch.squared_off(rows, _ranking_scale(moments, rows.spec.eps))
    # This rounds a standard deviation, and not a variance, to eps times the largest.
    return replace(moments, sketch=replace(square, lost=rows.lost))


def check_single(stack: tuple[int, ...]) -> None:
    """Raise for a stack, whose caller then takes its fits one by one."""
    if stack:
        raise ValueError("Only the moments of a single fit can be kept as rows.")


def with_rows(moments: Moments) -> Moments:
    """Replace a covariance by d rows that have it, and note the error that it had."""
    if moments.sketch:
        return moments
    check_single(moments.origin.shape[:-1])
    float64, weight = moments.spec, moments.weight
    variances = float64.copy(moments.variances)
    error = one_pass_error(moments.d) * moments.eps
    rows = sketch.Sketch(
        blocks=(graded_root(float64, moments.covariance * weight, error),),
        lost=error * weight * float64.xp.abs(variances),
        size=0,
        standardize=True,
    )
    return replace(diagonal_of(moments), covariance=variances, sketch=rows)


def with_covariance(moments: Moments) -> Moments:
    """Replace the rows that an exact stream has kept, if any, by their covariance."""
    if moments.sketch is None:
        return moments
    float64 = moments.spec
    rows = float64.asarray(moments.sketch.rows())
    matrix = sums.inner(float64, rows, rows)
    matrix /= moments.weight
    eps = max(float64.eps, moments.sketch.spec.eps**2)
    return replace(moments, covariance=matrix, eps=eps, sketch=None)


def _ranking_scale(moments: Moments, eps: float) -> Array:
    """Return each column's size in its own units, which is 0 if it is exactly constant.

    A constant column may vary later, or be half of a complex one. So the rounding error
    that it gets must not depend on the units.
    """
    xp, scaling = moments.spec.xp, column_scaling(moments, _STANDARDISED, eps)
    if_constant = xp.where(moments.variances > 0, xp.abs(moments.origin), 0.0)
    return xp.where(scaling.varies > 0, scaling.scale, if_constant)


def _float32_will_do(rows: sketch.Sketch, rows_seen: int, trace: float) -> bool:
    """Say whether float32's rounding error is small beside what shrinking usually drops."""
    if not rows.lossy or rows.standardize:
        return False
    single, leading = rows.spec.single, rows.blocks[0][0, :]
    first, cuts = float(leading @ leading), rows_seen / ((sketch.SLACK - 1) * rows.size)
    in_range = single.tiny**0.5 < first and trace < single.huge**0.5
    rounding = sketch.SHRINK_ERROR * single.eps * first
    return in_range and rounding * cuts <= _SMALL_SHARE * float(rows.lost[0])


def _in_common_units(a: Moments, b: Moments) -> tuple[Moments, Moments]:
    """Scale each column of both by a power of two, so that their merged squares fit."""
    spec, xp = a.spec, a.spec.xp
    sizes = xp.abs(b.mean_minus(a))
    for part in (a, b):
        deviations = xp.sqrt(xp.abs(part.variances))
        if part.inv_scale is not None:
            deviations = deviations / part.inv_scale
        sizes = xp.maximum(sizes, deviations)
    inv_scale = inverse_power_of_two(spec, sizes)
    return rescaled(a, inv_scale), rescaled(b, inv_scale)


def _pooled(a: Moments, b: Moments) -> Moments:
    """Return the moments of two sets of rows together. They must share an `inv_scale`."""
    if a.weight < b.weight:  # the heavier side's origin is nearer the joint mean
        a, b = b, a
    counts = a.counts + b.counts
    p, q = a.weight / counts.weight, b.weight / counts.weight
    step = b.mean_minus(a)
    between = math.sqrt(p * q) * (step if a.inv_scale is None else step * a.inv_scale)

    def of_b(rows: slice) -> Array:
        term = between[..., rows, None] * between[..., None, :]
        term += q * b.covariance[..., rows, :]
        return term

    matrix = p * a.covariance
    if a.is_diagonal:
        matrix += between**2 + q * b.covariance
    else:
        matrix = a.spec.update(matrix, operator.iadd, of_b)
    offset = a.offset + q * step
    origin = a.origin + offset
    return Moments(
        counts=counts,
        origin=origin,
        offset=(a.origin - origin) + offset,
        covariance=matrix,
        eps=max(a.eps, b.eps),
        precision=a.precision.mixed(b.precision, q),
        inv_scale=a.inv_scale,
    )
