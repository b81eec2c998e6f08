"""What each solver costs, from shapes alone. docs/solvers.md explains the constants.

Time is counted in operations of a large matrix product, as measured on a CPU.
"""

from typing import NamedTuple

from .._backends import ArraySpec, memory

# A fraction or "kaiser" is planned as this many components.
_GUESS = 64
# Chunked data is read this often at most, if its variances fall.
PASSES = 6


class Shape(NamedTuple):
    n: int
    d: int
    k: int | None  # None if it depends on the variances
    bits: int = 32  # of the results
    stored: int | None = None  # entries, if sparse
    on_host: bool = True
    chunked: bool = False  # every product reads the data again

    @property
    def direct(self) -> str:
        return "covariance_eigh" if self.n >= self.d or self.chunked else "gram"

    @property
    def product_cost(self) -> float:
        size = self.d if self.chunked else min(self.n, self.d)
        return float(self.n) * self.d * size

    @property
    def vector_cost(self) -> float:
        """The cost of one ZᵀZ v, which memory limits more than arithmetic."""
        if self.stored is None:
            return (16.0 if (self.k or _GUESS) <= 24 else 10.0) * self.n * self.d
        return 50.0 * (self.stored + self.n + self.d)

    @property
    def width(self) -> int:
        """How many vectors Lanczos adds a step: narrow converges, wide computes."""
        k = self.k or _GUESS
        if self.chunked:
            return max((2 if self.bits == 32 else 3) * k, 64)
        if not self.on_host:
            return 16 if k <= 16 else 32
        return 4 if k <= 4 else 8 if k <= 24 else 16 if k <= 128 else 32

    @property
    def vectors(self) -> int:
        """The products that Lanczos takes when variances fall as 1/i."""
        if self.chunked:
            return (PASSES - 1) * self.width
        steps = 6 if self.bits == 32 else 10
        return int(2.7 * (self.k or _GUESS)) + steps * self.width

    def workspace(self, solver: str) -> float:
        """Return about the most bytes that a solver holds at once."""
        n, d, k = self.n, self.d, self.k or _GUESS
        if solver == "krylov":
            basis = min(basis_limit(k, self.width), d)
            return 32.0 * k * d + self.bits / 4 * basis * d
        size = {"covariance_eigh": d, "gram": n}.get(solver, min(n, d))
        return 32.0 * k * d + 48.0 * size**2

    def direct_fits(self, spec: ArraySpec) -> bool:
        return memory.fits(spec.factorization, self.workspace(self.direct))

    def krylov_budget(self, spec: ArraySpec, named: bool) -> int:
        """Return how many products Krylov may take before it hands over."""
        if not self.direct_fits(spec):
            return 200 * self.vectors
        size, each = self.d if self.chunked else min(self.n, self.d), self.vector_cost
        even = (self.product_cost + eigh_cost(size)) / each
        # Forming the matrix also pays if it only makes each Lanczos step cheaper.
        if (saved := each - matrix_vector_cost(size)) > 0:
            even = min(even, self.product_cost / saved)
        # Asked for by name, it gets a fair try even where it cannot win.
        return max(int(even), self.vectors * (4 if named else 2))


def basis_limit(k: int, width: int) -> int:
    """Return how many vectors Lanczos holds before it restarts."""
    return 4 * k + (20 if width < 64 else 8) * width


def eigh_cost(size: int) -> float:
    return 16.0 * size**3 + 9000.0 * size**2


def matrix_vector_cost(size: int) -> float:
    return 10.0 * size**2
