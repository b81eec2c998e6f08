"""Block Lanczos with thick restarts, for one operator or a stack of them.

The basis is kept orthonormal in full, and each new block's products with all of it
go into the projected matrix. A restart then needs no special case.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._backends import HOST, RUN, Array, ArraySpec, noise, sums
from .._core.pca import Eigen, eigenpairs
from .._core.spectrum import leading, nonzero
from .costs import basis_limit, eigh_cost

# Keeps the start apart from data that users draw with the same seed.
_SEED_OFFSET = 0x1A2C_205


class Search(NamedTuple):
    """A positive semi-definite operator of trace at most 1, and what to find in it."""

    apply: Callable[[Array], Array]  # to the rows of a block
    spec: ArraySpec
    shape: tuple[int, ...]  # (*stack, size)
    needed: Callable[[Array], int]  # how many pairs, given those so far; 0 gives up
    tol: float  # on each residual, relative to its value
    width: int
    first_check: int  # products before the first look at the residuals
    cost: float  # of one product, to space those looks
    budget: int  # products before giving up
    seed: int = 0
    start: Array = None  # rows of unit length, in place of random ones
    enough: int | None = None  # products after which accurate values alone will do


def default_tol(bits: int) -> float:
    """A residual bounds its value's error, so these keep the promise with room."""
    return 1e-10 if bits == 64 else 1e-5


def lanczos(search: Search) -> Eigen | None:
    """Return the needed eigenpairs in float64, or None if the budget runs out.

    A few further pairs comes with them, converged or not.
    """
    spec, wide, xp = search.spec, search.spec.factorization, search.spec.xp
    *stack, size = search.shape
    width = min(search.width, size)
    fresh = (
        noise(spec, search.seed + _SEED_OFFSET, slice(at, at + width), size)
        for at in itertools.count(0, width)
    )
    basis = spec.zeros(*stack, 0, size)
    start = next(fresh) if search.start is None else search.start
    block = _next_block(spec, (spec.zeros(*stack, 1, 1) + start) / 4, basis, fresh)
    search, start = search._replace(start=None), None
    projected = wide.zeros(*stack, 0, 0)
    spent, due, k = 0, min(search.first_check, search.budget), 1
    while block is not None:
        width = block.shape[-2]
        residual = search.apply(block)
        basis = xp.concat([basis, block], axis=-2)
        overlaps = residual @ basis.mT
        residual = residual - overlaps @ basis
        projected = _bordered(wide, projected, wide.asarray(overlaps))
        spent, held = spent + width, basis.shape[-2]
        room = size - held
        crowded = held >= max(search.first_check, basis_limit(k, search.width))
        if spent >= due or crowded or not room:
            ritz = eigenpairs(wide, projected)
            values = HOST.asarray(ritz.values)
            if not (k := search.needed(values)):
                return None
            excess = _excess(search, leading(ritz, k), residual)
            if search.enough and spent >= search.enough and k < width < held:
                # A value's error is the square of its residual, over the gap to the rest.
                gap = 1 - values[width] / max(values[k - 1], HOST.tiny)
                excess *= min(1.0, 4 * math.sqrt(search.tol / max(gap, search.tol)))
            if not room or (k < held and excess <= 1):
                if room and _may_hide_repeats(values[..., :k], search):
                    wider = search._replace(width=2 * search.width)
                    return lanczos(wider._replace(budget=search.budget - spent))
                found, mix = leading(ritz, k + min(search.width, 32))
                return Eigen(found, wide.asarray(spec.asarray(mix) @ basis))
            # Convergence speeds up, so a search that has half its digits may overrun.
            halfway = k < held and excess**2 * search.tol < 1
            if spent >= search.budget * (1 + halfway):
                return None
            # A step rarely gains more than a factor of 20, and each look costs an eigh.
            steps = int(math.log(max(1.0, excess), 20))
            due = spent + max(steps * width, int(eigh_cost(held) / search.cost / 2))
            due = spent if search.enough else due
        block = _next_block(spec, residual[..., : min(width, room), :], basis, fresh)
        del residual
        if crowded and held >= basis_limit(k, search.width) and room > width:
            kept, mix = leading(ritz, k + (held - k) // 3)
            basis = spec.asarray(mix) @ basis
            projected = kept[..., None] * wide.eye(kept.shape[-1])
    return None


def _bordered(wide: ArraySpec, matrix: Array, rows: Array) -> Array:
    """Grow a symmetric matrix by some rows and the matching columns."""
    xp = wide.xp
    columns = rows[..., : matrix.shape[-1]].mT
    return xp.concat([xp.concat([matrix, columns], axis=-1), rows], axis=-2)


def _overlap(spec: ArraySpec, block: Array) -> Array:
    """Return the rows' inner products in float64."""
    z, short = block.mT, block.shape[-1] <= RUN
    return spec.factorization.asarray(block @ z if short else sums.inner(spec, z, z))


def _next_block(
    spec: ArraySpec, block: Array, basis: Array, fresh: Iterator[Array]
) -> Array | None:
    """Return orthonormal rows that span `block` apart from `basis`; None at a breakdown."""
    wide, xp = spec.factorization, spec.factorization.xp
    identity = wide.eye(block.shape[-2])
    for attempt in range(12):
        overlap = _overlap(spec, block)
        if attempt and float(xp.max(xp.abs(overlap - identity))) ** 2 < spec.eps / 32:
            # One Newton-Schulz step squares the error, and needs no factorisation.
            return spec.asarray(1.5 * identity - 0.5 * overlap) @ block
        squares, axes = wide.eigh(overlap)
        floor = spec.eps * xp.max(squares, axis=-1, keepdims=True) + spec.eps**4
        mix = axes.mT / xp.sqrt(xp.maximum(squares, floor))[..., None]
        block = spec.asarray(mix) @ block
        if float(xp.min(squares)) > 0.5:
            return block
        if xp.any(squares < floor):
            # The block has lost rank: a trace of noise grows into new directions.
            block = block + spec.eps * next(fresh)[: block.shape[-2], :]
        block = block - (block @ basis.mT) @ basis
    return None


def _excess(search: Search, ritz: Eigen, residual: Array) -> float:
    """Return the worst residual as a multiple of what is allowed.

    Only the newest block contributes to residuals.
    """
    spec, wide = search.spec, search.spec.factorization
    xp = wide.xp
    newest = ritz.vectors[..., -residual.shape[-2] :]
    overlap = _overlap(spec, residual)
    squares = xp.sum((newest @ overlap) * newest, axis=-1)
    allowed = search.tol * ritz.values + 2 * spec.eps * ritz.values[..., :1]
    worst = float(xp.max(squares / nonzero(wide, allowed**2)))
    return math.sqrt(min(max(0.0, worst), 1 / spec.eps**2))


def _may_hide_repeats(values: Array, search: Search) -> bool:
    """Say whether a value fills a block's width: only so many copies can be seen."""
    width, k, xp = search.width, values.shape[-1], HOST.xp
    if k <= width:
        return False
    blur = search.tol * values + 4 * search.spec.eps * values[..., :1]
    first, blur = values[..., : k - width], blur[..., : k - width]
    fills = first - values[..., width - 1 : -1] <= 100 * blur
    return bool(xp.any(fills & (first - values[..., -1:] > blur)))
