"""The step that finds the spectrum, and what to try next if it cannot be trusted."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._backends import HOST, Array, ArraySpec
from .._core.accuracy import accurate, along
from .._core.moments import Moments
from .._core.scaling import ScalingStatus
from .._options import Options
from .._solvers import Problem, Spectrum
from . import plan
from .rank import Rule

# Looser than for a kept variance, or any fit that explains 93% would run twice.
_RESIDUAL_ERROR = 1e-2


class Solution(NamedTuple):
    problem: Problem
    rule: Rule
    columns: ScalingStatus  # on the host
    growth: float  # of the trace's rounding, from a mean left in the products
    spectrum: Any = None  # a `Spectrum`, unless Krylov gave up


class SpectrumStatus(NamedTuple):
    values: Array
    errors: Array
    rounding: Array  # the variance that rounding the input could give each vector
    residual_sq_norm: Array  # empty if all values were found


class Attempt(NamedTuple):
    solver: str
    spec: ArraySpec  # of the products
    uncentred: bool = False  # half-precision products, on tensor cores
    rough: Solution | None = None  # to be refined


def posed(
    data: Any,
    columns: tuple[Moments, Any],
    status: ScalingStatus,
    options: Options,
    output: ArraySpec,
    k: int | None,
    mean_share: float | None = None,
) -> Solution:
    """Return the problem of some measured columns, not yet solved.

    `mean_share` is given if the products were not centred.
    """
    moments, scaling = columns
    rank = HOST.xp.minimum(status.n_varying, moments.n_nonzero_weights - options.center)
    rule = Rule(
        options, k, rank, status.total, moments.weight, moments.origin.shape[-1]
    )
    given = data, moments, scaling, options, output, status.total, k, rule.needed
    return Solution(
        Problem(*given, mean_share is not None),
        rule,
        status,
        1 / (1 - (mean_share or 0)),
    )


def reported(
    solution: Solution, spectrum: Spectrum | None
) -> tuple[Solution, Sequence[Any]]:
    """Return the solution with a spectrum, and that spectrum's status."""
    solution = Solution(*solution[:4], spectrum)
    if spectrum is None:
        return solution, ()
    problem, (values, vectors, errors) = solution.problem, spectrum[:3]
    if problem.k and problem.k < vectors.shape[-2]:
        vectors = vectors[..., : problem.k, :]
    unseen = (
        values[..., :0]
        if spectrum.residual_sq_norm is None
        else spectrum.residual_sq_norm
    )
    rounding = along(vectors, problem.scaling.rounding)
    return solution, (SpectrumStatus(values, errors, rounding, unseen),)


def verdict(
    shape: plan.Shape, attempt: Attempt, solution: Solution, status: Any = None
) -> Attempt | None:
    solver, spec = attempt.solver, attempt.spec
    if status is None:
        return Attempt(shape.direct, plan.product_spec(spec, shape.direct))
    if attempt.rough or solver == "full" or _trusted(solution, status):
        return None
    if solution.problem.uncentred:
        return Attempt(solver, spec)
    if spec.accumulation is not spec:
        return Attempt(solver, spec.accumulation)
    if solver == "krylov" and plan.direct_fits(spec, shape):
        return Attempt(shape.direct, spec)
    return attempt._replace(rough=solution)


def _trusted(solution: Solution, status: SpectrumStatus) -> bool:
    """Say whether the needed variances, and the sum of the others, are accurate."""
    output, rule, values = solution.problem.output, solution.rule, status.values
    k = min(rule.needed(values), values.shape[-1])
    errors, good = accurate(HOST, values, status.errors, k, output.bits)
    if not good.all():
        lost = (
            values[..., :k] + errors <= (8 * output.eps) ** 2 * solution.columns.least
        )
        if not (good | lost | (HOST.xp.arange(k) >= rule.rank)).all():
            return False
    if values.ndim > 1 or k >= rule.rank.item():  # a stack reports no residual
        return True
    found, unfound, error = residual(solution, status, k)
    return error <= _RESIDUAL_ERROR * (found + unfound)


def residual(solution: Solution, status: SpectrumStatus, k: int) -> tuple[float, ...]:
    """Return the variance past the first k, found and not found, and that sum's error."""
    values, errors = status.values.tolist(), status.errors[:k].tolist()
    rank, total = int(solution.rule.rank.item()), solution.rule.total.item()
    error, partial = (
        solution.spectrum.trace_error * solution.growth * total,
        status.residual_sq_norm.size,
    )
    if not solution.spectrum.trace_error:
        error = errors[0]
    elif not partial:  # the others are known apart, and do not share in these errors
        error = max(error - sum(errors), 16 * HOST.eps * total)
    # Only the trace knows what Lanczos has not found, or not found in full.
    unfound = total - math.fsum(values[:rank]) if partial and k < rank else 0.0
    return sum(values[k:rank]), unfound, error
