"""The model that fills gaps: a mean, some factors, and a noise variance for each column.

It is fitted to standardised columns, so rescaling a column rescales only its own fills.
"""

from dataclasses import dataclass

from ..._backends import Array, ArraySpec, spec_of
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor, squared_svd
from ..._core.ppca import Factors


@dataclass(frozen=True, kw_only=True)
class Frame:
    """The units in which columns are modelled: `(x - shift) / deviations`, in float64."""

    shift: Array  # rounded to the type of the sums
    deviations: Array
    used: Array  # 0 for a column that has no part in the model, and 1 for the others
    least_noise: float  # so that a column that others determine still has some


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """In the units of its frame, the covariance is `loadings @ loadings.mT` plus noises."""

    frame: Frame
    loadings: Array  # (d, q)
    offset: Array  # the mean
    noises: Array
    # Times these, the columns have equal noise and a total variance of 1, as `ppca` needs.
    weights: Array
    noise: float

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.offset)

    @property
    def q(self) -> int:
        return int(self.loadings.shape[1])

    @property
    def gains(self) -> Array:
        """What takes centred columns to the units of `factors`; 0 for one not used."""
        return self.weights / self.frame.deviations

    def centring(self, spec: ArraySpec) -> Centring:
        centring = Centring(shift=self.frame.shift, inv_scale=self.gains)
        return centring.converted(spec.asarray)

    def factors(self, spec: ArraySpec) -> Factors:
        return Factors(
            loadings=spec.asarray(self.loadings * self.weights[:, None]),
            offset=spec.asarray(self.offset * self.weights),
            noise=self.noise,
        )


def gaussian_of(
    frame: Frame, loadings: Array, offset: Array, noises: Array
) -> Gaussian:
    """Take loadings of any rotation."""
    float64, used = spec_of(offset), frame.used
    xp = float64.xp
    noises = xp.where(used > 0, xp.maximum(noises, frame.least_noise), 1.0)
    white = loadings * (used / xp.sqrt(noises))[:, None]
    eigen = squared_svd(float64, white.mT, sharpen=False)
    total = float(xp.sum(eigen.values) + xp.sum(used)) or 1.0
    return Gaussian(
        frame=frame,
        loadings=eigen.vectors.mT * eigen.values**0.5 * (used * noises**0.5)[:, None],
        offset=offset * used,
        noises=noises,
        weights=used / xp.sqrt(noises * total),
        noise=1 / total,
    )


def independent(frame: Frame) -> Gaussian:
    """Return the model whose columns say nothing of each other."""
    float64, d = spec_of(frame.shift), frame.shift.shape[0]
    return gaussian_of(frame, float64.zeros(d, 1), float64.zeros(d), float64.ones(d))


def packed(gaussian: Gaussian, mean: Array) -> Array:
    """Return the model about this mean as `Model.filler` holds it."""
    frame, xp = gaussian.frame, gaussian.spec.xp
    rows = xp.concat([xp.sqrt(gaussian.noises)[None, :], gaussian.loadings.mT])
    return xp.concat([mean[None, :], rows * frame.deviations * frame.used])


def unpacked(filler: Array, spec: ArraySpec, least_noise: float) -> Gaussian:
    """Undo `packed`, for rows whose sums are made in `spec`."""
    float64 = spec_of(filler)
    xp, mean, rows = float64.xp, filler[0, :], filler[1:, :]
    sizes = safe_divisor(float64, xp.max(xp.abs(rows), axis=0))
    lengths = sizes * xp.linalg.vector_norm(rows / sizes, axis=0)
    frame = Frame(
        shift=float64.asarray(spec.asarray(mean)),
        deviations=safe_divisor(float64, lengths),
        used=float64.asarray(lengths > 0),
        least_noise=least_noise,
    )
    rows, offset = rows / frame.deviations, (mean - frame.shift) / frame.deviations
    return gaussian_of(frame, rows[1:, :].mT, offset, rows[0, :] ** 2)
