"""The leading eigenpairs of a matrix that is already in memory."""

from .._backend import Array, Place, divide, to_host
from .._linalg import Eigen, eigh, nonzero
from .._rank import Rule
from .choose import block_width, expected_vectors, matrix_vector_cost, prefers_lanczos
from .lanczos import Search, default_tol, lanczos

_NARROW_RANGE = 200


def leading(
    place: Place,
    matrix: Array,
    wanted: Rule | int,
    home: Place,
    tol: float | None = None,
) -> Eigen:
    """Return at least the wanted pairs, by Lanczos or `eigh`, whichever is cheaper.

    The matrix is in float64; `place` has the type that its products were made in.
    """
    wide, size = place.wide, matrix.shape[-1]
    on_host = wide.on_host or matrix.ndim > 2
    k = wanted if isinstance(wanted, int) else wanted.known
    if not prefers_lanczos(size, k, home.bits, on_host):
        return eigh(wide, matrix)
    trace = nonzero(wide, wide.xp.sum(wide.xp.linalg.diagonal(matrix), axis=-1))
    trace = wide.xp.asarray(trace)[..., None]

    def needed(values: Array) -> int:
        if isinstance(wanted, int):
            return wanted
        return wanted.needed(values * to_host(trace))

    def search(inner: Place) -> Eigen | None:
        shares, width = divide(inner, matrix, trace[..., None]), block_width(k, on_host)
        return lanczos(
            Search(
                apply=lambda block: block @ shares,
                place=inner,
                shape=tuple(matrix.shape[:-1]),
                needed=needed,
                tol=tol or default_tol(home),
                width=width,
                first_check=expected_vectors(k, home.bits, on_host),
                cost=matrix_vector_cost(size) + 2e7 / width,
                budget=size * 2 // 3,
                spare=width,
            )
        )

    # float32 is twice as fast, and as good while the values are of one order or two.
    narrow = place.bits == home.bits == 32
    found = search(wide.with_bits(32) if narrow else wide)
    if found and narrow:
        values = to_host(found.values)
        if (values[..., needed(values) - 1] * _NARROW_RANGE < values[..., 0]).any():
            found = search(wide)
    return Eigen(found.values * trace, found.vectors) if found else eigh(wide, matrix)


def whole_basis(wide: Place, matrix: Array, eigen: Eigen) -> Array:
    """Return every eigenvector, from what `leading` found if that is all of them."""
    complete = eigen.values.shape[-1] == matrix.shape[-1]
    return (eigen if complete else eigh(wide, matrix)).vectors
