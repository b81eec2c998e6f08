"""Which axes of an array hold its features."""

from collections.abc import Sequence
from typing import Any

Axis = int | tuple[int, ...] | None  # `feature_axis`, once checked
Shape = tuple[int, ...]


def feature_position(shape: Shape, axis: int | None, *, fitting: bool) -> int:
    """Return the one axis that holds the features, counted from the front."""
    ndim = len(shape)
    if ndim < 2:
        raise ValueError(
            f"Expected 2D array, got {ndim}D array of shape {shape}. Reshape your data "
            "with X.reshape(-1, 1) for one feature or X.reshape(1, -1) for one row."
        )
    if axis is None and fitting and ndim > 2:
        raise ValueError(
            f"X has shape {shape}, which can mean two things. For one PCA over all "
            "samples, name the feature axis: feature_axis=-1 for tokens, 1 for NCHW "
            "maps, or (1, 2, 3) for whole images. For one PCA for each matrix in a "
            "stack, call anypca.pca(X, k)."
        )
    if axis is not None and not -ndim <= axis < ndim:
        raise ValueError(f"feature_axis={axis} is out of range for shape {shape}.")
    return ndim - 1 if axis is None else axis % ndim


def feature_positions(
    shape: Shape, axis: Axis, count: int | None = None, *, fitting: bool = False
) -> tuple[int, ...]:
    """Return the axes that hold the features, counted from the front.

    Scores have one axis in place of several feature axes: pass `count=1` for them. That
    axis lies where the first feature axis did.
    """
    if not isinstance(axis, tuple):
        return (feature_position(shape, axis, fitting=fitting),)
    ndim = len(shape) + len(axis) - (count or len(axis))
    if ndim <= len(axis):
        raise ValueError(
            f"X has shape {shape}, which leaves no axis for samples beside "
            f"feature_axis={axis}. For a single sample pass X[None], or use "
            "to_projection()."
        )
    if not all(-ndim <= each < ndim for each in axis):
        raise ValueError(f"feature_axis={axis} is out of range for shape {shape}.")
    positions = tuple(each % ndim for each in axis)
    if len(set(positions)) < len(positions):
        raise ValueError(f"feature_axis={axis} names one axis of shape {shape} twice.")
    return (min(positions),) if count == 1 else positions


def check_feature_shape(found: Shape, expected: Shape, axis: Axis) -> None:
    if found != expected:
        raise ValueError(
            f"Along feature_axis={axis}, X has shape {found}, but the fitted features "
            f"have shape {expected}. Check the order of the axes."
        )


def interleaved(
    samples: Sequence[Any], features: Sequence[Any], positions: Sequence[int]
) -> list[Any]:
    """Return an item for each axis, with those of the features at these positions."""
    placed, others = dict(zip(positions, features, strict=True)), iter(samples)
    axes = range(len(samples) + len(features))
    return [placed[axis] if axis in placed else next(others) for axis in axes]


def among_themselves(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the same axes in an array that has all its samples' axes in front of them."""
    # Axes that count from the end come after those that count from the front.
    ranked = sorted(axes, key=lambda axis: (axis < 0, axis))
    return tuple(ranked.index(axis) - len(axes) for axis in axes)


def last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))
