"""Two ways to find the small variances that squaring loses: QR, and a second pass."""

from .._backends import Array
from .._core.accuracy import PRODUCT_ERROR, svd_errors
from .._core.eigen import Eigen, eigenpairs, graded_root, squared_svd
from .._data.blocks import cut
from .gram import to_components
from .problem import Problem, Spectrum

# The fewest rows that one QR takes: on the host, on a device, and as a multiple of the
# triangular factor's size, as that factor is factorised again with each block.
_HOST_ROWS, _DEVICE_ROWS, _TRIANGLES = 4096, 2**16, 4


def solve(problem: Problem) -> Spectrum:
    """The `"full"` solver: QR block by block, then an SVD."""
    z, float64 = problem.z, problem.moments.spec
    spec, xp, transposed = z.spec, z.spec.xp, z.n < z.d
    if spec.bits == 32:
        # Without float64 a QR would only give a rough basis, and MPS has no usable one.
        basis = eigenpairs(float64, z.gram(transposed=transposed)).vectors
        return refine(problem, basis, transposed)
    short, least = min(z.n, z.d), _HOST_ROWS if spec.hardware.on_host else _DEVICE_ROWS
    triangle = spec.zeros(0, short)
    for span in cut(max(z.n, z.d), max(least, _TRIANGLES * short)):
        _, triangle = xp.linalg.qr(xp.concat([triangle, z.slab(span, transposed)]))
    return _spectrum(
        problem, _decomposed(problem, triangle * z.factor**0.5), transposed
    )


def refine(problem: Problem, basis: Array, transposed: bool) -> Spectrum:
    """Read the rows again in a basis of rough eigenvectors, and decompose their scatter.

    The rows are projected before they are squared, so small directions no longer share the
    rounding error of large ones.
    """
    z, float64 = problem.z, problem.moments.spec
    scatter = z.gram(transposed=transposed, basis=z.spec.asarray(basis)) * z.factor
    rotated = _decomposed(problem, graded_root(float64, scatter))
    eigen = Eigen(values=rotated.values, vectors=rotated.vectors @ basis)
    return _spectrum(problem, eigen, transposed)


def _decomposed(problem: Problem, factor: Array) -> Eigen:
    return squared_svd(problem.moments.spec, factor, sharpen=problem.output.bits == 64)


def _spectrum(problem: Problem, eigen: Eigen, transposed: bool) -> Spectrum:
    eps = problem.z.spec.eps
    of_svd = svd_errors(problem.moments.spec, eigen.values, eps)
    of_own_squares = PRODUCT_ERROR * eps * eigen.values
    spectrum = Spectrum(
        values=eigen.values,
        vectors=eigen.vectors,
        errors=of_svd + of_own_squares,
        trace_error=0.0,
        basis=lambda: eigen.vectors,
    )
    return to_components(problem, spectrum) if transposed else spectrum
