"""The fit as a Gaussian: kept variances along the components, noise across the rest.

M. Tipping and C. Bishop, "Probabilistic principal component analysis", 1999.
"""

import math

from .._backends import HOST, Array, ArraySpec, memory
from .._data import DataMatrix
from .._errors import out_of_range
from .apply import map_parts
from .maps import RowParts, squared_length
from .model import Model, PerFit, per_fit, per_fit_in

np = HOST.xp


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
    memory.require_square(float64, model.d, remedy, stack=model.stack)
    with spec.exact():
        xp, v = float64.xp, float64.asarray(model.components)
        noise = model.noise_variance + 0 * model.totals
        across = float64.asarray(np.where(noise > 0, noise**power, 0.0))
        variances = float64.asarray(model.variances)
        along = xp.where(variances > 0, variances**power, 0.0) - across
        matrix = (v.mT * along[..., None, :]) @ v
        matrix = matrix + across[..., None] * float64.eye(model.d)
        if model.scale is not None:
            scale = float64.asarray(model.scale) ** power
            matrix = matrix * scale[..., None, :] * scale[..., None]
        matrix = spec.asarray(matrix)
        if not spec.xp.all(spec.xp.isfinite(matrix)):
            raise out_of_range("The matrix's entries", f"float{spec.bits}")
        return matrix


def log_density(model: Model, data: DataMatrix) -> Array:
    """Return each row's log-likelihood, in the units of the data."""
    spec = data.spec
    constant = model.cached(
        spec, "constant", lambda: per_fit_in(spec, _log_constant(model))
    )

    def of_parts(parts: RowParts) -> Array:
        return constant - squared_distance(model, spec, parts) / 2

    return map_parts(of_parts, None, False, model, data)


def squared_distance(model: Model, spec: ArraySpec, parts: RowParts) -> Array:
    """Return each row's squared Mahalanobis distance from the mean."""
    distance = squared_length(parts.whitened)
    if model.may_be_padded or model.k < model.dimension:
        gain = model.cached(
            spec, "noise gain", lambda: per_fit_in(spec, _noise_gain(model))
        )
        distance = distance + squared_length(parts.residuals * gain)
    return distance


def _noise_gain(model: Model) -> Array:
    has_noise = model.counts < model.dimension
    return np.where(has_noise, model.noise_variance, np.inf)[..., None] ** -0.5


def _log_constant(model: Model) -> Array:
    check_regular(model)
    variances = np.where(model.is_kept, model.spectrum.variances, 1.0)
    noise = np.where(model.counts < model.d, model.noise_variance, 1.0)
    log_volume = HOST.row_sum(np.log(variances)) + (model.d - model.counts) * np.log(
        noise
    )
    if model.scale is not None:
        log_volume += 2 * HOST.row_sum(np.log(HOST.asarray(model.scale)))
    return -(model.d * math.log(2 * math.pi) + log_volume) / 2


def count_real(model: Model) -> PerFit:
    """Return how many components have a variance beyond rounding noise."""
    spectrum = model.spectrum
    return per_fit(HOST.row_sum(spectrum.variances > spectrum.noise_floor))


def is_singular(model: Model) -> PerFit:
    has_no_noise = (model.counts < model.dimension) & (model.discarded.variance == 0)
    return per_fit(has_no_noise | (count_real(model) < model.counts))


def check_regular(model: Model) -> None:
    if np.any(singular := is_singular(model)):
        real = int(np.min(np.where(singular, count_real(model), model.d)))
        remedy = f"Fit again with n_components below {real}."
        if real < 2:
            remedy = "They need data that varies in at least two directions."
        whose = "A fit's" if model.may_be_padded else "The model's"
        raise ValueError(
            f"{whose} covariance is singular: beyond rounding noise, the data spans "
            f"only {real} of {model.dimension} dimensions, so there is no likelihood or "
            f"precision matrix. {remedy}"
        )
