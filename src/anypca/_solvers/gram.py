"""Wide data: the n × n Gram matrix has the covariance's eigenvalues."""

from .._backends import ArraySpec
from .._core.spectrum import unit_rows
from .covariance import decompose
from .problem import Problem, Spectrum


def solve(problem: Problem, search: ArraySpec | None) -> Spectrum | None:
    spectrum = decompose(problem, problem.gram, problem.z.spec.eps, search)
    return spectrum and to_components(problem, spectrum)


def to_components(problem: Problem, spectrum: Spectrum) -> Spectrum:
    """Turn the needed eigenvectors of ZZᵀ into those of ZᵀZ."""
    z, wide = problem.z, problem.moments.spec
    left = spectrum.vectors[..., : problem.count(spectrum.values), :]
    mean, variances = problem.scaling.origin, problem.scaling.variances
    small = bool(wide.xp.all(mean * mean <= 64 * variances))
    vectors = wide.asarray(z.rmatmat(z.spec.asarray(left).mT, small_mean=small)).mT
    return spectrum._replace(vectors=unit_rows(wide, vectors), transposed=True)
