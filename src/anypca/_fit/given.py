"""Start from a covariance matrix in place of rows."""

import math
from typing import Any

from .._backends import (
    HOST,
    Array,
    NDArray,
    as_array,
    is_complex,
    library_of,
    memory,
    precision_of,
    spec_of,
)
from .._core.accuracy import PRODUCT_ERROR
from .._core.eigen import safe_divisor
from .._data.weights import RowCounts
from .._errors import check_enough, warn
from .._moments.moments import Moments
from .._options import amount
from .._solvers.costs import MATRIX_BYTES

# Correlations may be this many eps away from symmetric and from positive semi-definite.
_SLACK = 64
# Rounded or pairwise correlations can have negative eigenvalues. One that exceeds this
# fraction of the largest eigenvalue is an error as large as the leading components, which
# makes them meaningless.
_MOST_NEGATIVE = 0.1
# Each entry is assumed to have an error of this many eps of the matrix's own type. One of
# a half type was summed in float32, and so errs by only a few times its one rounding.
_ENTRY_ROUNDINGS, _HALF_MARGIN = 8, 4


def moments_from(matrix: Array, n_samples: Any, mean: Any, ddof: float) -> Moments:
    """Return the `Moments` for a covariance `matrix` whose divisor was n - ddof."""
    spec, shape = spec_of(matrix), tuple(matrix.shape)
    n = amount("n_samples", n_samples)
    error = max(
        _ENTRY_ROUNDINGS * spec.eps, _HALF_MARGIN * precision_of(matrix).of_mean
    )
    float64, xp = spec.factorization, spec.factorization.xp
    if len(shape) != 2 or not shape[0] == shape[1] > 0 or spec.is_sparse(matrix):
        raise ValueError(
            f"covariance must be a dense square matrix, got shape {shape}."
        )
    if is_complex(matrix):
        raise ValueError(
            "Complex data not supported by fit_covariance. Fit or stream the rows."
        )
    check_enough(math.ceil(n), n, ddof)
    size, remedy = MATRIX_BYTES * shape[0] ** 2, "Fit the rows, or use a larger device."
    memory.require(float64, size, "fit_covariance", remedy, eigh=shape[0])
    origin = float64.zeros(shape[0]) if mean is None else as_array(mean, "mean")
    matrix, origin = (float64.copy(library_of(x).detach(x)) for x in (matrix, origin))
    if tuple(origin.shape) != shape[:1]:
        raise ValueError(f"mean has shape {tuple(origin.shape)}, not {shape[:1]}.")
    if not (xp.all(xp.isfinite(matrix)) and xp.all(xp.isfinite(origin))):
        raise ValueError(
            "covariance and mean must be finite. Drop incomplete features."
        )
    # Check the correlations, so that each column is judged relative to its own scale.
    sizes = safe_divisor(float64, xp.abs(xp.linalg.diagonal(matrix))) ** 0.5
    unit, slack = matrix / sizes / sizes[:, None], _SLACK * spec.eps
    if (asymmetry := float(xp.max(xp.abs(unit - unit.T)))) > slack:
        raise ValueError(
            "covariance is not symmetric: mirrored correlations differ by "
            f"{asymmetry:.2g}. Fill in both triangles."
        )
    _check_definite(
        HOST.asarray(xp.linalg.eigvalsh(unit)),
        slack,
        error,
        has_negative_variance=bool(xp.any(xp.linalg.diagonal(matrix) < 0)),
    )
    matrix = (matrix / 2 + matrix.T / 2) * ((n - ddof) / n)
    return Moments(
        counts=RowCounts(weight=n, nonzero=math.ceil(n), effective=math.ceil(n)),
        origin=origin,
        offset=0 * origin,
        covariance=matrix,
        eps=max(HOST.eps, error / PRODUCT_ERROR),
    )


def _check_definite(
    values: NDArray, slack: float, error: float, *, has_negative_variance: bool
) -> None:
    """Warn of negative eigenvalues of the correlations, or refuse those that are large."""
    least, most = values.min(), values.max()
    if least >= -max(slack * max(1.0, most), error):
        return
    cause = (
        "covariance is not positive semi-definite: as correlations it has the "
        f"eigenvalue {least:.2g}."
    )
    remedy = "Use more digits, or estimate all entries from the same rows."
    if has_negative_variance or least < -_MOST_NEGATIVE * most:
        raise ValueError(f"{cause} {remedy}")
    warn(
        f"{cause} Its negative eigenvalues are set to zero, and components whose "
        f"variance is about that small are unreliable. {remedy}"
    )
