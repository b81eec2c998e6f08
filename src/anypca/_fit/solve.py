"""Run the solver, judge its accuracy, and refine what it found if need be."""

import math
from dataclasses import dataclass, replace

from .._backends import HOST, Array, NDArray, highest, to_host
from .._core import accuracy
from .._core.accuracy import (
    BIASED,
    DISCARDED_TOLERANCE,
    EIGH_ERROR,
    PRODUCT_ERROR,
    PROMISES,
    ROUNDING_SHARE,
)
from .._model.model import PerFit, per_fit
from .._solvers import SOLVERS, Problem, Spectrum, covariance, low_rank, svd, tail
from .._solvers.absorption import absorption_errors

# A product with up to this fraction of the d directions costs far less than a full pass.
_THIN_SHARE = 1 / 4
# A product error below this fraction of `eigh`'s error is ignored when deciding whether
# correcting `eigh`'s error is enough.
_NEGLIGIBLE = 1e-9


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
    # The errors in `status`, without those from absorption and from standardising.
    rounding: NDArray


@dataclass(frozen=True, kw_only=True)
class Remainder:
    """The sum of the variances past the kept ones."""

    found: PerFit
    not_found: PerFit  # the total variance minus all the variances that Lanczos found
    error: PerFit

    @property
    def variance(self) -> PerFit:
        return self.found + self.not_found


def solve(problem: Problem, solver: str) -> Solution | None:
    """Return the needed eigenpairs, or None if Krylov has given up."""
    spectrum = SOLVERS[solver](problem)
    return None if spectrum is None else _with_status(problem, solver, spectrum)


def is_accurate(problem: Problem, solution: Solution) -> bool:
    """Say whether the needed variances, and the sum of the others, keep the promise."""
    if solution.solver == "full":  # nothing is more accurate
        return True
    if problem.options.norm_tol and _is_within_norm_tol(problem, solution.status):
        return True
    doubtful = _in_doubt(problem, solution.status)
    if doubtful.any():
        return False
    k = doubtful.shape[-1]
    if not problem.needs_rest or k >= highest(problem.rank):
        return True
    rest = remainder(problem, solution, k)
    is_unknown = rest.error > DISCARDED_TOLERANCE * rest.variance
    return not (is_unknown & (k < problem.rank)).any()


def resolve_tail(problem: Problem, solution: Solution) -> Solution | None:
    """Return an accurate solution if only some variances needed correcting, or None."""
    values, errors, d = solution.status.values, solution.status.errors, problem.shape.d
    if solution.solver != "covariance_eigh" or values.ndim > 1:
        return None
    suspects = tail.suspects(problem, values, errors)
    if (
        not len(suspects)
        or 0 in suspects
        or not _in_doubt(problem, solution.status).any()
    ):
        return None
    of_eigh = accuracy.eigh_error(HOST, values)
    of_products = errors[suspects] - of_eigh
    safe = accuracy.is_safely_accurate(
        values[suspects], of_products, problem.output.bits
    )
    is_thin = len(suspects) <= _THIN_SHARE * d
    if (safe | (of_products <= _NEGLIGIBLE * of_eigh)).all():
        spectrum = tail.from_covariance(problem, solution.spectrum, suspects)
    elif is_thin and problem.rows and not problem.shape.chunked:
        spectrum = tail.from_rows(problem, solution.spectrum, suspects)
    else:
        return None
    if spectrum is None:
        return None
    solution = _with_status(problem, solution.solver, spectrum)
    return solution if is_accurate(problem, solution) else None


def resolve_rank(problem: Problem, solution: Solution) -> Solution | None:
    """Return an accurate solution if the rows span only a few directions, or None."""
    if solution.spectrum.is_complete:
        return None
    if (spectrum := low_rank.solve(problem, solution.spectrum)) is None:
        return None
    solution = _with_status(problem, solution.solver, spectrum)
    return solution if is_accurate(problem, solution) else None


def refine(problem: Problem, solution: Solution) -> Solution:
    """Resolve the small variances that the most precise products have left in doubt."""
    rough = solution.spectrum
    if problem.times:  # an operator cannot be applied any more accurately
        return solution
    if problem.has_only_covariance:
        # With no rows to read again, only the error of `eigh` itself can be removed.
        if not _eigh_dominates(solution.status.values, solution.status.errors):
            return solution
        return _with_status(problem, solution.solver, covariance.graded(problem, rough))
    basis = rough.basis()
    spectrum = svd.refine(problem, basis, rough.transposed)
    # The variances outside the basis are no more accurate than before.
    if basis.shape[-2] < basis.shape[-1]:
        spectrum = replace(
            rough,
            values=spectrum.values,
            vectors=spectrum.vectors,
            errors=spectrum.errors,
        )
    return _with_status(problem, solution.solver, spectrum)


def remainder(problem: Problem, solution: Solution, k: PerFit) -> Remainder:
    values, rounding = solution.status.values, solution.rounding
    spectrum = solution.spectrum
    rank, total = per_fit(problem.rank), per_fit(problem.columns.total)
    found = sum_between(values, k, rank)
    if (known := spectrum.not_found) and k < rank:
        return Remainder(found=found, not_found=known.value, error=known.error)
    error = spectrum.trace_error * total / (1 - (problem.mean_share or 0))
    found_all = not solution.status.residual_sq_norm.size
    if spectrum.graded:
        error = sum_between(rounding, k, rank)
    elif not spectrum.trace_error:
        error = per_fit(rounding[..., -1:])
    # The discarded variances were computed directly, so they do not share the errors of the
    # kept ones.
    elif found_all:
        error = HOST.xp.maximum(sum_between(rounding, k), EIGH_ERROR * HOST.eps * total)
    not_found = (
        0.0 if found_all else (k < rank) * (total - sum_between(values, 0, rank))
    )
    return Remainder(found=found, not_found=not_found, error=error)


def sum_between(x: NDArray, start: PerFit, stop: PerFit = math.inf) -> PerFit:
    """Sum `x[start:stop]`, for each fit of a stack between its own ends."""
    if x.ndim == 1:  # for a small fit, NumPy's calls would take a tenth of the time
        return math.fsum(x[start : int(min(stop, len(x)))].tolist())
    index = HOST.xp.arange(x.shape[-1])
    return HOST.row_sum(x * ((start <= index) & (index < stop)))


def _in_doubt(problem: Problem, status: SpectrumStatus) -> NDArray:
    """Say which of the needed variances a more precise method might improve."""
    bits, k = problem.output.bits, problem.count(status.values)
    errors = accuracy.kept_errors(HOST, status.values, status.errors, k)
    values, first = status.values[..., :k], status.values[..., :1]
    good = accuracy.is_safely_accurate(values, errors, bits)
    if not good.all():
        good |= HOST.xp.arange(k) >= problem.rank
    doubtful: NDArray = ~good
    if good.all():
        return doubtful
    # A variance below the promised range is accepted if its error is within what rounding
    # the input, plus an SVD in float64, could cause.
    unpromised = values + errors <= PROMISES[bits].smallest_variance * first
    limit = accuracy.noise_errors(HOST, values, status.input_rounding[..., :k])
    # No estimate is below the SVD's error, so twice that leaves room for what is added.
    limit += 2 * accuracy.svd_errors(HOST, values, HOST.eps)
    doubtful &= ~(unpromised & (errors <= limit))
    return doubtful


def _is_within_norm_tol(problem: Problem, status: SpectrumStatus) -> bool:
    k, allowed = problem.count(status.values), ROUNDING_SHARE * problem.options.norm_tol
    errors, kept = (HOST.row_sum(x[..., :k]) for x in (status.errors, status.values))
    return bool((errors <= allowed * kept).all())


def _eigh_dominates(values: NDArray, errors: NDArray) -> bool:
    return bool(accuracy.eigh_error(HOST, values) > errors.min() / 2)


def _with_status(problem: Problem, solver: str, spectrum: Spectrum) -> Solution:
    k = min(problem.shape.k or problem.shape.d, spectrum.vectors.shape[-2])
    vectors, rest = spectrum.vectors[..., :k, :], spectrum.residual_sq_norm
    (status,) = to_host(
        SpectrumStatus(
            values=spectrum.values,
            errors=spectrum.errors,
            input_rounding=accuracy.variance_along(vectors, problem.input_rounding),
            residual_sq_norm=spectrum.values[..., :0] if rest is None else rest,
        )
    )
    rounding = status.errors
    if problem.options.standardize and problem.rows and solver == "covariance_eigh":
        # The columns were divided by deviations that have rounding errors of their own.
        of_scales = BIASED * PRODUCT_ERROR * problem.moments.eps * abs(status.values)
        status = replace(status, errors=status.errors + of_scales)
    if spectrum.exposure:
        values, total = status.values, problem.columns.total
        lost = absorption_errors(
            problem.moments.spec,
            spectrum.exposure,
            values,
            total,
            problem.count(values),
        )
        status = replace(status, errors=status.errors + lost)
    return Solution(solver=solver, spectrum=spectrum, status=status, rounding=rounding)
