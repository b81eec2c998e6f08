"""Tall data: the eigenvectors of the d × d covariance are the components."""

from .._rows import Rows
from .._scaling import scaled_covariance
from .direct import decompose, decompose_stream
from .problem import Problem, Spectrum

NAME = "covariance_eigh"


def solve(problem: Problem, rows: Rows | None) -> Spectrum:
    """Decompose the covariance that was measured; `rows` is None for a stream."""
    matrix = scaled_covariance(problem.moments, problem.scaling, problem.options)
    if rows is None:
        return decompose_stream(problem, matrix, NAME)
    return decompose(problem, matrix, rows, NAME)
