"""Decompose a covariance or Gram matrix: by Lanczos if few pairs are needed, or `eigh`."""

import math
from dataclasses import dataclass, replace

from .._backends import HOST, Array, ArraySpec, NDArray
from .._core.accuracy import (
    BIASED,
    EIGH_ERROR,
    FLOAT32_RANGE,
    PRODUCT_ERROR,
    ROUNDING_SHARE,
)
from .._core.eigen import Eigen, eigenpairs, safe_divisor
from . import subspace
from .absorption import Exposure
from .costs import Shape, matrix_vector_cost
from .forecast import forecast, rough_eigenpairs
from .lanczos import Search, lanczos
from .problem import Problem, Spectrum

# Below these sizes `eigh` is always quicker: on the host, and on a device, where each
# step of Lanczos waits for a transfer.
_SMALLEST_ON_HOST, _SMALLEST_ON_DEVICE = 128, 2048
# For a fraction or "kaiser", the number of components is forecast from this many vectors.
_FORECAST_WIDTH = 16
# What a step of Lanczos costs beside its products, in the units of `costs`.
_STEP_COST = 2e7
# A matrix is divided by its trace if that is more than this many powers of ten from 1.
_SAFE_DECADES = 10


@dataclass(frozen=True, kw_only=True)
class Decomposition:
    matrix: Array
    eps: float  # the epsilon of the products that made the matrix
    eigen: Eigen
    residual_sq_norm: Array | None = None  # as in `Spectrum`

    def spectrum(self, float64: ArraySpec, errors: Array, terms: int) -> Spectrum:
        """Return a `Spectrum` with these errors. Each matrix entry summed `terms` terms."""
        eigen, size = self.eigen, self.matrix.shape[-1]
        whole = eigen.values.shape[-1] == size
        of_products, exposure = BIASED * PRODUCT_ERROR * self.eps, None
        if terms and self.eps >= float64.single.eps / 2:
            diagonal = float64.diagonal(self.matrix)
            exposure = Exposure(terms=terms, diagonal=diagonal, vectors=eigen.vectors)
        return Spectrum(
            values=eigen.values,
            vectors=eigen.vectors,
            errors=errors,
            trace_error=of_products + EIGH_ERROR * float64.eps * size,
            basis=lambda: (
                (eigen if whole else eigenpairs(float64, self.matrix)).vectors
            ),
            residual_sq_norm=None if whole else self.residual_sq_norm,
            exposure=exposure,
        )


@dataclass(frozen=True, kw_only=True)
class _Normalised:
    """A matrix scaled to a trace of 1, as Lanczos needs. It is `operand / unit`."""

    operand: Array
    unit: Array  # (..., 1, 1)
    trace: Array  # (..., 1, 1): the trace of the original matrix
    total: NDArray  # the trace, on the host
    sq_norm: Array  # (..., 1): the sum of the squared eigenvalues


def decompose(problem: Problem, matrix: Array, eps: float) -> Decomposition:
    """Return the needed eigenpairs of a matrix whose products had precision `eps`."""
    float64, size = problem.moments.spec, matrix.shape[-1]
    is_large = size >= _SMALLEST_ON_HOST
    if is_large and _lanczos_pays(shape := _lanczos_shape(problem), size):
        normalised = _normalised(problem, matrix)
        shape = _with_forecast(problem, normalised, shape)
        for spec in _lanczos_types(float64, shape, size, eps):
            eigen = _leading(problem, normalised, shape, spec, eps)
            if eigen is None:
                break
            if spec.bits == 64 or _within_float32_range(problem, eigen):
                squares = float64.row_sum(eigen.values**2)
                return Decomposition(
                    matrix=matrix,
                    eps=eps,
                    eigen=replace(
                        eigen, values=eigen.values * normalised.trace[..., 0]
                    ),
                    residual_sq_norm=normalised.sq_norm - squares,
                )
    elif is_large and (rough := _roughly(problem, matrix)):
        return Decomposition(matrix=matrix, eps=eps, eigen=rough)
    return Decomposition(matrix=matrix, eps=eps, eigen=eigenpairs(float64, matrix))


def _roughly(problem: Problem, matrix: Array) -> Eigen | None:
    """Return pairs that are within `norm_tol`, if there is one and it saves time."""
    options, float64, k = problem.options, problem.moments.spec, problem.options.count
    if not (options.norm_tol and k and matrix.ndim == 2):
        return None
    total = problem.columns.total.item()
    if not total or 2 * subspace.width_for(k) > matrix.shape[-1]:
        return None
    single, tol = float64.single.for_products(), options.norm_tol
    will_do = (
        problem.shape.bits == 32 and k * EIGH_ERROR * single.eps < ROUNDING_SHARE * tol
    )
    spec, tol = single if will_do else float64, (1 - 2 * ROUNDING_SHARE) * tol
    eigen = subspace.leading(spec, spec.asarray(matrix / total), k, tol, options.guess)
    if eigen is None:
        return None
    # The smallest values may be only the rounding of this iteration.
    is_real = eigen.values > EIGH_ERROR * spec.eps * eigen.values[:1]
    return replace(eigen, values=float64.xp.where(is_real, eigen.values * total, 0.0))


def _lanczos_shape(problem: Problem) -> Shape:
    """Return the shape to plan Lanczos with.

    A stack does enough work in each step to outweigh a device's waits for transfers, so it
    is planned as on the host.
    """
    quick = problem.moments.spec.hardware.on_host or problem.moments.origin.ndim > 1
    return replace(problem.shape, on_host=quick, chunked=False, guessed_k=1)


def _lanczos_pays(shape: Shape, size: int) -> bool:
    least = _SMALLEST_ON_HOST if shape.on_host else _SMALLEST_ON_DEVICE
    return size >= least and size >= 2 * shape.vectors


def _normalised(problem: Problem, matrix: Array) -> _Normalised:
    float64, total = problem.moments.spec, safe_divisor(HOST, problem.columns.total)
    # Scaling each product avoids a scaled copy of the matrix, if the products stay in
    # range.
    trace = unit = float64.asarray(total)[..., None]
    if abs(HOST.xp.log10(total)).max() > _SAFE_DECADES:
        matrix, unit = matrix / trace, trace / trace
    flat = float64.xp.reshape(matrix, (*matrix.shape[:-2], 1, -1))
    sq_norm = (flat @ flat.mT / unit**2)[..., 0]
    return _Normalised(
        operand=matrix, unit=unit, trace=trace, total=total, sq_norm=sq_norm
    )


def _with_forecast(problem: Problem, matrix: _Normalised, shape: Shape) -> Shape:
    """Forecast how many components are needed, and whether float32 can resolve them."""
    float64, size = problem.moments.spec, matrix.operand.shape[-1]
    if matrix.operand.ndim > 2:
        return shape
    # The Frobenius norm is at least the first eigenvalue, and close to it if that
    # eigenvalue dominates.
    first = math.sqrt(float(matrix.sq_norm[0])) or 1.0
    if shape.k:  # the other values are taken to fall as 1/i
        last = (1 - first) / (shape.k * math.log(size)) if shape.k > 1 else first
        return replace(shape, steep=first > FLOAT32_RANGE * last)
    if isinstance(asked := problem.options.n_components, float):
        least = min((asked / first) ** 2, problem.options.limit)
        fewest = replace(shape, guessed_k=math.ceil(least))
        if not _lanczos_pays(fewest, size):
            return fewest

    def times(block: Array) -> Array:
        return (block / matrix.unit) @ matrix.operand

    leading = rough_eigenpairs(float64, times, size, _FORECAST_WIDTH, steps=2)
    values = forecast(HOST.asarray(leading.values), 1.0, size)
    k = problem.count(values * matrix.total)
    return replace(
        shape, guessed_k=k, steep=bool(values[0] > FLOAT32_RANGE * values[k - 1])
    )


def _lanczos_types(
    float64: ArraySpec, shape: Shape, size: int, eps: float
) -> list[ArraySpec]:
    """Return the float types to try Lanczos in, in order; none if `eigh` is quicker."""
    if not _lanczos_pays(shape, size):
        return []
    float32 = float64.single.for_products()  # float32 is twice as fast
    rough = eps > float64.eps and shape.bits == float32.bits == 32 and not shape.steep
    return [float32, float64] if rough else [float64]


def _within_float32_range(problem: Problem, eigen: Eigen) -> bool:
    values = HOST.asarray(eigen.values)
    last = values[..., problem.count(values * problem.columns.total) - 1]
    return not (last * FLOAT32_RANGE < values[..., 0]).any()


def _leading(
    problem: Problem, matrix: _Normalised, shape: Shape, spec: ArraySpec, eps: float
) -> Eigen | None:
    size, tol = matrix.operand.shape[-1], problem.lanczos_residual
    rounded, gain = spec.asarray(matrix.operand), spec.asarray(1 / matrix.unit)
    if problem.has_only_covariance and shape.bits == 64:
        # A stream's `error_bound_` is finer than the usual tolerance.
        tol = min(EIGH_ERROR * eps, tol)
    if problem.has_only_covariance and problem.options.tol:
        tol = min(problem.options.tol, tol)
    search = Search(
        apply=lambda block: (block * gain) @ rounded,
        spec=spec,
        shape=tuple(rounded.shape[:-1]),
        needed=lambda values: problem.needed(values * matrix.total),
        tol=tol,
        width=shape.width,
        first_check=shape.vectors,
        cost=matrix_vector_cost(size) + _STEP_COST / shape.width,
        budget=size * 2 // 3,  # by then `eigh` would have finished
    )
    return lanczos(search)
