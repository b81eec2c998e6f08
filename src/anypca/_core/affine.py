"""The affine maps that a fit stands for: to scores, back to rows, and to residuals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, Buffer
from .._options import Whitening
from .derivatives import change_in_power
from .model import Axes, Model
from .pca import Centring, centre, project
from .scaling import split
from .spectrum import nonzero

Fit = Model | Axes


class Affine(NamedTuple):
    """The map (x - shift) @ matrix + bias."""

    shift: Array  # or None
    matrix: Array
    bias: Array | None
    skip: Array | None = None  # a last step adds the first's shifted input times this


def apply(
    spec: Any,
    steps: Sequence[Affine],
    x: Array,
    buffer: Buffer | None = None,
    out: Array = None,
) -> Array:
    """Return rows after some maps, of which only the first may have a shift."""
    shift, last = steps[0].shift, steps[-1]
    y = z = x if shift is None else centre(spec, x, Centring(shift), buffer)
    for step in steps[:-1]:
        y = project(spec, y, step.matrix, step.bias)
    y = project(spec, y, last.matrix, last.bias, out)
    return y if last.skip is None else y + z * last.skip


def fold(spec: ArraySpec, steps: Sequence[Affine]) -> Affine:
    """Return one map that equals several."""
    shift, matrix, bias, _ = steps[0]
    for step in steps[1:]:
        matrix = matrix @ step.matrix
        bias = step.bias if bias is None else project(spec, bias, *step[1:3])
    if steps[-1].skip is not None:
        matrix = matrix + spec.eye(matrix.shape[-1]) * steps[-1].skip
    return Affine(shift, matrix, bias)


def gain(spec: ArraySpec, fit: Fit, eps: float, power: float) -> Array:
    """Return (variance + eps)^-power, or 0 where that would only amplify rounding."""
    variances = spec.asarray(fit.variances) + eps
    real = variances > spec.asarray(fit.noise_floor) if power > 0 else variances > 0
    return spec.xp.where(real, nonzero(spec, variances) ** -power, float(not power))


def steps(
    spec: ArraySpec, fit: Fit, whitening: Whitening, way: str, rows: ArraySpec
) -> list[Affine]:
    """Return the maps "forward", "inverse" or to the "residual", for data in `rows`."""
    if way == "forward":
        return forward(spec, fit, whitening, rows)
    if way == "inverse":
        return _inverse(spec, fit, whitening)
    return _residual(spec, fit, rows)


def converted(convert: Callable[[Array], Array], step: Affine) -> Affine:
    return Affine._make(None if part is None else convert(part) for part in step)


def forward(
    spec: ArraySpec, fit: Fit, whitening: Whitening, shift_in: ArraySpec | None
) -> list[Affine]:
    """Return the maps from rows to scores; the shift, if any, is exact in `shift_in`."""
    rows, basis, null = _whitened(spec, fit, whitening, whitening.power)
    unit = None if fit.scale is None else spec.asarray(fit.scale)[..., None, :]
    matrix = rows.mT if unit is None else (rows / unit).mT
    first, lost = _centred(spec, fit, matrix, shift_in)
    if whitening.kind != "zca":
        return [first]
    if not null:
        return [first, Affine(None, basis, None)]
    skip = spec.ones(1) * null if unit is None else null / unit
    return [first, Affine(None, basis, _row(-lost * skip), skip)]


def _inverse(spec: ArraySpec, fit: Fit, whitening: Whitening) -> list[Affine]:
    """Return the maps from scores back to rows."""
    rows, basis, null = _whitened(spec, fit, whitening, -whitening.power)
    unit = spec.ones(1) if fit.scale is None else spec.asarray(fit.scale)[..., None, :]
    mean = (spec.asarray(fit.mean) + spec.asarray(fit.mean_lo))[..., None, :]
    back = Affine(None, rows * unit, _row(mean), unit * null if null else None)
    return [Affine(None, basis.mT, None), back] if whitening.kind == "zca" else [back]


def _residual(spec: ArraySpec, fit: Fit, shift_in: ArraySpec) -> list[Affine]:
    """Return the maps from rows to what their reconstruction leaves out."""
    v = spec.asarray(fit.components)
    unit = spec.ones(1) if fit.scale is None else spec.asarray(fit.scale)[..., None, :]
    first, lost = _centred(spec, fit, (v / unit).mT, shift_in)
    return [first, Affine(None, -v * unit, _row(-lost), spec.ones(1))]


def parts(z: Array, components: Array, inv_deviations: Array) -> tuple[Array, ...]:
    """Return the scores of scaled rows, the whitened scores, and the residuals."""
    scores = z @ components.T
    # Subtracting squared lengths would cancel for rows near the subspace.
    return scores, scores * inv_deviations, z - scores @ components


def mean_is_small(spec: ArraySpec, model: Model, matrix: Array) -> Array:
    """Say whether the mean can move past the product, which saves a sweep."""
    xp, spread = spec.xp, spec.asarray(model.feature_deviations)
    if model.scale is not None:
        spread = spread * spec.asarray(model.scale)
    excess = xp.abs(spec.asarray(model.mean)) - 4 * spread
    return xp.all(excess[..., None, :] @ xp.abs(matrix) <= 0)


def _whitened(
    spec: ArraySpec, fit: Fit, whitening: Whitening, power: float
) -> tuple[Array, Array, float]:
    """Return the components times their gains, their basis, and the gain beyond them.

    That last is ZCA's for a null space that was left out only because it is so large.
    """
    eps, smooth = whitening.eps, fit.smooth if whitening.kind == "zca" else None
    basis = spec.asarray(smooth[0] if smooth else fit.components)
    if not whitening.kind:
        return basis, basis, 0.0
    null = eps**-power if whitening.kind == "zca" and eps and fit.complete else 0.0
    gains = gain(spec, fit, eps, power)
    if not smooth:
        return (gains - null)[..., None] * basis, basis, null
    gains, values = spec.detach(gains), spec.detach(spec.asarray(fit.variances))
    values, real = nonzero(spec, values + eps), spec.asarray(gains > 0)
    change = spec.asarray(smooth[1]) * real[..., None] * real[..., None, :]
    change = change_in_power(spec, values / values[..., :1], change, -power)
    rows = (gains - null)[..., None] * basis + (gains[..., :1, None] * change) @ basis
    return rows, basis, null


def _centred(
    spec: ArraySpec, fit: Fit, matrix: Array, shift_in: ArraySpec | None
) -> tuple[Affine, Array]:
    """Return the map (x - mean) @ matrix, and the part of the mean not in its shift."""
    mean, lost = spec.asarray(fit.mean), spec.asarray(fit.mean_lo)
    shift, lost = split(shift_in.bits, mean, lost) if shift_in else (None, mean + lost)
    shift = shift if shift is None else spec.asarray(shift)
    lost = lost[..., None, :]
    return Affine(shift, matrix, _row(-(lost @ matrix))), lost


def _row(x: Array) -> Array:
    """Return one matrix's row as a vector, which `addmm` adds fastest."""
    return x if x.ndim > 2 else x[0, :]
