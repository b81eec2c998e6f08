"""The fit as a Gaussian: kept variances along the components, noise across the rest.

M. Tipping and C. Bishop, "Probabilistic principal component analysis", 1999.
"""

import math
from collections.abc import Callable

from ._backend import Array, Place, full_precision
from ._model import Model
from ._projection import cached, map_rows, whitening_gain
from ._rows import Rows
from ._scaling import split
from ._validation import out_of_range


def covariance(model: Model, power: int = 1) -> Array:
    """Return the model's d × d covariance, or with `power` -1 its inverse."""
    if power < 0:
        _check_regular(model)
    place, wide = model.place, model.place.wide
    with full_precision(place):
        v, noise = wide.put(model.components), model.noise_variance
        across = noise**power if model.k < model.d else 0.0
        along = wide.put(model.variances) ** power - across
        matrix = (v.T * along) @ v + across * wide.eye(model.d)
        if model.scale is not None:
            scale = wide.put(model.scale) ** power
            matrix = matrix * scale * scale[:, None]
        matrix = place.put(matrix)
        if not place.xp.all(place.xp.isfinite(matrix)):
            raise out_of_range("The matrix's entries", f"float{place.bits}")
        return matrix


def log_density(model: Model, rows: Rows) -> Array:
    """Return each row's log-likelihood, in the units of the data."""
    constant = cached(model, ("constant",), lambda: _log_constant(model))
    xp, noise = rows.place.xp, math.sqrt(model.noise_variance)

    def of_parts(_: Array, white: Array, residual: Array) -> Array:
        distance = xp.sum(white**2, axis=1)
        if model.k < model.d:
            distance = distance + xp.sum((residual / noise) ** 2, axis=1)
        return constant - distance / 2

    return map_parts(model, rows, of_parts)


def map_parts(
    model: Model, rows: Rows, function: Callable[[Array, Array, Array], Array]
) -> Array:
    """Apply a function of the scores, the whitened scores and the residuals."""
    place = rows.place
    mean, tail, scale, v, gain = cached(
        model, ("parts", place.key), lambda: _moved(model, place)
    )

    def of_block(x: Array, _: object) -> Array:
        z = (place.put(x) - mean - tail) / scale
        scores = z @ v.T
        # Subtracting squared lengths would cancel for rows near the subspace.
        return function(scores, scores * gain, z - scores @ v)

    return map_rows(rows, of_block)


def _moved(model: Model, place: Place) -> tuple[Array, ...]:
    wide = model.place.wide
    mean = split(place, wide.put(model.mean), wide.put(model.mean_tail))
    scale = wide.ones(1) if model.scale is None else model.scale
    gain = whitening_gain(wide, wide.put(model.variances), wide.put(model.floors))
    return *mean, *map(place.own, (scale, model.components, gain))


def _log_constant(model: Model) -> float:
    _check_regular(model)
    wide, xp = model.place.wide, model.place.wide.xp
    log_volume = float(xp.sum(xp.log(wide.put(model.variances))))
    if model.k < model.d:
        log_volume += (model.d - model.k) * math.log(model.noise_variance)
    if model.scale is not None:
        log_volume += 2 * float(xp.sum(xp.log(wide.put(model.scale))))
    return -(model.d * math.log(2 * math.pi) + log_volume) / 2


def _check_regular(model: Model) -> None:
    with full_precision(model.place):
        real = int(model.place.xp.count_nonzero(model.variances > model.floors))
    if real < model.k or (model.k < model.d and not model.leftover):
        raise ValueError(
            f"The model's covariance is singular: beyond rounding noise, the data "
            f"spans only {real} of {model.d} dimensions. It has a likelihood and a "
            f"precision only with n_components below {real}."
        )
