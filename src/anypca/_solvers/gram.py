"""Wide data: the n × n Gram matrix has the covariance's eigenvalues."""

from dataclasses import replace

from .._core.accuracy import eigh_error, product_errors
from .._core.eigen import unit_rows
from .matrix import decompose
from .problem import Problem, Spectrum

# If the mean is within this many standard deviations of zero, it is subtracted after the
# last product. That saves a pass over the data, and costs the components at most three
# bits.
_SMALL_MEAN = 8


def solve(problem: Problem) -> Spectrum:
    z, float64 = problem.z, problem.moments.spec
    matrix = z.gram(transposed=True) * z.factor
    found = decompose(problem, matrix, z.spec.eps)
    factors = problem.error_factors(matrix, z.spec.eps)
    errors = product_errors(float64, matrix, found.eigen, z.spec.eps, factors=factors)
    errors = errors + eigh_error(float64, found.eigen.values)
    return to_components(problem, found.spectrum(float64, errors, z.d))


def to_components(problem: Problem, spectrum: Spectrum) -> Spectrum:
    """Turn the needed eigenvectors of ZZᵀ into those of ZᵀZ."""
    z, float64 = problem.z, problem.moments.spec
    left = spectrum.vectors[..., : problem.count(spectrum.values), :]
    mean, variances = problem.scaling.origin, problem.scaling.variances
    small = bool(float64.xp.all(mean * mean <= _SMALL_MEAN**2 * variances))
    vectors = float64.asarray(z.rmatmat(z.spec.asarray(left).mT, small_mean=small)).mT
    return replace(spectrum, vectors=unit_rows(float64, vectors), transposed=True)
