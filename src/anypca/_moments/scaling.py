"""What `center`, `standardize`, `feature_weight` and `ddof` do to each column.

This is also the one place that says which columns are constant.
"""

import math
from dataclasses import dataclass, replace

from .._backends import (
    HOST,
    Array,
    ArraySpec,
    spec_of,
)
from .._core import pairs
from .._core.accuracy import SVD_ERROR
from .._core.eigen import safe_divisor
from .._options import Options
from .moments import Moments, rescaled

# The scale of a column whose feature weight is zero. It is so large that the column adds
# nothing, but it is finite, so dividing and multiplying by it are safe.
DROPPED = 2.0**60
# On rows of few distinct values, the errors of a float64 SVD add up. Each row adds at most
# this share of a column's variance, which is 20 times what one-hot rows were seen to.
_SVD_ERROR_EACH = (2 * HOST.eps) ** 2


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """The map (x - origin - offset) * inv_scale and the resulting variances, in float64."""

    origin: Array
    offset: Array
    inv_scale: Array  # 0 for a column that becomes zero
    varies: Array  # 0 for such a column, and 1 for the others
    variances: Array  # after scaling; with `center=False`, mean squares
    ddof_factor: float  # weight / (weight - ddof)
    remaining_mean: Array | None = None  # what `center=False` leaves in, after scaling
    standard_deviations: Array | None = None  # given if standardising
    # The standard deviations, divided by the square roots of any feature weights.
    scale: Array | None = None
    # For complex data the rows times i count too (see `pairs.py`), so both columns of a
    # pair get the sum of their variances.
    is_complex: bool = False


def column_scaling(moments: Moments, options: Options, eps: float) -> Scaling:
    """Return the scaling for results whose float type has the precision `eps`."""
    moments = _with_joint_variances(moments) if options.is_complex else moments
    if options.standardize:
        sizes = _sizes(moments.origin, options.is_complex)
        scaling = _standardised(moments, sizes, options.ddof, eps)
    else:
        scaling = _centred(moments, options.ddof)
    if options.is_complex:
        scaling = replace(scaling, is_complex=True)
    if not options.center:
        scaling = _with_mean_left_in(scaling)
    if options.feature_weight is not None:
        roots = moments.spec.asarray(options.feature_roots(moments.d))
        scaling = _weighted(scaling, roots)
    return scaling


def _with_joint_variances(moments: Moments) -> Moments:
    """Return only the diagonal, with each pair of columns as one complex feature."""
    spec, xp = moments.spec, moments.spec.xp
    moments = replace(moments, covariance=xp.maximum(moments.variances, 0.0))
    if moments.inv_scale is not None:  # the larger part sets the units of both
        own = xp.where(moments.variances > 0, moments.inv_scale, math.inf)
        joint = pairs.twice(spec, xp.minimum(own[..., ::2], own[..., 1::2]))
        moments = rescaled(
            moments, xp.where(joint < math.inf, joint, moments.inv_scale)
        )
    return replace(moments, covariance=pairs.pair_sums(spec, moments.variances))


def _sizes(values: Array, is_complex: bool) -> Array:
    """Return `values`, or for complex data the modulus of each pair, in both entries."""
    return pairs.pair_lengths(spec_of(values), values) if is_complex else values


def _centred(moments: Moments, ddof: float) -> Scaling:
    spec, variances = moments.spec, moments.variances
    ddof_factor = moments.weight / (moments.weight - ddof)
    positive = variances > 0
    varies = spec.asarray(positive)
    # Reusing the zeros in `varies` saves a GPU the kernel launch that would make them.
    variances = spec.xp.where(positive, variances * ddof_factor, varies)
    if moments.inv_scale is not None:
        variances = variances / moments.inv_scale / moments.inv_scale
    return Scaling(
        origin=moments.origin,
        offset=moments.offset,
        inv_scale=varies,
        varies=varies,
        variances=variances,
        ddof_factor=ddof_factor,
    )


def _standardised(moments: Moments, sizes: Array, ddof: float, eps: float) -> Scaling:
    """Standardise. A column is constant if it varies only by its mean's rounding error.

    Dividing such a column by its standard deviation would amplify the rounding error to a
    variance of 1.
    """
    spec, variances, origin = moments.spec, moments.variances, moments.origin
    xp, ddof_factor = spec.xp, moments.weight / (moments.weight - ddof)
    rounding = max(eps, moments.precision.of_mean) * sizes
    if moments.inv_scale is not None:
        rounding = rounding * moments.inv_scale
    above_rounding = variances > rounding**2
    deviations = xp.sqrt(safe_divisor(spec, variances * ddof_factor))
    if moments.inv_scale is not None:
        deviations = deviations / moments.inv_scale
    # A column that varies only by rounding error is divided by max(1, |mean|), so that its
    # variation stays about as small as eps.
    if_constant = xp.where(variances > 0, xp.maximum(xp.abs(sizes), 1.0), 1.0)
    deviations = xp.where(above_rounding, deviations, if_constant)
    varies = spec.asarray(above_rounding)
    return Scaling(
        origin=origin,
        offset=moments.offset,
        inv_scale=varies / deviations,
        varies=varies,
        variances=varies,
        ddof_factor=ddof_factor,
        standard_deviations=deviations,
        scale=deviations,
    )


def _with_mean_left_in(scaling: Scaling) -> Scaling:
    spec, mean = spec_of(scaling.origin), scaling.origin + scaling.offset
    xp, varies, sizes = spec.xp, scaling.varies, _sizes(mean, scaling.is_complex)
    if scaling.scale is None:
        still_centred = xp.zeros_like(varies)
        inv_scale = varies = spec.asarray((varies > 0) | (sizes != 0))
    else:  # a constant column standardises to zero, so it alone is still centred
        still_centred, inv_scale = 1 - varies, scaling.inv_scale
    remaining_mean = mean * inv_scale
    return replace(
        scaling,
        origin=xp.where(still_centred > 0, scaling.origin, 0.0),
        offset=xp.where(still_centred > 0, scaling.offset, 0.0),
        inv_scale=inv_scale,
        varies=varies,
        variances=scaling.variances + (sizes * inv_scale) ** 2 * scaling.ddof_factor,
        remaining_mean=remaining_mean,
    )


def _weighted(scaling: Scaling, roots: Array) -> Scaling:
    spec, mean = spec_of(roots), scaling.remaining_mean
    xp = spec.xp
    scale = xp.ones_like(scaling.origin) if scaling.scale is None else scaling.scale
    return replace(
        scaling,
        inv_scale=scaling.inv_scale * roots,
        varies=scaling.varies * xp.sign(roots),
        variances=scaling.variances * roots**2,
        remaining_mean=None if mean is None else mean * roots,
        scale=xp.where(roots > 0, scale / safe_divisor(spec, roots), DROPPED),
    )


def columns_in_use(spec: ArraySpec, options: Options, d: int) -> Array | None:
    """Return 1 for each column that has a feature weight, or None if all have."""
    if options.dimension(d) == d:
        return None
    return spec.asarray(options.feature_roots(d) > 0)


def scaled_covariance(moments: Moments, scaling: Scaling) -> Array:
    """Return the d × d matrix whose eigenvectors are the components."""
    matrix, gain, mean = moments.covariance, scaling.inv_scale, scaling.remaining_mean
    if moments.inv_scale is not None:
        gain = gain / moments.inv_scale
    if moments.inv_scale is not None or scaling.scale is not None:
        matrix = matrix * gain[..., None, :] * gain[..., :, None]
    if mean is not None:
        matrix = matrix + mean[..., :, None] * mean[..., None, :]
    if scaling.is_complex:
        matrix = pairs.folded(moments.spec, matrix)
    return matrix * scaling.ddof_factor


def per_feature(scaling: Scaling, variances: Array) -> Array:
    """For complex data, add the variances of the real and imaginary column of each pair."""
    if not scaling.is_complex:
        return variances
    return pairs.pair_sums(spec_of(variances), variances)


def scaled_errors(moments: Moments, scaling: Scaling) -> Array:
    """Return `Moments.errors` in the units of `scaled_covariance`."""
    assert moments.inv_scale is None  # only streams have them
    errors = moments.errors * scaling.inv_scale * scaling.inv_scale
    return per_feature(scaling, errors) * scaling.ddof_factor


def input_rounding(scaling: Scaling, moments: Moments, eps: float) -> Array:
    """Return the variance that rounding the input could give each column.

    The input counts as no more precise than the results, whose type has this `eps`.
    """
    precision = moments.precision
    of_spread = max(SVD_ERROR * eps, precision.of_spread)
    of_mean = max(eps / 2, precision.of_mean)
    from_steps = (of_mean * scaling.origin * scaling.inv_scale) ** 2
    if precision.least:
        from_steps = from_steps + (precision.least * scaling.inv_scale) ** 2
    share = of_spread**2 + _SVD_ERROR_EACH * moments.counts.nonzero
    return share * scaling.variances + per_feature(scaling, from_steps)


def noise_peak(moments: Moments) -> float:
    """Return the ratio of the largest to the average eigenvalue of pure noise.

    This is the upper edge of Marchenko and Pastur's law.
    """
    peak: float = (1 + (moments.d / moments.counts.nonzero) ** 0.5) ** 2
    return peak


@dataclass(frozen=True, kw_only=True)
class ScalingStatus:
    total: Array  # of the variances
    smallest: Array  # the smallest variance that is not zero
    n_varying: Array
    input_rounding: Array  # summed over the columns
    scale_range: Array  # (..., 2): the smallest and the largest; empty without a scale


def scaling_status(scaling: Scaling, rounding: Array) -> ScalingStatus:
    """Summarise a scaling, given its `input_rounding`."""
    spec, variances, scale = spec_of(scaling.origin), scaling.variances, scaling.scale
    xp = spec.xp
    nonzero = xp.where(variances > 0, variances, math.inf)
    scale_range = variances[..., :0]
    if scale is not None:
        scale_range = xp.concat([spec.row_min(scale), spec.row_max(scale)], axis=-1)
    return ScalingStatus(
        total=spec.row_sum(variances),
        smallest=spec.row_min(nonzero),
        n_varying=spec.row_sum(scaling.varies),
        input_rounding=spec.row_sum(rounding),
        scale_range=scale_range,
    )


def scales_fit(spec: ArraySpec, scales: Array) -> Array:
    return (scales >= spec.tiny) & (scales <= spec.huge)


def rank_bound(
    spec: ArraySpec, n_varying: Array, n_rows: Array, options: Options
) -> Array:
    """Return how many variances can differ from zero."""
    return spec.xp.minimum(n_varying, options.parts * (n_rows - float(options.center)))
