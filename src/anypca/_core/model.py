"""The result of a fit."""

import math
from dataclasses import dataclass, field, replace

from .._backends import HOST, Array, ArraySpec, NDArray, spec_of
from .._options import Names
from .components import spans_all_rows
from .eigen import safe_divisor
from .scaling import DROPPED


@dataclass(frozen=True, kw_only=True)
class Span:
    """The kept subspace as ZCA differentiates it, whichever way tied components turn."""

    basis: Array  # (..., k, d); `derivatives.remainder_rows` explains rows of zeros
    coupling: (
        Array  # (..., k, k): the covariance's change in that basis; its value is 0
    )


@dataclass(frozen=True, kw_only=True)
class Axes:
    """What a projection needs of a fit. The arrays may carry gradients."""

    components: Array
    variances: Array
    noise_floor: Array
    mean: Array
    mean_lo: Array
    scale: Array | None
    # (..., 1): 1 where `components.spans_all_rows`; None if no matrix does.
    spans_rows: Array | None
    span: Span | None = None


@dataclass(frozen=True, kw_only=True)
class Discarded:
    """The variances past the kept ones. A stack does not report them."""

    variance: float = 0.0  # their sum
    squares: float = 1.0  # the sum of their squared shares of that
    cubes: float = 1.0  # and of the cubed shares


@dataclass(frozen=True, kw_only=True)
class HostSpectrum:
    """The kept variances and their noise floors, in NumPy's float64."""

    variances: NDArray
    noise_floor: NDArray

    def leading(self, k: int) -> "HostSpectrum":
        variances, noise_floor = self.variances[..., :k], self.noise_floor[..., :k]
        return HostSpectrum(variances=variances, noise_floor=noise_floor)


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A fitted PCA, or a stack of them. It owns its arrays, which share one spec."""

    components: Array  # (..., k, d)
    variances: Array  # (..., k)
    noise_floor: Array  # (..., k): a variance at or below it is rounding noise
    mean: Array  # (..., d)
    mean_lo: Array  # (..., d): the part of the mean that `mean` cannot hold
    # (..., d): what columns are divided by, for standardising and feature weights
    # together. It is `DROPPED` where a weight is zero.
    scale: Array | None
    feature_deviations: Array  # (..., d): standard deviations, after scaling
    totals: NDArray  # (..., 1), on the host: the sum of all d variances
    discarded: Discarded
    weight: float
    ddof: float
    solver: str
    names: Names | None
    # With feature weights: `scale` from standardising alone, or else an empty array.
    unweighted_scale: Array | None = None
    n_dropped: int = 0  # columns of no weight
    absent: Array | None = None  # (d,): 1 for a column that was missing throughout
    n_iter: int = 0  # of EM
    thresholds: Array | None = None  # (k,), of parallel analysis
    # Only what can be derived again from the fields above.
    cache: dict[object, object] = field(default_factory=dict, init=False, repr=False)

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
    def total(self) -> float:
        return float(self.totals.item())

    @property
    def in_use(self) -> Array:
        """1 for each column that has any weight."""
        if not self.n_dropped:
            return self.spec.ones(self.d)
        return self.spec.asarray(self.scale != DROPPED)

    @property
    def standard_deviations(self) -> Array | None:
        if self.unweighted_scale is None:
            return self.scale
        return self.unweighted_scale if self.unweighted_scale.shape[-1] else None

    @property
    def spans_rows(self) -> bool:
        return bool(
            spans_all_rows(
                k=self.k,
                dimension=self.dimension,
                n_samples=self.weight,
                discarded=self.discarded.variance,
            )
        )

    @property
    def axes(self) -> Axes:
        stack = self.variances.shape[:-1]
        return Axes(
            components=self.components,
            variances=self.variances,
            noise_floor=self.noise_floor,
            mean=self.mean,
            mean_lo=self.mean_lo,
            scale=self.scale,
            spans_rows=self.spec.ones(*stack, 1) if self.spans_rows else None,
        )

    @property
    def noise_variance(self) -> float:
        return self.discarded.variance / max(1, self.dimension - self.k)

    @property
    def ratios(self) -> Array:
        float64 = self.spec.factorization
        totals = float64.asarray(safe_divisor(HOST, self.totals))
        return self.spec.asarray(float64.asarray(self.variances) / totals)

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
        float64, count = self.spec.factorization, min(self.k, reference.shape[0])
        xp, v = float64.xp, float64.asarray(self.components)
        shared = v[:count, :]
        dots = xp.sum(xp.where(shared != 0, shared * reference[:count, :], 0.0), axis=1)
        away = xp.concat([dots, float64.zeros(self.k - count)])[:, None] < 0
        return replace(self, components=self.spec.copy(xp.where(away, -v, v)))

    def __getstate__(self) -> dict[str, object]:
        # The cache may hold arrays of a device that the receiver lacks.
        return vars(self) | {"cache": {}}
