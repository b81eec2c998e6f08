"""A fitted model as the factors that `ppca` applies to rows with missing values."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..._backends import HOST, ArraySpec
from ..._core import ppca
from ..._core.centring import Centring
from ..._model.likelihood import is_singular
from ..._model.model import Model
from .gaussian import unpacked
from .implied import has_few_rows, implied

# A new row may break an exact relation between columns. Rounding error in the loadings then
# moves its fills by eps over the noise. So a column's noise is at least this share of its
# variance, keyed by the bits of the model.
_LEAST_NOISE = {32: 1e-5, 64: 1e-8}
# Rounding error may leave a kept variance at this fraction of the noise, but no lower.
_NEARLY_NOISE = 0.98


class Prepared(NamedTuple):
    centring: Centring  # takes rows to the units of the factors
    factors: ppca.Factors


def for_filling(model: Model, spec: ArraySpec) -> Prepared:
    """Return the model that EM has fitted, or else the one that the components imply."""

    def make() -> Prepared:
        if (filler := model.filler) is None:
            is_whole = model.k == model.dimension or not model.discarded.variance
            if is_whole and model.remaining_moments is None and not has_few_rows(model):
                return _probabilistic(model, spec)  # that is the data's own covariance
            _check_leading(model)
            filler = implied(model)
        filler = model.spec.factorization.asarray(filler)
        gaussian = unpacked(filler, spec, _LEAST_NOISE[min(model.spec.bits, spec.bits)])
        return _copied(spec, gaussian.centring(spec), gaussian.factors(spec))

    return model.cached(spec, "filling", make)


def for_likelihood(model: Model, spec: ArraySpec) -> Prepared:
    return model.cached(spec, "likelihood", lambda: _probabilistic(model, spec))


def unit_of(model: Model) -> float:
    return math.sqrt(model.total) or 1.0


def _copied(spec: ArraySpec, by: Centring, factors: ppca.Factors) -> Prepared:
    loadings, offset = spec.copy(factors.loadings), spec.copy(factors.offset)
    factors = replace(factors, loadings=loadings, offset=offset)
    return Prepared(by.converted(spec.copy), factors)


def _check_leading(model: Model) -> None:
    least = (model.spectrum.variances + model.spectrum.noise_floor).min()
    # A sketch underestimates every variance, and so overestimates the noise.
    if least < _NEARLY_NOISE * model.noise_variance and model.solver != "sketch":
        raise ValueError(
            "select() has discarded components that are larger than a kept one, so this "
            "fit cannot model missing values. Call impute on the whole fit first."
        )


def _probabilistic(model: Model, spec: ArraySpec) -> Prepared:
    """Return probabilistic PCA, for rows that are scaled to a total variance of 1."""
    np, spectrum, float64 = HOST.xp, model.spectrum, model.spec.factorization
    _check_leading(model)
    # d - 1 factors and the noise can already represent any covariance.
    order = np.argsort(-spectrum.variances, stable=True)
    kept, total = order[: max(1, model.dimension - 1)], model.total or 1.0
    variances, floor = spectrum.variances / total, spectrum.noise_floor / total
    has_rest = model.k < model.dimension
    noise = model.noise_variance / total if has_rest else variances.min()
    noise = noise or floor[order[-1]]
    excess = np.maximum(variances - noise, 0.0)
    if is_singular(model) and (is_real := variances > floor).any():
        # A noise of √eps times the smallest variance keeps two errors small: its own
        # shrinking of the fills, and the effect of rounding in the loadings.
        eps = max(model.spec.eps, spec.eps)
        noise = max(noise, eps**0.5 * variances[is_real].min())
        excess = excess * is_real
    gains = float64.asarray(model.in_use) / unit_of(model)
    gains = gains if model.scale is None else gains / float64.asarray(model.scale)
    shift = float64.asarray(spec.asarray(model.mean))
    mean = float64.asarray(model.mean) - shift + float64.asarray(model.mean_lo)
    v = float64.take(float64.asarray(model.components), tuple(kept.tolist()), 0)
    factors = ppca.Factors(
        loadings=v.mT * float64.asarray(excess[kept] ** 0.5),
        offset=mean * gains,
        noise=max(float(noise), ppca.LEAST_NOISE[spec.bits]),
    )
    return _copied(spec, Centring(shift=shift, inv_scale=gains), factors)
