"""The fit as a Gaussian: kept variances along the components, noise across the rest.

M. Tipping and C. Bishop, "Probabilistic principal component analysis", 1999.
"""

import math

from .._backends import HOST, Array, ArraySpec, memory
from .._data import DataMatrix
from .._errors import out_of_range
from .apply import map_parts
from .maps import RowParts
from .model import Model


def covariance(model: Model, power: int = 1) -> Array:
    """Return the model's d × d covariance, or with `power` -1 its inverse."""
    if model.n_dropped:
        raise ValueError(
            f"{model.n_dropped} columns are missing throughout or have no weight, so the "
            "model has no d × d matrix. Drop those columns, and fit again."
        )
    if power < 0:
        check_regular(model)
    spec, float64 = model.spec, model.spec.factorization
    remedy = (
        "Use components_, explained_variance_ and noise_variance_, which define it."
    )
    memory.require_square(float64, model.d, remedy)
    with spec.exact():
        v, noise = float64.asarray(model.components), model.noise_variance
        across = noise**power if model.k < model.d else 0.0
        along = float64.asarray(model.variances) ** power - across
        matrix = (v.T * along) @ v + across * float64.eye(model.d)
        if model.scale is not None:
            scale = float64.asarray(model.scale) ** power
            matrix = matrix * scale * scale[:, None]
        matrix = spec.asarray(matrix)
        if not spec.xp.all(spec.xp.isfinite(matrix)):
            raise out_of_range("The matrix's entries", f"float{spec.bits}")
        return matrix


def log_density(model: Model, data: DataMatrix) -> Array:
    """Return each row's log-likelihood, in the units of the data."""
    constant = model.cached(data.spec, "constant", lambda: _log_constant(model))

    def of_parts(parts: RowParts) -> Array:
        return constant - squared_distance(model, data.spec, parts) / 2

    return map_parts(model, of_parts, None, False, data)


def squared_distance(model: Model, spec: ArraySpec, parts: RowParts) -> Array:
    """Return each row's squared Mahalanobis distance from the mean."""
    xp, noise = spec.xp, math.sqrt(model.noise_variance)
    distance = xp.sum(parts.whitened**2, axis=1)
    if model.k < model.dimension:
        distance = distance + xp.sum((parts.residuals / noise) ** 2, axis=1)
    return distance


def _log_constant(model: Model) -> float:
    check_regular(model)
    log_volume = float(HOST.xp.log(HOST.asarray(model.variances)).sum())
    if model.k < model.d:
        log_volume += (model.d - model.k) * math.log(model.noise_variance)
    if model.scale is not None:
        log_volume += 2 * float(HOST.xp.log(HOST.asarray(model.scale)).sum())
    return -(model.d * math.log(2 * math.pi) + log_volume) / 2


def count_real(model: Model) -> int:
    """Return how many components have a variance beyond rounding noise."""
    spectrum = model.spectrum
    return int((spectrum.variances > spectrum.noise_floor).sum())


def is_singular(model: Model) -> bool:
    has_no_noise = model.k < model.dimension and not model.discarded.variance
    return has_no_noise or count_real(model) < model.k


def check_regular(model: Model) -> None:
    if is_singular(model):
        real = count_real(model)
        remedy = f"Fit again with n_components below {real}."
        if real < 2:
            remedy = "They need data that varies in at least two directions."
        raise ValueError(
            "The model's covariance is singular: beyond rounding noise, the data spans "
            f"only {real} of {model.dimension} dimensions, so there is no likelihood or "
            f"precision matrix. {remedy}"
        )
