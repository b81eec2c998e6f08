"""Features as arrows: beside the samples, or in the circle of their correlations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import stats
from .._analysis.summary import feature_labels, strongest
from .._api.estimator import Estimator
from .._backends import HOST, Array
from .._interop import frames
from ._canvas import PLAIN, axes, label
from ._scatter import check_components, name_axes, scores

_ARROWS = 30
# As shares of the axes' height: one line of text, and the last that fits.
_LINE, _TOP = 0.032, 0.975
_INK = "#7a1f1f"


def biplot(
    fitted: Estimator,
    X: Any,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    ax: Any = None,
) -> Any:
    """Draw `scores`, with a labelled arrow for each feature's loadings; return `ax`.

    It shows the 30 longest arrows, stretched by one factor to the size of the cloud.
    """
    check_components(fitted, components, (2,))
    arrows = HOST.asarray(fitted.loadings_)[:, list(components)]
    names, rows = feature_labels(fitted._model()), strongest(arrows, _ARROWS)
    ax = scores(fitted, X, color, components=components, ax=axes(ax, (10.5, 6.0)))
    # Equal scales, or the angles between arrows would mislead.
    reach = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
    height = max(reach[1], reach[0] / 1.1)
    reach = abs(arrows[rows] / [1.1 * height, height]).max() / 0.8
    tips = arrows[rows] / (reach or 1.0)
    _draw(ax, tips, [names[row] for row in rows], [_INK] * len(rows), height)
    return ax


def circle(
    fitted: Estimator,
    X: Any = None,
    supplementary: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    ax: Any = None,
) -> Any:
    """Draw each feature's correlations with two components in the unit circle; return `ax`.

    It shows the 30 longest arrows. The `supplementary` columns, which have a row for each
    sample of `X` and took no part in the fit, are added in blue.
    """
    check_components(fitted, components, (2,))
    tips = HOST.asarray(stats.correlations(fitted))[:, list(components)]
    names, rows = feature_labels(fitted._model()), strongest(tips, _ARROWS)
    tips, names, inks = tips[rows], [names[row] for row in rows], [_INK] * len(rows)
    if (X is None) != (supplementary is None):
        raise ValueError("Supplementary columns need the rows X that they belong to.")
    if X is not None:
        more = HOST.asarray(stats.supplementary(fitted, X, supplementary))
        given = frames.read(supplementary)[1] or [
            getattr(supplementary, "name", None) or f"s{j}" for j in range(len(more))
        ]
        tips, names = np.r_[tips, more[:, list(components)]], [*names, *map(str, given)]
        inks += ["C0"] * len(more)
    ax, turn = axes(ax, (9.0, 5.6)), np.linspace(0, 2 * np.pi, 200)
    ax.plot(np.cos(turn), np.sin(turn), color="0.6", lw=0.8)
    name_axes(ax, fitted, components)
    _draw(ax, tips, names, inks, 1.1)
    return ax


def _draw(
    ax: Any, tips: Array, names: list[str], inks: list[str], height: float
) -> None:
    """Draw labelled arrows on axes of equal scales, whose margins hold the labels."""
    width = 1.1 * height
    ax.set(xlim=(-1.6 * width, 1.6 * width), ylim=(-height, height), aspect="equal")
    arrow = {"arrowstyle": "->", "lw": 0.9, "shrinkA": 0, "shrinkB": 0}
    for tip, ink in zip(tips, inks, strict=True):
        ax.annotate("", tip, (0, 0), arrowprops=arrow | {"color": ink})
    for side in (-1, 1):
        mine = np.flatnonzero((tips[:, 0] >= 0) == (side > 0))
        mine = mine[np.argsort(tips[mine, 1])]
        levels = _spread(0.5 + tips[mine, 1] / (2 * height))
        edge = 0.5 + side * (abs(tips[mine, 0]).max(initial=0) / (3.2 * width) + 0.03)
        leader = {"arrowstyle": "-", "color": "0.6", "lw": 0.4}
        for i, level in zip(mine, levels, strict=True):
            ax.annotate(
                label(names[i]), tips[i], (edge, level),
                textcoords="axes fraction", size="small", color=inks[i], va="center",
                ha="left" if side > 0 else "right",
                arrowprops=leader | {"relpos": (side < 0, 0.5)}, **PLAIN,
            )  # fmt: skip


def _spread(levels: Array) -> Array:
    """Move rising heights until they are a line apart, and inside the axes."""
    steps = _LINE * np.arange(len(levels))
    slack = levels - steps
    raised = np.maximum.accumulate(slack)
    lowered = np.minimum.accumulate(slack[::-1])[::-1]
    room = _TOP - steps.max(initial=0)
    return np.clip((raised + lowered) / 2, 1 - _TOP, room) + steps
