"""What `center`, `standardize` and `ddof` make of the moments."""

import math
from dataclasses import dataclass, replace

from ._backend import Array, Place, place_of
from ._linalg import nonzero
from ._moments import Moments
from ._options import Options
from ._rows import Rows
from ._validation import out_of_range


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map (x - origin - offset) * gain, and the columns it yields, in float64."""

    origin: Array
    offset: Array
    gain: Array  # 0 for a column that yields nothing
    scale: Array | None  # standard deviations, 1 for a constant column
    rest: Array  # the mean that is left in, after the gain
    variances: Array
    total: float
    correction: float  # from dividing by the weight to dividing by weight - ddof
    rank: int  # no more variances than this can differ from zero

    @property
    def place(self) -> Place:
        return place_of(self.origin)


def scaling_for(moments: Moments, options: Options) -> Scaling:
    wide, d = moments.place, moments.origin.shape[0]
    xp = wide.xp
    correction = moments.weight / (moments.weight - options.ddof)
    origin, offset, zeros = moments.origin, moments.offset, wide.zeros(d)
    alive = varies = moments.variances > 0
    spread = xp.maximum(moments.variances, zeros)
    variances, rest, scale = spread * correction, zeros, None
    if not options.center:
        # A constant column standardises to zero, so it alone is still centred.
        kept = varies if options.standardize else zeros == 0
        rest = xp.where(kept, origin + offset, zeros)
        origin, offset = xp.where(kept, zeros, origin), xp.where(kept, zeros, offset)
        alive = varies | (rest != 0)
    gain = wide.put(alive)
    if options.standardize:
        scale = nonzero(wide, xp.sqrt(variances))
        gain = gain / scale
        variances, rest = variances * gain * gain, rest * gain
    if not options.center:
        variances = variances + rest * rest * correction
    total = float(xp.sum(variances))
    rank = min(moments.live - options.center, int(xp.count_nonzero(alive)))
    # `measure` gives a variance that underflowed as about `tiny`.
    least = 2 * wide.tiny
    underflowed = options.standardize and xp.any(varies & (spread < least))
    if underflowed or (rank and not least * d * correction <= total < math.inf):
        raise out_of_range("The variances", "float64")
    return Scaling(
        origin, offset, gain, scale, rest, variances, total, correction, rank
    )


def scaled_covariance(moments: Moments, scaling: Scaling, options: Options) -> Array:
    """Return the d × d matrix whose eigenvectors are the components."""
    matrix = moments.covariance
    if options.standardize:
        matrix = matrix * scaling.gain * scaling.gain[:, None]
    if not options.center:
        matrix = matrix + scaling.rest[:, None] * scaling.rest
    return matrix * scaling.correction


def scaled_rows(rows: Rows, scaling: Scaling) -> tuple[Rows, float]:
    """Return Z and the factor that makes ZᵀZ the scaled covariance."""
    place, wide, xp = rows.place, scaling.place, scaling.place.xp
    shift, tail = split(place, scaling.origin, scaling.offset)
    # Each of these costs a sweep over every block, so it is left out where it can be.
    felt = (wide.put(tail) * scaling.gain) ** 2 > (
        4 * place.eps
    ) ** 2 * scaling.variances
    safe = place.tiny**0.25 < scaling.total < place.huge**0.25 or not scaling.total
    unit = 1.0 if safe else 2.0 ** round(math.log2(scaling.total) / 2)
    gain = None if safe and scaling.scale is None else place.put(scaling.gain / unit)
    z = replace(rows, shift=shift, tail=tail if xp.any(felt) else None, gain=gain)
    return z, scaling.correction / rows.weights.mass * unit * unit


def split(place: Place, origin: Array, offset: Array) -> tuple[Array, Array]:
    """Round the float64 mean `origin + offset` to a place; return it and what is lost."""
    head = place.own(origin + offset)
    return head, place.own((origin - place_of(origin).put(head)) + offset)
