"""Solve a stream's moments, and say how far the result of one pass can be trusted."""

import math
from dataclasses import replace

from ..._backends import HOST, Array, ArraySpec, NDArray, spec_of
from ..._core.accuracy import PROMISES, may_break_promise, variance_along
from ..._core.eigen import padded, safe_divisor
from ..._errors import warn
from ..._model.model import Discarded, Model
from ..._moments.moments import Moments
from ..._moments.passes import Measured
from ..._options import Names, Options
from .. import pipeline
from ..finish import Fit

# `error_bound_` allows `_PRODUCT_ROUNDINGS` eps of the products' type, √d more for a
# cluster of equal variances, and `_RESULT_ROUNDINGS` eps of the results' type.
# docs/contributing/solvers.md states the bound.
_PRODUCT_ROUNDINGS, _RESULT_ROUNDINGS = 64, 4
# The error estimates are made to choose a safer method. In float64, the real errors on
# copies of columns, flags and cycles reach only 1/7 of them, so a refusal needs more.
_FLOAT64_PESSIMISM = 6
# The error of float32 products seldom exceeds this share of its bound.
_USUAL_SHARE = 1 / 8
# Nor does it exceed this multiple of the most negative variance. The singular values that
# it hides may come to this share of the sum of the others.
_NOISE_MARGIN, _HIDDEN_SHARE = 2, 1e-3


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


def whole_spectrum(moments: Moments, options: Options, output: ArraySpec) -> Model:
    """Return all components, however precisely the batches were multiplied.

    It serves a sum over the singular values, to which any number of small ones may add. So
    the noise floor is the error that the products show, and not the bound on it.
    """
    if moments.sketch and moments.sketch.lossy:
        raise ValueError(
            "A sketch has not kept the whole spectrum. Feed the batches again without a "
            "sketch_size."
        )
    if moments.sketch or moments.eps < HOST.single.eps**2:
        return pipeline.fit(Measured(moments=moments), options, output).model
    errors = None if moments.errors is None else moments.errors * _USUAL_SHARE
    moments = replace(moments, eps=moments.eps * _USUAL_SHARE, errors=errors)
    fit = pipeline.fit(Measured(moments=moments), options, output)
    np, total = HOST.xp, safe_divisor(HOST, fit.model.totals)
    raw = fit.raw_values / total
    level = _NOISE_MARGIN * np.maximum(-HOST.row_min(raw), 0.0)
    least = np.maximum(level, padded(HOST, fit.errors, raw.shape[-1], -1) / total)
    faint = raw * (raw <= least)
    # Rounding spreads null variances evenly about zero. Real ones would shift them up.
    shift = np.maximum(HOST.row_sum(faint) - np.sqrt(HOST.row_sum(faint**2)) / 2, 0.0)
    most_hidden = np.sqrt(shift * HOST.row_sum(faint != 0))
    if (most_hidden > _HIDDEN_SHARE * HOST.row_sum(np.sqrt(raw - faint))).any():
        raise ValueError(
            "Many variances are as small as the rounding error of this stream's float32 "
            "products. Feed the batches again with n_components=None."
        )
    floor = np.maximum(fit.model.spectrum.noise_floor, level * total)
    return replace(fit.model, noise_floor=output.copy(floor))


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
    if isinstance(asked, str) and not options.by_share:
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
    if (falls_short and model.k < options.limit) or model.k > size:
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
    errors, count = fit.errors, fit.errors.shape[-1]
    values = fit.values[..., :count]
    if moments.sketch:  # its rows may have been made from a covariance
        inherited = _inherited_errors(model, moments.sketch.lost)
        errors = padded(HOST, inherited, count, -1)[:count]
    if moments.sketch or moments.eps <= 2 * HOST.eps:
        errors = errors / _FLOAT64_PESSIMISM
    doubtful = may_break_promise(values, errors, model.spec.bits)
    if doubtful.any():
        index = HOST.xp.arange(count)
        floor = padded(HOST, kept.noise_floor, count, -1)[..., :count]
        is_kept = index < model.counts
        is_signal = (values > floor - fit.errors) & is_kept
        doubtful &= (index < fit.rank) & (is_kept | (not options.by_share))
        doubtful &= is_signal | (model.input_rounding == 0)
    if not doubtful.any():
        return
    if model.stack:  # its caller then judges the fits one by one
        raise ValueError("Some variances of the stack are in doubt.")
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
    if for_all or options.needs_all:
        options = replace(options, n_components=None, max_components=None)
    return replace(options, center=True, ddof=0.0)


def _serves(then: Options, now: Options) -> bool:
    """Say whether batches that were judged for some options serve others too."""
    if (then.standardize, then.feature_weight) != (now.standardize, now.feature_weight):
        return False
    if then.limit < (math.inf if now.needs_all else now.limit):
        return False
    before, asked = then.n_components, now.n_components
    if isinstance(before, float) and isinstance(asked, float):
        return before >= asked
    return not then.by_share or before == asked


def _inherited_errors(model: Model, lost: Array) -> NDArray:
    float64 = spec_of(lost)
    lost = lost if model.scale is None else lost / float64.asarray(model.scale) ** 2
    along = variance_along(float64.asarray(model.components), lost)
    errors: NDArray = HOST.asarray(along) * model.parts / (model.weight - model.ddof)
    return errors
