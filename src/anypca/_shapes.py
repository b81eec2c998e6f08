"""Which axes of an array hold its features, its samples and the fits of a stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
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
            "stack, set stack_axis, or call anypca.pca(X, k)."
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


def check_stack(found: Shape, expected: Shape, stack_axis: Axis) -> None:
    if found != expected:
        raise ValueError(
            f"Along stack_axis={stack_axis}, X has shape {found}, but the fits have shape "
            f"{expected}. Pass rows for each fit, or take the fits apart with unstack()."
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


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What each axis of the data holds. Axes are counted from the front."""

    stack: Shape
    samples: Shape
    features: Shape

    @classmethod
    def of(
        cls,
        n_axes: int,
        stack_axis: Axis,
        axis: Axis,
        count: int | None = None,
        *,
        fitting: bool = False,
    ) -> "Layout":
        """The data has `n_axes`, or scores do whose features take `count` of them."""
        named = as_tuple(axis)
        ndim = n_axes + (len(named) - count if count and named else 0)
        both = *as_tuple(stack_axis), *named
        has_room = ndim >= len(both) + (not named) + fitting
        if not has_room or not all(-ndim <= each < ndim for each in both):
            raise ValueError(
                f"X has {n_axes} axes, which are too few for stack_axis={stack_axis} "
                f"and feature_axis={axis}, beside its samples."
            )
        if len({each % ndim for each in both}) < len(both):
            raise ValueError(
                f"stack_axis={stack_axis} and feature_axis={axis} name one of the "
                f"{n_axes} axes of X twice."
            )
        stack = tuple(each % ndim for each in as_tuple(stack_axis))
        rest = [each for each in range(ndim) if each not in stack]
        if fitting and not named and len(rest) > 2:
            raise ValueError(
                f"X has {n_axes} axes, so stack_axis={stack_axis} leaves {len(rest)} "
                "that could hold the features. Set feature_axis: -1 for tokens, or 1 for "
                "NCHW maps."
            )
        features = tuple(each % ndim for each in named) or (rest[-1],)
        samples = tuple(each for each in rest if each not in features)
        return cls(stack=stack, samples=samples, features=features)

    @property
    def ndim(self) -> int:
        return len(self.stack) + len(self.samples) + len(self.features)

    def order(self, count: int) -> Shape:
        """List the axes of the stack, of the samples and of the features, in turn.

        The features of the array take `count` axes: all of theirs, one, or none.
        """
        features = self.features if count > 1 else (min(self.features),)[:count]
        axes = *self.stack, *self.samples, *features
        return tuple(map(sorted(axes).index, axes))

    def back(self, count: int) -> Shape:
        """Return the permutation that undoes `order`."""
        order = self.order(count)
        return tuple(order.index(at) for at in range(len(order)))

    def of_scores(self) -> "Layout":
        order, count = self.order(1), len(self.stack)
        return Layout(stack=order[:count], samples=order[count:-1], features=order[-1:])

    def grid(self, shape: Shape) -> Shape:
        """Return the data's shape without its features, which is that of its weights."""
        return tuple(n for at, n in enumerate(shape) if at not in self.features)

    def in_grid(self, axes: Shape) -> Shape:
        return tuple(at - sum(each < at for each in self.features) for at in axes)

    def axes_of(
        self,
        found: Shape,
        grid: Shape,
        name: str,
        *,
        known: Shape = (),
        starts_with_batch: bool = False,
    ) -> Shape:
        """Say which of the grid's axes some values have, as they may lack the others.

        Their lengths must show it, unless `known` axes fit them.
        """
        is_whole = len(found) == len(grid)
        ways = [
            axes
            for axes in combinations(range(len(grid)), len(found))
            if all(
                n == grid[at] or (n == 1 and is_whole)
                for n, at in zip(found, axes, strict=True)
            )
        ]
        if known in ways:
            ways = [known]
        elif starts_with_batch:
            ways = [axes for axes in ways if axes[:1] == (0,)] or ways
        shapes = sorted({with_ones(found, axes, len(grid)) for axes in ways})
        if len(shapes) == 1 and found:
            return ways[0]
        remedy = "Give one value per sample."
        if shapes[1:]:
            remedy = (
                f"It could mean {' or '.join(map(str, shapes))}. Reshape it to one."
            )
        raise ValueError(
            f"{name} has shape {found}, but the samples have shape {grid}. {remedy}"
        )


def with_ones(shape: Shape, axes: Shape, ndim: int) -> Shape:
    """Put a shape's lengths on these axes, and 1 on the others."""
    return tuple(shape[axes.index(at)] if at in axes else 1 for at in range(ndim))


def without_stack(axis: Axis, stack_axis: Axis, ndim: int) -> Axis:
    """Return the `feature_axis` of one matrix, counted from the same end as before."""
    if axis is None or stack_axis is None:
        return axis
    stack = [each % ndim for each in as_tuple(stack_axis)]

    def moved(given: int) -> int:
        if given < 0:
            return given + sum(each > given + ndim for each in stack)
        return given - sum(each < given for each in stack)

    return tuple(map(moved, axis)) if isinstance(axis, tuple) else moved(axis)


def as_tuple(axis: Axis) -> Shape:
    return () if axis is None else axis if isinstance(axis, tuple) else (axis,)
