"""An in-place `scatter` for GPUs, which computes only the product's upper triangle.

A block is viewed as a stack of *panels*, which are short groups of rows. Each panel's
product is added to its own accumulator, called a *lane*. This keeps the GPU busy even with
few features, and keeps float32 sums short. The upper triangle is cut into horizontal
*strips*, with one batched call for each. That takes little over half of the
multiplications, and copies nothing.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from .library import Array
from .spec import ArraySpec
from .sums import PANEL, RUN, add_up

# Adds `a.mT @ b` to `c`, for stacks of any strides that BLAS can address.
AddProduct = Callable[[Array, Array, Array], None]

_STRIPS, _NARROWEST = 8, 128
# A strip with fewer multiplications would take less time than its kernel launch.
_LEAST_WORK = 2**30
# To sum in a wider type, torch first copies the input to that type. To limit that copy, the
# lanes are summed in `_WIDENED_PARTS` parts, or in fewer if each part then has at most
# `_WIDENED_ENTRIES` entries.
_WIDENED_PARTS, _WIDENED_ENTRIES = 8, 2**24


def strip_bytes(spec: ArraySpec, width: int) -> float:
    """Return the bytes that the lanes need for each row of a long block."""
    strips = _strips(_STRIPS * _LEAST_WORK, width)
    entries = sum((b - a) * (width - a) for a, b in strips)
    return entries * spec.bits / 8 / _panel(spec)


def strip_scatter(
    spec: ArraySpec, add_product: AddProduct, blocks: Iterable[tuple[Array, Array]]
) -> list[Array]:
    """Return what `ArraySpec.scatter` does. No block may be longer than the first."""
    first = next(blocks := iter(blocks))
    (rows, width), with_sums, panel = first[0].shape, first[1] is not None, _panel(spec)
    blocks, strips = itertools.chain([first], blocks), _strips(rows, width)
    shapes = [(b - a, width - a) for a, b in strips]
    shapes += [(first[1].shape[1], width)] if with_sums else []

    def runs() -> Iterator[tuple[Array]]:
        lanes = spec.zeros(max(1, rows // panel), sum(map(math.prod, shapes)))
        for count, (z, r) in enumerate(blocks):
            if count and spec.bits == 32 and count % (RUN // PANEL) == 0:
                yield (spec.accumulation.copy(_fold(spec, lanes)),)
                lanes[...] = 0
            factors = [(z[:, a:b], z[:, a:]) for a, b in strips] + [(r, z)] * with_sums
            whole = z.shape[0] - z.shape[0] % panel
            for start, stop in ((0, whole), (whole, z.shape[0])):
                used = max(1, (stop - start) // panel)
                targets = _views(lanes[:used], shapes) if start < stop else ()
                for c, pair in zip(targets, factors, strict=False):
                    stacks = (x[start:stop].reshape(used, -1, x.shape[1]) for x in pair)
                    add_product(c, *stacks)
        yield (_fold(spec, lanes),)

    parts = _views(add_up(spec, runs())[0], shapes)
    wide = spec.factorization
    matrix = wide.xp.empty((width, width), dtype=wide.dtype, device=wide.device)
    for (a, b), strip in zip(strips, parts, strict=False):
        matrix[a:b, a:] = strip
        if b < width:
            matrix[b:, a:b] = strip[:, b - a :].mT
    return [matrix, *parts[len(strips) :]]


def _panel(spec: ArraySpec) -> int:
    return PANEL if spec.bits == 32 else 8 * PANEL


def _strips(rows: int, width: int) -> list[tuple[int, int]]:
    count = max(1, min(_STRIPS, rows * width * width // _LEAST_WORK))
    step = max(_NARROWEST, 64 * math.ceil(width / count / 64))
    return [(at, min(at + step, width)) for at in range(0, width, step)]


def _views(packed: Array, shapes: list[tuple[int, int]]) -> list[Array]:
    """Return the matrices that lie one after another along the last axis."""
    views, at = [], 0
    for shape in shapes:
        end = at + math.prod(shape)
        views.append(packed[..., at:end].reshape(*packed.shape[:-1], *shape))
        at = end
    return views


def _fold(spec: ArraySpec, lanes: Array) -> Array:
    """Sum the lanes, which may be changed.

    The sum is made in float64, or else pairwise. A plain float32 sum of the lanes would be
    rounded once for the whole pass, and more rows do not average that error out.
    """
    if (widest := spec.accumulation) is not spec:
        count, entries = lanes.shape
        step = max(1, count // _WIDENED_PARTS, _WIDENED_ENTRIES // entries)
        total = lanes[:step].sum(axis=0, dtype=widest.dtype)
        for at in range(step, count, step):
            total += lanes[at : at + step].sum(axis=0, dtype=widest.dtype)
        return total
    count = lanes.shape[0]
    while half := count // 2:
        kept = lanes[:half]
        kept += lanes[count - half : count]
        count -= half
    return lanes[0]
