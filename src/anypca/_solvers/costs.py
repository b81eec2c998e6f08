"""What each solver costs, from shapes alone.

Time is counted in operations of a large matrix product, as measured on a CPU.
docs/contributing/solvers.md has the same figures.
"""

from dataclasses import dataclass

from .._backends import ArraySpec, memory

# A fraction or "kaiser" is planned as this many components, unless there is a forecast.
GUESSED_COUNT = 64
# The most passes that Krylov is expected to make over chunked data whose variances decay.
PASSES = 6

# The cost of ZᵀZ v for each entry of Z. Memory limits it more than arithmetic, and more so
# for the thin blocks that a few components take.
_THIN_COST, _DENSE_COST, _SPARSE_COST = 16.0, 10.0, 50.0
_FEW_COMPONENTS = 24

# The block width (vectors that Lanczos adds in a step), keyed by the largest number of
# components that uses it. Narrow blocks converge in fewer products, and wide blocks compute
# them faster.
_HOST_WIDTHS, _DEVICE_WIDTHS, _WIDEST = {4: 4, 24: 8, 128: 16}, {16: 16}, 32
# For chunked data, where each step reads the data again: the smallest block width, and the
# width for each component, keyed by the bits of the results.
_CHUNKED_WIDTH, _CHUNKED_WIDTH_EACH = 64, {32: 2, 64: 3}
# If the variances fall as 1/i, Lanczos takes `_PRODUCTS_EACH` products for each component,
# and then `_FURTHER_STEPS` more steps, keyed by the bits of the results.
_PRODUCTS_EACH, _FURTHER_STEPS = 2.7, {32: 6, 64: 10}
# Krylov may take these multiples of the expected number of products: by default, if it was
# asked for by name, and if no direct solver would fit in memory.
_PATIENCE, _PATIENCE_IF_NAMED, _PATIENCE_IF_ALONE = 2, 4, 200

# Split products take `_SPLIT_PRODUCTS` times the multiplications of a plain product. On the
# cards that use them, float64 is assumed to be at least `_FLOAT64_SLOWDOWN` times slower
# than float32.
_SPLIT_PRODUCTS, _FLOAT64_SLOWDOWN = 2.25, 32

# Bytes for each entry of the components, and of a direct solver's matrix, counting the
# copies and LAPACK's workspace.
_COMPONENT_BYTES, MATRIX_BYTES = 32.0, 48.0


@dataclass(frozen=True, kw_only=True)
class Shape:
    n: int
    d: int
    k: int | None  # None if it depends on the variances
    bits: int = 32  # of the results
    stored: int | None = None  # the number of stored entries, if sparse
    on_host: bool = True
    chunked: bool = False  # every product reads the data again
    guessed_k: int = GUESSED_COUNT
    # The variances span so wide a range that Krylov needs float64 products for float32
    # results.
    steep: bool = False
    parts: int = 1  # 2 if n, d and k are those of complex data's real form

    @property
    def planned_k(self) -> int:
        return self.k or self.guessed_k

    @property
    def direct(self) -> str:
        return "covariance_eigh" if self.n >= self.d or self.chunked else "gram"

    @property
    def direct_size(self) -> int:
        return self.d if self.chunked else min(self.n, self.d)

    @property
    def product_cost(self) -> float:
        """The cost of forming the direct solver's matrix."""
        # For complex data, `pairs.folded` completes the covariance afterwards, so the rows
        # times i are not multiplied.
        n = self.n if self.direct == "gram" else self.n / self.parts
        return float(n) * self.d * self.direct_size

    @property
    def split_cost(self) -> float:
        """The multiplications of a covariance in split products."""
        return _SPLIT_PRODUCTS * self.product_cost

    @property
    def slow_krylov_cost(self) -> float:
        """The cost of Krylov in a consumer card's float64, in `split_cost`'s units."""
        return 2.0 * self.vectors * self.n * self.d * _FLOAT64_SLOWDOWN

    @property
    def vector_cost(self) -> float:
        """The cost of one ZᵀZ v."""
        if self.stored is not None:
            return _SPARSE_COST * (self.stored + self.n + self.d)
        each = _THIN_COST if self.planned_k <= _FEW_COMPONENTS else _DENSE_COST
        return each * self.n * self.d * (2 if self.steep else 1)

    @property
    def width(self) -> int:
        """How many vectors Lanczos adds a step."""
        if self.chunked:
            return max(_CHUNKED_WIDTH_EACH[self.bits] * self.planned_k, _CHUNKED_WIDTH)
        for most, width in (_HOST_WIDTHS if self.on_host else _DEVICE_WIDTHS).items():
            if self.planned_k <= most:
                return width
        return _WIDEST

    @property
    def vectors(self) -> int:
        """How many products Lanczos is expected to take."""
        if self.chunked:
            return (PASSES - 1) * self.width
        steps = _FURTHER_STEPS[self.bits]
        return int(_PRODUCTS_EACH * self.planned_k) + steps * self.width

    @property
    def has_few_vectors(self) -> bool:
        """Say whether Krylov would search only a part of the space."""
        return 2 * self.vectors <= min(self.n, self.d)

    def matrix_size(self, solver: str) -> int:
        """Return the size of the largest square matrix that a solver decomposes."""
        n, d = self.n, self.d
        if solver == "krylov":
            return min(basis_limit(self.planned_k, self.width), d)
        return {"covariance_eigh": d, "gram": n}.get(solver, min(n, d))

    def workspace(self, solver: str) -> float:
        """Return about the most bytes that a solver holds at once."""
        components = _COMPONENT_BYTES * self.planned_k * self.d
        size = self.matrix_size(solver)
        if solver == "krylov":  # Krylov holds two copies of its basis as it grows
            return components + 2 * self.bits / 8 * size * self.d
        return components + MATRIX_BYTES * size**2

    def fits(self, spec: ArraySpec, solver: str) -> bool:
        """Say whether the device can hold a solver's work, and decompose its matrix."""
        size, eigh = self.workspace(solver), self.matrix_size(solver)
        return memory.fits(spec.factorization, size, eigh=eigh)

    def direct_fits(self, spec: ArraySpec) -> bool:
        return self.fits(spec, self.direct)

    def krylov_budget(self, spec: ArraySpec, named: bool) -> int:
        """Return how many products Krylov may take before it gives up."""
        if not self.direct_fits(spec):
            return _PATIENCE_IF_ALONE * self.vectors
        size, each = self.direct_size, self.vector_cost
        break_even = (self.product_cost + eigh_cost(size)) / each
        # Forming the matrix also pays if it only makes each Lanczos step cheaper.
        if (saved := each - matrix_vector_cost(size)) > 0:
            break_even = min(break_even, self.product_cost / saved)
        patience = _PATIENCE_IF_NAMED if named else _PATIENCE
        return max(int(break_even), patience * self.vectors)


def basis_limit(k: int, width: int) -> int:
    """Return how many vectors Lanczos holds before it restarts.

    That is 4 for each component and 20 blocks, or only 8 of chunked data's wide blocks.
    """
    return 4 * k + (20 if width < _CHUNKED_WIDTH else 8) * width


def eigh_cost(size: int) -> float:
    """Return the cost of LAPACK's `eigh`, by a cubic that was fitted to its times."""
    return 16.0 * size**3 + 9000.0 * size**2


def matrix_vector_cost(size: int) -> float:
    return _DENSE_COST * size**2
