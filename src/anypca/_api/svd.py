"""`svd()`: the truncated SVD, which is a PCA without centring."""

import math
from typing import Any, overload

from .._backends import Array, ArraySpec, ArrayT, NDArray, is_complex, spec_of
from .._backends.sums import inner
from .._backends.tracing import one_op
from .._core import pairs
from .._core.components import with_null_directions
from .._core.eigen import orthonormal
from .._docs import documented
from .._options import count
from .function import Request, SVDResult, results_for

# Left vectors are nearly orthonormal from the start, which Cholesky needs, if their
# singular values exceed the rounding error of the largest by this factor.
_WELL_RESOLVED = 1e3


@overload
def svd(X: NDArray, k: int) -> SVDResult[NDArray]: ...
@overload
def svd(X: ArrayT, k: int) -> SVDResult[ArrayT]: ...
@overload
def svd(X: Any, k: int) -> SVDResult[Any]: ...
@documented
def svd(X: Any, k: int) -> SVDResult[Any]:
    """Return the k largest singular values of a matrix, and their vectors.

    The result is exact, not randomised: it comes from the solvers of `PCA`, with the
    same accuracy and the same signs. In torch and JAX it passes gradients. It is a named
    tuple of arrays in the library and on the device of `X`; half types give float32.

    Parameters
    ----------
    X : array or sparse matrix of shape (..., n, d)
        A real or complex matrix, or a stack of them. It is not centred.
    k : int
        How many singular values to find, from 1 to min(n, d).

    Returns
    -------
    $svd_results

    Raises
    ------
    ValueError
        If `k` is out of range, or `X` is not finite.

    Examples
    --------
    >>> from anypca import svd
    >>> U, S, Vh = svd([[3, 0], [0, 2], [4, 0]], 1)
    >>> S.round(6).tolist(), U.round(6).tolist()
    ([5.0], [[0.6], [0.0], [0.8]])
    """
    is_array = hasattr(X, "dtype") and not getattr(X, "is_nested", False)
    k, shape = count("k", k), X.shape if is_array else ()
    if len(shape) > 1 and k > min(shape[-2:]):
        raise ValueError(
            f"k={k} is more than the {min(shape[-2:])} singular values of a matrix of "
            f"shape {tuple(shape[-2:])}."
        )
    # It holds the scores, the same at unit length, and the left vectors.
    request = Request(n_components=k, center=False, ddof=0, halves=False, copies=3)
    results = results_for(X, None, request)
    left, values = _left_and_values((), results.scores, results.variances)
    return SVDResult(U=left, S=values, Vh=results.components)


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
