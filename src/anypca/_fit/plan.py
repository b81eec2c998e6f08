"""Choose the solver and the first kernel, and the safer ones to fall back on.

The choice depends on shapes, types, the device and a fixed sample of rows.
docs/contributing/solvers.md states the rules.
"""

import math
from bisect import bisect
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from .._backends import RUN, ArraySpec, memory
from .._backends.threads import one_blas_thread
from .._data import DataMatrix
from .._data.chunked import Chunked
from .._data.weights import RowCounts
from .._errors import WEIGHT_ROUNDING, check_enough
from .._moments.ladder import Ladder, can_split, is_small, ladder, precise
from .._moments.passes import Measured, Pass
from .._options import Options
from .._solvers import Shape
from .._solvers.costs import GUESSED_COUNT, PASSES
from .steering import is_shallow, planned_pass, with_forecast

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
# Without a sample, a GPU or a stack uses precise products from the start if more than this
# fraction of the eigenpairs is needed.
_DEEP_UNSAMPLED = 1 / 4


Data = DataMatrix | Measured  # moments may come without rows, as a stream's do


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    output: ArraySpec
    shape: Shape
    solver: str
    how: Pass | None = None  # None if there are no rows to read
    # Our own threads; if there are several, BLAS gets one thread for the whole fit.
    threads: int = 1
    measured: Measured | None = None  # moments that need no pass, or no new one
    needs_rest: bool = True  # as in `Problem`


class MatrixNeeded(Exception):
    """Krylov has given up on an operator. The caller must form the matrix and fit again."""


def make_plan(data: Data, options: Options, output: ArraySpec) -> Plan:
    if isinstance(data, Measured):
        return _for_moments(data, options, output)
    if isinstance(data, Chunked):
        return _for_chunks(data, options, output)
    n, d, spec, counts = data.n, data.d, data.spec, data.weights.counts
    check_enough(n, counts.weight, options.ddof)
    shape = Shape(
        n=n * options.parts,
        d=d,
        k=known_count(options, counts, d),
        guessed_k=options.most_needed(GUESSED_COUNT),
        bits=output.bits,
        stored=data.stored and data.stored * options.parts,
        on_host=spec.hardware.on_host,
        parts=options.parts,
    )
    if options.solver != "auto" or not is_small(data):
        return _for_rows(data, options, output, shape)
    # Use float64, unless float32 is noticeably faster and probably accurate enough.
    kernels = ladder(data, covariance=(tall := shape.n >= d))
    is_slow = tall and n * d * d > _NOTICEABLE_COST and shape.n <= RUN
    kernels = kernels if is_slow and is_shallow(options, shape) else kernels[-1:]
    return Plan(
        options=options,
        output=output,
        shape=shape,
        solver="covariance_eigh" if tall else "gram",
        how=Pass(kernels=kernels, covariance=tall),
    )


def more_precise(plan: Plan, data: Data, measured: Measured) -> Plan | None:
    """Return the next more precise plan, or None if this one is the last."""
    if isinstance(data, Measured) or plan.how is None:
        return None
    shape, higher, is_krylov = plan.shape, plan.how.climbed(), plan.solver == "krylov"
    if is_krylov and higher and _splits_in_place_of_krylov(data, plan.options, shape):
        return _direct(plan, precise(_ladder_of(data, shape.direct)))
    if higher and shape.chunked and measured.rows is not None:
        # The moments of chunks are float64 already, so only Krylov's passes change.
        rows = measured.rows.replace(spec=higher.kernel.products)
        return replace(plan, how=higher, measured=replace(measured, rows=rows))
    if higher:
        return replace(plan, how=higher)
    can_switch = is_krylov and shape.direct_fits(data.spec)
    return direct_solver(plan, data) if can_switch else None


def direct_solver(plan: Plan, data: Data) -> Plan:
    """Switch to the covariance or Gram solver, after Krylov failed or was inaccurate."""
    shape = plan.shape
    check_workspace(plan.output, shape.direct, shape)
    if isinstance(data, Measured) or plan.how is None:
        raise MatrixNeeded
    kernels = _ladder_of(data, shape.direct)
    return _direct(plan, kernels if plan.how.climbed() else precise(kernels))


def _direct(plan: Plan, kernels: Ladder) -> Plan:
    solver = plan.shape.direct
    how = Pass(kernels=kernels, covariance=solver == "covariance_eigh")
    return replace(plan, solver=solver, how=how, measured=None)


def _ladder_of(data: DataMatrix, solver: str, *, uncentred: bool = False) -> Ladder:
    covariance, thin = solver == "covariance_eigh", solver == "krylov"
    kernels = ladder(data, covariance=covariance, uncentred=uncentred, thin=thin)
    is_read_once = covariance and isinstance(data, Chunked)
    return kernels[-1:] if solver == "full" or is_read_once else kernels


def choose(shape: Shape) -> str:
    """Return the solver that `"auto"` stands for."""
    cheaper = shape.vectors * shape.vector_cost < shape.product_cost
    return "krylov" if cheaper and shape.has_few_vectors else shape.direct


def _for_rows(
    data: DataMatrix, options: Options, output: ArraySpec, shape: Shape
) -> Plan:
    n, d, spec = data.n, data.d, data.spec
    if (solver := options.solver) == "auto":
        solver = shape.direct if data.batch else choose(shape)
    is_lowered = spec.for_products() is not spec
    if is_lowered and _splits_in_place_of_krylov(data, options, shape):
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
        how=_first_pass(data, options, shape, solver),
        threads=data.product_workers() if narrow else 1,
    )


def _splits_in_place_of_krylov(
    data: DataMatrix, options: Options, shape: Shape
) -> bool:
    """Say whether a split covariance beats the float64 products that Krylov would need."""
    dense_and_tall = shape.stored is None and shape.direct == "covariance_eigh"
    cheaper = dense_and_tall and shape.split_cost < shape.slow_krylov_cost
    is_possible = can_split(data) and shape.direct_fits(data.spec)
    return options.solver == "auto" and cheaper and is_possible


def _first_pass(data: DataMatrix, options: Options, shape: Shape, solver: str) -> Pass:
    """Start on the lowest rung that is likely to be accurate enough."""
    is_scaled = options.standardize or options.feature_weight is not None
    kernels = _ladder_of(data, solver, uncentred=not is_scaled)
    if solver != "covariance_eigh":
        # float32 is seldom accurate enough for the last eigenvalues of a Gram matrix.
        deep = solver == "gram" and shape.on_host and shape.planned_k > _DEEP * shape.n
        skips = deep or (solver == "krylov" and shape.steep)
        return Pass(kernels=kernels[-1:] if skips else kernels, covariance=False)
    how, first = Pass(kernels=kernels, covariance=True), kernels[0]
    if (
        kernels == precise(kernels)
        or not first.is_centred
        or is_shallow(options, shape)
    ):
        return how
    if data.batch and shape.on_host and shape.planned_k > _DEEP_UNSAMPLED * shape.d:
        # One hard matrix would repeat every `eigh`, which costs more than the products.
        return replace(how, kernels=precise(kernels))
    if _can_be_sampled(data):
        with _sampling(data):
            return planned_pass(data, how, options, shape)
    is_deep = shape.planned_k > _DEEP_UNSAMPLED * shape.d
    return (
        replace(how, kernels=precise(kernels)) if is_deep and can_split(data) else how
    )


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
    return one_blas_thread(data.product_workers())


def _for_moments(data: Measured, options: Options, output: ArraySpec) -> Plan:
    moments, is_operator = data.moments, data.times is not None
    n, k = moments.counts.nonzero, known_count(options, moments.counts, moments.d)
    solver = "krylov" if is_operator else "covariance_eigh"
    if sketch := moments.sketch:  # a sketch has few rows, so treat it as wide data
        solver = "gram"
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
        measured=data,
    )


def _for_chunks(data: Chunked, options: Options, output: ArraySpec) -> Plan:
    shape = chunked_shape(data, options)
    solver = choose_for_chunks(shape, options.solver)
    assert solver is not None
    check_workspace(output, solver, shape)
    return Plan(
        options=options,
        output=output,
        shape=shape,
        solver=solver,
        how=Pass(kernels=_ladder_of(data, solver), covariance=solver != "krylov"),
    )


def chunked_shape(data: Chunked, options: Options) -> Shape:
    """Return the shape as far as it is known before any pass."""
    d, spec = data.d, data.spec
    n = d if data.source.n is None else data.source.n * options.parts
    return Shape(
        n=n,
        d=d,
        k=_count_among(options, min(n, d)),
        guessed_k=options.most_needed(GUESSED_COUNT),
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


def known_count(options: Options, counts: RowCounts, d: int) -> int | None:
    """Return how many variances a fit needs, or None if that depends on their values.

    Raise if `n_components` is too large. The number of samples is the number of rows with
    any weight, or the sum of the weights if that is larger.
    """
    weight, asked = counts.weight, options.n_components
    n = max(counts.nonzero, math.floor(weight))
    d = options.dimension(d) // options.parts
    if isinstance(asked, int) and asked > min(n, d) and not options.shares_count:
        raise ValueError(
            f"n_components={asked} is more than min(n_samples={n}, n_features={d}). "
            f"Ask for at most {min(n, d)}, or leave it at None and set max_components."
        )
    if asked == "mle" and weight * WEIGHT_ROUNDING < d:
        raise ValueError(
            f"n_components='mle' needs at least as many samples as features, got "
            f"n_samples={weight:g} and n_features={d}; with weights, that is the sum of "
            "the weights. Use an integer, a fraction or 'kaiser'."
        )
    return _count_among(options, min(n, d) * options.parts)


def _count_among(options: Options, size: int) -> int | None:
    return None if options.by_share else options.count or options.most_needed(size)


def in_pieces_or_whole(data: DataMatrix, options: Options) -> DataMatrix:
    """Return the data in the form that the pipeline should be given."""
    if not isinstance(data, Chunked):
        return data
    if data.d > ONE_PASS_FEATURES:  # the choice then depends on the number of rows
        data = data.replace(source=data.source.counted())
    shape = chunked_shape(data, options)
    if choose_for_chunks(shape, options.solver) is not None:
        return data
    shape, size = replace(shape, chunked=False), shape.n * shape.d * shape.bits / 8
    check_workspace(data.spec, shape.direct, shape, size)
    return data.whole()
