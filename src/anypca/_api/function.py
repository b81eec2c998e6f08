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
from .._backends.tracing import check_no_torchscript, one_op
from .._core.components import spans_all_rows
from .._data import DataMatrix, matrix_of
from .._data.weights import RowCounts
from .._docs import documented
from .._errors import check_enough
from .._fit.callback import by_callback
from .._fit.eager import fit_eagerly
from .._fit.plan import known_count
from .._fit.traced import Job, fit_traced, in_float64
from .._inputs import read_stack
from .._interop import labelled
from .._labels import Labels
from .._model.apply import warn_of_silence
from .._options import Count, Options, Whiten, Whitening, weights_of
from .results import Results, as_list, from_list, public_results, results_of
from .sizes import require_results


@documented
class PCAResult(NamedTuple, Generic[ArrayT]):
    """The named tuple that `pca` returns.

    Parameters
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

    Parameters
    ----------
    $svd_results
    """

    U: ArrayT
    S: ArrayT
    Vh: ArrayT


# The name that pickles record.
PCAResult.__module__ = SVDResult.__module__ = "anypca"


# fmt: off
@overload
def pca(
    X: NDArray, n_components: Count, *, max_components: int | None = ...,
    whiten: Whiten = ..., whiten_eps: float = ..., whiten_power: float = ...,
    center: bool = ..., standardize: bool = ..., ddof: float = ...,
    sample_weight: Any = ..., feature_weight: Any = ...,
) -> PCAResult[NDArray]: ...
@overload
def pca(
    X: ArrayT, n_components: Count, *, max_components: int | None = ...,
    whiten: Whiten = ..., whiten_eps: float = ..., whiten_power: float = ...,
    center: bool = ..., standardize: bool = ..., ddof: float = ...,
    sample_weight: Any = ..., feature_weight: Any = ...,
) -> PCAResult[ArrayT]: ...
@overload
def pca(
    X: Any, n_components: Count, *, max_components: int | None = ...,
    whiten: Whiten = ..., whiten_eps: float = ..., whiten_power: float = ...,
    center: bool = ..., standardize: bool = ..., ddof: float = ...,
    sample_weight: Any = ..., feature_weight: Any = ...,
) -> PCAResult[Any]: ...
# fmt: on
@documented
def pca(
    X: Any,
    n_components: Count,
    *,
    max_components: int | None = None,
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
    request = Request(
        n_components=n_components,
        max_components=max_components,
        whiten=whiten,
        whiten_eps=whiten_eps,
        whiten_power=whiten_power,
        center=center,
        standardize=standardize,
        ddof=ddof,
        feature_weight=feature_weight,
    )
    results = results_for(X, sample_weight, request)
    return PCAResult(
        scores=results.scores,
        components=results.components,
        explained_variance=results.variances,
        explained_variance_ratio=results.ratios,
        mean=results.mean,
    )


class Request(NamedTuple):
    """The arguments of `pca` as users gave them, in a form that a compiler can carry."""

    n_components: Count
    max_components: int | None = None
    whiten: Whiten = False
    whiten_eps: float = 0.0
    whiten_power: float = 0.5
    center: bool = True
    standardize: bool = False
    ddof: float = 1
    feature_weight: Any = None
    scores: bool = True  # return scores, rather than the arrays of a `Projection`
    halves: bool = True  # half-precision rows give half-precision scores
    copies: int = 1  # of the scores, that the caller will hold
    norm_tol: float = 0.0  # these two are as in `Options`
    guess: Any = None


def results_for(X: Any, sample_weight: Any, request: Request) -> Results:
    arrays = (X,) if sample_weight is None else (X, sample_weight)
    asked, weights = request.n_components, request.feature_weight
    # A compiler must break its graph for a rule, or for feature weights in an array.
    counted = asked is None or isinstance(asked, int)
    if not (counted and (weights is None or isinstance(weights, (list, tuple)))):
        return _fitted(False, request, *arrays)
    return from_list(_listed(tuple(request), *arrays))


def usually_spans(request: Request, n: int, k: int, d: int) -> bool:
    """Say whether k components span all of n rows of d features, if none has a weight."""
    asked, most = request.n_components, request.max_components
    is_lowered = isinstance(asked, int) and most is not None and asked > most
    keeps_all = (asked is None or is_lowered) and k != most
    n_samples = k if keeps_all else n
    spans = spans_all_rows(k=k, dimension=d, n_samples=n_samples, discarded=0)
    return request.whiten == "zca" and bool(spans)


@one_op
def _listed(compiled: bool, request: tuple[Any, ...], *arrays: Any) -> list[Array]:
    return as_list(_fitted(compiled, Request(*request), *arrays))


def _fitted(compiled: bool, request: Request, X: Any, w: Any = None) -> Results:
    if not compiled:
        check_no_torchscript()
    given = read_stack(X, w)
    x, w, output = given.x, given.weights, spec_of(given.x)
    options = _options(request, given.labels, is_complex(x))
    whitening = Whitening.checked(
        request.whiten, request.whiten_eps, request.whiten_power
    )
    job = Job(
        options=options,
        whitening=whitening,
        output=output,
        scores=request.scores,
        halves=request.halves,
    )
    with output.exact():
        whole, (*stack, n, _) = matrix_of(x, -1, fitting=True, view=False), x.shape
        if w is not None:
            w = output.accumulation.asarray(w)
        if w is None or not whole.n:
            check_enough(n if whole.n else 0, n, options.ddof)
        # Under JAX's `grad` alone, the values can be read once they are detached.
        detached = (
            output.detach(v) for v in (x, w) if v is not None and output.is_traced(v)
        )
        traced = compiled or any(map(output.is_traced, detached))
        if stack or traced:
            if not isinstance(options.n_components, int | None):
                raise ValueError(
                    f"n_components={options.n_components!r} depends on the values, and "
                    "could differ between matrices. For a stack, and under jit, vmap or "
                    "compile, pass an integer. PCA with a stack_axis gives each matrix "
                    "its own number."
                )
            known_count(options, RowCounts.unweighted(n), whole.d)
        if traced:
            output.check_traceable()
            rows = output.as_real(x) if options.is_complex else x
            fit = fit_traced(
                rows, w, job, by_callback if output.calls_back else in_float64
            )
        else:
            require_results(x, job, request.copies)
            try:
                outcome = fit_eagerly(x, w, job)
            except ValueError as error:
                # This names the row in the whole stack.
                raise _bad_value(whole, w, job) or error from None
            fit = outcome.fitted
            warn_of_silence(outcome.n_silent // options.parts, fit.n_components)
        if request.scores:
            return public_results(fit)
        usual = usually_spans(request, n, fit.n_components, fit.n_features)
        return results_of(fit, whitening, usual)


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


def _options(request: Request, labels: Labels | None, is_complex: bool) -> Options:
    if (weights := request.feature_weight) is not None:
        weights = labelled.for_features(weights, labels, "feature_weight")
        library = library_of(weights)
        if library.is_traced(weights) or library.tracks_gradient(weights):
            raise TypeError(
                "feature_weight is traced or needs a gradient, but must be a constant. "
                "Pass it as a list, or multiply X by its square root yourself."
            )
        weights = weights_of(weights)
    asked = request.n_components, request.center, request.standardize, request.ddof
    return Options.checked(
        *asked,
        request.max_components,
        feature_weight=weights,
        is_complex=is_complex,
        norm_tol=request.norm_tol,
        guess=request.guess,
    )
