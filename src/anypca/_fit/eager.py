"""Fit a matrix for `pca`, or each matrix of a stack, a chunk of matrices at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from .._backends import HOST, Array, float_type, spec_of, threads
from .._core.accuracy import PROMISES
from .._data import DataMatrix, matrix_of
from .._data.stack import Stack
from .._errors import check_enough
from .._model import stacks
from .._model.apply import count_silent, transform
from .._model.axes import Fitted
from .._model.model import fitted_of
from .._options import Options
from . import pipeline
from .derivatives import with_derivatives
from .stacks import over_chunks
from .traced import Job, fit_traced, in_float64, with_single_rows


@dataclass(frozen=True, kw_only=True)
class Outcome:
    fitted: Fitted
    n_silent: int  # the most components of any matrix that whiten to zero


def fit_eagerly(x: Array, w: Array | None, job: Job) -> Outcome:
    """Fit a matrix, or each of a stack, and attach derivatives if either input has any."""
    output, options = job.output, job.options
    if w is not None and x.ndim > 2:
        d = x.shape[-1] * options.parts
        options = replace(_with_one_count(options, w, d), shares_count=True)
        job, w = replace(job, options=options), with_single_rows(spec_of(w), w, options)
    tracked = any(v is not None and output.may_have_derivative(v) for v in (x, w))
    if not tracked or output.is_sparse(x):
        return fit_values(x, w, job)
    rows = output.detach(x)
    # A tracer has no device, but its values have one.
    job = replace(job, output=spec_of(rows))
    with threads.beside(output):
        found = fit_values(rows, None if w is None else output.detach(w), job)
    x = output.as_real(x) if options.is_complex else x
    fitted = with_derivatives(found.fitted, x, w, options, job.whitening)
    return replace(found, fitted=fitted)


def fit_values(x: Array, w: Array | None, job: Job) -> Outcome:
    """Fit a matrix, or each of a stack, without derivatives."""
    if x.ndim > 2:
        found = _of_stack(x, w, job)
    else:
        found = _plain(matrix_of(x, -1, fitting=True).weighted(w), job)
    scores, dtype = found.fitted.scores, float_type(x, halves=job.halves)
    if scores is None or scores.dtype == dtype:
        return found
    # NumPy has made them, and lacks this half type.
    scores = job.output.xp.astype(scores, dtype)
    return replace(found, fitted=replace(found.fitted, scores=scores))


def _of_stack(x: Array, w: Array | None, job: Job) -> Outcome:
    output, (*shape, n, d) = job.output, x.shape
    w = None if w is None else output.xp.reshape(w, (math.prod(shape), n))
    whole = Stack(
        x=x, shape=tuple(shape), features=(d,), is_complex=job.options.is_complex
    )
    stack = whole if w is not None else replace(whole, x=output.fastest_view(x))

    def alone(at: int) -> Outcome:
        return fit_values(whole.matrix(at), None if w is None else w[at, :], job)

    def together(span: slice) -> Outcome:
        if w is None:
            return _plain(stack.some(span), job)
        return _weighted(stack.array(span), w[span, :], job, alone, span.start)

    # Weights differ by matrix, which only the traced fit can batch, and it needs float64.
    can_batch = w is None or output.accumulation.bits == 64
    parts = over_chunks(stack, together if can_batch else None, alone)
    if w is not None and can_batch:  # the pipeline has not seen these weights
        check_enough(
            n, float(output.xp.min(output.xp.sum(w, axis=-1))), job.options.ddof
        )
    return Outcome(
        fitted=stacks.joined([part.fitted for part in parts], stack.shape),
        n_silent=max(part.n_silent for part in parts),
    )


def _with_one_count(options: Options, w: Array, d: int) -> Options:
    """For `n_components=None`, keep as many as the matrix with the most samples would."""
    if options.n_components is not None:
        return options
    spec, xp, n = spec_of(w), spec_of(w).xp, w.shape[-1]
    w = spec.detach(w)
    samples = xp.maximum(xp.sum(w, axis=-1), xp.sum(spec.asarray(w > 0), axis=-1))
    most = float(HOST.asarray(xp.max(samples)))
    k = min(int(most) if 1 <= most < n else n, options.dimension(d) // options.parts)
    return options.counted(k)


def _plain(data: DataMatrix, job: Job) -> Outcome:
    # Only ZCA asks whether any variance was discarded.
    output, is_zca = job.output, job.whitening.kind == "zca"
    model = pipeline.fit(
        data, job.options, output, store_in=data.spec, needs_rest=is_zca
    ).model
    fitted = fitted_of(model)
    if job.scores:
        rows = data.unweighted().replace(halves=job.halves).for_products(model.k)
        scores = transform(job.whitening, "forward", model, rows)
        fitted = replace(fitted, scores=scores)
    if data.spec is not output:
        arrays = fitted.arrays().items()
        fitted = fitted.with_arrays({name: output.from_numpy(y) for name, y in arrays})
    return Outcome(fitted=fitted, n_silent=count_silent(model, job.whitening))


def _weighted(
    x: Array, w: Array, job: Job, alone: Callable[[int], Outcome], start: int
) -> Outcome:
    """Fit weighted matrices, the first of which has the number `start` in the stack."""
    rows = job.output.as_real(x) if job.options.is_complex else x
    fitted = replace(fit_traced(rows, w, job, in_float64), is_live=False)
    variances = fitted.variances
    least = (
        variances[:, 0] * PROMISES[64].smallest_variance if job.whitening.kind else -1
    )
    suspect = job.output.true_indices(~(variances[:, -1] > least))
    # Fit suspect matrices again with the pipeline, which raises the right error or counts
    # the components that whiten to zero.
    silent = (alone(start + int(i)).n_silent for i in suspect)
    return Outcome(fitted=fitted, n_silent=max(silent, default=0))
