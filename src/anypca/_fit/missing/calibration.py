"""Give T² and Q of a row with gaps the distribution that they have for complete rows.

Filling shrinks both, by amounts that depend on which columns are missing. To find those, a
few rows whose products add up to the model's covariance get the same gaps, and are filled
in turn. Each statistic is about a scaled χ², whose cube root is nearly normal (Wilson and
Hilferty, 1931), so quantiles are matched on that scale.
"""

from dataclasses import replace
from typing import Literal

from ..._backends import Array, ArraySpec, noise
from ..._core import ppca
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._data.blocks import cut
from ..._data.filled import Filled, observed_part
from ..._model.apply import projector
from ..._model.maps import RowParts, row_parts
from ..._model.model import Model
from .imputation import any_missing
from .of_model import for_filling

# If an exact root of the covariance has more rows than this, as many random ones stand in.
_DRAWS, _SEED = 96, 0xCA11_B8
_ENTRIES = 2**20  # of the filled draws that are held at once
Part = Literal["whitened", "residuals"]  # whose squared length is T², or Q


def as_if_complete(
    model: Model, name: Part, parts: RowParts, rows: DataMatrix, span: slice
) -> RowParts:
    """Scale one part of each row that has missing values."""
    if not isinstance(rows, Filled) or (
        name == "residuals" and not model.discarded.variance
    ):
        return parts
    x, spec = rows.spec.asarray(rows.inner.read(span)), rows.spec.accumulation
    if not any_missing(rows.spec, x):
        return parts
    xp, by, part = spec.xp, for_filling(model, spec).centring, getattr(parts, name)
    assert by.inv_scale is not None
    unit = model.discarded.variance**0.5 if name == "residuals" else 1.0
    whole, seen = spec.asarray(by.inv_scale > 0)[None, :], observed_part(spec, x, by)[1]
    spans = cut(x.shape[0], max(1, _ENTRIES // (_DRAWS * model.d)))
    each = [_shape(model, spec, name, seen[some, :], unit) for some in spans]
    mean, skew = (xp.concat(column) for column in zip(*each, strict=True))
    usual_mean, usual_skew = _shape(model, spec, name, whole, unit)

    found = xp.sum((spec.asarray(part) / unit) ** 2, axis=1)
    is_matched = (
        xp.any(seen < whole, axis=1) & (found > 0) & (mean > spec.eps * usual_mean)
    )
    found, mean = (xp.where(is_matched, y, 1.0) for y in (found, mean))
    normal = ((found / mean) ** (1 / 3) - 1 + skew) / skew**0.5
    root = xp.maximum(1 - usual_skew + normal * usual_skew**0.5, spec.eps)
    gains = xp.where(is_matched, (usual_mean * root**3 / found) ** 0.5, 1.0)
    return replace(parts, **{name: part * rows.spec.asarray(gains)[:, None]})


def _shape(
    model: Model, spec: ArraySpec, name: Part, seen: Array, unit: float
) -> tuple[Array, Array]:
    """Return the statistic's mean for each pattern, and 2/9 over its degrees of freedom."""
    xp, (by, factors), onto = spec.xp, for_filling(model, spec), projector(model, spec)
    w, (d, q) = factors.loadings, factors.loadings.shape
    count = min(d + q, _DRAWS)
    mix = spec.eye(count)
    if is_random := count < d + q:
        mix = noise(spec, _SEED, slice(0, count), d + q) * ((d + q) / count) ** 0.5
    draws = mix[:, :q] @ w.mT + mix[:, q:] * factors.noise**0.5
    posterior = ppca.posterior(spec, factors, 0 * seen, seen)
    known = draws * seen[:, None, :]
    t = known @ w @ posterior.covariance() / factors.noise
    filled = known + (t @ w.mT) * (1 - seen)[:, None, :]

    own = onto.centring
    scale = (1.0 if own.inv_scale is None else own.inv_scale) / safe_divisor(
        spec, by.inv_scale
    )
    found = row_parts(filled * scale, onto.components, onto.inv_deviations)
    y = getattr(found, name) / unit
    lengths, products = xp.sum(y * y, axis=2), y @ y.mT
    mean, squares = xp.sum(lengths, axis=1), xp.sum(products * products, axis=(1, 2))
    if is_random:  # a draw's product with itself would bias the estimate
        squares = (squares - xp.sum(lengths * lengths, axis=1)) * count / (count - 1)
    if model.remaining_moments is not None:  # it is in every row, filled or not
        left_in = spec.asarray(model.remaining_moments)[:1, :]
        parts = row_parts(left_in, onto.components, onto.inv_deviations)
        of_mean = getattr(parts, name)[0, :] / unit
        size, along = of_mean @ of_mean, y @ of_mean
        squares = squares + size**2 + 2 * xp.sum(along * along, axis=1)
        mean = mean + size
    shares = xp.maximum(squares / safe_divisor(spec, mean) ** 2, 1 / d)
    return mean, 2 / 9 * shares
