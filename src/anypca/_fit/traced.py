"""A fit that reads no value, so that it can be traced, batched and differentiated.

It runs the core's lines on whole matrices. Having no status to act on, it takes the
most precise route at once, and gives NaN for a matrix that `run.fit` would refuse.
"""

import math
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec
from .._core import derivatives, spectrum
from .._core.accuracy import along, factor_errors, product_errors
from .._core.model import Axes
from .._core.moments import from_sums
from .._core.pca import Centring, Eigen, centre, eigenpairs
from .._core.scaling import Scaling, scaling_for, split
from .._core.spectrum import nonzero
from .._options import Options, Whitening


class Found(NamedTuple):
    """All eigenpairs of a covariance, without gradients, in shares of `unit`."""

    eigen: Eigen
    errors: Array
    floor: Array  # of the kept ones
    unit: Array


class Scaled(NamedTuple):
    z: Array  # `z.mT @ z` is the covariance
    scaling: Scaling
    total: Array
    rank: Array


def cleaned(
    spec: ArraySpec, x: Array, w: Array | None, options: Options
) -> tuple[Array, Array | None, Array]:
    """Return rows and weights that are safe to fit, and which matrices already were."""
    xp, x = spec.xp, spec.asarray(x)
    if w is not None:
        x = xp.where(w[..., None] > 0, x, 0.0)
    good = xp.all(xp.isfinite(x), axis=(-2, -1))[..., None]
    if w is not None:
        total, n = (xp.sum(spec.asarray(v), axis=-1, keepdims=True) for v in (w, w > 0))
        good = good & xp.all(w >= 0, axis=-1, keepdims=True) & (total < math.inf)
        good = good & (total > options.ddof * (1 + 1e-6))
        k = options.n_components or min(x.shape[-2:])
        good = good & (xp.maximum(n, total) >= k)
        w = xp.where(good, w, 1 + options.ddof)
    return xp.where(good[..., None], x, 0.0), w, good


def scaled(
    spec: ArraySpec, x: Array, w: Array | None, options: Options, eps: float
) -> Scaled:
    """Centre, scale and weigh rows that were rounded to `eps`."""
    xp, x, n = spec.xp, spec.asarray(x), x.shape[-2]
    anchor, r = spec.detach(x)[..., :1, :], spec.ones(n, 1)
    counts: Any = n, n
    if w is not None:
        kept, heaviest = w > 0, xp.argmax(w, axis=-1, keepdims=True)
        anchor = spec.take_rows(spec.detach(x), heaviest)
        x = xp.where(kept[..., None], x, anchor)
        counts = [xp.sum(v, axis=-1, keepdims=True) for v in (w, spec.asarray(kept))]
        r = xp.where(kept, xp.sqrt(nonzero(spec, w)), 0.0)[..., None]
    # Measured from one of the rows, a constant column's mean is exact.
    rough, shares, mass = spec.detach(x) - anchor, spec.detach(r * r).mT, counts[0]
    shares = shares / xp.sum(shares, axis=-1, keepdims=True)
    peak = xp.max(xp.abs(rough), axis=-2)
    unit = 1 / xp.clip(nonzero(spec, peak), spec.tiny**0.9, spec.huge**0.9)
    by = Centring((anchor + shares @ rough)[..., 0, :], None, unit)
    z = centre(spec, x, by) * r
    sums = xp.sum(z * z, axis=-2), xp.sum(z * r, axis=-2)
    moments, _ = from_sums(spec, *sums, mass, by, counts, spec.eps)
    scaling, status = scaling_for(moments, options, eps)
    # Unless it is standardised, a constant column has derivatives like any other.
    inv_scale = scaling.inv_scale if options.standardize else spec.ones(1)
    inv_scale = inv_scale * (mass - options.ddof) ** -0.5
    z = centre(spec, x, Centring(scaling.origin, scaling.offset, inv_scale)) * r
    rank = xp.minimum(status.n_varying, counts[1] - float(options.center))
    return Scaled(z, scaling, status.total, rank)


def decomposed(spec: ArraySpec, rows: Scaled, k: int, bits: int) -> Found:
    xp, total = spec.xp, spec.detach(rows.total)
    unit = xp.where(xp.isfinite(total), nonzero(spec, total), 1.0)
    z = spec.detach(rows.z) / xp.sqrt(unit)[..., None]
    z = xp.where(xp.isfinite(total)[..., None], z, 0.0)
    if spec.bits == bits:  # squaring would cost digits that the results have
        eigen = spectrum.squared_svd(spec, z)
        errors = factor_errors(spec, eigen.values, spec.eps)
    elif z.shape[-2] >= z.shape[-1]:
        eigen, errors = of_matrix(spec, z.mT @ z, spec.eps)
    else:
        (values, left), errors = of_matrix(spec, z @ z.mT, spec.eps)
        eigen = Eigen(values, spectrum.unit_rows(spec, left @ z))
    index = spec.asarray(xp.arange(eigen.values.shape[-1], device=spec.device))
    real = (eigen.values > xp.min(errors, axis=-1, keepdims=True)) & (index < rows.rank)
    values = xp.where(real, eigen.values, 0.0)
    vectors = xp.where(real[..., None], eigen.vectors, 0.0)
    kept = spectrum.filled(spec, vectors[..., :k, :], ~real[..., :k], k)
    kept = spectrum.orthonormal(spec, kept, nearly=False)
    gaps = spectrum.nearest_gaps(spec, values, k)
    near = 1 - spectrum.tie_margins(spec, values, gaps, bits)
    kept = spectrum.signed(spec, kept, near)
    floor = errors[..., :k] + along(kept, spec.detach(rows.scaling.rounding)) / unit
    if k < values.shape[-1]:
        kept = xp.concat([kept, vectors[..., k:, :]], axis=-2)
    return Found(Eigen(values, kept), errors, floor, unit)


def of_matrix(spec: ArraySpec, matrix: Array, eps: float) -> tuple[Eigen, Array]:
    """Return the eigenpairs of products made at `eps`, and their errors."""
    values, vectors = eigenpairs(spec, matrix)
    eigen = Eigen(spec.xp.maximum(values, 0.0), vectors)
    return eigen, product_errors(spec, matrix, eigen, eps)


def of_covariance(
    spec: ArraySpec, matrix: Array, k: int, whitening: Whitening, eps: float
) -> Axes:
    """Return in `spec` the axes that whiten a covariance; NaN if it is not finite."""
    xp, fixed = spec.xp, spec.detach(matrix)
    unit = nonzero(spec, xp.sum(xp.linalg.diagonal(fixed), axis=-1, keepdims=True))
    change = spec.asarray((matrix - fixed) / unit[..., None])
    fixed, unit = fixed / unit[..., None], spec.asarray(unit)
    wide = spec.accumulation if spec.is_traced(matrix) else spec.factorization
    fixed = wide.asarray(xp.where(xp.isfinite(fixed), fixed, 0.0))
    (values, vectors), errors = of_matrix(wide, fixed, eps)
    if whitening.kind != "zca":
        gaps = spectrum.nearest_gaps(wide, values, values.shape[-1])
        near = 1 - spectrum.tie_margins(wide, values, gaps, 32)
        vectors = spectrum.signed(wide, vectors, near)
    values, vectors, errors = map(spec.asarray, (values, vectors, errors))
    # With an eps, no gain is large enough to need a floor.
    floor = errors[..., :k] * float(not whitening.eps)
    found = Found(Eigen(values, vectors), errors, floor, unit)
    return axes_of(
        spec, found, lambda rows: rows @ change, whitening, only_to_whiten=True
    )


def axes_of(
    spec: ArraySpec,
    found: Found,
    change: derivatives.Change,
    whitening: Whitening,
    *,
    only_to_whiten: bool = False,
) -> Axes:
    """Return the kept axes, about the origin, as functions of the changing covariance."""
    xp, (eigen, errors, floor, unit), smooth = spec.xp, found, None
    k, (m, d) = floor.shape[-1], eigen.vectors.shape[-2:]
    values, vectors = spectrum.leading(eigen, k)
    tied = derivatives.ties(spec, eigen.values, errors, k)
    if whitening.kind == "zca":
        # ZCA is a function of the matrix on the kept span, however its axes turn.
        eps, index = whitening.eps / unit, xp.arange(m, device=spec.device)
        real = xp.concat([values + eps > floor, tied[..., 0, k:]], axis=-1)
        real = real & (index < k)
        if k == d and whitening.eps:  # nothing lies outside that span
            basis, coupling = vectors, change(vectors) @ vectors.mT
        else:
            together = tied | (real[..., :k, None] & real[..., None, :])
            basis, coupling = derivatives.follow(spec, change, eigen, together)
        smooth = basis, coupling / nonzero(spec, values[..., :1] + eps)[..., None]
    if not (smooth and only_to_whiten):
        vectors, coupling = derivatives.follow(spec, change, eigen, tied)
        values = values + xp.linalg.diagonal(coupling)
    origin, complete = spec.zeros(d), k == m < d
    values, floor = values * unit, floor * unit
    return Axes(vectors, values, floor, origin, origin, None, complete, smooth)


def fit(
    spec: ArraySpec, rows: Scaled, found: Found, whitening: Whitening, bits: int
) -> tuple[Axes, Array]:
    """Return the axes in `spec`, with a mean that `bits` holds exactly; and the ratios."""
    xp, scaling = spec.xp, rows.scaling
    # With a trace of 1, squares and gaps stay in range whatever the units.
    z = rows.z / xp.sqrt(found.unit)[..., None]
    axes = axes_of(spec, found, derivatives.change_in(spec, z), whitening)
    mean, mean_lo = split(bits, scaling.origin, scaling.offset)
    trace = nonzero(spec, xp.sum(z * z, axis=(-2, -1))[..., None])
    axes = axes._replace(mean=mean, mean_lo=mean_lo, scale=scaling.scale)
    return axes, axes.variances / found.unit / trace


def in_range(output: ArraySpec, rows: Scaled, found: Found, axes: Axes) -> Array:
    """Say for each matrix whether its variances and scales fit the type of the results."""
    xp, k, variances = output.xp, found.floor.shape[-1], axes.variances
    noise = found.eigen.values[..., :k] <= found.floor
    fits = (variances <= output.huge) & (noise | (variances >= output.tiny))
    good = xp.all(fits, axis=-1, keepdims=True) & xp.isfinite(rows.total)
    if axes.scale is not None:
        fits = (axes.scale >= output.tiny) & (axes.scale <= output.huge)
        good = good & xp.all(fits, axis=-1, keepdims=True)
    return good & ((rows.total > 0) | (rows.rank < 1))
