"""Which solver and which products: pure functions of shapes, types and the device.

docs/solvers.md states these rules.
"""

from .._backends import ArraySpec
from .._solvers import Problem, Shape
from .._solvers.costs import PASSES

# Tensor cores may have to hand over after a pass, a risk that only a large input repays.
HALF_PRODUCT_ENTRIES = 2**24
# Chunked data of up to this many features takes one pass, whatever else is true of it.
NARROW = 2048


def choose(shape: Shape) -> str:
    """Return the solver that `"auto"` stands for."""
    few = 2 * shape.vectors <= min(shape.n, shape.d)
    cheaper = few and shape.vectors * shape.vector_cost < shape.product_cost
    return "krylov" if cheaper else shape.direct


def choose_for_chunks(shape: Shape, asked: str) -> str | None:
    """Return the solver for data that is not in memory, or None to read it in whole."""
    if asked == "covariance_eigh" or (asked == "auto" and shape.d <= NARROW):
        return "covariance_eigh"
    # So few rows take no more memory than Krylov's basis would.
    if asked == "full" or shape.n <= min(shape.d, shape.vectors + shape.width):
        return None
    # Reading an entry takes about as long as 200 operations of a product.
    passes = PASSES * (4 * shape.width + 200)
    cheaper = not shape.stored and shape.d <= min(shape.n, passes)
    one_pass = asked == "auto" and (cheaper or shape.vectors >= shape.d)
    return "covariance_eigh" if one_pass else "krylov"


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
