"""Two ways to the small variances that squaring blurs: QR, and a second pass."""

from .._backends import Array
from .._core.accuracy import factor_errors
from .._core.pca import Eigen, eigenpairs
from .._core.spectrum import graded_eigenpairs, squared_svd
from .._data.blocks import cut
from .gram import to_components
from .problem import Problem, Spectrum


def solve(problem: Problem, _: object) -> Spectrum:
    """The `"full"` solver: QR block by block, then an SVD."""
    z, wide = problem.z, problem.moments.spec
    spec, xp, transposed = z.spec, z.spec.xp, z.n < z.d
    if spec.bits == 32:
        # Without float64 a QR would only give a rough basis, and MPS has no usable one.
        basis = eigenpairs(wide, z.gram(transposed=transposed)).vectors
        return refine(problem, basis, transposed)
    short, least = min(z.n, z.d), 4096 if spec.hardware.on_host else 2**16
    triangle = spec.zeros(0, short)
    for span in cut(max(z.n, z.d), max(least, 4 * short)):
        triangle = xp.linalg.qr(xp.concat([triangle, z.slab(span, transposed)]))[1]
    return _exact(problem, squared_svd(wide, triangle * z.factor**0.5), transposed)


def refine(problem: Problem, basis: Array, transposed: bool) -> Spectrum:
    """Read the rows again in a basis of rough eigenvectors, and decompose that.

    Projected before they are squared, small directions no longer share their
    rounding with large ones.
    """
    z, wide = problem.z, problem.moments.spec
    scatter = z.gram(transposed=transposed, basis=z.spec.asarray(basis)) * z.factor
    return _exact(problem, graded_eigenpairs(wide, scatter, basis), transposed)


def _exact(problem: Problem, eigen: Eigen, transposed: bool) -> Spectrum:
    errors = factor_errors(problem.moments.spec, eigen.values, problem.z.spec.eps)
    spectrum = Spectrum(*eigen, errors, 0.0, lambda: eigen.vectors)
    return to_components(problem, spectrum) if transposed else spectrum
