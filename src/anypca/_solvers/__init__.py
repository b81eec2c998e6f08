"""Solvers: a `Problem` in, a `Spectrum` out. Krylov alone may give up, and return None."""

from collections.abc import Callable

from . import covariance, gram, krylov, svd
from .costs import Shape
from .problem import Problem, Spectrum

SOLVERS: dict[str, Callable[[Problem], Spectrum | None]] = {
    "covariance_eigh": covariance.solve,
    "gram": gram.solve,
    "krylov": krylov.solve,
    "full": svd.solve,
}
