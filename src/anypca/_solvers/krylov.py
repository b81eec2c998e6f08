"""Large square or sparse data: Lanczos on ZᵀZ, which is never formed."""

from .._backends import Array, threads
from .._data.scaled import CovarianceOperator
from .lanczos import Search, default_tol, lanczos
from .problem import Problem, Spectrum


def solve(problem: Problem, _: object) -> Spectrum | None:
    data, shape, options = problem.data, problem.shape, problem.options
    wide, trace = problem.moments.spec, problem.columns.total
    operator = CovarianceOperator(data, problem.scaling, trace, problem.output.eps)
    total, first = trace.item() or 1.0, []

    def apply(block: Array) -> Array:
        first.append(operator(block))
        return first.pop() if len(first) > 1 else first[0]

    search = Search(
        apply=apply,
        spec=operator.data.spec,
        shape=(data.d,),
        needed=lambda values: problem.needed(values * total),
        tol=options.tol or default_tol(shape.bits),
        width=shape.width,
        first_check=(shape.k or 0) + 2 * shape.width,
        cost=shape.vector_cost,
        budget=shape.krylov_budget(wide, options.solver != "auto"),
        seed=options.seed,
    )
    with threads.one_blas_thread(operator.workers):
        found = lanczos(search)
    if found is None:
        return None
    values, vectors = found.values * total, found.vectors
    error = operator.eps * (16 * total / data.d + 2 * values[:1])
    # The first block was random, so its image samples the variances not found.
    probe = wide.asarray(first[0])
    probe = probe - (probe @ vectors.mT) @ vectors
    return Spectrum(
        values,
        vectors,
        errors=error * wide.xp.ones_like(values),
        trace_error=32 * operator.eps,
        basis=lambda: vectors[: problem.count(values), :],
        residual_sq_norm=wide.xp.sum(probe**2)[None] * data.d / probe.shape[0],
    )
