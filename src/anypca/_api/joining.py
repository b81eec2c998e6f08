"""What must agree between streams that are merged, or reduced over ranks."""

import math
from typing import Any

from .._fit.stream.state import Stream
from .._labels import match
from .._options import Options
from .._shapes import Axis, among_themselves, as_tuple

Description = dict[str, Any]

_AS_STORED = "as stored"
IS_FINAL = (
    "This fit is too wide to have kept its covariance, so no rows can be added to it. Call "
    "fit on all the rows, or start again with a sketch_size."
)


def described(
    stream: Stream | None,
    options: Options,
    axis: Axis,
    stack_axis: Axis = None,
    half_life: float | None = None,
) -> Description:
    labels: Any = stream and stream.names
    shape = () if labels is None else labels.shape
    is_blank = not stream and axis is None
    return {
        "center": options.center,
        "standardize": options.standardize,
        "ddof": options.ddof,
        "number of features": stream.n_features if stream else None,
        "number of stack axes": len(as_tuple(stack_axis)) or (0 if stream else None),
        "shape of the stack": stream.stack if stream else None,
        "order of the stack axes": None
        if stack_axis is None
        else _order_of(stack_axis),
        "being complex": stream.is_complex if stream else None,
        "shape of the features": shape if shape[1:] else None,
        "order of the feature axes": None if is_blank else _order_of(axis),
        "being sketched": bool(stream.sketch_size) if stream else None,
        "half_life": half_life or math.inf,
        "labels": labels,
        "axes": (axis, stack_axis),
        "final": bool(stream and stream.is_final),
    }


def needs_naming(axis: Axis) -> bool:
    """Say whether an estimator with no `feature_axis` would read these rows wrongly."""
    if isinstance(axis, tuple):
        return _order_of(axis) != _AS_STORED or 0 in axis
    return axis not in (None, -1)


def _order_of(axis: Axis) -> tuple[int, ...] | str:
    """Return the order in which several axes are flattened."""
    order = among_themselves(axis) if isinstance(axis, tuple) else ()
    return _AS_STORED if list(order) == sorted(order) else order


def check_match(mine: Description, theirs: Description) -> None:
    if mine["final"] or theirs["final"]:
        raise ValueError(IS_FINAL)
    for what, value in mine.items():
        if (
            what not in ("labels", "axes")
            and None not in (value, theirs[what])
            and value != theirs[what]
        ):
            raise ValueError(
                f"Cannot merge streams that differ in {what}: {value!r} and "
                f"{theirs[what]!r}. Feed both the same features, with the same options."
            )
    try:
        match(theirs["labels"], mine["labels"], "the other stream", reorder=False)
    except ValueError as error:
        raise ValueError(
            f"Cannot merge streams that differ in coordinates or feature names. {error}"
        ) from None
