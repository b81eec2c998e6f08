"""Many small PCAs at once, in batched operations."""

import math
from collections.abc import Callable
from typing import NamedTuple

from . import _precise
from ._backend import Array, Place, detach, gram, tracks_gradient
from ._gradients import differentiable
from ._linalg import Eigen, graded_eigh, nonzero, orthonormal, signs, transpose
from ._model import input_rounding
from ._options import Options
from ._solvers.errors import factor_errors, ranked_errors, trusted
from ._solvers.leading import leading, whole_basis


class Fits(NamedTuple):
    """One fit per matrix of a stack, in the place that it was computed in."""

    z: Array  # (b, n, d): centred and scaled
    mean: Array  # (b, d)
    variances: Array  # (b, k)
    components: Array  # (b, k, d)
    floors: Array  # (b, k)
    ratios: Array  # (b, k)


def fit_stack(
    place: Place, x: Array, k: int, options: Options, home: Place
) -> Fits | None:
    """Fit each matrix of `x`; return None if a value or a variance is not finite."""
    xp, (_, n, d) = place.xp, x.shape
    z, mean, gain = _scaled(place, x, options, roomy=place.bits > home.bits)
    unit = _unit(place, z, (-2, -1), roomy=place.bits > home.bits)
    unit_z = z if unit is None else z / unit
    squares = (place.ones(1, n) @ (unit_z * unit_z))[:, 0, :]
    total = xp.sum(squares, axis=-1, keepdims=True)
    if not math.isfinite(detach(xp.sum(total))):
        return None

    wanted = min(n, d) if tracks_gradient(x) else k

    def scores_in(basis: Array) -> Array:
        """Return the longer side's scores, from the unrounded input if need be."""
        if place.bits == 64:
            tall = unit_z if n >= d else transpose(place, unit_z)
            return detach(tall) @ transpose(place, basis)
        factors = detach(gain)[..., None, :] / unit
        parts = place.put(detach(x)), detach(mean)[:, None, :], factors, basis
        return _precise_scores(place, *parts, options.center)

    eigen, errors = _decompose(
        place, detach(unit_z), detach(squares), scores_in, wanted, options, home
    )
    if tracks_gradient(x):
        values, vectors = differentiable(place, unit_z, eigen, errors, k)
    else:
        values, vectors = eigen
    size = (1.0 if unit is None else unit[:, 0, :] ** 2) / (n - options.ddof)
    rounding = input_rounding(
        detach(vectors), detach(squares) * size, detach(mean * gain), n, home.eps
    )
    floors = errors[:, :k] * size + rounding
    return Fits(z, mean, values * size, vectors, floors, values / nonzero(place, total))


def _unit(
    place: Place, z: Array, axis: tuple[int, ...], *, roomy: bool
) -> Array | None:
    """Return what to divide by so that squares stay in range, unless they must."""
    xp = place.xp
    return (
        None
        if roomy
        else nonzero(place, xp.max(xp.abs(detach(z)), axis=axis, keepdims=True))
    )


def _scaled(
    place: Place, x: Array, options: Options, *, roomy: bool
) -> tuple[Array, Array, Array]:
    """Return the centred and scaled stack, the mean removed and the gain applied."""
    xp, n = place.xp, x.shape[1]
    x, average = place.put(x), place.ones(1, n) / n
    # Starting from a row makes a constant column exactly zero.
    mean = x[:, :1, :]
    z = x - mean
    for _ in range(1 if roomy else 2):  # the second round removes the first's rounding
        rest = average @ z
        z -= rest
        mean = mean + rest
    if not options.standardize:
        kept = (z, mean[:, 0, :]) if options.center else (x, 0 * mean[:, 0, :])
        return *kept, place.ones(1)
    unit = _unit(place, z, (-2,), roomy=False)
    variances = (average @ (z / unit) ** 2) * (n / (n - options.ddof))
    varies = variances > 0
    gain = xp.where(
        varies, 1 / (xp.sqrt(nonzero(place, variances)) * unit), 0 * variances
    )
    if not options.center:
        z, mean = x, xp.where(varies, 0 * mean, mean)
    return z * gain, mean[:, 0, :], gain[:, 0, :]


def _precise_scores(
    place: Place, x: Array, mean: Array, gain: Array, basis: Array, center: bool
) -> Array:
    n, d = x.shape[1:]
    tail = place.ones(1, n) @ (x - mean) / n if center else place.zeros(1)
    z, low = _precise.difference(x, mean, tail)
    if n >= d:
        return _precise.product(place, z, low, gain, basis)
    z, low, gain = (transpose(place, part) for part in (z, low, gain))
    return _precise.product(place, z, low, place.ones(1), basis) * gain


def _decompose(
    place: Place,
    z: Array,
    squares: Array,
    scores_in: Callable[[Array], Array],
    k: int,
    options: Options,
    home: Place,
) -> tuple[Eigen, Array]:
    """Return k pairs of each `z.mT @ z` and their errors, as the direct solvers do."""
    wide, xp, (_, n, d) = place.wide, place.wide.xp, z.shape
    tall = z if n >= d else transpose(place, z)
    matrix = wide.put(gram(place, tall))
    eigen = leading(place, matrix, k, home)
    top = eigen.leading(k)
    errors = ranked_errors(wide, matrix, eigen, k, place.eps)
    rank = min(k, n - options.center)
    if not trusted(top.values[:, :rank], errors[:, :rank], wide.put(squares), home):
        basis = whole_basis(wide, matrix, eigen)
        scatter = gram(place, scores_in(place.put(basis)))
        eigen = graded_eigh(wide, wide.put(scatter), basis)
        top = eigen.leading(k)
        errors = factor_errors(wide, top, place.eps)
    values, vectors = top
    null = (values <= xp.min(errors, axis=-1, keepdims=True)) | (wide.arange(k) >= rank)
    if n < d:
        vectors = wide.put(place.put(vectors) @ z)
    if n < d or xp.any(null):
        vectors = orthonormal(wide, vectors, null)
    values = xp.where(null, xp.zeros_like(values), values)
    vectors = vectors * signs(vectors, eigen.values, home.bits)
    return Eigen(place.put(values), place.put(vectors)), place.put(errors)
