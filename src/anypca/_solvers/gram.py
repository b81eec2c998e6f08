"""Wide data: the n × n Gram matrix has the covariance's eigenvalues."""

from .._core.spectrum import nonzero
from .._data import DataMatrix
from .._data.scaled import scaled
from .decompose import decompose
from .problem import Problem, Spectrum


def solve(problem: Problem, _: int) -> Spectrum:
    z, factor = scaled(problem.data, problem.scaling, problem.total)
    matrix = z.gram(transposed=True)
    matrix *= factor
    return to_components(problem, z, decompose(problem, matrix, z.spec.eps))


def to_components(problem: Problem, z: DataMatrix, spectrum: Spectrum) -> Spectrum:
    """Turn the needed eigenvectors of ZZᵀ into those of ZᵀZ."""
    wide = z.spec.factorization
    left = spectrum.vectors[..., : problem.count(spectrum.values), :]
    mean, variances = problem.scaling.origin, problem.scaling.variances
    small = bool(wide.xp.all(mean * mean <= 64 * variances))
    vectors = wide.asarray(z.rmatmat(z.spec.asarray(left).mT, small_mean=small)).mT
    lengths = wide.xp.linalg.vector_norm(vectors, axis=-1, keepdims=True)
    return spectrum._replace(vectors=vectors / nonzero(wide, lengths), transposed=True)
