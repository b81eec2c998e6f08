"""Which solver and which products: pure functions of shapes, types and the device.

docs/solvers.md states these rules.
"""

from typing import NamedTuple

from .._backends import ArraySpec, fits
from .._solvers.costs import (
    GUESS,
    basis_limit,
    block_width,
    eigh_cost,
    expected_vectors,
    matrix_vector_cost,
    vector_cost,
)

# Tensor cores may have to hand over after a pass, a risk that only a large input repays.
HALF_PRODUCT_ENTRIES = 2**24


class Shape(NamedTuple):
    n: int
    d: int
    k: int | None  # None if it depends on the variances
    bits: int = 32  # of the results
    stored: int | None = None  # entries, if sparse
    on_host: bool = True

    @property
    def direct(self) -> str:
        return "covariance_eigh" if self.n >= self.d else "gram"

    @property
    def product_cost(self) -> float:
        return float(self.n) * self.d * min(self.n, self.d)

    @property
    def vector_cost(self) -> float:
        return vector_cost(self.n, self.d, self.k, self.stored)

    @property
    def vectors(self) -> int:
        return expected_vectors(self.k, self.bits, self.on_host)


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


def krylov_budget(spec: ArraySpec, shape: Shape, named: bool) -> int:
    """Return how many products Krylov may take before it hands over."""
    if not direct_fits(spec, shape):
        return 200 * shape.vectors
    size, each = min(shape.n, shape.d), shape.vector_cost
    even = (shape.product_cost + eigh_cost(size)) / each
    # Forming the matrix also pays if it only makes each Lanczos step cheaper.
    if (saved := each - matrix_vector_cost(size)) > 0:
        even = min(even, shape.product_cost / saved)
    # Asked for by name, it gets a fair try even where it cannot win.
    return max(int(even), shape.vectors * (4 if named else 2))


def direct_fits(spec: ArraySpec, shape: Shape) -> bool:
    return fits(spec.factorization, workspace(shape.direct, shape))


def workspace(solver: str, shape: Shape) -> float:
    """Return about the most bytes that a solver holds at once."""
    n, d, k = shape.n, shape.d, shape.k or GUESS
    if solver == "krylov":
        basis = basis_limit(k, block_width(k, shape.on_host))
        return 32.0 * k * d + shape.bits / 4 * min(basis, d) * d
    size = d if solver == "covariance_eigh" else n if solver == "gram" else min(n, d)
    return 32.0 * k * d + 48.0 * size**2
