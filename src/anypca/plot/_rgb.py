"""Scores as colours, in Array API code."""

import math
from typing import Any

from .._backends import Array, ArraySpec, as_array, float_type, library_of
from .._core.eigen import safe_divisor
from .._data import matrix_of
from .._errors import feature_position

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
    x = as_array(scores, "scores")
    rows = matrix_of(library_of(x).detach(x), feature_axis, fitting=False)
    if rows.d != 3:
        raise ValueError(
            f"to_rgb needs 3 components along axis {feature_axis}, got shape "
            f"{tuple(x.shape)}. Slice three out, or set feature_axis."
        )
    spec, xp = rows.spec, rows.spec.xp
    with spec.exact():
        rows = rows.weighted(mask, "mask")
        if error := rows.first_bad_value():
            raise error
        everything = slice(0, rows.n)
        flat = spec.asarray(rows.read(everything))
        inside = rows.sqrt_weights(everything) > 0
        if limits is None:
            limits = _percentiles(spec, flat[inside[:, 0]])
        limits = _checked(spec, limits)
        low, high = limits[0, :], limits[1, :]
        # Measured from the middle, a channel with no range comes out grey.
        colours = 0.5 + (flat - (low / 2 + high / 2)) / safe_divisor(spec, high - low)
        colours = xp.where(inside, xp.clip(colours, 0.0, 1.0), spec.zeros(1))
        colours = xp.reshape(xp.astype(colours, float_type(x)), rows.shape)
        position = feature_position(tuple(x.shape), feature_axis, fitting=False)
        colours = xp.moveaxis(colours, -1, position)
    return (colours, limits) if return_limits else colours


def _percentiles(spec: ArraySpec, flat: Array) -> Array:
    xp, n = spec.xp, flat.shape[0]
    if not n:
        return spec.zeros(2, 3)
    ordered = xp.sort(flat, axis=0)
    skip = min(math.ceil(_CLIPPED * n), n // 10)
    return xp.stack([ordered[skip, :], ordered[n - 1 - skip, :]])


def _checked(spec: ArraySpec, given: Any) -> Array:
    xp, limits = spec.xp, spec.asarray(as_array(given, "limits"))
    if tuple(limits.shape) == (2,):
        limits = limits[:, None] * spec.ones(3)
    if tuple(limits.shape) != (2, 3) or not (
        xp.all(xp.isfinite(limits)) and xp.all(limits[0, :] <= limits[1, :])
    ):
        raise ValueError(
            "limits must be (low, high): two finite numbers, or two rows of three, "
            f"with low at most high. Got {given!r}."
        )
    return limits
