"""The estimators' parameters, checked."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

from ._backends import HOST, Array, as_array, library_of

Names = tuple[str | int, ...]
Whiten = bool | Literal["zca"]
Rule = Literal["mle", "kaiser", "parallel", "gavish-donoho", "rank"]
Count = int | float | Rule | None
Solver = Literal[
    "auto", "full", "covariance_eigh", "gram", "krylov", "randomized", "arpack"
]

SOLVERS = get_args(Solver)
# Feature weights that are this near to zero, beside the largest, are only rounding error.
# The negative margin is that of float32, as in the cosine of a latitude of 90°.
_NEGATIVE_ROUNDING, _POSITIVE_ROUNDING = -1e-7, 1e-15


@dataclass(frozen=True, kw_only=True)
class Options:
    """What decides a fit. Whitening is not here: it only affects projection."""

    n_components: int | float | str | None
    center: bool
    standardize: bool
    ddof: float
    solver: str = "auto"
    tol: float = 0.0
    seed: int = 0
    feature_weight: tuple[float, ...] | None = None
    # A stack chose `n_components` for all its matrices. One with too few rows for so
    # many gets null components, and is not refused.
    fixed_count: bool = False

    @property
    def needs_all(self) -> bool:
        """Say whether the number of components depends on the whole spectrum."""
        return self.n_components in (None, "mle", "parallel", "gavish-donoho", "rank")

    def dimension(self, d: int) -> int:
        """Return how many of d features have any weight."""
        if self.feature_weight is None:
            return d
        if len(self.feature_weight) != d:
            raise ValueError(
                f"feature_weight has {len(self.feature_weight)} values, but X has {d} "
                "features. Give one for each."
            )
        return d - self.feature_weight.count(0.0)

    def feature_roots(self, d: int) -> Array:
        """Return what `feature_weight` multiplies each of d columns by, on the host."""
        return HOST.xp.sqrt(self.feature_weight or HOST.ones(d))

    @classmethod
    def checked(
        cls, n_components: Any, center: Any, standardize: Any, ddof: Any, **more: Any
    ) -> "Options":
        return cls(
            n_components=_n_components(n_components),
            center=flag("center", center),
            standardize=flag("standardize", standardize),
            ddof=amount("ddof", ddof),
            **more,
        )


@dataclass(frozen=True, kw_only=True)
class Whitening:
    """How scores are rescaled."""

    kind: Whiten = False
    eps: float = 0.0
    power: float = 0.5

    @classmethod
    def checked(cls, whiten: Any, eps: Any, power: Any) -> "Whitening":
        if (
            whiten is False
            and type(eps) is type(power) is float
            and (eps, power) == (0, 0.5)
        ):
            return _NO_WHITENING  # the usual case, and part of every `transform`
        if type(whiten) is not bool:
            whiten = one_of("whiten", whiten, (False, True, "zca"))
        eps, power = amount("whiten_eps", eps), amount("whiten_power", power)
        return cls(kind=whiten, eps=eps, power=power)


_NO_WHITENING = Whitening()


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if getattr(value, "ndim", 0) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={value!r} is unknown. Use one of {listed}.")
    return choices[choices.index(value)]


def flag(name: str, value: Any) -> bool:
    return value if type(value) is bool else one_of(name, value, (False, True))


def amount(name: str, value: Any) -> float:
    # Naming the built-in types first spares the slow check of an abstract one.
    if not isinstance(value, (float, int, Real)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number of at least 0.")
    return float(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def count(name: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name}={value!r} must be an integer of at least 1.")
    return int(value)


def axis(value: Any) -> int | None:
    if value is not None and not is_integer(value):
        raise ValueError(f"feature_axis={value!r} must be None or an integer.")
    return None if value is None else int(value)


def _n_components(value: Any) -> int | float | str | None:
    if value is None or (isinstance(value, str) and value in get_args(Rule)):
        return value
    if is_integer(value) and value >= 1:
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    if library_of(value).is_traced(value):
        raise ValueError(
            "n_components is traced, but decides the shape of the result. Close over it, "
            "or list it in jit's static_argnames."
        )
    raise ValueError(
        f"n_components={value!r} is impossible. Use None, an integer of at least 1, "
        f"a fraction of variance strictly between 0 and 1, or one of {get_args(Rule)}."
    )


def weights_of(value: Any) -> tuple[float, ...]:
    """Read `feature_weight`."""
    w = HOST.asarray(as_array(value, "feature_weight")).ravel()
    most = w.max(initial=0)
    if not (0 < most < math.inf and w.min() >= _NEGATIVE_ROUNDING * most):
        raise ValueError(
            "feature_weight must be finite, not negative, and not all zero."
        )
    return tuple(HOST.xp.where(w > _POSITIVE_ROUNDING * most, w, 0.0).tolist())


def product_bits(compute_dtype: Any) -> int | None:
    """Read `compute_dtype`, given as a name or as any library's type."""
    if compute_dtype is None:
        return None
    name = str(getattr(compute_dtype, "__name__", compute_dtype)).rpartition(".")[2]
    return int(one_of("compute_dtype", name, ("float32", "float64"))[-2:])
