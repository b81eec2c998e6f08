"""The rule for combining two labelled objects: match them by label, or raise."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np

from .._errors import warn
from .plain import restored
from .record import Coordinate, Dimension, Labels

# For each expected label, where it was found; None if nothing has to move.
Order = list[int] | None

_LISTED = 5  # the most labels that an error message lists
# One grid may be stored in float32 in one file and in float64 in another.
_COORDINATE_ROUNDING = 1e-6


def match(
    found: Labels | None,
    expected: Labels | None,
    what: str = "X",
    *,
    reorder: bool = True,
) -> list[Order]:
    """Return the order that each dimension of `found` must take to agree with `expected`.

    The two must have their dimensions in the same order, or else they are flattened and
    compared. A dimension without labels is matched by position, as are the cases in
    `_by_position`. With `reorder=False`, the same labels in another order are an error, as
    scikit-learn requires for a frame.
    """
    if found is None or expected is None:
        return [None] * (1 if found is None else len(found.dimensions))
    pairs = list(zip(found.dimensions, expected.dimensions, strict=False))
    if found.dims != expected.dims and not (found.of_frame or expected.of_frame):
        crossed = len(pairs) > 1 and set(found.dims) & set(expected.dims)
        if crossed or not reorder:
            raise ValueError(
                f"The dimensions of {what} are {found.dims}, not {expected.dims}. Rename "
                "or transpose them."
            )
    if len(found.dimensions) != len(expected.dimensions):
        pairs = [(found.flat, expected.flat)]
    if len(pairs) == 1:
        pairs = [(_labelled_like(expected, found), _labelled_like(found, expected))]
    orders = [_order(*pair, what, reorder) for pair in pairs]
    if found.coordinates and found.shape == expected.shape:
        _check_coordinates(found, expected, orders, what)
    return orders


def overlap(found: Labels, expected: Labels) -> bool:
    """Say whether two records have any label in common."""
    return bool(found and expected) and _overlap(found.flat, expected.flat)


def _labelled_like(other: Labels, labels: Labels) -> Dimension:
    """Return `labels` as one dimension, to be matched with `other`.

    If that dimension has no index, its labels come from coordinates that have the names or
    the text of `other`. xarray's `reset_index` leaves labels in such coordinates.
    """
    own, theirs = labels.flat, other.flat
    if labels or not other or theirs.is_numbered or len(labels.dimensions) > 1:
        return own
    coordinates = {
        restored(each.name): restored(each.values)
        for each in labels.coordinates
        if each.values is not None
    }
    if (levels := _levels(theirs)) and coordinates.keys() >= set(levels):
        import pandas

        arrays = [coordinates[level] for level in levels]
        return Dimension.of(
            pandas.MultiIndex.from_arrays(arrays, names=levels), own.name
        )
    for name, values in coordinates.items():
        candidate = Dimension.of(values, own.name)
        has_same_text = candidate.is_text and set(candidate.text) == set(theirs.text)
        if name in other.dims or has_same_text:
            return candidate
    return own


def _overlap(found: Dimension, expected: Dimension) -> bool:
    pairs = _spellings(found, expected)
    return any(not set(ours).isdisjoint(theirs) for ours, theirs in pairs)


def _order(found: Dimension, expected: Dimension, what: str, reorder: bool) -> Order:
    if None in (found.labels, expected.labels) or found.labels == expected.labels:
        return None
    for ours, theirs in _spellings(found, expected):
        if ours == theirs:
            return None
        places = {label: at for at, label in enumerate(ours)}
        if len(places) == len(ours) == len(theirs) and places.keys() == set(theirs):
            if not reorder:
                raise _refusal(found, expected, what, reorder, shuffled=True)
            return [places[label] for label in theirs]
        # Rows that were drawn with replacement repeat some labels, and lack others.
        is_resampled = len(set(theirs)) < len(theirs) and places.keys() >= set(theirs)
        if reorder and is_resampled and len(places) == len(ours):
            _check_no_reset(found, expected, what)
            return [places[label] for label in theirs]
    if found.size == expected.size and _by_position(found, expected, what, reorder):
        return None
    raise _refusal(found, expected, what, reorder, shuffled=False)


def _check_no_reset(found: Dimension, expected: Dimension, what: str) -> None:
    """Refuse default numbers for rows whose own may be left from joining several tables."""
    numbers = set(map(int, expected.text)) if found.is_numbered else set()
    is_run = numbers and max(numbers) - min(numbers) < len(numbers)
    if is_run and found.size == expected.size:
        raise ValueError(
            f"X repeats the row numbers {min(numbers)} to {max(numbers)}, so {what} could "
            f"go with them or go by position. Pass {what}.loc[X.index] for the first, or "
            "a plain array for the second."
        )


def _by_position(
    found: Dimension, expected: Dimension, what: str, reorder: bool
) -> bool:
    """Say whether differing labels may be matched by position, and warn if in doubt."""
    frames = not reorder and found.name is None and expected.name is None
    if found.is_numbered and reorder:  # a series made of a plain array
        return True
    if found.is_numbered and not (frames and int in map(type, expected.text)):
        cause = f"{what} has no feature names, but the fit had"
    elif expected.is_numbered and not frames:
        cause = f"{what} has labels, but the data had only numbers"
    elif found.name != expected.name and not _overlap(found, expected):
        # They name different things, as a frame's colours and an xarray's wavelengths do.
        cause = f"{what} has labels of another dimension, and none of those expected"
    else:
        return False
    warn(
        f"{cause}, so it is taken by position. If that is right, pass a plain array.",
        UserWarning,
    )
    return True


def _spellings(
    found: Dimension, expected: Dimension
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield both sides' labels as objects, and then as text.

    Text is needed because polars, Arrow and the older file formats have only text labels.
    """
    yield _keys(found, like=expected), _keys(expected, like=expected)
    if _levels(found) != _levels(expected) and {*_levels(found)} == {
        *_levels(expected)
    }:
        return
    for ours in _texts(found):
        for theirs in _texts(expected):
            yield ours, theirs


def _keys(dimension: Dimension, like: Dimension) -> list[Any]:
    labels, ours, theirs = dimension.objects, _levels(dimension), _levels(like)
    if ours != theirs and set(ours) == set(theirs):  # (x, y) is not (y, x)
        labels = dimension.to_pandas().reorder_levels(theirs).tolist()
    return list(map(_key, labels))


def _key(label: Any) -> Any:
    """Return a hashable, comparable key that is equal for equal labels."""
    if isinstance(label, str | int | datetime | timedelta):
        return label
    if isinstance(label, tuple):
        return tuple(map(_key, label))
    if isinstance(label, Real):
        return label if math.isfinite(label) else None
    return str(label)


def _levels(dimension: Dimension) -> list[Any]:
    return list(dimension.to_pandas().names) if dimension.labels[0] == "multi" else []


def _texts(dimension: Dimension) -> Iterator[list[str]]:
    yield list(map(str, dimension.text))
    if dimension.labels[0] != "list":  # NumPy and pandas format dates differently
        index = dimension.to_pandas()
        in_utc = index.tz_convert(None) if getattr(index, "tz", None) else index
        yield list(map(str, in_utc.values))


def _refusal(
    found: Dimension, expected: Dimension, what: str, reorder: bool, *, shuffled: bool
) -> ValueError:
    ours, theirs = (set(map(str, each.text)) for each in (found, expected))
    extra, lacking = sorted(ours - theirs), sorted(theirs - ours)
    if not reorder and found.name is None:  # in scikit-learn's words, which it checks
        message = "The feature names should match those that were passed during fit.\n"
        groups = {
            "unseen at fit time": extra,
            "seen at fit time, yet now missing": lacking,
        }
        for title, group in groups.items():
            if group and not shuffled:
                listed = group[:_LISTED] + ["..."] * (len(group) > _LISTED)
                lines = "".join(f"- {label}\n" for label in listed)
                message += f"Feature names {title}:\n{lines}"
        if shuffled or not (extra or lacking):
            message += "Feature names must be in the same order as they were in fit.\n"
        return ValueError(message + "Select the fitted columns, in their order.")
    groups = {"has": extra, "lacks": lacking}
    causes = [
        f"{verb} {', '.join(group[:_LISTED])}{' and others' * (len(group) > _LISTED)}"
        for verb, group in groups.items()
        if group
    ]
    cause = " and ".join(causes) or "repeats some, or has them in another order"
    kind = "labels"
    if found.name is not None:
        kind = f"coordinates along {restored(found.name)!r}"
    return ValueError(
        f"The {kind} differ from those that {what} must have: it {cause}. Select or "
        f"reindex {what} to match, or pass a plain array to go by position."
    )


def _check_coordinates(
    found: Labels, expected: Labels, orders: list[Order], what: str
) -> None:
    """Compare coordinates where labels do not identify places, as on a curvilinear grid."""
    pairs = zip(found.dimensions, expected.dimensions, strict=True)
    vague = {
        ours.name
        for ours, theirs in pairs
        if None in (ours.labels, theirs.labels) or theirs.counts_from_zero
    }
    moves = dict(zip((each.name for each in found.dimensions), orders, strict=True))
    known = {(c.name, c.dims): c for c in expected.coordinates if c.values is not None}
    for ours in found.coordinates:
        other = known.get((ours.name, ours.dims))
        if ours.values is None or other is None or vague.isdisjoint(ours.dims):
            continue
        if not _agree(ours, other, [moves[dim] for dim in ours.dims]):
            name = restored(ours.name)
            raise ValueError(
                f"The coordinate {name!r} differs from the one that {what} must have, so "
                f"{what} is on a different or flipped grid. Put it on the same grid, or "
                f"match by position with drop_vars({name!r})."
            )


def _agree(found: Coordinate, expected: Coordinate, orders: list[Order]) -> bool:
    if found.values == expected.values and not any(orders):
        return True
    ours, theirs = restored(found.values), restored(expected.values)
    for axis, order in enumerate(orders):
        ours = ours if order is None else ours.take(order, axis)
    if ours.dtype.kind == theirs.dtype.kind == "f":
        return bool(np.allclose(ours, theirs, _COORDINATE_ROUNDING, 0, equal_nan=True))
    if ours.dtype.kind == theirs.dtype.kind != "O":
        return bool(np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "mM"))
    return list(map(_key, ours.flat)) == list(map(_key, theirs.flat))
