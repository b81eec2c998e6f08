"""Run a fit: take a step, read its status, and finish, try again or raise."""

from collections.abc import Callable
from typing import Any

from .._backends import RUN, ArraySpec, memory, read, threads
from .._core.model import Model
from .._core.moments import Moments
from .._core.scaling import scaling_for
from .._data import DataMatrix
from .._data.matrix import scatter_bytes
from .._errors import check_enough
from .._options import Names, Options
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
    large = tall and n * d >= plan.HALF_PRODUCT_ENTRIES and not options.standardize
    first = solver, plan.product_spec(spec, solver), large and data.half_products()
    # Woken by a small `eigh`, BLAS's threads would spin through the next fit or transform.
    if tall and d <= _NARROW < n // 8:
        count = data.workers(data.spans(least=RUN), scatter_bytes(d))
    with threads.one_blas_thread(count):
        return _solved(step, solve.Attempt(*first), data.names, keep or output)


def fit_moments(
    moments: Moments, options: Options, output: ArraySpec, names: Names | None
) -> Model:
    """Fit rows that cannot be read again."""
    n, d, wide = moments.n_nonzero_weights, moments.origin.shape[-1], moments.spec
    k = known_count(options, n, moments.weight, d)
    scaling, status = settle(
        lambda _: scaling_for(moments, options, output.eps),
        lambda *seen: measure.scaling_error(output, moments, *seen),
        None,
    )
    shape = Shape(n, d, k, output.bits, None, wide.hardware.on_host)
    problem = Problem(None, moments, scaling, status, options, output, shape)
    first = solve.Attempt("covariance_eigh", wide).posing(problem)
    return _solved(solve.step, first, names, output)


def moments_of(data: DataMatrix, bits: int | None) -> Moments:
    """Return the full moments of some rows; `bits` asks for products of that type."""
    products = plan.product_spec(data.spec, "covariance_eigh")
    if bits:
        products = data.spec.with_bits(bits).for_products()
    first = measure.Pass(data, products, True).centred()
    moments: Moments = settle(measure.step, measure.verdict, first)[0][1]
    return moments


def _measured(
    data: DataMatrix,
    options: Options,
    output: ArraySpec,
    shape: Shape,
    attempt: solve.Attempt,
) -> Problem:
    solver, wide = attempt.solver, attempt.spec.factorization
    if not memory.fits(wide, size := shape.workspace(solver)):
        task = f"The {solver!r} solver on {data.n:,} × {data.d:,}"
        remedy = "Ask for fewer components, with svd_solver='auto' or 'krylov'."
        raise memory.too_large(wide, size, task, remedy)
    full = solver == "covariance_eigh"
    first = measure.Pass(data, attempt.spec, full, options, output)
    first = first if attempt.uncentred else first.centred()
    result, squares, status = settle(measure.step, measure.verdict, first)
    last, moments, scaling = result
    share = squares.mean_share.item() if last.data.centring is None else None
    return Problem(last.data, moments, scaling, status, options, output, shape, share)


def _solved(step: Any, first: solve.Attempt, names: Any, spec: ArraySpec) -> Model:
    (last, spectrum), status = settle(step, solve.verdict, first)
    job = last.problem, spectrum, status, last.solver, names, spec
    model: Model = settle(lambda _: (finish.finish(*job),), finish.range_error, None)[0]
    return model
