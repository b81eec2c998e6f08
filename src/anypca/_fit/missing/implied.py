"""The model that fills gaps after a fit of complete data, from what that fit has kept."""

from typing import NamedTuple

from ..._backends import HOST, Array
from ..._core.eigen import eigenpairs, safe_divisor
from ..._model.likelihood import count_real
from ..._model.model import Model
from .factors import count_factors

# A difference of a model's variances is uncertain by this many eps of them.
_ROUNDINGS = 8
# A product of a component and the mean is uncertain by this many eps of its terms.
_BLUR = 3
# The noises are found in as many rounds as `_WORK` multiplications allow, within these
# limits.
_FEWEST_ROUNDS, _MOST_ROUNDS, _WORK = 12, 100, 2**26
# At least this share of a score's variance is taken to come from the factors, and of a
# column's residual from its own noise.
_LEAST_SHARE = 0.1
# With fewer rows than this for each component, some components are taken to be chance.
_ROWS_EACH = 4


class _Scores(NamedTuple):
    """Whitened scores, which are the rows times `duals.mT`."""

    duals: Array
    loadings: Array  # the scores' mean products with the columns
    # The squared errors of the loadings: each score's in any column, and each column's
    # further ones, summed over the scores.
    score_errors: Array
    column_errors: Array = 0.0


def implied(model: Model) -> Array:
    """Return a `Model.filler` that agrees with the components and the variances."""
    float64 = model.spec.factorization
    xp, convert = float64.xp, float64.asarray
    gains = model.gains(float64)
    duals = convert(model.components) * gains[:, None]
    scores = _Scores(
        duals=duals,
        loadings=duals * convert(model.variances)[:, None],
        # A solver leaves a residual about as large as its variance's error.
        score_errors=(convert(model.noise_floor) * gains) ** 2,
    )
    scale = convert(model.in_use)
    scale = scale if model.scale is None else scale * convert(model.scale)
    mean = convert(model.mean) + convert(model.mean_lo)
    squares = convert(model.feature_deviations) ** 2
    if model.remaining_moments is not None:
        left_in, deviations = (convert(model.remaining_moments)[i, :] for i in (0, 1))
        mean, squares = mean + left_in * scale, deviations**2
        scores = _centred(model, scores, left_in, deviations)
    if has_few_rows(model):
        scores = _without_chance(model, scores, squares)
    noises, factors = _analysed(model, scores, squares)
    rows = xp.concat([noises[None, :] ** 0.5, factors])
    return xp.concat([mean[None, :], rows * scale])


def has_few_rows(model: Model) -> bool:
    """Say whether a regression on all the scores would fit much of their sampling error."""
    return bool(0 < model.effective < _ROWS_EACH * count_real(model))


def _without_chance(model: Model, scores: _Scores, squares: Array) -> _Scores:
    """Return the scores of the standardised columns that stand out from noise."""
    float64 = model.spec.factorization
    d = int(float64.xp.sum(float64.asarray(squares > 0)))
    weighted = scores.loadings / safe_divisor(float64, squares)
    eigen = eigenpairs(float64, weighted @ scores.loadings.mT)
    count = max(1, count_factors(HOST.asarray(eigen.values), model.effective, d))
    kept, values = eigen.vectors[:count, :], eigen.values[:count, None]
    duals = kept @ weighted / safe_divisor(float64, values)
    return scores._replace(duals=duals, loadings=kept @ scores.loadings)


def _analysed(model: Model, scores: _Scores, squares: Array) -> tuple[Array, Array]:
    """Divide each column's variance between its noise and the factors."""
    float64, duals, loadings = model.spec.factorization, scores.duals, scores.loadings
    xp = float64.xp
    errors = scores.column_errors + xp.sum(scores.score_errors)
    least = xp.minimum(_ROUNDINGS * model.spec.eps * squares + errors, squares)
    noises = xp.maximum(squares - xp.sum(loadings**2, axis=0), least)
    lowest = xp.maximum(_LEAST_SHARE * noises, least)
    # The scores hold some of the noise too. Take its part out of their moments. A score
    # that is all noise gives no factor.
    rounds = max(_FEWEST_ROUNDS, _WORK // (model.d * model.k**2))
    for _ in range(min(rounds, _MOST_ROUNDS)):
        common = loadings - duals * noises
        eigen = eigenpairs(float64, common @ duals.mT)
        gains = xp.maximum(eigen.values, _LEAST_SHARE) ** -0.5
        gains = xp.where(eigen.values > 0, gains, 0.0)
        factors = (eigen.vectors * gains[:, None]) @ common
        explained = xp.sum(factors**2, axis=0)
        noises = xp.maximum(squares - explained, lowest)
    # Loadings that have errors could explain more than a column has, and fill it wildly.
    room = (squares - least) / safe_divisor(float64, explained)
    return noises, factors * xp.minimum(room, 1.0) ** 0.5


def _centred(model: Model, scores: _Scores, mean: Array, deviations: Array) -> _Scores:
    """Take the mean out of an uncentred fit's scores, as far as rounding has left it known.

    The scores have the mean u, and so the covariance I - uuᵀ. Only their combination along
    u needs centring, and a large mean may have rounded away what is left of that.
    """
    xp, blur = model.spec.factorization.xp, _BLUR * model.spec.eps
    mean = mean * (model.weight / (model.weight - model.ddof)) ** 0.5
    u, u_errors = scores.duals @ mean, blur * (xp.abs(scores.duals) @ xp.abs(mean))
    u = xp.where(xp.abs(u) > u_errors, u, 0.0)
    share, blurred = float(u @ u), float(u_errors @ u_errors)
    # Setting an entry of u to 0 loses at most its true size. That is at most the standard
    # deviation along the mean, divided by the mean's length.
    along = _variance_along_mean(model, u, deviations)
    errors = mean**2 * min(blurred, along / (float(mean @ mean) or 1.0))

    unit, left = u / (share**0.5 or 1.0), 1 - share
    is_known = left > 2 * float(xp.abs(u) @ u_errors) + blurred
    stretch = left**-0.5 if is_known else 0.0
    errors = errors + stretch**2 * ((blur * mean) ** 2 + unit**2 @ scores.score_errors)

    def stretched(rows: Array) -> Array:
        return rows + (stretch - 1) * unit[:, None] * (unit @ rows)

    return scores._replace(
        duals=stretched(scores.duals),
        loadings=stretched(scores.loadings - u[:, None] * mean),
        column_errors=errors,
    )


def _variance_along_mean(model: Model, u: Array, deviations: Array) -> float:
    """A large mean is nearly one component, which varies by what the others leave."""
    others = HOST.xp.delete(model.spectrum.variances, abs(HOST.asarray(u)).argmax())
    total = float(deviations @ deviations)
    left = total - float(others.sum()) - model.discarded.variance
    return max(left, 0.0) + _ROUNDINGS * model.spec.eps * total
