"""Arrows from the origin, with a name at each tip that has room for one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backends import Array
from ._canvas import lay_out
from ._labels import find_room, make_room, name_at, taken_boxes

_MARGIN = 0.04  # inside the frame, as a fraction of its size
_WIDEST_NAME = 0.35  # the fraction of the frame that a name may claim beside the data
_FAINT = 0.35  # the opacity of an arrow that has no name
_STEPS = 100  # an arrow is tested for collisions at this many points
_ROUNDS = 16  # each cuts the error of the scale by at least a quarter


@dataclass(frozen=True, kw_only=True)
class Arrow:
    tip: Array
    name: str
    colour: str
    is_asked_for: bool = False  # it is then named even if that takes a leader line


def draw_arrows(ax: Any, arrows: list[Arrow]) -> int:
    """Draw arrows over what `ax` already shows, and return how many have their names.

    The longest are named first. No name touches another name, a named arrow or a tip,
    and the other arrows are faint, so each name can be traced to its arrow.
    """
    tips = np.array([arrow.tip for arrow in arrows])
    texts = [name_at(ax, each.tip, each.name, each.colour) for each in arrows]
    _fit_limits(ax, tips, np.array([text.get_window_extent().size for text in texts]))
    shafts = np.array(
        [ax.transData.transform(np.linspace(0, tip, _STEPS)) for tip in tips]
    )
    taken = taken_boxes(ax, but=texts)
    every_shaft = shafts.reshape(-1, 2)
    named: list[int] = []
    lengths, can_wait = np.hypot(*tips.T), [not each.is_asked_for for each in arrows]
    for i in np.lexsort([-lengths, can_wait]):
        must = arrows[i].is_asked_for
        is_clear = not any(box.count_contains(shafts[i]) for box in taken)
        dark_or_tips = np.vstack([*(shafts[j] for j in (*named, i)), shafts[:, -1]])
        has_room = (must or is_clear) and find_room(
            texts[i], taken, never_on=dark_or_tips, seldom_on=every_shaft
        )
        if must and not has_room:
            make_room(texts[i], taken, seldom_on=every_shaft)
        if must or has_room:
            named.append(i)
        else:
            texts[i].remove()
        _draw(ax, arrows[i], i in named)
    return len(named)


def _draw(ax: Any, arrow: Arrow, is_named: bool) -> None:
    style = {"arrowstyle": "->", "color": arrow.colour, "shrinkA": 0, "shrinkB": 0}
    weight = {"lw": 1.1} if is_named else {"lw": 0.7, "alpha": _FAINT}
    ax.annotate("", arrow.tip, (0, 0), arrowprops=style | weight, in_layout=False)


def _fit_limits(ax: Any, tips: Array, name_sizes: Array) -> None:
    """Show the data, the tips and their names, on one scale so that angles are true."""
    corners = ax.dataLim.get_points()
    data = np.vstack([tips, [0, 0], corners[np.isfinite(corners).all(axis=1)]])
    if not data.any():
        data = np.array([[-1.0, -1.0], [1.0, 1.0]])
    lay_out(ax)
    room = ax.bbox.size
    overhangs = np.sign(tips) * np.minimum(name_sizes, _WIDEST_NAME * room)
    unit = 0.0  # data units per pixel
    # Names have a size in pixels, so the room that they need depends on the scale.
    for _ in range(_ROUNDS):
        shown = np.vstack([data, tips + unit * overhangs])
        low, high = shown.min(axis=0), shown.max(axis=0)
        unit = ((high - low) / (room * (1 - 2 * _MARGIN))).max()
    xlim, ylim = ((low + high) / 2 + np.outer([-0.5, 0.5], unit * room)).T
    ax.set(xlim=xlim, ylim=ylim, aspect="equal")
    lay_out(ax)
