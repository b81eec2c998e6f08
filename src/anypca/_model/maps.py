"""What `Axes` do to rows: the affine maps to scores, back, and to residuals."""

from dataclasses import dataclass
from typing import Literal

from .._backends import Array, ArraySpec, spec_of
from .._core.affine import Affine
from .._core.centring import Centring
from .._core.eigen import safe_divisor
from .._core.perturbation import change_in_power, zero_with_derivatives
from .._moments.scaling import DROPPED
from .._options import Whitening
from .axes import Axes

# "ablated" is the residual with the mean left in.
Direction = Literal["forward", "inverse", "residual", "ablated"]


def maps(
    spec: ArraySpec, axes: Axes, whitening: Whitening, direction: Direction
) -> list[Affine]:
    """Return the maps of one direction in `spec`. They share the array of components."""
    v, by = spec.asarray(axes.components), axes.centring(spec)
    if direction == "inverse":
        return _inverse(spec, axes, whitening, by)
    if direction == "forward":
        white = _whitened(spec, axes, whitening, whitening.power)
    else:
        white = _Whitened(rows=v, basis=v)
    first = Affine(
        shift=by.shift,
        shift_lo=by.shift_lo,
        factors=by.inv_scale,
        matrix=white.rows.mT,
        gains=white.gains,
    )
    if direction != "forward":
        one = spec.ones(1)
        gains = -one if axes.scale is None else -spec.asarray(axes.scale)
        mean = by.shift + by.shift_lo if direction == "ablated" else None
        return [first, Affine(matrix=v, gains=gains, bias=mean, skip=one)]
    if whitening.kind != "zca":
        return [first]
    skip = white.outside_gain
    if skip is not None and by.inv_scale is not None:
        skip = skip * by.inv_scale
    return [first, Affine(matrix=white.basis, skip=skip)]


def _inverse(
    spec: ArraySpec, axes: Axes, whitening: Whitening, by: Centring
) -> list[Affine]:
    white = _whitened(spec, axes, whitening, -whitening.power)
    scale, skip = None, white.outside_gain
    if axes.scale is not None:
        scale = spec.asarray(axes.scale)
        if skip is not None:  # a dropped column comes back as its mean
            skip = skip * spec.xp.where(scale == DROPPED, 0.0, scale)
    mean = by.shift + by.shift_lo
    back = Affine(
        factors=white.gains, matrix=white.rows, gains=scale, bias=mean, skip=skip
    )
    return [Affine(matrix=white.basis.mT), back] if whitening.kind == "zca" else [back]


@dataclass(frozen=True, kw_only=True)
class _Whitened:
    """ZCA is (rows.mT * gains) @ basis, plus `outside_gain` times the identity."""

    rows: Array
    basis: Array
    gains: Array | None = None
    # (..., 1): the gain in the null space. It is given if the null space is left out of the
    # basis only because it has too many dimensions.
    outside_gain: Array | None = None


def _whitened(
    spec: ArraySpec, axes: Axes, whitening: Whitening, power: float
) -> _Whitened:
    xp, v, eps = spec.xp, spec.asarray(axes.components), whitening.eps
    if not whitening.kind:
        return _Whitened(rows=v, basis=v)
    gains, outside, is_zca = axes.gains(spec, eps, power), None, whitening.kind == "zca"
    if is_zca and eps and axes.spans_rows is not None:
        outside = spec.asarray(axes.spans_rows) * eps**-power
    if not is_zca or axes.basis is None:
        net = gains if outside is None else gains - outside
        return _Whitened(rows=v, basis=v, gains=net, outside_gain=outside)

    # The values are the same, and the derivatives are those of the kept subspace.
    v, gains = spec.detach(v), spec.detach(gains)
    variances, net = spec.detach(spec.asarray(axes.variances)), gains
    if outside is not None:
        # The rows from `remainder_rows` use the gain's derivative at a variance of 0.
        is_remainder = (variances == 0) & (outside > 0)
        net = xp.where(is_remainder, -power * outside, gains - outside)
        v = xp.where(is_remainder[..., None], 0.0, v)
    basis = v + zero_with_derivatives(spec, spec.asarray(axes.basis))
    real = spec.asarray(gains > 0)[..., None]
    coupling = zero_with_derivatives(spec, spec.asarray(axes.coupling)) * real * real.mT
    largest = largest_variance(spec, variances, eps)
    values = safe_divisor(spec, variances + eps) / largest
    change = (
        change_in_power(spec, values, coupling, -power) * largest[..., None] ** -power
    )
    rows = net[..., None] * basis + change @ basis
    return _Whitened(rows=rows, basis=basis, outside_gain=outside)


def largest_variance(spec: ArraySpec, variances: Array, eps: Array) -> Array:
    """Return the largest variance plus `eps`, detached: the unit of `Axes.coupling`."""
    return safe_divisor(spec, spec.row_max(spec.detach(variances)) + eps)


@dataclass(frozen=True, kw_only=True)
class RowParts:
    """What the diagnostics of scaled rows are made from."""

    scores: Array
    whitened: Array
    residuals: Array


def row_parts(z: Array, components: Array, inv_deviations: Array) -> RowParts:
    # ONNX's older exporter lacks `mT`.
    scores = z @ (components.T if components.ndim == 2 else components.mT)
    # Subtracting squared lengths would cancel for rows near the subspace.
    residuals = z - scores @ components
    return RowParts(
        scores=scores, whitened=scores * inv_deviations, residuals=residuals
    )


def squared_length(rows: Array) -> Array:
    return spec_of(rows).xp.sum(rows * rows, axis=-1)


def hotelling_t2(rows: RowParts) -> Array:
    return squared_length(rows.whitened)


def q_residuals(rows: RowParts) -> Array:
    return squared_length(rows.residuals)
