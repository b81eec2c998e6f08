"""Principal component analysis: the function that fits run."""

from .._backends import ArraySpec, threads
from .._core.scaling import column_scaling
from .._errors import ExplainedFailures
from .._options import Options
from .finish import Fit, finalize
from .steps import fallbacks
from .steps.moments import compute_moments
from .steps.plan import Data, make_plan
from .steps.problem import make_problem
from .steps.ranges import check_scaling
from .steps.solve import is_accurate, refine, resolve_tail, solve


def fit(
    data: Data,
    options: Options,
    output: ArraySpec,
    *,
    store_in: ArraySpec | None = None,
) -> Fit:
    """Fit as accurately as the float type of `output` promises.

    The loop usually runs once. If a check shows that the data is harder than the plan
    assumed, the loop runs again with a safer plan. The model's arrays have the library,
    device and type of `output`, or of `store_in` if that is given.
    """
    # 1. Choose the solver, and the float type of the products.
    plan = make_plan(data, options, output)
    with threads.one_blas_thread(plan.threads), ExplainedFailures():
        while True:
            # 2. Find the mean, and the covariance if the solver needs it.
            measured = compute_moments(data, plan)

            # 3. Standardise and weigh the columns.
            scaling = measured.scaling or column_scaling(
                measured.moments, options, output.eps
            )
            problem = make_problem(measured, scaling, plan)
            if safer := fallbacks.after_moments(plan, problem):  # digits were lost
                plan = safer
                continue
            check_scaling(problem)

            # 4. Find the eigenvalues and eigenvectors, from the largest down.
            solution = solve(problem, plan.solver)
            if solution is None:  # Krylov converged too slowly
                plan = fallbacks.direct_solver(plan, measured)
                continue
            if not is_accurate(problem, solution):  # rounding error may be too large
                if mended := resolve_tail(problem, solution):
                    solution = mended
                elif safer := fallbacks.more_precise(plan, measured):
                    plan = safer
                    continue
                else:
                    solution = refine(problem, solution)

            # 5. Choose how many components to keep, and fix their signs.
            return finalize(problem, solution, data.names, store_in or output)
