"""`eigh` of a stack, where the library batches only small matrices.

Block Jacobi: columns are cut into blocks, which meet in pairs as in a round-robin
tournament. Every pair of every matrix is diagonalised in one batched call, so the number
of calls does not grow with the stack.
"""

import math

from .portable import Array, ArraySpec

_MOST_SWEEPS = 40


def jacobi_eigh(spec: ArraySpec, matrix: Array, limit: int) -> tuple[Array, Array]:
    """Decompose positive semi-definite matrices by `eigh`s no larger than `limit`."""
    xp, (count, size, _) = spec.xp, matrix.shape
    pairs = math.ceil(size / limit)
    half = math.ceil(size / pairs / 2)
    padded = 2 * half * pairs
    unit = xp.max(xp.linalg.diagonal(matrix), axis=-1)[:, None, None] + spec.tiny
    a = spec.zeros(count, 1, 1) - spec.eye(padded)  # the padding's values come last
    # Lanczos's matrix is symmetric only to rounding, and the rest could never converge.
    a[:, :size, :size] = (matrix + matrix.mT) / (2 * unit)
    vectors = spec.zeros(count, 1, 1) + spec.eye(padded)
    order = _next_round(spec, pairs, half)
    allowed = 16 * spec.eps * xp.linalg.matrix_norm(a[:, :size, :size])

    def turned(rotation: Array, x: Array) -> Array:
        rows = rotation.mT @ xp.reshape(x, (count, pairs, 2 * half, padded))
        return xp.reshape(rows, x.shape)[:, order]

    for _ in range(_MOST_SWEEPS):
        for _ in range(2 * pairs - 1):
            tiles = xp.reshape(a, (count, pairs, 2 * half, pairs, 2 * half))
            tiles = xp.linalg.diagonal(xp.moveaxis(tiles, (1, 3), (3, 4)))
            tiles = xp.moveaxis(tiles, 3, 1)
            # Each value goes to the diagonal entry of its rank, or columns would wander.
            ranks = xp.argsort(xp.argsort(xp.linalg.diagonal(tiles), axis=-1), axis=-1)
            rotation = spec.take_rows(xp.linalg.eigh(tiles)[1].mT, ranks).mT
            a = turned(rotation, turned(rotation, a).mT)
            vectors = turned(rotation, vectors)
        if xp.all(xp.linalg.matrix_norm(a * (1 - spec.eye(padded))) <= allowed):
            real = xp.argsort(xp.linalg.diagonal(a), axis=-1)[:, padded - size :]
            v = xp.take_along_axis(vectors[..., :size], real[..., None], axis=1)
            # A Newton-Schulz step and Rayleigh quotients shed the rounds' rounding.
            v = 1.5 * v - 0.5 * (v @ v.mT) @ v
            return xp.sum((v @ matrix) * v, axis=-1), v.mT
    values, vectors = xp.linalg.eigh(matrix)
    return values, vectors


def _next_round(spec: ArraySpec, pairs: int, half: int) -> Array:
    """Return the order of rows that moves every block but the first to its next seat."""
    ring = [*range(2, 2 * pairs, 2), *range(2 * pairs - 1, 0, -2)]
    source = dict(zip(ring, ring[-1:] + ring[:-1], strict=True)) | {0: 0}
    rows = [source[seat] * half + i for seat in range(2 * pairs) for i in range(half)]
    return spec.xp.asarray(rows, device=spec.device)
