"""The whitening layer's fit, which starts from a covariance about the origin."""

from dataclasses import dataclass, replace

from .._backends import Array, ArraySpec
from .._core.accuracy import SVD_ERROR, eigenpairs_with_errors, variance_along
from .._core.eigen import Eigen, safe_divisor
from .._core.perturbation import Change
from .._model.axes import Axes
from .._options import Options, Whitening
from .derivatives import Decomposed, about_origin, following, zca_span
from .finish import Found, finish

# Ties in the sign rule get float32's margin, so that `double()` flips no sign.
_SIGN_BITS = 32
_ABOUT_ORIGIN = Options(n_components=None, center=False, standardize=False, ddof=0)


@dataclass(frozen=True, kw_only=True)
class BatchErrors:
    """The eps of the products that made a covariance, and of the rows to whiten."""

    products: Array  # a number, or an array of no axes
    rows: float
    # The variance that a half type's rounding may give each column.
    halves: Array | None


def whitening_axes(
    spec: ArraySpec, matrix: Array, k: int, whitening: Whitening, rounding: BatchErrors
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
    noise = float64.zeros(fixed.shape[-1])
    if rounding.halves is not None:
        noise = float64.asarray(spec.asarray(rounding.halves) / spec.asarray(unit))
    d = fixed.shape[-1]
    pairs = Found(
        spec=float64,
        vectors=eigen.vectors,
        noise=noise,
        small=float64,
        values=eigen.values,
        errors=errors,
        rank=float64.ones(1) * d,
    )
    # ZCA depends on neither signs nor null directions.
    done = finish(
        pairs, _ABOUT_ORIGIN, d, _SIGN_BITS, directions=whitening.kind != "zca"
    )
    values, vectors, floor, errors, unit = map(
        spec.asarray, (done.variances, done.components, done.noise_floor, errors, unit)
    )
    if whitening.eps:  # in effect, raise an eps too small to damp rounding error
        values = xp.maximum(values, floor - whitening.eps / unit)
    found = Decomposed(
        eigen=Eigen(values=values, vectors=vectors),
        errors=errors,
        noise_floor=floor[..., :k] * float(not whitening.eps),
        unit=unit,
    )

    change = Change(times=lambda rows: rows @ difference)
    if whitening.kind != "zca":
        return following(spec, found, change)
    basis, coupling = zca_span(spec, found, change, whitening.eps)
    axes = about_origin(spec, found, found.eigen.leading(k))
    return replace(axes, basis=basis, coupling=coupling)


def _with_errors(
    float64: ArraySpec, matrix: Array, rounding: BatchErrors
) -> tuple[Eigen, Array]:
    """Return the eigenpairs, and the variance along each that may be rounding error."""
    eps = rounding.products
    eps = eps if isinstance(eps, float) else float64.asarray(eps)
    eigen, errors = eigenpairs_with_errors(float64, matrix, eps)
    of_rows = variance_along(eigen.vectors, float64.diagonal(matrix))
    errors = errors + (SVD_ERROR * rounding.rows) ** 2 * of_rows
    # Averaging saved states adds rounding error, which shows only as a negative eigenvalue.
    return eigen, float64.xp.maximum(errors, -eigen.values[..., -1:])
