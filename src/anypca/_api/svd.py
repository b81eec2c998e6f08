"""`svd()`: the truncated SVD, which is a PCA without centring."""

import math
from numbers import Real
from typing import Any, Literal, overload

from .._backends import (
    Array,
    ArraySpec,
    ArrayT,
    NDArray,
    is_complex,
    library_of,
    spec_of,
    threads,
)
from .._backends.sums import inner
from .._backends.tracing import one_op
from .._core import pairs
from .._core.accuracy import PROMISES
from .._core.components import with_null_directions
from .._core.eigen import orthonormal
from .._data import matrix_of
from .._docs import documented
from .._inputs import read_stack
from .._options import amount, count, is_integer
from .._shapes import Shape
from .function import Request, SVDResult, results_for

Rank = int | float | Literal["rank"]

# Left vectors are nearly orthonormal from the start, which Cholesky needs, if their
# singular values exceed the rounding error of the largest by this factor.
_WELL_RESOLVED = 1e3


# fmt: off
@overload
def svd(
    X: NDArray, k: Rank, *, max_components: int | None = ..., init: Any = ...,
    tol: float = ...,
) -> SVDResult[NDArray]: ...
@overload
def svd(
    X: ArrayT, k: Rank, *, max_components: int | None = ..., init: Any = ...,
    tol: float = ...,
) -> SVDResult[ArrayT]: ...
@overload
def svd(
    X: Any, k: Rank, *, max_components: int | None = ..., init: Any = ..., tol: float = ...
) -> SVDResult[Any]: ...
# fmt: on
@documented
def svd(
    X: Any,
    k: Rank,
    *,
    max_components: int | None = None,
    init: Any = None,
    tol: float = 0.0,
) -> SVDResult[Any]:
    """Return the k largest singular values of a matrix, and their vectors.

    Unless you set `tol`, the result is exact: it comes from the solvers of `PCA`, with the
    same accuracy and the same signs. In torch and JAX it passes gradients. It is a named
    tuple of arrays in the library and on the device of `X`; half types give float32.

    Parameters
    ----------
    X : array or sparse matrix of shape (..., n, d)
        A real or complex matrix, or a stack of them. It is not centred.
    k : int, float or "rank"
        How many singular values to find, from 1 to min(n, d). A float between 0 and 1
        keeps the fewest whose squares sum to more than that fraction of the squared norm
        of `X`. `"rank"` keeps all that are more than rounding error. For a stack, and
        under `jit`, `vmap` or `compile`, it must be an int.
    max_components : int or None, default=None
        An upper limit on whatever `k` asks for.
    init : SVDResult or None, default=None
        The result for a similar matrix of the same shape, with any k. It can shorten the
        search that `tol` allows. Whatever it holds, the result is within `tol`.
    tol : float, default=0.0
        The relative error that is allowed in the sum of the squared singular values,
        from 0 to below 1. The result is still exact if `X` is complex, is traced or needs
        a gradient, or if `k` is not an int.

    Returns
    -------
    $svd_results

    Raises
    ------
    ValueError
        If `k` or `tol` is out of range, `init` has other shapes, or `X` is not finite.

    Examples
    --------
    >>> from anypca import svd
    >>> U, S, Vh = svd([[3, 0], [0, 2], [4, 0]], 1)
    >>> S.round(6).tolist(), U.round(6).tolist()
    ([5.0], [[0.6], [0.0], [0.8]])
    """
    is_array = hasattr(X, "dtype") and not getattr(X, "is_nested", False)
    shape = tuple(X.shape) if is_array else ()
    if not (isinstance(k, str) and k == "rank") and not _is_fraction(k):
        k = _checked_count(k, max_components, shape)
    elif len(shape) > 2:
        raise ValueError(
            f"k={k!r} could differ between the matrices of a stack. Pass an integer, or "
            "one matrix at a time."
        )
    if not amount("tol", tol) < 1:
        raise ValueError(f"tol={tol!r} is a relative error, and must be below 1.")
    # It holds the scores, the same at unit length, and the left vectors.
    request = Request(k, max_components, center=False, ddof=0, halves=False, copies=3)
    if init is not None:
        _check_init(init, shape)
    if not (tol and isinstance(k, int)):
        return _decomposed(X, request)
    guesses = () if init is None else (init[0], init[2])
    return SVDResult(
        *_within_tol(tuple(request._replace(norm_tol=float(tol))), X, *guesses)
    )


def _is_fraction(k: Any) -> bool:
    return not isinstance(k, int) and isinstance(k, Real) and 0 < float(k) < 1


def _checked_count(k: Any, most: Any, shape: Shape) -> int:
    if not is_integer(k) or k < 1:
        raise ValueError(
            f"k={k!r} must be an integer of at least 1, a fraction strictly between 0 and "
            "1, or 'rank'."
        )
    if most is not None and k > count("max_components", most):
        k = min(most, *shape[-2:], k)
    if len(shape) > 1 and k > min(shape[-2:]):
        raise ValueError(
            f"k={k} is more than the {min(shape[-2:])} singular values of a matrix of "
            f"shape {shape[-2:]}."
        )
    return int(k)


def _check_init(init: Any, shape: Shape) -> None:
    parts = init if isinstance(init, tuple | list) else ()
    shapes = [tuple(getattr(part, "shape", ())) for part in parts]
    if len(shapes) != 3 or min(len(shapes[0]), len(shapes[2])) < 2:
        raise TypeError(
            f"init must be the (U, S, Vh) that svd returned, not a {type(init).__name__}."
        )
    found = *shapes[0][:-1], shapes[2][-1]
    if shape and found != shape:
        raise ValueError(
            f"init is the SVD of a matrix of shape {found}, but X has shape {shape}. Pass "
            "the result for a matrix like X, or None."
        )


def _decomposed(X: Any, request: Request) -> SVDResult[Any]:
    results = results_for(X, None, request)
    left, values = _left_and_values((), results.scores, results.variances)
    return SVDResult(U=left, S=values, Vh=results.components)


@one_op
def _within_tol(
    compiled: bool, settings: tuple[Any, ...], X: Any, u: Array = None, vh: Array = None
) -> list[Array]:
    request, x = Request(*settings), read_stack(X, None).x
    spec = spec_of(x)
    # A gradient is that of exact singular vectors, and a tracer cannot judge an error.
    is_live = compiled or spec.is_traced(x) or spec.may_have_derivative(x)
    is_tight = request.norm_tol < PROMISES[spec.bits].tolerance
    if is_live or is_tight or is_complex(x) or x.ndim < 2:
        return list(_decomposed(X, request._replace(norm_tol=0.0)))
    n, d = x.shape[-2:]
    if vh is not None and not is_complex(vh) and (u.shape[-2], vh.shape[-1]) == (n, d):
        request = request._replace(guess=library_of(vh).detach(vh if n >= d else u.mT))
    if spec.is_sparse(x):
        return list(_decomposed(x, request))
    # The work is many small steps, which BLAS's threads and torch's would only hold up.
    with spec.exact(), threads.beside(spec):
        view = spec.fastest_view(x)
        found = _decomposed(view, request) if n >= d else _of_wide(view, request)
        return [y if spec_of(view) is spec else spec.from_numpy(y) for y in found]


def _of_wide(x: Array, request: Request) -> SVDResult[Any]:
    """Find the rough vectors of the shorter side, so that one product gives the others."""
    try:
        right, values, left = _decomposed(x.mT, request)
    except ValueError as error:
        raise matrix_of(x, -1, fitting=False).first_bad_value() or error from None
    spec = spec_of(values)
    rows = spec.contiguous(right.mT)
    signs = spec.xp.where(spec.row_max(rows) < -spec.row_min(rows), -1.0, spec.ones(1))
    rows *= signs
    return SVDResult(U=spec.contiguous((left * signs).mT), S=values, Vh=rows)


@one_op
def _left_and_values(
    traced: bool, _: tuple[()], scores: Array, variances: Array
) -> list[Array]:
    """Scale the scores to unit length, and remove what rounding leaks between them."""
    own, n, has_pairs = spec_of(scores), scores.shape[-2], is_complex(scores)
    traced = traced or own.is_traced(scores)
    with own.exact():
        xp, is_null = own.xp, variances == 0
        divisors = xp.sqrt(xp.where(is_null, 1.0, variances)) * math.sqrt(n)
        values = xp.where(is_null, 0.0, divisors)
        rows = (own.as_real(scores.mT) if has_pairs else scores.mT) / divisors[
            ..., None
        ]
        if not traced and xp.all(values > _WELL_RESOLVED * own.eps * values[..., :1]):
            # The fit has left NumPy's threads awake, and they would hold torch's up.
            rows = rows if own.tracks_gradient(rows) else own.fastest_view(rows)
            rows = own.asarray(
                _by_cholesky(spec_of(rows).for_products(), rows, has_pairs)
            )
        else:
            # The correction is only of rounding, so it has no part in the gradient.
            fixed, spec = (
                own.detach(rows),
                own.accumulation if traced else own.factorization,
            )
            exact = _by_qr(spec, fixed, own.detach(values), has_pairs)
            rows = own.asarray(exact) + (rows - fixed)
        left = (own.as_complex(rows) if has_pairs else rows).mT
        return [own.contiguous(left), values]


def _by_cholesky(spec: ArraySpec, rows: Array, has_pairs: bool) -> Array:
    """Make nearly orthonormal rows so. Only a k × k matrix may leave the device."""
    float64, rows = spec.factorization, _with_rotations(spec, rows, has_pairs)
    columns, linalg = spec.detach(rows).mT, float64.xp.linalg
    overlaps = float64.asarray(inner(spec, columns, columns))
    mix = linalg.inv(linalg.cholesky(overlaps))[..., :: 1 + has_pairs, :]
    return (rows.mT @ spec.asarray(mix).mT).mT


def _by_qr(spec: ArraySpec, rows: Array, values: Array, has_pairs: bool) -> Array:
    """Make any rows orthonormal, with seeded directions for singular values of 0."""
    xp, is_null = spec.xp, spec.asarray(values) == 0
    rows = with_null_directions(spec, spec.asarray(rows), is_null, values.shape[-1])
    exact = orthonormal(spec, _with_rotations(spec, rows, has_pairs))
    exact = exact[..., :: 1 + has_pairs, :]
    is_flipped = xp.sum(exact * rows, axis=-1, keepdims=True) < 0
    return xp.where(is_flipped, -exact, exact)


def _with_rotations(spec: ArraySpec, rows: Array, has_pairs: bool) -> Array:
    """Complex rows are orthonormal if their real form is, together with its rotations."""
    rows = spec.asarray(rows)
    return pairs.with_rotations(spec, rows) if has_pairs else rows
