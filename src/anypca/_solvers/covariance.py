"""Tall data: the eigenvectors of the d × d covariance are the components."""

from dataclasses import replace

from .._backends import HOST, Array
from .._core import accuracy, pairs
from .._core.accuracy import EIGH_ERROR, PRODUCT_ERROR, PROMISES, variance_along
from .._core.eigen import Eigen, eigenpairs_by_size, graded_root, squared_svd
from .._moments.deflation import OF_NOISE
from .._moments.probes import measured_errors
from .._moments.scaling import per_feature, scaled_covariance, scaled_errors
from .matrix import Decomposition, decompose
from .problem import Problem, Spectrum

# Centring and deflating give each entry of the rows an error of up to this many eps.
_SPLIT_ERROR = 1
# Up to this many features, measuring the error of `eigh` is quicker than assuming the worst
# error and refining.
_SMALL_TABLE = 128
# The last variance is often about this fraction of the smallest column variance.
_LAST_SHARE = 0.01


def solve(problem: Problem) -> Spectrum:
    moments, float64 = problem.moments, problem.moments.spec
    matrix = scaled_covariance(moments, problem.scaling)
    if _has_mixed_units(problem) and (measured := _measured(problem, matrix)):
        found, errors = measured
    else:
        # Lanczos in float32 would round more than deflated products have.
        eps = moments.eps if moments.errors is None else float64.eps
        found = decompose(problem, matrix, eps)
        errors = accuracy.eigh_error(float64, found.eigen.values)
        errors = errors + product_errors(problem, matrix, found.eigen)
    # A stream has already allowed for absorption in each batch, so it passes 0 terms.
    spectrum = found.spectrum(float64, errors, problem.rows.n if problem.rows else 0)
    if moments.errors is not None:
        lost = float(float64.xp.sum(scaled_errors(moments, problem.scaling)))
        share = lost / (problem.columns.total.item() or 1.0)
        return replace(spectrum, trace_error=spectrum.trace_error + share)
    if problem.rounding is None or spectrum.exposure is None:
        return spectrum
    entry_errors = problem.rounding.entry_errors * _gain(problem) ** 2
    entry_errors = per_feature(problem.scaling, entry_errors)
    exposure = replace(spectrum.exposure, entry_errors=entry_errors)
    return replace(spectrum, exposure=exposure)


def _has_mixed_units(problem: Problem) -> bool:
    """Say whether a small table needs all variances, and `eigh` may be too inexact."""
    d, columns = problem.shape.d, problem.columns
    small = (
        d <= _SMALL_TABLE and problem.moments.spec is HOST and columns.total.ndim == 1
    )
    if not small or problem.shape.k != d:
        return False
    blur = EIGH_ERROR * HOST.eps * columns.total.item()
    return bool(
        blur
        > PROMISES[problem.shape.bits].tolerance * _LAST_SHARE * columns.smallest.item()
    )


def _measured(problem: Problem, matrix: Array) -> tuple[Decomposition, Array] | None:
    """Decompose with the largest columns first, and measure the errors of that.

    Without rows, return None unless every variance is resolved. The measured error of a
    null variance is erratic, and EM, which takes it as its noise, would never settle.
    """
    eigen = eigenpairs_by_size(HOST, matrix)
    errors = accuracy.measured_eigh_errors(HOST, matrix, eigen)
    errors = errors + product_errors(problem, matrix, eigen)
    if problem.rows is None:
        is_safe = accuracy.is_safely_accurate(eigen.values, errors, problem.shape.bits)
        if not (is_safe & (eigen.values > 0)).all():
            return None
    return Decomposition(matrix=matrix, eps=problem.moments.eps, eigen=eigen), errors


def product_errors(problem: Problem, matrix: Array, eigen: Eigen) -> Array:
    """Estimate how far the rounding of the pass has moved the matrix's eigenvalues."""
    moments, scaling, float64 = problem.moments, problem.scaling, problem.moments.spec
    if problem.has_only_covariance:
        return _one_pass_errors(problem, eigen, mean_eps=HOST.eps)
    if problem.rounding is None:
        mean = None
        if problem.mean_share is not None:
            mean = moments.offset * scaling.ddof_factor**0.5
        factors = problem.error_factors(moments.covariance, moments.eps)
        if scaling.is_complex and not isinstance(factors, int | float):
            # Both columns of a feature share its variance, and so its error.
            larger = float64.xp.maximum(factors[..., ::2], factors[..., 1::2])
            factors = pairs.twice(float64, larger)
        return accuracy.product_errors(
            float64, matrix, eigen, moments.eps, factors=factors, mean=mean
        )
    rounding, gain = problem.rounding, _gain(problem)
    shift = (scaling.origin - moments.origin) + scaling.offset
    shift = shift if moments.inv_scale is None else shift * moments.inv_scale
    errors = measured_errors(float64, rounding, eigen.vectors * gain, shift)
    # The rows times i have the same error along a vector as the rows have along that vector
    # times i.
    if scaling.is_complex:
        turned = pairs.rotated(float64, eigen.vectors)
        errors = errors + measured_errors(float64, rounding, turned * gain, shift)
    # The probes miss a bias in proportion to the covariance, as both their sums have it.
    errors = errors + PRODUCT_ERROR * moments.eps * float64.xp.abs(eigen.values)
    noise = variance_along(eigen.vectors, float64.diagonal(matrix))
    noise = noise * (_SPLIT_ERROR * moments.eps) ** 2
    return errors + accuracy.noise_errors(float64, eigen.values, noise)


def _gain(problem: Problem) -> Array:
    """Return the factors that convert columns from the pass's units to the matrix's."""
    gain = problem.scaling.inv_scale * problem.scaling.ddof_factor**0.5
    lift = problem.moments.inv_scale
    return gain if lift is None else gain / lift


def graded(problem: Problem, rough: Spectrum) -> Spectrum:
    """Decompose again, so that small columns do not share the rounding of large ones."""
    float64, scaling = problem.moments.spec, problem.scaling
    xp, mean = float64.xp, scaling.remaining_mean
    matrix = scaled_covariance(problem.moments, replace(scaling, remaining_mean=None))
    root = graded_root(float64, matrix)
    # Add the mean as a row of the root: its square would swamp the covariance.
    if mean is not None:
        row = mean[..., None, :] * scaling.ddof_factor**0.5
        rows = pairs.with_rotations(float64, row) if scaling.is_complex else row
        root = xp.concat([rows, root], axis=-2)
    # A stream's `error_bound_` relies on these digits, even for float32 results.
    eigen = squared_svd(float64, root, sharpen=float64.bits == 64)
    rounding_scale = variance_along(eigen.vectors, xp.linalg.diagonal(matrix))
    if mean is not None:
        rounding_scale += eigen.values**0.5 * eigen.values[..., :1] ** 0.5
    errors = EIGH_ERROR * float64.eps * rounding_scale
    errors += _one_pass_errors(problem, eigen, mean_eps=0.0)
    errors += accuracy.svd_errors(float64, eigen.values, float64.eps)
    return replace(
        rough,
        values=eigen.values,
        vectors=eigen.vectors,
        errors=errors,
        residual_sq_norm=None,
        graded=True,
    )


def _one_pass_errors(problem: Problem, eigen: Eigen, *, mean_eps: float) -> Array:
    moments, scaling = problem.moments, problem.scaling
    centred = moments.variances * scaling.inv_scale * scaling.inv_scale
    centred = per_feature(scaling, centred) * scaling.ddof_factor
    roundings = accuracy.one_pass_error(moments.d)
    # A mean that is left in was added after the products, at its own precision.
    of_mean = mean_eps * (scaling.variances - centred)
    if moments.errors is None:
        return roundings * variance_along(
            eigen.vectors, moments.eps * centred + of_mean
        )
    columns = scaled_errors(moments, scaling) + roundings * of_mean
    return variance_along(eigen.vectors, columns) + OF_NOISE * abs(eigen.values)
