"""The result of a fit."""

import math
from dataclasses import dataclass, field, replace

from .._backends import HOST, Array, ArraySpec, NDArray, spec_of
from .._options import Names
from . import pairs
from .components import spans_all_rows
from .eigen import safe_divisor
from .scaling import DROPPED


@dataclass(frozen=True, kw_only=True)
class Span:
    """The kept subspace, for ZCA's derivatives, which ignore rotations within a tie."""

    basis: Array  # (..., k, d); `derivatives.remainder_rows` explains rows of zeros
    # (..., k, k): the change of the covariance in `basis`. It equals zero, and only carries
    # derivatives.
    coupling: Array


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
    squares: float = 1.0  # the sum of (each variance / `variance`)²
    cubes: float = 1.0  # the sum of (each variance / `variance`)³

    def including(self, variances: NDArray) -> "Discarded":
        total = self.variance + float(variances.sum())
        own, shares = self.variance / total, variances / total
        return Discarded(
            variance=total,
            squares=self.squares * own**2 + float((shares**2).sum()),
            cubes=self.cubes * own**3 + float((shares**3).sum()),
        )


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
    """A fitted PCA, or a stack of them. It owns its arrays, which share one spec.

    A complex fit is in the real form of `pairs`, where k, d and every sum are doubled.
    """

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
    # The variance that rounding may give the rows outside the components. It is 0 unless
    # their type is narrower than the model's.
    input_rounding: float = 0.0
    n_iter: int = 0  # the number of EM steps
    thresholds: Array | None = None  # (k,): the thresholds of parallel analysis
    # (2, m), after parallel analysis: the largest discarded variances, and below them
    # their thresholds. Older files lack it.
    first_discarded: Array | None = None
    is_complex: bool = False
    # After `select`: each component's number in the whole fit, unless it is its position.
    selection: tuple[int, ...] = ()
    # A cache: it holds only values that can be computed again from the fields above.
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
    def parts(self) -> int:
        return 1 + self.is_complex

    @property
    def n_components(self) -> int:
        return self.k // self.parts

    @property
    def n_features(self) -> int:
        return self.d // self.parts

    @property
    def titles(self) -> list[str]:
        """What tables and plots call the components."""
        return [f"PC{i + 1}" for i in self.selection or range(self.n_components)]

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
                k=self.n_components,
                dimension=self.dimension // self.parts,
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
        deviations = self.spec.xp.sqrt(self.per_pair(self.variances))
        return self.as_given(self.directions).mT * deviations[..., None, :]

    @property
    def directions(self) -> Array:
        """One row for each component, real or complex."""
        return self.components[..., ::2, :] if self.is_complex else self.components

    def per_pair(self, x: Array) -> Array:
        """Return one value for each complex component or feature, from the real form."""
        return x[..., ::2] if self.is_complex else x

    def as_given(self, rows: Array) -> Array:
        """Return rows as complex numbers if the data was complex."""
        return spec_of(rows).as_complex(rows) if self.is_complex else rows

    @property
    def shares(self) -> Array:
        """The explained variance ratio of each component, real or complex."""
        return self.per_pair(self.ratios) * self.parts

    def blanked(self, x: Array) -> Array:
        """Put NaN in the columns that were missing throughout."""
        if self.absent is None:
            return x
        spec = spec_of(x)
        return spec.xp.where(spec.asarray(self.absent) > 0, math.nan, x)

    def aligned(self, reference: Array) -> "Model":
        """Give each component the sign or phase closest to its row of `reference`."""
        float64 = self.spec.factorization
        xp, count = float64.xp, min(self.n_components, reference.shape[0])
        v = self.as_given(float64.copy(self.directions))
        shared, reference = v[:count, :], self.as_given(reference[:count, :])
        products = xp.where(shared != 0, xp.conj(shared) * reference, 0.0)
        dots = xp.sum(products, axis=1, keepdims=True)
        turns = xp.where(xp.abs(dots) > 0, dots / xp.abs(dots), 1.0)
        v = v * xp.concat([turns, xp.ones_like(v[:, :1])])[: v.shape[0], :]
        if self.is_complex:
            v = pairs.with_rotations(float64, float64.as_real(v))
        return replace(self, components=self.spec.copy(v))

    def __getstate__(self) -> dict[str, object]:
        # The cache may hold arrays of a device that the receiver lacks.
        return vars(self) | {"cache": {}}
