"""Weight, mean and covariance: made from sums, and merged."""

import math
from typing import NamedTuple

from .._backends import Array, ArraySpec, spec_of
from .pca import Centring, covariance
from .sketch import Sketch


class Moments(NamedTuple):
    """The first two moments of some rows, in float64.

    The mean is `origin + offset`, left unadded so that a large mean keeps the digits
    of a small spread.
    """

    weight: float
    n_nonzero_weights: int
    origin: Array
    offset: Array
    covariance: Array  # divided by `weight`; d × d, or only its diagonal
    eps: float  # of the least precise products that went in
    inv_scale: Array | None = None  # the covariance is of the columns times this
    sketch: Sketch | None = None  # stands in for the rest of a diagonal covariance

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.origin)

    @property
    def variances(self) -> Array:
        if self.covariance.ndim == self.origin.ndim:
            return self.covariance
        return self.spec.xp.linalg.diagonal(self.covariance)

    def mean_less(self, other: "Moments") -> Array:
        return (self.origin - other.origin) + (self.offset - other.offset)

    def to(self, spec: ArraySpec) -> "Moments":
        """Return them where a device factorises; a sketch's rows stay on the device."""
        origin, offset, matrix = map(spec.factorization.asarray, self[2:5])
        if sketch := self.sketch:
            blocks = tuple(map(spec.accumulation.asarray, sketch.blocks))
            lost = spec.factorization.asarray(sketch.lost)
            sketch = sketch._replace(blocks=blocks, lost=lost)
        moved = self._replace(origin=origin, offset=offset, covariance=matrix)
        return moved._replace(sketch=sketch)


class MomentsStatus(NamedTuple):
    """Of the mean squares of the columns, as they were multiplied."""

    least: Array  # of a column that is not all zero
    most: Array  # NaN if the data holds one
    mean_share: Array  # the largest share that is due to a column's mean


def from_sums(
    spec: ArraySpec,
    products: Array,
    sums: Array,
    mass: float,
    by: Centring,
    counts: tuple[float, int],
    eps: float,
) -> tuple[Moments, MomentsStatus]:
    """Return the moments of rows whose `centre`d form has these sums and products."""
    xp, offset = spec.xp, sums / mass
    mean_squares = offset * offset
    if products.ndim == sums.ndim:
        squares = products / mass
        second = squares - mean_squares
    else:
        squares = xp.linalg.diagonal(products) / mass
        second = covariance(products, offset, mass)
    seen = xp.where(squares + xp.abs(offset) > 0, squares, math.inf)
    status = MomentsStatus(
        xp.min(seen, axis=-1, keepdims=True),
        xp.max(squares, axis=-1, keepdims=True),
        xp.max(mean_squares / seen, axis=-1, keepdims=True),
    )
    inv_scale = None if by.inv_scale is None else spec.asarray(by.inv_scale)
    if inv_scale is not None:
        offset = offset / inv_scale
    origin = spec.asarray(by.shift)
    return Moments(*counts, origin, offset, second, eps, inv_scale), status


def unscaled(moments: Moments) -> Moments:
    """Return moments in the data's own units, where a stream keeps them."""
    if moments.inv_scale is None:
        return moments
    spec, scale = moments.spec, 1 / moments.inv_scale
    # A variance that underflowed must not pass for a constant column.
    variances = moments.variances * scale * scale
    least = spec.tiny * spec.asarray((moments.variances > 0) & (variances < spec.tiny))
    matrix = variances + least
    if moments.covariance.ndim > scale.ndim:
        matrix = moments.covariance * scale[..., :, None] * scale[..., None, :]
        matrix += least[..., None] * spec.eye(matrix.shape[-1])
    return moments._replace(covariance=matrix, inv_scale=None)


def merge(a: Moments, b: Moments) -> Moments:
    """Return the moments of two sets of rows together."""
    if a.weight < b.weight:  # the heavier side's origin is nearer the joint mean
        a, b = b, a
    weight = a.weight + b.weight
    p, q = a.weight / weight, b.weight / weight
    step = b.mean_less(a)
    between = math.sqrt(p * q) * step
    full = a.covariance.ndim > step.ndim
    matrix = between[..., :, None] * between[..., None, :] if full else between**2
    matrix += p * a.covariance
    matrix += q * b.covariance
    offset = a.offset + q * step
    origin = a.origin + offset
    count, eps = a.n_nonzero_weights + b.n_nonzero_weights, max(a.eps, b.eps)
    return Moments(weight, count, origin, (a.origin - origin) + offset, matrix, eps)
