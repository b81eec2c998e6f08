"""The leading eigenpairs of a matrix that is already in memory."""

from .._backend import Array, Place, to_host
from .._linalg import Eigen, eigh, nonzero
from .._rank import Rule
from .choose import block_width, expected_vectors, matrix_vector_cost, prefers_lanczos
from .lanczos import Search, default_tol, lanczos


def leading(wide: Place, matrix: Array, wanted: Rule | int, home: Place) -> Eigen:
    """Return at least the wanted pairs, by Lanczos or `eigh`, whichever is cheaper."""
    size, on_host = matrix.shape[-1], wide.on_host or matrix.ndim > 2
    k = wanted if isinstance(wanted, int) else wanted.known
    if not prefers_lanczos(size, k, home.bits, on_host):
        return eigh(wide, matrix)
    trace = nonzero(wide, wide.xp.sum(wide.xp.linalg.diagonal(matrix), axis=-1))
    trace = wide.xp.asarray(trace)[..., None]

    def needed(values: Array) -> int:
        if isinstance(wanted, int):
            return wanted
        return wanted.needed(values * to_host(trace))

    width = block_width(k, on_host)
    found = lanczos(
        Search(
            apply=lambda block: (block @ matrix) / trace[..., None],
            place=wide,
            shape=tuple(matrix.shape[:-1]),
            needed=needed,
            tol=default_tol(home),
            width=width,
            first_check=expected_vectors(k, home.bits, on_host) - width,
            cost=matrix_vector_cost(size) + 2e7 / width,
            budget=size * 2 // 3,
        )
    )
    return Eigen(found.values * trace, found.vectors) if found else eigh(wide, matrix)
