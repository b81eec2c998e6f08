"""The whitening layer's fit, which starts from a covariance about the origin."""

from dataclasses import dataclass, replace

from ..._backends import Array, ArraySpec
from ..._core.accuracy import SVD_ERROR, variance_along
from ..._core.components import without_null_variances
from ..._core.eigen import Eigen, safe_divisor
from ..._core.model import Axes
from ..._options import Whitening
from . import fit, gradients


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """The eps of the products that made a covariance, and of the rows to whiten."""

    products: Array  # a number, or an array of no axes
    rows: float
    # The variance that a half type's rounding may give each column.
    halves: Array | None


def axes_of(
    spec: ArraySpec, matrix: Array, k: int, whitening: Whitening, rounding: Rounding
) -> Axes:
    """Return the axes that whiten a covariance; NaN if it is not finite."""
    xp, fixed = spec.xp, spec.detach(matrix)
    unit = safe_divisor(spec, xp.sum(xp.linalg.diagonal(fixed), axis=-1, keepdims=True))
    difference = spec.asarray((matrix - fixed) / unit[..., None])
    fixed = fixed / unit[..., None]
    float64 = spec.factorization
    if spec.is_traced(matrix):  # a tracer cannot be moved to the host
        spec.check_traceable()
        float64 = spec.accumulation
    fixed = float64.asarray(xp.where(xp.isfinite(fixed), fixed, 0.0))

    eigen, errors = _with_errors(float64, fixed, rounding)
    values = without_null_variances(float64, eigen.values, errors, matrix.shape[-1])
    eigen = replace(eigen, values=values)
    if whitening.kind != "zca":  # ZCA depends on neither signs nor null directions
        kept = fit.orthonormal_components(float64, eigen.leading(k), None)
        eigen = fit.with_signed(float64, eigen, kept, errors[..., :k], 32)
    values, errors, unit = map(spec.asarray, (eigen.values, errors, unit))
    vectors, floor = spec.asarray(eigen.vectors), errors
    if rounding.halves is not None:
        floor = floor + variance_along(vectors, spec.asarray(rounding.halves) / unit)
    if whitening.eps:  # in effect, raise an eps too small to damp rounding error
        values = xp.maximum(values, floor - whitening.eps / unit)
    found = fit.Decomposed(
        eigen=Eigen(values=values, vectors=vectors),
        errors=errors,
        noise_floor=floor[..., :k] * float(not whitening.eps),
        unit=unit,
    )

    def change(rows: Array) -> Array:
        return rows @ difference

    if whitening.kind != "zca":
        return gradients.following(spec, found, change)
    axes = gradients.about_origin(spec, found, found.eigen.leading(k))
    return replace(axes, span=gradients.zca_span(spec, found, change, whitening.eps))


def _with_errors(
    float64: ArraySpec, matrix: Array, rounding: Rounding
) -> tuple[Eigen, Array]:
    """Return the eigenpairs, and the variance along each that may be rounding error."""
    eps = rounding.products
    eps = eps if isinstance(eps, float) else float64.asarray(eps)
    eigen, errors = fit.of_products(float64, matrix, eps)
    of_rows = variance_along(eigen.vectors, float64.diagonal(matrix))
    errors = errors + (SVD_ERROR * rounding.rows) ** 2 * of_rows
    # Averaging saved states adds rounding error, which shows only as a negative eigenvalue.
    return eigen, float64.xp.maximum(errors, -eigen.values[..., -1:])
