"""Fit each matrix of a stack without reading any value."""

import math
from dataclasses import replace

from ..._backends import Array, memory, precision_of
from ..traced import fit, gradients
from .results import Job, Results, results_of, scores_of


def fit_traced(x: Array, w: Array | None, job: Job) -> Results:
    """Nothing can be raised, so the results of a matrix that cannot be fitted are NaN."""
    output, options, x = job.output, job.options, job.real_form(x)
    spec, xp, (n, d) = output.accumulation, output.xp, x.shape[-2:]
    k = int(options.n_components or min(n, options.dimension(d) // options.parts))
    remedy = "Fit outside the tracer, with a smaller n_components."
    memory.require(spec, 0, "A traced fit", remedy, eigh=min(n * options.parts, d))
    if options.n_components is None:
        options = replace(options, n_components=k, fixed_count=True)
    options = replace(options, shares_count=options.fixed_count or x.ndim > 2)
    if w is not None and x.ndim > 2:
        w = fit.with_single_rows(spec, w, options)

    # Replace a matrix that cannot be fitted by zeros, so that no gradient becomes NaN.
    rows = spec.asarray(x)
    good = fit.can_be_fitted(spec, rows, w, options)
    rows = xp.where(good[..., None], rows, 0.0)
    w = None if w is None else xp.where(good, w, 1 + options.ddof)

    scaled = fit.scaled(spec, rows, w, options, output.eps, precision_of(x))
    found = fit.decomposed(spec, scaled, k * options.parts, output.bits)
    axes, ratios = gradients.differentiable(
        spec, scaled, found, options, job.whitening, output.bits
    )
    results = results_of(axes, ratios, job)
    good = good & fit.in_range(output, scaled, found)
    if job.scores:
        # A row of no weight is scored too, so it must be finite as in `transform`.
        finite = xp.isfinite(x)
        results["scores"] = scores_of(axes, xp.where(finite, x, xp.zeros_like(x)), job)
        for each in (finite, xp.isfinite(results["scores"])):
            good = good & xp.all(each, axis=(-2, -1))[..., None]
    return {
        name: xp.where(good if y.ndim == good.ndim else good[..., None], y, math.nan)
        for name, y in results.items()
    }
