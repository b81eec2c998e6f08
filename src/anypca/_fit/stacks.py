"""Fit each matrix of a stack, by the route that its gradients and its tracer allow."""

import math
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, float_type, spec_of, threads
from .._core import affine
from .._core.model import Axes, Model
from .._core.pca import Eigen
from .._core.spectrum import nonzero
from .._data import DataMatrix, Dense, blocks, matrix_of
from .._data.dense import flat_slice
from .._options import Options, Whitening
from . import run, traced
from .finish import padded, range_error, spectrum_on_host
from .project import checked, count_silent, transform
from .rank import known_count

# A stack is fitted this many entries at a time; a larger matrix is fitted alone.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**20, 2**25, 2**23
# cuSOLVER's batched eigh is reported to fail at a few times this many matrices.
_DEVICE_BATCH = 4096

Results = dict[str, Array]
_AXES = "components", "variances", "noise_floor", "mean", "mean_lo", "scale"
NAMES = *_AXES, "basis", "coupling", "ratios", "scores"


class Job(NamedTuple):
    options: Options
    whitening: Whitening
    output: ArraySpec
    scores: bool  # are wanted, and not all that a later projection would need


def fit_traced(x: Array, w: Array | None, job: Job) -> Results:
    """Read no value; the results of a matrix that cannot be fitted are NaN."""
    spec, xp, output = job.output.accumulation, job.output.xp, job.output
    k = int(job.options.n_components or min(x.shape[-2:]))
    clean, w, good = traced.cleaned(spec, x, w, job.options)
    rows = traced.scaled(spec, clean, w, job.options, output.eps)
    found = traced.decomposed(spec, rows, k, output.bits)
    axes, ratios = traced.fit(spec, rows, found, job.whitening, output.bits)
    results = _results(axes, ratios, job)
    good = good & traced.in_range(output, rows, found, axes)
    if job.scores:
        # A row of no weight is scored too, so it must be finite as in `transform`.
        finite = xp.isfinite(x)
        results["scores"] = scores = _scores(axes, xp.where(finite, x, 0), x, job)
        for each in (finite, xp.isfinite(scores)):
            good = good & xp.all(each, axis=(-2, -1))[..., None]
    return {
        name: xp.where(good if y.ndim == good.ndim else good[..., None], y, math.nan)
        for name, y in results.items()
    }


def fit_eagerly(x: Array, w: Array | None, job: Job) -> tuple[Results, int]:
    """Return the results, and the most components of a matrix that whiten to zero."""
    output, xp, stack = job.output, job.output.xp, tuple(x.shape[:-2])
    tracked = any(v is not None and output.tracks_gradient(v) for v in (x, w))
    if not stack and (output.is_sparse(x) or not tracked):
        return _plain(matrix_of(x, -1, fitting=True).weighted(w), job)
    if not stack:
        return _with_gradients(x, w, job)
    large = math.prod(x.shape[-2:]) > _LARGEST_MATRIX
    x = x if tracked or large or w is not None else output.fastest_view(x)
    spec, (n, d), count = spec_of(x), x.shape[-2:], math.prod(stack)
    w = w if w is None else xp.reshape(w, (count, n))
    step = min(_DEVICE_CHUNK // (n * d), _DEVICE_BATCH)
    step = _HOST_CHUNK // (n * d) if spec.hardware.on_host else step
    # Weights differ by matrix, which only the traced fit can batch, and it needs float64.
    alone = large or (w is not None and spec.accumulation.bits == 32)
    spans = blocks.cut(count, 1 if alone else count if tracked else max(1, step))

    def part(span: slice) -> tuple[Results, int]:
        chunk = flat_slice(spec, x, span.start, span.stop, kept=2)
        if alone or w is not None:
            route = _one_by_one if alone else _weighted
            return route(chunk, w if w is None else w[span, :], job)
        if tracked:
            return _with_gradients(chunk, None, job)
        return _plain(Dense.stack(chunk, spec), job)

    held = 16 * max(_HOST_CHUNK, n * d)
    workers = 1 if alone else threads.workers(spec, len(spans), held)
    shares = threads.share(lambda mine: list(map(part, mine)), spans, workers)
    results, silent = _joined(output, [each for share in shares for each in share])
    shaped = {k: xp.reshape(y, (*stack, *y.shape[1:])) for k, y in results.items()}
    return shaped, silent


def arrays_of(axes: Axes | Model, ratios: Array, whitening: Whitening) -> Results:
    """Name all that a projection needs. The names depend on the options alone."""
    found = {name: y for name in _AXES if (y := getattr(axes, name)) is not None}
    if whitening.kind == "zca":
        v = axes.components
        smooth = axes.smooth or (v, 0 * v[..., : v.shape[-2]])
        found["basis"], found["coupling"] = smooth
    return found | {"ratios": ratios}


def _results(axes: Axes | Model, ratios: Array, job: Job) -> Results:
    found = arrays_of(axes, ratios, Whitening() if job.scores else job.whitening)
    if job.scores:
        found = {k: found[k] for k in ("components", "variances", "ratios", "mean")}
    return {name: job.output.asarray(y) for name, y in found.items()}


def _scores(axes: Axes, x: Array, like: Array, job: Job) -> Array:
    spec = job.output.accumulation
    steps = affine.forward(spec, axes, job.whitening, job.output)
    return spec.xp.astype(affine.apply(spec, steps, x), float_type(like))


def _plain(data: DataMatrix, job: Job) -> tuple[Results, int]:
    model = run.fit(data, job.options, job.output, data.spec)
    results = _results(model, model.ratios, job)
    if job.scores:
        rows = data.unweighted().replace(spec=data.spec.for_products())
        y = transform(model, job.whitening, "forward", rows)
        results["scores"] = y if data.spec is job.output else job.output.from_numpy(y)
    return results, count_silent(model, job.whitening)


def _with_gradients(x: Array, w: Array | None, job: Job) -> tuple[Results, int]:
    """Take the numbers from an ordinary fit, and only the derivatives from `traced`."""
    options, output, spec = job.options, job.output, job.output.accumulation
    data = Dense.stack(output.detach(x), spec) if x.ndim > 2 else None
    data = data or Dense(output.detach(x), spec, None).weighted(w)
    counts = data.weights.n_nonzero, data.weights.total, data.d
    k = known_count(options, *counts) or run.fit(data, options, output).k
    # A kept component moves with every other, so all are found.
    model = run.fit(data, options._replace(n_components=None), output, spec)
    model.cache["spectrum"] = tuple(y[..., :k] for y in spectrum_on_host(model))
    if error := range_error(model, output):
        raise error
    rows = traced.scaled(spec, x, w, options, output.eps)
    unit, errors = nonzero(spec, spec.detach(rows.total)), model.cache["errors"]
    errors = padded(spec, spec.asarray(errors), model.k, -1)
    eigen = Eigen(model.variances / unit, model.components)
    found = traced.Found(eigen, errors / unit, model.noise_floor[..., :k] / unit, unit)
    axes, ratios = traced.fit(spec, rows, found, job.whitening, output.bits)
    results = _results(axes, ratios, job)
    if job.scores:
        results["scores"] = checked(data.unweighted(), _scores(axes, x, x, job))
    return results, count_silent(model, job.whitening)


def _weighted(x: Array, w: Array, job: Job) -> tuple[Results, int]:
    results, xp = fit_traced(x, w, job), job.output.xp
    variances = job.output.detach(results["variances"])
    least = variances[:, 0] * 1e-14 if job.whitening.kind else -1
    doubtful = ~(variances[:, -1] > least)
    # An ordinary fit of these finds the words for what is wrong, or counts the silent.
    again = [int(at) for at in xp.nonzero(doubtful)[0]]
    silent = [_one_by_one(x[i : i + 1, ...], w[i : i + 1, :], job)[1] for i in again]
    return results, max(silent, default=0)


def _one_by_one(x: Array, w: Array | None, job: Job) -> tuple[Results, int]:
    if w is not None and job.options.n_components is None:  # its rows would decide
        job = job._replace(options=job.options._replace(n_components=min(x.shape[1:])))
    results, silent = fit_eagerly(x[0, ...], w if w is None else w[0, :], job)
    return {name: y[None, ...] for name, y in results.items()}, silent


def _joined(spec: ArraySpec, parts: list[Any]) -> tuple[Results, int]:
    results, silent = zip(*parts, strict=True)
    if len(results) == 1:
        return results[0], silent[0]
    joined = {name: spec.xp.concat([r[name] for r in results]) for name in results[0]}
    return joined, max(silent)
