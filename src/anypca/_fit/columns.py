"""Solve without the columns that have no weight, if they are most of the columns."""

from dataclasses import dataclass, replace

from .._backends import HOST, NDArray
from .._data import DataMatrix
from .._moments.passes import Measured, moments_of
from .._options import Options
from .plan import Data
from .solve import Solution

# Picking more than this fraction of the columns out of each block would save too little.
_MOST_SHARE = 1 / 2


@dataclass(frozen=True, kw_only=True)
class InUse:
    at: NDArray  # the positions of the columns that have a weight
    rows: DataMatrix  # those columns
    options: Options  # for them
    measured: Measured  # the means and variances of all columns


def in_use(data: Data, options: Options) -> InUse | None:
    if options.feature_weight is None or not isinstance(data, DataMatrix):
        return None
    if not 0 < options.dimension(data.d) <= _MOST_SHARE * data.d:
        return None
    at = HOST.true_indices(options.feature_roots(data.d))
    if (rows := data.columns(at)) is None or not data.weights.counts.nonzero:
        return None
    return InUse(
        at=at,
        rows=rows,
        options=replace(
            options, feature_weight=tuple(filter(None, options.feature_weight))
        ),
        measured=Measured(moments=moments_of(data, covariance=False), rows=data),
    )


def in_all_columns(few: InUse, solution: Solution) -> Solution:
    """Give the vectors zeros in the columns that were left out."""
    moments, narrow = few.measured.moments, solution.spectrum.vectors
    float64 = moments.spec
    vectors = float64.zeros(narrow.shape[0], moments.d)
    vectors[:, float64.xp.asarray(few.at, device=float64.device)] = narrow
    return replace(solution, spectrum=replace(solution.spectrum, vectors=vectors))
