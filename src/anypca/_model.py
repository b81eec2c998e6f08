"""The result of a fit: truncated, signed and frozen."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ._backend import Array, Place, place_of, to_host
from ._linalg import orthonormal, signs
from ._rows import Names
from ._scaling import split
from ._solvers import Problem, Spectrum
from ._validation import out_of_range


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted PCA. It owns its arrays, which share one place."""

    components: Array  # (k, d)
    variances: Array  # (k,)
    floors: Array  # (k,): a variance at or below its floor is rounding noise
    mean: Array  # (d,)
    mean_tail: Array  # (d,): what rounding took from the mean
    scale: Array | None  # (d,)
    feature_deviations: Array  # (d,), after scaling
    total: float  # of all d variances
    leftover: float  # of the discarded ones
    leftover_squares: float  # the sum of their squared shares of `leftover`
    leftover_cubes: float  # and of the cubed ones
    weight: float
    ddof: float
    solver: str
    names: Names | None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def place(self) -> Place:
        return place_of(self.components)

    @property
    def k(self) -> int:
        return int(self.components.shape[0])

    @property
    def d(self) -> int:
        return int(self.components.shape[1])

    @property
    def noise_variance(self) -> float:
        return self.leftover / max(1, self.d - self.k)

    @property
    def ratios(self) -> Array:
        return self.place.put(self.place.wide.put(self.variances) / (self.total or 1.0))

    @property
    def loadings(self) -> Array:
        return self.components.T * self.place.xp.sqrt(self.variances)

    def parts(self) -> dict[str, Any]:
        """Return what the constructor takes."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.init}

    def __reduce__(self) -> tuple[Any, ...]:
        # The cache may hold arrays of a device that the receiver lacks.
        return Model, tuple(self.parts().values())

    def to(self, place: Place) -> "Model":
        """Return a copy on another library or device, as precise as that allows."""
        place = place.with_bits(self.place.bits)
        _check_range(place, to_host(self.variances), to_host(self.floors))
        mean, tail = split(place, to_host(self.mean), to_host(self.mean_tail))
        moved = {
            name: place.own(array)
            for name in ARRAYS
            if (array := getattr(self, name)) is not None
        }
        return replace(self, **moved | {"mean": mean, "mean_tail": tail})


ARRAYS = (
    "components", "variances", "floors", "mean", "mean_tail", "scale",
    "feature_deviations",
)  # fmt: skip


def build(problem: Problem, spectrum: Spectrum, names: Names | None) -> Model:
    """Settle, once for all solvers, how many components to keep and their signs."""
    scaling, moments, home = problem.scaling, problem.moments, problem.home
    wide, xp = problem.wide, problem.wide.xp
    # Weights can make k larger than the number of rows, and so of pairs found.
    found = max(spectrum.errors.shape[0], problem.rule.known or 0)
    vectors, errors = (
        _padded(wide, spectrum.vectors, found),
        _padded(wide, spectrum.errors, found),
    )
    values = _padded(wide, spectrum.values, found)
    spread = to_host(values)
    real = min(scaling.rank, int((spread > float(xp.min(spectrum.errors))).sum()))
    if real < found:
        values = _padded(wide, values[:real], values.shape[0])
    if real < found or spectrum.rough:
        vectors = orthonormal(wide, vectors, wide.arange(found) >= real)
    floors = errors + _rounding(problem, vectors)
    spread, noise = to_host(values), to_host(floors)
    k = problem.rule.kept(spread[:found], noise)
    _check_range(home, spread[:k], noise[:k])

    vectors = vectors[:k, :]
    mean, mean_tail = split(home, scaling.origin, scaling.offset)
    scale = None if scaling.scale is None else home.own(scaling.scale)
    if scale is not None and not home.xp.all(
        home.xp.isfinite(scale) & (scale >= home.tiny)
    ):
        raise out_of_range("The standard deviations", f"float{home.bits}")
    leftover, squares, cubes = _leftover(problem, spectrum, vectors)
    return Model(
        components=home.own(vectors * signs(vectors, values, home.bits)),
        variances=home.own(values[:k]),
        floors=home.own(noise[:k].clip(max=home.huge)),
        mean=mean,
        mean_tail=mean_tail,
        scale=scale,
        feature_deviations=home.own(xp.sqrt(scaling.variances)),
        total=scaling.total,
        leftover=leftover,
        leftover_squares=squares,
        leftover_cubes=cubes,
        weight=moments.weight,
        ddof=problem.options.ddof,
        solver=spectrum.solver,
        names=names,
    )


def input_rounding(
    vectors: Array, variances: Array, mean: Array, n: int, eps: float
) -> Array:
    """Return the variance that rounding the input alone could give each direction."""
    each = (8 * eps) ** 2 * variances + (0.5 * eps * mean) ** 2
    # The largest variance of pure noise exceeds its average by this factor.
    edge = (1 + math.sqrt(vectors.shape[-1] / n)) ** 2
    return edge * (vectors**2 @ each[..., None])[..., 0]


def _rounding(problem: Problem, vectors: Array) -> Array:
    scaling, n = problem.scaling, problem.moments.live
    mean = scaling.origin * scaling.gain
    return input_rounding(vectors, scaling.variances, mean, n, problem.home.eps)


def _padded(wide: Place, x: Array, length: int) -> Array:
    short = length - x.shape[0]
    return wide.xp.concat([x, wide.zeros(short, *x.shape[1:])]) if short > 0 else x


def _check_range(place: Place, values: Array, floors: Array) -> None:
    if values[0] > place.huge or ((values > floors) & (values < place.tiny)).any():
        what = f"The variances, from {values[0]:.3g} down to {values[-1]:.3g},"
        raise out_of_range(what, f"float{place.bits}")


def _leftover(
    problem: Problem, spectrum: Spectrum, kept: Array
) -> tuple[float, float, float]:
    """Return the sum of the discarded variances, and of their squared and cubed shares."""
    xp, total, k = problem.wide.xp, problem.scaling.total, kept.shape[0]
    found, unfound = problem.leftover(spectrum, k)
    # How much of each feature lies outside the kept subspace.
    outside = xp.sqrt(xp.abs(1 - xp.sum(kept * kept, axis=0)))
    leftover, unfound = found + unfound, max(0.0, unfound)
    if leftover <= spectrum.blur + float(_rounding(problem, outside)):
        return 0.0, 1.0, 1.0
    rest = to_host(spectrum.values)[k:].clip(min=0)
    shares, mass = rest / leftover, unfound / leftover
    # The variances not found are taken to be equal, each with this share.
    each = 0.0
    if unfound and spectrum.unseen:
        each = min(max(0.0, spectrum.unseen) * total / leftover * total / unfound, mass)
    squares, cubes = (float((shares**p).sum()) + mass * each ** (p - 1) for p in (2, 3))
    return leftover, squares, cubes
