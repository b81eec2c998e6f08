"""Fit a matrix for `pca`, or each matrix of a stack, a chunk of matrices at a time."""

import math
from dataclasses import dataclass, replace

from .._backends import HOST, Array, ArraySpec, float_type, spec_of, threads
from .._core.accuracy import PROMISES
from .._data import DataMatrix, Dense, blocks, matrix_of
from .._data.dense import flat_slice
from .._errors import check_enough, within
from .._model.apply import count_silent, transform
from .._model.axes import Fitted
from .._model.model import fitted_of
from .._options import Options
from .._shapes import Shape
from . import pipeline
from .derivatives import with_derivatives
from .traced import Job, fit_traced, in_float64, with_single_rows

# The entries in a chunk on the host and on a device. A matrix of over `_LARGEST_MATRIX`
# entries is fitted alone.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**20, 2**25, 2**23
# On the host, more matrices in a chunk would leave too few chunks to share among threads.
_MOST_MATRICES = 4096
# A thread holds its chunk and a centred copy, in up to float64.
_BYTES_PER_ENTRY = 16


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
    output, xp, stack = job.output, job.output.xp, tuple(x.shape[:-2])
    n, d, count = x.shape[-2], x.shape[-1] * job.options.parts, math.prod(stack)
    w = None if w is None else xp.reshape(w, (count, n))
    large = n * d > _LARGEST_MATRIX
    x = x if large or w is not None else output.fastest_view(x)
    spec = spec_of(x)
    # Weights differ by matrix, which only the traced fit can batch, and it needs float64.
    alone = large or (w is not None and spec.accumulation.bits == 32)
    spans = blocks.cut(count, 1) if alone else _chunks(spec, count, n * d)

    def fit_chunk(span: slice) -> Outcome:
        chunk = flat_slice(spec, x, span.start, span.stop, kept=2)
        weights = None if w is None else w[span, :]
        if alone:
            return _alone(chunk, weights, job, stack, span.start)
        if weights is not None:
            return _weighted(chunk, weights, job, stack, span.start)
        chunk = spec.as_real(chunk) if job.options.is_complex else chunk
        return _plain(Dense.stack(chunk, spec), job)

    size = _BYTES_PER_ENTRY * spans[0].stop * n * d
    workers = 1 if alone else threads.workers(spec, len(spans), size)
    shares = threads.share(lambda mine: list(map(fit_chunk, mine)), spans, workers)
    if w is not None and not alone:  # the pipeline has not seen these weights
        check_enough(n, float(xp.min(xp.sum(w, axis=-1))), job.options.ddof)
    return _joined(output, [part for share in shares for part in share], stack)


def _chunks(spec: ArraySpec, count: int, entries: int) -> list[slice]:
    """Cut a stack of matrices of this size into those that are fitted at once."""
    if spec.hardware.on_host:
        most = max(1, min(_HOST_CHUNK // entries, _MOST_MATRICES))
        return blocks.cut_evenly(count, most)
    return blocks.cut(count, max(1, _DEVICE_CHUNK // entries))


def _with_one_count(options: Options, w: Array, d: int) -> Options:
    """For `n_components=None`, keep as many as the matrix with the most samples would."""
    if options.n_components is not None:
        return options
    spec, xp, n = spec_of(w), spec_of(w).xp, w.shape[-1]
    w = spec.detach(w)
    samples = xp.maximum(xp.sum(w, axis=-1), xp.sum(spec.asarray(w > 0), axis=-1))
    most = float(HOST.asarray(xp.max(samples)))
    k = min(int(most) if 1 <= most < n else n, options.dimension(d) // options.parts)
    return replace(options, n_components=k, fixed_count=True)


def _plain(data: DataMatrix, job: Job) -> Outcome:
    # Only ZCA asks whether any variance was discarded.
    output, is_zca = job.output, job.whitening.kind == "zca"
    model = pipeline.fit(
        data, job.options, output, store_in=data.spec, needs_rest=is_zca
    ).model
    fitted = fitted_of(model)
    if job.scores:
        rows = data.unweighted().replace(halves=job.halves).for_products(model.k)
        scores = transform(model, job.whitening, "forward", rows)
        fitted = replace(fitted, scores=scores)
    if data.spec is not output:
        arrays = fitted.arrays().items()
        fitted = fitted.with_arrays({name: output.from_numpy(y) for name, y in arrays})
    return Outcome(fitted=fitted, n_silent=count_silent(model, job.whitening))


def _weighted(x: Array, w: Array, job: Job, stack: Shape, start: int) -> Outcome:
    """Fit weighted matrices, the first of which has the index `start` in the stack."""
    rows = job.output.as_real(x) if job.options.is_complex else x
    fitted = replace(fit_traced(rows, w, job, in_float64), is_live=False)
    variances = fitted.variances
    least = (
        variances[:, 0] * PROMISES[64].smallest_variance if job.whitening.kind else -1
    )
    suspect = job.output.true_indices(~(variances[:, -1] > least))
    # Fit suspect matrices again with the pipeline, which raises the right error or counts
    # the components that whiten to zero.
    again = [
        _alone(x[i : i + 1, ...], w[i : i + 1, :], job, stack, start + i)
        for i in map(int, suspect)
    ]
    return Outcome(fitted=fitted, n_silent=max((f.n_silent for f in again), default=0))


def _alone(x: Array, w: Array | None, job: Job, stack: Shape, at: int) -> Outcome:
    """Fit the one matrix in `x`, which has the flat index `at` in the stack."""
    try:
        found = fit_values(x[0, ...], None if w is None else w[0, :], job)
    except ValueError as error:
        index = tuple(map(int, HOST.xp.unravel_index(at, stack)))
        raise within(f"matrix {index if index[1:] else at}", error) from None
    arrays = {name: y[None, ...] for name, y in found.fitted.arrays().items()}
    return replace(found, fitted=found.fitted.with_arrays(arrays))


def _joined(spec: ArraySpec, parts: list[Outcome], stack: Shape) -> Outcome:
    each = [part.fitted.arrays() for part in parts]
    if any("spans_rows" in arrays for arrays in each):
        for arrays in each:
            arrays.setdefault("spans_rows", spec.zeros(arrays["mean"].shape[0], 1))
    joined = {}
    for name, y in each[0].items():
        y = spec.xp.concat([arrays[name] for arrays in each]) if each[1:] else y
        joined[name] = spec.xp.reshape(y, (*stack, *y.shape[1:]))
    n_silent = max(part.n_silent for part in parts)
    return Outcome(fitted=parts[0].fitted.with_arrays(joined), n_silent=n_silent)
