"""The result of a fit."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, spec_of
from .._options import Names
from .scaling import DROPPED
from .spectrum import nonzero


class Axes(NamedTuple):
    """What a projection needs of a `Model`, perhaps with gradients."""

    components: Array
    variances: Array
    noise_floor: Array
    mean: Array
    mean_lo: Array
    scale: Array | None
    complete: bool
    # For ZCA's derivatives: the components as a span, and the covariance's change on it.
    smooth: tuple[Array, Array] | None


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted PCA, or a stack of them. It owns its arrays, which share one spec."""

    components: Array  # (..., k, d)
    variances: Array  # (..., k)
    noise_floor: Array  # (..., k): a variance at or below it is rounding noise
    mean: Array  # (..., d)
    mean_lo: Array  # (..., d): what rounding took from the mean
    scale: Array | None  # (..., d)
    feature_deviations: Array  # (..., d), after scaling
    total: Any  # of all d variances: a float, or (..., 1) in float64 for a stack
    residual_variance: float  # the sum of the discarded ones; a stack has none
    residual_squares: float  # the sum of their squared shares of that
    residual_cubes: float  # and of the cubed ones
    weight: float
    ddof: float
    solver: str
    names: Names | None
    # With feature weights, `scale` holds them too, and is `DROPPED` where one is zero.
    deviations: Array | None = None  # then (d,) from standardising alone, or else empty
    n_dropped: int = 0
    absent: Array | None = None  # (d,): 1 for a column that was missing throughout
    n_iter: int = 0  # of EM
    thresholds: Array | None = None  # (k,), of parallel analysis
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    smooth = None

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.components)

    @property
    def k(self) -> int:
        return int(self.components.shape[-2])

    @property
    def d(self) -> int:
        return int(self.components.shape[-1])

    @property
    def dimension(self) -> int:
        return self.d - self.n_dropped

    @property
    def in_use(self) -> Array:
        """1 for each column that has any weight."""
        if not self.n_dropped:
            return self.spec.ones(self.d)
        return self.spec.asarray(self.scale != DROPPED)

    @property
    def standard_deviations(self) -> Array | None:
        if self.deviations is None:
            return self.scale
        return self.deviations if self.deviations.shape[0] else None

    @property
    def complete(self) -> bool:
        """Say whether all components were asked for, yet there are fewer than d."""
        few = int(self.weight) <= self.k < self.dimension
        return few and not self.residual_variance

    @property
    def noise_variance(self) -> float:
        return self.residual_variance / max(1, self.dimension - self.k)

    @property
    def ratios(self) -> Array:
        wide = self.spec.factorization
        total = nonzero(wide, wide.ones(1) * self.total)
        return self.spec.asarray(wide.asarray(self.variances) / total)

    @property
    def loadings(self) -> Array:
        return self.components.mT * self.spec.xp.sqrt(self.variances)[..., None, :]

    def blanked(self, x: Array) -> Array:
        """Put NaN in the columns that were missing throughout."""
        if self.absent is None:
            return x
        spec = spec_of(x)
        return spec.xp.where(spec.asarray(self.absent) > 0, math.nan, x)

    def aligned(self, reference: Array) -> "Model":
        """Flip each component that points away from its row of a float64 reference."""
        wide, count = self.spec.factorization, min(self.k, reference.shape[0])
        xp, v = wide.xp, wide.asarray(self.components)
        shared = v[:count, :]
        dots = xp.sum(xp.where(shared != 0, shared * reference[:count, :], 0.0), axis=1)
        away = xp.concat([dots, wide.zeros(self.k - count)])[:, None] < 0
        return replace(self, components=self.spec.copy(xp.where(away, -v, v)))

    def __reduce__(self) -> tuple[Any, ...]:
        # The cache may hold arrays of a device that the receiver lacks.
        return Model, tuple(getattr(self, f.name) for f in fields(self) if f.init)
