"""The ellipse that holds a given fraction of a group, if the group is Gaussian."""

import math
from numbers import Real
from typing import Any

import numpy as np

from .._backends import Array

_USUAL = 0.95
_FEWEST = 3  # fewer points lie on a line


def coverage_of(ellipses: Any) -> float:
    """Return the fraction that each ellipse is to hold, or 0 for no ellipses."""
    if isinstance(ellipses, bool | np.bool_):
        return _USUAL if ellipses else 0.0
    if not (isinstance(ellipses, Real) and 0 < float(ellipses) < 1):
        raise ValueError(
            f"ellipses={ellipses!r} must be True, False or a fraction between 0 and 1."
        )
    return float(ellipses)


def draw_ellipse(ax: Any, points: Array, coverage: float, colour: Any) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Ellipse

    if len(points) < _FEWEST:
        return
    variances, directions = np.linalg.eigh(np.cov(points.T))
    # The squared Mahalanobis distance is χ² with two degrees of freedom.
    squared_radius = -2 * math.log1p(-coverage)
    width, height = 2 * np.sqrt(squared_radius * variances.clip(0))
    angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
    style = {"edgecolor": colour, "facecolor": to_rgba(colour, 0.08), "zorder": 0.9}
    ax.add_patch(Ellipse(points.mean(axis=0), width, height, angle=angle, **style))
    ax.autoscale_view()
