"""What Lanczos and `eigh` cost, in the time of one operation of a large matrix product.

The constants come from CPU measurements; docs/solvers.md explains them.
"""

# A fraction or "kaiser" is planned as this many components.
GUESS = 64


def block_width(k: int | None, on_host: bool) -> int:
    """Return how many vectors Lanczos adds a step: narrow converges, wide computes."""
    k = k or GUESS
    if not on_host:
        return 16 if k <= 16 else 32
    return 4 if k <= 4 else 8 if k <= 24 else 16 if k <= 128 else 32


def expected_vectors(k: int | None, bits: int, on_host: bool) -> int:
    """Return the products that Lanczos takes when variances fall as 1/i."""
    steps = 6 if bits == 32 else 10
    return int(2.7 * (k or GUESS)) + steps * block_width(k, on_host)


def basis_limit(k: int, width: int) -> int:
    """Return how many vectors Lanczos holds before it restarts."""
    return 4 * k + 20 * width


def eigh_cost(size: int) -> float:
    return 16.0 * size**3 + 9000.0 * size**2


def matrix_vector_cost(size: int) -> float:
    return 10.0 * size**2


def vector_cost(n: int, d: int, k: int | None, stored: int | None) -> float:
    """Return the cost of one ZᵀZ v, which memory limits more than arithmetic."""
    if stored is None:
        return (16.0 if (k or GUESS) <= 24 else 10.0) * n * d
    return 50.0 * (stored + n + d)
