"""Step 1: choose the solver and the type of the products.

The choice depends on shapes, types, the device and, on the host, a fixed sample of rows.
docs/solvers.md states the rules.
"""

from bisect import bisect
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from ..._backends import RUN, ArraySpec, memory
from ..._backends.threads import one_blas_thread
from ..._core.moments import Moments
from ..._data import DataMatrix
from ..._data.chunked import Chunked
from ..._data.matrix import scatter_bytes
from ..._data.small import is_small
from ..._errors import check_enough
from ..._options import Names, Options
from ..._solvers import Shape
from ..._solvers.costs import PASSES
from .moments_pass import Measured, MomentsPass
from .n_components import known_count
from .steering import is_shallow, planned_pass, with_forecast

# Tensor cores may have to hand over after a pass, a risk that only a large input repays.
HALF_PRODUCT_ENTRIES = 2**24
# Chunked data of up to this many features takes one pass, whatever else is true of it.
ONE_PASS_FEATURES = 2048
# Reading an entry of chunked data takes about as long as this many operations.
_READ_COST = 200
# Before its first pass, one in so many entries of sparse chunks is taken to be stored.
_GUESSED_SPARSITY = 20
# Up to this many features, BLAS's threads gain little on the covariance matrix; with so
# many times as many rows, ours gain much on the pass.
_NARROW, _TALL = 384, 8
# Fewer multiplications than this take little time beside the fixed cost of a fit.
_NOTICEABLE_COST = 2**21
# Beyond this share of a Gram matrix's pairs, its products are made in float64 at once.
_DEEP = 3 / 4


@dataclass(frozen=True, kw_only=True)
class KnownMoments:
    """All that is left of rows that cannot be read again: a stream's, or a user's."""

    moments: Moments
    names: Names | None


Data = DataMatrix | KnownMoments


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    output: ArraySpec
    shape: Shape
    solver: str
    moments_pass: MomentsPass
    threads: int = 1  # of ours; if there are several, BLAS gets one for the whole fit
    measured: Measured | None = None  # by an earlier pass that need not be repeated

    @property
    def products(self) -> ArraySpec:
        return self.moments_pass.products


def make_plan(data: Data, options: Options, output: ArraySpec) -> Plan:
    if isinstance(data, KnownMoments):
        return _for_moments(data.moments, options, output)
    if isinstance(data, Chunked):
        return _for_chunks(data, options, output)
    return _for_rows(data, options, output)


def choose(shape: Shape) -> str:
    """Return the solver that `"auto"` stands for."""
    few = 2 * shape.vectors <= min(shape.n, shape.d)
    cheaper = few and shape.vectors * shape.vector_cost < shape.product_cost
    return "krylov" if cheaper else shape.direct


def product_spec(spec: ArraySpec, solver: str) -> ArraySpec:
    """Return the type of a solver's first products."""
    # Krylov is bound by memory traffic, which float64 would double.
    if solver == "full" or (spec.hardware.fast_float64 and solver != "krylov"):
        return spec.accumulation
    return spec.for_products()


def _for_rows(data: DataMatrix, options: Options, output: ArraySpec) -> Plan:
    n, d, spec, counts = data.n, data.d, data.spec, data.weights.counts
    check_enough(n, counts.weight, options.ddof)
    shape = Shape(
        n=n,
        d=d,
        k=known_count(options, counts, d),
        bits=output.bits,
        stored=data.stored,
        on_host=spec.hardware.on_host,
    )
    if options.solver == "auto" and is_small(data):
        return Plan(
            options=options,
            output=output,
            shape=shape,
            solver=shape.direct,
            moments_pass=_at_once(spec, options, shape),
        )
    if (solver := options.solver) == "auto":
        solver = shape.direct if data.batch else choose(shape)
    check_workspace(spec, solver, shape)
    if solver == "krylov" and _can_be_sampled(data) and shape.direct_fits(spec):
        with _sampling(data):
            shape = with_forecast(data, options, shape)
        if options.solver == "auto":
            solver = choose(shape)

    # Woken by a small `eigh`, BLAS's threads would spin through the next fit or transform.
    narrow = solver == "covariance_eigh" and d <= _NARROW < n // _TALL
    return Plan(
        options=options,
        output=output,
        shape=shape,
        solver=solver,
        moments_pass=_first_pass(data, options, shape, solver),
        threads=_workers(data) if narrow else 1,
    )


def _at_once(spec: ArraySpec, options: Options, shape: Shape) -> MomentsPass:
    """Use float64, unless float32 saves a noticeable time and is likely to do."""
    tall = shape.direct == "covariance_eigh"
    worthwhile = tall and shape.product_cost > _NOTICEABLE_COST and shape.n <= RUN
    products = (
        spec.for_products()
        if worthwhile and is_shallow(options, shape)
        else spec.accumulation
    )
    return MomentsPass(products=products, covariance=tall, at_once=True)


def _first_pass(
    data: DataMatrix, options: Options, shape: Shape, solver: str
) -> MomentsPass:
    products = product_spec(data.spec, solver)
    if solver != "covariance_eigh":
        # The last eigenvalues of a Gram matrix are seldom within the reach of float32.
        deep = solver == "gram" and shape.on_host and shape.planned_k > _DEEP * shape.n
        in_float64 = deep or (solver == "krylov" and shape.steep)
        return MomentsPass(
            products=products.accumulation if in_float64 else products, covariance=False
        )
    scaled = options.standardize or options.feature_weight is not None
    large = data.n * data.d >= HALF_PRODUCT_ENTRIES
    tensor_cores = large and not scaled and data.half_products()
    plain = MomentsPass(products=products, covariance=True, tensor_cores=tensor_cores)
    if products.bits == 64 or is_shallow(options, shape) or not _can_be_sampled(data):
        return plain
    with _sampling(data):
        return planned_pass(data, plain, options, shape)


def _can_be_sampled(data: DataMatrix) -> bool:
    """On a device a sample would cost host reads, and a stack has no one spectrum."""
    spec = data.spec
    on_host = spec.mutable and spec.hardware.on_host and spec.for_products() is spec
    return (
        on_host and spec.accumulation.bits == 64 and not (data.batch or data.is_sparse)
    )


def _sampling(data: DataMatrix) -> AbstractContextManager[None]:
    """Keep BLAS's threads asleep, or they would spin through the pass that follows."""
    return one_blas_thread(_workers(data))


def _workers(data: DataMatrix) -> int:
    return data.workers(data.spans(least=RUN), scatter_bytes(data.d))


def _for_moments(moments: Moments, options: Options, output: ArraySpec) -> Plan:
    n, k = moments.counts.nonzero, known_count(options, moments.counts, moments.d)
    solver, products = "covariance_eigh", moments.spec
    if sketch := moments.sketch:  # its few rows are wide data
        solver, products = "gram", sketch.spec
        n, k = sketch.n_rows + (not options.center), k and min(k, sketch.size)
    on_host = moments.spec.hardware.on_host
    return Plan(
        options=options,
        output=output,
        shape=Shape(n=n, d=moments.d, k=k, bits=output.bits, on_host=on_host),
        solver=solver,
        moments_pass=MomentsPass(products=products, covariance=not sketch),
    )


def _for_chunks(data: Chunked, options: Options, output: ArraySpec) -> Plan:
    shape = chunked_shape(data, options)
    solver = choose_for_chunks(shape, options.solver)
    assert solver is not None
    check_workspace(output, solver, shape)
    # A second pass would cost more than float64 products do in the first.
    products = output.for_products() if solver == "krylov" else output.accumulation
    return Plan(
        options=options,
        output=output,
        shape=shape,
        solver=solver,
        moments_pass=MomentsPass(products=products, covariance=solver != "krylov"),
    )


def chunked_shape(data: Chunked, options: Options) -> Shape:
    """Return the shape as far as it is known before any pass."""
    d, asked, spec = data.d, options.n_components, data.spec
    n = d if data.source.n is None else data.source.n
    k = asked if isinstance(asked, int) else None
    return Shape(
        n=n,
        d=d,
        k=min(n, d) if options.needs_all else k,
        bits=spec.bits,
        stored=n * d // _GUESSED_SPARSITY + 1 if data.is_sparse else None,
        on_host=spec.hardware.on_host,
        chunked=True,
    )


def choose_for_chunks(shape: Shape, asked: str) -> str | None:
    """Return the solver for data that is not in memory, or None to read it in whole."""
    if asked == "covariance_eigh" or (asked == "auto" and shape.d <= ONE_PASS_FEATURES):
        return "covariance_eigh"
    # So few rows take no more memory than Krylov's basis would.
    if asked == "full" or shape.n <= min(shape.d, shape.vectors + shape.width):
        return None
    # For each entry, the covariance takes d operations, and a Krylov pass 4 a vector.
    krylov_cost = PASSES * (4 * shape.width + _READ_COST)
    cheaper = not shape.stored and shape.d <= min(shape.n, krylov_cost)
    one_pass = asked == "auto" and (cheaper or shape.vectors >= shape.d)
    return "covariance_eigh" if one_pass else "krylov"


def check_workspace(
    spec: ArraySpec, solver: str, shape: Shape, more: float = 0
) -> None:
    """Refuse a solver whose workspace, and `more` bytes, the device cannot hold."""
    float64, size = spec.factorization, shape.workspace(solver) + more
    if memory.fits(float64, size):
        return

    def too_many(k: int) -> bool:
        return not memory.fits(float64, replace(shape, k=k).workspace("krylov"))

    most = bisect(range(1, min(shape.n, shape.d)), False, key=too_many)
    task = f"The {solver!r} solver on {shape.n:,} × {shape.d:,}"
    remedy = "Use svd_solver='auto'"
    if not shape.k or shape.k > most:
        remedy += f", and ask for a count of at most {most:,} components"
    raise memory.too_large(float64, size, task, f"{remedy}.")
