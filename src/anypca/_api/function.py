"""`pca()`: stateless, batched, traceable and differentiable."""

from typing import Any, Generic, NamedTuple, overload

from .._backends import Array, ArrayT, NDArray, as_array, is_dask, library_of, spec_of
from .._backends.tracing import one_op
from .._core.moments import RowCounts
from .._data import matrix_of
from .._data.weights import check_shape
from .._errors import check_enough
from .._fit.project import warn_of_silence
from .._fit.stack.eager import fit_eagerly
from .._fit.stack.results import NAMES, Job, Results
from .._fit.stack.under_tracer import fit_traced
from .._fit.steps.n_components import known_count
from .._interop import frames
from .._options import Count, Options, Whiten, Whitening, weights_of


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
    ddof: float = ..., sample_weight: Any = ..., feature_weight: Any = ...,
) -> PCAResult[NDArray]: ...
@overload
def pca(
    X: ArrayT, n_components: Count, *, whiten: Whiten = ..., whiten_eps: float = ...,
    whiten_power: float = ..., center: bool = ..., standardize: bool = ...,
    ddof: float = ..., sample_weight: Any = ..., feature_weight: Any = ...,
) -> PCAResult[ArrayT]: ...
@overload
def pca(
    X: Any, n_components: Count, *, whiten: Whiten = ..., whiten_eps: float = ...,
    whiten_power: float = ..., center: bool = ..., standardize: bool = ...,
    ddof: float = ..., sample_weight: Any = ..., feature_weight: Any = ...,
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
    feature_weight: Any = None,
) -> PCAResult[Any]:
    """Fit and project each n × d matrix of `X`, shaped `(..., n, d)`, on its own.

    The options are those of `PCA`. `sample_weight` is `(..., n)`, and all matrices
    share one `feature_weight`, which must be a constant. A stack or a tracer needs a count
    or None for `n_components`. In torch and JAX every result is twice differentiable,
    through the fit. Under a tracer nothing can be raised, so a matrix
    that would be refused gives NaN.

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
    settings = {
        "n_components": n_components, "center": center, "standardize": standardize,
        "ddof": ddof, "feature_weight": feature_weight, "whiten": whiten,
        "whiten_eps": whiten_eps, "whiten_power": whiten_power, "scores": True,
    }  # fmt: skip
    results = fitted(X, sample_weight, settings)
    return PCAResult(
        scores=results["scores"],
        components=results["components"],
        explained_variance=results["variances"],
        explained_variance_ratio=results["ratios"],
        mean=results["mean"],
    )


def fitted(X: Any, sample_weight: Any, settings: dict[str, Any]) -> Results:
    """Return the arrays of a fit by name, given the arguments as users gave them."""
    arrays = (X,) if sample_weight is None else (X, sample_weight)
    asked, weights = settings["n_components"], settings["feature_weight"]
    # A compiler must break its graph for a rule, or for feature weights in an array.
    counted = asked is None or isinstance(asked, int)
    if not (counted and (weights is None or isinstance(weights, (list, tuple)))):
        return _fitted(False, settings, *arrays)
    listed = zip(NAMES, _listed(settings, *arrays), strict=True)
    return {name: y for name, y in listed if not isinstance(y, list)}


@one_op
def _listed(traced: bool, settings: dict[str, Any], *arrays: Any) -> list[Array]:
    results = _fitted(traced, settings, *arrays)
    return [results.get(name, []) for name in NAMES]


def _fitted(traced: bool, settings: dict[str, Any], X: Any, w: Any = None) -> Results:
    options = _options(settings)
    x, names = frames.read(X)
    if is_dask(x):
        raise TypeError("pca() needs an array in memory. Use PCA for a Dask array.")
    frames.check_labels(settings["feature_weight"], names, "feature_weight")
    whitening = Whitening.checked(
        settings["whiten"], settings["whiten_eps"], settings["whiten_power"]
    )
    output = spec_of(x)
    job = Job(
        options=options, whitening=whitening, output=output, scores=settings["scores"]
    )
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
                    f"n_components={options.n_components!r} could differ between the "
                    "matrices of a stack, and a tracer has no values to decide it. Pass a "
                    "count."
                )
            known_count(options, RowCounts.unweighted(n), d)
        if traced:
            return fit_traced(x, w, job)
        try:
            fit = fit_eagerly(x, w, job)
        except ValueError as error:
            # This names the row in the whole stack.
            rows = whole if job.scores else whole.weighted(w)
            raise rows.first_bad_value() or error from None
        warn_of_silence(fit.n_silent, fit.results["components"].shape[-2])
        return fit.results


def _options(settings: dict[str, Any]) -> Options:
    if (weights := settings["feature_weight"]) is not None:
        library = library_of(weights)
        if library.is_traced(weights) or library.tracks_gradient(weights):
            raise TypeError(
                "feature_weight is traced or needs a gradient, but must be a constant. "
                "Pass it as a list, or multiply X by its square root yourself."
            )
        weights = weights_of(weights)
    return Options.checked(
        settings["n_components"],
        settings["center"],
        settings["standardize"],
        settings["ddof"],
        feature_weight=weights,
    )
