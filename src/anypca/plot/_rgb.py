"""Scores as colours, in Array API code."""

import math
from typing import Any

from .._backends import Array, ArraySpec, as_array, float_type, library_of
from .._core.eigen import safe_divisor
from .._data import matrix_of
from .._interop import labelled
from .._shapes import feature_position

# The fraction of the samples that is clipped at each end of a colour channel.
_CLIPPED = 0.01


def to_rgb(
    scores: Any,
    mask: Any = None,
    *,
    limits: Any = None,
    feature_axis: int = -1,
    return_limits: bool = False,
) -> Any:
    """Turn the scores of three components into red, green and blue values.

    Use it to view the features of image patches or pixels as a picture. By default, each
    channel runs from about the 1st to the 99th percentile of its scores, so that a few
    outliers cannot take the contrast from the rest. It does not need matplotlib.

    Parameters
    ----------
    scores : array of shape (..., 3)
        The scores, on any backend. The axis of length 3 is `feature_axis`.
    mask : array of bool, optional
        One value for each sample, in the shape of `scores` without `feature_axis`.
        Samples where it is false are black, and do not affect the percentiles.
    limits : array-like of shape (2,) or (2, 3), optional
        The scores that become 0 and 1, as (low, high), for all channels or for each.
        To keep the colours steady in a video, pass the first frame's limits.
    feature_axis : int, default -1
        The axis of `scores` that holds the three components.
    return_limits : bool, default False
        Whether to return the limits too.

    Returns
    -------
    colours : array of the same shape as `scores`
        Values from 0 to 1, in the library and on the device of `scores`.
    limits : array of shape (2, 3)
        The low and high limit of each channel. Only returned if `return_limits` is true.

    Raises
    ------
    ValueError
        If `feature_axis` does not have length 3, if a score inside the mask is NaN or
        infinite, or if `mask` or `limits` is not valid.

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, plot
    >>> patches = np.random.default_rng(0).normal(size=(16, 16, 64))
    >>> scores = PCA(3, feature_axis=-1).fit_transform(patches)
    >>> image = plot.to_rgb(scores)
    >>> image.shape, float(image.min()), float(image.max())
    ((16, 16, 3), 0.0, 1.0)
    """
    x = as_array(scores, "scores")
    rows = matrix_of(library_of(x).detach(x), feature_axis, fitting=False)
    if rows.d != 3:
        raise ValueError(
            f"to_rgb needs 3 components along axis {feature_axis}, got shape "
            f"{tuple(x.shape)}. Select three components, or set feature_axis to the "
            "axis that holds them."
        )
    spec, xp = rows.spec, rows.spec.xp
    with spec.exact():
        mask = labelled.for_rows(mask, scores, None, feature_axis, "mask")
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
        # Measuring from the middle gives a constant channel the value 0.5.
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
