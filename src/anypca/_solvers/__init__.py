"""Solvers: a `Problem` in, a `Spectrum` out, or None. They neither retry nor raise."""

from . import covariance, gram, krylov, svd
from .costs import Shape
from .problem import Problem, Spectrum

SOLVERS = {
    "covariance_eigh": covariance.solve,
    "gram": gram.solve,
    "krylov": krylov.solve,
    "full": svd.solve,
}
