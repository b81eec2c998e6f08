"""What a sample of rows tells the plan: whether Krylov will pay, and which pass will do.

A sample only steers. If it misleads, the check after the solver still finds out.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

from ..._backends import HOST, NDArray
from ..._core.accuracy import FLOAT32_RANGE, PRODUCT_ERROR, is_safely_accurate
from ..._core.centring import Centring
from ..._data import DataMatrix
from ..._options import Options
from ..._solvers import Shape
from ..._solvers.problem import count_by_rule
from .moments_pass import MomentsPass
from .sample import standardised

# So few components, or so small a fraction, seldom reach variances that a plain pass blurs.
_SHALLOW_COUNT, _SHALLOW_FRACTION = 16, 0.95
# A first look takes so many rows and vectors. Directions to deflate are found from more.
_GLANCE_ROWS, _GLANCE_WIDTH = 128, 16
_SAMPLE_ROWS, _SAMPLE_WIDTH = 768, 40
# A sample of wide rows has no more entries than this.
_SAMPLE_ENTRIES = 2**22
# The fewer directions are deflated, the quicker the pass.
_DEFLATED_COUNTS = 16, 32
# With fewer features than this, probes cost about as much as float64 products.
_NARROW = 128
# On real data the measured error in a variance is about this many roundings, times the
# typical correlation, over √n.
_USUAL_ERROR = 850
# A sample lifts small variances, and may miss rare large rows, so it may show only this
# share of a spectrum's range.
_RANGE_SEEN = 1 / 2
# A forecast variance may be too high by the first factor. Real spectra end lower than a
# power law does, so towards the last variance the second factor comes on top.
_MARGIN, _TAIL_DROP = 1.5, 4
# Probes add a twentieth to a pass, and a repeat triples it. So a plain one needs room.
_PLAIN_MARGIN = 4


@dataclass(frozen=True, kw_only=True)
class _Guess:
    expected: float
    lowest: float


def with_forecast(data: DataMatrix, options: Options, shape: Shape) -> Shape:
    """Add to the shape the count that a rule may need, and whether it is steep."""
    rows = min(_SAMPLE_ROWS, _SAMPLE_ENTRIES // data.d)
    plain = options.center and options.feature_weight is None
    if rows < _GLANCE_ROWS or not plain or (shape.k and shape.bits == 64):
        return shape
    spec, centring = data.spec, data.rough_centring(covariance=False)
    centred = data.replace(centring=Centring(shift=centring.shift))
    if (sample := standardised(spec, centred.sample(rows))) is None:
        return shape
    sample = sample if options.standardize else sample.in_own_units()
    values = sample.forecast(
        sample.leading(_GLANCE_WIDTH, steps=1), min(shape.n, shape.d)
    )
    k = _count(values, options, shape)
    steep = bool(values[0] > FLOAT32_RANGE * _RANGE_SEEN * values[k - 1])
    return replace(shape, guessed_k=k, steep=steep and shape.bits == 32)


def planned_pass(
    data: DataMatrix, plain: MomentsPass, options: Options, shape: Shape
) -> MomentsPass:
    """Return the cheapest pass that should keep the promise.

    From the cheapest up, a pass is plain, probed, deflated, or in float64.
    """
    spec, centring = plain.products, data.rough_centring(covariance=True)
    plain, rows = replace(plain, centring=centring), data.replace(centring=centring)
    glance = standardised(spec, rows.sample(_GLANCE_ROWS))
    if glance is None:
        return plain
    values = glance.forecast(glance.leading(_GLANCE_WIDTH, steps=1))
    last = _last_variance(values, options, shape)
    if data.d < _NARROW:
        return plain if _resolves(PRODUCT_ERROR, last.expected) else _in_float64(plain)
    if _resolves(PRODUCT_ERROR, last.lowest / _PLAIN_MARGIN):
        return plain
    probed = float(spec.xp.sum(glance.can_be_probed)) / len(values)
    error_after = partial(_measured_error, data.weights.counts.effective, probed)
    if _resolves(error_after(0, values), last.lowest):
        return replace(plain, deflation=glance.deflation(spec.zeros(0, data.d)))

    sample = standardised(spec, rows.sample(_SAMPLE_ROWS)) or glance
    leading = sample.leading(_SAMPLE_WIDTH, steps=2)
    values = sample.forecast(leading)
    last = _last_variance(values, options, shape)
    for count in _DEFLATED_COUNTS:
        if _resolves(error_after(count, values), last.lowest):
            break
    if not _resolves(error_after(count, values), last.expected):
        return _in_float64(plain)
    # With the largest last, it is in only one of each entry's roundings.
    directions = spec.asarray(spec.xp.flip(leading.vectors[:count, :], axis=0))
    return replace(plain, deflation=sample.deflation(directions))


def is_shallow(options: Options, shape: Shape) -> bool:
    """Say whether so few components are asked for that no sample is worth its time."""
    asked = options.n_components
    if isinstance(asked, float):
        return asked <= _SHALLOW_FRACTION
    return shape.k is None or shape.k <= _SHALLOW_COUNT


def _measured_error(n: float, probed: float, deflated: int, values: NDArray) -> float:
    """Guess in roundings what the probes will show; they cover a share of the columns."""
    left = values[deflated:] / values.sum()
    correlation = math.sqrt(left @ left)  # the root mean square over all pairs
    unprobed = (1 - probed) * PRODUCT_ERROR * float(left.sum())
    return _USUAL_ERROR * correlation / math.sqrt(n) + unprobed


def _resolves(roundings: float, variance: float) -> bool:
    """Say whether an error of so many roundings is safe for a standardised variance."""
    return bool(is_safely_accurate(variance, roundings * HOST.single.eps, 32))


def _in_float64(how: MomentsPass) -> MomentsPass:
    return MomentsPass(products=how.products.accumulation, covariance=True)


def _count(values: NDArray, options: Options, shape: Shape) -> int:
    k = shape.k or count_by_rule(values, options.n_components, values.sum(), shape.d)
    return min(k, len(values))


def _last_variance(values: NDArray, options: Options, shape: Shape) -> _Guess:
    """Return the last of the forecast variances that is needed."""
    k = _count(values, options, shape)
    expected, drop = float(values[k - 1]), _TAIL_DROP ** ((k / len(values)) ** 2)
    return _Guess(expected=expected, lowest=expected / _MARGIN / drop)
