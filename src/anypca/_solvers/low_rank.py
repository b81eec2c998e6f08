"""Finish a fit whose rows lie in a few directions, as a product of thin factors does.

A solver squares the rows, so it cannot tell a variance of zero from a small one. Given its
directions V, write Z = R + TV as `_moments/deflation.py` does. One thin pass gives what a
regression on the scores T leaves of each column. If that is no more than rounding the input
would leave, all other variances are null, and the regression gives the leading ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from .._backends import HOST, Array, Buffer, NDArray
from .._backends.sums import add_up, inner
from .._core.accuracy import (
    PRODUCT_ERROR,
    PROMISES,
    SCORE_ERROR,
    noise_errors,
    svd_errors,
    variance_along,
)
from .._core.eigen import eigenpairs, padded, safe_divisor, squared_svd
from .._data.matrix import THIN_PRODUCT_LINES, DataMatrix, line_bytes
from .problem import Estimate, Problem, Spectrum

# With more than this fraction of min(n, d) directions, the pass would not be thin.
_THIN_SHARE = 1 / 4
# The scores on real directions are nearly uncorrelated. A smaller eigenvalue of their
# correlations shows that one direction holds only the rounding error of others.
_INDEPENDENT = 1 / 2


@dataclass(frozen=True, kw_only=True)
class _Regression:
    root: Array  # (r, d): `root.mT @ root` is the covariance of what the scores explain
    unexplained: Array  # (d,): a bound on the variance that is left in each column


def solve(problem: Problem, rough: Spectrum) -> Spectrum | None:
    """Return the whole spectrum, if the clear directions of `rough` span the rows."""
    rows, float64 = problem.rows, problem.moments.spec
    if rows is None or rows.batch or rows.is_sparse or problem.shape.chunked:
        return None
    values, errors = HOST.asarray(float64.xp.stack([rough.values, rough.errors]))
    if not (rank := _apparent_rank(problem, rough, values, errors)):
        return None
    z = problem.z.for_products()
    if (found := _regression(z, rough.vectors[:rank, :])) is None:
        return None
    xp, promise = float64.xp, PROMISES[problem.output.bits]
    is_null = xp.sum(found.unexplained) <= promise.smallest_variance * float(values[0])
    is_rounding = (found.unexplained <= problem.input_rounding) | (
        problem.scaling.varies == 0
    )
    if not (is_null & xp.all(is_rounding)):
        return None

    eigen = squared_svd(float64, found.root, sharpen=problem.output.bits == 64)
    noise = variance_along(eigen.vectors, problem.scaling.variances)
    noise = noise * (SCORE_ERROR * z.spec.eps) ** 2
    errors = noise_errors(float64, eigen.values, noise)
    errors = errors + PRODUCT_ERROR * z.spec.eps * eigen.values
    count = max(problem.shape.k or 0, rank + problem.shape.parts)
    values = padded(float64, eigen.values, count, -1)
    vectors = padded(float64, eigen.vectors, count, -2)
    return Spectrum(
        values=values,
        vectors=vectors,
        errors=padded(float64, errors, count, -1)
        + svd_errors(float64, values, float64.eps),
        trace_error=0.0,
        basis=lambda: eigen.vectors,
        not_found=Estimate(value=0.0, error=0.0),
        is_complete=True,
    )


def _apparent_rank(
    problem: Problem, rough: Spectrum, values: NDArray, errors: NDArray
) -> int:
    """Count the variances above their errors, or return 0 unless they make the total."""
    rank, total = int((values > errors).cumprod().sum()), problem.columns.total.item()
    most = min(
        _THIN_SHARE * min(problem.shape.n, problem.shape.d), rough.vectors.shape[0]
    )
    doubt = rough.trace_error * total + errors[:rank].sum()
    return rank if rank <= most and total - values[:rank].sum() <= doubt else 0


def _regression(z: DataMatrix, directions: Array) -> _Regression | None:
    spec, float64 = z.spec, z.spec.factorization
    xp, v = float64.xp, spec.asarray(directions)
    negated = -v

    def terms(mine: Iterator[slice], buffer: Buffer | None) -> Iterator[list[Array]]:
        scratch = Buffer()
        for span in mine:
            block = z.block(span, None, buffer)
            scores = block @ v.mT
            out = scratch.shaped(spec, block.shape) if spec.mutable else None
            rest = spec.addmm(scores, negated, None, out)
            rest += block
            sums = [inner(spec, scores, scores), inner(spec, scores, rest)]
            rest *= rest
            yield [*sums, inner(spec, spec.ones(rest.shape[0], 1), rest)]

    def work(mine: Iterator[slice], buffer: Buffer | None) -> list[Array]:
        return add_up(spec, terms(mine, buffer))

    spans = z.spans(least=THIN_PRODUCT_LINES, copies=1)
    sums = z.reduce(spans, work, line_bytes(THIN_PRODUCT_LINES) * z.d)
    scatter, cross, squares = (each * z.factor for each in sums)
    lengths = xp.sqrt(safe_divisor(float64, float64.diagonal(scatter)))
    correlations = eigenpairs(float64, scatter / lengths / lengths[:, None])
    if not correlations.values[-1] > _INDEPENDENT:
        return None
    roots = xp.sqrt(correlations.values)[:, None]
    explained = (correlations.vectors / roots / lengths) @ cross
    most = (1 + PRODUCT_ERROR * spec.eps) * squares[0, :]
    return _Regression(
        root=(correlations.vectors * roots * lengths) @ float64.asarray(v) + explained,
        unexplained=most - xp.sum(explained * explained, axis=0),
    )
