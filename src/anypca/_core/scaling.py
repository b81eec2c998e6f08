"""What `center`, `standardize` and `ddof` make of the moments."""

import math
from typing import NamedTuple

from .._backends import Array, spec_of
from .._options import Options
from .moments import Moments
from .spectrum import nonzero

# The scale of a column of no weight: it adds nothing, yet divides and multiplies safely.
DROPPED = 2.0**60


class Scaling(NamedTuple):
    """The map (x - origin - offset) * inv_scale, and the columns it yields, in float64."""

    origin: Array
    offset: Array
    inv_scale: Array  # 0 for a column that yields nothing
    scale: Array | None  # standard deviations, 1 for a constant; over root weights
    rest: Array | None  # the mean that is left in, after scaling
    variances: Array
    rounding: Array  # the variance that rounding the input alone could give a column
    correction: float  # from dividing by the weight to dividing by weight - ddof
    deviations: Array | None = None  # with feature weights: `scale` without them


class ScalingStatus(NamedTuple):
    total: Array  # of the variances
    least: Array  # of those that are not zero
    n_varying: Array
    rounding: Array  # its sum
    scale_range: Array  # (..., 2); empty unless standardising


def scaling_for(
    moments: Moments, options: Options, eps: float
) -> tuple[Scaling, ScalingStatus]:
    """Return the scaling of data that was itself rounded to `eps`."""
    spec, origin, offset, unit = moments.spec, *moments[2:4], moments.inv_scale
    xp, spread = spec.xp, moments.variances
    correction = moments.weight / (moments.weight - options.ddof)
    # Standardising would blow a constant column's rounding up to a variance of 1.
    blur = 0.0
    if options.standardize:
        blur = (eps * (origin if unit is None else origin * unit)) ** 2
    varies = spread > blur
    mask = spec.asarray(varies)
    # The mask's zeros save a device the launch that would make one.
    variances, rest, scale = xp.where(varies, spread * correction, mask), None, None
    if not options.center:
        # A constant column standardises to zero, so it alone is still centred.
        kept = varies if options.standardize else xp.ones_like(varies)
        rest = xp.where(kept, origin + offset, 0.0)
        origin, offset = xp.where(kept, 0.0, origin), xp.where(kept, 0.0, offset)
        mask = spec.asarray(varies | (rest != 0))
    inv_scale = mask
    if options.standardize:
        scale = xp.sqrt(nonzero(spec, variances))
        scale = scale if unit is None else xp.where(varies, scale / unit, 1.0)
        # Divided by its size, a column that varies only by rounding stays that small.
        scale = xp.where(varies | (spread <= 0), scale, xp.maximum(xp.abs(origin), 1.0))
        inv_scale, variances = mask / scale, mask
    elif unit is not None:
        variances = variances / unit / unit
    if rest is not None:
        rest = rest * inv_scale if options.standardize else rest
        variances = variances + rest * rest * correction
    deviations = None
    if options.feature_weight is not None:
        roots = spec.asarray(options.roots(origin.shape[-1]))
        inv_scale, variances = inv_scale * roots, variances * roots**2
        mask, rest = mask * xp.sign(roots), rest if rest is None else rest * roots
        deviations = mask[:0] if scale is None else scale
        scale = xp.where(roots > 0, (1.0 if scale is None else scale) / roots, DROPPED)
    # The largest variance of pure noise exceeds its average by this factor, squared.
    edge = eps * (1 + (origin.shape[-1] / moments.n_nonzero_weights) ** 0.5)
    rounding = (8 * edge) ** 2 * variances + (0.5 * edge * origin * inv_scale) ** 2
    status = ScalingStatus(
        xp.sum(variances, axis=-1, keepdims=True),
        xp.min(xp.where(variances > 0, variances, math.inf), axis=-1, keepdims=True),
        xp.sum(mask, axis=-1, keepdims=True),
        xp.sum(rounding, axis=-1, keepdims=True),
        mask[..., :0]
        if scale is None
        else xp.stack([xp.min(scale, axis=-1), xp.max(scale, axis=-1)], axis=-1),
    )
    parts = origin, offset, inv_scale, scale, rest, variances, rounding, correction
    return Scaling(*parts, deviations), status


def scaled_covariance(moments: Moments, scaling: Scaling) -> Array:
    """Return the d × d matrix whose eigenvectors are the components."""
    matrix, gain, rest = moments.covariance, scaling.inv_scale, scaling.rest
    if moments.inv_scale is not None:
        gain = gain / moments.inv_scale
    if moments.inv_scale is not None or scaling.scale is not None:
        matrix = matrix * gain[..., None, :] * gain[..., :, None]
    if rest is not None:
        matrix = matrix + rest[..., :, None] * rest[..., None, :]
    return matrix * scaling.correction


def split(bits: int, origin: Array, offset: Array) -> tuple[Array, Array]:
    """Round the mean `origin + offset` to a float type; return it and what is lost."""
    wide = spec_of(origin)
    mean = wide.with_bits(bits).asarray(origin + offset)
    return mean, (origin - wide.asarray(mean)) + offset
