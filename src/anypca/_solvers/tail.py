"""Recompute a few small variances, when only they may have too much rounding error.

Their eigenvectors are nearly right. One more product with the covariance shows how they mix
with the others, which first-order perturbation undoes, and with each other, which a small
`eigh` undoes. That is far cheaper than another pass and another large `eigh`.

The pairs in doubt are the *tail*, and the others the *head*. The tail need not come last.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._backends import HOST, Array, ArraySpec, NDArray
from .._core import accuracy
from .._core.accuracy import PRODUCT_ERROR, PROMISES, SCORE_ERROR
from .._core.eigen import Eigen, eigenpairs, padded
from .._moments.scaling import scaled_covariance
from . import covariance
from .operator import CovarianceOperator
from .problem import Problem, Spectrum

# BLAS multiplies by 32 vectors a third faster than by 31.
_LANES = 8


@dataclass(frozen=True, kw_only=True)
class _Pairs(Eigen):
    errors: Array


def suspects(problem: Problem, values: NDArray, errors: NDArray) -> NDArray:
    """Return the indices of the tail: the inexact variances among those that are needed.

    It includes later ones, if the needed ones may mix with them too strongly for a
    correction.
    """
    is_inexact = ~accuracy.is_safely_accurate(values, errors, problem.output.bits)
    gaps = values[problem.count(values) - 1] - values
    is_near = errors >= _widest_angle(problem) * gaps
    # If Lanczos found only some values, the last keeps its error, and stands for the rest.
    end = None if len(values) == problem.shape.d else -1
    found: NDArray = HOST.true_indices((is_inexact & is_near)[:end])
    return found


def _widest_angle(problem: Problem) -> float:
    """Return the limit on a correction, which keeps orthonormality to its fourth power."""
    angle: float = problem.output.eps**0.25
    return angle


def from_covariance(
    problem: Problem, spectrum: Spectrum, at: NDArray
) -> Spectrum | None:
    """Remove the error of `eigh`, which small variances share with the largest."""
    head, tail = _divided(problem.moments.spec, spectrum, at)
    matrix = scaled_covariance(problem.moments, problem.scaling)
    if (found := _corrected(problem, head, tail, tail.vectors @ matrix)) is None:
        return None
    head, tail = found
    errors = covariance.product_errors(problem, matrix, tail)
    return _joined(problem, spectrum, head, replace(tail, errors=tail.errors + errors))


def from_rows(problem: Problem, spectrum: Spectrum, at: NDArray) -> Spectrum | None:
    """Also remove the covariance's own rounding error, by a thin product with the rows."""
    float64, count = problem.moments.spec, len(at)
    head, tail = _divided(float64, spectrum, at)
    for operator in _operators(problem):
        if _resolves(problem, operator, head, tail):
            break
    width = count if count < _LANES else _LANES * math.ceil(count / _LANES)
    image = operator(operator.spec.asarray(padded(float64, tail.vectors, width, -2)))
    image = float64.asarray(image[:count, :]) * problem.columns.total.item()
    if (found := _corrected(problem, head, tail, image)) is None:
        return None
    rough = _symmetric_pairs(float64, image @ tail.vectors.mT).values
    xp, (head, tail) = float64.xp, found
    # Two more errors could make up all of a null variance, but no more than that. The
    # scores that were rounded are those of the uncorrected vectors, which are larger. And
    # however precise the operator is, it centres on the mean that the pass found.
    of_rough = _score_errors(float64, operator, replace(tail, values=rough))
    of_mean = accuracy.variance_along(tail.vectors, problem.scaling.variances)
    of_mean = of_mean * (PRODUCT_ERROR * problem.moments.eps) ** 2
    errors = xp.maximum(
        _score_errors(float64, operator, tail),
        xp.minimum(of_rough + of_mean, xp.abs(tail.values)),
    )
    return _joined(problem, spectrum, head, replace(tail, errors=tail.errors + errors))


def _operators(problem: Problem) -> Iterator[CovarianceOperator]:
    """Yield ways to multiply by the covariance, each slower and more precise."""
    assert problem.rows is not None
    rows = problem.rows.for_products()
    scaling, total = problem.scaling, problem.columns.total
    yield CovarianceOperator(rows, scaling, total, problem.output.eps)
    yield CovarianceOperator(rows, scaling, total, 0.0)  # centres before the products
    if not rows.spec.hardware.slow_float64:
        wide = rows.replace(spec=rows.spec.accumulation)
        yield CovarianceOperator(wide, scaling, total, problem.output.eps)


def _score_errors(
    float64: ArraySpec, operator: CovarianceOperator, tail: _Pairs
) -> Array:
    noise = accuracy.variance_along(tail.vectors, operator.mean_squares)
    noise = noise * (SCORE_ERROR * operator.spec.eps) ** 2
    return accuracy.noise_errors(float64, tail.values, noise)


def _resolves(
    problem: Problem, operator: CovarianceOperator, head: _Pairs, tail: _Pairs
) -> bool:
    """Say whether the operator is precise enough for the variances that are promised."""
    float64, bits = problem.moments.spec, problem.output.bits
    errors = _score_errors(float64, operator, tail)
    is_safe = accuracy.is_safely_accurate(tail.values, errors, bits)
    is_unpromised = tail.values <= PROMISES[bits].smallest_variance * head.values[0]
    may_be_null = tail.values <= tail.errors
    return bool(float64.xp.all(is_safe | is_unpromised | may_be_null))


def _corrected(
    problem: Problem, head: _Pairs, tail: _Pairs, image: Array
) -> tuple[_Pairs, _Pairs] | None:
    """Correct the tail, given its vectors times the covariance.

    The errors returned for the tail cover only the correction. Return None if it mixes too
    strongly with the head for a first-order correction.
    """
    float64 = problem.moments.spec
    # Unmix the tail first, so that each of its vectors is corrected with its own eigengaps.
    xp, own = float64.xp, _symmetric_pairs(float64, image @ tail.vectors.mT)
    tail = replace(tail, values=own.values, vectors=own.vectors @ tail.vectors)
    image = own.vectors @ image
    coupling = image @ head.vectors.mT
    angles = coupling / (head.values - tail.values[:, None])
    if not float(xp.sum(angles * angles)) <= _widest_angle(problem) ** 2:
        return None
    small = _symmetric_pairs(float64, image @ tail.vectors.mT - angles @ coupling.mT)
    # Rotate to the second order, which keeps the vectors orthonormal.
    step = angles @ head.vectors
    halfway = tail.vectors - step / 2
    turned = tail.vectors - step - angles @ angles.mT @ tail.vectors / 2

    # A shift is as uncertain as the eigengaps that it was divided by.
    squares = (small.vectors @ angles) ** 2
    doubt = squares @ head.errors + float64.row_sum(squares)[:, 0] * xp.max(tail.errors)
    errors = doubt + accuracy.eigh_error(float64, xp.abs(small.values))
    if sum(coupling.shape) < problem.shape.d:
        # Lanczos found only some pairs. The residual bounds the effect of the others.
        inside = coupling @ head.vectors + image @ tail.vectors.mT @ tail.vectors
        errors += xp.linalg.vector_norm(small.vectors @ (image - inside), axis=-1)
    return (
        replace(head, vectors=head.vectors + angles.mT @ halfway),
        _Pairs(values=small.values, vectors=small.vectors @ turned, errors=errors),
    )


def _symmetric_pairs(float64: ArraySpec, matrix: Array) -> Eigen:
    return eigenpairs(float64, (matrix + matrix.mT) / 2)


def _divided(
    float64: ArraySpec, spectrum: Spectrum, at: NDArray
) -> tuple[_Pairs, _Pairs]:
    others = HOST.xp.delete(HOST.xp.arange(spectrum.values.shape[0]), at)
    return _taken(float64, spectrum, others), _taken(float64, spectrum, at)


def _taken(float64: ArraySpec, spectrum: Spectrum, at: NDArray) -> _Pairs:
    indices = tuple(at.tolist())
    return _Pairs(
        values=float64.take(spectrum.values, indices, 0),
        vectors=float64.take(spectrum.vectors, indices, 0),
        errors=float64.take(spectrum.errors, indices, 0),
    )


def _joined(problem: Problem, rough: Spectrum, head: _Pairs, tail: _Pairs) -> Spectrum:
    """Return the spectrum with these pairs, from the largest down."""
    float64 = problem.moments.spec
    xp = float64.xp
    # Rounding error in the vectors lets this much of the largest variance leak in.
    least = accuracy.svd_errors(float64, head.values[:1], float64.eps)
    errors = xp.maximum(tail.errors, least)
    # A variance within its own error is null, and its direction means nothing.
    values = xp.concat([head.values, xp.where(tail.values > errors, tail.values, 0.0)])
    errors = xp.concat([head.errors, errors])
    order = xp.argsort(-values, stable=True)
    return replace(
        rough,
        values=xp.take(values, order),
        vectors=float64.take_rows(xp.concat([head.vectors, tail.vectors]), order),
        errors=xp.take(errors, order),
    )
