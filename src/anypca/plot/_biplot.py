"""Samples and features in one plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._analysis.summary import feature_labels, strongest
from .._api.estimator import Estimator
from .._backends import HOST, Array
from ._canvas import PLAIN, axes, label
from ._scatter import check_components, scores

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
    ax = scores(fitted, X, color, components=components, ax=axes(ax, (9.5, 6.4)))
    width, height = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
    # The margins hold the labels.
    ax.set(xlim=(-1.6 * width, 1.6 * width), ylim=(-height, height))
    tips = arrows[rows] / (abs(arrows[rows] / [width, height]).max() / 0.8 or 1.0)
    arrow = {"arrowstyle": "->", "color": _INK, "lw": 0.9, "shrinkA": 0, "shrinkB": 0}
    for tip in tips:
        ax.annotate("", tip, (0, 0), arrowprops=arrow)
    for side in (-1, 1):
        mine = np.flatnonzero((tips[:, 0] >= 0) == (side > 0))
        mine = mine[np.argsort(tips[mine, 1])]
        levels = _spread(0.5 + tips[mine, 1] / (2 * height))
        edge = 0.5 + side * (abs(tips[mine, 0]).max(initial=0) / (3.2 * width) + 0.03)
        leader = {"arrowstyle": "-", "color": "0.6", "lw": 0.4}
        for i, level in zip(mine, levels, strict=True):
            ax.annotate(
                label(names[rows[i]]), tips[i], (edge, level),
                textcoords="axes fraction", size="small", color=_INK, va="center",
                ha="left" if side > 0 else "right",
                arrowprops=leader | {"relpos": (side < 0, 0.5)}, **PLAIN,
            )  # fmt: skip
    return ax


def _spread(levels: Array) -> Array:
    """Move rising heights until they are a line apart, and inside the axes."""
    steps = _LINE * np.arange(len(levels))
    slack = levels - steps
    raised = np.maximum.accumulate(slack)
    lowered = np.minimum.accumulate(slack[::-1])[::-1]
    room = _TOP - steps.max(initial=0)
    return np.clip((raised + lowered) / 2, 1 - _TOP, room) + steps
