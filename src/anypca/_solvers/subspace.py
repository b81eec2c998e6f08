"""Subspace iteration, which stops once its error is proved to be within `norm_tol`.

It serves `svd` with a `tol` when too many pairs are wanted for Lanczos to pay.

The proof: in the basis of the Ritz vectors and their complement, the matrix is
[[Θ, R], [Rᵀ, C]]. For any positive diagonal D, that is at most the block diagonal of Θ + D
and M = C + RᵀD⁻¹R. For any t, the sum of its k largest eigenvalues is at most kt plus the
excess of all its eigenvalues over t. The excess of an eigenvalue μ of M is at most
27μ⁴ / 256t³, and one product gives the sum of the μ⁴. So no start can spoil the result.
"""

from .._backends import HOST, Array, ArraySpec, noise
from .._core.eigen import Eigen, cholesky, eigenpairs, safe_divisor

_SEED = 0x5B_5BACE
# The basis has this many more vectors than are wanted, or this fraction more.
_SPARE, _SPARE_SHARE = 16, 1 / 8
# Beyond this many steps, or with a bound that is this many times too large, `eigh` is
# likely to be quicker.
_MOST_STEPS, _HOPELESS = 8, 4
# Adding this to the diagonal keeps the images far enough from dependent for Cholesky.
_RIDGE = 1e-5
# The proof costs as much as three steps, so it waits until a step gains only this fraction
# of what is allowed.
_SMALL_GAIN = 1 / 4


def width_for(k: int) -> int:
    return k + max(_SPARE, int(_SPARE_SHARE * k))


def leading(
    spec: ArraySpec, matrix: Array, k: int, tol: float, guess: Array | None
) -> Eigen | None:
    """Return pairs whose first k values sum to within `tol` of the most, or else None.

    The matrix has a trace of 1. `guess` has rows to start from.
    """
    float64, xp, size = spec.factorization, spec.xp, matrix.shape[-1]
    basis = noise(spec, _SEED, slice(0, width_for(k)), size)
    if guess is not None:
        known = min(k, guess.shape[0])
        basis = xp.concat([spec.asarray(guess)[:known, :], basis[known:, :]])
    before = 0.0
    for step in range(_MOST_STEPS):
        image = basis @ matrix
        held = float(xp.sum(image * basis))
        if step and held - before <= _SMALL_GAIN * tol * held:
            ritz = eigenpairs(float64, float64.asarray(image @ basis.mT))
            turn = spec.asarray(ritz.vectors)
            basis, image = turn @ basis, turn @ image
            excess = _shortfall(spec, matrix, basis, image, ritz.values, k, tol) / tol
            if excess <= 1:
                # A first step can leave the basis orthonormal only to about 1e-6.
                vectors = float64.asarray(basis)
                if spec.bits == 64 or step == 1:
                    vectors = _orthonormal(float64, vectors)
                return Eigen(values=ritz.values, vectors=vectors)
            if excess > _HOPELESS:
                return None
        before, basis = held, _orthonormal(spec, image + _RIDGE * basis)
        if basis is None:
            return None
    return None


def _orthonormal(spec: ArraySpec, rows: Array) -> Array | None:
    float64 = spec.factorization
    wide = float64.asarray(rows)
    if (factor := cholesky(float64, wide @ wide.mT)) is None:
        return None
    return spec.asarray(float64.xp.linalg.inv(factor) @ wide)


def _shortfall(
    spec: ArraySpec,
    matrix: Array,
    basis: Array,
    image: Array,
    values: Array,
    k: int,
    tol: float,
) -> float:
    """Bound how far the first k Ritz values fall short, relative to their sum."""
    np, xp, ritz = HOST.xp, spec.xp, HOST.asarray(values)
    kept, last = float(ritz[:k].sum()), float(ritz[k - 1])
    if last <= 0 or 1 - kept <= tol * kept:  # little is left to miss
        return (1 - kept) / max(kept, HOST.tiny)
    scaled = spec.asarray(values)[:, None] * basis
    residuals = image - scaled
    lifts = xp.linalg.vector_norm(residuals, axis=-1)  # the diagonal of D
    # M is the matrix plus `left.mT @ right` and its transpose.
    left = xp.concat([basis, residuals / safe_divisor(spec, lifts)[:, None]])
    half = left.mT @ xp.concat([scaled / 2 - image, residuals / 2])
    rest = (matrix + half + half.mT) / last
    square = xp.reshape(rest.mT @ rest, (-1,))
    fourth = float(square @ square)
    levels = last * 2.0 ** (np.arange(32) / 8)[:, None]  # values of t to try
    of_ritz = np.maximum(ritz + HOST.asarray(lifts) - levels, 0).sum(axis=-1)
    of_rest = 27 / 256 * fourth * last * (last / levels[:, 0]) ** 3
    most = min(1.0, float((k * levels[:, 0] + of_ritz + of_rest).min()))
    return (most - kept) / kept
