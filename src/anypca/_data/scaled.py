"""A `DataMatrix` centred and scaled as a fit asks, and its covariance as an operator."""

import math
from collections.abc import Iterator
from typing import Any

from .._backends import HOST, Array, Buffer
from .._backends.sums import add_up
from .._core.pca import Centring
from .._core.scaling import Scaling, split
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
    """Multiplies by the scaled covariance, divided by its trace, in one pass."""

    def __init__(
        self, data: DataMatrix, scaling: Scaling, total: Array, eps: float
    ) -> None:
        wide, trace = data.spec.factorization, total.item() or 1.0
        self.mean, self.inv_scale = scaling.origin + scaling.offset, scaling.inv_scale
        # Centring after the product is fastest, but multiplies rounding by this much.
        squares = float(wide.xp.sum((self.mean * self.inv_scale) ** 2))
        growth = math.sqrt(squares / trace) / 2
        if growth > 1 and data.stored is not None:  # cheaper than dense blocks
            data = data.replace(spec=data.spec.accumulation)
        self.data, self.eps, self.raw = data, data.spec.eps, None
        harmless = growth * self.eps <= max(eps, 1e-13)
        if harmless and _stays_in_range(data, scaling, trace):
            self.spans, self.raw = data.raw_blocks()
            self.factor = scaling.correction / data.weights.mass / trace
            self.eps *= max(1.0, growth)
        else:
            self.data = scaled(data, scaling, total)
            self.spans, self.factor = data.spans(least=256), self.data.factor / trace
            self.mean, self.inv_scale = wide.zeros(data.d), wide.ones(data.d)
        self.bytes_each = 1024 * data.d
        self.workers = data.workers(self.spans, self.bytes_each)

    def __call__(self, block: Array) -> Array:
        data, spec = self.data, self.data.spec
        rows = spec.factorization.asarray(block) * self.inv_scale
        v, mean = spec.copy(rows.mT), spec.asarray(rows @ self.mean)

        def terms(mine: Iterator[slice], buffer: Buffer | None) -> Iterator[Any]:
            for span in mine:
                if self.raw:
                    x, transposed = self.raw(span)
                else:
                    x = data.block(span, None, buffer)
                    transposed = x.mT
                y = x @ v
                y -= mean
                if self.raw and data.weights.sqrt is not None:
                    y *= data.sqrt_weights(span) ** 2
                yield transposed @ y, spec.ones(y.shape[0]) @ y

        product, sums = data.reduce(
            self.spans, lambda *share: add_up(spec, terms(*share)), self.bytes_each
        )
        image = (product.mT - sums[:, None] * self.mean) * self.inv_scale
        return spec.asarray(image * self.factor)


def _stays_in_range(data: DataMatrix, scaling: Scaling, trace: float) -> bool:
    """Say whether the data as stored gives products that stay finite and in range."""
    xp, bound = data.spec.factorization.xp, data.spec.huge**0.125
    sizes = [trace**0.5, float(xp.max(scaling.inv_scale))]
    if scaling.scale is not None:
        sizes.append(float(xp.max(scaling.scale)))
    return (
        float(xp.max(xp.abs(scaling.origin))) <= bound
        and all(1 / bound < size < bound for size in sizes)
        and data.raw_is_bounded(bound)
    )
