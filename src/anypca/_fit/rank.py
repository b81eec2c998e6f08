"""How many components to keep."""

import math
from functools import partial
from typing import NamedTuple

from .._backends import HOST, Array
from .._options import Options

xp = HOST.xp  # the rules see only a spectrum, which is small


def known_count(options: Options, n_nonzero: int, weight: float, d: int) -> int | None:
    """Return how many variances a fit needs, or None if that depends on them.

    Rows are counted as their weights count them, and asking for too many is refused.
    """
    n, asked = max(n_nonzero, math.floor(weight)), options.n_components
    if isinstance(asked, int) and asked > min(n, d):
        raise ValueError(
            f"n_components={asked} is more than min(n_samples={n}, n_features={d}). "
            f"Ask for at most {min(n, d)}."
        )
    if asked == "mle" and n < d:
        raise ValueError(
            f"n_components='mle' needs at least as many samples as features, got "
            f"n_samples={n} and n_features={d}. Use a count, a fraction or 'kaiser'."
        )
    if asked is None or asked == "mle":
        return min(n, d)
    return asked if isinstance(asked, int) else None


class Rule(NamedTuple):
    """`n_components`, with what it must know of the data."""

    options: Options
    known: int | None  # always given for a stack
    rank: Array  # (..., 1): no more variances than this can differ from zero
    total: Array  # (..., 1)
    weight: float
    d: int

    def needed(self, values: Array) -> int:
        """Return how many variances settle the count, given the leading ones.

        The answer exceeds their number if they do not settle it yet.
        """
        if self.known is not None:
            return self.known
        asked = self.options.n_components
        if isinstance(asked, float):
            passed = int(xp.sum(xp.cumsum(values) <= asked * self.total))
        else:
            passed = self._above_mean(values)
        return max(1, min(passed + 1, int(self.rank.item())))

    def kept(self, values: Array, noise: Array) -> int:
        """Return the count, given the needed variances and the rounding in each."""
        if self.options.n_components == "kaiser":
            return max(1, self._above_mean(values))
        if self.options.n_components == "mle":
            real = int(xp.sum(values > noise))
            return max(1, real) if real < self.d else _minka(values, noise, self.weight)
        # Variances lost in rounding bring a fraction no nearer.
        return self.known or min(self.needed(values), max(1, int(xp.sum(values > 0))))

    def _above_mean(self, values: Array) -> int:
        # The margin keeps rounding from deciding a tie with the mean.
        return int(xp.sum(values > (1 + 1e-6) * self.total / self.d))


def _minka(values: Array, rounding: Array, n: float) -> int:
    """Return the rank with the most evidence, by Minka's Laplace approximation.

    T. Minka, "Automatic choice of dimensionality for PCA", NIPS 2000.
    """
    d = values.shape[0]
    if d == 1:
        return 1
    # A gap that is only rounding would count as strong evidence.
    tie = min(max(1e-7, float((rounding / values).max()) / 4), 1e-5)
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
    """Sum log(larger - other); a tie, whose log is infinite, counts as a plain gap."""
    gaps = larger - others
    return float(xp.sum(xp.log(xp.where(gaps > tie * larger, gaps, larger))))
