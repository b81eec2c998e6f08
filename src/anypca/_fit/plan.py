"""Which solver and which products: pure functions of shapes, types and the device.

docs/solvers.md states these rules.
"""

from .._backends import ArraySpec
from .._solvers import Problem, Shape

# Tensor cores may have to hand over after a pass, a risk that only a large input repays.
HALF_PRODUCT_ENTRIES = 2**24


def choose(shape: Shape) -> str:
    """Return the solver that `"auto"` stands for."""
    few = 2 * shape.vectors <= min(shape.n, shape.d)
    cheaper = few and shape.vectors * shape.vector_cost < shape.product_cost
    return "krylov" if cheaper else shape.direct


def product_spec(spec: ArraySpec, solver: str) -> ArraySpec:
    """Return the type of a solver's first products."""
    # Krylov is bound by memory, which widening would double.
    wide = solver == "full" or (spec.hardware.fast_float64 and solver != "krylov")
    return spec.accumulation if wide else spec.for_products()


def search_spec(problem: Problem, solver: str) -> ArraySpec | None:
    """Return the type for Lanczos on a solver's matrix, or None if `eigh` is better."""
    size = {"covariance_eigh": problem.shape.d, "gram": problem.shape.n}.get(solver, 0)
    if size < 128:
        return None
    shape, wide = problem.matrix_shape, problem.moments.spec
    if size < max(0 if shape.on_host else 2048, 2 * shape.vectors):
        return None
    eps = problem.z.spec.eps if solver == "gram" else problem.moments.eps
    return wide.single.for_products() if eps > wide.eps and shape.bits == 32 else wide
