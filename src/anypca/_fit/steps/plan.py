"""Step 1: choose the solver and the type of the products.

The choice depends on shapes, types, the device and a fixed sample of rows.
docs/solvers.md states the rules.
"""

from bisect import bisect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from ..._backends import RUN, Array, ArraySpec, memory
from ..._backends.threads import one_blas_thread
from ..._core.moments import Moments
from ..._core.scaling import Scaling
from ..._data import DataMatrix
from ..._data.chunked import Chunked
from ..._data.matrix import scatter_bytes
from ..._data.small import is_small
from ..._data.split import can_split
from ..._errors import check_enough
from ..._options import Names, Options
from ..._solvers import Shape
from ..._solvers.costs import PASSES
from .moments_pass import Measured, MomentsPass, split_pass
from .n_components import known_count
from .steering import is_shallow, planned_pass, with_forecast

# A pass on tensor cores may fail its check and be repeated. Only an input with at least
# this many entries is worth that risk.
HALF_PRODUCT_ENTRIES = 2**24
# With "auto", chunked data of up to this many features always takes the one-pass covariance
# solver.
ONE_PASS_FEATURES = 2048
# Reading an entry of chunked data takes about as long as this many operations.
_READ_COST = 200
# Before the first pass, sparse chunks are assumed to store one entry in this many.
_GUESSED_SPARSITY = 20
# Up to `_NARROW` features, BLAS's threads gain little on the covariance matrix. With over
# `_TALL` times `_NARROW` rows, our own threads gain much on the pass.
_NARROW, _TALL = 384, 8
# Fewer multiplications than this take little time beside the fixed cost of a fit.
_NOTICEABLE_COST = 2**21
# If more than this fraction of a Gram matrix's eigenpairs is needed, its products are made
# in float64 from the start.
_DEEP = 3 / 4
# On a device, sampling rows takes longer than a covariance of this many multiplications.
SAMPLED_WORK = 2**32
# Without a sample, a GPU uses split products from the start if more than this fraction of
# the eigenpairs is needed.
_DEEP_UNSAMPLED = 1 / 4


@dataclass(frozen=True, kw_only=True)
class KnownMoments:
    """Moments that come without their rows: a stream's, a user's or an E-step's."""

    moments: Moments
    names: Names | None
    # Given if it differs from the scaling that the moments imply.
    scaling: Scaling | None = None
    # Multiplies rows by the covariance, if `moments` hold only its diagonal.
    times: Callable[[Array], Array] | None = None


Data = DataMatrix | KnownMoments


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    output: ArraySpec
    shape: Shape
    solver: str
    moments_pass: MomentsPass
    # Our own threads; if there are several, BLAS gets one thread for the whole fit.
    threads: int = 1
    can_split: bool = False  # split products are quicker than float64 ones here
    measured: Measured | None = None  # from an earlier pass that need not be repeated

    @property
    def products(self) -> ArraySpec:
        return self.moments_pass.products


def make_plan(data: Data, options: Options, output: ArraySpec) -> Plan:
    if isinstance(data, KnownMoments):
        return _for_moments(data, options, output)
    if isinstance(data, Chunked):
        return _for_chunks(data, options, output)
    return _for_rows(data, options, output)


def choose(shape: Shape) -> str:
    """Return the solver that `"auto"` stands for."""
    cheaper = shape.vectors * shape.vector_cost < shape.product_cost
    return "krylov" if cheaper and shape.has_few_vectors else shape.direct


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
        n=n * options.parts,
        d=d,
        k=known_count(options, counts, d),
        bits=output.bits,
        stored=data.stored and data.stored * options.parts,
        on_host=spec.hardware.on_host,
        parts=options.parts,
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
    splits, lowered = can_split(data), spec.for_products() is not spec
    if splits and lowered and splits_in_place_of_krylov(options, shape, spec):
        solver = shape.direct
    # Whatever it costs, Krylov is the only choice if the direct solver cannot run.
    is_auto = options.solver == "auto" and not data.batch
    if is_auto and shape.has_few_vectors and not shape.direct_fits(spec):
        solver = "krylov"
    check_workspace(spec, solver, shape)
    if (
        solver == "krylov"
        and shape.on_host
        and _can_be_sampled(data)
        and shape.direct_fits(spec)
    ):
        with _sampling(data):
            shape = with_forecast(data, options, shape)
        if options.solver == "auto":
            solver = choose(shape)

    # A small `eigh` would wake BLAS's threads, which would then busy-wait through the next
    # fit or transform.
    narrow = solver == "covariance_eigh" and d <= _NARROW < n // _TALL
    return Plan(
        options=options,
        output=output,
        shape=shape,
        solver=solver,
        moments_pass=_first_pass(data, options, shape, solver),
        threads=_workers(data) if narrow else 1,
        can_split=splits,
    )


def splits_in_place_of_krylov(options: Options, shape: Shape, spec: ArraySpec) -> bool:
    """Say whether a split covariance beats the float64 products that Krylov would need."""
    dense_and_tall = shape.stored is None and shape.direct == "covariance_eigh"
    cheaper = dense_and_tall and shape.split_cost < shape.slow_krylov_cost
    return options.solver == "auto" and cheaper and shape.direct_fits(spec)


def _at_once(spec: ArraySpec, options: Options, shape: Shape) -> MomentsPass:
    """Use float64, unless float32 is noticeably faster and probably accurate enough."""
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
        # float32 is seldom accurate enough for the last eigenvalues of a Gram matrix.
        deep = solver == "gram" and shape.on_host and shape.planned_k > _DEEP * shape.n
        in_float64 = deep or (solver == "krylov" and shape.steep)
        return MomentsPass(
            products=products.accumulation if in_float64 else products, covariance=False
        )
    scaled = options.standardize or options.feature_weight is not None
    large = data.n * data.d >= HALF_PRODUCT_ENTRIES
    tensor_cores = large and not scaled and data.half_products()
    plain = MomentsPass(products=products, covariance=True, tensor_cores=tensor_cores)
    splits = can_split(data)
    # Because of the data's type, the card, or a setting such as TF32.
    if products.bits == 64:
        return (
            replace(split_pass(products), tensor_cores=tensor_cores)
            if splits
            else plain
        )
    if tensor_cores or is_shallow(options, shape):
        return plain
    if _can_be_sampled(data):
        with _sampling(data):
            return planned_pass(data, plain, options, shape)
    deep = shape.planned_k > _DEEP_UNSAMPLED * shape.d
    return split_pass(products) if splits and deep else plain


def _can_be_sampled(data: DataMatrix) -> bool:
    """Say whether a sample of rows should guide the plan.

    A stack has no single spectrum, and on a GPU only a large input is worth a sample.
    """
    spec, hardware = data.spec, data.spec.hardware
    large = hardware.slow_float64 and data.n * data.d**2 >= SAMPLED_WORK
    in_float32 = spec.for_products() is spec and spec.accumulation.bits == 64
    dense = spec.mutable and not (data.batch or data.is_sparse)
    return (hardware.on_host or large) and in_float32 and dense


def _sampling(data: DataMatrix) -> AbstractContextManager[None]:
    """Keep BLAS's threads asleep, or they would busy-wait through the next pass."""
    return one_blas_thread(_workers(data))


def _workers(data: DataMatrix) -> int:
    return data.workers(data.spans(least=RUN), scatter_bytes(data.d))


def _for_moments(data: KnownMoments, options: Options, output: ArraySpec) -> Plan:
    moments, is_operator = data.moments, data.times is not None
    n, k = moments.counts.nonzero, known_count(options, moments.counts, moments.d)
    solver, products = "krylov" if is_operator else "covariance_eigh", moments.spec
    if sketch := moments.sketch:  # a sketch has few rows, so treat it as wide data
        solver, products = "gram", sketch.spec
        n, k = sketch.n_rows + (not options.center), k and min(k, sketch.size or k)
    on_host = moments.spec.hardware.on_host
    return Plan(
        options=options,
        output=output,
        shape=Shape(
            n=n * options.parts,
            d=moments.d,
            k=k,
            bits=output.bits,
            on_host=on_host,
            parts=options.parts,
        ),
        solver=solver,
        moments_pass=MomentsPass(products=products, covariance=not moments.is_diagonal),
    )


def _for_chunks(data: Chunked, options: Options, output: ArraySpec) -> Plan:
    shape = chunked_shape(data, options)
    solver = choose_for_chunks(shape, options.solver)
    assert solver is not None
    check_workspace(output, solver, shape)
    # A second pass would cost more than using float64 products in the first pass.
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
    d, spec = data.d, data.spec
    n = d if data.source.n is None else data.source.n * options.parts
    return Shape(
        n=n,
        d=d,
        k=min(n, d) if options.needs_all else options.count,
        bits=spec.bits,
        stored=n * d // _GUESSED_SPARSITY + 1 if data.is_sparse else None,
        on_host=spec.hardware.on_host,
        chunked=True,
        parts=options.parts,
    )


def choose_for_chunks(shape: Shape, asked: str) -> str | None:
    """Return the solver for data that is not in memory, or None to read it in whole."""
    if asked == "covariance_eigh" or (asked == "auto" and shape.d <= ONE_PASS_FEATURES):
        return "covariance_eigh"
    # With so few rows, the data takes no more memory than Krylov's basis would.
    if asked == "full" or shape.n <= min(shape.d, shape.vectors + shape.width):
        return None
    # For each entry, the covariance takes d operations, and a Krylov pass takes 4 for each
    # vector.
    krylov_cost = PASSES * (4 * shape.width + _READ_COST)
    cheaper = not shape.stored and shape.d <= min(shape.n, krylov_cost)
    one_pass = asked == "auto" and (cheaper or shape.vectors >= shape.d)
    return "covariance_eigh" if one_pass else "krylov"


def check_workspace(
    spec: ArraySpec, solver: str, shape: Shape, more: float = 0
) -> None:
    """Raise if the device cannot run the solver, or hold `more` bytes beside its work."""
    float64, size = spec.factorization, shape.workspace(solver) + more
    if memory.fits(float64, size, eigh=(eigh := shape.matrix_size(solver))):
        return

    def too_many(k: int) -> bool:
        return not replace(shape, k=k).fits(spec, "krylov")

    most = bisect(range(1, min(shape.n, shape.d)), False, key=too_many)
    n, d = shape.n // shape.parts, shape.d // shape.parts
    task = f"The {solver!r} solver on {n:,} × {d:,}"
    remedy = "Use svd_solver='auto'"
    if not shape.k or shape.k > most:
        remedy += f", and ask for at most {most // shape.parts:,} components"
    memory.require(float64, size, task, f"{remedy}.", eigh=eigh)
