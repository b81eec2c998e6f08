"""Fit data that is not in memory, where each pass over it is the cost that counts."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, noise, spec_of
from .._core.model import Model
from .._core.moments import Moments, unscaled
from .._data import DataMatrix
from .._data.chunked import Chunked, Source
from .._data.scaled import covariance_times
from .._errors import check_enough
from .._options import Names, Options
from .._solvers import Shape
from . import plan, run, solve
from .rank import known_count
from .summaries import merged

# Keeps the start apart from data that users draw with the same seed.
_SEED_OFFSET = 0x9A55_E5


class Survey(NamedTuple):
    """What the first pass learns."""

    n: int
    moments: Moments
    image: Array = None  # random rows times the covariance, for Krylov to start from


def fit(
    source: Source, names: Names | None, bar: Any, options: Options, prepare: Any = None
) -> Model:
    """Fit the pieces, each after it has passed through `prepare` if that is given."""
    output, asked = source.spec, options.n_components
    if source.d > plan.NARROW:
        source = source.counted()
    n, d = source.d if source.n is None else source.n, source.d
    k = min(n, d) if options.needs_all else asked if isinstance(asked, int) else None
    stored = n * d // 20 + 1 if source.sparse else None  # a guess, before any pass
    shape = Shape(n, d, k, output.bits, stored, output.hardware.on_host, chunked=True)
    solver = plan.choose_for_chunks(shape, options.solver)
    if solver is None:
        whole = shape._replace(chunked=False)
        first = solve.Attempt(whole.direct, output)
        run.check_workspace(first, whole, n * d * output.bits / 8)
        rows = source.whole().replace(names=names, bar=bar)
        return in_memory(rows, output, options, prepare)
    data, surveys = Chunked(source, names, bar, prepare), dict[str, Survey]()

    def step(attempt: solve.Attempt) -> Any:
        if attempt.problem is None:
            solver = attempt.solver
            run.check_workspace(attempt, shape)
            if solver not in surveys:
                surveys[solver] = _survey(data, shape, options, solver == "krylov")
            rows, moments, image = surveys[solver]
            counts = moments.n_nonzero_weights, moments.weight
            known = data.with_totals(rows, *counts[::-1]).replace(spec=attempt.spec)
            exact = shape._replace(n=rows, k=known_count(options, *counts, d))
            problem = run.posed(known, moments, options, output, exact)
            attempt = attempt.posing(replace(problem, start=image))
        return solve.step(attempt)

    # A second pass would cost more than float64 products do in the first.
    spec = output.for_products() if solver == "krylov" else output.accumulation
    return run.solved(step, solve.Attempt(solver, spec), names, output)


def in_memory(
    data: DataMatrix, output: ArraySpec, options: Options, prepare: Any = None
) -> Model:
    return run.fit(prepare(data) if prepare else data, options, output)


def _survey(data: Chunked, shape: Shape, options: Options, krylov: bool) -> Survey:
    probe = None
    if krylov:
        rows = slice(0, min(shape.width, data.d))
        probe = noise(data.spec, options.seed + _SEED_OFFSET, rows, data.d)
    each, both = partial(_of_piece, probe), partial(_both, probe)
    found: Survey | None = data.over_pieces(each, both)
    n, weight = (found.n, found.moments.weight) if found else (data.n, 0)
    check_enough(n, weight, options.ddof)
    assert found is not None
    return found._replace(moments=found.moments.to(data.spec))


def _of_piece(probe: Array, piece: DataMatrix) -> Survey:
    moments = unscaled(run.moments_of(piece, 64, full=probe is None))
    if probe is None:
        return Survey(piece.n, moments)
    return Survey(piece.n, moments, covariance_times(piece, moments, probe))


def _both(probe: Array, a: Survey, b: Survey) -> Survey:
    spec: ArraySpec = a.moments.spec
    with spec.exact():
        moments: Any = merged(a.moments, b.moments)
        if probe is None:
            return Survey(a.n + b.n, moments)
        p, q = a.moments.weight / moments.weight, b.moments.weight / moments.weight
        own = spec_of(a.image)
        step = own.asarray(b.moments.mean_less(a.moments))
        image = (p * q * (own.asarray(probe) @ step))[:, None] * step
        image += p * a.image
        image += q * b.image
        return Survey(a.n + b.n, moments, image)
