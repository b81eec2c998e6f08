"""Fit the model that fills gaps, by expectation-maximisation.

Each round finds the moments that the complete data is expected to have, and then their
factors. It starts from independent columns, and gains factors as the fills improve.
"""

import math
from dataclasses import dataclass
from functools import partial

from ..._backends import Array
from ..._data import DataMatrix
from ..._errors import warn
from . import regression
from .columns import Columns
from .expectation import Expectation, expectation, of_complete_rows
from .factors import analysed
from .gaussian import Frame, Gaussian, independent

MOST_STEPS = 1000
# By default, EM stops at this fraction of the uncertainty that the missing values leave in
# a column's mean.
_CERTAINTY = 0.25
# A round closes only the observed share of what is left. So regression steps take over if
# some column misses this share.
_MANY_MISSING = 0.1
# Their sums have d·q² entries, up to this many.
_MOST_ENTRIES = 2**24
# There may be `_FEW_FACTORS`, or as many as the components that are wanted. There may be
# more if a step then takes under `_MOST_WORK` multiplications.
_FEW_FACTORS, _MOST_WORK = 16, 2**31


@dataclass(frozen=True, kw_only=True)
class Job:
    data: DataMatrix
    frame: Frame
    columns: Columns
    as_matrix: bool  # form the expected covariance, rather than only multiply by it
    tol: float  # 0 for the default
    k: int  # the number of components, or 0 if it is not known


def run(job: Job) -> tuple[Expectation, int]:
    """Return the moments that the fitted model expects, and the number of steps."""
    data, frame, columns = job.data, job.frame, job.columns
    gaussian, n = independent(frame), columns.counts.effective
    complete = of_complete_rows(data, frame, covariance=job.as_matrix)
    expect = partial(expectation, data, complete=complete, covariance=job.as_matrix)
    expected = expect(gaussian)
    shares = expected.missing
    largest = float(gaussian.spec.xp.max(shares))
    tol = job.tol or _CERTAINTY * (largest / n) ** 0.5
    has_many = largest >= _MANY_MISSING
    most = _most_factors(job, has_many)
    steps, change, regresses = 1, math.inf, False
    while steps < MOST_STEPS:
        after = analysed(expected, n, most, is_first=steps == 1)
        if steps == 1 or after.q > gaussian.q:
            change = math.inf
        elif not regresses:
            change = _change(gaussian, after, shares)
        if change <= tol:
            break
        gaussian, regresses = after, has_many and data.d * after.q**2 <= _MOST_ENTRIES
        while regresses and change > tol and steps < MOST_STEPS - 1:
            after = regression.step(data, gaussian, max(1, n / columns.counts.weight))
            gaussian, change, steps = after, _change(gaussian, after, shares), steps + 1
        expected, steps = expect(gaussian), steps + 1
    if change > tol:
        warn(
            f"EM has not converged in {MOST_STEPS:,} steps, so the filled values may still "
            "change. Raise tol, or drop the columns that have fewest values."
        )
    return expected, steps


def _most_factors(job: Job, has_many: bool) -> int:
    d, counts = int(job.frame.used @ job.frame.used), job.columns.counts
    most = max(_FEW_FACTORS, job.k)
    if job.as_matrix:
        rows = counts.nonzero if has_many else job.columns.n_with_gaps
        most = max(most, math.isqrt(_MOST_WORK // (rows * job.data.d)))
    return max(1, min(most, d - 1, int(counts.effective) - 2))


def _change(before: Gaussian, after: Gaussian, shares: Array) -> float:
    """Return how far the expected means and noises have moved, beside the noises.

    It is a root mean square over the missing values.
    """
    of_noise = shares * (after.noises - before.noises) / after.noises
    squares = of_noise**2 + (after.offset - before.offset) ** 2 / after.noises
    return math.sqrt(float(shares @ squares / after.spec.xp.sum(shares)))
