"""Find the factors of an expected covariance, and how many there are.

Once each column is divided by its noise's standard deviation, the model is probabilistic
PCA. A factor is then an eigenvalue that stands above what noise alone would give.
"""

from ..._backends import HOST, Array, ArraySpec, NDArray, noise
from ..._core.eigen import Eigen, eigenpairs, orthonormal, safe_divisor
from .expectation import Expectation
from .gaussian import Gaussian, gaussian_of

# With this many rows for each column, a regression on all the others estimates a column's
# noise.
_ROWS_EACH = 2
# The largest eigenvalue of pure noise may pass its limit by about this factor.
_MARGIN = 1.05
# A first guess leaves each column some noise, as EM is slow to raise one that is too low.
_MOST_EXPLAINED = 0.9
# Without a matrix, a search has this many vectors to spare, and takes this many products.
_SPARE, _PRODUCTS, _SEED = 8, 4, 0xFAC7_025


def analysed(expected: Expectation, n: float, most: int, *, is_first: bool) -> Gaussian:
    """Return a model of n rows with up to `most` factors, and no fewer than before."""
    before, moments = expected.gaussian, expected.moments
    float64, frame, used = before.spec, before.frame, before.frame.used
    xp, d = float64.xp, int(float64.xp.sum(used))
    is_tall = n >= _ROWS_EACH * d and not moments.is_diagonal
    variances, noises = expected.variances(), before.noises
    if moments.is_diagonal:
        eigen = _leading(expected, min(most + _SPARE, moments.d))
    else:
        units = used / frame.deviations
        matrix = moments.covariance * units * units[:, None]
        # An exact relation would leave no noise to measure the columns by.
        least = frame.least_noise * used
        matrix, variances = matrix + least * float64.eye(moments.d), variances + least
        if is_tall:
            noises = _unexplained(float64, matrix, frame.least_noise, used)
        eigen = eigenpairs(float64, matrix * noises**-0.5 * noises[:, None] ** -0.5)
    values, total = HOST.asarray(eigen.values), float(xp.sum(variances / noises))
    rests = _rests(values, total, d, moments.is_diagonal)[: most + 1]
    seen = 1 - float(xp.sum(expected.missing)) / d
    is_clear = _stand_out(values, rests, n, d, seen)
    # An exact relation shows only at the end, where few rows would leave a gap by chance.
    found = HOST.true_indices(is_clear if is_tall else is_clear.cumprod())
    q = max(int(found.max(initial=-1)) + 1, before.q)
    excess = xp.maximum(eigen.values[:q] - float(rests[min(q, len(rests) - 1)]), 0.0)
    loadings = eigen.vectors[:q, :].mT * excess**0.5 * noises[:, None] ** 0.5
    if is_first:  # filling with means has shrunk each loading by its observed share
        explained = safe_divisor(float64, xp.sum(loadings * loadings, axis=1))
        room = xp.maximum((_MOST_EXPLAINED * variances / explained) ** 0.5, 1.0)
        growth = xp.minimum(1 / safe_divisor(float64, 1 - expected.missing), room)
        loadings = loadings * growth[:, None]
    left = variances - xp.sum(loadings * loadings, axis=1)
    return gaussian_of(frame, loadings, expected.offset(), left)


def count_factors(values: NDArray, n: float, d: int) -> int:
    """Count the factors of n complete rows, from their correlations' eigenvalues."""
    rests = _rests(HOST.xp.append(values, 0.0), d, d, is_partial=True)
    return int(_stand_out(values, rests, n, d, seen=1.0).cumprod().sum())


def _unexplained(float64: ArraySpec, matrix: Array, least: float, used: Array) -> Array:
    """Return the variance that all the other columns leave in each (Guttman, 1953)."""
    xp, eigen = float64.xp, eigenpairs(float64, matrix)
    precisions = (1 / xp.maximum(eigen.values, least)) @ eigen.vectors**2
    return xp.where(used > 0, 1 / precisions, 1.0)


def _leading(expected: Expectation, width: int) -> Eigen:
    """Take a few power steps from the last loadings. Later steps of EM go on from there."""
    before = expected.gaussian
    float64, frame = before.spec, before.frame
    scale = frame.used / before.noises**0.5
    block = noise(float64, _SEED, slice(0, width), scale.shape[0])
    known = before.loadings.mT * scale
    image = float64.xp.concat(
        [known + float64.eps * block[: before.q, :], block[before.q :, :]]
    )
    gains = scale / frame.deviations
    for _ in range(_PRODUCTS):
        block = orthonormal(float64, image * frame.used)
        image = expected.times(block * gains) * gains
    ritz = eigenpairs(float64, image @ block.mT)
    return Eigen(values=ritz.values, vectors=ritz.vectors @ block)


def _rests(values: NDArray, total: float, d: int, is_partial: bool) -> NDArray:
    """Return for each count of factors the mean of the other eigenvalues."""
    np, count = HOST.xp, max(1, min(len(values), d))
    not_found = max(0.0, total - values.sum()) if is_partial else 0.0
    sums = np.cumsum(values[count - 1 :: -1])[::-1] + not_found
    means: NDArray = np.maximum(sums, 0.0) / np.maximum(d - np.arange(count), 1)
    return means


def _stand_out(
    values: NDArray, rests: NDArray, n: float, d: int, seen: float
) -> NDArray:
    """Say which values pass the edge that Marchenko and Pastur's law gives those left.

    Only the share of the values that is `seen` adds sampling error to the covariance.
    """
    np, q = HOST.xp, HOST.xp.arange(len(rests) - 1)
    edges = 1 - seen + seen * (1 + np.sqrt((d - q) / np.maximum(n - 1 - q, 1))) ** 2
    is_clear: NDArray = values[q] > _MARGIN * edges * rests[q]
    return is_clear
