"""Run a fit: take a step, read its status, and finish, try again or raise."""

from bisect import bisect
from collections.abc import Callable
from typing import Any

from .._backends import RUN, ArraySpec, memory, read, threads
from .._core.model import Model
from .._core.moments import Moments
from .._core.scaling import scaling_for
from .._data import DataMatrix
from .._data.matrix import scatter_bytes
from .._errors import check_enough, solver_failure
from .._options import Options
from .._solvers import Problem, Shape
from . import finish, measure, plan, solve
from .rank import known_count

# Up to this many features, BLAS's threads gain little on the covariance matrix.
_NARROW = 384


def settle(step: Callable[[Any], Any], verdict: Callable[..., Any], plan: Any) -> Any:
    """Repeat a step until its verdict is None. No other code retries or refuses a fit.

    A step returns its result and some records of small arrays. The verdict sees those on
    the host, and gives a better plan or the error that the data deserves.
    """
    while True:
        result, *statuses = step(plan)
        seen = result, *(read(*statuses) if statuses else ())
        if (plan := verdict(*seen)) is None:
            return seen
        if isinstance(plan, Exception):
            raise plan


def fit(
    data: DataMatrix, options: Options, output: ArraySpec, keep: ArraySpec | None = None
) -> Model:
    """Fit as accurately as `output` promises; the model is in `keep`, if given."""
    n, d, weights, spec = data.n, data.d, data.weights, data.spec
    check_enough(n, weights.total, options.ddof)
    k = known_count(options, weights.n_nonzero, weights.total, d)
    shape = Shape(n, d, k, output.bits, data.stored, spec.hardware.on_host)
    if (solver := options.solver) == "auto":
        solver = shape.direct if data.batch else plan.choose(shape)

    def step(attempt: solve.Attempt) -> Any:
        if attempt.problem is None:
            attempt = attempt.posing(_measured(data, options, output, shape, attempt))
        return solve.step(attempt)

    tall, count = solver == "covariance_eigh", 1
    scaled = options.standardize or options.feature_weight is not None
    large = tall and n * d >= plan.HALF_PRODUCT_ENTRIES and not scaled
    first = solver, plan.product_spec(spec, solver), large and data.half_products()
    # Woken by a small `eigh`, BLAS's threads would spin through the next fit or transform.
    if tall and d <= _NARROW < n // 8:
        count = data.workers(data.spans(least=RUN), scatter_bytes(d))
    with threads.one_blas_thread(count):
        return solved(step, solve.Attempt(*first), data.names, keep or output)


def moments_of(data: DataMatrix, bits: int | None, *, full: bool) -> Moments:
    """Return the moments of some rows; `bits` asks for products of that type."""
    products = plan.product_spec(data.spec, "covariance_eigh")
    if bits:
        products = data.spec.with_bits(bits).for_products()
    first = measure.Pass(data, products, full).centred()
    moments: Moments = settle(measure.step, measure.verdict, first)[0][1]
    return moments


def posed(
    data: DataMatrix | None,
    moments: Moments,
    options: Options,
    output: ArraySpec,
    shape: Shape,
) -> Problem:
    """Return the problem of moments that were merged from parts."""
    scaling, status = settle(
        lambda _: scaling_for(moments, options, output.eps),
        lambda *seen: measure.scaling_error(output, moments, *seen),
        None,
    )
    return Problem(data, moments, scaling, status, options, output, shape)


def check_workspace(attempt: solve.Attempt, shape: Shape, more: float = 0) -> None:
    wide, solver = attempt.spec.factorization, attempt.solver
    if not memory.fits(wide, size := shape.workspace(solver) + more):

        def too_many(k: int) -> bool:
            return not memory.fits(wide, shape._replace(k=k).workspace("krylov"))

        most = bisect(range(1, min(shape.n, shape.d)), False, key=too_many)
        task = f"The {solver!r} solver on {shape.n:,} × {shape.d:,}"
        remedy = "Use svd_solver='auto'"
        if not shape.k or shape.k > most:
            remedy += f", and ask for a count of at most {most:,} components"
        raise memory.too_large(wide, size, task, f"{remedy}.")


def _measured(
    data: DataMatrix,
    options: Options,
    output: ArraySpec,
    shape: Shape,
    attempt: solve.Attempt,
) -> Problem:
    check_workspace(attempt, shape)
    full = attempt.solver == "covariance_eigh"
    first = measure.Pass(data, attempt.spec, full, options, output)
    first = first if attempt.uncentred else first.centred()
    result, squares, status = settle(measure.step, measure.verdict, first)
    last, moments, scaling = result
    share = squares.mean_share.item() if last.data.centring is None else None
    return Problem(last.data, moments, scaling, status, options, output, shape, share)


def solved(step: Any, first: solve.Attempt, names: Any, spec: ArraySpec) -> Model:
    try:
        (last, spectrum), status = settle(step, solve.verdict, first)
    except Exception as error:
        if ours := solver_failure(error):
            raise ours from error
        raise
    job = last.problem, spectrum, status, last.solver, names, spec
    model: Model = settle(lambda _: (finish.finish(*job),), finish.range_error, None)[0]
    return model
