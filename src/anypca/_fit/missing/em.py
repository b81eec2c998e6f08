"""Expectation-maximisation. The E-step gives moments, and the M-step is their usual fit.

`_converged` is the main loop. The regression steps, lengthening and extrapolation only
choose better starting points for its steps. The result always comes from a plain EM step.
"""

import math
from dataclasses import dataclass, replace

from ..._backends import Array
from ..._core.accuracy import PROMISES
from ..._errors import warn
from ..._model.model import Model
from ..finish import Fit
from ..plan import MatrixNeeded
from . import regression
from .doubts import warn_of_wild_values
from .expectation import Expectation, expectation, of_complete_rows
from .extrapolation import Step, next_start
from .gaussian import Frame, Gaussian, change, of_model
from .maximisation import Job, feature_deviations, maximum
from .relaxation import lengthened

MOST_STEPS = 1000
# Regression steps continue while each one's change is at most `_USEFUL_RATE` times the one
# before. They do not update the columns' scales, so with `standardize` they stop at a
# change of `_UNSCALED_TOL`.
_USEFUL_RATE, _UNSCALED_TOL = 0.7, 1e-3
# Once a step's change is over `_SLOW_RATE` times the one before, later steps are
# lengthened, if at least the fraction `_WORTH_LENGTHENING` of the values is missing.
_SLOW_RATE, _WORTH_LENGTHENING = 0.5, 0.02
# After this many steps with no new smallest change, only plain EM steps are taken, as they
# never lower the likelihood.
_PATIENCE = 60
# Warn if rounding error may have moved a variance by more than this fraction.
_DOUBTFUL = 0.05
# Do not warn of a variance below this fraction of the first, as any null variance could be
# that large.
_ONLY_ROUNDING = 2e-13


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The last step of EM."""

    job: Job
    expected: Expectation
    fit: Fit
    change: float
    n_iter: int


def run(job: Job, start: Model) -> Outcome:
    """Find the likeliest model that can be reached from a `start`."""
    gaussian, n_iter = of_model(start, job.frame), 0
    if job.regress_first:
        gaussian, n_iter = _regressed(job, gaussian, _floors(start, job.frame))
    try:
        return _converged(job, gaussian, n_iter)
    except MatrixNeeded:
        return _converged(replace(job, as_matrix=True), gaussian, n_iter)


def _converged(job: Job, gaussian: Gaussian, n_iter: int) -> Outcome:
    data, frame, as_matrix = job.data, job.frame, job.as_matrix
    complete = of_complete_rows(data, frame, covariance=as_matrix)
    complete = complete and complete.to(gaussian.spec)
    steps: list[Step] = []
    changes: list[float] = []
    is_slow = has_stalled = False
    while True:
        expected = expectation(data, gaussian, complete, covariance=as_matrix)
        found = maximum(job, expected)
        model = found.fit.model
        after = of_model(model, frame)
        changes.append(change(gaussian, after, _floors(model, frame), job.tol))
        if changes[-1] <= job.tol or n_iter + len(changes) >= MOST_STEPS:
            break

        has_stalled = has_stalled or min(changes) < min(changes[-_PATIENCE:])
        if has_stalled:
            gaussian = after
            continue
        if is_slow and as_matrix and expected.missing_share >= _WORTH_LENGTHENING:
            matrix = found.covariance(frame)
            after = lengthened(
                gaussian, after, matrix, model.in_use, expected.missing_share
            )
        steps.append(Step(before=gaussian, after=after, change=changes[-1]))
        gaussian = next_start(steps)
        if not is_slow and len(changes) > 1 and changes[-1] > _SLOW_RATE * changes[-2]:
            # Lengthened steps must not be extrapolated together with plain ones.
            is_slow, steps = True, []

    if job.leaves_mean_in:
        job = replace(job, options=replace(job.options, center=False))
        found = maximum(job, expected)
    return Outcome(
        job=job,
        expected=expected,
        fit=found.fit,
        change=changes[-1],
        n_iter=n_iter + len(changes),
    )


def model_of(outcome: Outcome) -> Model:
    """Return the model in the type of the results, and warn of any doubts about it."""
    job, expected = outcome.job, outcome.expected
    if outcome.change > job.tol:
        warn(
            f"EM has not converged in {MOST_STEPS:,} steps: the last still changed a "
            f"component by {outcome.change:.1e}. Lower n_components, or raise tol."
        )
    _warn_of_rounding(outcome.fit, job.output.bits)
    warn_of_wild_values(job, expected)
    model = replace(
        outcome.fit.model,
        feature_deviations=feature_deviations(job, expected),
        spans_rows=None,
        solver="em",
        n_iter=outcome.n_iter,
    )
    return model.to(job.output)


def _regressed(job: Job, gaussian: Gaussian, floors: Array) -> tuple[Gaussian, int]:
    """Take regression steps until they converge or slow down, and count them."""
    tol = max(job.tol, _UNSCALED_TOL) if job.options.standardize else job.tol
    steps: list[Step] = []
    last, count = math.inf, 0
    while count < MOST_STEPS - 1:
        after = regression.step(job.data, gaussian, job.options.center)
        moved_by, count = change(gaussian, after, floors, tol), count + 1
        if moved_by <= tol or (count > 2 and moved_by > _USEFUL_RATE * last):
            return after, count
        steps.append(Step(before=gaussian, after=after, change=moved_by))
        gaussian, last = next_start(steps), moved_by
    return gaussian, count


def _floors(model: Model, frame: Frame) -> Array:
    """Return the rounding error of each kept variance, in a Gaussian's units."""
    return model.noise_floor / frame.unit / frame.unit


def _warn_of_rounding(found: Fit, bits: int) -> None:
    """Warn of inexact variances. Unlike complete data, they get no refining pass."""
    count = min(int(found.rank.item()), len(found.errors), found.model.k)
    values, errors = found.model.spectrum.variances[:count], found.errors[:count]
    least = max(PROMISES[bits].smallest_variance, _ONLY_ROUNDING) * values[:1]
    if doubtful := int(
        ((values + errors > least) & (errors > _DOUBTFUL * values)).sum()
    ):
        warn(
            f"With missing values, {doubtful} of {found.model.k} variances are too small "
            "beside the first to be told from rounding error. Lower n_components."
        )
