"""`pca()`: stateless, batched, traceable and differentiable."""

from typing import Any, Generic, NamedTuple, overload

from .._backends import (
    Array,
    ArrayT,
    NDArray,
    is_complex,
    library_of,
    spec_of,
)
from .._backends.tracing import one_op
from .._core.moments import RowCounts
from .._data import DataMatrix, matrix_of
from .._docs import documented
from .._errors import check_enough
from .._fit.project import warn_of_silence
from .._fit.stack.eager import fit_eagerly
from .._fit.stack.results import NAMES, Job, Results, complex_form
from .._fit.stack.under_tracer import fit_traced
from .._fit.steps.n_components import known_count
from .._inputs import read_stack
from .._interop import labelled
from .._options import Count, Options, Whiten, Whitening, weights_of
from .sizes import require_results


@documented
class PCAResult(NamedTuple, Generic[ArrayT]):
    """The named tuple that `pca` returns.

    Attributes
    ----------
    $pca_results
    """

    scores: ArrayT
    components: ArrayT
    explained_variance: ArrayT
    explained_variance_ratio: ArrayT
    mean: ArrayT


@documented
class SVDResult(NamedTuple, Generic[ArrayT]):
    """The named tuple that `svd` returns.

    Attributes
    ----------
    $svd_results
    """

    U: ArrayT
    S: ArrayT
    Vh: ArrayT


# The name that pickles record.
PCAResult.__module__ = SVDResult.__module__ = "anypca._functional"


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
@documented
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
    """Compute the PCA of a matrix, or of each matrix in a stack, in one call.

    In torch and JAX, gradients pass through the fit itself, to the second order. The
    function also runs under `jit`, `vmap` and `torch.compile`. It returns a named tuple
    of arrays in the library and on the device of `X`. To project other samples later, use
    `Projection.from_data` or `PCA`.

    Parameters
    ----------
    $stack_arguments

    Returns
    -------
    $pca_results

    Raises
    ------
    $stack_errors

    Examples
    --------
    Fit one PCA to the 196 patches of each of 8 images:

    >>> import numpy as np
    >>> from anypca import pca
    >>> patches = np.random.default_rng(0).random((8, 196, 64))
    >>> result = pca(patches, 3)
    >>> result.scores.shape, result.components.shape
    ((8, 196, 3), (8, 3, 64))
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
    given = read_stack(X, w)
    x, w, weights = given.x, given.weights, settings["feature_weight"]
    if weights is not None:
        weights = labelled.for_features(weights, given.labels, "feature_weight")
    options = _options(settings, weights).for_data(is_complex(x))
    whitening = Whitening.checked(
        settings["whiten"], settings["whiten_eps"], settings["whiten_power"]
    )
    output = spec_of(x)
    job = Job(
        options=options,
        whitening=whitening,
        output=output,
        scores=settings["scores"],
        halves=settings.get("halves", True),
    )
    with output.exact():
        whole, (*stack, n, _) = matrix_of(x, -1, fitting=True, view=False), x.shape
        if w is not None:
            w = output.accumulation.asarray(w)
        if w is None or not whole.n:
            check_enough(n if whole.n else 0, n, options.ddof)
        traced = traced or any(v is not None and output.is_traced(v) for v in (x, w))
        if stack or traced:
            if not isinstance(options.n_components, int | None):
                raise ValueError(
                    f"n_components={options.n_components!r} depends on the values, and "
                    "could differ between matrices. For a stack, and under jit, vmap or "
                    "compile, pass an integer or None."
                )
            known_count(options, RowCounts.unweighted(n), whole.d)
        if traced:
            output.check_traceable()
            return _as_given(fit_traced(x, w, job), options)
        require_results(x, job, settings.get("copies", 1))
        try:
            fit = fit_eagerly(x, w, job)
        except ValueError as error:
            # This names the row in the whole stack.
            raise _bad_value(whole, w, job) or error from None
        results = _as_given(fit.results, options)
        warn_of_silence(fit.n_silent // options.parts, results["components"].shape[-2])
        return results


def _bad_value(rows: DataMatrix, w: Array | None, job: Job) -> ValueError | None:
    if w is None:
        return rows.first_bad_value()
    if (error := rows.weighted(w).first_bad_value()) or not job.scores:
        return error
    if (error := rows.first_bad_value()) is None:
        return None
    cause = str(error).partition(". ")[0]
    return ValueError(
        f"{cause}. That row has no weight, but pca still returns its scores. Fill such "
        "rows with zeros, or use Projection.from_data."
    )


def _as_given(results: Results, options: Options) -> Results:
    results = complex_form(results) if options.is_complex else results
    return {name: spec_of(y).contiguous(y) for name, y in results.items()}


def _options(settings: dict[str, Any], weights: Any) -> Options:
    if weights is not None:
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
