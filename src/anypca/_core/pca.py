"""PCA: centre, covariance, `eigh`, sort, project. Every fit and transform runs these."""

from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, Buffer


class Centring(NamedTuple):
    """The map (x - shift - shift_lo) * inv_scale; the last two may be left out."""

    shift: Array
    shift_lo: Array | None = None  # what rounding took from the shift
    inv_scale: Array | None = None


class Eigen(NamedTuple):
    values: Array  # (..., k), falling
    vectors: Array  # (..., k, d)


def centre(
    spec: ArraySpec, x: Array, by: Centring, buffer: Buffer | None = None
) -> Array:
    z = spec.subtract(x, by.shift[..., None, :], buffer)
    if by.shift_lo is not None:
        z -= by.shift_lo[..., None, :]
    if by.inv_scale is not None:
        z *= by.inv_scale[..., None, :]
    return z


def covariance(scatter: Array, mean: Array, weight: float) -> Array:
    """Turn `z.mT @ z` into the covariance, given the small mean that `z` still has."""
    scatter /= weight
    scatter -= mean[..., :, None] * mean[..., None, :]
    return scatter


def eigenpairs(spec: ArraySpec, matrix: Array) -> Eigen:
    values, vectors = spec.eigh(matrix)
    order = spec.xp.argsort(-values, axis=-1, stable=True)  # the standard promises none
    values = spec.take_rows(values[..., None], order)[..., 0]
    return Eigen(values, spec.take_rows(vectors.mT, order))


def project(
    library: Any, z: Array, matrix: Array, bias: Array, out: Array = None
) -> Array:
    """Return `z @ matrix + bias`; the matrix is the components, scaled and whitened."""
    return library.addmm(z, matrix, bias, out)
