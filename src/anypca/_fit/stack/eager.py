"""Fit each matrix of a stack whose values can be read, a chunk of matrices at a time."""

import math
from dataclasses import dataclass, replace

from ..._backends import HOST, Array, ArraySpec, spec_of, threads
from ..._core.accuracy import PROMISES
from ..._core.eigen import Eigen, padded, safe_divisor
from ..._data import DataMatrix, Dense, blocks, matrix_of
from ..._data.dense import flat_slice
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

# A chunk has this many entries; a matrix of more than the last is fitted alone.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**20, 2**25, 2**23
# cuSOLVER's batched eigh is reported to fail at a few times this many matrices. On the
# host, more would leave too few chunks to share among threads.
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

    (n, d), count = x.shape[-2:], math.prod(stack)
    if w is not None:
        w = xp.reshape(w, (count, n))
        job = replace(job, options=_with_one_count(job.options, w, d))
    large = n * d > _LARGEST_MATRIX
    x = x if tracked or large or w is not None else output.fastest_view(x)
    spec = spec_of(x)
    # Weights differ by matrix, which only the traced fit can batch, and it needs float64.
    alone = large or (w is not None and spec.accumulation.bits == 32)
    spans = blocks.cut(count, 1 if alone else count if tracked else _chunk(spec, n * d))

    def fit_chunk(span: slice) -> Fitted:
        chunk = flat_slice(spec, x, span.start, span.stop, kept=2)
        if alone:
            return _alone(chunk, None if w is None else w[span, :], job)
        if w is not None:
            return _weighted(chunk, w[span, :], job)
        if tracked:
            return _with_gradients(chunk, None, job)
        return _plain(Dense.stack(chunk, spec), job)

    size = _BYTES_PER_ENTRY * _chunk(spec, n * d) * n * d
    workers = 1 if alone else threads.workers(spec, len(spans), size)
    shares = threads.share(lambda mine: list(map(fit_chunk, mine)), spans, workers)
    return _joined(output, [part for share in shares for part in share], stack)


def _chunk(spec: ArraySpec, entries: int) -> int:
    """Return how many matrices of this size to fit at once."""
    if spec.hardware.on_host:
        return max(1, min(_HOST_CHUNK // entries, _MOST_MATRICES))
    return max(1, min(_DEVICE_CHUNK // entries, _MOST_MATRICES))


def _with_one_count(options: Options, w: Array, d: int) -> Options:
    """With None, keep as many components as the matrix with the most samples would."""
    if options.n_components is not None:
        return options
    spec, xp, n = spec_of(w), spec_of(w).xp, w.shape[-1]
    w = spec.detach(w)
    samples = xp.maximum(xp.sum(w, axis=-1), xp.sum(spec.asarray(w > 0), axis=-1))
    most = float(HOST.asarray(xp.max(samples)))
    k = min(int(most) if 1 <= most < n else n, options.dimension(d))
    return replace(options, n_components=k, fixed_count=True)


def _plain(data: DataMatrix, job: Job) -> Fitted:
    model = pipeline.fit(data, job.options, job.output, store_in=data.spec).model
    results = results_of(model.axes, model.ratios, job)
    if job.scores:
        rows = data.unweighted().replace(spec=data.spec.for_products())
        y = transform(model, job.whitening, "forward", rows)
        results["scores"] = y if data.spec is job.output else job.output.from_numpy(y)
    return Fitted(
        results=results, n_silent=count_silent(host_spectrum(model), job.whitening)
    )


def _with_gradients(x: Array, w: Array | None, job: Job) -> Fitted:
    """Take the values from the pipeline, and only the derivatives from `traced`."""
    options, output, spec = job.options, job.output, job.output.accumulation
    if x.ndim > 2:
        data = Dense.stack(output.detach(x), spec)
    else:
        data = Dense(output.detach(x), spec, None).weighted(w)
    counts = data.weights.counts
    k = (
        known_count(options, counts, data.d)
        or pipeline.fit(data, options, output).model.k
    )
    # A kept component moves with every other, so all are found.
    every = max(
        k, known_count(replace(options, n_components=None), counts, data.d) or k
    )
    fit = pipeline.fit(
        data, replace(options, n_components=every), output, store_in=spec
    )
    model, kept = fit.model, host_spectrum(fit.model).leading(k)
    check_variances(output, kept)

    rows = traced.scaled(spec, x, w, options, output.eps)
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
    return Fitted(results=results, n_silent=count_silent(kept, job.whitening))


def _weighted(x: Array, w: Array, job: Job) -> Fitted:
    results = fit_traced(x, w, job)
    variances = job.output.detach(results["variances"])
    least = (
        variances[:, 0] * PROMISES[64].smallest_variance if job.whitening.kind else -1
    )
    (suspect,) = job.output.xp.nonzero(~(variances[:, -1] > least))
    # The pipeline names what is wrong with these, or counts what whitens to zero.
    again = [_alone(x[i : i + 1, ...], w[i : i + 1, :], job) for i in map(int, suspect)]
    return Fitted(results=results, n_silent=max((f.n_silent for f in again), default=0))


def _alone(x: Array, w: Array | None, job: Job) -> Fitted:
    """Fit a stack of one as a matrix."""
    fitted = fit_eagerly(x[0, ...], None if w is None else w[0, :], job)
    results = {name: y[None, ...] for name, y in fitted.results.items()}
    return replace(fitted, results=results)


def _joined(spec: ArraySpec, parts: list[Fitted], stack: tuple[int, ...]) -> Fitted:
    results = {}
    for name, y in parts[0].results.items():
        if len(parts) > 1:
            y = spec.xp.concat([part.results[name] for part in parts])
        results[name] = spec.xp.reshape(y, (*stack, *y.shape[1:]))
    return Fitted(results=results, n_silent=max(part.n_silent for part in parts))
