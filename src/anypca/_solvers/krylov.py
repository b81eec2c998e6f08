"""Large square, sparse or chunked data: Lanczos on ZᵀZ, which is never formed.

One search resolves a limited range of variances. If smaller ones are needed, the pairs
that it did resolve are *locked*, and another search runs without their directions.
"""

from dataclasses import dataclass, replace

from .._backends import HOST, Array, ArraySpec, memory, threads
from .._core.accuracy import EIGH_ERROR, PRODUCT_ERROR, SVD_ERROR
from .._core.eigen import Eigen, orthonormal, unit_rows
from . import low_rank
from .costs import PASSES
from .lanczos import Search, lanczos
from .operator import CovarianceOperator, GivenOperator
from .problem import Estimate, Problem, Spectrum

# One float64 search resolves variances down to this fraction of its largest.
_REACH = 1e-6
# If a search's largest variance is below this fraction of the overall largest, that search
# covers the rest of the promised range.
_DEEPEST = 1e-11
# The products with this many random vectors estimate how the variance that was not found is
# spread over the other directions.
_PROBES = 16

Operator = CovarianceOperator | GivenOperator


@dataclass(frozen=True, kw_only=True)
class _Locked:
    values: Array
    vectors: Array
    errors: Array

    @property
    def count(self) -> int:
        return int(self.values.shape[0])


def solve(problem: Problem) -> Spectrum | None:
    """Return the needed pairs, or None if they take too many products."""
    float64, operator = problem.moments.spec, _operator(problem)
    none = float64.zeros(0)
    locked = _Locked(
        values=none, vectors=float64.zeros(0, problem.shape.d), errors=none
    )
    with threads.one_blas_thread(operator.workers):
        while True:
            deflated = _Deflated(problem, operator, locked)
            if (found := lanczos(deflated.search())) is None:
                return None
            spectrum = deflated.spectrum(found)
            resolved = locked.count + deflated.resolved(HOST.asarray(found.values))
            if resolved >= problem.count(spectrum.values):
                return spectrum
            # A search in nothing but rounding noise would hardly converge.
            if complete := low_rank.solve(problem, spectrum):
                return complete
            vectors = spectrum.vectors[:resolved, :]
            locked = _Locked(
                values=spectrum.values[:resolved],
                vectors=_polished(operator, vectors, problem.shape.width),
                errors=spectrum.errors[:resolved],
            )


def _operator(problem: Problem) -> Operator:
    scaling, total = problem.scaling, problem.columns.total
    if problem.times:
        return GivenOperator(problem.times, scaling, total, problem.moments.eps)
    assert problem.rows is not None
    return CovarianceOperator(problem.rows, scaling, total, problem.output.eps)


class _Deflated:
    """The covariance without the locked directions, scaled to a trace of 1."""

    def __init__(self, problem: Problem, operator: Operator, locked: _Locked) -> None:
        self.problem, self.operator, self.locked = problem, operator, locked
        self.known = HOST.asarray(locked.values)
        self.total = problem.columns.total.item() or 1.0
        self.trace = max(self.total - float(self.known.sum()), HOST.eps * self.total)
        self.first_image: Array = None

    def search(self) -> Search:
        problem, spec = self.problem, self.operator.spec
        shape, options = problem.shape, problem.options
        return Search(
            apply=self.apply,
            spec=spec,
            shape=(shape.d,),
            needed=self.needed,
            tol=options.tol or problem.lanczos_residual,
            width=shape.width,
            first_check=(0 if shape.chunked else shape.k or 0) + 2 * shape.width,
            cost=shape.vector_cost,
            budget=shape.krylov_budget(spec, options.solver != "auto"),
            seed=options.seed,
            start=None if self.locked.count else _start(problem, spec),
            enough=(PASSES - 1) * shape.width if shape.chunked else None,
        )

    def apply(self, block: Array) -> Array:
        if self.locked.count:
            image = self.operator(_apart_from(self.locked.vectors, block))
            image = _apart_from(self.locked.vectors, image) * (self.total / self.trace)
        else:
            image = self.operator(block)
        if self.first_image is None:
            probes = image[: min(_PROBES, image.shape[0]), :]
            self.first_image = self.problem.moments.spec.copy(probes)
        return image

    def resolved(self, values: Array) -> int:
        """Return how many of a search's values are accurate; all, if it is the last."""
        deepest = (
            self.locked.count and values[0] * self.trace < _DEEPEST * self.known[0]
        )
        if deepest or self.operator.spec.bits == 32:
            return self.problem.shape.d
        return max(1, int((values >= _REACH * values[0]).sum()))

    def needed(self, values: Array) -> int:
        everything = HOST.xp.concat([self.known, values * self.trace])
        fewest = min(self._fewest(everything), self.problem.options.limit)
        if not _within_memory(self.problem, fewest):
            return 0
        wanted = max(1, self.problem.needed(everything) - self.locked.count)
        resolved = self.resolved(values)
        return wanted if resolved >= values.shape[-1] else min(wanted, resolved)

    def _fewest(self, values: Array) -> float:
        """Return the fewest components that a fraction or "kaiser" could need."""
        problem, asked = self.problem, self.problem.options.n_components
        # Only the leading eighth of the values has nearly converged. Twice the last of
        # those bounds the others.
        lead = values[: 1 + len(values) // 8]
        most, mean = 2 * float(lead[-1]), self.total / problem.shape.d
        if problem.shape.k or most <= 0:
            return 1
        if isinstance(asked, float):
            return len(lead) + float(asked * self.total - lead.sum()) / most
        if self.locked.count or problem.start is not None or most <= mean:
            return 1
        # Only values above the mean can lift the sum of squares past mean × total.
        images = (HOST.asarray(self.first_image) ** 2).sum(axis=-1)
        squares = problem.shape.d * images.min() * self.total**2 - 2 * (lead**2).sum()
        return float(squares - mean * self.total) / (most * (most - mean))

    def spectrum(self, found: Eigen) -> Spectrum:
        """Return the locked pairs together with those that a search has found."""
        problem, locked, float64 = self.problem, self.locked, self.problem.moments.spec
        xp, values, vectors = float64.xp, found.values * self.trace, found.vectors
        errors = self._errors(values)
        if locked.count:
            vectors = xp.concat([locked.vectors, vectors])
            # Locked directions have no variance in this search, so a null vector may repeat
            # one of them.
            vectors = orthonormal(float64, vectors[: min(vectors.shape), :])
            values = xp.concat([locked.values, values])
            errors = xp.concat([locked.errors, errors])
            # A tie may have been split between two searches.
            order = xp.argsort(-values[: vectors.shape[0]], stable=True)
            values, errors = xp.take(values, order), xp.take(errors, order)
            vectors = xp.take(vectors, order, axis=0)
        return Spectrum(
            values=values,
            vectors=vectors,
            errors=errors,
            trace_error=PRODUCT_ERROR * self.operator.eps,
            basis=lambda: vectors[: problem.count(values), :],
            residual_sq_norm=self._residual_sq_norm(vectors),
            not_found=self._not_found(found, errors) if locked.count else None,
        )

    def _not_found(self, found: Eigen, errors: Array) -> Estimate:
        """Sum the variance that was not found, column by column.

        Subtracting from the total variance would lose the result in the rounding error of a
        huge column. Such a column lies almost wholly within the locked directions, which
        bounds the variance that it has left.
        """
        float64, locked = self.problem.moments.spec, self.locked
        xp, variances = float64.xp, self.problem.scaling.variances
        values = found.values * self.trace
        most = self._outside() * values[0]
        left = xp.minimum(xp.abs(variances - locked.values @ locked.vectors**2), most)
        doubt = xp.minimum(PRODUCT_ERROR * self.operator.eps * variances, most)
        return Estimate(
            value=float(xp.sum(left) - xp.sum(values)),
            error=float(xp.sum(doubt) + xp.sum(errors[locked.count :])),
        )

    def _outside(self) -> Array:
        """Bound the squared length of each column's axis outside the locked directions."""
        xp = self.problem.moments.spec.xp
        return (
            xp.abs(1 - xp.sum(self.locked.vectors**2, axis=0)) + EIGH_ERROR * HOST.eps
        )

    def _errors(self, values: Array) -> Array:
        xp, eps = self.problem.moments.spec.xp, self.operator.eps
        mean_variance = self.trace / self.problem.shape.d
        errors = (
            eps * (EIGH_ERROR * mean_variance + 2 * values[:1]) * xp.ones_like(values)
        )
        if self.locked.count:
            # The products' rounding error still scales with the columns that they read. The
            # Lanczos basis also mixes in error from this search's largest value.
            operator, first = self.operator, float(self.known[0])
            read = float(operator.mean_squares @ self._outside())
            rounding = min(eps * first**0.5, 2 * operator.spec.eps * read**0.5)
            roots = xp.sqrt(xp.abs(values))
            errors += (
                rounding * (2 * roots + roots[:1] / 2) + (SVD_ERROR * rounding) ** 2
            )
            errors += (SVD_ERROR / 2 * HOST.eps) ** 2 * first
        return errors

    def _residual_sq_norm(self, vectors: Array) -> Array:
        """Estimate `Spectrum.residual_sq_norm` from the first, random block's product."""
        problem, float64 = self.problem, self.problem.moments.spec
        if problem.start is None or self.locked.count:
            probes = self.first_image * (self.trace / self.total)
        else:  # the first pass made that product, before the columns were scaled
            probes = problem.start[:_PROBES, :] * problem.scaling.inv_scale / self.total
            probes = float64.asarray(probes) * float(problem.scaling.scale is None)
        squares = float64.xp.sum(_apart_from(vectors, probes) ** 2)
        return squares[None] * problem.shape.d / probes.shape[0]


def _apart_from(vectors: Array, block: Array) -> Array:
    return block - (block @ vectors.mT) @ vectors


def _polished(operator: Operator, vectors: Array, width: int) -> Array:
    """Refine vectors by one power iteration before they are locked.

    Otherwise the error that `tol` allows in them would swamp far smaller variances.
    """
    float64, count = operator.spec.factorization, vectors.shape[0]
    blocks = (vectors[at : min(at + width, count), :] for at in range(0, count, width))
    images = float64.xp.concat([operator(block) for block in blocks])
    return orthonormal(float64, unit_rows(float64, images))


def _start(problem: Problem, spec: ArraySpec) -> Array | None:
    """Return Krylov's starting block from the first pass's product, if there is one."""
    if problem.start is None:
        return None
    rows = spec.asarray(problem.start) * spec.asarray(problem.scaling.inv_scale)
    rows = unit_rows(spec, rows)
    return spec.xp.where(spec.xp.isfinite(rows), rows, 0.0)


def _within_memory(problem: Problem, count: float) -> bool:
    """Say whether Krylov's workspace for `count` components fits in memory."""
    k = int(min(problem.rank.item(), max(1, count)))
    return memory.fits(
        problem.moments.spec, replace(problem.shape, k=k).workspace("krylov")
    )
