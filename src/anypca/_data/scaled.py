"""A `DataMatrix` centred and scaled as a fit asks, and its covariance as an operator."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._backends import HOST, Array, Buffer
from .._backends.sums import add_up
from .._core.moments import Moments
from .._core.pca import Centring
from .._core.scaling import Scaling, split
from .chunked import Chunked
from .matrix import DataMatrix


def scaled(data: DataMatrix, scaling: Scaling, total: Array) -> DataMatrix:
    """Return Z, with its `factor`; the trace of the covariance is `total`."""
    spec, wide, np = data.spec, data.spec.factorization, HOST.xp
    shift, shift_lo = map(spec.asarray, split(spec.bits, *scaling[:2]))
    # Each of these costs a sweep over every block, so it is left out where it can be.
    lost = (wide.asarray(shift_lo) * scaling.inv_scale) ** 2
    felt = wide.xp.any(lost > (4 * spec.eps) ** 2 * scaling.variances)
    inv_scale = None if scaling.scale is None else scaling.inv_scale
    factor: Any = scaling.correction / data.weights.mass
    size = np.log2(np.where(total > 0, total, 1.0))
    if np.abs(size).max() > math.log2(spec.huge) / 4:
        unit = 2.0 ** np.round(size / 2)
        inv_scale = scaling.inv_scale / wide.asarray(unit)
        factor = factor * unit * unit
        factor = wide.asarray(factor[..., None]) if data.batch else factor.item()
    inv_scale = None if inv_scale is None else spec.asarray(inv_scale)
    centring = Centring(shift, shift_lo if felt else None, inv_scale)
    return data.replace(centring=centring, factor=factor)


class CovarianceOperator:
    """Multiplies rows by the scaled covariance, divided by its trace, in one pass."""

    def __init__(
        self, data: DataMatrix, scaling: Scaling, total: Array, eps: float
    ) -> None:
        wide, trace = data.spec.factorization, total.item() or 1.0
        self.mean, self.inv_scale = scaling.origin + scaling.offset, scaling.inv_scale
        # Centring after the product is fastest, but multiplies rounding by this much.
        squares = float(wide.xp.sum((self.mean * self.inv_scale) ** 2))
        growth = math.sqrt(squares / trace) / 2
        if growth > 1 and data.is_sparse:  # cheaper than dense blocks
            data = data.replace(spec=data.spec.accumulation)
        self.data, self.eps = data, data.spec.eps
        harmless = growth * self.eps <= max(eps, 1e-13)
        if harmless and _stays_in_range(data, scaling, trace):
            self.factor = scaling.correction / data.weights.mass / trace
            self.eps *= max(1.0, growth)
            self.data = data.replace(centring=None)
        else:
            self.data = scaled(data, scaling, total)
            self.factor = self.data.factor / trace
            self.mean, self.inv_scale = wide.zeros(data.d), wide.ones(data.d)
        self.workers, self.blocks = 1, None
        if not isinstance(data, Chunked):
            self.blocks = _blocks(self.data)
            self.workers = data.workers(self.blocks[0], _held(data))

    def __call__(self, block: Array) -> Array:
        data, spec = self.data, self.data.spec
        v = spec.copy((block * spec.asarray(self.inv_scale)).mT)
        if isinstance(data, Chunked):
            image = data.summed(partial(_scatter_times, v, self.mean, None))
        else:
            image = _scatter_times(v, self.mean, self.blocks, data)
        image *= self.inv_scale * self.factor
        return spec.asarray(image)


def covariance_times(data: DataMatrix, moments: Moments, block: Array) -> Array:
    """Return rows times the covariance, only as accurately as a start needs."""
    v, mean = data.spec.copy(block.mT), moments.origin + moments.offset
    return data.spec.asarray(_scatter_times(v, mean, None, data) / data.weights.mass)


def _blocks(data: DataMatrix, width: int = 0) -> tuple[list[slice], Any]:
    """Return spans, and how to get at X as it is stored if it needs no centring."""
    raw = data.centring is None and data.raw_is_bounded(data.spec.huge**0.125)
    return data.raw_blocks(width) if raw else (data.spans(least=256), None)


def _held(data: DataMatrix) -> int:
    """Return a thread's bytes; sparse products have no BLAS threads to fall back on."""
    return min(1024 * data.d, 2**23) if data.is_sparse else 1024 * data.d


def _scatter_times(v: Array, mean: Array, blocks: Any, data: DataMatrix) -> Array:
    """Return `(ZᵀZ v).mT` in float64, with `mean` taken out of Z after the products."""
    spec, wide = data.spec, data.spec.factorization
    spans, raw = blocks or _blocks(data, v.shape[1])
    v, mean = spec.asarray(v), wide.asarray(mean)
    if not raw and data.centring is None:  # a row of no weight must be masked
        by = Centring(*map(spec.asarray, split(spec.bits, mean, 0 * mean)))
        data, mean = data.replace(centring=by), 0 * mean
    shift = spec.asarray(mean) @ v

    def terms(mine: Iterator[slice], buffer: Buffer | None) -> Iterator[Any]:
        for span in mine:
            z = None if raw else data.block(span, None, buffer)
            x, transposed = raw(span) if z is None else (z, z.mT)
            y = x @ v
            y -= shift
            if raw and data.weights.sqrt is not None:
                y *= data.sqrt_weights(span) ** 2
            yield transposed @ y, spec.ones(y.shape[0]) @ y

    held = _held(data)
    product, sums = data.reduce(spans, lambda *share: add_up(spec, terms(*share)), held)
    product -= mean[:, None] * sums
    return product.mT


def _stays_in_range(data: DataMatrix, scaling: Scaling, trace: float) -> bool:
    """Say whether the data as stored gives products that stay finite and in range."""
    xp, bound = data.spec.factorization.xp, data.spec.huge**0.125
    sizes = [trace**0.5, float(xp.max(scaling.inv_scale))]
    if scaling.scale is not None:
        sizes.append(float(xp.max(scaling.scale)))
    modest = float(xp.max(xp.abs(scaling.origin))) <= bound
    return modest and all(1 / bound < size < bound for size in sizes)
