"""Tall data: the eigenvectors of the d × d covariance are the components."""

import math

from .._backends import HOST, Array, ArraySpec
from .._core.accuracy import along, factor_errors, product_errors
from .._core.pca import Eigen, eigenpairs
from .._core.scaling import scaled_covariance
from .._core.spectrum import graded_root, nonzero, squared_svd
from .costs import matrix_vector_cost
from .lanczos import Search, default_tol, lanczos
from .problem import Problem, Spectrum


def solve(problem: Problem, search: ArraySpec | None) -> Spectrum | None:
    moments = problem.moments
    matrix = scaled_covariance(moments, problem.scaling)
    return decompose(problem, matrix, moments.eps, search)


def graded(problem: Problem, rough: Spectrum) -> Spectrum:
    """Decompose again, so that small columns do not share the rounding of large ones."""
    wide, scaling = problem.moments.spec, problem.scaling
    matrix = scaled_covariance(problem.moments, scaling._replace(rest=None))
    root = graded_root(wide, matrix)
    if scaling.rest is not None:  # squared, a large mean would drown the covariance
        root = wide.xp.concat([scaling.rest[None, :] * scaling.correction**0.5, root])
    eigen = squared_svd(wide, root)
    errors = 16 * wide.eps * along(eigen.vectors, wide.xp.linalg.diagonal(matrix))
    errors += _one_pass_errors(problem, eigen.vectors, mean_eps=0.0)
    errors += factor_errors(wide, eigen.values, wide.eps)
    if scaling.rest is not None:
        errors += 16 * wide.eps * eigen.values**0.5 * eigen.values[:1] ** 0.5
    return Spectrum(eigen.values, eigen.vectors, errors, rough.trace_error, rough.basis)


def decompose(
    problem: Problem, matrix: Array, eps: float, search: ArraySpec | None
) -> Spectrum | None:
    """Decompose products made at `eps`: by Lanczos in `search`, or else by `eigh`."""
    wide, size, mean, unseen = problem.moments.spec, matrix.shape[-1], None, None
    if search is None:
        eigen = eigenpairs(wide, matrix)
    elif found := _leading(problem, matrix, eps, search):
        eigen, unseen = found
    else:
        return None
    if problem.mean_share is not None:
        mean = problem.moments.offset * problem.scaling.correction**0.5
    if problem.data is None:
        errors = _one_pass_errors(problem, eigen.vectors, mean_eps=HOST.eps)
        errors += product_errors(wide, matrix, eigen, 0.0)
    else:
        errors = product_errors(wide, matrix, eigen, eps, mean)
    whole = eigen.values.shape[-1] == size
    return Spectrum(
        *eigen,
        errors,
        trace_error=32 * eps + 16 * wide.eps * size,
        basis=lambda: (eigen if whole else eigenpairs(wide, matrix)).vectors,
        residual_sq_norm=None if whole else unseen,
    )


def _one_pass_errors(problem: Problem, vectors: Array, *, mean_eps: float) -> Array:
    """No second pass will check these, so they must also cover a cluster of noise."""
    moments, scaling = problem.moments, problem.scaling
    # A mean that is left in was added after the products, at its own precision.
    gain = scaling.inv_scale
    centred = moments.variances * gain * gain * scaling.correction
    felt = moments.eps * centred + mean_eps * (scaling.variances - centred)
    return 32 * (1 + math.sqrt(problem.shape.d) / 64) * along(vectors, felt)


def _leading(
    problem: Problem, matrix: Array, eps: float, spec: ArraySpec
) -> tuple[Eigen, Array] | None:
    """Return the needed pairs, and the sum of the squared shares of the others."""
    wide, shape, size = problem.moments.spec, problem.matrix_shape, matrix.shape[-1]
    total, tol = nonzero(HOST, problem.columns.total), default_tol(shape.bits)
    # Lanczos wants a trace of 1. Scaling its products spares a copy, if they stay in range.
    trace = unit = wide.asarray(total)[..., None]
    if abs(HOST.xp.log10(total)).max() > 10:
        matrix, unit = matrix / trace, trace / trace
    rounded, gain = spec.asarray(matrix), spec.asarray(1 / unit)
    search = Search(
        apply=lambda block: (block * gain) @ rounded,
        spec=spec,
        shape=tuple(matrix.shape[:-1]),
        needed=lambda values: problem.needed(values * total),
        # A float64 stream's bound is finer than the usual residual.
        tol=min(16 * eps, tol) if problem.data is None and shape.bits == 64 else tol,
        width=shape.width,
        first_check=shape.vectors,
        cost=matrix_vector_cost(size) + 2e7 / shape.width,
        budget=size * 2 // 3,
    )
    if not (found := lanczos(search)):
        return None
    flat = wide.xp.reshape(matrix, (*matrix.shape[:-2], 1, -1))
    seen = wide.xp.sum(found.values**2, axis=-1, keepdims=True)
    squares = (flat @ flat.mT / unit**2)[..., 0]
    return Eigen(found.values * trace[..., 0], found.vectors), squares - seen
