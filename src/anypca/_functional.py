"""`pca()`: stateless, batched and differentiable."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _frames
from ._backend import (
    Array,
    Place,
    Sparse,
    detach,
    fastest_view,
    float_type,
    full_precision,
    is_dask,
    one_blas_thread,
    share,
    tracks_gradient,
    workers,
)
from ._linalg import transpose
from ._model import Model, build
from ._options import Options, Whiten, Whitening
from ._projection import (
    Affine,
    chain,
    check_whitening,
    project,
    warn_of_silence,
    whitening_gain,
)
from ._rank import most_components
from ._rows import cut, flat_slice
from ._solvers import solve
from ._stacks import fit_stack
from ._validation import as_rows, check_enough, check_finite, data_place, out_of_range

# A stack is widened this many bytes at a time; a larger matrix is read in blocks.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**23, 2**28, 2**26
# cuSOLVER's batched eigh is reported to fail at a few times this many matrices.
_DEVICE_BATCH = 4096


class PCAResult(NamedTuple):
    """What `pca` returns; each array has the leading axes of the input."""

    scores: Array
    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    mean: Array


def pca(
    X: Any,
    n_components: int | float | str | None,
    *,
    whiten: Whiten = False,
    center: bool = True,
    standardize: bool = False,
    ddof: float = 1,
) -> PCAResult:
    """Fit and project each n × d matrix of `X`, shaped `(..., n, d)`, on its own.

    The options are those of `PCA`; a stack needs a count or None for `n_components`.
    In torch every result is twice differentiable in `X`, through the fit.

    Returns a named tuple: `scores` (..., n, k), `components` (..., k, d),
    `explained_variance` and `explained_variance_ratio` (..., k), and `mean` (..., d).

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import pca
    >>> images = np.random.default_rng(0).random((8, 196, 64))
    >>> pca(images, 3).scores.shape
    (8, 196, 3)
    """
    options = Options.checked(n_components, center, standardize, ddof)
    whitening = Whitening.checked(whiten, 0.0)
    x, _ = _frames.read(X)
    if is_dask(x):
        raise TypeError("pca() needs an array in memory. Use PCA for a Dask array.")
    rows = as_rows(x, -1, fitting=True)
    *stack, n, d = x.shape
    check_enough(n if rows.n else 0, n, options.ddof)
    limit = most_components(options, n, n, d)
    home, k = data_place(x), options.n_components or limit
    if not isinstance(k, int):
        if stack:
            raise ValueError(
                f"n_components={k!r} could differ between the matrices of a stack. Pass "
                "a count."
            )
        k = _fit_one(x, options).k if tracks_gradient(x) else 0
    with full_precision(home):
        if tracks_gradient(x) or (stack and 8 * n * d <= _LARGEST_MATRIX):
            parts = _in_chunks(x, k, options, whitening)
        else:
            parts = [_alone(one, options, whitening) for one in _matrices(x)]
        xp = home.xp
        joined = (
            column[0] if len(column) == 1 else xp.concat(column)
            for column in zip(*parts, strict=True)
        )
        return PCAResult(*(xp.reshape(y, (*stack, *y.shape[1:])) for y in joined))


def _matrices(x: Array | Sparse) -> Iterator[Array | Sparse]:
    if x.ndim == 2:
        yield x
    else:
        for index in range(x.shape[0]):
            yield from _matrices(x[index, ...])  # type: ignore[index]


def _fit_one(x: Array | Sparse, options: Options) -> Model:
    rows = as_rows(x, None, fitting=True)
    with full_precision(rows.place):
        return build(*solve(rows, options, data_place(x)), None)


def _alone(x: Array | Sparse, options: Options, whitening: Whitening) -> PCAResult:
    """Return the results for one matrix, as a stack of one."""
    model = _fit_one(x, options)
    check_whitening(model, whitening)
    scores = project(model, whitening, False, as_rows(x, None, fitting=False))
    results = scores, model.components, model.variances, model.ratios, model.mean
    return PCAResult(*(y[None, ...] for y in results))


def _in_chunks(
    x: Array, k: int, options: Options, whitening: Whitening
) -> list[PCAResult]:
    home, (n, d) = data_place(x), x.shape[-2:]
    data = x if tracks_gradient(x) else fastest_view(x)
    place = data_place(data).widest
    data = data[None, ...] if data.ndim == 2 else data
    total = math.prod(data.shape[:-2])
    step = max(1, (_HOST_CHUNK if place.on_host else _DEVICE_CHUNK) // (8 * n * d))
    step = total if tracks_gradient(x) else step
    spans = cut(total, step if place.on_host else min(step, _DEVICE_BATCH))

    def work(mine: Iterator[slice]) -> list[tuple[PCAResult, int] | None]:
        chunks = (flat_slice(place.xp, data, s.start, s.stop, kept=2) for s in mine)
        return [_chunk(place, chunk, k, options, whitening, home) for chunk in chunks]

    count = workers(place, len(spans), 3 * max(_HOST_CHUNK, 8 * n * d))
    with one_blas_thread(count > 1):
        outcomes = [outcome for part in share(work, spans, count) for outcome in part]
    parts, silent = [], 0
    for outcome in outcomes:
        if outcome is None:
            check_finite(as_rows(x, -1, fitting=True))
            raise out_of_range("The variances", f"float{home.bits}")
        scores, *rest = map(home.put, outcome[0])
        parts.append(
            PCAResult(home.xp.astype(scores, float_type(x), copy=False), *rest)
        )
        silent = max(silent, outcome[1])
        if not home.xp.all(home.xp.isfinite(detach(parts[-1].scores))):
            raise out_of_range(
                "The scores", str(parts[-1].scores.dtype).rpartition(".")[2]
            )
    warn_of_silence(silent, k)
    return parts


def _chunk(
    place: Place, x: Array, k: int, options: Options, whitening: Whitening, home: Place
) -> tuple[PCAResult, int] | None:
    """Return a chunk's results and its most silent components; None if out of range."""
    xp, fits = place.xp, fit_stack(place, x, k, options, home)
    if fits is None:
        return None
    variances = detach(fits.variances)
    real = (variances > fits.floors) | (variances < place.tiny) & (
        detach(fits.ratios) > home.eps
    )
    if xp.any((variances > home.huge) | (real & (variances < home.tiny))):
        return None
    matrix, silent = transpose(place, fits.components), 0
    if whitening.kind:
        matrix = matrix * whitening_gain(place, fits.variances, fits.floors)[:, None, :]
        silent = int(xp.max(xp.count_nonzero(~real, axis=-1)))
    steps = [Affine(None, matrix, None)]
    if whitening.kind == "zca":
        steps.append(Affine(None, fits.components, None))
    scores = chain(steps, fits.z)
    return PCAResult(
        scores, fits.components, fits.variances, fits.ratios, fits.mean
    ), silent
