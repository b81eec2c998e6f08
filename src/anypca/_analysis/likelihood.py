"""The fit as a Gaussian: kept variances along the components, noise across the rest.

M. Tipping and C. Bishop, "Probabilistic principal component analysis", 1999.
"""

import math
from collections.abc import Callable

from .._backends import HOST, Array, ArraySpec, Buffer
from .._core import affine
from .._core.model import Model
from .._core.pca import Centring, centre
from .._core.scaling import split
from .._data import DataMatrix
from .._errors import out_of_range
from .._fit.finish import spectrum_on_host
from .._fit.project import cached, checked


def covariance(model: Model, power: int = 1) -> Array:
    """Return the model's d × d covariance, or with `power` -1 its inverse."""
    if model.n_dropped:
        raise ValueError(
            f"The model says nothing of {model.n_dropped} columns that are missing or "
            "have no weight, so it has no d × d matrix. Drop them, and fit again."
        )
    if power < 0:
        check_regular(model)
    spec, wide = model.spec, model.spec.factorization
    with spec.exact():
        v, noise = wide.asarray(model.components), model.noise_variance
        across = noise**power if model.k < model.d else 0.0
        along = wide.asarray(model.variances) ** power - across
        matrix = (v.T * along) @ v + across * wide.eye(model.d)
        if model.scale is not None:
            scale = wide.asarray(model.scale) ** power
            matrix = matrix * scale * scale[:, None]
        matrix = spec.asarray(matrix)
        if not spec.xp.all(spec.xp.isfinite(matrix)):
            raise out_of_range("The matrix's entries", f"float{spec.bits}")
        return matrix


def log_density(model: Model, data: DataMatrix) -> Array:
    """Return each row's log-likelihood, in the units of the data."""
    constant = cached(model, data.spec, "constant", lambda: _log_constant(model))
    xp, noise = data.spec.xp, math.sqrt(model.noise_variance)

    def of_parts(_: Array, white: Array, residual: Array) -> Array:
        distance = xp.sum(white**2, axis=1)
        if model.k < model.d:
            distance = distance + xp.sum((residual / noise) ** 2, axis=1)
        return constant - distance / 2

    return map_parts(model, of_parts, None, data)


def map_parts(
    model: Model,
    function: Callable[[Array, Array, Array], Array],
    width: int | None,
    data: DataMatrix,
) -> Array:
    """Apply a function of the scores, the whitened scores and the residuals."""
    spec = data.spec
    by, v, gain = on_device(model, spec)

    def part(rows: DataMatrix, span: slice, buffer: Buffer | None, _: Array) -> Array:
        z = centre(spec, rows.read(span), by, buffer)
        return function(*affine.parts(z, v, gain))

    return checked(data, data.map(part, width))


def on_device(model: Model, spec: ArraySpec) -> tuple[Centring, Array, Array]:
    """Return the centring, the components and the inverse deviations of their scores."""
    return cached(model, spec, "parts", lambda: _moved(model, spec))


def _moved(model: Model, spec: ArraySpec) -> tuple[Centring, Array, Array]:
    wide = model.spec.factorization
    exact = wide.asarray(model.mean), wide.asarray(model.mean_lo)
    shift, shift_lo = map(spec.copy, split(spec.bits, *exact))
    scale = model.scale
    inv_scale = None if scale is None else spec.copy(1 / wide.asarray(scale))
    gain = spec.copy(affine.gain(wide, model, 0.0, 0.5))
    return Centring(shift, shift_lo, inv_scale), spec.copy(model.components), gain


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
    variances, floor = spectrum_on_host(model)
    return int((variances > floor).sum())


def check_regular(model: Model) -> None:
    real = count_real(model)
    if real < model.k or (model.k < model.dimension and not model.residual_variance):
        raise ValueError(
            f"The model's covariance is singular: beyond rounding noise, the data "
            f"spans only {real} of {model.dimension} dimensions. It has a likelihood and a "
            f"precision only with n_components below {real}."
        )
