"""Solve a stream's moments, and say how far the result of one pass can be trusted."""

import math
from dataclasses import replace

from ..._backends import HOST, ArraySpec
from ..._core.accuracy import PROMISES, may_break_promise
from ..._core.moments import Moments
from ..._errors import warn
from ..._model.model import Discarded, Model
from ..._options import Names, Options
from .. import pipeline
from ..finish import Fit
from ..steps.plan import KnownMoments

# `error_bound_` allows `_PRODUCT_ROUNDINGS` eps of the products' type, √d more for a
# cluster of equal variances, and `_RESULT_ROUNDINGS` eps of the results' type.
# docs/solvers.md states the bound.
_PRODUCT_ROUNDINGS, _RESULT_ROUNDINGS = 64, 4
# The error estimates are made to choose a safer method. In float64, the real errors on
# copies of columns, flags and cycles reach only 1/7 of them, so a warning needs more.
_FLOAT64_PESSIMISM = 6


def solved(
    moments: Moments, names: Names | None, options: Options, output: ArraySpec
) -> Model:
    if moments.sketch and moments.sketch.size:
        _check_sketch_serves(moments.sketch.size, options)
    fit = pipeline.fit(KnownMoments(moments=moments, names=names), options, output)
    if moments.sketch is None:
        _warn_of_lost_accuracy(fit, moments.eps)
    elif moments.sketch.lossy:
        return _with_dropped_variance(fit.model, moments.sketch.size, options)
    return fit.model


def error_bound(moments: Moments, model: Model) -> float:
    """Return the most that any variance of a stream's model may be off."""
    float64, sketch = moments.spec, moments.sketch
    eps = max(moments.eps, (sketch.spec if sketch else float64).eps)
    share = (_PRODUCT_ROUNDINGS + math.sqrt(model.d)) * eps
    share += _RESULT_ROUNDINGS * model.spec.eps
    rounding = share * float(model.spectrum.variances[0])
    if not sketch:
        return rounding
    xp = float64.xp
    units = 1.0 if model.scale is None else float64.asarray(model.scale) ** 2
    kept = sum(xp.sum(float64.asarray(block) ** 2, axis=0) for block in sketch.blocks)
    # The trace of the dropped part is known exactly. It is the tighter bound if little was
    # dropped.
    dropped = xp.sum(xp.abs(moments.weight * moments.variances - kept) / units)
    lost = xp.minimum(xp.max(sketch.lost / units), dropped)
    return rounding + model.parts * float(lost) / (moments.weight - model.ddof)


def _check_sketch_serves(size: int, options: Options) -> None:
    asked = options.n_components
    if asked and options.needs_all:
        raise ValueError(
            f"n_components={asked!r} needs the whole spectrum of variances, and a sketch "
            "keeps only the largest. Use an integer, a fraction or 'kaiser'."
        )
    if (options.count or 0) > size:
        raise _too_small(size, options)


def _with_dropped_variance(model: Model, size: int, options: Options) -> Model:
    """Count what a sketch has dropped as discarded."""
    asked, seen = options.n_components, model.discarded
    kept = float(model.spectrum.variances.sum())
    falls_short = isinstance(asked, float) and kept / (model.total or 1.0) < asked
    if falls_short or model.k > size:
        raise _too_small(size, options)
    # The sketch knows the total variance, but not how the dropped part is distributed.
    rest = max(seen.variance, model.total - kept)
    share = seen.variance / rest if rest else 0.0
    squares, cubes = seen.squares * share**2, seen.cubes * share**3
    discarded = Discarded(variance=rest, squares=squares, cubes=cubes)
    return replace(
        model, discarded=discarded, spans_rows=None if rest else model.spans_rows
    )


def _too_small(size: int, options: Options) -> ValueError:
    return ValueError(
        f"n_components={options.n_components!r} needs more than the "
        f"{size // options.parts} directions that this sketch keeps. Ask for fewer, "
        "or start again with a larger sketch_size."
    )


def _warn_of_lost_accuracy(fit: Fit, eps: float) -> None:
    model, count = fit.model, min(int(fit.rank.item()), fit.model.k)
    values, errors = model.spectrum.variances[:count], fit.errors[:count]
    is_signal = values > model.spectrum.noise_floor[:count] - errors
    was_float32 = eps > HOST.single.eps**2
    if eps <= 2 * HOST.eps:
        errors = errors / _FLOAT64_PESSIMISM
    doubtful = may_break_promise(values, errors, model.spec.bits)
    doubtful &= is_signal | (not model.input_rounding)
    if doubtful.any():
        tolerance = PROMISES[model.spec.bits].tolerance
        wider = ", refit with compute_dtype='float64'" if was_float32 else ""
        warn(
            f"{math.ceil(doubtful.sum() / model.parts)} of {model.n_components} variances "
            "may be off by more than "
            f"{tolerance:g} of their size: a single pass may err by "
            f"{errors[doubtful].max():.1e}. Lower n_components{wider}, or use PCA on data "
            "that can be read twice."
        )
