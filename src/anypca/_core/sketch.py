"""A few rows that stand for many, with a bound on what they leave out.

Rows B are kept so that BᵀB never exceeds the scatter, and falls short of it by at most
diag(lost). Shrinking keeps B's leading directions; the largest value dropped bounds the
rest, so by Weyl's inequality no variance is further off than the sum of those values.
"""

from typing import NamedTuple

from .._backends import Array, ArraySpec, sums
from .pca import eigenpairs

# Rows gather to this many times the size before they are shrunk: fewer cuts lose less.
SLACK = 3


class Sketch(NamedTuple):
    blocks: tuple[Array, ...]  # of B, in the device's widest type
    lost: Array  # (d,), in float64
    size: int
    standardize: bool  # directions are ranked by their standardised variance
    lossy: bool = False  # more than rounding has been dropped

    @property
    def length(self) -> int:
        return sum(block.shape[0] for block in self.blocks)


def joined(a: Sketch, b: Sketch, between: Array) -> Sketch:
    """Return the sketch of two sets of rows; `between` is the row for their means."""
    blocks, size = (*a.blocks, *b.blocks, between[None, :]), max(a.size, b.size)
    return Sketch(blocks, a.lost + b.lost, size, a.standardize, a.lossy or b.lossy)


def shrunk(spec: ArraySpec, sketch: Sketch, units: Array) -> tuple[Sketch, Array]:
    """Keep `size` directions, ranked in these squared units; return the share dropped."""
    wide, rows = spec.factorization, spec.xp.concat(sketch.blocks)
    z = rows * spec.asarray(units**-0.5) if sketch.standardize else rows
    columns = z.mT
    values, vectors = eigenpairs(wide, wide.asarray(sums.inner(spec, columns, columns)))
    first, dropped = values[0], wide.xp.abs(values[sketch.size])
    lost = sketch.lost + (dropped + 64 * spec.eps * first) * units
    kept = spec.asarray(vectors[: sketch.size, :]) @ rows
    return sketch._replace(blocks=(kept,), lost=lost), dropped / (first + wide.tiny)
