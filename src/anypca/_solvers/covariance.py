"""Tall data: the eigenvectors of the d × d covariance are the components."""

from .._core.scaling import scaled_covariance
from .decompose import decompose
from .problem import Problem, Spectrum


def solve(problem: Problem, _: int) -> Spectrum:
    moments, scaling = problem.moments, problem.scaling
    mean = moments.offset * scaling.correction**0.5 if problem.uncentred else None
    return decompose(problem, scaled_covariance(moments, scaling), moments.eps, mean)
