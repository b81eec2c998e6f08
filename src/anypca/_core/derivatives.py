"""Derivatives of eigenpairs that stay finite when discarded eigenvalues tie.

A library's own `eigh` differentiates every pair, and divides by every gap. Only gaps
beside a kept value matter. So the pairs are found without gradients, and then put
through steps of perturbation theory whose value is exactly zero: the result is
unchanged, and each step makes one more order of its derivatives right.
"""

from .._backends import Array, ArraySpec
from .pca import Eigen
from .spectrum import leading, nonzero

_ORDER = 2


def differentiable(
    spec: ArraySpec, z: Array, eigen: Eigen, errors: Array, k: int
) -> Eigen:
    """Return the first k of all min(n, d) pairs of `z.mT @ z`, as functions of `z`."""
    xp, fixed = spec.xp, spec.detach(z)
    change = z - fixed
    values, vectors = leading(eigen, k)
    gaps = values[..., None] - eigen.values[..., None, :]
    deviations = xp.sqrt(eigen.values)
    blur = errors + 16 * spec.eps * deviations * deviations[..., :1]
    # Within a tie any basis will do, so no rotation inside it is followed.
    apart = xp.abs(gaps) > blur[..., :k, None] + blur[..., None, :]
    inverse_gaps = xp.where(apart, 1 / gaps, 0.0)
    inverse_values = xp.where(values > 0, 1 / nonzero(spec, values), values)[..., None]

    moved = vectors
    for _ in range(_ORDER):
        pull = (moved @ z.mT) @ change
        pull = pull + (moved @ change.mT) @ fixed
        growth = xp.sum(pull * vectors, axis=-1)
        pull = pull - growth[..., None] * moved
        along = pull @ eigen.vectors.mT
        moved = vectors + (along * inverse_gaps) @ eigen.vectors
        if z.shape[-2] < z.shape[-1]:  # wide data has a null space beyond those pairs
            moved = moved + (pull - along @ eigen.vectors) * inverse_values
    lengths = xp.linalg.vector_norm(moved, axis=-1, keepdims=True)
    return Eigen(values + growth, moved * (spec.detach(lengths) / lengths))
