"""Decompose a covariance or Gram matrix: by Lanczos if few pairs are needed, or `eigh`."""

from dataclasses import dataclass, replace

from .._backends import HOST, Array, ArraySpec
from .._core.accuracy import EIGH_ERROR, PRODUCT_ERROR, PROMISES
from .._core.eigen import Eigen, eigenpairs, safe_divisor
from .costs import Shape, matrix_vector_cost
from .lanczos import Search, lanczos
from .problem import Problem, Spectrum

# Below these sizes `eigh` is always quicker: on the host, and on a device, where each
# step of Lanczos waits for a transfer.
_SMALLEST_ON_HOST, _SMALLEST_ON_DEVICE = 128, 2048
# Lanczos in float32 is twice as fast, and as good while the values that are needed span
# no more than this factor.
_FLOAT32_RANGE = 200
# What a step of Lanczos costs beside its products, in the units of `costs`.
_STEP_COST = 2e7
# A matrix is divided by its trace if that is more than this many powers of ten from 1.
_SAFE_DECADES = 10


@dataclass(frozen=True, kw_only=True)
class Decomposition:
    matrix: Array
    eps: float  # of the products that made it
    eigen: Eigen
    residual_sq_norm: Array | None = None  # as in `Spectrum`

    def spectrum(self, float64: ArraySpec, errors: Array) -> Spectrum:
        eigen, size = self.eigen, self.matrix.shape[-1]
        whole = eigen.values.shape[-1] == size
        return Spectrum(
            values=eigen.values,
            vectors=eigen.vectors,
            errors=errors,
            trace_error=PRODUCT_ERROR * self.eps + EIGH_ERROR * float64.eps * size,
            basis=lambda: (
                (eigen if whole else eigenpairs(float64, self.matrix)).vectors
            ),
            residual_sq_norm=None if whole else self.residual_sq_norm,
        )


def decompose(problem: Problem, matrix: Array, eps: float) -> Decomposition:
    """Return the needed eigenpairs of a matrix of products that were made at `eps`."""
    for spec in _lanczos_types(problem, matrix.shape[-1], eps):
        found = _leading(problem, matrix, eps, spec)
        if found is None:
            break
        if spec.bits == 64 or _within_float32_range(problem, found.eigen):
            return found
    eigen = eigenpairs(problem.moments.spec, matrix)
    return Decomposition(matrix=matrix, eps=eps, eigen=eigen)


def _lanczos_shape(problem: Problem) -> Shape:
    """A stack repays a device's waits, so it is treated as the host is."""
    quick = problem.moments.spec.hardware.on_host or problem.moments.origin.ndim > 1
    return replace(problem.shape, on_host=quick, chunked=False)


def _lanczos_types(problem: Problem, size: int, eps: float) -> list[ArraySpec]:
    """Return the float types to try Lanczos in, in order; none if `eigh` is quicker."""
    if size < _SMALLEST_ON_HOST:
        return []
    shape, float64 = _lanczos_shape(problem), problem.moments.spec
    if size < 2 * shape.vectors or (size < _SMALLEST_ON_DEVICE and not shape.on_host):
        return []
    float32 = float64.single.for_products()
    rough = eps > float64.eps and shape.bits == float32.bits == 32
    return [float32, float64] if rough else [float64]


def _within_float32_range(problem: Problem, eigen: Eigen) -> bool:
    values = HOST.asarray(eigen.values)
    last = values[..., problem.count(values) - 1]
    return not (last * _FLOAT32_RANGE < values[..., 0]).any()


def _leading(
    problem: Problem, matrix: Array, eps: float, spec: ArraySpec
) -> Decomposition | None:
    float64, shape, size = (
        problem.moments.spec,
        _lanczos_shape(problem),
        matrix.shape[-1],
    )
    total = safe_divisor(HOST, problem.columns.total)
    # Lanczos wants a trace of 1. Scaling its products spares a copy, if they stay in range.
    trace = unit = float64.asarray(total)[..., None]
    operand = matrix
    if abs(HOST.xp.log10(total)).max() > _SAFE_DECADES:
        operand, unit = matrix / trace, trace / trace
    rounded, gain = spec.asarray(operand), spec.asarray(1 / unit)
    tol = PROMISES[shape.bits].lanczos_residual
    if problem.has_only_covariance and shape.bits == 64:
        # A stream's `error_bound_` is finer than the usual tolerance.
        tol = min(EIGH_ERROR * eps, tol)
    search = Search(
        apply=lambda block: (block * gain) @ rounded,
        spec=spec,
        shape=tuple(matrix.shape[:-1]),
        needed=lambda values: problem.needed(values * total),
        tol=tol,
        width=shape.width,
        first_check=shape.vectors,
        cost=matrix_vector_cost(size) + _STEP_COST / shape.width,
        budget=size * 2 // 3,  # by then `eigh` would have finished
    )
    if not (found := lanczos(search)):
        return None
    flat = float64.xp.reshape(operand, (*matrix.shape[:-2], 1, -1))
    all_squares = (flat @ flat.mT / unit**2)[..., 0]
    found_squares = float64.xp.sum(found.values**2, axis=-1, keepdims=True)
    return Decomposition(
        matrix=matrix,
        eps=eps,
        eigen=replace(found, values=found.values * trace[..., 0]),
        residual_sq_norm=all_squares - found_squares,
    )
