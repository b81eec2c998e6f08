"""Fit rows with missing values: exactly if no column in use has any, or else by EM."""

import math
from dataclasses import replace
from functools import partial

from ..._backends import HOST, ArraySpec, NDArray, memory
from ..._data import DataMatrix
from ..._data.filled import filled_with
from ..._errors import MissingValuesError
from ..._model.model import Model
from ..._moments.scaling import column_scaling
from ..._options import Options
from ..._solvers.costs import MATRIX_BYTES
from .. import pipeline
from ..plan import in_pieces_or_whole
from . import doubts, em, regression
from .columns import Columns, observed_columns
from .gaussian import Frame
from .maximisation import Job

np = HOST.xp

# The expected covariance of up to this many features is formed, however few the rows.
_NARROW = 512
# Regression steps go first if at least the fraction `_MANY_MISSING` of the values is
# missing, and there are at least `_FEATURES_EACH` features for each component.
_MANY_MISSING, _FEATURES_EACH = 0.01, 4
# If regression steps do not fit in memory, an EM step may take up to `_MOST_WORK`
# multiplications. With Lanczos on an operator, a step costs about as much as it would on a
# matrix of `_OPERATOR_WIDTH` features.
_MOST_WORK, _OPERATOR_WIDTH = 2**36, 1000
# Rows needed beyond the number of components: one for the mean, and one for the noise.
_SPARE_ROWS = 2


def fit(data: DataMatrix, options: Options, output: ArraySpec) -> Model:
    try:
        return _exact(data, options, output)
    except MissingValuesError:
        columns = observed_columns(data)
    absent = columns.observed == 0
    if absent.all():
        raise ValueError("X has no observed value. Check its mask or fill value.")
    if absent.any():
        weights = np.where(absent, 0.0, options.feature_weight or 1.0)
        options = replace(options, feature_weight=tuple(weights.tolist()))

    scaling = column_scaling(columns.moments(), options, output.eps)
    used = options.feature_roots(data.d) > 0
    # A constant column then becomes zero, whatever is missing from it.
    if options.standardize:
        used &= scaling.varies > 0
    if columns.missing[used].any() and scaling.variances.any():
        options = replace(options, n_components=_count(options, data.d, columns.n_rows))
        model = _by_em(data, options, output, columns, used)
    else:
        model = _exact(_at_means(data, columns), options, output)
    return replace(model, absent=output.copy(absent * 1.0)) if absent.any() else model


def _exact(
    data: DataMatrix,
    options: Options,
    output: ArraySpec,
    store_in: ArraySpec | None = None,
) -> Model:
    data = in_pieces_or_whole(data, options)
    return pipeline.fit(data, options, output, store_in=store_in).model


def _at_means(data: DataMatrix, columns: Columns) -> DataMatrix:
    return data.prepared(partial(filled_with, columns.means))


def _by_em(
    data: DataMatrix,
    options: Options,
    output: ArraySpec,
    columns: Columns,
    used: NDArray,
) -> Model:
    float64, sums = data.spec.factorization, data.spec.accumulation
    regress_first = _regression_pays(float64, options, columns, used)
    doubts.warn_of_rare_columns(data, options, columns, used)
    is_tall = data.d <= min(max(columns.n_rows, _NARROW), float64.hardware.largest_eigh)

    def run(*, center: bool) -> em.Outcome:
        own = replace(options, center=center)
        start = _start(data, own, output, columns)
        frame = Frame(
            shift=float64.asarray(sums.asarray(columns.means)),
            used=float64.asarray(used),
            unit=math.sqrt(start.total) or 1.0,
            bits=sums.bits,
        )
        job = Job(
            data=data,
            options=own,
            output=output,
            frame=frame,
            columns=columns,
            as_matrix=is_tall and memory.fits(float64, 2 * MATRIX_BYTES * data.d**2),
            regress_first=regress_first,
            leaves_mean_in=center and not options.center,
        )
        return em.run(job, start)

    outcome = run(center=options.center)
    # A Gaussian with no mean cannot predict a column that is far from zero, such as a year.
    if not options.center and doubts.may_need_mean(columns, outcome.expected).any():
        centred = run(center=True)
        if len(wild := doubts.need_mean(columns, outcome.expected, centred.expected)):
            doubts.warn_of_needed_mean(data, wild)
            outcome = centred
    return em.model_of(outcome)


def _start(
    data: DataMatrix, options: Options, output: ArraySpec, columns: Columns
) -> Model:
    """Fit with each missing value at its column's mean, which also runs all the checks."""
    float64 = data.spec.factorization
    start = _exact(_at_means(data, columns), replace(options, tol=0.0), output, float64)
    # Filling with means shrinks the columns' scales, so a centred fit uses the scales of
    # the observed values.
    scale = column_scaling(columns.moments(), options, output.eps).scale
    if scale is not None and options.center:
        return replace(start, scale=float64.asarray(scale))
    return start


def _count(options: Options, width: int, n_rows: int) -> int:
    """Return how many components EM is to find, or raise if it cannot find them."""
    asked, d = options.n_components, options.dimension(width)
    most = min(d, n_rows - _SPARE_ROWS)
    if d < 2 or most < 1:
        raise ValueError(
            f"With missing values, a fit needs at least {_SPARE_ROWS + 1} samples of 2 "
            f"features, got {n_rows:,} of {d:,}. Drop the incomplete rows, or fill them."
        )
    if not isinstance(asked, int | None):
        raise ValueError(
            f"With missing values, n_components={asked!r} is not supported: EM needs the "
            "number of components before it starts. Pass an integer of at most "
            f"{most:,}."
        )
    if (asked or d) > n_rows - _SPARE_ROWS:
        meaning = "" if asked else f" means all {d:,} components, which"
        raise ValueError(
            f"With missing values, n_components={asked!r}{meaning} cannot be estimated "
            f"from {n_rows:,} samples of {d:,} features. Pass an integer well below the "
            "number of samples."
        )
    return asked or d


def _regression_pays(
    float64: ArraySpec, options: Options, columns: Columns, used: NDArray
) -> bool:
    """Say whether regression steps should go first. Refuse work that is too large."""
    k, d = int(options.n_components or 0), len(used)
    share = float(columns.missing[used].mean()) / columns.weight
    if memory.fits(float64, size := regression.BYTES_PER_PAIR * d * min(k + 1, d) ** 2):
        return share >= _MANY_MISSING and _FEATURES_EACH * k <= d
    with_gaps = columns.n_rows * min(1.0, share * d)
    if with_gaps * k * d * min(d, _OPERATOR_WIDTH) > _MOST_WORK:
        task = f"With so many missing values, EM for {k} components"
        memory.require(float64, size, task, "Ask for fewer.")
    return False
