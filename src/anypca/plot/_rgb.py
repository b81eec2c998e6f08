"""Scores as colours, in Array API code."""

import math
from typing import Any

from .._backend import Array, Place, as_array, detach, float_type, full_precision
from .._linalg import nonzero
from .._validation import as_rows, check_finite, feature_position, weigh

# This share of the samples saturates at each end of a channel.
_CLIPPED = 0.01


def to_rgb(
    scores: Any,
    mask: Any = None,
    *,
    limits: Any = None,
    feature_axis: int = -1,
    return_limits: bool = False,
) -> Any:
    """Return three components' scores as colours in [0, 1], in the same shape and place.

    Each channel runs from its 1st to its 99th percentile, so outliers saturate rather
    than wash the picture out. Samples where `mask` is false are black and are not
    counted. To keep colours steady across frames, pass `return_limits=True` once, which
    returns `(colours, limits)`, and those 2 × 3 `limits` (low, high) from then on.
    """
    x = detach(as_array(scores, "scores"))
    rows = as_rows(x, feature_axis, fitting=False)
    if rows.d != 3:
        raise ValueError(
            f"to_rgb needs 3 components along axis {feature_axis}, got shape "
            f"{tuple(x.shape)}. Slice three out, or set feature_axis."
        )
    place, xp = rows.place, rows.place.xp
    with full_precision(place):
        rows = weigh(rows, mask, "mask")
        check_finite(rows)
        everything = slice(0, rows.n)
        flat = place.put(xp.reshape(rows.data, (rows.n, 3)))
        inside = rows.roots(everything) > 0
        if limits is None:
            limits = _percentiles(place, flat[inside[:, 0]])
        limits = _checked(place, limits)
        low, high = limits[0, :], limits[1, :]
        # Measured from the middle, a channel with no range comes out grey.
        colours = 0.5 + (flat - (low / 2 + high / 2)) / nonzero(place, high - low)
        colours = xp.where(inside, xp.clip(colours, 0.0, 1.0), place.zeros(1))
        colours = xp.reshape(xp.astype(colours, float_type(x)), rows.data.shape)
        position = feature_position(tuple(x.shape), feature_axis, fitting=False)
        colours = xp.moveaxis(colours, -1, position)
    return (colours, limits) if return_limits else colours


def _percentiles(place: Place, flat: Array) -> Array:
    xp, n = place.xp, flat.shape[0]
    if not n:
        return place.zeros(2, 3)
    ordered = xp.sort(flat, axis=0)
    skip = min(math.ceil(_CLIPPED * n), n // 10)
    return xp.stack([ordered[skip, :], ordered[n - 1 - skip, :]])


def _checked(place: Place, given: Any) -> Array:
    xp, limits = place.xp, place.put(as_array(given, "limits"))
    if tuple(limits.shape) == (2,):
        limits = limits[:, None] * place.ones(3)
    if tuple(limits.shape) != (2, 3) or not (
        xp.all(xp.isfinite(limits)) and xp.all(limits[0, :] <= limits[1, :])
    ):
        raise ValueError(
            "limits must be (low, high): two finite numbers, or two rows of three, "
            f"with low at most high. Got {given!r}."
        )
    return limits
