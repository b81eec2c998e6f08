"""`pca()`: stateless, batched and differentiable."""

import math
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, is_dask, spec_of, threads
from .._data import DataMatrix, Dense, blocks, matrix_of
from .._data.dense import flat_slice
from .._errors import check_enough
from .._fit.differentiable import differentiable_fit
from .._fit.project import count_silent, transform, warn_of_silence
from .._fit.run import fit
from .._interop import frames
from .._options import Options, Whiten, Whitening

# A stack is fitted this many entries at a time; a larger matrix is fitted alone.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**20, 2**25, 2**23
# cuSOLVER's batched eigh is reported to fail at a few times this many matrices.
_DEVICE_BATCH = 4096


class PCAResult(NamedTuple):
    """What `pca` returns; each array has the leading axes of the input."""

    scores: Array
    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    mean: Array


PCAResult.__module__ = "anypca._functional"  # the name that pickles record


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
    x, _ = frames.read(X)
    if is_dask(x):
        raise TypeError("pca() needs an array in memory. Use PCA for a Dask array.")
    output = spec_of(x)
    with output.exact():
        whole = matrix_of(x, -1, fitting=True)
        *stack, n, _ = x.shape
        check_enough(n if whole.n else 0, n, options.ddof)
        if stack and not isinstance(options.n_components, int | None):
            raise ValueError(
                f"n_components={n_components!r} could differ between the matrices of a "
                "stack. Pass a count."
            )
        try:
            if output.tracks_gradient(x) and whole.stored is None:
                parts = [differentiable_fit(x, options, whitening)]
            elif stack:
                parts = _in_chunks(output.fastest_view(x), options, whitening, output)
            else:
                parts = [_fit_and_project(whole, options, whitening, output)]
        except ValueError as error:
            # This names the row in the whole stack.
            raise whole.first_bad_value() or error from None
        xp, (*columns, silent) = output.xp, zip(*parts, strict=True)
        warn_of_silence(max(silent), columns[1][0].shape[-2])
        joined = (xp.concat(each) if each[1:] else each[0] for each in columns)
        return PCAResult(*(xp.reshape(y, (*stack, *y.shape[1:])) for y in joined))


def _fit_and_project(
    data: DataMatrix, options: Options, whitening: Whitening, output: ArraySpec
) -> tuple[Any, ...]:
    """Return the results as a stack, and the most components that whiten to zero."""
    model = fit(data, options, output, data.spec)
    rows = data.replace(spec=data.spec.for_products())
    scores = transform(model, whitening, False, rows)
    results = [scores, model.components, model.variances, model.ratios, model.mean]
    if data.spec is not output:
        results = [output.from_numpy(y) for y in results]
    stacks = results if data.batch else [y[None, ...] for y in results]
    return *stacks, count_silent(model, whitening)


def _in_chunks(
    x: Array, options: Options, whitening: Whitening, output: ArraySpec
) -> list[tuple[Any, ...]]:
    spec, entries = spec_of(x), math.prod(x.shape[-2:])
    step = min(_DEVICE_CHUNK // entries, _DEVICE_BATCH)
    if spec.hardware.on_host:
        step = _HOST_CHUNK // entries
    alone = entries > _LARGEST_MATRIX
    spans = blocks.cut(math.prod(x.shape[:-2]), 1 if alone else max(1, step))

    def result(span: slice) -> tuple[Any, ...]:
        chunk = flat_slice(spec, x, span.start, span.stop, kept=2)
        data = Dense(chunk[0, ...], spec, None) if alone else Dense.stack(chunk, spec)
        return _fit_and_project(data, options, whitening, output)

    held = 16 * max(_HOST_CHUNK, entries)
    count = 1 if alone else threads.workers(spec, len(spans), held)
    shares = threads.share(lambda mine: list(map(result, mine)), spans, count)
    return [part for parts in shares for part in parts]
