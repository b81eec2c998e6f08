"""Block Lanczos with thick restarts, for one operator or a stack of them.

The basis is fully reorthogonalised, and each new block's products with the whole basis go
into the projected matrix. A restart then needs no special case.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .._backends import HOST, RUN, Array, ArraySpec, noise, sums
from .._core.eigen import Eigen, eigenpairs, safe_divisor
from .costs import basis_limit, eigh_cost

# Keeps the random start different from data that a user draws with the same seed.
_SEED_OFFSET = 0x1A2C_205
# At most this many pairs are returned past the needed ones, to show the gap after them.
_SPARE_PAIRS = 32
# A step rarely shrinks the residuals by more than this factor.
_BEST_GAIN = 20
# Orthonormalising takes two or three rounds; this many means a breakdown.
_MOST_ROUNDS = 12
# Values that differ by at most this many times their error may be one repeated eigenvalue,
# unless they differ by more than both `tol` and the fraction `_NEAR`.
_REPEAT_MARGIN, _NEAR = 100, 1e-3


@dataclass(frozen=True, kw_only=True)
class Search:
    """A positive semi-definite operator of trace at most 1, and what to find in it."""

    apply: Callable[[Array], Array]  # applies the operator to each row of a block
    spec: ArraySpec
    shape: tuple[int, ...]  # (*stack, size)
    # The number of pairs needed, given the values so far; 0 means give up.
    needed: Callable[[Array], int]
    tol: float  # on each residual, relative to its value
    width: int
    first_check: int  # products before the first check of the residuals
    cost: float  # the cost of one product, which sets how often residuals are checked
    budget: int  # products before giving up
    seed: int = 0
    start: Array | None = None  # rows of unit length, in place of random ones
    # After this many products, accurate eigenvalues are enough, even if the vectors are
    # less accurate.
    enough: int | None = None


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
    # Dividing by 4 makes `_next_block` orthonormalise the first block a second time, as it
    # does for a block that has shrunk by cancellation.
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
            # Convergence speeds up, so the budget is doubled once the residuals are below
            # `sqrt(tol)`.
            halfway = k < held and excess**2 * search.tol < 1
            if spent >= search.budget * (1 + halfway):
                return None
            # Each check costs an `eigh`, so skip the checks that could not yet succeed.
            steps = int(math.log(max(1.0, excess), _BEST_GAIN))
            due = spent + max(steps * width, int(eigh_cost(held) / search.cost / 2))
            due = spent if search.enough else due
        block = _next_block(spec, residual[..., : min(width, room), :], basis, fresh)
        del residual
        if crowded and held >= basis_limit(k, search.width) and room > width:
            # Restart, keeping some spare vectors.
            kept = ritz.leading(k + (held - k) // 3)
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
    """Orthonormalise `block`, also against `basis`. Return None at a breakdown."""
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
        # There was little cancellation, so one round is enough.
        if float(xp.min(squares)) > 0.5:
            return block
        if xp.any(squares < floor):
            # The block has lost rank. Add tiny noise, which grows into new directions.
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
    """Say whether an eigenvalue repeats `width` times, and so may have hidden copies.

    Block Lanczos finds at most as many copies of an eigenvalue as its block has vectors.
    """
    width, k, xp = search.width, values.shape[-1], HOST.xp
    if k <= width:
        return False
    first, tol = values[..., : k - width], search.tol
    rounding = 4 * search.spec.eps * values[..., :1]
    # With the whole margin, a loose `tol` would make any values look repeated.
    near = (
        min(_REPEAT_MARGIN * tol, max(tol, _NEAR)) * first + _REPEAT_MARGIN * rounding
    )
    fills = first - values[..., width - 1 : -1] <= near
    return bool(xp.any(fills & (first - values[..., -1:] > tol * first + rounding)))
