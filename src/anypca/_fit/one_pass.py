"""Solve for rows that cannot be read again, and say how far to trust the result."""

import math
from dataclasses import replace

from .._backends import HOST, ArraySpec, spec_of
from .._core.model import Model
from .._core.moments import Moments
from .._core.pca import Centring
from .._core.spectrum import nonzero
from .._data import Dense
from .._errors import warn
from .._options import Names, Options
from .._solvers import Shape
from . import run, solve
from .finish import spectrum_on_host
from .rank import known_count


def fit_moments(
    moments: Moments,
    options: Options,
    output: ArraySpec,
    names: Names | None,
    *,
    warns: bool = True,
) -> Model:
    n, d, wide = moments.n_nonzero_weights, moments.origin.shape[-1], moments.spec
    k = known_count(options, n, moments.weight, d)
    shape = Shape(n, d, k, output.bits, None, wide.hardware.on_host)
    if moments.sketch:
        return _fit_sketch(moments, options, output, names, shape)
    problem = run.posed(None, moments, options, output, shape)
    first = solve.Attempt("covariance_eigh", wide).posing(problem)
    model = run.solved(solve.step, first, names, output)
    if warns:
        _warn_of_doubt(model, moments.eps)
    return model


def error_bound(moments: Moments, model: Model) -> float:
    """Return the most that any variance of a stream's model may be off."""
    wide, first = moments.spec, float(spectrum_on_host(model)[0][0])
    kept = spec_of(moments.sketch.blocks[0]) if moments.sketch else wide
    eps = max(moments.eps, kept.eps)
    rounding = ((64 + math.sqrt(model.d)) * eps + 4 * model.spec.eps) * first
    if not moments.sketch:
        return rounding
    xp, rows = wide.xp, moments.sketch.blocks
    units = 1.0 if model.scale is None else wide.asarray(model.scale) ** 2
    seen = sum(xp.sum(wide.asarray(block) ** 2, axis=0) for block in rows)
    # The trace of what was dropped is known exactly, and is less where little was.
    missing = xp.sum(xp.abs(moments.weight * moments.variances - seen) / units)
    lost = xp.minimum(xp.max(moments.sketch.lost / units), missing)
    return rounding + float(lost) / (moments.weight - model.ddof)


def _fit_sketch(
    moments: Moments,
    options: Options,
    output: ArraySpec,
    names: Names | None,
    shape: Shape,
) -> Model:
    sketch, spec, asked = moments.sketch, output.accumulation, options.n_components
    assert sketch is not None
    too_small = ValueError(
        f"n_components={asked!r} needs more than the {sketch.size} directions that this "
        "sketch keeps. Ask for fewer, or start again with a larger sketch_size."
    )
    if asked and options.needs_all:
        raise ValueError(
            f"n_components={asked!r} needs the whole spectrum, which a sketch does not "
            "keep. Use a count, a fraction or 'kaiser'."
        )
    if isinstance(asked, int) and asked > sketch.size:
        raise too_small
    shape = shape._replace(k=shape.k and min(shape.k, sketch.size))
    problem = run.posed(None, moments, options, output, shape)
    scaling, rows = problem.scaling, spec.xp.concat(sketch.blocks)
    rows *= spec.asarray(scaling.inv_scale / math.sqrt(moments.weight))
    if scaling.rest is not None:
        rows = spec.xp.concat([rows, spec.asarray(scaling.rest)[None, :]])
    # With a trace of 1, squares stay in range whatever the units.
    total = nonzero(HOST, problem.columns.total).item()
    rows *= math.sqrt(scaling.correction / total)
    centred = Centring(spec.zeros(shape.d))
    z = Dense(rows, spec, None).replace(centring=centred, factor=total)
    problem = replace(problem, data=z, shape=shape._replace(n=z.n))
    first = solve.Attempt("gram", spec).posing(problem)
    model = replace(run.solved(solve.step, first, names, output), solver="sketch")
    if not sketch.lossy:
        return model
    kept = float(spectrum_on_host(model)[0].sum())
    short = isinstance(asked, float) and kept / (model.total or 1.0) < asked
    if short or model.k > sketch.size:
        raise too_small
    # The sketch knows the total, but not how the rest of it is shared.
    rest = max(model.residual_variance, model.total - kept)
    share = model.residual_variance / rest if rest else 0.0
    return replace(
        model,
        residual_variance=rest,
        residual_squares=model.residual_squares * share**2,
        residual_cubes=model.residual_cubes * share**3,
    )


def _warn_of_doubt(model: Model, eps: float) -> None:
    """Warn if a variance that the promise covers may miss it."""
    count = min(int(model.cache["rank"].item()), model.k)
    values, errors = spectrum_on_host(model)[0][:count], model.cache["errors"][:count]
    promise, reach = (1e-8, 2e-14) if model.spec.bits == 64 else (1e-4, 1e-8)
    doubtful = (errors > promise * values) & (values + errors > reach * values[:1])
    if doubtful.any():
        wider = (
            ", refit with compute_dtype='float64'" if eps > HOST.single.eps**2 else ""
        )
        warn(
            f"{doubtful.sum()} of {model.k} variances may be off by more than {promise:g} "
            f"of their size: a single pass may err by {errors[doubtful].max():.1e}. "
            f"Lower n_components{wider}, or use PCA on data that can be read twice."
        )
