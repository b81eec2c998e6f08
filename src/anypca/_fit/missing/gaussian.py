"""What EM improves: a fitted model, in the units and the form that an E-step needs."""

import math
from dataclasses import dataclass, replace

from ..._backends import HOST, Array, ArraySpec, spec_of
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor, squared_svd
from ..._core.ppca import LEAST_NOISE, Factors
from ..._model.model import Model

_WANDERING = 16


@dataclass(frozen=True, kw_only=True)
class Frame:
    """What stays fixed while EM runs."""

    shift: Array  # the observed means, rounded to the type of the sums
    used: Array  # 0 for a column that has no part in the fit, and 1 for the others
    unit: float  # rows are divided by this too, which keeps every square in range
    bits: int  # of the sums


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """The distribution of the rows `(x - frame.shift) * gains`, in float64 arrays."""

    frame: Frame
    gains: Array
    offset: Array  # the mean
    vectors: Array  # (q, d), orthonormal
    excess: Array  # (q,): the variances along `vectors`, minus the noise
    noise: float

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.gains)

    @property
    def loadings(self) -> Array:
        return self.vectors.mT * self.excess**0.5

    def centring(self, spec: ArraySpec) -> Centring:
        centring = Centring(shift=self.frame.shift, inv_scale=self.gains)
        return centring.converted(spec.asarray)

    def factors(self, spec: ArraySpec) -> Factors:
        loadings, offset = spec.asarray(self.loadings), spec.asarray(self.offset)
        return Factors(loadings=loadings, offset=offset, noise=self.noise)

    def with_factors(self, factors: Factors) -> "Gaussian":
        """Take factors whose loadings need not be orthogonal."""
        eigen = squared_svd(self.spec, factors.loadings.mT, sharpen=False)
        return replace(
            self,
            offset=factors.offset,
            vectors=eigen.vectors,
            excess=eigen.values,
            noise=max(factors.noise, LEAST_NOISE[self.frame.bits]),
        )


def of_model(model: Model, frame: Frame, *, ddof: bool = False) -> Gaussian:
    """Return the model's Gaussian; without `ddof`, the one whose variances divide by n."""
    float64, d = spec_of(frame.shift), model.dimension
    # d - 1 factors and the noise can already represent any covariance.
    q = max(1, min(model.k, d - 1))
    share = (1.0 if ddof else 1 - model.ddof / model.weight) / frame.unit / frame.unit
    spectrum = model.spectrum
    variances = spectrum.variances * share
    noise = model.noise_variance * share if model.k < d else float(variances[-1])
    # With no noise at all, rounding error in the loadings would be mistaken for signal.
    noise = noise or float(spectrum.noise_floor[-1]) * share
    gains = frame.used / frame.unit
    if model.scale is not None:
        gains = gains / float64.asarray(model.scale)
    mean = float64.asarray(model.mean) - frame.shift + float64.asarray(model.mean_lo)
    return Gaussian(
        frame=frame,
        gains=gains,
        offset=mean * gains,
        vectors=float64.asarray(model.components[:q, :]),
        excess=float64.asarray(HOST.xp.maximum(variances[:q] - noise, 0.0)),
        noise=max(noise, LEAST_NOISE[frame.bits]),
    )


def change(before: Gaussian, after: Gaussian, floors: Array, tol: float) -> float:
    """Return how far a step has moved the Gaussian, relative to each component's size.

    `floors` are the rounding errors of the variances, and a move of that size counts as
    `tol`. The last floor is also used for the noise. If all components are kept, the last
    variance is the noise, so that floor is the noise's own.
    """
    float64 = after.spec
    xp, q = float64.xp, after.vectors.shape[0]
    variances, noise = after.excess + after.noise, after.noise * float64.ones(1)
    # A variance that is nearly all rounding error wanders by several times its floor.
    levels = variances if floors.shape[0] == q else xp.concat([variances, noise])
    floors = xp.where(levels <= _WANDERING * floors, _WANDERING * floors, floors)
    sizes = variances + floors[:q] / tol

    # How far the earlier covariance is from having the later eigenpairs.
    growth = safe_divisor(float64, after.gains) / safe_divisor(float64, before.gains)
    loadings = before.loadings * growth[:, None]
    along = after.vectors @ loadings
    inside = along @ along.mT + (before.noise - variances) * float64.eye(q)
    outside = along @ (loadings.mT - along.mT @ after.vectors)
    squares = xp.sum(inside**2 / sizes, axis=1) / sizes
    squares += xp.sum((outside / sizes[:, None]) ** 2, axis=1)

    # On noise-free data the noise estimate shrinks by a fixed fraction at every step, so
    # its change is not measured against the noise alone.
    noise_size = after.noise + tol * variances[-1:] + floors[-1:] / tol
    of_noise = abs(after.noise - before.noise) / noise_size
    of_scale = xp.abs(growth - 1)
    largest = float(xp.max(xp.concat([squares**0.5, of_noise, of_scale])))
    return largest if math.isfinite(largest) else math.inf
