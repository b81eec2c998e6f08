"""Solve a stream's moments, and say how far the result of one pass can be trusted."""

import math
from dataclasses import replace
from typing import cast

from ..._backends import HOST, Array, ArraySpec, NDArray, spec_of
from ..._core.accuracy import PROMISES, may_break_promise, variance_along
from ..._core.eigen import padded
from ..._errors import warn
from ..._model.model import Discarded, Model
from ..._moments.moments import Moments
from ..._moments.passes import Measured
from ..._options import Names, Options
from .. import pipeline
from ..finish import Fit

# `error_bound_` allows `_PRODUCT_ROUNDINGS` eps of the products' type, √d more for a
# cluster of equal variances, and `_RESULT_ROUNDINGS` eps of the results' type.
# docs/solvers.md states the bound.
_PRODUCT_ROUNDINGS, _RESULT_ROUNDINGS = 64, 4
# The error estimates are made to choose a safer method. In float64, the real errors on
# copies of columns, flags and cycles reach only 1/7 of them, so a refusal needs more.
_FLOAT64_PESSIMISM = 6


def solved(
    moments: Moments,
    names: Names | None,
    options: Options,
    output: ArraySpec,
    judged_for: frozenset[Options],
) -> Model:
    if moments.sketch and moments.sketch.size:
        _check_sketch_serves(moments.sketch.size, options)
    fit = pipeline.fit(Measured(moments=moments), options, output, names=names)
    if not (moments.sketch and moments.sketch.size):
        is_served = all(_serves(each, options) for each in judged_for)
        _check_accuracy(fit, moments, options, is_served)
    elif moments.sketch.lossy:
        return _with_dropped_variance(fit.model, moments.sketch.size, options)
    return fit.model


def error_bound(moments: Moments, model: Model) -> float:
    """Return the most that any variance of a stream's model may be off."""
    float64, sketch = moments.spec, moments.sketch
    xp, first = float64.xp, float(model.spectrum.variances[0])
    units = 1.0 if model.scale is None else float64.asarray(model.scale) ** 2
    rounding = _RESULT_ROUNDINGS * model.spec.eps * first
    if moments.errors is not None:  # deflating rounds about as much as the results are
        of_products = model.parts * float(xp.sum(moments.errors / units))
        return 2 * rounding + of_products * moments.weight / (
            moments.weight - model.ddof
        )
    eps = max(moments.eps, (sketch.spec if sketch else float64).eps)
    rounding += (_PRODUCT_ROUNDINGS + math.sqrt(model.d)) * eps * first
    if not sketch:
        return rounding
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


def _check_accuracy(
    fit: Fit, moments: Moments, options: Options, is_served: bool
) -> None:
    """Refuse variances that are in doubt because the batches were not judged for them."""
    model, kept = fit.model, fit.model.spectrum
    # A rule that reads the whole spectrum depends on the discarded variances too.
    count = len(fit.errors) if options.needs_all else model.k
    count = min(int(fit.rank.item()), count, len(fit.errors))
    values, errors = fit.values[:count], fit.errors[:count]
    floor = padded(HOST, kept.noise_floor, count, -1)[:count]
    is_signal = (values > floor - errors) & (HOST.xp.arange(count) < model.k)
    if moments.sketch:  # its rows may have been made from a covariance
        inherited = _inherited_errors(model, moments.sketch.lost)
        errors = padded(HOST, inherited, count, -1)[:count]
    if moments.sketch or moments.eps <= 2 * HOST.eps:
        errors = errors / _FLOAT64_PESSIMISM
    doubtful = may_break_promise(values, errors, model.spec.bits)
    doubtful &= is_signal | (not model.input_rounding)
    if not doubtful.any():
        return
    n_sure = int(doubtful.argmax()) // model.parts
    tolerance = PROMISES[model.spec.bits].tolerance
    cause = (
        f"The variances past the first {n_sure} may be off by more than {tolerance:g} of "
        "their size"
    )
    if not is_served:
        raise ValueError(
            f"{cause}, as the batches were multiplied only as precisely as the earlier "
            f"options needed. Ask for at most {n_sure} components, or feed the batches "
            "again: with these options, or with compute_dtype='float64', which serves any."
        )
    # The user has chosen float32, or one column's error has been assumed for all.
    warn(
        f"{cause}: a single pass may err by {errors[doubtful].max():.1e}. Lower "
        "n_components, or feed the batches again with compute_dtype='float64'."
    )


def judged(options: Options, *, for_all: bool) -> Options:
    """Return only the options that decide which kernel a batch needs."""
    asked = None if for_all or options.needs_all else options.n_components
    return replace(options, n_components=asked, center=True, ddof=0.0)


def _serves(then: Options, now: Options) -> bool:
    """Say whether batches that were judged for some options serve others too."""
    if (then.standardize, then.feature_weight) != (now.standardize, now.feature_weight):
        return False
    before = then.n_components
    if isinstance(before, int | float) and type(before) is type(now.n_components):
        return before >= cast(float, now.n_components)
    return before in (None, now.n_components)


def _inherited_errors(model: Model, lost: Array) -> NDArray:
    float64 = spec_of(lost)
    lost = lost if model.scale is None else lost / float64.asarray(model.scale) ** 2
    along = variance_along(float64.asarray(model.components), lost)
    errors: NDArray = HOST.asarray(along) * model.parts / (model.weight - model.ddof)
    return errors
