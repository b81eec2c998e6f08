"""Names beside points and arrow tips, where there is room to read them.

Positions are compared in pixels, so the limits of the axes must be final.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import HOST, Array
from .._core.eigen import safe_divisor
from ._canvas import PLAIN, label, lay_out, note_above

_GAP = 3.0  # in points, between a name and what it names
_LONG_GAPS = range(10, 130, 6)  # the lengths of leader line to try, in points
_PADDING = 1.0  # in points, around each name
_SIDES = np.array([(x, y) for x in (1, 0, -1) for y in (0, 1, -1) if x or y])
_ACROSS = {1: "left", 0: "center", -1: "right"}
_UP = {1: "bottom", 0: "center", -1: "top"}
_MOST_POINTS = 60


def name_at(ax: Any, place: Array, name: str, colour: str) -> Any:
    """Write a name on a place. `find_room` then moves it to one side."""
    from matplotlib.patheffects import withStroke

    halo = withStroke(linewidth=2.5, foreground=ax.get_facecolor())
    return ax.annotate(
        label(name), place, (0, 0), textcoords="offset points", size="small",
        color=colour, path_effects=[halo], zorder=5, in_layout=False,
        annotation_clip=False, **PLAIN,
    )  # fmt: skip


def taken_boxes(ax: Any, but: Sequence[Any] = ()) -> list[Any]:
    """Return the boxes of the legend and of the names that are already in place."""
    texts = [text for text in ax.texts if text.get_text() and text not in but]
    return [each.get_window_extent() for each in (*texts, ax.get_legend()) if each]


def find_room(
    text: Any, taken: list[Any], *, never_on: Array, seldom_on: Array, gap: float = _GAP
) -> bool:
    """Move a name to a free side of its place, if there is one, and add its box to `taken`.

    A side is free if the name covers no box and no pixel of `never_on` there. The best
    covers fewest of `seldom_on`, and then faces away from the origin.
    """
    ax = text.axes
    origin, place = ax.transData.transform([(0, 0), text.xy])
    outwards = _SIDES @ (place - origin) / np.hypot(*_SIDES.T)
    sides = _SIDES[np.argsort(-outwards, stable=True)]
    boxes = [_moved(text, side, gap) for side in sides]
    free = [
        i
        for i, box in enumerate(boxes)
        if ax.bbox.count_contains(box.corners()) == 4
        and not box.count_overlaps(taken)
        and not box.count_contains(never_on)
    ]
    if free:
        best = min(free, key=lambda i: boxes[i].count_contains(seldom_on))
        taken.append(_moved(text, sides[best], gap))
    return bool(free)


def make_room(text: Any, taken: list[Any], *, seldom_on: Array) -> None:
    """Move a name as far from its place as it must, and join the two by a line."""
    ax, nothing = text.axes, seldom_on[:0]
    for gap in _LONG_GAPS:
        if find_room(text, taken, never_on=nothing, seldom_on=seldom_on, gap=gap):
            line = {"arrowstyle": "-", "color": "0.5", "lw": 0.5, "shrinkA": 0}
            ax.annotate(
                "", text.xy, text.get_position(), textcoords="offset points",
                arrowprops=line, in_layout=False,
            )  # fmt: skip
            return
    _moved(text, _SIDES[0], _GAP)  # the axes are full


def name_points(ax: Any, points: Array, names: Sequence[str], n_given: int) -> None:
    """Name and ring the points that have a name, from the outermost in, while they fit."""
    earlier = ax.get_title("right")
    note = note_above(ax, "right")
    lay_out(ax)
    dots = ax.transData.transform(points)
    # In standard deviations, or only the two ends of the first component would be named.
    distances = np.hypot(*(points / safe_divisor(HOST, points.std(axis=0))).T)
    named = [i for i in np.argsort(-distances, stable=True) if names[i]]
    tried, taken = named[:_MOST_POINTS], taken_boxes(ax)
    shown = []
    for i in tried:
        text = name_at(ax, points[i], names[i], "0.15")
        # A name on top of another named point would seem to belong to that one.
        if find_room(text, taken, never_on=dots[tried], seldom_on=dots):
            shown.append(i)
        else:
            text.remove()
    ring = {"marker": "o", "ms": 4.5, "mfc": "none", "mec": "0.15", "mew": 0.7}
    ax.plot(*points[shown].T, ls="", scalex=False, scaley=False, **ring)
    if len(shown) < n_given:
        notes = earlier, f"{len(shown)} of {n_given:,} labels"
        note.set_text(", ".join(filter(None, notes)))


def _moved(text: Any, side: Array, gap: float) -> Any:
    """Put a name on one side of its place, and return the box that it takes there."""
    x, y = side
    text.set(position=(gap * x, gap * y), ha=_ACROSS[x], va=_UP[y])
    return text.get_window_extent().padded(_PADDING * text.figure.dpi / 72)
