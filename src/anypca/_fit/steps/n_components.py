"""How many components to keep."""

import math
from functools import partial

from ..._backends import HOST, Array, NDArray
from ..._core.moments import RowCounts
from ..._errors import WEIGHT_ROUNDING
from ..._options import Options
from ..._solvers import Problem
from ..._solvers.problem import count_above_mean
from . import thresholds

xp = HOST.xp  # the rules see only a spectrum, which is small

# For "mle", variances are tied if they differ by their rounding error, which is taken to be
# within these bounds.
_LEAST_TIE, _MOST_TIE = 1e-7, 1e-5


def known_count(options: Options, counts: RowCounts, d: int) -> int | None:
    """Return how many variances a fit needs, or None if that depends on their values.

    Raise if `n_components` is too large. The number of samples is the number of rows with
    any weight, or the sum of the weights if that is larger.
    """
    weight, asked = counts.weight, options.n_components
    n, d = (
        max(counts.nonzero, math.floor(weight)),
        options.dimension(d) // options.parts,
    )
    if isinstance(asked, int) and asked > min(n, d) and not options.shares_count:
        raise ValueError(
            f"n_components={asked} is more than min(n_samples={n}, n_features={d}). "
            f"Ask for at most {min(n, d)}."
        )
    if asked == "mle" and weight * WEIGHT_ROUNDING < d:
        raise ValueError(
            f"n_components='mle' needs at least as many samples as features, got "
            f"n_samples={weight:g} and n_features={d}; with weights, that is the sum of "
            "the weights. Use an integer, a fraction or 'kaiser'."
        )
    if options.needs_all:
        return min(n, d) * options.parts
    return options.count


def parallel_thresholds(problem: Problem) -> NDArray | None:
    """Return the thresholds of parallel analysis, if that is the rule and any apply."""
    if problem.options.n_components != "parallel":
        return None
    variances, freedom = _columns_and_freedom(problem)
    seed = problem.options.seed
    return thresholds.parallel(variances, freedom, seed) if len(variances) else None


def kept_count(
    problem: Problem, parallel: NDArray | None, values: NDArray, noise: NDArray
) -> int:
    """Return k, given any `parallel_thresholds`, the variances and their noise floors."""
    options, asked = problem.options, problem.options.n_components
    d = options.dimension(problem.shape.d)
    if asked is None:
        count = values.shape[-1]
    elif asked == "parallel":
        count = (
            0
            if parallel is None
            else xp.cumprod(values[: len(parallel)] > parallel).sum()
        )
    elif asked == "gavish-donoho":
        variances, freedom = _columns_and_freedom(problem)
        least = thresholds.gavish_donoho(values, freedom, max(1, len(variances)))
        count = xp.sum(values > xp.maximum(noise, least))
    elif asked == "kaiser":
        count = count_above_mean(values, problem.columns.total, d)
    elif asked in ("rank", "mle"):
        count = xp.sum(values > noise)
        if asked == "mle" and count == d:
            count = _minka(values, noise, problem.moments.weight)
    else:  # null variances cannot help to reach a fraction, so they are not kept
        count = min(problem.needed(values), xp.count_nonzero(values > 0))
    return options.whole(int(count))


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
