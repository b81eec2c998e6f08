"""Scale and decompose whole matrices, and flag those that the pipeline would refuse."""

import math
from dataclasses import dataclass, replace

from ..._backends import Array, ArraySpec, Precision
from ..._core import components, pairs
from ..._core.accuracy import eigh_error, product_errors, svd_errors, variance_along
from ..._core.centring import Centring, centre
from ..._core.eigen import Eigen, eigenpairs, safe_divisor, squared_svd, unit_rows
from ..._core.moments import RowCounts, Sums, moments_from_sums
from ..._core.scaling import (
    Scaling,
    column_scaling,
    columns_in_use,
    input_rounding,
    noise_peak,
)
from ..._errors import WEIGHT_ROUNDING
from ..._options import Options
from ..steps.ranges import scales_fit, variances_fit

# Columns are scaled by no more than this power of the type's limits, so that the
# derivatives of that scaling stay finite.
_SAFE_POWER = 0.9


@dataclass(frozen=True, kw_only=True)
class Scaled:
    z: Array  # `z.mT @ z` is the covariance
    has_weight: Array  # (..., n, 1): 1 for each row that counts
    weight: Array
    scaling: Scaling
    in_use: Array | None  # 1 for each column that has a feature weight
    noise: Array  # the most variance that rounding the input could give each column
    total: Array
    rank: Array


@dataclass(frozen=True, kw_only=True)
class Decomposed:
    """All eigenpairs of a covariance, without gradients. Values are divided by `unit`."""

    eigen: Eigen
    errors: Array
    noise_floor: Array  # of the kept ones
    unit: Array

    @property
    def k(self) -> int:
        return int(self.noise_floor.shape[-1])


def can_be_fitted(
    spec: ArraySpec, x: Array, w: Array | None, options: Options
) -> Array:
    """Say for each matrix whether the pipeline would accept its rows and weights."""
    xp, finite = spec.xp, spec.xp.isfinite(x)
    if w is None:
        return xp.all(finite, axis=(-2, -1))[..., None]
    good = xp.all(finite | (w[..., None] <= 0), axis=(-2, -1))[..., None]
    total, n = (xp.sum(spec.asarray(v), axis=-1, keepdims=True) for v in (w, w > 0))
    good = good & xp.all(w >= 0, axis=-1, keepdims=True) & (total < math.inf)
    good = good & (total > options.ddof * WEIGHT_ROUNDING)
    if options.shares_count:
        return good
    return good & (xp.maximum(n, total) >= options.n_components)


def with_single_rows(spec: ArraySpec, w: Array, options: Options) -> Array:
    """If a matrix has only one weighted row, give that row enough weight for `ddof`.

    Once centred, the row has no variance whatever its weight.
    """
    if not options.center:
        return w
    xp, has_weight = spec.xp, w > 0
    is_single = xp.sum(spec.asarray(has_weight), axis=-1, keepdims=True) == 1
    too_light = w <= options.ddof * WEIGHT_ROUNDING
    return xp.where(is_single & has_weight & too_light, 1 + options.ddof, w)


def scaled(
    spec: ArraySpec,
    x: Array,
    w: Array | None,
    options: Options,
    eps: float,
    precision: Precision,
) -> Scaled:
    """Centre, scale and weigh rows of this `precision`, for results with this `eps`."""
    xp, x, (n, d) = spec.xp, spec.asarray(x), x.shape[-2:]
    anchor, counts = spec.detach(x)[..., :1, :], RowCounts.unweighted(n)
    roots = has_weight = spec.ones(n, 1)
    if w is not None:
        has_weight = spec.asarray(w > 0)[..., None]
        anchor = spec.take_rows(spec.detach(x), xp.argmax(w, axis=-1, keepdims=True))
        x = xp.where(has_weight > 0, x, anchor)
        roots = xp.sqrt(safe_divisor(spec, w))[..., None] * has_weight
        weight, nonzero = xp.sum(w, axis=-1, keepdims=True), xp.sum(has_weight, axis=-2)
        # Only the rules that choose k use the effective sample size, and a traced fit
        # cannot use them, as they read values.
        counts = RowCounts(weight=weight, nonzero=nonzero, effective=nonzero)

    # Subtracting one of the rows first makes a constant column's mean exact.
    rough, shares = spec.detach(x) - anchor, spec.detach(roots * roots).mT
    shares = shares / xp.sum(shares, axis=-1, keepdims=True)
    peaks = safe_divisor(spec, xp.max(xp.abs(rough), axis=-2))
    peaks = xp.clip(peaks, spec.tiny**_SAFE_POWER, spec.huge**_SAFE_POWER)
    centring = Centring(shift=(anchor + shares @ rough)[..., 0, :], inv_scale=1 / peaks)
    z = centre(spec, x, centring) * roots
    squares, rows = xp.sum(z * z, axis=-2), xp.sum(z * roots, axis=-2)
    sums = Sums(products=squares, rows=rows, weights=counts.weight)
    moments = moments_from_sums(spec, sums, centring, counts, spec.eps, precision)

    scaling = column_scaling(moments, options, eps)
    inv_scale = scaling.inv_scale
    # Do not zero constant columns, so that they have derivatives like any other.
    if not options.standardize:
        weighted = options.feature_weight is not None
        inv_scale = spec.asarray(options.feature_roots(d)) if weighted else spec.ones(1)
    inv_scale = inv_scale * (counts.weight - options.ddof) ** -0.5
    centring = Centring(
        shift=scaling.origin, shift_lo=scaling.offset, inv_scale=inv_scale
    )
    n_varying = xp.sum(scaling.varies, axis=-1, keepdims=True)
    z = centre(spec, x, centring) * roots
    if options.is_complex:
        z, has_weight = (
            pairs.with_rotations(spec, z),
            pairs.twice(spec, has_weight.mT).mT,
        )
    return Scaled(
        z=z,
        has_weight=has_weight,
        weight=counts.weight,
        scaling=scaling,
        in_use=columns_in_use(spec, options, d),
        noise=spec.detach(
            noise_peak(moments) * input_rounding(scaling, precision, eps)
        ),
        total=xp.sum(scaling.variances, axis=-1, keepdims=True),
        rank=components.rank_bound(spec, n_varying, counts.nonzero, options),
    )


def decomposed(spec: ArraySpec, rows: Scaled, k: int, bits: int) -> Decomposed:
    xp, total = spec.xp, spec.detach(rows.total)
    unit = xp.where(xp.isfinite(total), safe_divisor(spec, total), 1.0)
    z = spec.detach(rows.z) / xp.sqrt(unit)[..., None]
    z = xp.where(xp.isfinite(total)[..., None], z, 0.0)
    # With no wider type, squaring would lose digits that the results need.
    if spec.bits == bits:
        eigen = squared_svd(spec, z, sharpen=bits == 64)
        errors = svd_errors(spec, eigen.values, spec.eps)
    elif z.shape[-2] >= z.shape[-1]:
        eigen, errors = of_products(spec, z.mT @ z, spec.eps)
    else:
        left, errors = of_products(spec, z @ z.mT, spec.eps)
        eigen = Eigen(values=left.values, vectors=unit_rows(spec, left.vectors @ z))

    values = components.without_null_variances(spec, eigen.values, errors, rows.rank)
    eigen = Eigen(
        values=values, vectors=xp.where(values[..., None] > 0, eigen.vectors, 0.0)
    )
    kept = orthonormal_components(spec, eigen.leading(k), rows.in_use)
    floor = errors[..., :k] + variance_along(kept, rows.noise) / unit
    if rows.scaling.is_complex:
        eigen, floor = _with_pairs(spec, eigen, kept, floor, bits)
    else:
        eigen = with_signed(spec, eigen, kept, floor, bits)
    return Decomposed(eigen=eigen, errors=errors, noise_floor=floor, unit=unit)


def of_products(spec: ArraySpec, matrix: Array, eps: float) -> tuple[Eigen, Array]:
    """Return the eigenpairs and errors of a matrix whose products had precision `eps`."""
    eigen = eigenpairs(spec, matrix)
    return eigen, product_errors(spec, matrix, eigen, eps) + eigh_error(
        spec, eigen.values
    )


def orthonormal_components(spec: ArraySpec, kept: Eigen, in_use: Array | None) -> Array:
    """Give null components their directions. Under a tracer, any of them may be null."""
    is_null, k = kept.values == 0, kept.values.shape[-1]
    vectors = components.with_null_directions(spec, kept.vectors, is_null, k)
    return components.orthonormal_within(spec, vectors, in_use)


def with_signed(
    spec: ArraySpec, eigen: Eigen, kept: Array, errors: Array, bits: int
) -> Eigen:
    """Put the kept components, with their signs fixed, in place of the leading vectors."""
    margins = components.sign_margins(spec, eigen.values, errors, bits)
    return _with_leading(spec, eigen, components.with_signs(spec, kept, margins))


def _with_pairs(
    spec: ArraySpec, eigen: Eigen, kept: Array, floor: Array, bits: int
) -> tuple[Eigen, Array]:
    """Like `with_signed`, for complex data. A pair shares one variance and one floor."""
    values, floor = (
        eigen.values[..., 1::2],
        spec.xp.maximum(floor[..., ::2], floor[..., 1::2]),
    )
    margins = components.sign_margins(spec, values, floor, bits)
    eigen = replace(eigen, values=pairs.twice(spec, values))
    vectors = components.in_pairs(spec, kept, margins)
    return _with_leading(spec, eigen, vectors), pairs.twice(spec, floor)


def _with_leading(spec: ArraySpec, eigen: Eigen, vectors: Array) -> Eigen:
    if (k := vectors.shape[-2]) < eigen.values.shape[-1]:
        vectors = spec.xp.concat([vectors, eigen.vectors[..., k:, :]], axis=-2)
    return Eigen(values=eigen.values, vectors=vectors)


def in_range(output: ArraySpec, rows: Scaled, found: Decomposed) -> Array:
    """Say for each matrix whether its variances and scales fit the type of the results."""
    xp, scale = output.xp, rows.scaling.scale
    shares = found.eigen.values[..., : found.k]
    # A variance that underflows when multiplied by `unit` must not count as noise.
    floor = xp.where(shares > found.noise_floor, -1.0, xp.full_like(shares, math.inf))
    good = xp.all(
        variances_fit(output, shares * found.unit, floor), axis=-1, keepdims=True
    )
    if scale is not None:
        good = good & xp.all(scales_fit(output, scale), axis=-1, keepdims=True)
    return good & xp.isfinite(rows.total) & ((rows.total > 0) | (rows.rank < 1))
