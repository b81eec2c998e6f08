"""Solvers: a `Problem` in, a `Spectrum` out, or None. They neither retry nor raise."""

from collections.abc import Callable
from typing import Any

from . import covariance, gram, krylov, svd
from .costs import Shape
from .problem import Problem, Spectrum

SOLVERS: dict[str, Callable[[Problem, Any], Spectrum | None]] = {
    "covariance_eigh": covariance.solve,
    "gram": gram.solve,
    "krylov": krylov.solve,
    "full": svd.solve,
}
