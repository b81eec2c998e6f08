"""The M-step: the pipeline's usual fit of the expected moments."""

from dataclasses import dataclass, replace
from functools import partial

from ..._backends import Array, ArraySpec
from ..._data import DataMatrix
from ..._moments.moments import Moments
from ..._moments.passes import Measured
from ..._moments.scaling import Scaling, column_scaling, scaled_covariance
from ..._options import Options
from .. import pipeline
from ..finish import Fit
from .columns import Columns
from .expectation import Expectation, covariance_times
from .gaussian import Frame

# The change at which EM stops if no `tol` is given, keyed by the bits of the sums.
_DEFAULT_TOL = {32: 1e-4, 64: 1e-6}
# Lanczos gets this fraction of EM's tolerance, or its error would look like a change.
_SOLVER_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Job:
    data: DataMatrix
    options: Options  # `n_components` is an integer here
    output: ArraySpec
    frame: Frame
    columns: Columns
    as_matrix: bool  # form the expected covariance, rather than only multiply by it
    regress_first: bool
    # The E-steps have a mean, but the result is fitted with `center=False`.
    leaves_mean_in: bool = False

    @property
    def tol(self) -> float:
        return self.options.tol or _DEFAULT_TOL[self.frame.bits]


@dataclass(frozen=True, kw_only=True)
class Maximum:
    fit: Fit  # in float64
    moments: Moments
    scaling: Scaling

    def covariance(self, frame: Frame) -> Array:
        """Return the matrix that was fitted, in the units of a `Gaussian`."""
        matrix = scaled_covariance(self.moments, self.scaling)
        return matrix / self.scaling.ddof_factor / frame.unit / frame.unit


def maximum(job: Job, expected: Expectation) -> Maximum:
    options, noise = job.options, expected.noise()
    moments = _with_noise(job, expected, noise)
    if options.standardize and options.feature_weight is not None:
        # The noise could swamp a column of little weight. If that enlarged the column's
        # scale, the next step's noise would be larger still.
        scaling = _own_scaling(job, expected)
        excess = (noise - expected.own_noise()) * scaling.inv_scale**2
        variances = scaling.variances + excess * scaling.ddof_factor
        scaling = replace(scaling, variances=variances)
    else:
        scaling = column_scaling(moments, options, job.output.eps)
    times = (
        None if job.as_matrix else partial(covariance_times, job.data, expected, noise)
    )
    known = Measured(moments=moments, scaling=scaling, times=times)
    options = replace(options, tol=_SOLVER_SHARE * job.tol)
    fit = pipeline.fit(
        known, options, job.output, names=job.data.names, store_in=moments.spec
    )
    return Maximum(fit=fit, moments=moments, scaling=scaling)


def feature_deviations(job: Job, expected: Expectation) -> Array:
    """Return standard deviations with `own_noise`, as `var_` and correlations need."""
    return _own_scaling(job, expected).variances ** 0.5


def _own_scaling(job: Job, expected: Expectation) -> Scaling:
    moments = _with_noise(job, expected, expected.own_noise())
    return column_scaling(moments, job.options, job.output.eps)


def _with_noise(job: Job, expected: Expectation, noise: Array) -> Moments:
    moments = expected.moments
    # The E-step leaves out the columns that are not used, but their scales are reported.
    observed = moments.spec.asarray(job.columns.variances)
    added = noise + (1 - job.frame.used) * (observed - moments.variances)
    if not moments.is_diagonal:
        added = added * moments.spec.eye(moments.d)
    # The uncertainty of the missing values lifts the rank above the number of rows.
    counts = replace(moments.counts, nonzero=max(moments.counts.nonzero, moments.d + 1))
    return replace(moments, covariance=moments.covariance + added, counts=counts)
