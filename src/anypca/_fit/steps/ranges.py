"""Refuse data whose results would not fit their float type. All routes use these checks."""

import math

from ..._backends import HOST, Array, ArraySpec, highest, lowest
from ..._core.moments import Moments
from ..._errors import out_of_range
from ..._solvers import Problem

# Values that are this many times smaller than the square root of the type's largest number
# can be subtracted, squared and averaged without overflow.
_HEADROOM = 8


def scales_fit(spec: ArraySpec, scales: Array) -> Array:
    return (scales >= spec.tiny) & (scales <= spec.huge)


def check_scaling(problem: Problem) -> None:
    """Raise if the total variance, or a standard deviation, is out of range."""
    output, moments, status = problem.output, problem.moments, problem.columns
    # A stream keeps a variance that underflowed as about `tiny`.
    underflowed = 2 * HOST.tiny * problem.scaling.ddof_factor
    least = underflowed * moments.d
    lost = lowest(status.total) < least and status.n_varying[status.total < least].any()
    if lost or not highest(status.total) < math.inf:
        raise out_of_range("The variances", "float64")
    if problem.scaling.scale is None:
        return
    lost = moments.inv_scale is None and lowest(status.scale_range) < math.sqrt(
        underflowed
    )
    if lost or not scales_fit(output, status.scale_range).all():
        raise out_of_range("The standard deviations", f"float{output.bits}")


def check_moments(output: ArraySpec, moments: Moments, standardize: bool) -> None:
    """Raise if a stream with these moments could not be solved."""
    spec = HOST if standardize else output
    if not float(moments.spec.xp.sum(moments.variances)) <= spec.huge:
        raise out_of_range("The variances", f"float{spec.bits}")


def has_extreme_mean(output: ArraySpec, moments: Moments) -> bool:
    """Say whether the mean is so large that adding ordinary rows could overflow."""
    xp = moments.spec.xp
    return float(xp.max(xp.abs(moments.origin))) > math.sqrt(output.huge) / _HEADROOM
