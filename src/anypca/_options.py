"""The estimators' parameters, checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, get_args

from ._backends import HOST, Array, as_array, library_of

# A `Labels` record. The fit only passes it on, and uses it to name columns in messages.
Names = Sequence[Any]
Whiten = bool | Literal["zca"]
Rule = Literal["mle", "kaiser", "parallel", "gavish-donoho", "rank"]
Count = int | float | Rule | None
Solver = Literal[
    "auto", "full", "covariance_eigh", "gram", "krylov", "randomized", "arpack"
]

SOLVERS = get_args(Solver)
FOR_REAL_NOISE = "mle", "parallel", "gavish-donoho"
# Feature weights this close to zero, relative to the largest, are only rounding error. The
# negative margin allows for float32, in which cos(90°) of a latitude is slightly negative.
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
    max_components: int | None = None  # None beside an integer
    # For `svd`: the relative error allowed in the sum of the kept variances, in place of
    # the promise for each, and rows that may be near the components.
    norm_tol: float = 0.0
    guess: Array | None = field(default=None, compare=False)
    # The matrices of a stack share one `n_components`. So a matrix with too few rows gets
    # null components, rather than an error.
    shares_count: bool = False
    # The integer `n_components` replaced None, and means "all components".
    fixed_count: bool = False
    is_complex: bool = False  # if so, d counts real columns, two for each feature
    # How many real columns make one feature, and real components one component.
    parts: int = field(init=False, compare=False)
    # How many real components `n_components` asks for, if it is a count.
    count: int | None = field(init=False, compare=False)
    # The most real components that may be kept. It is infinite if nothing limits them.
    limit: float = field(init=False, compare=False)
    # The number of components depends on the whole spectrum.
    needs_all: bool = field(init=False, compare=False)
    # It is a fraction or "kaiser", which need only the leading variances and the total.
    by_share: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        asked, parts = self.n_components, 1 + self.is_complex
        if self.is_complex and asked in FOR_REAL_NOISE:
            raise ValueError(
                f"Complex data not supported by n_components={asked!r}, which assumes real "
                "noise. Use an integer, a fraction, 'kaiser' or 'rank'."
            )
        count = asked * parts if isinstance(asked, int) else None
        limit = count or (self.max_components or math.inf) * parts
        is_unlimited = asked in (None, "rank") and limit == math.inf
        vars(self).update(
            parts=parts,
            count=count,
            limit=limit,
            needs_all=is_unlimited or asked in FOR_REAL_NOISE,
            by_share=isinstance(asked, float) or asked == "kaiser",
        )

    def most_needed(self, size: int) -> int:
        """Return how many of `size` variances the fit may depend on."""
        return size if self.needs_all else int(min(size, self.limit))

    def counted(self, most: int) -> "Options":
        """Replace an `n_components` of None by a count, if there are `most` in all."""
        k = min(most, self.max_components or most)
        return replace(self, n_components=k, max_components=None, fixed_count=k == most)

    def whole(self, count: float) -> int:
        """Round a count of real components up to at least one whole component."""
        return self.parts * max(1, math.ceil(count / self.parts))

    def dimension(self, d: int) -> int:
        """Return how many of d columns have any weight."""
        if self.feature_weight is None:
            return d
        if len(self.feature_weight) * self.parts != d:
            raise ValueError(
                f"feature_weight has {len(self.feature_weight)} values, but X has "
                f"{d // self.parts} features. Give one for each."
            )
        return d - self.parts * self.feature_weight.count(0.0)

    def feature_roots(self, d: int) -> Array:
        """Return what `feature_weight` multiplies each of d columns by, on the host."""
        if self.feature_weight is None:
            return HOST.ones(d)
        return HOST.xp.sqrt(self.feature_weight).repeat(self.parts)

    @classmethod
    def checked(
        cls,
        n_components: Any,
        center: Any,
        standardize: Any,
        ddof: Any,
        max_components: Any = None,
        **more: Any,
    ) -> "Options":
        asked, most = _n_components(n_components), max_components
        most = None if most is None else count("max_components", most)
        # An integer above the limit asks for as many as there may be, as None does.
        if most and isinstance(asked, int):
            asked, most = (asked, None) if asked <= most else (None, most)
        return cls(
            n_components=asked,
            max_components=most,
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
    # Listing the built-in types first avoids the slow check against `Real`.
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


def axes(value: Any, name: str = "feature_axis") -> int | tuple[int, ...] | None:
    """Read an estimator's `feature_axis` or `stack_axis`, which may name several."""
    if value is None or is_integer(value):
        return None if value is None else int(value)
    if not (isinstance(value, tuple | list) and value and all(map(is_integer, value))):
        raise ValueError(
            f"{name}={value!r} must be None, an integer or a tuple of integers."
        )
    return tuple(map(int, value)) if value[1:] else int(value[0])


def component_indices(value: Any, k: int) -> tuple[int, ...]:
    """Read what `select` is to keep of k components."""
    if library_of(value).is_traced(value):
        raise TypeError(
            "components is traced, but decides the shape of the result. Pass a number, "
            "a slice or a list."
        )
    if hasattr(value, "__dlpack__"):
        value = library_of(value).to_numpy(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_integer(value):
        if not 1 <= value <= k:
            raise ValueError(
                f"Cannot select the first {value} of {k} components. Ask for 1 to {k}, "
                f"or for one component by its index, as [{min(abs(value), k - 1)}]."
            )
        return tuple(range(value))
    listed = range(k)[value] if isinstance(value, slice) else value
    if not isinstance(listed, list | tuple | range):
        raise TypeError(
            f"components={value!r} must be an integer, a slice or a list of indices. For "
            "a fraction of the variance, set n_components; a stream needs no new pass."
        )
    listed = [i.tolist() if hasattr(i, "tolist") else i for i in listed]
    if len(listed) == k and all(isinstance(i, bool) for i in listed):
        listed = [i for i in range(k) if listed[i]]
    if not all(is_integer(i) and -k <= i < k for i in listed):
        raise ValueError(
            f"components={value!r} must hold indices from 0 to {k - 1}, or be a mask of "
            f"length {k}, as the fit has {k} components."
        )
    indices = tuple(int(i) % k for i in listed)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(
            f"components={value!r} must select at least one component, and none twice."
        )
    return indices


def _n_components(value: Any) -> int | float | str | None:
    if value is None or (isinstance(value, str) and value in get_args(Rule)):
        return value
    if (type(value) is int or is_integer(value)) and value >= 1:
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    if library_of(value).is_traced(value):
        raise ValueError(
            "n_components is traced, but decides the shape of the result. Pass a plain "
            "integer, or list it in jit's static_argnames."
        )
    raise ValueError(
        f"n_components={value!r} is impossible. Use None, an integer of at least 1, "
        f"a fraction of variance strictly between 0 and 1, or one of {get_args(Rule)}."
    )


def weights_of(value: Any, *, blanks: bool = False) -> tuple[float, ...]:
    """Read `feature_weight`. With `blanks`, NaN means a weight of zero."""
    w = HOST.asarray(as_array(value, "feature_weight")).ravel()
    w = HOST.xp.where(HOST.xp.isnan(w), 0.0, w) if blanks else w
    most = w.max(initial=0)
    if not (0 < most < math.inf and w.min() >= _NEGATIVE_ROUNDING * most):
        raise ValueError(
            "feature_weight must be finite, not negative, and not all zero. It may be "
            "NaN only with missing='em', for a feature that is missing throughout."
        )
    return tuple(HOST.xp.where(w > _POSITIVE_ROUNDING * most, w, 0.0).tolist())


def product_bits(compute_dtype: Any) -> int | None:
    """Read `compute_dtype`, given as a name or as any library's type."""
    if compute_dtype is None:
        return None
    name = str(getattr(compute_dtype, "__name__", compute_dtype)).rpartition(".")[2]
    return int(one_of("compute_dtype", name, ("float32", "float64"))[-2:])


def seed_from(state: object) -> int:
    """Return a seed for a `random_state`, drawing from it if it is a generator."""
    if state is None:
        return 0
    if isinstance(state, int | HOST.xp.integer) and state >= 0:
        return int(state)
    if isinstance(state, HOST.xp.random.Generator | HOST.xp.random.RandomState):
        return int.from_bytes(state.bytes(4))
    raise ValueError(
        f"random_state={state!r} is not None, an integer of at least 0, or a NumPy "
        "Generator or RandomState."
    )
