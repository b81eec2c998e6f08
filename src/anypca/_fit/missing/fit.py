"""Fit rows with missing values: the ordinary fit of the moments that EM expects."""

from dataclasses import replace
from functools import partial

from ..._backends import HOST, ArraySpec, NDArray, memory
from ..._core.accuracy import PROMISES
from ..._core.eigen import safe_divisor
from ..._data import DataMatrix
from ..._errors import MissingValuesError, check_enough, out_of_range, warn
from ..._model.model import Model
from ..._moments.moments import Moments
from ..._moments.passes import Measured
from ..._moments.scaling import column_scaling
from ..._options import Options
from ..._solvers.costs import MATRIX_BYTES
from .. import pipeline
from ..finish import Fit
from ..plan import MatrixNeeded, in_pieces_or_whole, known_count
from . import em
from .columns import Columns, observed_columns
from .expectation import Expectation, expectation, of_complete_rows
from .expected_rows import with_values
from .gaussian import Frame, packed

np = HOST.xp

# The expected covariance of up to this many features is formed, however few the rows.
_NARROW = 512
# The least noise of a column, as a share of its variance, keyed by the bits of the sums.
_LEAST_NOISE = {32: 1e-5, 64: 1e-10}
# Warn if rounding error may have moved a variance by more than this fraction.
_DOUBTFUL = 0.05
# Do not warn of a variance below this fraction of the first, as any null variance could be
# that large.
_ONLY_ROUNDING = 2e-13
_MOST_NAMED = 5


def fit(data: DataMatrix, options: Options, output: ArraySpec) -> Model:
    try:
        return _exact(data, options, output)
    except MissingValuesError:
        columns = observed_columns(data)
    absent = columns.n_observed == 0
    if absent.all():
        raise ValueError("X has no observed value. Check its mask or fill value.")
    if absent.any():
        weights = np.where(absent, 0.0, options.feature_weight or 1.0)
        options = replace(options, feature_weight=tuple(weights.tolist()))
    check_enough(columns.counts.nonzero, columns.counts.weight, options.ddof)

    # A constant column is filled with its value, and says nothing of the others.
    used = (options.feature_roots(data.d) > 0) & columns.varies
    if options.standardize:
        _check_squares(columns, data.spec.accumulation)
        used &= column_scaling(columns.moments(), options, output.eps).varies > 0
    if columns.missing[used].any():
        model = _by_em(data, options, output, columns, used)
    else:
        filled = data.prepared(partial(with_values, columns.means))
        model = _exact(filled, options, output)
    _warn_of_rare_columns(model, columns, options.feature_roots(data.d) > 0)
    return replace(model, absent=output.copy(absent * 1.0)) if absent.any() else model


def _check_squares(columns: Columns, sums: ArraySpec) -> None:
    """Refuse a column that looks constant because its squares have underflowed."""
    is_tiny = (columns.means != 0) & (abs(columns.means) < sums.tiny**0.5)
    if (is_tiny & (columns.variances < sums.tiny)).any():
        raise out_of_range("The variances", f"float{sums.bits}")


def _exact(data: DataMatrix, options: Options, output: ArraySpec) -> Model:
    return pipeline.fit(in_pieces_or_whole(data, options), options, output).model


def _by_em(
    data: DataMatrix,
    options: Options,
    output: ArraySpec,
    columns: Columns,
    used: NDArray,
) -> Model:
    float64, sums = data.spec.factorization, data.spec.accumulation
    k = known_count(options, columns.counts, data.d)
    if options.n_components is None:  # the fills' uncertainty would add more
        options = replace(options, n_components=k, max_components=None)
    frame = Frame(
        shift=float64.asarray(sums.asarray(columns.means)),
        deviations=float64.asarray(safe_divisor(HOST, columns.variances * used) ** 0.5),
        used=float64.asarray(used),
        least_noise=_LEAST_NOISE[sums.bits],
    )
    is_tall = data.d <= max(0 if data.is_sparse else columns.counts.nonzero, _NARROW)
    as_matrix = is_tall and memory.fits(float64, _matrix_bytes(data.d), eigh=data.d)
    job = em.Job(
        data=data,
        frame=frame,
        columns=columns,
        as_matrix=as_matrix,
        tol=options.tol,
        k=k or 0,
    )
    if options.needs_all:
        _require_matrix(data)
    expected, steps = em.run(job)
    try:
        found = _of_moments(expected, job, options, output)
    except MatrixNeeded:
        _require_matrix(data)
        complete = of_complete_rows(data, frame, covariance=True)
        expected = expectation(data, expected.gaussian, complete, covariance=True)
        found = _of_moments(expected, job, options, output)
    _warn_of_rounding(found, output.bits)
    model = found.model
    most = known_count(replace(options, n_components=None), columns.counts, data.d)
    if most and model.k > most:  # only the fills' uncertainty has made the others
        model = model.selected(tuple(range(most)))
    mean = expected.moments.origin + expected.moments.offset
    filler = output.copy(packed(expected.gaussian, mean))
    return replace(model, filler=filler, spans_rows=None, solver="em", n_iter=steps)


def _matrix_bytes(d: int) -> float:
    return 2 * MATRIX_BYTES * d**2


def _require_matrix(data: DataMatrix) -> None:
    task, remedy = "With missing values, this n_components", "Ask for a small number."
    size = _matrix_bytes(data.d)
    memory.require(data.spec.factorization, size, task, remedy, eigh=data.d)


def _of_moments(
    expected: Expectation, job: em.Job, options: Options, output: ArraySpec
) -> Fit:
    if expected.moments.is_diagonal and options.needs_all:
        raise MatrixNeeded
    moments = _as_reported(expected, job.columns)
    known = Measured(
        moments=moments, times=expected.times if moments.is_diagonal else None
    )
    return pipeline.fit(known, replace(options, tol=0.0), output, names=job.data.names)


def _as_reported(expected: Expectation, columns: Columns) -> Moments:
    moments, frame = expected.moments, expected.gaussian.frame
    float64 = moments.spec
    # The E-step leaves out the columns that are not used, but their scales are reported.
    observed = float64.asarray(columns.variances)
    added = (1 - frame.used) * (observed - moments.variances)
    added = added if moments.is_diagonal else added * float64.eye(moments.d)
    # The uncertainty of the missing values lifts the rank above the number of rows.
    nonzero = max(columns.counts.nonzero, moments.d + 1)
    # What the least noise adds to a null direction is no signal.
    share = float(float64.xp.max(expected.missing)) * moments.d
    least = (min(share, moments.d**0.5) * frame.least_noise) ** 0.5
    precision = moments.precision
    return replace(
        moments,
        covariance=moments.covariance + added,
        counts=replace(columns.counts, nonzero=nonzero),
        precision=replace(precision, of_spread=max(precision.of_spread, least)),
    )


def _warn_of_rounding(found: Fit, bits: int) -> None:
    """Warn of inexact variances. Unlike complete data, they get no refining pass."""
    count = min(int(found.rank.item()), len(found.errors), found.model.k)
    values, errors = found.model.spectrum.variances[:count], found.errors[:count]
    least = max(PROMISES[bits].smallest_variance, _ONLY_ROUNDING) * values[:1]
    is_doubtful = (values + errors > least) & (errors > _DOUBTFUL * values)
    if is_doubtful.any():
        warn(
            f"With missing values, {is_doubtful.sum()} of {found.model.k} variances are "
            "too small beside the first to be told from rounding error. Lower n_components."
        )


def _warn_of_rare_columns(model: Model, columns: Columns, used: NDArray) -> None:
    """Warn of columns with so few values that a mean and k loadings fit them exactly."""
    k = 1 if model.filler is None else min(model.k, model.filler.shape[0] - 2)
    (rare,) = np.nonzero(used & (columns.missing > 0) & (columns.n_observed <= k + 1))
    if len(rare):
        shown = rare[:_MOST_NAMED].tolist()
        names = ", ".join(repr(model.names[i] if model.names else i) for i in shown)
        warn(
            f"{len(rare):,} column(s) have at most {k + 1} observed values, too few for "
            f"a mean and loadings: {names}{', ...' * (len(rare) > _MOST_NAMED)}. Their "
            "loadings are unreliable. Drop them."
        )
