"""Recover the small variances that squaring has blurred."""

from .._core.accuracy import factor_errors
from .._core.spectrum import graded_eigenpairs
from .._data.scaled import scaled
from .gram import to_components
from .problem import Problem, Spectrum


def refine(problem: Problem, rough: Spectrum) -> Spectrum:
    """Read the rows again in a basis of rough eigenvectors, and decompose that.

    Projected before they are squared, small directions no longer share their
    rounding with large ones.
    """
    z, factor = scaled(problem.data, problem.scaling, problem.total)
    wide, basis = z.spec.factorization, rough.basis()
    scatter = z.gram(transposed=rough.transposed, basis=z.spec.asarray(basis))
    values, vectors = graded_eigenpairs(wide, scatter * factor, basis)
    errors = factor_errors(wide, values, z.spec.eps)
    spectrum = rough._replace(values=values, vectors=vectors, errors=errors)
    if basis.shape[-2] == basis.shape[-1]:
        spectrum = spectrum._replace(trace_error=0.0, residual_sq_norm=None)
    return to_components(problem, z, spectrum) if rough.transposed else spectrum
