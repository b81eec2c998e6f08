"""Large square, sparse or chunked data: Lanczos on ZᵀZ, which is never formed."""

from typing import Any

from .._backends import HOST, Array, memory, threads
from .._core.spectrum import orthonormal, unit_rows
from .._data.scaled import CovarianceOperator
from .costs import PASSES
from .lanczos import Search, default_tol, lanczos
from .problem import Problem, Spectrum

# One float64 search resolves variances down to this share of its first. Two more, each
# without the directions found before it, cover all that is promised.
_REACH, _DEEPEST = 1e-6, 1e-11


def solve(problem: Problem, locked: Spectrum | None) -> Spectrum | None:
    """Search for the needed pairs, apart from the resolved ones of `locked`."""
    data, shape, options = problem.data, problem.shape, problem.options
    wide, trace = problem.moments.spec, problem.columns.total
    xp = wide.xp
    operator = CovarianceOperator(data, problem.scaling, trace, problem.output.eps)
    spec, total = operator.data.spec, trace.item() or 1.0
    j = locked.resolved if locked else 0
    empty = wide.zeros(0), wide.zeros(0, data.d), wide.zeros(0)
    known, v, known_errors = (x[:j, ...] for x in (locked or empty)[:3])
    v = _polished(operator, v, shape.width) if j else v
    before, first = HOST.asarray(known), list[Array]()
    rest = max(total - float(before.sum()), HOST.eps * total)

    def apply(block: Array) -> Array:
        image = operator(block - (block @ v.mT) @ v if j else block)
        if j:
            image = (image - (image @ v.mT) @ v) * (total / rest)
        if not first:
            first.append(wide.copy(image[: min(16, image.shape[0]), :]))
        return image

    def resolved(values: Array) -> int:
        """Return how many of these a search can vouch for, unless it is the last."""
        last = spec.bits == 32 or (j and values[0] * rest < _DEEPEST * before[0])
        return data.d if last else max(1, int((values >= _REACH * values[0]).sum()))

    def needed(values: Array) -> int:
        everything = HOST.xp.concat([before, values * rest])
        if not _within_memory(problem, everything):
            return 0
        wanted, count = max(1, problem.needed(everything) - j), resolved(values)
        return wanted if count >= values.shape[-1] else min(wanted, count)

    search = Search(
        apply=apply,
        spec=spec,
        shape=(data.d,),
        needed=needed,
        tol=options.tol or default_tol(shape.bits),
        width=shape.width,
        first_check=(0 if shape.chunked else shape.k or 0) + 2 * shape.width,
        cost=shape.vector_cost,
        budget=shape.krylov_budget(wide, options.solver != "auto"),
        seed=options.seed,
        start=None if j else _start(problem, spec),
        enough=(PASSES - 1) * shape.width if shape.chunked else None,
    )
    with threads.one_blas_thread(operator.workers):
        found = lanczos(search)
    if found is None:
        return None
    count = resolved(HOST.asarray(found.values))
    values, vectors = found.values * rest, found.vectors
    errors = operator.eps * (16 * rest / data.d + 2 * values[:1]) * xp.ones_like(values)
    if j:  # the products themselves are rounded beside the first of all
        blur = operator.eps * float(before[0]) ** 0.5
        roots = xp.sqrt(xp.abs(values))  # and the basis mixes this search's first in
        errors += blur * (2 * roots + roots[:1] / 2) + (8 * blur) ** 2
        values, vectors = xp.concat([known, values]), xp.concat([v, vectors])
        errors = xp.concat([known_errors, errors])
        # The locked directions had no variance in this search, as true null ones have none.
        vectors = orthonormal(wide, vectors[: min(vectors.shape), :], nearly=False)
        values, vectors, errors = _in_order(wide, values, vectors, errors)
    # The first block was random, so its image samples the variances not found.
    probe = first[0] * (rest / total)
    if problem.start is not None and not j:
        probe = problem.start[:16, :] * problem.scaling.inv_scale / total
        probe = wide.asarray(probe) if problem.scaling.scale is None else 0 * probe
    probe = probe - (probe @ vectors.mT) @ vectors
    return Spectrum(
        values,
        vectors,
        errors,
        trace_error=32 * operator.eps,
        basis=lambda: vectors[: problem.count(values), :],
        residual_sq_norm=xp.sum(probe**2)[None] * data.d / probe.shape[0],
        resolved=j + count if j + count < problem.count(values) else 0,
    )


def _polished(operator: CovarianceOperator, vectors: Array, width: int) -> Array:
    """Take one power step, or what `tol` left in these would swamp far smaller values."""
    wide, count = operator.data.spec.factorization, vectors.shape[0]
    blocks = (vectors[at : min(at + width, count), :] for at in range(0, count, width))
    with threads.one_blas_thread(operator.workers):
        images = wide.xp.concat([operator(block) for block in blocks])
    return orthonormal(wide, unit_rows(wide, images), nearly=False)


def _in_order(wide: Any, values: Array, vectors: Array, errors: Array) -> list[Array]:
    """Sort the pairs of several searches, between which a tie may have been split."""
    order = wide.xp.argsort(-values[: vectors.shape[0]], stable=True)
    return [wide.xp.take(x, order, axis=0) for x in (values, vectors, errors)]


def _start(problem: Problem, spec: Any) -> Array | None:
    """Return the image that the first pass made on its way, if it is of any use."""
    if problem.start is None:
        return None
    rows = spec.asarray(problem.start) * spec.asarray(problem.scaling.inv_scale)
    rows = unit_rows(spec, rows)
    return spec.xp.where(spec.xp.isfinite(rows), rows, 0.0)


def _within_memory(problem: Problem, values: Array) -> bool:
    """Say whether the fewest components that might reach a fraction could be held."""
    asked, lead = problem.options.n_components, values[: 1 + len(values) // 8]
    if not isinstance(asked, float) or lead[-1] <= 0:
        return True
    # Only the leading values are near their limits; twice the last bounds the others.
    short = asked * problem.columns.total.item() - lead.sum()
    fewest = int(min(problem.rank.item(), max(1, len(lead) + short / (2 * lead[-1]))))
    size = problem.shape._replace(k=fewest).workspace("krylov")
    return memory.fits(problem.moments.spec, size)
