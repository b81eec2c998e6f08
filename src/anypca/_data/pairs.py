"""Complex rows as real ones of twice the width; `_core/pairs.py` has the reasons."""

from collections.abc import Callable

from .._backends import Array, Buffer, is_complex
from .._core import pairs
from .dense import Dense
from .matrix import DataMatrix, Difference
from .sparse import Sparse


def in_pairs(data: DataMatrix) -> DataMatrix:
    """View complex rows, or real ones with imaginary parts of zero."""
    spec, x, shape = data.spec, data.x, (*data.shape[:-1], 2 * data.d)
    rows: DataMatrix
    if isinstance(data, Sparse):
        rows = data.in_pairs()
    elif type(data) is Dense and (_is_whole(data) or spec.views_as_real(x)):
        rows = Dense.flattened(spec.as_real(x), spec, data.names).replace(shape=shape)
    else:
        rows = Paired(data, shape)
    return rows.replace(is_complex=True)


def _is_whole(data: DataMatrix) -> bool:
    """Say whether the input is processed whole: traced, sharded or with gradients."""
    spec, x = data.spec, data.x
    return spec.is_traced(x) or spec.tracks_gradient(x) or spec.is_sharded(x)


class Paired(DataMatrix):
    """Interleaves real and imaginary parts block by block, to avoid a copy of X."""

    def __init__(self, inner: DataMatrix, shape: tuple[int, ...]) -> None:
        super().__init__(inner.x, inner.spec, inner.names, shape)
        self.inner, self.halves = inner, False

    @property
    def itemsize(self) -> int:
        return self.inner.itemsize // (1 + is_complex(self.x))

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        def parts(span: slice | None) -> Array:
            return self.inner.spec.as_real(self.inner.read(rows, span))

        return parts(None) if columns is None else _doubled(parts, columns, -1)


class Rotated(DataMatrix):
    """Each row of Z, followed by itself times i. Only Z can be read, and not X."""

    inner: DataMatrix

    def __init__(self, z: DataMatrix) -> None:
        vars(self).update(vars(z), inner=z, n=2 * z.n)

    def block(
        self, rows: slice, columns: slice | None = None, buffer: Buffer | None = None
    ) -> Array:
        def of_rows(some: slice) -> Array:
            def of_features(span: slice) -> Array:
                z = self.inner.block(some, slice(2 * span.start, 2 * span.stop), buffer)
                return pairs.with_rotations(self.spec, z)

            return _doubled(of_features, columns or slice(0, self.d), -1)

        return _doubled(of_rows, rows, -2)

    def gram(self, *, transposed: bool, basis: Array | None = None) -> Array:
        if transposed or basis is None:
            return super().gram(transposed=transposed, basis=basis)
        # Multiplying the basis by i is equivalent to multiplying the rows by i, and the
        # rows may be in a file.
        one, other = (
            self.inner.gram(transposed=False, basis=each)
            for each in (basis, pairs.rotated(self.spec, basis))
        )
        return one + other

    def difference(self, rows: slice, columns: slice) -> Difference:
        whole = slice(
            columns.start - columns.start % 2, columns.stop + columns.stop % 2
        )
        inside = slice(columns.start - whole.start, columns.stop - whole.start)
        assert rows == slice(0, self.n)  # as the Gram matrix reads them
        spec, each = self.spec, self.inner.difference(slice(0, self.inner.n), whole)
        return Difference(
            high=pairs.with_rotations(spec, each.high)[..., inside],
            low=pairs.with_rotations(spec, each.low)[..., inside],
            inv_scale=each.inv_scale[..., inside],
            sqrt_weights=pairs.twice(spec, each.sqrt_weights.mT).mT,
        )


def _doubled(read: Callable[[slice], Array], span: slice, axis: int) -> Array:
    """Return a span along an axis, from a `read` that gives two entries for each index."""
    both = read(slice(span.start // 2, (span.stop + 1) // 2))
    inside = slice(span.start % 2, span.start % 2 + span.stop - span.start)
    return both[..., inside] if axis == -1 else both[..., inside, :]
