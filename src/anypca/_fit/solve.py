"""The step that finds the spectrum, and what to try next if it cannot be trusted."""

import math
from typing import Any, NamedTuple

from .._backends import HOST, Array, ArraySpec
from .._core.accuracy import accurate, along
from .._solvers import SOLVERS, Problem, Spectrum, covariance, svd
from . import plan

# Looser than for a kept variance, or any fit that explains 93% would run twice.
_RESIDUAL_ERROR = 1e-2
# Lanczos in float32 is twice as fast, and as good while values span no more than this.
_NARROW_RANGE = 200


class Attempt(NamedTuple):
    solver: str
    spec: ArraySpec  # of the products
    uncentred: bool = False  # half-precision products, on tensor cores
    problem: Any = None  # once the columns are measured
    search: Any = None  # the spec for Lanczos on a matrix, or the pairs that Krylov has
    rough: Spectrum | None = None  # to be refined

    def posing(self, problem: Problem) -> "Attempt":
        return Attempt(*self[:3], problem, plan.search_spec(problem, self.solver))


class SpectrumStatus(NamedTuple):
    values: Array
    errors: Array
    rounding: Array  # the variance that rounding the input could give each vector
    residual_sq_norm: Array  # empty if all values were found


def step(attempt: Attempt) -> tuple[Any, ...]:
    problem, rough = attempt.problem, attempt.rough
    if not rough:
        spectrum = SOLVERS[attempt.solver](problem, attempt.search)
    elif problem.data is None:
        spectrum = covariance.graded(problem, rough)
    else:
        spectrum = svd.refine(problem, basis := rough.basis(), rough.transposed)
        if basis.shape[-2] < basis.shape[-1]:  # the rest is known no better than before
            values, vectors, errors = spectrum[:3]
            spectrum = rough._replace(values=values, vectors=vectors, errors=errors)
    if spectrum is None:
        return ((attempt, None),)
    (values, vectors, errors), unseen = spectrum[:3], spectrum.residual_sq_norm
    k = min(problem.shape.k or problem.shape.d, vectors.shape[-2])
    rounding = along(vectors[..., :k, :], problem.scaling.rounding)
    unseen = values[..., :0] if unseen is None else unseen
    return (attempt, spectrum), SpectrumStatus(values, errors, rounding, unseen)


def verdict(result: tuple[Attempt, Spectrum], status: Any = None) -> Attempt | None:
    attempt, spectrum = result
    solver, spec, _, problem, search, rough = attempt
    direct = problem.shape.direct
    on_matrix = search and solver != "krylov"
    if status is None and on_matrix:
        return attempt._replace(search=None)
    if status is None:
        return Attempt(direct, plan.product_spec(spec, direct))
    if spectrum.resolved and not rough:
        return attempt._replace(search=spectrum)
    if on_matrix and search.bits == 32:
        last = status.values[..., problem.count(status.values) - 1]
        if (last * _NARROW_RANGE < status.values[..., 0]).any():
            return attempt._replace(search=problem.moments.spec)
    if rough or solver == "full" or _trusted(problem, spectrum, status):
        return None
    if problem.data is None:  # a stream can only be spared the rounding of `eigh`
        felt = 2 * 16 * HOST.eps * status.values[0] > status.errors.min()
        return attempt._replace(search=None, rough=spectrum) if felt else None
    if problem.mean_share is not None:
        return Attempt(solver, spec)
    if spec.accumulation is not spec:
        return Attempt(solver, spec.accumulation)
    if solver == "krylov" and problem.shape.direct_fits(spec):
        return Attempt(direct, spec)
    return attempt._replace(search=None, rough=spectrum)


def _trusted(problem: Problem, spectrum: Spectrum, status: SpectrumStatus) -> bool:
    """Say whether the needed variances, and the sum of the others, are accurate."""
    output, values, k = problem.output, status.values, problem.count(status.values)
    errors, good = accurate(HOST, values, status.errors, k, output.bits)
    if not good.all():
        lost = values[..., :k] + errors <= (8 * output.eps) ** 2 * problem.columns.least
        if not (good | lost | (HOST.xp.arange(k) >= problem.rank)).all():
            return False
    if values.ndim > 1 or k >= problem.rank.item():  # a stack reports no residual
        return True
    found, unfound, error = residual(problem, spectrum, status, k)
    return error <= _RESIDUAL_ERROR * (found + unfound)


def residual(
    problem: Problem, spectrum: Spectrum, status: SpectrumStatus, k: int
) -> tuple[float, float, float]:
    """Return the variance past the first k, found and not found, and that sum's error."""
    values, errors = status.values.tolist(), status.errors[:k].tolist()
    rank, total = int(problem.rank.item()), problem.columns.total.item()
    error = spectrum.trace_error * total / (1 - (problem.mean_share or 0))
    partial = status.residual_sq_norm.size
    if not spectrum.trace_error:
        error = errors[0]
    elif not partial:  # the others are known apart, and do not share in these errors
        error = max(error - sum(errors), 16 * HOST.eps * total)
    # Only the trace knows what Lanczos has not found, or not found in full.
    unfound = total - math.fsum(values[:rank]) if partial and k < rank else 0.0
    return sum(values[k:rank]), unfound, error
