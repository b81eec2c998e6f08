"""Tall data: the eigenvectors of the d × d covariance are the components."""

from dataclasses import replace

from .._backends import HOST, Array
from .._core import accuracy
from .._core.accuracy import EIGH_ERROR, PROMISES, variance_along
from .._core.deflation import measured_errors
from .._core.eigen import Eigen, eigenpairs_by_size, graded_root, squared_svd
from .._core.scaling import scaled_covariance
from .matrix import Decomposition, decompose
from .problem import Problem, Spectrum

# Centring and deflating round each entry of the rows by up to this many roundings.
_SPLIT_ERROR = 1
# Up to this many features, measuring the error of `eigh` is quicker than doubting it.
_SMALL_TABLE = 128
# The last variance is often this share of the smallest column's.
_LAST_SHARE = 0.01


def solve(problem: Problem) -> Spectrum:
    moments, float64 = problem.moments, problem.moments.spec
    matrix = scaled_covariance(moments, problem.scaling)
    if _has_mixed_units(problem):
        eigen = eigenpairs_by_size(float64, matrix)
        found = Decomposition(matrix=matrix, eps=moments.eps, eigen=eigen)
        errors = accuracy.measured_eigh_errors(float64, matrix, eigen)
    else:
        found = decompose(problem, matrix, moments.eps)
        errors = accuracy.eigh_error(float64, found.eigen.values)
    errors = errors + product_errors(problem, matrix, found.eigen)
    # A stream has allowed for absorption batch by batch.
    spectrum = found.spectrum(float64, errors, problem.rows.n if problem.rows else 0)
    if problem.rounding is None or spectrum.exposure is None:
        return spectrum
    entry_errors = problem.rounding.entry_errors * _gain(problem) ** 2
    spectrum = replace(
        spectrum, exposure=replace(spectrum.exposure, entry_errors=entry_errors)
    )
    if spectrum.residual_sq_norm is not None:
        return spectrum
    total = problem.columns.total.item() or 1.0
    return replace(spectrum, trace_error=float(float64.xp.sum(errors)) / total)


def _has_mixed_units(problem: Problem) -> bool:
    """Say whether all of a small table's variances are wanted, and `eigh` may blur some."""
    d, columns = problem.shape.d, problem.columns
    small = (
        d <= _SMALL_TABLE and problem.moments.spec is HOST and columns.total.ndim == 1
    )
    if not small or problem.shape.k != d or problem.rows is None:
        return False
    blur = EIGH_ERROR * HOST.eps * columns.total.item()
    return bool(
        blur
        > PROMISES[problem.shape.bits].tolerance * _LAST_SHARE * columns.smallest.item()
    )


def product_errors(problem: Problem, matrix: Array, eigen: Eigen) -> Array:
    """Estimate how far the rounding of the pass has moved the matrix's eigenvalues."""
    moments, scaling, float64 = problem.moments, problem.scaling, problem.moments.spec
    if problem.has_only_covariance:
        return _one_pass_errors(problem, eigen.vectors, mean_eps=HOST.eps)
    if problem.rounding is None:
        mean = None
        if problem.tensor_cores:
            mean = moments.offset * scaling.ddof_factor**0.5
        return accuracy.product_errors(float64, matrix, eigen, moments.eps, mean)
    errors = measured_errors(
        float64, problem.rounding, eigen, _gain(problem), moments.eps
    )
    noise = variance_along(eigen.vectors, float64.diagonal(matrix))
    noise = noise * (_SPLIT_ERROR * moments.eps) ** 2
    return errors + accuracy.noise_errors(float64, eigen.values, noise)


def _gain(problem: Problem) -> Array:
    """Return what takes each column from the units of the pass to those of the matrix."""
    gain = problem.scaling.inv_scale * problem.scaling.ddof_factor**0.5
    lift = problem.moments.inv_scale
    return gain if lift is None else gain / lift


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
