"""The whitening layer's fit, which starts from a covariance about the origin."""

from dataclasses import replace

from ..._backends import Array, ArraySpec
from ..._core.components import without_null_variances
from ..._core.eigen import Eigen, safe_divisor
from ..._core.model import Axes
from ..._options import Whitening
from . import fit, gradients


def axes_of(
    spec: ArraySpec, matrix: Array, k: int, whitening: Whitening, eps: float
) -> Axes:
    """Return the axes that whiten products made at `eps`; NaN if they are not finite."""
    xp, fixed = spec.xp, spec.detach(matrix)
    unit = safe_divisor(spec, xp.sum(xp.linalg.diagonal(fixed), axis=-1, keepdims=True))
    difference = spec.asarray((matrix - fixed) / unit[..., None])
    fixed = fixed / unit[..., None]
    float64 = spec.accumulation if spec.is_traced(matrix) else spec.factorization
    fixed = float64.asarray(xp.where(xp.isfinite(fixed), fixed, 0.0))

    eigen, errors = fit.of_products(float64, fixed, eps)
    values = without_null_variances(float64, eigen.values, errors, matrix.shape[-1])
    eigen = replace(eigen, values=values)
    if whitening.kind != "zca":  # which depends on neither signs nor null directions
        kept = fit.orthonormal_components(float64, eigen.leading(k), None)
        eigen = fit.with_signed(float64, eigen, kept, errors[..., :k], 32)
    errors = spec.asarray(errors)
    found = fit.Decomposed(
        eigen=Eigen(
            values=spec.asarray(eigen.values), vectors=spec.asarray(eigen.vectors)
        ),
        errors=errors,
        # With a `whiten_eps`, no gain is large enough to need a floor.
        noise_floor=errors[..., :k] * float(not whitening.eps),
        unit=spec.asarray(unit),
    )

    def change(rows: Array) -> Array:
        return rows @ difference

    if whitening.kind != "zca":
        return gradients.following(spec, found, change)
    axes = gradients.about_origin(spec, found, found.eigen.leading(k))
    return replace(axes, span=gradients.zca_span(spec, found, change, whitening.eps))
