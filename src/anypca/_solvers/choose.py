"""Which solver is cheapest: pure functions of shape, k, type, sparsity and device.

Costs are in the time of one multiply or add of a large matrix product. The
constants come from CPU measurements; docs/solvers.md explains them.
"""

from dataclasses import dataclass

# A fraction or "kaiser" is planned as this many components.
_GUESS = 64


@dataclass(frozen=True)
class Shape:
    n: int
    d: int
    k: int | None  # None if it depends on the variances
    bits: int = 32
    stored: int | None = None  # entries, if sparse
    on_host: bool = True

    @property
    def short(self) -> int:
        return min(self.n, self.d)

    @property
    def direct(self) -> str:
        return "covariance_eigh" if self.n >= self.d else "gram"


def choose(shape: Shape) -> str:
    """Return the solver that `"auto"` stands for."""
    vectors = expected_vectors(shape.k, shape.bits, shape.on_host)
    worthwhile = 2 * vectors <= shape.short
    if worthwhile and vectors * vector_cost(shape) < _product_cost(shape):
        return "krylov"
    return shape.direct


def block_width(k: int | None, on_host: bool) -> int:
    """Return how many vectors Lanczos adds a step: narrow converges, wide computes."""
    k = k or _GUESS
    if not on_host:
        return 16 if k <= 16 else 32
    return 4 if k <= 4 else 8 if k <= 24 else 16 if k <= 128 else 32


def expected_vectors(k: int | None, bits: int, on_host: bool) -> int:
    """Return the products that Lanczos takes when variances fall as 1/i."""
    steps = 6 if bits == 32 else 10
    return int(2.7 * (k or _GUESS)) + steps * block_width(k, on_host)


def krylov_budget(shape: Shape) -> int:
    """Return the products after which a direct solver would have been cheaper."""
    size, each = shape.short, vector_cost(shape)
    whole = (_product_cost(shape) + eigh_cost(size)) / each
    # Forming the matrix also pays if it only makes each Lanczos step cheaper.
    saved = each - matrix_vector_cost(size)
    return int(min(whole, _product_cost(shape) / saved) if saved > 0 else whole)


def prefers_lanczos(size: int, k: int | None, bits: int, on_host: bool) -> bool:
    """Say whether Lanczos should beat `eigh` on a size × size matrix."""
    least = 128 if on_host else 2048  # each step waits for the device
    return size >= least and 2 * expected_vectors(k, bits, on_host) <= size


def eigh_cost(size: int) -> float:
    return 16.0 * size**3 + 9000.0 * size**2


def matrix_vector_cost(size: int) -> float:
    return 10.0 * size**2


def _product_cost(shape: Shape) -> float:
    return float(shape.n) * shape.d * shape.short


def vector_cost(shape: Shape) -> float:
    """Return the cost of one ZᵀZ v, which memory limits more than arithmetic."""
    if shape.stored is None:
        return (16.0 if (shape.k or _GUESS) <= 24 else 10.0) * shape.n * shape.d
    return 50.0 * (shape.stored + shape.n + shape.d)


def workspace(solver: str, shape: Shape) -> float:
    """Return about the most bytes that a solver holds at once."""
    k = shape.k or _GUESS
    results = 32.0 * k * shape.d
    if solver == "krylov":
        basis = basis_limit(k, block_width(k, shape.on_host))
        return results + shape.bits / 4 * min(basis, shape.d) * shape.d
    size = {"covariance_eigh": shape.d, "gram": shape.n}.get(solver, shape.short)
    return results + 48.0 * size**2


def basis_limit(k: int, width: int) -> int:
    """Return how many vectors Lanczos holds before it restarts."""
    return 4 * k + 20 * width
