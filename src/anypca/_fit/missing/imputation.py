"""Fill in missing values from a fitted model, and give such rows' log-likelihood."""

from collections.abc import Callable
from functools import partial

from ..._backends import Array, ArraySpec
from ..._core import ppca
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.blocks import cut
from ..._data.filled import Filled, observed_part
from ..._model.apply import RowFunction, checked, projector
from ..._model.likelihood import check_regular, squared_distance
from ..._model.maps import row_parts
from ..._model.model import Model
from .of_model import for_filling, for_likelihood, unit_of

# Each row needs a few k × k matrices. Rows are taken in blocks for which those matrices
# have up to this many entries.
_ENTRIES = 2**24


def filling(function: RowFunction, model: Model, data: DataMatrix) -> Array:
    """Apply a function to rows with each missing value at its expected value."""
    whole = data.is_sparse and not any_missing(data.spec, data.x)
    return function(model, data if whole else Filled(data, partial(_fill, model)))


def imputed(_: Model, data: DataMatrix) -> Array:
    copies = data.map(lambda rows, span, *_: rows.spec.copy(rows.read(span)), data.d)
    return checked(data, copies)


def blanking(function: RowFunction, model: Model, data: DataMatrix) -> Array:
    """Apply a function that gives rows, and put NaN in the columns that were never seen."""
    return model.blanked(function(model, data))


def log_density(model: Model, data: DataMatrix) -> Array:
    """Return the log-likelihood of each row's observed entries, in their units."""
    check_regular(model)
    spec = data.spec.accumulation
    by, factors = for_likelihood(model, spec)
    fit, unit = projector(model, spec), unit_of(model)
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


def any_missing(spec: ArraySpec, x: Array) -> bool:
    return spec.is_traced(x) or bool(spec.xp.any(spec.xp.isnan(x)))


def _fill(model: Model, own: ArraySpec, x: Array, _: slice | None) -> Array:
    spec, xp, x = own.accumulation, own.xp, own.asarray(x)
    if not any_missing(own, x):
        return x
    by, factors = for_filling(model, spec)
    assert by.inv_scale is not None
    scale = xp.where(by.inv_scale > 0, 1 / by.inv_scale, 0.0)
    # Only unused columns have missing values, as with a land mask.
    if not any_missing(own, xp.where(by.inv_scale > 0, x, 0.0)):
        return xp.where(xp.isnan(x), own.asarray(by.shift), x)

    def of_block(x: Array) -> Array:
        t = ppca.posterior(spec, factors, *observed_part(spec, x, by)).mean
        expected = factors.fitted(t) * scale + by.shift
        return xp.where(xp.isnan(x), own.asarray(expected), x)

    return _in_parts(spec, of_block, x, factors.loadings.shape[1])


def _in_parts(
    spec: ArraySpec, function: Callable[[Array], Array], x: Array, k: int
) -> Array:
    spans = cut(
        x.shape[0], max(1, _ENTRIES // ppca.entries_per_row(x.shape[1], k))
    ) or [slice(0, 0)]
    return spec.xp.concat([function(x[span, :]) for span in spans])
