"""`Model`: the result of a fit, which is its `Axes` and its statistics."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, TypeAlias

from .._backends import HOST, Array, ArraySpec, NDArray, highest, lazy, lowest, spec_of
from .._core import pairs
from .._core.eigen import safe_divisor
from .._errors import out_of_range
from .._moments.scaling import DROPPED
from .._options import Names
from .axes import Axes, Fitted

# A float. In a stack it may also be a host array of shape (..., 1), with one for each fit.
PerFit: TypeAlias = Any
ON_HOST = "totals", "weight", "effective", "input_rounding"


def per_fit(x: NDArray) -> PerFit:
    return x.item() if x.ndim == 1 else x


def per_fit_in(spec: ArraySpec, x: PerFit) -> Array:
    """Return a number for each fit in a form that meets arrays of `spec`."""
    x = HOST.xp.asarray(x)
    return x.item() if x.size == 1 else spec.copy(x)


@dataclass(frozen=True, kw_only=True)
class Discarded:
    """The variances past the kept ones."""

    variance: PerFit = 0.0  # their sum
    squares: PerFit = 1.0  # the sum of (each variance / `variance`)²
    cubes: PerFit = 1.0  # the sum of (each variance / `variance`)³

    def including(self, variances: NDArray) -> "Discarded":
        total = self.variance + HOST.row_sum(variances)
        divisor = safe_divisor(HOST, total)
        own, shares = (self.variance + (total == 0)) / divisor, variances / divisor
        return Discarded(
            variance=per_fit(total),
            squares=per_fit(self.squares * own**2 + HOST.row_sum(shares**2)),
            cubes=per_fit(self.cubes * own**3 + HOST.row_sum(shares**3)),
        )


@dataclass(frozen=True, kw_only=True)
class HostSpectrum:
    """The kept variances and their noise floors, in NumPy's float64."""

    variances: NDArray
    noise_floor: NDArray

    def check_range(self, spec: ArraySpec) -> None:
        """Raise unless the float type of `spec` can hold the variances."""
        most, least = highest(self.variances), lowest(self.variances)
        if spec.tiny <= least and most <= spec.huge:
            return
        if not variances_fit(spec, self.variances, self.noise_floor).all():
            what = f"The variances, from {most:.3g} down to {least:.3g},"
            raise out_of_range(what, f"float{spec.bits}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Model(Axes):
    """A fitted PCA, or a stack of them. It owns its arrays."""

    feature_deviations: Array  # (..., d): standard deviations, after scaling
    totals: NDArray  # (..., 1), on the host: the sum of all d variances
    discarded: Discarded
    weight: PerFit
    # The effective sample size, or 0 if an older file does not show it.
    effective: PerFit
    ddof: float
    solver: str
    names: Names | None
    # With feature weights: `scale` from standardising alone, or else an empty array.
    unweighted_scale: Array | None = None
    n_dropped: int = 0  # columns of no weight
    absent: Array | None = None  # (d,): 1 for a column that was missing throughout
    # (2 + q, d), after EM: the model that fills gaps. Its rows are the mean, the standard
    # deviations of the noise and the factors' loadings, in the units of the data.
    filler: Array | None = None
    # (2, d), with `center=False`: the mean that was left in, and the standard deviations
    # about it, both after scaling. Older files lack them.
    remaining_moments: Array | None = None
    # The variance that rounding may give the rows outside the components. It is 0 unless
    # their type is narrower than the model's.
    input_rounding: PerFit = 0.0
    n_iter: int = 0  # the number of EM steps
    thresholds: Array | None = None  # (k,): the thresholds of parallel analysis
    # (2, m), after parallel analysis: the largest discarded variances, and below them
    # their thresholds. Older files lack it.
    first_discarded: Array | None = None
    # After `select`: each component's number in the whole fit, unless it is its position.
    selection: tuple[int, ...] = ()
    data_ndim: int = 0  # for an estimator's stack: how many axes its data had
    is_lasting: ClassVar[bool] = True

    @lazy
    def spectrum(self) -> HostSpectrum:
        """The variances and their floors, read from the device at most once."""
        variances, floor = HOST.asarray(self.variances), HOST.asarray(self.noise_floor)
        return HostSpectrum(variances=variances, noise_floor=floor)

    @property
    def titles(self) -> list[str]:
        """What tables and plots call the components."""
        return [f"PC{i + 1}" for i in self.selection or range(self.n_components)]

    @property
    def may_be_padded(self) -> bool:
        """One part of a stack keeps its padding, until it is unstacked."""
        return bool(self.stack or self.data_ndim)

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
    def noise_variance(self) -> PerFit:
        others = HOST.xp.maximum(1, self.dimension - self.counts)
        return per_fit(self.discarded.variance / others)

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

    def arrays(self) -> dict[str, Array]:
        return {name: x for name, x in super().arrays().items() if name not in ON_HOST}

    def spreads(self, spec: ArraySpec) -> Array:
        return spec.asarray(self.feature_deviations)

    def to(self, spec: ArraySpec) -> Self:
        self.spectrum.check_range(spec)
        return super().to(spec)

    def selected(self, indices: tuple[int, ...]) -> Self:
        """Keep some components, and count the others as discarded."""
        np, spectrum, discarded = HOST.xp, self.spectrum, self.discarded
        selection = tuple(self.selection[i] if self.selection else i for i in indices)
        kept = pairs.both_parts(indices) if self.is_complex else indices
        variances = np.delete(spectrum.variances, kept, axis=-1)
        floor = np.delete(spectrum.noise_floor, kept, axis=-1)
        # As in a fit, discarded variance that is only rounding error counts as zero.
        is_real = (discarded.variance > 0) | (HOST.row_sum(variances > floor) > 0)
        discarded = discarded.including(variances * is_real)
        model = super().selected(indices)
        arrays = model.arrays()
        if self.first_discarded is not None:
            thresholds = np.delete(HOST.asarray(self.thresholds), kept, axis=-1)
            dropped = np.stack([variances, thresholds], axis=-2)
            rest = np.concat([dropped, HOST.asarray(self.first_discarded)], axis=-1)
            order = np.argsort(-rest[..., :1, :], stable=True)
            arrays["first_discarded"] = np.take_along_axis(rest, order, axis=-1)
        return model.with_arrays(
            {name: self.spec.copy(x) for name, x in arrays.items()},
            discarded=discarded,
            selection=() if selection == tuple(range(len(indices))) else selection,
            input_rounding=per_fit(
                self.input_rounding + (self.input_rounding > 0) * HOST.row_sum(floor)
            ),
        )


def variances_fit(spec: ArraySpec, variances: Array, noise_floor: Array) -> Array:
    """Say which variances a type can hold. One that is only noise may underflow."""
    underflows = (variances > noise_floor) & (variances < spec.tiny)
    return (variances <= spec.huge) & ~underflows


def fitted_of(model: Model) -> Fitted:
    """Return a model's axes and ratios, which share its arrays."""
    shared = {
        each.name: getattr(model, each.name) for each in fields(Axes) if each.init
    }
    return Fitted(**shared, ratios=model.ratios)
