"""Solvers: a `Problem` in, a `Spectrum` out. None of them retries or raises."""

from . import covariance, gram, krylov, svd
from .problem import Problem, Spectrum
from .refine import refine

__all__ = ["SOLVERS", "Problem", "Spectrum", "refine"]

SOLVERS = {
    "covariance_eigh": covariance.solve,
    "gram": gram.solve,
    "krylov": krylov.solve,
    "full": svd.solve,
}
