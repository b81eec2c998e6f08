"""Use a sample of rows to decide whether to use Krylov, and which kind of pass to make.

A sample only guides the plan. If it misleads, the check after the solver detects that.
"""

import math
from dataclasses import dataclass, replace

from .._backends import HOST, Array, ArraySpec, NDArray, to_host
from .._core.accuracy import BIASED, FLOAT32_RANGE, PRODUCT_ERROR, is_safely_accurate
from .._core.centring import Centring
from .._core.components import count_by_rule
from .._core.eigen import Eigen, safe_divisor
from .._data import DataMatrix
from .._data.sampling import lift_of_tiny_columns
from .._moments.deflation import Deflation
from .._moments.kernels import Deflated
from .._moments.ladder import precise
from .._moments.passes import Pass
from .._options import Options
from .._solvers import Shape
from .._solvers.forecast import forecast, rough_eigenpairs

# Up to this number of components, or this fraction of the variance, a plain pass is almost
# always accurate enough.
_SHALLOW_COUNT, _SHALLOW_FRACTION = 16, 0.9
# The rows and vectors of a first, quick sample (a *glance*). The directions to deflate are
# found from the larger sample below.
_GLANCE_ROWS, _GLANCE_WIDTH = 128, 16
_SAMPLE_ROWS, _SAMPLE_WIDTH = 768, 40
# A sample of wide rows has no more entries than this.
_SAMPLE_ENTRIES = 2**22
# Deflating more directions than this makes the pass slower, and seldom saves another.
_DEFLATED = 16
# With fewer features than this, probes cost about as much as float64 products.
_NARROW = 128
# On real data, the measured bound on a variance's error is about this many eps, times the
# typical correlation, times √(d / n).
_USUAL_ERROR = 160
# A sample overestimates small variances and may miss rare large rows. So it may show only
# this fraction of the ratio of the largest variance to the smallest.
_RANGE_SEEN = 1 / 2
# A forecast variance may be too high by this factor.
_MARGIN = 1.5
# On image patches, the last variance is far lower than that. A wrong forecast wastes a
# whole pass, so the plan assumes that at most this many rows average out the rounding
# error.
_CAUTIOUS_ROWS = 2**15
# Probes make a pass a tenth slower, but correcting a plain pass afterwards costs more. So a
# plain pass is chosen only if its error, in eps, is small enough by `_PLAIN_MARGIN`.
_PLAIN_ERROR, _PLAIN_MARGIN = BIASED * PRODUCT_ERROR, 2
# A sum of squares must lie between `tiny` and `huge` raised to this power, which leaves a
# margin for the rows that were not sampled.
_SAFE_POWER = 0.6


@dataclass(frozen=True, kw_only=True)
class _Status:
    leading: Array
    total: Array
    n_varying: Array
    n_out_of_range: Array


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Rows with columns scaled to length 1, as rounding error does not depend on units."""

    spec: ArraySpec
    z: Array
    deviations: Array  # the columns' standard deviations, in their own units
    # 1 for a column whose squares are near the ends of the type's range; it is zero in `z`.
    out_of_range: Array

    def in_own_units(self) -> "Sample":
        shares = self.deviations / safe_divisor(
            self.spec, self.spec.row_max(self.deviations)
        )
        return replace(self, z=self.z * shares)

    def leading(self, width: int, *, steps: int) -> Eigen:
        def times(block: Array) -> Array:
            return (block @ self.z.mT) @ self.z

        return rough_eigenpairs(self.spec, times, self.z.shape[1], width, steps=steps)

    def outlook(self, leading: Eigen, size: int | None = None) -> NDArray | None:
        """Forecast `size` variances, or else one for each column that varies.

        Return None if the sample is unusable. This makes one transfer to the host.
        """
        spec, flat = self.spec, self.spec.xp.reshape(self.z, (-1,))
        (status,) = to_host(
            _Status(
                leading=leading.values,
                total=(flat @ flat)[None],
                n_varying=spec.row_sum(spec.asarray(self.deviations > 0)),
                n_out_of_range=spec.row_sum(self.out_of_range),
            )
        )
        n_varying = int(status.n_varying.item())
        if n_varying < 2 or status.n_out_of_range.item():
            return None
        return forecast(status.leading, status.total.item(), size or n_varying)

    def deflation(self, directions: Array) -> Deflation:
        """Take orthonormal directions of the sample back to the data's units."""
        spec, xp, z = self.spec, self.spec.xp, self.z
        inverse = spec.asarray(self.deviations > 0) / safe_divisor(
            spec, self.deviations
        )
        units = inverse  # these take the columns of [R T] to those of the sample
        if directions.shape[0]:
            scores = z @ directions.mT
            z = xp.concat([z - scores @ directions, scores], axis=1)
            units = xp.concat([inverse, spec.ones(directions.shape[0])])
        shares = xp.sqrt(spec.ones(z.shape[0]) @ (z * z))
        return Deflation(
            directions=directions * self.deviations,
            duals=(directions * inverse).mT,
            gains=units / (shares + math.sqrt(spec.eps)),
        )


def standardised(spec: ArraySpec, rows: Array) -> Sample | None:
    """Return `rows`, overwritten, as a `Sample`; or None if there are fewer than two."""
    if rows.shape[0] < 2:
        return None
    xp, ones = spec.xp, spec.ones(rows.shape[0])
    squares = ones @ (rows * rows)
    in_range = (squares > spec.tiny**_SAFE_POWER) & (squares < spec.huge**_SAFE_POWER)
    lengths = xp.sqrt(xp.where(in_range, squares, 0.0))
    out_of_range = ~in_range & (ones @ xp.abs(rows) != 0)
    z = spec.keep_rows(rows, in_range)
    z /= safe_divisor(spec, lengths)
    return Sample(
        spec=spec,
        z=z,
        deviations=lengths / math.sqrt(rows.shape[0]),
        out_of_range=spec.asarray(out_of_range),
    )


@dataclass(frozen=True, kw_only=True)
class _Look:
    sample: Sample
    directions: Array  # the sample's leading directions
    outlook: NDArray  # the forecast variances


def with_forecast(data: DataMatrix, options: Options, shape: Shape) -> Shape:
    """Return the shape with `guessed_k` and `steep` forecast from a sample."""
    rows = min(_SAMPLE_ROWS, _SAMPLE_ENTRIES // data.d)
    plain = options.center and options.feature_weight is None
    if rows < _GLANCE_ROWS or not plain or (shape.k and shape.bits == 64):
        return shape
    spec, centring = data.spec, data.rough_centring(covariance=False)
    centred = data.replace(centring=Centring(shift=centring.shift))
    if (sample := standardised(spec, centred.sample(rows))) is None:
        return shape
    sample = sample if options.standardize else sample.in_own_units()
    leading = sample.leading(_GLANCE_WIDTH, steps=1)
    if (values := sample.outlook(leading, min(shape.n, shape.d))) is None:
        return shape
    k = _count(values, options, shape)
    steep = bool(values[0] > FLOAT32_RANGE * _RANGE_SEEN * values[k - 1])
    return replace(shape, guessed_k=k, steep=steep and shape.bits == 32)


def planned_pass(data: DataMatrix, plain: Pass, options: Options, shape: Shape) -> Pass:
    """Return the cheapest pass that should keep the promise.

    From the cheapest up, a pass is plain, probed, deflated, or else split or in float64.
    """
    spec, centring = data.spec, data.rough_centring(covariance=True)
    plain, rows = replace(plain, centring=centring), data.replace(centring=centring)
    higher = Pass(kernels=precise(plain.kernels), covariance=True)
    n = data.weights.counts.effective
    cautious_n = min(n, _CAUTIOUS_ROWS)

    # A glance is often enough to decide, but would cost a device one more transfer.
    is_glance = shape.on_host
    look = _look(rows, is_glance)
    if look is None and not shape.on_host:
        # Scale up tiny columns, and try again. On the host, where this needs no transfer,
        # `rough_centring` has done it already.
        lift = lift_of_tiny_columns(spec, rows.sample(_GLANCE_ROWS))
        centring = replace(centring, inv_scale=lift)
        plain, rows = replace(plain, centring=centring), data.replace(centring=centring)
        look = _look(rows, is_glance)
    if look is None:
        return plain
    last = _last_variance(look.outlook, options, shape)
    if data.d < _NARROW:
        return plain if _resolves(_PLAIN_ERROR, last) else higher
    if _resolves(_PLAIN_ERROR, last / _MARGIN / _PLAIN_MARGIN):
        return plain
    if _resolves(_measured_error(cautious_n, look.outlook, 0), last / _MARGIN):
        return _deflated(plain, look.sample.deflation(spec.zeros(0, data.d)))

    if is_glance:
        look = _look(rows, is_glance=False) or look
        last = _last_variance(look.outlook, options, shape)
    if not _resolves(_measured_error(n, look.outlook, _DEFLATED), last):
        return higher
    # Put the largest direction last, so that its large term enters only the last rounding
    # of each entry's sum.
    directions = spec.asarray(spec.xp.flip(look.directions[:_DEFLATED, :], axis=0))
    return _deflated(plain, look.sample.deflation(directions))


def _look(rows: DataMatrix, is_glance: bool) -> _Look | None:
    count, width, steps = _GLANCE_ROWS, _GLANCE_WIDTH, 1
    if not is_glance:
        count, width, steps = _SAMPLE_ROWS, _SAMPLE_WIDTH, 2
    if (sample := standardised(rows.spec, rows.sample(count))) is None:
        return None
    leading = sample.leading(width, steps=steps)
    if (outlook := sample.outlook(leading)) is None:
        return None
    return _Look(sample=sample, directions=leading.vectors, outlook=outlook)


def is_shallow(options: Options, shape: Shape) -> bool:
    """Say whether so few components are asked for that no sample is worth its time."""
    asked = options.n_components
    if isinstance(asked, float):
        return asked <= _SHALLOW_FRACTION or options.limit <= _SHALLOW_COUNT
    return shape.k is None or shape.k <= _SHALLOW_COUNT or options.norm_tol > 0


def _measured_error(n: float, outlook: NDArray, deflated: int) -> float:
    """Predict the error that the probes will measure, in units of eps.

    `deflated` is the number of directions that the pass takes out.
    """
    left = outlook[deflated:] / outlook.sum()
    correlation = math.sqrt(left @ left)  # the root mean square over all pairs
    return _USUAL_ERROR * correlation * math.sqrt(len(outlook) / n)


def _resolves(roundings: float, variance: float) -> bool:
    """Say whether an error of `roundings` eps is safe for a standardised variance."""
    return bool(is_safely_accurate(variance, roundings * HOST.single.eps, 32))


def _deflated(plain: Pass, deflation: Deflation) -> Pass:
    kernel = Deflated(products=plain.kernel.products, deflation=deflation)
    return replace(plain, kernels=(kernel, *plain.kernels[1:]))


def _count(values: NDArray, options: Options, shape: Shape) -> int:
    asked, total = options.n_components, values.sum()
    k = shape.k or count_by_rule(values, asked, total, shape.d).item()
    return int(min(k, len(values), options.limit if options.by_share else k))


def _last_variance(values: NDArray, options: Options, shape: Shape) -> float:
    """Return the last of the forecast variances that is needed."""
    return float(values[_count(values, options, shape) - 1])
