"""Principal component analysis: the function that fits run."""

from .._backends import ArraySpec, threads
from .._core.scaling import column_scaling
from .._errors import ExplainedFailures
from .._options import Options
from .steps import fallbacks
from .steps.finalize import Fit, finalize
from .steps.moments import compute_moments
from .steps.plan import Data, make_plan
from .steps.problem import make_problem
from .steps.ranges import check_scaling
from .steps.solve import is_accurate, refine, solve


def fit(
    data: Data,
    options: Options,
    output: ArraySpec,
    *,
    store_in: ArraySpec | None = None,
) -> Fit:
    """Fit as accurately as the float type of `output` promises.

    The loop usually runs once. Its checks send it round again with a safer plan if the
    data proves harder than the plan assumed. The model's arrays are in `output`, unless
    `store_in` names another spec.
    """
    plan = make_plan(data, options, output)
    with threads.one_blas_thread(plan.threads), ExplainedFailures():
        while True:
            # Centre the rows, and multiply them into a covariance.
            measured = compute_moments(data, plan)

            # Standardise and weigh the columns.
            scaling = column_scaling(measured.moments, options, output.eps)
            problem = make_problem(measured, scaling, plan)
            if safer := fallbacks.after_moments(plan, problem):
                plan = safer
                continue
            check_scaling(problem)

            # Find the eigenvalues and eigenvectors, from the largest down.
            solution = solve(problem, plan.solver)
            if solution is None:
                plan = fallbacks.direct_solver(plan)
                continue
            if not is_accurate(problem, solution):
                if safer := fallbacks.more_precise(plan, measured):
                    plan = safer
                    continue
                solution = refine(problem, solution)

            # Choose how many components to keep, and fix their signs.
            return finalize(problem, solution, data.names, store_in or output)
