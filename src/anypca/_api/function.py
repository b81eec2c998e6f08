"""`pca()`: stateless, batched, traceable and differentiable."""

from typing import Any, Generic, NamedTuple, overload

from .._backends import ArrayT, NDArray, as_array, is_dask, spec_of
from .._backends.tracing import one_op
from .._data import matrix_of
from .._data.weights import check_shape
from .._errors import check_enough
from .._fit import stacks
from .._fit.project import warn_of_silence
from .._fit.rank import known_count
from .._interop import frames
from .._options import Count, Options, Whiten, Whitening


class PCAResult(NamedTuple, Generic[ArrayT]):
    """What `pca` returns; each array has the leading axes of the input."""

    scores: ArrayT
    components: ArrayT
    explained_variance: ArrayT
    explained_variance_ratio: ArrayT
    mean: ArrayT


PCAResult.__module__ = "anypca._functional"  # the name that pickles record


# fmt: off
@overload
def pca(
    X: NDArray, n_components: Count, *, whiten: Whiten = ..., whiten_eps: float = ...,
    whiten_power: float = ..., center: bool = ..., standardize: bool = ...,
    ddof: float = ..., sample_weight: Any = ...,
) -> PCAResult[NDArray]: ...
@overload
def pca(
    X: ArrayT, n_components: Count, *, whiten: Whiten = ..., whiten_eps: float = ...,
    whiten_power: float = ..., center: bool = ..., standardize: bool = ...,
    ddof: float = ..., sample_weight: Any = ...,
) -> PCAResult[ArrayT]: ...
@overload
def pca(
    X: Any, n_components: Count, *, whiten: Whiten = ..., whiten_eps: float = ...,
    whiten_power: float = ..., center: bool = ..., standardize: bool = ...,
    ddof: float = ..., sample_weight: Any = ...,
) -> PCAResult[Any]: ...
# fmt: on
def pca(
    X: Any,
    n_components: Count,
    *,
    whiten: Whiten = False,
    whiten_eps: float = 0.0,
    whiten_power: float = 0.5,
    center: bool = True,
    standardize: bool = False,
    ddof: float = 1,
    sample_weight: Any = None,
) -> PCAResult[Any]:
    """Fit and project each n × d matrix of `X`, shaped `(..., n, d)`, on its own.

    The options are those of `PCA`, and `sample_weight` is `(..., n)`. A stack or a
    tracer needs a count or None for `n_components`. In torch and JAX every result is
    twice differentiable, through the fit. Under a tracer nothing can be raised, so a
    matrix that would be refused gives NaN.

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
    options = n_components, center, standardize, ddof
    y = fitted(X, sample_weight, options, (whiten, whiten_eps, whiten_power), True)
    names = "scores", "components", "variances", "ratios", "mean"
    return PCAResult(*(y[name] for name in names))


def fitted(
    X: Any, w: Any, options: Any, whitening: Any, scores: bool
) -> stacks.Results:
    """Return the arrays of a fit by name, given the arguments as users gave them."""
    settings, arrays = (options, whitening, scores), (X,) if w is None else (X, w)
    # For anything but a count, a compiler must break its graph.
    if not (options[0] is None or isinstance(options[0], int)):
        return _fitted(False, settings, *arrays)
    listed = zip(stacks.NAMES, _listed(settings, *arrays), strict=True)
    return {name: y for name, y in listed if not isinstance(y, list)}


@one_op
def _listed(traced: bool, settings: Any, *arrays: Any) -> list[Any]:
    results = _fitted(traced, settings, *arrays)
    return [results.get(name, []) for name in stacks.NAMES]


def _fitted(traced: bool, settings: Any, X: Any, w: Any = None) -> stacks.Results:
    asked, whitening, scores = settings
    options, (x, _) = Options.checked(*asked), frames.read(X)
    if is_dask(x):
        raise TypeError("pca() needs an array in memory. Use PCA for a Dask array.")
    output = spec_of(x)
    job = stacks.Job(options, Whitening.checked(*whitening), output, scores)
    with output.exact():
        whole, (*stack, n, d) = matrix_of(x, -1, fitting=True, view=False), x.shape
        if w is not None:
            check_shape(w := as_array(w, "sample_weight"), (*stack, n), "sample_weight")
            w = output.accumulation.asarray(w)
        if w is None or not whole.n:
            check_enough(n if whole.n else 0, n, options.ddof)
        traced = traced or any(v is not None and output.is_traced(v) for v in (x, w))
        if stack or traced:
            if not isinstance(options.n_components, int | None):
                raise ValueError(
                    f"n_components={asked[0]!r} could differ between the matrices of a "
                    "stack, and a tracer has no values to decide it. Pass a count."
                )
            known_count(options, n, n, d)
        if traced:
            return stacks.fit_traced(x, w, job)
        try:
            results, silent = stacks.fit_eagerly(x, w, job)
        except ValueError as error:
            # This names the row in the whole stack.
            rows = whole if scores else whole.weighted(w)
            raise rows.first_bad_value() or error from None
        warn_of_silence(silent, results["components"].shape[-2])
        return results
