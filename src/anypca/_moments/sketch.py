"""A sketch: a few rows that approximate the scatter matrix of many, with an error bound.

Rows B are kept so that BᵀB never exceeds the scatter matrix, and falls short of it by at
most diag(lost). *Shrinking* keeps only B's leading directions. The largest eigenvalue that
a shrinking drops bounds all that it drops. So by Weyl's inequality, the error in any
variance is at most the sum of those largest eigenvalues.
"""

import math
from dataclasses import dataclass, replace

from .._backends import Array, ArraySpec, spec_of, sums
from .._core.eigen import eigenpairs, graded_root, safe_divisor

# A sketch is shrunk once it has this many times `size` rows. Shrinking less often loses
# less.
SLACK = 3
# A sketch of all rows gives way to the covariance at this many rows for each column.
ROWS_SHARE = 1 / 2
# The rounding error of one shrinking, in units of eps times the largest value.
SHRINK_ERROR = 64
# Rotating all rows at once would make saving as slow as solving.
_GROUP = 128


@dataclass(frozen=True, kw_only=True)
class Sketch:
    blocks: tuple[Array, ...]  # of B, in the device's widest type
    lost: Array  # (d,), in float64
    size: int  # the directions that shrinking keeps; 0 if it is never shrunk
    standardize: bool  # directions are ranked by their standardised variance
    lossy: bool = False  # more than rounding error has been dropped

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.blocks[0])

    @property
    def n_rows(self) -> int:
        return sum(block.shape[0] for block in self.blocks)

    def rows(self) -> Array:
        return self.spec.xp.concat(self.blocks)

    def to(self, spec: ArraySpec) -> "Sketch":
        blocks = tuple(map(spec.accumulation.asarray, self.blocks))
        return replace(self, blocks=blocks, lost=spec.factorization.asarray(self.lost))

    def faded(self, share: float) -> "Sketch":
        """Return the sketch of the same rows, with their weights multiplied by `share`."""
        blocks = tuple(block * math.sqrt(share) for block in self.blocks)
        return replace(self, blocks=blocks, lost=self.lost * share)


def anonymous(rows: Array) -> Array:
    """Return rows with the same scatter matrix, from which no given row can be read.

    Each group is rotated to its principal axes, which depend on its scatter matrix alone.
    """
    spec, n = spec_of(rows), rows.shape[0]
    float64, xp = spec.factorization, spec.factorization.xp
    count, groups = math.ceil(n / _GROUP), []
    for i in range(count):
        group = float64.asarray(rows[i * n // count : (i + 1) * n // count, :])
        unit = group / safe_divisor(float64, xp.max(xp.abs(group)))
        groups.append(spec.asarray(eigenpairs(float64, unit @ unit.mT).vectors @ group))
    return spec.xp.concat(groups)


def joined(a: Sketch, b: Sketch, between: Array) -> Sketch:
    """Return the sketch of two sets of rows.

    `between` is the extra row that accounts for the difference between their means.
    """
    return Sketch(
        blocks=(*a.blocks, *b.blocks, a.spec.asarray(between)[None, :]),
        lost=a.lost + b.lost,
        size=max(a.size, b.size),
        standardize=a.standardize,
        lossy=a.lossy or b.lossy,
    )


def shrunk(
    sketch: Sketch, scale: Array | None, products: ArraySpec
) -> tuple[Sketch, Array]:
    """Keep the `size` directions that lead once columns are divided by `scale`.

    A column whose `scale` is 0 must be all zeros.

    Also return the largest eigenvalue that was dropped, relative to the first.
    """
    float64 = products.factorization
    rows = products.xp.concat([products.asarray(block) for block in sketch.blocks])
    columns = rows.mT
    if scale is not None:
        columns = (rows / products.asarray(safe_divisor(float64, scale))).mT
    eigen = eigenpairs(float64, float64.asarray(sums.inner(products, columns, columns)))
    first, dropped = eigen.values[0], float64.xp.abs(eigen.values[sketch.size])
    lost = dropped + SHRINK_ERROR * products.eps * first
    lost = sketch.lost + (lost if scale is None else lost * scale**2)
    kept = sketch.spec.asarray(products.asarray(eigen.vectors[: sketch.size, :]) @ rows)
    return replace(sketch, blocks=(kept,), lost=lost), dropped / (first + float64.tiny)


def squared_off(sketch: Sketch, scale: Array | None) -> Sketch:
    """Replace the rows by d rows with the same scatter matrix, if `size` is at least d.

    The rows are first rotated to rough eigenvectors, which keeps small variances accurate.
    """
    spec, rows = sketch.spec, sketch.rows()
    float64 = spec.factorization
    scale = float64.ones(1) if scale is None else scale
    rows /= spec.asarray(safe_divisor(float64, scale))
    rough = eigenpairs(float64, float64.asarray(sums.inner(spec, rows, rows)))
    scores = rows @ spec.asarray(rough.vectors).mT
    root = graded_root(float64, float64.asarray(sums.inner(spec, scores, scores)))
    lost = sketch.lost + SHRINK_ERROR * spec.eps * rough.values[0] * scale**2
    return replace(
        sketch, blocks=(spec.asarray(root @ rough.vectors * scale),), lost=lost
    )
