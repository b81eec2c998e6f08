"""The result of a fit, and the affine maps that it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, spec_of
from .._options import Names, Whitening
from .scaling import split
from .spectrum import nonzero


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
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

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
    def noise_variance(self) -> float:
        return self.residual_variance / max(1, self.d - self.k)

    @property
    def ratios(self) -> Array:
        wide = self.spec.factorization
        total = nonzero(wide, wide.ones(1) * self.total)
        return self.spec.asarray(wide.asarray(self.variances) / total)

    @property
    def loadings(self) -> Array:
        return self.components.mT * self.spec.xp.sqrt(self.variances)[..., None, :]

    def __reduce__(self) -> tuple[Any, ...]:
        # The cache may hold arrays of a device that the receiver lacks.
        return Model, tuple(getattr(self, f.name) for f in fields(self) if f.init)


class Affine(NamedTuple):
    """The map (x - shift) @ matrix + bias."""

    shift: Array | None
    matrix: Array
    bias: Array | None


def fold(steps: Sequence[Affine]) -> Affine:
    """Return one map that equals several; only the first may have a shift."""
    shift, matrix, bias = steps[0]
    for step in steps[1:]:
        matrix = matrix @ step.matrix
        bias = step.bias if bias is None else bias @ step.matrix
    return Affine(shift, matrix, bias)


def rounded(spec: ArraySpec, step: Affine) -> Affine:
    return Affine(*(None if part is None else spec.copy(part) for part in step))


def whitening_gain(spec: ArraySpec, model: Model, eps: float) -> Array:
    """Return 1 / deviation, or 0 where that would only amplify rounding."""
    xp, variances = spec.xp, spec.asarray(model.variances) + eps
    gain = 1 / xp.sqrt(nonzero(spec, variances))
    return xp.where(variances > spec.asarray(model.noise_floor), gain, 0.0)


def forward_matrix(spec: ArraySpec, model: Model, whitening: Whitening) -> Array:
    """Return the d × k matrix from centred rows to scores, with scale and whitening."""
    matrix = spec.asarray(model.components).mT
    if whitening.kind:
        matrix = matrix * whitening_gain(spec, model, whitening.eps)[..., None, :]
    return (
        matrix if model.scale is None else matrix / spec.asarray(model.scale)[..., None]
    )


def mean_is_small(spec: ArraySpec, model: Model, matrix: Array) -> Array:
    """Say whether the mean can move past the product, which saves a sweep."""
    xp, spread = spec.xp, spec.asarray(model.feature_deviations)
    if model.scale is not None:
        spread = spread * spec.asarray(model.scale)
    excess = xp.abs(spec.asarray(model.mean)) - 4 * spread
    return xp.all(excess[..., None, :] @ xp.abs(matrix) <= 0)


def forward_steps(
    spec: ArraySpec,
    model: Model,
    whitening: Whitening,
    matrix: Array,
    shift_in: ArraySpec | None,
) -> list[Affine]:
    """Return the maps from rows to scores; the shift, if any, is exact in `shift_in`."""
    mean, lost = spec.asarray(model.mean), spec.asarray(model.mean_lo)
    shift, lost = (
        (None, mean + lost) if shift_in is None else split(shift_in, mean, lost)
    )
    bias = -(spec.asarray(lost)[..., None, :] @ matrix)
    steps = [Affine(shift, matrix, bias if matrix.ndim > 2 else bias[0, :])]
    if whitening.kind == "zca":
        steps.append(Affine(None, spec.asarray(model.components), None))
    return steps


def inverse_steps(spec: ArraySpec, model: Model, whitening: Whitening) -> list[Affine]:
    """Return the maps from scores back to rows."""
    matrix = components = spec.asarray(model.components)
    if whitening.kind:
        variances = spec.asarray(model.variances) + whitening.eps
        matrix = matrix * spec.xp.sqrt(variances)[..., None]
    if model.scale is not None:
        matrix = matrix * spec.asarray(model.scale)[..., None, :]
    steps = [
        Affine(None, matrix, spec.asarray(model.mean) + spec.asarray(model.mean_lo))
    ]
    return (
        [Affine(None, components.mT, None), *steps]
        if whitening.kind == "zca"
        else steps
    )
