"""What a fitted model says of rows that have missing values."""

import math
from collections.abc import Callable
from functools import partial

from .._backends import HOST, Array, ArraySpec
from .._core import ppca
from .._core.centring import Centring
from .._core.eigen import safe_divisor
from .._core.model import Model
from .._data import DataMatrix
from .._data.blocks import cut
from .._data.filled import Filled, observed_part
from .._fit.missing.em import LEAST_NOISE
from .._fit.project import cached, checked
from .likelihood import check_regular

# Each row needs a k × k matrix. Rows are taken so many entries of those at a time, but no
# fewer than so many rows.
_ENTRIES, _FEWEST_ROWS = 2**22, 16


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
    by, factors = cached(model, spec, "factors", partial(_factors, model, spec))
    logs = spec.xp.log(safe_divisor(spec, by.inv_scale))

    def of_block(x: Array) -> Array:
        z, seen = observed_part(spec, x, by)
        return ppca.log_density(spec, factors, z, seen) + seen @ logs

    def part(rows: DataMatrix, span: slice, *_: object) -> Array:
        return _in_parts(spec, of_block, rows.read(span), model.k)

    return checked(data, data.map(part, None))


def _any_missing(spec: ArraySpec, x: Array) -> bool:
    return spec.is_traced(x) or bool(spec.xp.any(spec.xp.isnan(x)))


def _fill(model: Model, own: ArraySpec, x: Array, _: slice | None) -> Array:
    spec, xp, x = own.accumulation, own.xp, own.asarray(x)
    if not _any_missing(own, x):
        return x
    by, factors = cached(model, spec, "factors", partial(_factors, model, spec))
    assert by.inv_scale is not None
    scale = xp.where(by.inv_scale > 0, 1 / by.inv_scale, 0.0)
    if not _any_missing(own, xp.where(by.inv_scale > 0, x, 0.0)):  # a land mask alone
        return xp.where(xp.isnan(x), own.asarray(by.shift), x)

    def of_block(x: Array) -> Array:
        t = ppca.posterior(spec, factors, *observed_part(spec, x, by)).mean
        expected = (t @ factors.loadings.T) * scale + by.shift_lo + by.shift
        return xp.where(xp.isnan(x), own.asarray(expected), x)

    return _in_parts(spec, of_block, x, model.k)


def _in_parts(
    spec: ArraySpec, function: Callable[[Array], Array], x: Array, k: int
) -> Array:
    spans = cut(x.shape[0], max(_FEWEST_ROWS, _ENTRIES // k**2)) or [slice(0, 0)]
    return spec.xp.concat([function(x[span, :]) for span in spans])


def _factors(model: Model, spec: ArraySpec) -> tuple[Centring, ppca.Factors]:
    """Return the model as factors of rows that are scaled to a total variance of 1."""
    float64, unit = model.spec.factorization, model.total or 1.0
    values = HOST.asarray(model.variances) / unit
    noise = model.noise_variance / unit if model.k < model.dimension else values[-1]
    roots = float64.asarray(HOST.xp.maximum(values - noise, 0) ** 0.5)
    loadings = spec.copy(float64.asarray(model.components).mT * roots)
    inv_scale = float64.asarray(model.in_use) / math.sqrt(unit)
    if model.scale is not None:
        inv_scale = inv_scale / float64.asarray(model.scale)
    by = Centring(shift=model.mean, shift_lo=model.mean_lo, inv_scale=inv_scale)
    noise = max(float(noise), LEAST_NOISE[spec.bits])
    factors = ppca.Factors(loadings=loadings, offset=spec.zeros(model.d), noise=noise)
    return by.converted(spec.copy), factors
