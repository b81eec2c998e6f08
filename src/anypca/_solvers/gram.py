"""Wide data: the n × n Gram matrix has the covariance's eigenvalues."""

from dataclasses import replace

from .._backend import Array, Scratch, join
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
    left, spans = z.place.put(spectrum.vectors), z.spans(wide=True, least=1024)

    def part(span: slice, scratch: Scratch) -> Array:
        return z.slab(span, True, scratch) @ left.T

    columns = join(z.place, part, spans, z.workers(spans, 2**13 * z.n))
    vectors = problem.wide.put(columns).T
    return replace(spectrum, vectors=vectors, rough=True)
