"""Start from a covariance matrix in place of rows."""

import math
from typing import Any

from .._backends import HOST, Array, as_array, library_of, spec_of
from .._core.accuracy import PRODUCT_ERROR
from .._core.eigen import safe_divisor
from .._core.moments import Moments, RowCounts
from .._errors import check_enough
from .._options import amount

# Correlations may be this many roundings from symmetric and from positive semi-definite.
_SLACK = 64
# An entry is taken to be off by this many roundings of the matrix's own type.
_ENTRY_ROUNDINGS = 8


def moments_from(matrix: Array, n_samples: Any, mean: Any, ddof: float) -> Moments:
    """Return the moments of rows whose covariance, divided by n - ddof, is this."""
    spec, shape = spec_of(matrix), tuple(matrix.shape)
    n = amount("n_samples", n_samples)
    float64, xp = spec.factorization, spec.factorization.xp
    if len(shape) != 2 or not shape[0] == shape[1] > 0 or spec.is_sparse(matrix):
        raise ValueError(
            f"covariance must be a dense square matrix, got shape {shape}."
        )
    check_enough(math.ceil(n), n, ddof)
    origin = float64.zeros(shape[0]) if mean is None else as_array(mean, "mean")
    matrix, origin = (float64.copy(library_of(x).detach(x)) for x in (matrix, origin))
    if tuple(origin.shape) != shape[:1]:
        raise ValueError(f"mean has shape {tuple(origin.shape)}, not {shape[:1]}.")
    if not (xp.all(xp.isfinite(matrix)) and xp.all(xp.isfinite(origin))):
        raise ValueError(
            "covariance and mean must be finite. Drop incomplete features."
        )
    # As correlations, small columns are judged beside their own size.
    sizes = safe_divisor(float64, xp.abs(xp.linalg.diagonal(matrix))) ** 0.5
    unit, slack = matrix / sizes / sizes[:, None], _SLACK * spec.eps
    if (asymmetry := float(xp.max(xp.abs(unit - unit.T)))) > slack:
        raise ValueError(
            "covariance is not symmetric: mirrored correlations differ by "
            f"{asymmetry:.2g}. Fill in both triangles."
        )
    values = HOST.asarray(xp.linalg.eigvalsh(unit))
    if values.min() < -slack * max(1.0, values.max()):
        raise ValueError(
            "covariance is not positive semi-definite: as correlations it has the "
            f"eigenvalue {values.min():.2g}. Use more digits, or estimate all entries from "
            "the same rows."
        )
    matrix = (matrix / 2 + matrix.T / 2) * ((n - ddof) / n)
    return Moments(
        counts=RowCounts(weight=n, nonzero=math.ceil(n), effective=math.ceil(n)),
        origin=origin,
        offset=0 * origin,
        covariance=matrix,
        eps=max(HOST.eps, spec.eps * _ENTRY_ROUNDINGS / PRODUCT_ERROR),
    )
