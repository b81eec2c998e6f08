"""Large square or sparse data: Lanczos on ZᵀZ, which is never formed."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._backend import Array, Scratch, Sparse, one_blas_thread
from .._linalg import Eigen
from .._moments import sparse_spans
from .._rows import Rows, Weights
from .._scaling import Scaling, scaled_rows
from .choose import Shape, block_width, vector_cost
from .lanczos import Search, default_tol, lanczos
from .problem import Problem, Spectrum

Reader = Callable[[slice, Scratch], tuple[Any, Any]]


def solve(problem: Problem, rows: Rows, shape: Shape, budget: int) -> Spectrum | None:
    """Return the needed pairs, or None if `budget` products do not find them."""
    scaling, rule, wide = problem.scaling, problem.rule, problem.wide
    total, width = scaling.total or 1.0, block_width(rule.known, rows.place.on_host)
    operator = _Covariance(rows, scaling, problem.home.eps)
    search = Search(
        apply=operator.apply,
        place=operator.rows.place,
        shape=(rows.d,),
        needed=lambda values: rule.needed(values * total),
        tol=problem.options.tol or default_tol(problem.home),
        width=width,
        first_check=(rule.known or 0) + 2 * width,
        cost=vector_cost(shape),
        budget=budget,
        seed=problem.options.seed,
        spare=width,
    )
    with one_blas_thread(operator.threaded):
        found = lanczos(search)
    if found is None:
        return None
    values = found.values * total
    vectors = problem.needed(Eigen(values, found.vectors)).vectors
    error = operator.eps * (16 * total / rows.d + 2 * values[:1])
    # The first block was random, so its image samples the variances not found.
    probe = wide.put(operator.first_image)
    probe = probe - (probe @ found.vectors.T) @ found.vectors
    unseen = wide.xp.sum(probe**2) * rows.d / probe.shape[0]
    errors = error * wide.ones(vectors.shape[0])
    blur = 32 * operator.eps * total
    return Spectrum(values, vectors, errors, blur, "krylov", float(unseen))


class _Covariance:
    """Multiplies by the scaled covariance, divided by its trace, in one pass."""

    def __init__(self, rows: Rows, scaling: Scaling, eps: float) -> None:
        wide, total = scaling.place, scaling.total or 1.0
        self.mean, self.gain = scaling.origin + scaling.offset, scaling.gain
        # Centring after the product is fastest, but multiplies rounding by this much.
        growth = math.sqrt(float(wide.xp.sum((self.mean * self.gain) ** 2)) / total) / 2
        if growth > 1 and isinstance(rows.data, Sparse):  # cheaper than dense blocks
            rows = replace(rows, place=rows.place.widest)
        place = rows.place
        self.rows, self.eps, self.first_image = rows, place.eps, None
        self.implicit = growth * place.eps <= max(eps, 1e-13) and _can_multiply_raw(
            rows, scaling
        )
        if self.implicit:
            self.spans, self.read = _raw_blocks(rows)
            self.factor = scaling.correction / rows.weights.mass / total
            self.eps *= max(1.0, growth)
        else:
            z, factor = scaled_rows(rows, scaling)
            self.spans, self.read = rows.spans(least=256), _dense_reader(z)
            self.mean, self.gain = wide.zeros(rows.d), wide.ones(rows.d)
            self.factor = factor / total
        self.bytes_each = 1024 * rows.d
        self.threaded = rows.workers(self.spans, self.bytes_each) > 1

    def apply(self, block: Array) -> Array:
        rows, place = self.rows, self.rows.place
        scaled = place.wide.put(block) * self.gain
        v, centre = place.own(scaled.T), place.put(scaled @ self.mean)

        def term(span: slice, scratch: Scratch) -> tuple[Array, Array]:
            x, transposed = self.read(span, scratch)
            y = x @ v
            y -= centre
            if self.implicit and rows.weights.roots is not None:
                y *= rows.roots(span) ** 2
            return transposed @ y, place.ones(y.shape[0]) @ y

        product, sums = rows.sum_over(self.spans, term, self.bytes_each)
        image = (product.T - sums[:, None] * self.mean) * self.gain
        image = place.put(image * self.factor)
        if self.first_image is None:
            self.first_image = image
        return image


def _can_multiply_raw(rows: Rows, scaling: Scaling) -> bool:
    """Say whether the data as stored gives products that stay finite and in range."""
    place, xp, data = rows.place, scaling.place.xp, rows.data
    bound = place.huge**0.125
    sizes = [scaling.total**0.5, float(xp.max(scaling.gain))]
    if scaling.scale is not None:
        sizes.append(float(xp.max(scaling.scale)))
    peak = float(xp.max(xp.abs(scaling.origin)))
    if peak > bound or not all(1 / bound < size < bound for size in sizes):
        return False
    if rows.weights.live == rows.n:
        return True
    # Rows of no weight may hold NaN, which only dense blocks mask.
    return isinstance(data, Sparse) and bool(xp.all(xp.abs(data.values) < bound))


def _raw_blocks(rows: Rows) -> tuple[list[slice], Reader]:
    data, place = rows.data, rows.place
    if not isinstance(data, Sparse):
        plain = replace(rows, weights=Weights.equal(rows.n))
        return rows.spans(least=256), _dense_reader(plain)
    spans = sparse_spans(rows)
    parts = {span.start: data.rows(span) for span in spans}
    pairs = {
        start: (part.native(place), part.native(place, transposed=True))
        for start, part in parts.items()
    }
    return spans, lambda span, _: pairs[span.start]


def _dense_reader(rows: Rows) -> Reader:
    def read(span: slice, scratch: Scratch) -> tuple[Array, Array]:
        x = rows.block(span, None, scratch)
        return x, x.T

    return read
