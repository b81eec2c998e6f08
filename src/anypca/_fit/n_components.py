"""The rules that choose how many components to keep."""

import math
from functools import partial

from .._backends import HOST, Array, NDArray, highest
from .._backends.random import wishart_roots
from .._core.components import count_by_rule
from .._solvers import Problem

xp = HOST.xp  # the rules see only a spectrum, which is small

# For "mle", variances are tied if they differ by their rounding error, which is taken to be
# within these bounds.
_LEAST_TIE, _MOST_TIE = 1e-7, 1e-5
# The fewest and the most random draws of parallel analysis, and the number of operations
# that all draws together should take.
_FEWEST, _MOST, _WORK = 10, 1000, 2e10
# Fewer than `_ENOUGH_FOR_PERCENTILE` draws estimate the percentile poorly. It is then taken
# from a normal distribution, as `_NORMAL_PERCENTILE` standard deviations above the mean.
_ENOUGH_FOR_PERCENTILE, _PERCENTILE, _NORMAL_PERCENTILE = 100, 0.95, 1.645
_INTEGRATION_STEPS = 4096


def parallel_thresholds(problem: Problem) -> NDArray | None:
    """Return the thresholds of parallel analysis, if that is the rule and any apply."""
    if problem.options.n_components != "parallel":
        return None
    variances, freedom = _columns_and_freedom(problem)
    seed = problem.options.seed
    return horn(variances, freedom, seed) if len(variances) else None


def kept_counts(
    problem: Problem, parallel: NDArray | None, values: NDArray, noise: NDArray
) -> Array:
    """Return k, given any `parallel_thresholds`, the variances and their noise floors.

    A stack, which the rules in `FOR_REAL_NOISE` do not take, gets the shape (..., 1).
    """
    options, asked = problem.options, problem.options.n_components
    d, total = options.dimension(problem.shape.d), problem.columns.total
    count: Array
    if asked is None:
        count = values.shape[-1]
    elif parallel is not None:
        count = xp.cumprod(values[: len(parallel)] > parallel).sum()
    elif asked == "parallel":  # no column varies
        count = 0
    elif asked == "gavish-donoho":
        variances, freedom = _columns_and_freedom(problem)
        least = gavish_donoho(values, freedom, max(1, len(variances)))
        count = xp.sum(values > xp.maximum(noise, least))
    elif asked in ("rank", "mle"):
        count = HOST.row_sum(values > noise)
        if asked == "mle" and count == d:
            count = _minka(values, noise, problem.moments.weight)
    else:  # null variances cannot help to reach a fraction, so they are not kept
        count = count_by_rule(values, asked, total, d)
        count = xp.minimum(count, HOST.row_sum(values > 0))
    # Round up to whole complex components, and to at least one.
    if values.ndim == 1:
        return options.whole(min(highest(xp.asarray(count)), options.limit))
    count = xp.maximum(count, xp.ones(total.shape, int))
    return xp.minimum(count + count % options.parts, int(min(options.limit, d)))


def _columns_and_freedom(problem: Problem) -> tuple[NDArray, int]:
    """Return the variances of the columns that vary, and their degrees of freedom."""
    moments, variances = problem.moments, HOST.asarray(problem.scaling.variances)
    # Rows of little weight add little noise, so use the effective sample size.
    n = max(round(moments.counts.effective), math.floor(moments.weight))
    return variances[variances > 0], max(1, n - problem.options.center)


def _minka(values: Array, rounding: Array, n: float) -> int:
    """Return the rank with the most evidence, by Minka's Laplace approximation.

    T. Minka, "Automatic choice of dimensionality for PCA", NIPS 2000.
    """
    d = values.shape[0]
    if d == 1:
        return 1
    # An eigengap that is only rounding error would count as strong evidence.
    tie = min(max(_LEAST_TIE, float((rounding / values).max()) / 4), _MOST_TIE)
    values = values / values[0]
    leftover = xp.cumsum(values[::-1])[::-1]
    prior = kept_logs = kept_pairs = 0.0
    evidence, gaps = [], partial(_log_gaps, tie)
    for k in range(1, d):
        last, noise = values[k - 1], leftover[k] / (d - k)
        half = (d - k + 1) / 2
        prior += math.lgamma(half) - half * math.log(math.pi) - math.log(2)
        kept_logs += math.log(last)
        kept_pairs += gaps(last, values[k:])
        kept_pairs += gaps(1 / last, 1 / values[: k - 1])
        curvature = kept_pairs + (d - k) * gaps(1 / noise, 1 / values[:k])
        angles = d * k - k * (k + 1) / 2
        likelihood = -n / 2 * (kept_logs + (d - k) * math.log(noise))
        volume = (angles + k) / 2 * math.log(2 * math.pi / n) - curvature / 2
        evidence.append(prior + likelihood + volume)
    return 1 + int(xp.argmax(xp.asarray(evidence)))


def _log_gaps(tie: float, larger: float, others: Array) -> float:
    """Sum log(larger - other). A tie would give log(0), so it counts as log(larger)."""
    gaps = larger - others
    return float(xp.sum(xp.log(xp.where(gaps > tie * larger, gaps, larger))))


def horn(variances: Array, freedom: int, seed: int) -> Array:
    """Return the 95th percentile of each eigenvalue, if the columns were independent.

    J. Horn, "A rationale and test for the number of factors in factor analysis", 1965.
    """
    d, size = len(variances), min(len(variances), freedom)
    each = size**2 * (d + 10 * size)  # a product, and `eigvalsh`
    count = int(min(_MOST, max(_FEWEST, _WORK / each)))
    draws = []
    for roots in wishart_roots(seed, count, freedom, d):
        # As in permuted data, each column has exactly its own variance.
        roots *= xp.sqrt(variances / (roots * roots).sum(axis=1, keepdims=True))
        draws.extend(xp.linalg.eigvalsh(roots @ roots.mT)[:, ::-1])
    if count >= _ENOUGH_FOR_PERCENTILE:
        return xp.quantile(draws, _PERCENTILE, axis=0)
    return xp.mean(draws, axis=0) + _NORMAL_PERCENTILE * xp.std(draws, axis=0, ddof=1)


def gavish_donoho(values: Array, freedom: int, d: int) -> float:
    """Return the variance above which a component lowers the error of a reconstruction.

    M. Gavish and D. Donoho, "The optimal hard threshold for singular values is 4/√3", 2014.
    """
    beta = min(freedom, d) / max(freedom, d)
    root = math.sqrt(beta**2 + 14 * beta + 1)
    optimal = 2 * (beta + 1) + 8 * beta / (beta + 1 + root)
    # The median of Marchenko and Pastur's law, integrated over the angle of its support.
    angles = (xp.arange(_INTEGRATION_STEPS) + 0.5) * math.pi / _INTEGRATION_STEPS
    points = 1 + beta - 2 * math.sqrt(beta) * xp.cos(angles)
    mass = xp.cumsum(xp.sin(angles) ** 2 / points)
    median = xp.interp(mass[-1] / 2, mass, points)
    return float(optimal / median * xp.median(values[: min(freedom, d)]))
