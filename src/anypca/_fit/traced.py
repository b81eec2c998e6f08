"""Fit a stack without reading any value: under a tracer, or with weights for each matrix.

The scaling and the finish are the pipeline's. This fit cannot check its accuracy and
repeat a step, so it takes the most precise products. Nothing can be raised, so the results
of a matrix that the pipeline would refuse are NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from .._backends import (
    Array,
    ArraySpec,
    Precision,
    float_type,
    memory,
    precision_of,
    spec_of,
)
from .._core import pairs
from .._core.accuracy import eigenpairs_of_rows, svd_errors
from .._core.affine import apply
from .._core.centring import Centring, centre, split_mean
from .._core.eigen import safe_divisor, squared_svd
from .._data.weights import RowCounts
from .._errors import WEIGHT_ROUNDING
from .._model.apply import quick_maps
from .._model.axes import Fitted
from .._model.model import variances_fit
from .._moments.moments import Moments, Sums, moments_from_sums
from .._moments.scaling import (
    column_scaling,
    input_rounding,
    noise_peak,
    rank_bound,
    scales_fit,
)
from .._options import Options, Whitening
from .derivatives import with_derivatives
from .finish import Found, finish, spans_rows

# Columns are scaled by no more than this power of the type's limits.
_SAFE_POWER = 0.9


@dataclass(frozen=True, kw_only=True)
class Job:
    """What is asked of the fit of a matrix or a stack, in real form."""

    options: Options
    whitening: Whitening
    output: ArraySpec
    scores: bool  # return the scores too
    halves: bool = True  # half-precision rows give half-precision scores


def fit_traced(
    x: Array, w: Array | None, job: Job, solve: Callable[..., dict[str, Array]]
) -> Fitted:
    """Fit with `solve`, which is `in_float64` or returns the same."""
    output, options, xp = job.output, job.options, job.output.xp
    (n, d), parts = x.shape[-2:], options.parts
    remedy = "Fit outside the tracer, with a smaller n_components."
    memory.require(output, 0, "A traced fit", remedy, eigh=min(n * parts, d))
    options = replace(options, shares_count=options.count is None or x.ndim > 2)
    if options.count is None:
        options = options.counted(min(n, options.dimension(d) // parts))
    if w is not None and x.ndim > 2:
        w = with_single_rows(output.accumulation, w, options)

    # Replace a matrix that cannot be fitted by zeros, so that no gradient becomes NaN.
    finite = xp.isfinite(x)
    good = _can_be_fitted(output.accumulation, finite, w, options)
    x = xp.where(finite & good[..., None], x, xp.zeros_like(x[..., :1, :1]))
    w = None if w is None else xp.where(good, w, 1 + options.ddof)

    rows, *weights = (output.detach(v) for v in (x, w) if v is not None)
    arrays = solve(replace(job, options=options), rows, *weights)
    good = good & arrays.pop("in_range")
    fitted = Fitted(**arrays, is_complex=options.is_complex, is_live=True)
    if job.scores:  # a row of no weight is scored too, so it must be finite
        spec = output.for_products()
        steps = quick_maps(fitted, job.whitening, "forward", spec)
        scores = xp.astype(apply(spec, steps, rows), float_type(x, halves=job.halves))
        fitted = replace(fitted, scores=scores)
        for each in (finite, xp.isfinite(scores)):
            good = good & xp.all(each, axis=(-2, -1))[..., None]
    if any(v is not None and output.may_have_derivative(v) for v in (x, w)):
        fitted = with_derivatives(fitted, x, w, options, job.whitening)
    return fitted.with_arrays(
        {
            name: xp.where(
                good if y.ndim == good.ndim else good[..., None], y, math.nan
            )
            for name, y in fitted.arrays().items()
        }
    )


def _can_be_fitted(
    spec: ArraySpec, finite: Array, w: Array | None, options: Options
) -> Array:
    """Say for each matrix whether the pipeline would accept its rows and weights."""
    xp = spec.xp
    if w is None:
        return xp.all(finite, axis=(-2, -1))[..., None]
    good = xp.all(finite | (w[..., None] <= 0), axis=(-2, -1))[..., None]
    total, n = (xp.sum(spec.asarray(v), axis=-1, keepdims=True) for v in (w, w > 0))
    good = good & xp.all(w >= 0, axis=-1, keepdims=True) & (total < math.inf)
    good = good & (total > options.ddof * WEIGHT_ROUNDING)
    if options.shares_count:
        return good
    return good & (xp.maximum(n, total) >= options.n_components)


def with_single_rows(spec: ArraySpec, w: Array, options: Options) -> Array:
    """If a matrix has only one weighted row, give that row enough weight for `ddof`.

    Once centred, the row has no variance whatever its weight.
    """
    if not options.center:
        return w
    xp, has_weight = spec.xp, w > 0
    is_single = xp.sum(spec.asarray(has_weight), axis=-1, keepdims=True) == 1
    too_light = w <= options.ddof * WEIGHT_ROUNDING
    return xp.where(is_single & has_weight & too_light, 1 + options.ddof, w)


def in_float64(job: Job, *rows_and_weights: Array) -> dict[str, Array]:
    """Return the arrays of a fit, and whether they are `in_range`."""
    return job.output.with_float64(partial(_fitted, job), *rows_and_weights)


def _fitted(job: Job, x: Array, w: Array | None = None) -> dict[str, Array]:
    output, options, k = job.output, job.options, job.options.count
    assert k is not None
    spec, precision = spec_of(x).accumulation, precision_of(x)
    xp, x, d = spec.xp, spec.asarray(x), x.shape[-1]
    moments, roots, x = _moments(
        spec, x, None if w is None else spec.asarray(w), precision
    )
    scaling = column_scaling(moments, options, output.eps)

    # With a trace of 1, squares stay in range whatever the units.
    total = spec.row_sum(scaling.variances)
    is_finite = xp.isfinite(total)
    unit = xp.where(is_finite, safe_divisor(spec, total), 1.0)
    gains = scaling.inv_scale * (moments.weight - options.ddof) ** -0.5 * unit**-0.5
    by = Centring(shift=scaling.origin, shift_lo=scaling.offset, inv_scale=gains)
    z = xp.where(is_finite[..., None], centre(spec, x, by) * roots, 0.0)
    z = pairs.with_rotations(spec, z) if options.is_complex else z
    slant = 0.0
    if spec.bits == output.bits:  # squaring would lose digits that the results need
        eigen = squared_svd(spec, z, sharpen=spec.bits == 64)
        errors = svd_errors(spec, eigen.values, spec.eps)
    else:
        eigen, errors = eigenpairs_of_rows(spec, z)
        slant = spec.eps if z.shape[-2] < d else 0.0
    n_varying, n_rows = spec.row_sum(scaling.varies), moments.counts.nonzero
    found = Found(
        spec=spec,
        vectors=eigen.vectors,
        noise=input_rounding(scaling, moments, output.eps) / unit,
        small=spec,
        values=eigen.values,
        errors=errors,
        rank=rank_bound(spec, n_varying, n_rows, options),
        slant=slant,
        peak=noise_peak(moments),
    )
    done = finish(found, options, k, output.bits)

    variances, spans = done.variances * unit, None
    # A variance that underflows when multiplied by `unit` must not count as noise.
    is_real = done.variances > done.noise_floor
    fits = variances_fit(output, variances, xp.where(is_real, -1.0, math.inf * unit))
    in_range = xp.all(fits, axis=-1, keepdims=True)
    in_range = in_range & is_finite & ((total > 0) | (found.rank < 1))
    if scaling.scale is not None:
        fits = scales_fit(output, scaling.scale)
        in_range = in_range & xp.all(fits, axis=-1, keepdims=True)
    if job.whitening.kind == "zca" and k < options.dimension(d):
        discarded = spec.row_sum(done.values[..., k:])
        spans = spans_rows(options, k, d, moments.weight, discarded)
    mean, mean_lo = split_mean(output.bits, scaling.origin, scaling.offset)
    fitted = Fitted(
        components=done.components,
        variances=variances,
        ratios=done.variances,
        noise_floor=xp.minimum(done.noise_floor * unit, output.huge),
        mean=mean,
        mean_lo=mean_lo,
        scale=scaling.scale,
        spans_rows=spans,
    )
    arrays = {name: xp.astype(y, output.dtype) for name, y in fitted.arrays().items()}
    return arrays | {"in_range": in_range}


def _moments(
    spec: ArraySpec, x: Array, w: Array | None, precision: Precision
) -> tuple[Moments, Array, Array]:
    """Return the columns' moments, the weights' roots, and rows that are all in range."""
    xp, n = spec.xp, x.shape[-2]
    anchor, counts, roots = x[..., :1, :], RowCounts.unweighted(n), spec.ones(n, 1)
    if w is not None:
        has_weight = (w > 0)[..., None]
        rows = xp.broadcast_to(
            xp.arange(n, dtype=xp.int32, device=spec.device), w.shape
        )
        anchor = spec.take_rows(x, spec.first_where(rows, w == spec.row_max(w)))
        x, roots = xp.where(has_weight, x, anchor), xp.sqrt(w)[..., None]
        nonzero = xp.sum(spec.asarray(has_weight), axis=-2)
        # Only the rules that choose k use the effective sample size, and a traced fit
        # cannot use them, as they read values.
        counts = RowCounts(weight=spec.row_sum(w), nonzero=nonzero, effective=nonzero)

    # Subtracting one of the rows first makes a constant column's mean exact.
    rough, shares = x - anchor, (roots * roots).mT
    peaks = safe_divisor(spec, xp.max(xp.abs(rough), axis=-2))
    peaks = xp.clip(peaks, spec.tiny**_SAFE_POWER, spec.huge**_SAFE_POWER)
    shift = anchor + shares / spec.row_sum(shares) @ rough
    centring = Centring(shift=shift[..., 0, :], inv_scale=1 / peaks)
    z = centre(spec, x, centring) * roots
    squares, rows = xp.sum(z * z, axis=-2), xp.sum(z * roots, axis=-2)
    sums = Sums(
        products=squares,
        rows=rows,
        weights=counts.weight,
        centring=centring,
        eps=spec.eps,
    )
    return moments_from_sums(spec, sums, counts, precision), roots, x
