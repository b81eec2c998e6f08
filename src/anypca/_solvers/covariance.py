"""Tall data: the eigenvectors of the d × d covariance are the components."""

from .._rows import Rows
from .._scaling import scaled_covariance
from .direct import decompose
from .problem import Problem, Spectrum

NAME = "covariance_eigh"


def solve(problem: Problem, rows: Rows | None) -> Spectrum:
    """Decompose the covariance that was measured; `rows` is None for a stream."""
    matrix = scaled_covariance(problem.moments, problem.scaling, problem.options)
    return decompose(problem, matrix, rows, NAME)
