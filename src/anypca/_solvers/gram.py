"""Wide data: the n × n Gram matrix has the covariance's eigenvalues."""

from dataclasses import replace

from .._backend import Scratch
from .._rows import Rows
from .._scaling import scaled_rows
from .direct import decompose
from .problem import Problem, Spectrum


def solve(problem: Problem, rows: Rows) -> Spectrum:
    z, factor = scaled_rows(rows, problem.scaling)
    matrix = z.scatter(wide=True)
    matrix *= factor
    return to_components(problem, z, decompose(problem, matrix, rows, "gram"))


def to_components(problem: Problem, z: Rows, spectrum: Spectrum) -> Spectrum:
    """Turn eigenvectors of ZZᵀ into those of ZᵀZ."""
    left, scratch = z.place.put(spectrum.vectors), Scratch()
    spans = z.spans(wide=True, least=1024)
    parts = [left @ z.block(slice(0, z.n), span, scratch) for span in spans]
    vectors = problem.wide.put(z.place.xp.concat(parts, axis=1))
    return replace(spectrum, vectors=vectors, rough=True)
