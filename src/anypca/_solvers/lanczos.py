"""Block Lanczos with thick restarts, for one operator or a stack of them.

The basis is kept orthonormal in full, and each new block's products with all of it
go into the projected matrix. A restart then needs no special case.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .._backends import HOST, RUN, Array, ArraySpec, noise, sums
from .._core.eigen import Eigen, eigenpairs, safe_divisor
from .costs import basis_limit, eigh_cost

# Keeps the start apart from data that users draw with the same seed.
_SEED_OFFSET = 0x1A2C_205
# At most this many pairs are returned past the needed ones, to show the gap after them.
_SPARE_PAIRS = 32
# A step rarely shrinks the residuals by more than this factor.
_BEST_GAIN = 20
# Orthonormalising takes two or three rounds; this many means a breakdown.
_MOST_ROUNDS = 12
# Values within this many times their error of each other may be copies of one.
_REPEAT_MARGIN = 100


@dataclass(frozen=True, kw_only=True)
class Search:
    """A positive semi-definite operator of trace at most 1, and what to find in it."""

    apply: Callable[[Array], Array]  # to the rows of a block
    spec: ArraySpec
    shape: tuple[int, ...]  # (*stack, size)
    needed: Callable[[Array], int]  # how many pairs, given those so far; 0 gives up
    tol: float  # on each residual, relative to its value
    width: int
    first_check: int  # products before the first check of the residuals
    cost: float  # of one product, to space those checks
    budget: int  # products before giving up
    seed: int = 0
    start: Array | None = None  # rows of unit length, in place of random ones
    enough: int | None = None  # products after which accurate values alone will do


def lanczos(search: Search) -> Eigen | None:
    """Return the needed eigenpairs in float64, or None if the budget runs out.

    A few further pairs come with them, converged or not.
    """
    spec, float64, xp = search.spec, search.spec.factorization, search.spec.xp
    *stack, size = search.shape
    width = min(search.width, size)
    fresh = (
        noise(spec, search.seed + _SEED_OFFSET, slice(at, at + width), size)
        for at in itertools.count(0, width)
    )
    basis = spec.zeros(*stack, 0, size)
    start = next(fresh) if search.start is None else search.start
    # Shortened, the first block takes a second round, as one that has cancelled does.
    block = _next_block(spec, (spec.zeros(*stack, 1, 1) + start) / 4, basis, fresh)
    search, start = replace(search, start=None), None
    projected = float64.zeros(*stack, 0, 0)
    spent, due, k = 0, min(search.first_check, search.budget), 1
    while block is not None:
        width = block.shape[-2]
        residual = search.apply(block)
        basis = xp.concat([basis, block], axis=-2)
        overlaps = residual @ basis.mT
        residual = residual - overlaps @ basis
        projected = _bordered(float64, projected, float64.asarray(overlaps))
        spent, held = spent + width, basis.shape[-2]
        room = size - held
        crowded = held >= max(search.first_check, basis_limit(k, search.width))
        if spent >= due or crowded or not room:
            ritz = eigenpairs(float64, projected)
            values = HOST.asarray(ritz.values)
            if not (k := search.needed(values)):
                return None
            excess = _excess(search, ritz.leading(k), residual)
            if search.enough and spent >= search.enough and k < width < held:
                # A value's error is the square of its residual, over the gap to the rest.
                gap = 1 - values[width] / max(values[k - 1], HOST.tiny)
                excess *= min(1.0, 4 * math.sqrt(search.tol / max(gap, search.tol)))
            if not room or (k < held and excess <= 1):
                if room and _may_hide_repeats(values[..., :k], search):
                    left = search.budget - spent
                    return lanczos(replace(search, width=2 * search.width, budget=left))
                found = ritz.leading(k + min(search.width, _SPARE_PAIRS))
                vectors = float64.asarray(spec.asarray(found.vectors) @ basis)
                return Eigen(values=found.values, vectors=vectors)
            # Convergence speeds up, so once the residuals are below the root of `tol`,
            # the budget is doubled.
            halfway = k < held and excess**2 * search.tol < 1
            if spent >= search.budget * (1 + halfway):
                return None
            # Each check costs an `eigh`, so none is made while it could not succeed.
            steps = int(math.log(max(1.0, excess), _BEST_GAIN))
            due = spent + max(steps * width, int(eigh_cost(held) / search.cost / 2))
            due = spent if search.enough else due
        block = _next_block(spec, residual[..., : min(width, room), :], basis, fresh)
        del residual
        if crowded and held >= basis_limit(k, search.width) and room > width:
            kept = ritz.leading(k + (held - k) // 3)  # restart, with some to spare
            basis = spec.asarray(kept.vectors) @ basis
            projected = kept.values[..., None] * float64.eye(kept.values.shape[-1])
    return None


def _bordered(float64: ArraySpec, matrix: Array, rows: Array) -> Array:
    """Grow a symmetric matrix by some rows and the matching columns."""
    xp = float64.xp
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
    float64, xp = spec.factorization, spec.factorization.xp
    identity = float64.eye(block.shape[-2])
    for attempt in range(_MOST_ROUNDS):
        overlap = _overlap(spec, block)
        if attempt and float(xp.max(xp.abs(overlap - identity))) ** 2 < spec.eps / 32:
            # One Newton-Schulz step squares the error, and needs no factorisation. The
            # margin allows for the sum over a block's width.
            return spec.asarray(1.5 * identity - 0.5 * overlap) @ block
        squares, axes = float64.eigh(overlap)
        floor = spec.eps * xp.max(squares, axis=-1, keepdims=True) + spec.eps**4
        mix = axes.mT / xp.sqrt(xp.maximum(squares, floor))[..., None]
        block = spec.asarray(mix) @ block
        if float(xp.min(squares)) > 0.5:  # so little cancelled that one round will do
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
    spec, float64 = search.spec, search.spec.factorization
    xp = float64.xp
    newest = ritz.vectors[..., -residual.shape[-2] :]
    overlap = _overlap(spec, residual)
    squares = xp.sum((newest @ overlap) * newest, axis=-1)
    allowed = search.tol * ritz.values + 2 * spec.eps * ritz.values[..., :1]
    worst = float(xp.max(squares / safe_divisor(float64, allowed**2)))
    return math.sqrt(min(max(0.0, worst), 1 / spec.eps**2))


def _may_hide_repeats(values: Array, search: Search) -> bool:
    """Say whether a value fills a block's width: only so many copies can be seen."""
    width, k, xp = search.width, values.shape[-1], HOST.xp
    if k <= width:
        return False
    errors = search.tol * values + 4 * search.spec.eps * values[..., :1]
    first, errors = values[..., : k - width], errors[..., : k - width]
    fills = first - values[..., width - 1 : -1] <= _REPEAT_MARGIN * errors
    return bool(xp.any(fills & (first - values[..., -1:] > errors)))
