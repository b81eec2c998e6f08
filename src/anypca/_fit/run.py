"""Run a fit: take a step, read its status, and finish, try again or raise."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from .._backends import RUN, ArraySpec, fits, one_blas_thread, read, too_large
from .._core.model import Model
from .._core.moments import Moments
from .._core.scaling import scaling_for
from .._data import DataMatrix
from .._data.matrix import scatter_bytes
from .._errors import check_enough
from .._options import Names, Options
from .._solvers import SOLVERS, covariance, refine
from . import measure, plan, solve
from .finish import finish
from .rank import known_count

Plan = TypeVar("Plan")
Result = TypeVar("Result")

# Up to this many features, BLAS's threads gain little on the covariance matrix.
_NARROW = 384


def settle(
    step: Callable[[Plan], tuple[Result, Sequence[Any]]],
    verdict: Callable[..., Plan | Exception | None],
    plan: Plan,
) -> tuple[Plan, Result, Sequence[Any]]:
    """Repeat a step until its verdict is None. No other code reads a fit's status.

    A step returns its result and some records of small arrays. The verdict sees those on
    the host, and gives a better plan or the error that the data deserves.
    """
    while True:
        result, statuses = step(plan)
        statuses = read(*statuses) if statuses else ()
        outcome = verdict(plan, result, *statuses)
        if outcome is None:
            return plan, result, statuses
        if isinstance(outcome, Exception):
            raise outcome
        plan = outcome


def moments_of(data: DataMatrix, *, full: bool, bits: int | None = None) -> Moments:
    """Return the moments of some rows; `bits` asks for products of that float type."""
    products = plan.product_spec(data.spec, "covariance_eigh")
    if bits:
        products = data.spec.with_bits(bits).for_products()
    first = measure.first_pass(data, products, full)
    return settle(measure.step, measure.verdict, first)[1][0]


def fit(
    data: DataMatrix, options: Options, output: ArraySpec, keep: ArraySpec | None = None
) -> Model:
    """Fit as accurately as `output` promises; the model is in `keep`, if given."""
    weights, spec = data.weights, data.spec
    check_enough(data.n, weights.total, options.ddof)
    k = known_count(options, weights.n_nonzero, weights.total, data.d)
    shape = plan.Shape(
        data.n, data.d, k, output.bits, data.stored, spec.hardware.on_host
    )
    solver = options.solver
    if solver == "auto":
        solver = shape.direct if data.batch else plan.choose(shape)
    large = data.n * data.d >= plan.HALF_PRODUCT_ENTRIES and solver == "covariance_eigh"
    uncentred = large and not options.standardize and data.half_products()
    first = solve.Attempt(solver, plan.product_spec(spec, solver), uncentred)
    # Woken by a small `eigh`, BLAS's threads would spin through the next fit or transform.
    threads = 1
    if solver == "covariance_eigh" and data.d <= _NARROW < data.n // 8:
        threads = data.workers(data.spans(least=RUN), scatter_bytes(data.d))
    with one_blas_thread(threads):
        step = partial(_attempt, data, options, output, shape)
        last, solution, (status,) = settle(step, partial(solve.verdict, shape), first)
    return finish(solution, status, last.solver, data.names, keep or output)


def _attempt(
    data: DataMatrix,
    options: Options,
    output: ArraySpec,
    shape: plan.Shape,
    attempt: solve.Attempt,
) -> tuple[solve.Solution, Sequence[Any]]:
    if rough := attempt.rough:
        return solve.reported(rough, refine(rough.problem, rough.spectrum))
    solver, spec = attempt.solver, attempt.spec
    if not fits(spec.factorization, size := plan.workspace(solver, shape)):
        task = f"The {solver!r} solver on {data.n:,} × {data.d:,}"
        remedy = "Ask for fewer components, with svd_solver='auto' or 'krylov'."
        raise too_large(spec.factorization, size, task, remedy)
    full = solver == "covariance_eigh"
    first = measure.first_pass(data, spec, full, attempt.uncentred, options, output)
    last, columns, (squares, status) = settle(measure.step, measure.verdict, first)
    share = squares.mean_share.item() if last.data.centring is None else None
    posed = solve.posed(last.data, columns, status, options, output, shape.k, share)
    named = options.solver != "auto"
    budget = plan.krylov_budget(spec, shape, named) if solver == "krylov" else 0
    return solve.reported(posed, SOLVERS[solver](posed.problem, budget))


def fit_moments(
    moments: Moments, options: Options, output: ArraySpec, names: Names | None
) -> Model:
    """Fit rows that cannot be read again, so that no doubt can lead to a second try."""
    d, eps = moments.origin.shape[-1], moments.eps
    k = known_count(options, moments.n_nonzero_weights, moments.weight, d)

    def scale(_: None) -> tuple[measure.Columns, Sequence[Any]]:
        scaling, status = scaling_for(moments, options, output.eps)
        return (moments, scaling), (status,)

    def decompose(posed: solve.Solution) -> tuple[solve.Solution, Sequence[Any]]:
        # A float64 stream's bound is finer than the residual at which Lanczos would stop.
        problem = posed.problem._replace(
            tol=min(16 * eps, 1e-10) if output.bits == 64 else 0
        )
        spectrum = covariance.solve(problem, 0)
        # No second pass will check these, so they must also cover a cluster of noise.
        errors = spectrum.errors * (1 + math.sqrt(d) / 64)
        return solve.reported(posed, spectrum._replace(errors=errors))

    _, columns, (status,) = settle(
        scale, lambda _, *seen: measure.scaling_error(output, *seen), None
    )
    posed = solve.posed(None, columns, status, options, output, k)
    _, solution, (status,) = settle(decompose, lambda *_: None, posed)
    return finish(solution, status, "covariance_eigh", names, output)
