"""Start from a covariance matrix in place of rows."""

import math
from typing import Any

from .._backends import HOST, Array, as_array, library_of, spec_of
from .._core.moments import Moments
from .._core.spectrum import nonzero
from .._errors import check_enough
from .._options import amount


def moments_from(matrix: Array, n_samples: Any, mean: Any, ddof: float) -> Moments:
    """Return the moments of rows whose covariance, divided by n - ddof, is this."""
    spec, shape = spec_of(matrix), tuple(matrix.shape)
    n = amount("n_samples", n_samples)
    wide, xp = spec.factorization, spec.factorization.xp
    if len(shape) != 2 or not shape[0] == shape[1] > 0 or spec.is_sparse(matrix):
        raise ValueError(
            f"covariance must be a dense square matrix, got shape {shape}."
        )
    check_enough(math.ceil(n), n, ddof)
    origin = wide.zeros(shape[0]) if mean is None else as_array(mean, "mean")
    matrix, origin = (wide.copy(library_of(x).detach(x)) for x in (matrix, origin))
    if tuple(origin.shape) != shape[:1]:
        raise ValueError(f"mean has shape {tuple(origin.shape)}, not {shape[:1]}.")
    if not (xp.all(xp.isfinite(matrix)) and xp.all(xp.isfinite(origin))):
        raise ValueError("covariance and mean must be finite. Drop features with gaps.")
    # As correlations, small columns are judged beside their own size.
    sizes = nonzero(wide, xp.abs(xp.linalg.diagonal(matrix))) ** 0.5
    unit, slack = matrix / sizes / sizes[:, None], 64 * spec.eps
    if (gap := float(xp.max(xp.abs(unit - unit.T)))) > slack:
        raise ValueError(
            f"covariance is not symmetric: mirrored correlations differ by {gap:.2g}. "
            "Fill in both triangles."
        )
    values = HOST.asarray(xp.linalg.eigvalsh(unit))
    if values.min() < -slack * max(1.0, values.max()):
        raise ValueError(
            "covariance is not positive semi-definite: as correlations it has the "
            f"eigenvalue {values.min():.2g}. Use more digits, or estimate all entries from "
            "the same rows."
        )
    matrix = (matrix / 2 + matrix.T / 2) * ((n - ddof) / n)
    return Moments(n, math.ceil(n), origin, 0 * origin, matrix, HOST.eps)
