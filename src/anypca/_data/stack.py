"""An array as a stack of matrices, which are read alone or a chunk at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from .._backends import HOST, Array, ArraySpec, is_complex, lazy, spec_of, threads
from .._shapes import Shape, last_axes
from . import blocks, matrix_of
from .dense import Dense, boxes, flat_slice
from .matrix import THREADED, DataMatrix
from .weights import Weights

Item = TypeVar("Item")
Result = TypeVar("Result")

# The entries in a chunk on the host and on a device. A matrix of over `_LARGEST_MATRIX`
# entries is read alone.
_HOST_CHUNK, _DEVICE_CHUNK, _LARGEST_MATRIX = 2**20, 2**25, 2**23
# On the host, more matrices in a chunk would leave too few chunks to share among threads.
_MOST_MATRICES = 4096
# A thread holds its chunk and a centred copy, in up to float64. So many hold 128 MiB.
MOST_WORKERS = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Stack:
    """Matrices are numbered in C order."""

    x: Array  # its axes are those of the stack, of the samples and of the features
    shape: Shape
    features: Shape
    is_complex: bool = False  # each feature is read as two columns
    names: Any = None  # the labels of the features
    # (n,) if all matrices share their weights, or else (count, n).
    weights: Array | None = None
    shared_weights: Weights | None = None  # the same, checked, if they are shared
    data_ndim: int = 0  # how many axes the user's array had

    @lazy
    def spec(self) -> ArraySpec:
        return spec_of(self.x)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def samples(self) -> Shape:
        return tuple(self.x.shape[len(self.shape) : -len(self.features)])

    @property
    def n(self) -> int:
        return math.prod(self.samples)

    @property
    def d(self) -> int:
        return math.prod(self.features) * (1 + self.is_complex)

    @property
    def shares_weights(self) -> bool:
        return self.weights is None or self.weights.ndim == 1

    @property
    def is_large(self) -> bool:
        """Say whether the matrices are best read alone, in blocks."""
        return self.n * self.d > _LARGEST_MATRIX

    def chunks(self) -> list[slice]:
        """Cut the matrices into those that are read at once."""
        entries = max(1, self.n * self.d)
        if self.spec.hardware.on_host:
            most = max(1, min(_HOST_CHUNK // entries, _MOST_MATRICES))
            return blocks.cut_evenly(self.count, most)
        return blocks.cut(self.count, max(1, _DEVICE_CHUNK // entries))

    def matrix(self, at: int) -> Array:
        """Return a view of a matrix, with its own axes of samples and of features."""
        x = self.x
        for index in index_in(self.shape, at):
            x = self.spec.rows(x, index, index + 1)[0, ...]
        return x

    def one(self, at: int) -> DataMatrix:
        """Return a matrix as an ordinary fit would read it, with no copy."""
        x, w = self.matrix(at), self.weights
        x = x if self.samples else x[None, ...]
        axis = last_axes(len(self.features)) if self.features[1:] else -1
        data = matrix_of(x, axis, self.names, fitting=False, as_complex=self.is_complex)
        if w is None:
            return data
        w = w if w.ndim == 1 else w[at, :]
        return data.weighted(spec_of(w).xp.reshape(w, self.samples))

    def array(self, matrices: slice, rows: slice | None = None) -> Array:
        """Return some rows of some matrices as they are stored, with three axes."""
        spec, xp, rows = self.spec, self.spec.xp, rows or slice(0, self.n)
        shape, parts = (rows.stop - rows.start, math.prod(self.features)), []
        kept = self.x.ndim - len(self.shape)
        for x in boxes(spec, self.x, matrices.start, matrices.stop, kept):
            front = tuple(range(x.ndim - kept))
            count = math.prod(x.shape[: len(front)])
            if shape[0] < self.n:
                after = tuple(at + len(self.samples) for at in front)
                x = xp.moveaxis(x, front, after)
                x = flat_slice(
                    spec, x, rows.start, rows.stop, len(front + self.features)
                )
                x = xp.moveaxis(x, 0, len(front))
            # BLAS would take a strided matrix by copying it for each product.
            parts.append(xp.reshape(spec.contiguous(x), (count, *shape)))
        return xp.concat(parts) if parts[1:] else parts[0]

    def some(self, matrices: slice) -> DataMatrix:
        """Return matrices that share their weights, copied if they are not contiguous."""
        slab = self.lazily(matrices)
        data = Dense.stack(slab.read(slice(0, self.n)), self.spec)
        return data.replace(is_complex=self.is_complex, weights=slab.weights)

    def lazily(self, matrices: slice) -> DataMatrix:
        """Return matrices that share their weights, to be read once, in blocks."""
        count = matrices.stop - matrices.start
        return _Slab(self.x, self.spec, None, (count, self.n, self.d)).replace(
            stack=self,
            first=matrices.start,
            batch=(count,),
            n=self.n,
            weights=self.shared_weights or Weights.equal(self.n),
            is_complex=self.is_complex,
        )

    def workers(self, tasks: int) -> int:
        """Return how many threads should share so many chunks."""
        return chunk_workers(self.spec, tasks, self.count * self.n * self.d)


class _Slab(DataMatrix):
    """Consecutive matrices of a `Stack`."""

    stack: Stack
    first: int

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        x = self.stack.array(slice(self.first, self.first + self.batch[0]), rows)
        x = self.spec.as_real(x) if self.is_complex else x
        return x if columns is None else x[..., columns]

    def matrices(self, span: slice) -> Self:
        return self.replace(first=self.first + span.start)

    def first_bad_value(self) -> ValueError | None:
        whole = Dense.stack(self.read(slice(0, self.n)), self.spec)
        return whole.replace(weights=self.weights).first_bad_value()

    @property
    def itemsize(self) -> int:
        return super().itemsize // (1 + is_complex(self.x))


def chunk_workers(spec: ArraySpec, tasks: int, entries: int) -> int:
    """BLAS's own threads gain nothing on small matrices, so even a few of ours are used."""
    if tasks < 2 or entries < THREADED // 4:
        return 1
    return min(tasks, MOST_WORKERS, threads.workers(spec, threads.CORES, 0))


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> list[Result]:
    shares = threads.share(lambda mine: list(map(function, mine)), items, workers)
    return [result for share in shares for result in share]


def index_in(shape: Shape, at: int) -> Shape:
    return tuple(map(int, HOST.xp.unravel_index(at, shape)))


def matrix_name(shape: Shape, at: int) -> str:
    """Name a matrix for a message."""
    return f"matrix {index_in(shape, at) if shape[1:] else at}"
