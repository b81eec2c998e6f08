"""Random numbers, which the standard lacks. No global state is read."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from .library import Array
from .spec import ArraySpec

# Seeding a generator takes longer than drawing this many numbers, so draws up to this size
# are cached.
_KEPT_ENTRIES = 2**14


def noise(spec: ArraySpec, seed: int, rows: slice, columns: int) -> Array:
    """Return some rows of an endless random matrix, the same in every library.

    Each row has a length of about 1.
    """
    count = rows.stop - rows.start
    if count * columns <= _KEPT_ENTRIES:
        return spec.copy(_kept_uniform(seed, rows.start, count, columns))
    return spec.asarray(_uniform(seed, rows.start, count, columns))


def _uniform(seed: int, first: int, count: int, columns: int) -> Array:
    bits = np.random.PCG64(seed).advance(first * columns)
    reach = math.sqrt(3 / columns)
    return np.random.Generator(bits).uniform(-reach, reach, (count, columns))


_kept_uniform = lru_cache(maxsize=16)(_uniform)


def wishart_roots(seed: int, count: int, rows: int, columns: int) -> Iterator[Array]:
    """Yield stacks of matrices R, where RᵀR is distributed as XᵀX.

    X is a `rows` × `columns` matrix of standard normal values.
    """
    rng, size = np.random.default_rng([seed, 0x40B2]), min(rows, columns)
    at, step = np.arange(size), max(1, 2**16 // (size * columns))
    for done in range(0, count, step):
        roots = np.empty((min(step, count - done), size, columns))
        for root in roots:  # Bartlett's decomposition
            rng.standard_normal(out=root)
            root[at, at] = rng.chisquare(rows - at) ** 0.5
        yield np.triu(roots)
