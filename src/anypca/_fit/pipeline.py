"""Principal component analysis: the function that fits run."""

import math
from contextlib import nullcontext
from dataclasses import replace

from .._backends import HOST, ArraySpec, highest, lowest, threads, to_host
from .._data import DataMatrix
from .._data.chunked import Chunked
from .._errors import ExplainedFailures, out_of_range
from .._moments.passes import Measured, run_pass, safer_pass
from .._moments.scaling import (
    column_scaling,
    input_rounding,
    per_feature,
    rank_bound,
    scales_fit,
    scaling_status,
)
from .._options import Names, Options
from .._solvers import Problem
from .columns import in_all_columns, in_use
from .finish import Fit, model_from
from .plan import Data, Plan, direct_solver, known_count, make_plan, more_precise
from .solve import Solution, is_accurate, refine, resolve_rank, resolve_tail, solve
from .survey import survey


def fit(
    data: Data,
    options: Options,
    output: ArraySpec,
    *,
    names: Names | None = None,
    store_in: ArraySpec | None = None,
    needs_rest: bool = True,
) -> Fit:
    """Fit as accurately as the float type of `output` promises.

    The model's arrays have the library, device and type of `output`, or of `store_in` if
    that is given. Moments that come without rows may come with the `names` of their
    columns. Without `needs_rest`, the sum of the discarded variances may be inaccurate.
    """
    few = in_use(data, options)
    rows, asked = (few.rows, few.options) if few else (data, options)
    plan = make_plan(rows, asked, output)
    plan = plan if needs_rest else replace(plan, needs_rest=False)
    limit = threads.one_blas_thread(plan.threads) if plan.threads > 1 else nullcontext()
    with limit, ExplainedFailures():
        problem, solution = solved(rows, plan)
        if few:  # the other columns need only their means and scales
            shape = replace(plan.shape, d=few.measured.moments.d)
            plan = replace(plan, options=options, shape=shape)
            check_scaling(problem := make_problem(few.measured, plan))
            solution = in_all_columns(few, solution)
        names = data.names if isinstance(data, DataMatrix) else names
        return model_from(problem, solution, names, store_in or output)


def solved(data: Data, plan: Plan) -> tuple[Problem, Solution]:
    """Return accurate eigenpairs. The loop usually runs once.

    If a check shows that the data is harder than the plan assumed, it runs again with a
    safer plan.
    """
    while True:
        # 1. Find the mean, and the covariance if the solver needs it.
        measured = plan.measured or measure(data, plan)

        # 2. Standardise and weigh the columns.
        problem = make_problem(measured, plan)
        how, status = plan.how, problem.pass_status
        safer = how and status and safer_pass(how, measured, status, plan.output.bits)
        if safer:
            plan = replace(plan, how=safer)  # the pass has lost digits
            continue
        check_scaling(problem)

        # 3. Find the eigenvalues and eigenvectors, from the largest down.
        solution = solve(problem, plan.solver)
        if solution is None:  # Krylov converged too slowly
            plan = direct_solver(plan, data)
            continue

        # 4. If rounding error may be too large, take the cheapest way to remove it.
        if is_accurate(problem, solution):
            return problem, solution
        if mended := resolve_rank(problem, solution) or resolve_tail(problem, solution):
            return problem, mended
        if not (higher := more_precise(plan, data, measured)):
            return problem, refine(problem, solution)
        plan = higher


def measure(data: Data, plan: Plan) -> Measured:
    assert isinstance(data, DataMatrix)
    assert plan.how is not None
    return survey(data, plan) if isinstance(data, Chunked) else run_pass(data, plan.how)


def make_problem(measured: Measured, plan: Plan) -> Problem:
    """Scale the columns, and read what the host must know of them in one transfer."""
    moments, options, shape = measured.moments, plan.options, plan.shape
    eps = plan.output.eps
    scaling = measured.scaling or column_scaling(moments, options, eps)
    rounding = input_rounding(scaling, moments, eps)
    if moments.sketch and not moments.sketch.size:
        # Its rows may have been made from a covariance, and keep the errors of that.
        lost = moments.sketch.lost * scaling.inv_scale * scaling.inv_scale
        divisor = moments.weight - options.ddof
        rounding = rounding + per_feature(scaling, lost) / divisor
    columns, pass_status = scaling_status(scaling, rounding), measured.status
    if pass_status is None:
        (columns,) = to_host(columns)
    else:
        columns, pass_status = to_host(columns, pass_status)
    # The number of rows is known only after the first pass.
    if shape.chunked and measured.rows is not None:
        k = known_count(options, moments.counts, shape.d)
        shape = replace(shape, n=measured.rows.n * shape.parts, k=k)
    mean_share = None
    if pass_status and not measured.is_centred:
        mean_share = pass_status.mean_share.item()
    return Problem(
        rows=measured.rows,
        moments=moments,
        scaling=scaling,
        input_rounding=rounding,
        columns=columns,
        pass_status=pass_status,
        rank=rank_bound(HOST, columns.n_varying, moments.counts.nonzero, options),
        options=options,
        output=plan.output,
        shape=shape,
        needs_rest=plan.needs_rest,
        times=measured.times,
        start=measured.start,
        rounding=measured.rounding,
        mean_share=mean_share,
    )


def check_scaling(problem: Problem) -> None:
    """Raise if the total variance, or a standard deviation, is out of range."""
    output, moments, status = problem.output, problem.moments, problem.columns
    # A stream keeps a variance that underflowed as about `tiny`.
    underflowed = 2 * HOST.tiny * problem.scaling.ddof_factor
    least = underflowed * moments.d
    lost = lowest(status.total) < least and status.n_varying[status.total < least].any()
    if lost or not highest(status.total) < math.inf:
        raise out_of_range("The variances", "float64")
    if problem.scaling.scale is None:
        return
    least = math.sqrt(underflowed)
    lost = moments.inv_scale is None and lowest(status.scale_range) < least
    if lost or not scales_fit(output, status.scale_range).all():
        raise out_of_range("The standard deviations", f"float{output.bits}")
