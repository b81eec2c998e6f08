"""Derivatives of eigenpairs and of matrix powers, correct even at tied eigenvalues.

A library's own `eigh` differentiates every eigenpair, and divides by every eigengap. Here
the eigenpairs are found without gradients, and then corrected by second-order perturbation
theory. Every correction term equals zero, so it adds derivatives but does not change the
results.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .._backends import Array, ArraySpec, spec_of
from .accuracy import EIGH_ERROR
from .components import with_null_directions
from .eigen import Eigen, orthonormal, padded, safe_divisor, unit_rows


@dataclass(frozen=True, kw_only=True)
class Change:
    """C - detach(C), which is zero but has the derivatives of the covariance C."""

    times: Callable[[Array], Array]  # multiplies rows by it
    order: int = 2  # of the highest derivative that is needed


def zero_with_derivatives(spec: ArraySpec, x: Array) -> Array:
    return x - spec.detach(x)


def change_in(spec: ArraySpec, z: Array, order: int) -> Change:
    """Return the `Change` for the covariance `z.mT @ z`, without forming that matrix."""
    fixed = spec.detach(z)

    def times(rows: Array) -> Array:
        own, rows = spec_of(rows), spec.asarray(rows)
        scores = rows @ z.mT
        if order == 1:  # this spares a copy of z
            return own.asarray(zero_with_derivatives(spec, scores @ z))
        return own.asarray(scores @ change + (rows @ change.mT) @ fixed)

    change: Array = z - fixed if order > 1 else None
    return Change(times=times, order=order)


def ties(spec: ArraySpec, values: Array, errors: Array, k: int) -> Array:
    """Say, for each of the first k values, which values equal it within their errors."""
    deviations = spec.xp.sqrt(values)
    errors = errors + EIGH_ERROR * spec.eps * deviations * deviations[..., :1]
    eigengaps = values[..., :k, None] - values[..., None, :]
    return spec.xp.abs(eigengaps) <= errors[..., :k, None] + errors[..., None, :]


def follow(
    spec: ArraySpec, change: Change, eigen: Eigen, together: Array
) -> tuple[Array, Array]:
    """Return the first k eigenvectors with derivatives, and the `change` in their basis.

    `together` is a k × m mask of pairs of vectors. The vectors of a marked pair move with
    their span but do not rotate within it, so their eigengap is never a divisor. An
    eigenvector that is missing or zero is treated as having the eigenvalue 0.
    """
    xp, k = spec.xp, together.shape[-2]
    kept = eigen.leading(k)
    values, vectors = kept.values, kept.vectors
    gaps = values[..., None] - eigen.values[..., None, :]
    inverse_gaps = xp.where(together, 0.0, 1 / gaps)
    inverse_values = xp.where(values > 0, 1 / safe_divisor(spec, values), 0.0)[
        ..., None
    ]
    moved = vectors
    for _ in range(change.order):
        pull = change.times(moved)
        coupling = xp.where(together[..., :k], pull @ vectors.mT, 0.0)
        pull = pull - coupling @ moved
        along = pull @ eigen.vectors.mT
        moved = vectors + (along * (inverse_gaps - inverse_values)) @ eigen.vectors
        moved = moved + pull * inverse_values
    overlap = moved @ moved.mT
    moved = moved - 0.5 * zero_with_derivatives(spec, overlap) @ moved
    if change.order > 1:
        limit = _twice_differentiable(spec, coupling)
        moved, coupling = moved + limit, coupling + limit
    return moved, (coupling + coupling.mT) / 2


def _twice_differentiable(spec: ArraySpec, zero: Array) -> Array:
    """Return a zero with two derivatives of zero, and a third that is not finite.

    The corrections stop at the second order, so a finite third derivative would be wrong.
    """
    return spec.xp.abs(spec.xp.sum(zero, axis=(-2, -1), keepdims=True)) ** 2.5


def remainder_rows(
    spec: ArraySpec, z: Array, basis: Array, is_null: Array, has_weight: Array
) -> Array:
    """Return k rows R that equal zero, where RᵀR is the covariance outside `basis`.

    A change in low-rank data adds variance in directions that no fixed null components
    contain. That variance is of second order, and the derivatives of these rows carry it.
    Row i of R is used only where `is_null[i]` is true, and `basis` is zero there.
    `has_weight` is 1 for each row of `z` that has a weight.
    """
    k, scores = basis.shape[-2], z @ basis.mT
    # Complete the left singular vectors. Each new one combines the rows of z to zero.
    left = with_null_directions(spec, spec.detach(scores).mT, is_null, k)
    left = orthonormal(spec, unit_rows(spec, left * has_weight.mT))
    rows = padded(spec, left @ (z - scores @ basis), k, -2)
    return zero_with_derivatives(spec, rows)


def change_in_power(spec: ArraySpec, values: Array, change: Array, p: float) -> Array:
    """Return (A + change)^p - A^p, where A is diagonal with these positive values.

    This uses the divided differences of Daleckii and Krein, or their limits where two
    values are close.
    """
    xp, a, b = spec.xp, values[..., :, None], values[..., None, :]
    near = xp.abs(a - b) <= spec.eps ** (1 / 3) * a
    inverse_gaps = xp.where(near, 0.0, 1 / (a - b))
    slope, mean = p * values ** (p - 1), (a + b) / 2
    tangent = (slope[..., :, None] + slope[..., None, :]) / 2
    first = xp.where(near, tangent, (a**p - b**p) * inverse_gaps)
    bend = (p - 1) / 2 * tangent / mean
    second = xp.where(near, bend, (slope[..., None] - first) * inverse_gaps)
    # An infinite factor would turn the zeros that it multiplies into NaN.
    linear, curved = (
        xp.where(xp.isfinite(x), x, 0.0) * change for x in (first, second)
    )
    half = (linear @ change) * inverse_gaps + xp.where(near, curved @ change, 0.0) / 2
    return linear + half + half.mT + _twice_differentiable(spec, change)
