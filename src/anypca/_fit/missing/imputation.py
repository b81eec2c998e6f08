"""Fill in missing values from a fitted model, and give such rows' log-likelihood."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..._backends import HOST, Array, ArraySpec
from ..._core import ppca
from ..._core.centring import Centring
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.blocks import cut
from ..._data.filled import Filled, observed_part
from ..._model.apply import checked, projector
from ..._model.likelihood import check_regular, is_singular, squared_distance
from ..._model.maps import row_parts
from ..._model.model import Model
from .gaussian import Frame, Gaussian, of_model

# Each row needs a few k × k matrices. Rows are taken in blocks for which those matrices
# have up to this many entries.
_ENTRIES = 2**24
# Rounding error may leave a kept variance at this fraction of the noise, but no lower.
_NEARLY_NOISE = 0.98


def filling(
    model: Model, function: Callable[[DataMatrix], Array], data: DataMatrix
) -> Array:
    """Apply a function to rows with each missing value at its expected value."""
    whole = data.is_sparse and not _any_missing(data.spec, data.x)
    return function(data if whole else Filled(data, partial(_fill, model)))


def imputed(data: DataMatrix) -> Array:
    copies = data.map(lambda rows, span, *_: rows.spec.copy(rows.read(span)), data.d)
    return checked(data, copies)


def blanking(
    model: Model, function: Callable[[DataMatrix], Array], data: DataMatrix
) -> Array:
    """Apply a function that gives rows, and put NaN in the columns that were never seen."""
    return model.blanked(function(data))


def log_density(model: Model, data: DataMatrix) -> Array:
    """Return the log-likelihood of each row's observed entries, in their units."""
    check_regular(model)
    spec = data.spec.accumulation
    by, factors = model.cached(spec, "factors", partial(_factors, model, spec))
    fit, unit = projector(model, spec), _unit(model)
    logs = spec.xp.log(safe_divisor(spec, by.inv_scale))

    def of_block(x: Array) -> Array:
        z, seen = observed_part(spec, x, by)
        t = ppca.posterior(spec, factors, z, seen)
        # The observed entries have the same Mahalanobis distance as the filled row. This
        # filling minimises that distance, so an error in t has only a second-order effect.
        z = spec.xp.where(seen > 0, z - factors.offset, t.mean @ factors.loadings.mT)
        parts = row_parts(z * unit, fit.components, fit.inv_deviations)
        distance = squared_distance(model, spec, parts)
        return ppca.log_normaliser(factors, t, seen) - distance / 2 + seen @ logs

    def part(rows: DataMatrix, span: slice, *_: object) -> Array:
        return _in_parts(spec, of_block, rows.read(span), model.k)

    return checked(data, data.map(part, None))


def _any_missing(spec: ArraySpec, x: Array) -> bool:
    return spec.is_traced(x) or bool(spec.xp.any(spec.xp.isnan(x)))


def _fill(model: Model, own: ArraySpec, x: Array, _: slice | None) -> Array:
    spec, xp, x = own.accumulation, own.xp, own.asarray(x)
    if not _any_missing(own, x):
        return x
    by, factors = model.cached(spec, "factors", partial(_factors, model, spec))
    assert by.inv_scale is not None
    scale = xp.where(by.inv_scale > 0, 1 / by.inv_scale, 0.0)
    # Only unused columns have missing values, as with a land mask.
    if not _any_missing(own, xp.where(by.inv_scale > 0, x, 0.0)):
        return xp.where(xp.isnan(x), own.asarray(by.shift), x)

    def of_block(x: Array) -> Array:
        t = ppca.posterior(spec, factors, *observed_part(spec, x, by)).mean
        expected = factors.fitted(t) * scale + by.shift
        return xp.where(xp.isnan(x), own.asarray(expected), x)

    return _in_parts(spec, of_block, x, model.k)


def _in_parts(
    spec: ArraySpec, function: Callable[[Array], Array], x: Array, k: int
) -> Array:
    spans = cut(
        x.shape[0], max(1, _ENTRIES // ppca.entries_per_row(x.shape[1], k))
    ) or [slice(0, 0)]
    return spec.xp.concat([function(x[span, :]) for span in spans])


def _unit(model: Model) -> float:
    return math.sqrt(model.total) or 1.0


def _with_enough_noise(model: Model, spec: ArraySpec, gaussian: Gaussian) -> Gaussian:
    """Give a singular model a little noise, to approximate its limit of zero noise.

    A new row may lie off the subspace. Rounding error in the loadings then moves its filled
    values in proportion to eps / noise, and the noise shrinks them by noise / (smallest
    variance). A noise of √eps times the smallest variance makes both errors small.
    """
    spectrum, float64 = model.spectrum, gaussian.spec
    is_real = spectrum.variances > spectrum.noise_floor
    if not is_real.any():
        return gaussian
    smallest = float(spectrum.variances[is_real].min()) / model.total
    noise = math.sqrt(max(model.spec.eps, spec.eps)) * smallest
    excess = gaussian.excess * float64.asarray(is_real[: gaussian.excess.shape[0]])
    return replace(gaussian, excess=excess, noise=max(noise, gaussian.noise))


def _as_fitted(model: Model) -> Model:
    """Sort the components by variance, undoing any order that `select` chose.

    Raise if a kept variance is below the noise, as a factor can only add to the noise.
    """
    spectrum = model.spectrum
    variances, least = (
        spectrum.variances,
        (spectrum.variances + spectrum.noise_floor).min(),
    )
    # A sketch underestimates every variance, and so overestimates the noise.
    if least < _NEARLY_NOISE * model.noise_variance and model.solver != "sketch":
        raise ValueError(
            "select() has discarded components that are larger than a kept one, so this "
            "fit cannot fill in missing values. Call impute on the whole fit first."
        )
    order = HOST.xp.argsort(-variances, stable=True).tolist()
    return model if order == sorted(order) else model.selected(tuple(order))


def _factors(model: Model, spec: ArraySpec) -> tuple[Centring, ppca.Factors]:
    """Return the model as factors of rows that are scaled to a total variance of 1."""
    model, float64 = _as_fitted(model), model.spec.factorization
    frame = Frame(
        shift=float64.asarray(spec.asarray(model.mean)),
        used=float64.asarray(model.in_use),
        unit=_unit(model),
        bits=spec.bits,
    )
    gaussian = of_model(model, frame, ddof=True)
    if is_singular(model):
        gaussian = _with_enough_noise(model, spec, gaussian)
    by, factors = gaussian.centring(spec), gaussian.factors(spec)
    loadings, offset = spec.copy(factors.loadings), spec.copy(factors.offset)
    return by.converted(spec.copy), replace(factors, loadings=loadings, offset=offset)
