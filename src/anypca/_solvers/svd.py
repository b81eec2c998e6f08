"""The `"full"` solver: QR block by block, then an SVD. No small variance is squared."""

from .._core.accuracy import factor_errors
from .._core.pca import eigenpairs
from .._core.spectrum import squared_svd
from .._data.blocks import cut
from .._data.scaled import scaled
from .gram import to_components
from .problem import Problem, Spectrum
from .refine import refine


def solve(problem: Problem, _: int) -> Spectrum:
    z, factor = scaled(problem.data, problem.scaling, problem.total)
    spec, wide, transposed = z.spec, z.spec.factorization, z.n < z.d
    if spec.bits == 32:
        # Without float64 a QR would only give a rough basis, and MPS has no usable one.
        values, vectors = eigenpairs(wide, z.gram(transposed=transposed))
        return refine(
            problem, Spectrum(values, vectors, None, 0.0, lambda: vectors, transposed)
        )
    xp, short = spec.xp, min(z.n, z.d)
    triangle = spec.zeros(0, short)
    for span in cut(
        max(z.n, z.d), max(4096 if spec.hardware.on_host else 2**16, 4 * short)
    ):
        triangle = xp.linalg.qr(xp.concat([triangle, z.slab(span, transposed)]))[1]
    values, vectors = squared_svd(wide, triangle * factor**0.5)
    errors = factor_errors(wide, values, spec.eps)
    spectrum = Spectrum(values, vectors, errors, 0.0, lambda: vectors)
    return to_components(problem, z, spectrum) if transposed else spectrum
