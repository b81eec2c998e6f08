"""The affine maps that a model stands for."""

from collections.abc import Sequence
from typing import NamedTuple

from .._backends import Array, ArraySpec
from .._options import Whitening
from .model import Model
from .scaling import split
from .spectrum import nonzero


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
    if model.scale is None:
        return matrix
    return matrix / spec.asarray(model.scale)[..., None]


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
    shift, lost = split(shift_in, mean, lost) if shift_in else (None, mean + lost)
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
    back = Affine(None, matrix, spec.asarray(model.mean) + spec.asarray(model.mean_lo))
    return [Affine(None, components.mT, None)] * (whitening.kind == "zca") + [back]
