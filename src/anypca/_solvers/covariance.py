"""Tall data: the eigenvectors of the d × d covariance are the components."""

from dataclasses import replace

from .._backends import HOST, Array
from .._core import accuracy
from .._core.accuracy import EIGH_ERROR, variance_along
from .._core.eigen import graded_root, squared_svd
from .._core.scaling import scaled_covariance
from .matrix import decompose
from .problem import Problem, Spectrum


def solve(problem: Problem) -> Spectrum:
    moments, float64 = problem.moments, problem.moments.spec
    matrix = scaled_covariance(moments, problem.scaling)
    found = decompose(problem, matrix, moments.eps)
    eigen, mean = found.eigen, None
    if problem.has_only_covariance:
        errors = _one_pass_errors(problem, eigen.vectors, mean_eps=HOST.eps)
        return found.spectrum(
            float64, errors + accuracy.eigh_error(float64, eigen.values)
        )
    if problem.mean_share is not None:
        mean = moments.offset * problem.scaling.ddof_factor**0.5
    errors = accuracy.product_errors(float64, matrix, eigen, moments.eps, mean)
    return found.spectrum(float64, errors)


def graded(problem: Problem, rough: Spectrum) -> Spectrum:
    """Decompose again, so that small columns do not share the rounding of large ones."""
    float64, scaling = problem.moments.spec, problem.scaling
    xp, mean = float64.xp, scaling.remaining_mean
    matrix = scaled_covariance(problem.moments, replace(scaling, remaining_mean=None))
    root = graded_root(float64, matrix)
    if mean is not None:  # it joins as a row: squared, it would drown the covariance
        root = xp.concat([mean[None, :] * scaling.ddof_factor**0.5, root])
    eigen = squared_svd(float64, root)
    rounding_scale = variance_along(eigen.vectors, xp.linalg.diagonal(matrix))
    if mean is not None:
        rounding_scale += eigen.values**0.5 * eigen.values[:1] ** 0.5
    errors = EIGH_ERROR * float64.eps * rounding_scale
    errors += _one_pass_errors(problem, eigen.vectors, mean_eps=0.0)
    errors += accuracy.svd_errors(float64, eigen.values, float64.eps)
    return replace(
        rough,
        values=eigen.values,
        vectors=eigen.vectors,
        errors=errors,
        residual_sq_norm=None,
    )


def _one_pass_errors(problem: Problem, vectors: Array, *, mean_eps: float) -> Array:
    moments, scaling = problem.moments, problem.scaling
    centred = moments.variances * scaling.inv_scale * scaling.inv_scale
    centred = centred * scaling.ddof_factor
    # A mean that is left in was added after the products, at its own precision.
    rounding = moments.eps * centred + mean_eps * (scaling.variances - centred)
    return accuracy.one_pass_error(moments.d) * variance_along(vectors, rounding)
