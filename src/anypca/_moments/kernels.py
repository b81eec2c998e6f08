"""Kernels: the ways to make the sums of some rows. Each states its rounding error.

All but `TensorCores` centre the rows on a rough mean before any product, which avoids
cancellation. `ladder.py` says which kernels serve which data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from .._backends import HOST, Array, ArraySpec, Buffer, spec_of, split, type_name
from .._backends.sums import inner
from .._core.centring import DITHERED_COLUMNS, Centring, centre, dithered
from .._data import DataMatrix, Dense, blocks
from .._data.matrix import Block, scatter_bytes
from .deflation import Deflation, Directions, bounded_sums, deflated_sums
from .moments import Sums

# After this number is subtracted, each value of the type is at most 128 in magnitude.
_MIDDLES = {"uint8": 128.0, "int8": 0.0, "bool": 0.0}
# float32 holds every integer up to 2²⁴, and this many products of up to 128² sum to at most
# 2²⁴.
_EXACT_ROWS = 1024
# With fewer features, deflating a batch costs as much as float64 products.
_WIDE = 512


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Plain products in one float type, block by block. Subclasses are the other kinds."""

    products: ArraySpec
    # The largest fraction of a column's mean square that may come from the rough mean's
    # error.
    most_mean_share: ClassVar[float] = 0.75
    is_centred: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """A stream keeps an allowance for each name."""
        return f"float{self.products.bits}"

    @property
    def eps(self) -> float:
        """The epsilon of a float type whose products are about as accurate."""
        return self.products.eps

    @property
    def limits(self) -> ArraySpec:
        """The type whose range the squares must stay in."""
        return self.products

    def rough_centring(self, rows: DataMatrix, covariance: bool) -> Centring:
        return rows.rough_centring(covariance=covariance)

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        """Return the sums for the covariance, or else for its diagonal alone."""
        spec, rows = self.products, rows.replace(centring=by)
        if not covariance:
            # The diagonal of a sparse matrix costs as little in float64.
            kernel = Kernel(products=spec.accumulation) if rows.is_sparse else self
            return kernel._result(rows, *rows.squares(kernel.products))
        if rows.batch and rows.spec.mutable and rows.spec.hardware.on_host:
            buffer = Buffer()
            each = [
                self._scatter(some, iter(some.product_spans()), buffer)
                for some in rows.in_cache()
            ]
            products, sums = (_joined(parts) for parts in zip(*each, strict=True))
        else:
            work, spans = partial(self._scatter, rows), rows.product_spans()
            products, sums = rows.reduce(spans, work, scatter_bytes(rows.d))
        return self._result(rows, products, sums[..., 0, :])

    def _scatter(
        self, rows: DataMatrix, spans: Iterator[slice], buffer: Buffer | None
    ) -> list[Array]:
        spec = self.products

        def pairs() -> Iterator[Block]:
            ones = None
            for span in spans:
                if rows.weights.sqrt is None:
                    n = span.stop - span.start  # no later span is longer
                    ones = spec.ones(n, 1) if ones is None else ones[:n, :]
                r = spec.asarray(rows.sqrt_weights(span)) if ones is None else ones
                yield spec.asarray(rows.block(span, None, buffer)), r

        return rows.scatter(spec, pairs())

    def _result(self, rows: DataMatrix, products: Array, sums: Array) -> Sums:
        assert rows.centring is not None
        return Sums(
            products=products,
            rows=sums,
            weights=rows.weights.mass,
            centring=rows.centring,
            eps=self.eps,
            limits=self.limits,
        )


def _joined(parts: Sequence[Array]) -> Array:
    return spec_of(parts[0]).xp.concat(parts) if parts[1:] else parts[0]


class Whole(Kernel):
    """Plain products of unweighted rows in one step, with no sample, blocks or threads."""

    def rough_centring(self, rows: DataMatrix, covariance: bool) -> Centring:
        x, spec = rows.x, rows.spec
        own = spec_of(x)
        shift = spec.asarray(own.ones(rows.n) @ own.asarray(x) / rows.n)
        # Products in a wider type than the data's have digits to spare.
        if covariance and own.bits == spec.bits and rows.d >= DITHERED_COLUMNS:
            shift = dithered(spec, shift, abs(spec.asarray(x[0, :]) - shift))
        return Centring(shift=shift)

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        spec, widest = self.products, self.products.accumulation
        z, ones = centre(spec, rows.x, by), spec.ones(rows.n)
        if not covariance:
            products = ones @ (z * z)
        else:
            products = z.T @ z if spec.has_syrk else inner(spec, z, z)
        if rows.bar is not None:
            rows.bar.reset(total=1)
            rows.bar.update()
        return Sums(
            products=widest.asarray(products),
            rows=widest.asarray(ones @ z),
            weights=rows.weights.mass,
            centring=by,
            eps=spec.eps,
            limits=spec,
        )


@dataclass(frozen=True, kw_only=True)
class Deflated(Kernel):
    """Float32 products without the leading directions, whose error is then measured."""

    deflation: Deflation

    @property
    def name(self) -> str:
        return "deflated" if self.deflation.directions.shape[0] else "probed"

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        rows = rows.replace(centring=by)
        products, sums, rounding = deflated_sums(rows, self.deflation)
        return replace(self._result(rows, products, sums), rounding=rounding)


@dataclass(frozen=True, kw_only=True)
class Bounded(Kernel):
    """Deflated products for a stream on the host, whose error is bounded by column."""

    leading: Directions
    name: ClassVar[str] = "bounded"

    @staticmethod
    def serves(plain: Kernel, d: int) -> bool:
        return type(plain) is Kernel and plain.products is HOST.single and d >= _WIDE

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        rows = rows.replace(centring=by)
        products, sums, errors = bounded_sums(rows, self.leading)
        return replace(self._result(rows, products, sums), errors=errors)


@dataclass(frozen=True, kw_only=True)
class Split(Kernel):
    """The products of `_backends/split.py`, for cards whose float64 is slow."""

    method: split.Method
    name: ClassVar[str] = "split"

    @property
    def eps(self) -> float:
        return self.method.eps

    @property
    def limits(self) -> ArraySpec:
        return self.products.accumulation  # each column is scaled first

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        spec, rows, n, d = self.products, rows.replace(centring=by), rows.n, rows.d
        room = blocks.device_workspace(spec, n * d * rows.itemsize)

        def work(mine: Iterator[slice], buffer: Buffer | None) -> list[Array]:
            pairs = ((rows.block(s, None, buffer), rows.sqrt_weights(s)) for s in mine)
            return split.scatter(spec, pairs, d, self.method)

        products, sums = rows.reduce(
            blocks.cut(n, self.method.block_rows(d, room)), work
        )
        return self._result(rows, products, sums[0, :])


class TensorCores(Kernel):
    """Half-precision rows as they are stored, as their products are exact in float32.

    After centring they would not be.
    """

    name: ClassVar[str] = "half"
    # The error estimates allow for the mean, so this limit only keeps the column's own
    # variance from being lost.
    most_mean_share = 0.97
    is_centred = False

    @staticmethod
    def serves(rows: DataMatrix) -> bool:
        spec, x = rows.spec, rows.x
        is_plain = type(rows) is Dense and rows.weights.sqrt is None and x.ndim == 2
        return (
            is_plain
            and spec.multiplies_into_float32(type_name(x))
            and spec.is_contiguous(x)
        )

    def rough_centring(self, rows: DataMatrix, covariance: bool) -> Centring:
        return Centring(shift=self.products.factorization.zeros(rows.d))

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        spec, x, n, d = self.products, rows.x, rows.n, rows.d
        room = blocks.device_workspace(spec, n * d * rows.itemsize)
        spans = blocks.device_spans(n, spec.panel_bytes(d), room)
        ones = spec.xp.ones((spans[0].stop, 1), dtype=x.dtype, device=spec.device)

        def work(mine: Iterator[slice], _: Buffer | None) -> list[Array]:
            return spec.scatter((x[s], ones[: s.stop - s.start]) for s in mine)

        products, sums = rows.reduce(spans, work)
        return self._result(rows.replace(centring=by), products, sums[0, :])


class Bytes(Kernel):
    """Bytes and booleans, whose products float32 adds exactly, at twice float64's speed."""

    name: ClassVar[str] = "bytes"

    @staticmethod
    def serves(rows: DataMatrix) -> bool:
        is_plain = type(rows) is Dense and not rows.batch and rows.weights.sqrt is None
        if not is_plain or type_name(rows.x) not in _MIDDLES:
            return False
        single = rows.spec.single
        usable = single.for_products() is single and single.accumulation.bits == 64
        return usable and single.hardware.on_host

    def rough_centring(self, rows: DataMatrix, covariance: bool) -> Centring:
        return Centring(shift=self.products.zeros(rows.d) + _MIDDLES[type_name(rows.x)])

    def sums(self, rows: DataMatrix, by: Centring, covariance: bool) -> Sums:
        single, float64, n = self.products.single, self.products, rows.n
        middle = self.rough_centring(rows, covariance).shift
        shifted = rows.replace(
            spec=single, centring=Centring(shift=single.asarray(middle))
        )

        def panels(mine: Iterator[slice], buffer: Buffer | None) -> list[Array]:
            each = (shifted.block(span, None, buffer) for span in mine)
            return single.scatter((z, single.ones(z.shape[0], 1)) for z in each)

        spans = blocks.cut(n, _EXACT_ROWS)
        products, sums = shifted.reduce(spans, panels, scatter_bytes(rows.d))
        # Centre on the integer nearest to the mean, which keeps every term exact.
        sums = sums[0, :]
        step = float64.xp.round(sums / n)
        rest = sums - n * step
        products -= step[:, None] * sums + rest[:, None] * step
        return self._result(
            rows.replace(centring=Centring(shift=step + middle)), products, rest
        )
