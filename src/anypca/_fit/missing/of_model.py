"""A fitted model as the factors that `ppca` applies to rows with missing values."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..._backends import HOST, Array, ArraySpec
from ..._core import ppca
from ..._core.centring import Centring
from ..._core.eigen import eigenpairs, safe_divisor
from ..._model.likelihood import is_singular
from ..._model.model import Model
from .gaussian import unpacked

# A new row may break an exact relation between columns. Rounding error in the loadings then
# moves its fills by eps over the noise. So a column's noise is at least this share of its
# variance, keyed by the bits of the model.
_LEAST_NOISE = {32: 1e-5, 64: 1e-8}
# Rounding error may leave a kept variance at this fraction of the noise, but no lower.
_NEARLY_NOISE = 0.98
# A difference of a model's variances is uncertain by this many eps of them.
_ROUNDINGS = 8
# A difference of squares is of use if it is this many eps of them.
_RESOLVED = 5
# The noises that components imply are found in as many rounds as `_WORK` multiplications
# allow, within these limits.
_FEWEST_ROUNDS, _MOST_ROUNDS, _WORK = 12, 100, 2**26
# At least this share of a score's variance is taken to come from the factors, and of a
# column's residual from its own noise.
_LEAST_SHARE = 0.1


class Prepared(NamedTuple):
    centring: Centring  # takes rows to the units of the factors
    factors: ppca.Factors


def for_filling(model: Model, spec: ArraySpec) -> Prepared:
    """Return the model that EM has fitted, or else the one that the components imply."""

    def make() -> Prepared:
        is_whole = model.k == model.dimension or not model.discarded.variance
        if model.filler is None and model.remaining_moments is None and is_whole:
            return _probabilistic(model, spec)  # that is the data's own covariance
        filler = _implied(model) if model.filler is None else model.filler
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


def _implied(model: Model) -> Array:
    """Return a `Model.filler` that agrees with the components and the variances."""
    _check_leading(model)
    float64, eps = model.spec.factorization, _ROUNDINGS * model.spec.eps
    xp, convert = float64.xp, float64.asarray
    variances = convert(model.variances)
    roots = xp.where(variances > convert(model.noise_floor), variances, 0.0) ** 0.5
    # Rows times `duals.mT` are their whitened scores, whose products with the columns are
    # `loadings`.
    loadings = convert(model.components) * roots[:, None]
    duals = loadings / safe_divisor(float64, variances)[:, None]
    scale = convert(model.in_use)
    scale = scale if model.scale is None else scale * convert(model.scale)
    mean = convert(model.mean) + convert(model.mean_lo)
    squares = convert(model.feature_deviations) ** 2
    if model.remaining_moments is not None:
        left_in, deviations = (convert(model.remaining_moments)[i, :] for i in (0, 1))
        mean, squares = mean + left_in * scale, deviations**2
        loadings, duals = _centred(model, loadings, duals, left_in, squares)
    least = eps * squares
    outside = xp.maximum(squares - xp.sum(loadings**2, axis=0), least)
    noises, lowest = outside, xp.maximum(_LEAST_SHARE * outside, least)
    # The scores hold some of the noise too. Take its part out of their moments.
    rounds = max(_FEWEST_ROUNDS, _WORK // (model.d * model.k**2))
    for _ in range(min(rounds, _MOST_ROUNDS)):
        common = loadings - duals * noises
        eigen = eigenpairs(float64, common @ duals.mT)
        gains = xp.maximum(eigen.values, _LEAST_SHARE) ** -0.5
        factors = (eigen.vectors * gains[:, None]) @ common
        noises = xp.maximum(squares - xp.sum(factors**2, axis=0), lowest)
    rows = xp.concat([noises[None, :] ** 0.5, factors])
    return xp.concat([mean[None, :], rows * scale])


def _centred(
    model: Model, loadings: Array, duals: Array, mean: Array, variances: Array
) -> tuple[Array, Array]:
    """Return the loadings and duals of an uncentred fit's scores, once they are centred."""
    float64, eps, spectrum = model.spec.factorization, model.spec.eps, model.spectrum
    mean = mean * (model.weight / (model.weight - model.ddof)) ** 0.5
    # The whitened scores have the mean u, and so the covariance I - uuᵀ.
    u = duals @ mean
    real = spectrum.variances[spectrum.variances > spectrum.noise_floor]
    share, blur = float(u @ u), _RESOLVED * eps
    if 1 - share > blur and blur * float(mean @ mean) < real.min(initial=math.inf):
        loadings = loadings - u[:, None] * mean
        stretch = ((1 - share) ** -0.5 - 1) / (share or 1.0) * u[:, None]
        return loadings + stretch * (u @ loadings), duals + stretch * (u @ duals)
    # So large a mean has rounded those products away. It is then nearly one component,
    # along which the rows vary by what the others leave.
    is_mean = HOST.xp.arange(model.k) == abs(HOST.asarray(u)).argmax()
    others = spectrum.variances[~is_mean].sum() + model.discarded.variance
    total = float(float64.xp.sum(variances))
    own = max(total - others, _ROUNDINGS * eps * total, HOST.tiny)
    shares = HOST.xp.where(is_mean, own / safe_divisor(HOST, spectrum.variances), 1.0)
    gains = float64.asarray(shares**0.5)[:, None]
    return loadings * gains, duals / gains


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
