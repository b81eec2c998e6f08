"""From rows to a spectrum: choose a solver, and escalate until it can be trusted."""

from dataclasses import replace

from .._backend import RUN, Place, Sparse, fits, one_blas_thread, require
from .._moments import measure
from .._options import Options
from .._rank import known_count, most_components
from .._rows import Rows, scatter_bytes
from .._validation import check_enough
from . import covariance, gram, krylov, svd
from .choose import Shape, choose, expected_vectors, krylov_budget, workspace
from .direct import refine
from .problem import Problem, Spectrum

__all__ = ["Problem", "Spectrum", "covariance", "solve"]

_DIRECT = {"covariance_eigh": covariance.solve, "gram": gram.solve, "full": svd.solve}
# Up to this many features, BLAS's threads gain little on the covariance matrix.
_NARROW = 384


def solve(rows: Rows, options: Options, home: Place) -> tuple[Problem, Spectrum]:
    """Find the variances that `options` ask for, as accurately as `home` promises."""
    weights, place = rows.weights, rows.place
    check_enough(rows.n, weights.total, options.ddof)
    limit = most_components(options, weights.live, weights.total, rows.d)
    stored = rows.data.stored if isinstance(rows.data, Sparse) else None
    k = known_count(options, limit)
    shape = Shape(rows.n, rows.d, k, home.bits, stored, place.on_host)
    name = choose(shape) if options.solver == "auto" else options.solver
    if name == "full":
        rows = replace(rows, place=place.widest)
    # Woken by a small `eigh`, BLAS's threads would spin through the next fit or transform.
    with one_blas_thread(name == covariance.NAME and _narrow_and_threaded(rows)):
        return _attempt(name, rows, options, home, shape)


def _narrow_and_threaded(rows: Rows) -> bool:
    spans = rows.spans(least=RUN)
    return rows.d <= _NARROW and rows.workers(spans, scatter_bytes(rows.d)) > 1


def _attempt(
    name: str, rows: Rows, options: Options, home: Place, shape: Shape
) -> tuple[Problem, Spectrum]:
    require(
        rows.place.wide,
        workspace(name, shape),
        f"The {name!r} solver on {rows.n:,} × {rows.d:,}",
        "Ask for fewer components, with svd_solver='auto' or 'krylov'.",
    )
    problem = Problem.of(measure(rows, full=name == covariance.NAME), options, home)
    if name in _DIRECT:
        spectrum: Spectrum | None = _DIRECT[name](problem, rows)
    else:
        spectrum = krylov.solve(problem, rows, shape, _budget(rows, options, shape))
    if spectrum is None:
        return _attempt(shape.direct, rows, options, home, shape)
    if problem.trusts(spectrum):
        return problem, spectrum
    if rows.place.widest is not rows.place:
        wider = replace(rows, place=rows.place.widest)
        return _attempt(name, wider, options, home, shape)
    if name in _DIRECT:  # in the widest type these refine their own result
        return problem, spectrum
    if _direct_fits(rows, shape):
        return _attempt(shape.direct, rows, options, home, shape)
    refined = refine(problem, rows, spectrum.vectors, name)
    return problem, replace(refined, blur=spectrum.blur, unseen=spectrum.unseen)


def _direct_fits(rows: Rows, shape: Shape) -> bool:
    return fits(rows.place.wide, workspace(shape.direct, shape))


def _budget(rows: Rows, options: Options, shape: Shape) -> int:
    """Return how many products Krylov may take before it hands over."""
    expected = expected_vectors(shape.k, shape.bits, shape.on_host)
    if not _direct_fits(rows, shape):
        return 200 * expected
    # Asked for by name, it gets a fair try even where it cannot win.
    return max(krylov_budget(shape), expected * (2 if options.solver == "auto" else 4))
