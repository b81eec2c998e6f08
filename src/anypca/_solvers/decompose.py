"""The leading eigenpairs of a covariance or Gram matrix that is already in memory."""

from .._backends import HOST, Array, ArraySpec
from .._core.accuracy import product_errors
from .._core.pca import Eigen, eigenpairs
from .costs import block_width, expected_vectors, matrix_vector_cost
from .lanczos import Search, default_tol, lanczos
from .problem import Problem, Spectrum

# Lanczos in float32 is twice as fast, and as good while values span no more than this.
_NARROW_RANGE = 200


def decompose(
    problem: Problem, matrix: Array, eps: float, mean: Array = None
) -> Spectrum:
    """Decompose a float64 matrix of products made at `eps`, by Lanczos or `eigh`."""
    wide, size = problem.moments.spec, matrix.shape[-1]
    # Each Lanczos step waits for the device, which only a stack or a large matrix repays.
    narrow_blocks = wide.hardware.on_host or matrix.ndim > 2
    expected = expected_vectors(problem.k, problem.output.bits, narrow_blocks)
    eigen, unseen = None, None
    if size >= max(128 if narrow_blocks else 2048, 2 * expected):
        eigen, unseen = _by_lanczos(problem, matrix, eps, expected, narrow_blocks)
    eigen = eigen or eigenpairs(wide, matrix)
    whole = eigen if eigen.values.shape[-1] == size else None
    return Spectrum(
        *eigen,
        errors=product_errors(wide, matrix, eigen, eps, mean),
        trace_error=32 * eps + 16 * wide.eps * size,
        basis=lambda: (whole or eigenpairs(wide, matrix)).vectors,
        residual_sq_norm=None if whole else unseen,
    )


def _by_lanczos(
    problem: Problem, matrix: Array, eps: float, expected: int, narrow_blocks: bool
) -> tuple[Eigen | None, Array]:
    wide, size, bits = problem.moments.spec, matrix.shape[-1], problem.output.bits
    total = HOST.xp.where(problem.total > 0, problem.total, 1.0)
    trace, width = wide.asarray(total), block_width(problem.k, narrow_blocks)
    shares = matrix / trace[..., None]

    def search(spec: ArraySpec) -> Eigen | None:
        rounded = spec.asarray(shares)
        return lanczos(
            Search(
                apply=lambda block: block @ rounded,
                spec=spec,
                shape=tuple(matrix.shape[:-1]),
                needed=lambda values: problem.needed(values * total),
                tol=problem.tol or default_tol(bits),
                width=width,
                first_check=expected,
                cost=matrix_vector_cost(size) + 2e7 / width,
                budget=size * 2 // 3,
            )
        )

    narrow = eps > wide.eps and bits == 32
    found = search(wide.single.for_products() if narrow else wide)
    if found and narrow:
        values = HOST.asarray(found.values)
        last = values[..., min(problem.needed(values * total), values.shape[-1]) - 1]
        if (last * _NARROW_RANGE < values[..., 0]).any():
            found = search(wide)
    if not found:
        return None, None
    flat = wide.xp.reshape(shares, (*matrix.shape[:-2], 1, -1))
    unseen = (flat @ flat.mT)[..., 0] - wide.xp.sum(
        found.values**2, axis=-1, keepdims=True
    )
    return Eigen(found.values * trace, found.vectors), unseen
