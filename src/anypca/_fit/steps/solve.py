"""Step 4: run the solver, judge its accuracy, and refine what it found if need be."""

import math
from dataclasses import dataclass, replace

from ..._backends import HOST, Array, NDArray, read
from ..._core import accuracy
from ..._core.accuracy import DISCARDED_TOLERANCE, EIGH_ERROR, SVD_ERROR
from ..._solvers import SOLVERS, Problem, Spectrum, covariance, svd


@dataclass(frozen=True, kw_only=True)
class SpectrumStatus:
    values: Array
    errors: Array
    input_rounding: Array  # the variance that rounding the input could give each vector
    residual_sq_norm: Array  # empty if all values were found


@dataclass(frozen=True, kw_only=True)
class Solution:
    solver: str
    spectrum: Spectrum
    status: SpectrumStatus  # on the host


@dataclass(frozen=True, kw_only=True)
class Remainder:
    """The sum of the variances past the kept ones."""

    found: float
    not_found: float  # what the total leaves for those that Lanczos did not reach
    error: float

    @property
    def variance(self) -> float:
        return self.found + self.not_found


def solve(problem: Problem, solver: str) -> Solution | None:
    """Return the needed eigenpairs, or None if Krylov has given up."""
    spectrum = SOLVERS[solver](problem)
    return None if spectrum is None else _with_status(problem, solver, spectrum)


def is_accurate(problem: Problem, solution: Solution) -> bool:
    """Say whether the needed variances, and the sum of the others, keep the promise."""
    if solution.solver == "full":  # nothing is more accurate
        return True
    output, values = problem.output, solution.status.values
    k = problem.count(values)
    errors = accuracy.kept_errors(HOST, values, solution.status.errors, k)
    good = accuracy.is_safely_accurate(values[..., :k], errors, output.bits)
    if not good.all():
        # Nothing could resolve a variance below the rounding of the smallest column.
        resolvable = (SVD_ERROR * output.eps) ** 2 * problem.columns.smallest
        null = (values[..., :k] + errors <= resolvable) | (
            HOST.xp.arange(k) >= problem.rank
        )
        if not (good | null).all():
            return False
    if values.ndim > 1 or k >= problem.rank.item():  # a stack reports no remainder
        return True
    rest = remainder(problem, solution, k)
    return rest.error <= DISCARDED_TOLERANCE * rest.variance


def refine(problem: Problem, solution: Solution) -> Solution:
    """Resolve the small variances that the most precise products have left in doubt."""
    rough = solution.spectrum
    if problem.has_only_covariance:
        # With no rows to read again, only the error of `eigh` itself can be removed.
        if not _eigh_dominates(solution.status.values, solution.status.errors):
            return solution
        return _with_status(problem, solution.solver, covariance.graded(problem, rough))
    basis = rough.basis()
    spectrum = svd.refine(problem, basis, rough.transposed)
    if basis.shape[-2] < basis.shape[-1]:  # the rest is known no better than before
        spectrum = replace(
            rough,
            values=spectrum.values,
            vectors=spectrum.vectors,
            errors=spectrum.errors,
        )
    return _with_status(problem, solution.solver, spectrum)


def remainder(problem: Problem, solution: Solution, k: int) -> Remainder:
    status, trace_error = solution.status, solution.spectrum.trace_error
    values, errors = status.values.tolist(), status.errors[:k].tolist()
    rank, total = int(problem.rank.item()), problem.columns.total.item()
    error = trace_error * total / (1 - (problem.mean_share or 0))
    found_all = not status.residual_sq_norm.size
    if not trace_error:
        error = errors[0]
    elif found_all:  # the others are known by themselves, and do not share these errors
        error = max(error - sum(errors), EIGH_ERROR * HOST.eps * total)
    not_found = 0.0 if found_all or k >= rank else total - math.fsum(values[:rank])
    return Remainder(found=sum(values[k:rank]), not_found=not_found, error=error)


def _eigh_dominates(values: NDArray, errors: NDArray) -> bool:
    return bool(accuracy.eigh_error(HOST, values) > errors.min() / 2)


def _with_status(problem: Problem, solver: str, spectrum: Spectrum) -> Solution:
    k = min(problem.shape.k or problem.shape.d, spectrum.vectors.shape[-2])
    vectors, rest = spectrum.vectors[..., :k, :], spectrum.residual_sq_norm
    (status,) = read(
        SpectrumStatus(
            values=spectrum.values,
            errors=spectrum.errors,
            input_rounding=accuracy.variance_along(vectors, problem.input_rounding),
            residual_sq_norm=spectrum.values[..., :0] if rest is None else rest,
        )
    )
    return Solution(solver=solver, spectrum=spectrum, status=status)
