"""Fit each matrix of a stack whose values can be read, a chunk of matrices at a time."""

import math
from dataclasses import dataclass, replace

from ..._axes import Shape
from ..._backends import HOST, Array, ArraySpec, spec_of, threads
from ..._core.accuracy import PROMISES
from ..._core.eigen import Eigen, padded, safe_divisor
from ..._data import DataMatrix, Dense, blocks, matrix_of
from ..._data.dense import flat_slice
from ..._errors import check_enough, within
from ..._options import Options
from .. import pipeline
from ..move import host_spectrum
from ..project import checked, count_silent, transform
from ..steps.n_components import known_count
from ..steps.ranges import check_variances
from ..traced import fit as traced
from ..traced.gradients import differentiable
from .results import Job, Results, results_of, scores_of
from .under_tracer import fit_traced

# The entries in a chunk on the host and on a device. A matrix of over `_LARGEST_MATRIX`
# entries is fitted alone.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**20, 2**25, 2**23
# On the host, more matrices in a chunk would leave too few chunks to share among threads.
_MOST_MATRICES = 4096
# A thread holds its chunk and a centred copy, in up to float64.
_BYTES_PER_ENTRY = 16


@dataclass(frozen=True, kw_only=True)
class Fitted:
    results: Results
    n_silent: int  # the most components of any matrix that whiten to zero


def fit_eagerly(x: Array, w: Array | None, job: Job) -> Fitted:
    """Fit a matrix, or each of a stack."""
    output, xp, stack = job.output, job.output.xp, tuple(x.shape[:-2])
    tracked = any(v is not None and output.tracks_gradient(v) for v in (x, w))
    if not stack and (output.is_sparse(x) or not tracked):
        return _plain(matrix_of(x, -1, fitting=True).weighted(w), job)
    if not stack:
        return _with_gradients(x, w, job)

    n, d, count = x.shape[-2], x.shape[-1] * job.options.parts, math.prod(stack)
    if w is not None:
        w = xp.reshape(w, (count, n))
        options = replace(_with_one_count(job.options, w, d), shares_count=True)
        job = replace(job, options=options)
        w = traced.with_single_rows(spec_of(w), w, options)
    large = n * d > _LARGEST_MATRIX
    x = x if tracked or large or w is not None else output.fastest_view(x)
    spec = spec_of(x)
    # Weights differ by matrix, which only the traced fit can batch, and it needs float64.
    alone = large or (w is not None and spec.accumulation.bits == 32)
    # The gradient of each slice is as large as the whole stack, so use few chunks when
    # gradients are needed.
    step = _MOST_MATRICES if tracked else _chunk(spec, n * d)
    spans = blocks.cut(count, 1 if alone else step)

    def fit_chunk(span: slice) -> Fitted:
        chunk = flat_slice(spec, x, span.start, span.stop, kept=2)
        if alone:
            weights = None if w is None else w[span, :]
            return _alone(chunk, weights, job, stack, span.start)
        if w is not None:
            return _weighted(chunk, w[span, :], job, stack, span.start)
        if tracked:
            return _with_gradients(chunk, None, job)
        return _plain(Dense.stack(job.real_form(chunk), spec), job)

    size = _BYTES_PER_ENTRY * _chunk(spec, n * d) * n * d
    workers = 1 if alone else threads.workers(spec, len(spans), size)
    shares = threads.share(lambda mine: list(map(fit_chunk, mine)), spans, workers)
    if w is not None and not alone:  # the pipeline has not seen these weights
        least = float(xp.min(xp.sum(spec_of(w).detach(w), axis=-1)))
        check_enough(n, least, job.options.ddof)
    return _joined(output, [part for share in shares for part in share], stack)


def _chunk(spec: ArraySpec, entries: int) -> int:
    """Return how many matrices of this size to fit at once."""
    if spec.hardware.on_host:
        return max(1, min(_HOST_CHUNK // entries, _MOST_MATRICES))
    return max(1, _DEVICE_CHUNK // entries)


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


def _plain(data: DataMatrix, job: Job) -> Fitted:
    model = pipeline.fit(data, job.options, job.output, store_in=data.spec).model
    if job.options.fixed_count and model.weight > model.n_components:
        # All components were asked for, so `spans_rows` must not count more samples.
        model = replace(model, weight=float(model.n_components))
    results = results_of(model.axes, model.ratios, job)
    if job.scores:
        rows = data.unweighted().replace(halves=job.halves).for_products(model.k)
        y = transform(model, job.whitening, "forward", rows)
        results["scores"] = y if data.spec is job.output else job.output.from_numpy(y)
    return Fitted(
        results=results,
        n_silent=count_silent(host_spectrum(model), job.whitening, model),
    )


def _with_gradients(x: Array, w: Array | None, job: Job) -> Fitted:
    """Take the values from the pipeline, and only the derivatives from `traced`."""
    options, output, spec = job.options, job.output, job.output.accumulation
    x = job.real_form(x)
    if x.ndim > 2:
        data = Dense.stack(output.detach(x), spec)
    else:
        data = Dense(output.detach(x), spec, None).weighted(w)
    counts = data.weights.counts
    k = (
        known_count(options, counts, data.d)
        or pipeline.fit(data, options, output).model.k
    )
    # A kept component's derivative depends on all other components, so find them all.
    every = max(
        k, known_count(replace(options, n_components=None), counts, data.d) or k
    )
    fit = pipeline.fit(
        data,
        replace(options, n_components=every // options.parts),
        output,
        store_in=spec,
    )
    model, kept = fit.model, host_spectrum(fit.model).leading(k)
    check_variances(output, kept)

    rows = traced.scaled(spec, x, w, options, output.eps, data.precision)
    unit = safe_divisor(spec, spec.detach(rows.total))
    found = traced.Decomposed(
        eigen=Eigen(values=model.variances / unit, vectors=model.components),
        errors=padded(spec, spec.asarray(fit.errors), model.k, -1) / unit,
        noise_floor=model.noise_floor[..., :k] / unit,
        unit=unit,
    )
    axes, ratios = differentiable(
        spec, rows, found, options, job.whitening, output.bits
    )
    results = results_of(axes, ratios, job)
    if job.scores:
        results["scores"] = checked(data.unweighted(), scores_of(axes, x, job))
    return Fitted(results=results, n_silent=count_silent(kept, job.whitening, model))


def _weighted(x: Array, w: Array, job: Job, stack: Shape, start: int) -> Fitted:
    """Fit weighted matrices, the first of which has the index `start` in the stack."""
    results = fit_traced(x, w, job)
    variances = job.output.detach(results["variances"])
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
    return Fitted(results=results, n_silent=max((f.n_silent for f in again), default=0))


def _alone(x: Array, w: Array | None, job: Job, stack: Shape, at: int) -> Fitted:
    """Fit the one matrix in `x`, which has the flat index `at` in the stack."""
    try:
        fitted = fit_eagerly(x[0, ...], None if w is None else w[0, :], job)
    except ValueError as error:
        index = tuple(map(int, HOST.xp.unravel_index(at, stack)))
        raise within(f"matrix {index if index[1:] else at}", error) from None
    results = {name: y[None, ...] for name, y in fitted.results.items()}
    return replace(fitted, results=results)


def _joined(spec: ArraySpec, parts: list[Fitted], stack: Shape) -> Fitted:
    results = {}
    for name, y in parts[0].results.items():
        if len(parts) > 1:
            y = spec.xp.concat([part.results[name] for part in parts])
        results[name] = spec.xp.reshape(y, (*stack, *y.shape[1:]))
    return Fitted(results=results, n_silent=max(part.n_silent for part in parts))
