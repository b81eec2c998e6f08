"""The covariance as an operator: products with it, one pass each, and no d × d matrix."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from .._backends import Array, ArraySpec, Buffer, spec_of
from .._backends.sums import add_up
from .._core import pairs
from .._core.centring import centring_on
from .._data.chunked import Chunked
from .._data.matrix import THIN_PRODUCT_LINES, DataMatrix, Operands
from .._moments.moments import Moments
from .._moments.scaling import Scaling
from .problem import scaled

# An error in the products that even a float64 fit can afford.
_HARMLESS_ERROR = 1e-13
# The bytes that a thread needs for each column. The estimate is capped for a sparse matrix,
# so that our threads are still used: sparse products have no BLAS threads.
_COLUMN_BYTES, _SPARSE_BYTES = 1024, 2**23


class CovarianceOperator:
    """Multiplies rows by the scaled covariance, divided by its trace."""

    def __init__(
        self, data: DataMatrix, scaling: Scaling, total: Array, eps: float
    ) -> None:
        float64, trace = data.spec.factorization, total.item() or 1.0
        self.mean, self.inv_scale = scaling.origin + scaling.offset, scaling.inv_scale
        # Centring after the product is fastest, but multiplies the rounding error by
        # `growth`.
        squares = float(float64.xp.sum((self.mean * self.inv_scale) ** 2))
        growth = math.sqrt(squares / trace) / 2
        # Using float64 is cheaper than centring dense blocks.
        if growth > 1 and data.is_sparse:
            data = data.replace(spec=data.spec.accumulation)
        self.data, self.spec, self.eps = data, data.spec, data.spec.eps
        harmless = growth * self.eps <= max(eps, _HARMLESS_ERROR)
        if harmless and _stays_in_range(data, scaling, trace):
            self.factor = scaling.ddof_factor / data.weights.mass / trace
            self.eps *= max(1.0, growth)
            self.data = data.replace(centring=None)
        else:
            self.data = scaled(data, scaling, total)
            self.factor = self.data.factor / trace
            self.mean, self.inv_scale = float64.zeros(data.d), float64.ones(data.d)
        # The mean square of each column as it is multiplied, which sets the rounding error.
        self.mean_squares = scaling.variances + (self.mean * self.inv_scale) ** 2
        self.workers, self.blocks, self.folds = 1, None, scaling.is_complex
        if not isinstance(data, Chunked):
            self.blocks = _blocks(self.data)
            self.workers = data.workers(self.blocks.spans, _thread_bytes(data))

    def __call__(self, block: Array) -> Array:
        if not self.folds:
            return self._times(block)
        # Multiplying the vectors by i is equivalent to adding the rows times i to the data,
        # and needs no second pass.
        images = self._times(pairs.with_rotations(self.spec, block))
        return pairs.folded_product(self.spec, images)

    def _times(self, block: Array) -> Array:
        data, spec = self.data, self.data.spec
        v = spec.copy((block * spec.asarray(self.inv_scale)).mT)
        if isinstance(data, Chunked):
            image = data.summed(partial(_scatter_times, v, self.mean, None))
        else:
            image = _scatter_times(v, self.mean, self.blocks, data)
        image *= self.inv_scale * self.factor
        return spec.asarray(image)


class GivenOperator:
    """Like `CovarianceOperator`, but from a function `times` with the precision `eps`."""

    workers = 1

    def __init__(
        self,
        times: Callable[[Array], Array],
        scaling: Scaling,
        total: Array,
        eps: float,
    ) -> None:
        self.times, self.scaling, self.eps = times, scaling, eps
        self.spec, self.mean_squares = spec_of(scaling.origin), scaling.variances
        self.factor = scaling.ddof_factor / (total.item() or 1.0)

    def __call__(self, block: Array) -> Array:
        inv_scale, mean = self.scaling.inv_scale, self.scaling.remaining_mean
        image = self.times(block * inv_scale) * inv_scale
        if mean is not None:
            image += (block @ mean)[:, None] * mean
        return image * self.factor


def covariance_times(data: DataMatrix, moments: Moments, block: Array) -> Array:
    """Return `block` times the covariance, accurate enough only to start Krylov from."""
    v, mean = data.spec.copy(block.mT), moments.origin + moments.offset
    return data.spec.asarray(_scatter_times(v, mean, None, data) / data.weights.mass)


@dataclass(frozen=True, kw_only=True)
class _Blocks:
    spans: list[slice]
    raw: Operands | None = None  # X as it is stored, if it needs no centring first


def _blocks(data: DataMatrix, width: int = 0) -> _Blocks:
    if data.centring is None and data.raw_is_bounded(_safe_size(data.spec)):
        spans, raw = data.raw_blocks(width)
        return _Blocks(spans=spans, raw=raw)
    return _Blocks(spans=data.spans(least=THIN_PRODUCT_LINES))


def _thread_bytes(data: DataMatrix) -> int:
    size = _COLUMN_BYTES * data.d
    return min(size, _SPARSE_BYTES) if data.is_sparse else size


def _scatter_times(
    v: Array, mean: Array, blocks: _Blocks | None, data: DataMatrix
) -> Array:
    """Return `(ZᵀZ v).mT` in float64, with `mean` taken out of Z after the products."""
    spec, float64 = data.spec, data.spec.factorization
    blocks = blocks or _blocks(data, v.shape[1])
    v, mean, raw = spec.asarray(v), float64.asarray(mean), blocks.raw
    if not raw and data.centring is None:  # a row of no weight must be masked
        data, mean = data.replace(centring=centring_on(spec, mean, 0 * mean)), 0 * mean
    shift = spec.asarray(mean) @ v

    def terms(mine: Iterator[slice], buffer: Buffer | None) -> Iterator[list[Array]]:
        for span in mine:
            if raw:
                x, transposed = raw(span)
            else:
                x = data.block(span, None, buffer)
                transposed = x.mT
            y = x @ v
            y -= shift
            if raw and data.weights.sqrt is not None:
                y *= data.sqrt_weights(span) ** 2
            yield [transposed @ y, spec.ones(y.shape[0]) @ y]

    def work(mine: Iterator[slice], buffer: Buffer | None) -> list[Array]:
        return add_up(spec, terms(mine, buffer))

    product, sums = data.reduce(blocks.spans, work, _thread_bytes(data))
    product -= mean[:, None] * sums
    return product.mT


def _safe_size(spec: ArraySpec) -> float:
    """Return a magnitude at which a product of several factors is far from overflow."""
    size: float = spec.huge ** (1 / 8)
    return size


def _stays_in_range(data: DataMatrix, scaling: Scaling, trace: float) -> bool:
    """Say whether the data as stored gives products that stay finite and in range."""
    xp, bound = data.spec.factorization.xp, _safe_size(data.spec)
    sizes = [trace**0.5, float(xp.max(scaling.inv_scale))]
    if scaling.scale is not None:
        sizes.append(float(xp.max(scaling.scale)))
    modest = float(xp.max(xp.abs(scaling.origin))) <= bound
    return modest and all(1 / bound < size < bound for size in sizes)
