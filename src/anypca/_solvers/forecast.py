"""Forecast a whole spectrum from a few products. This guides the plan, not the results."""

from collections.abc import Callable

from .._backends import HOST, Array, ArraySpec, NDArray, noise
from .._core.eigen import Eigen, eigenpairs, orthonormal

np = HOST.xp

_SEED = 0xF02E_CA57
# The last quarter of a block's estimates are far below the true eigenvalues.
_TRUSTED_SHARE = 3 / 4
# The steepest power law that is tried, and how often the range of powers is halved.
_STEEPEST, _HALVINGS = 16.0, 10


def rough_eigenpairs(
    spec: ArraySpec,
    times: Callable[[Array], Array],
    size: int,
    width: int,
    *,
    steps: int,
) -> Eigen:
    """Approximate the leading eigenpairs of the operator that `times` applies to rows.

    This makes `steps` power iterations on a seeded random block of `width` vectors.
    """
    float64 = spec.factorization
    block = noise(float64, _SEED, slice(0, min(width, size)), size)
    for _ in range(steps):
        block = orthonormal(float64, float64.asarray(times(spec.asarray(block))))
    image = float64.asarray(times(spec.asarray(block)))
    ritz = eigenpairs(float64, image @ block.mT)
    return Eigen(values=ritz.values, vectors=ritz.vectors @ block)


def forecast(leading: NDArray, total: float, size: int) -> NDArray:
    """Extend rough leading values with a power law, so that all values sum to `total`."""
    leading = leading.clip(0.0, None)
    if len(leading) >= size:
        return leading[:size]
    known = leading[: int(_TRUSTED_SHARE * len(leading))]
    rest, ranks = total - known.sum(), np.arange(len(known) + 1, size + 1) / len(known)
    low, high = 0.0, _STEEPEST
    for _ in range(_HALVINGS):
        power = (low + high) / 2
        tail = known[-1] * ranks**-power
        low, high = (power, high) if tail.sum() > rest else (low, power)
    values: NDArray = np.concat([known, tail])
    return values
