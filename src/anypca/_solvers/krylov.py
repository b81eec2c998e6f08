"""Large square or sparse data: Lanczos on ZᵀZ, which is never formed."""

from .._backends import Array, one_blas_thread
from .._data.scaled import CovarianceOperator
from .costs import block_width, vector_cost
from .lanczos import Search, default_tol, lanczos
from .problem import Problem, Spectrum


def solve(problem: Problem, budget: int) -> Spectrum | None:
    """Return the needed pairs, or None if `budget` products do not find them."""
    data, k, total = problem.data, problem.k, problem.total.item() or 1.0
    wide, width = data.spec.factorization, block_width(k, data.spec.hardware.on_host)
    operator = CovarianceOperator(
        data, problem.scaling, problem.total, problem.output.eps
    )
    first: list[Array] = []

    def apply(block: Array) -> Array:
        first.append(operator(block))
        return first.pop() if len(first) > 1 else first[0]

    search = Search(
        apply=apply,
        spec=operator.data.spec,
        shape=(data.d,),
        needed=lambda values: problem.needed(values * total),
        tol=problem.options.tol or default_tol(problem.output.bits),
        width=width,
        first_check=(k or 0) + 2 * width,
        cost=vector_cost(data.n, data.d, k, data.stored),
        budget=budget,
        seed=problem.options.seed,
    )
    with one_blas_thread(operator.workers):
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
