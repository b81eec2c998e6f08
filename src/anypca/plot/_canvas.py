"""Axes to draw on, and text that stays text."""

from typing import Any

from .._analysis.summary import short_label

# Without these, matplotlib reads a name like "$a or $b" as mathematics.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Any, size: tuple[float, float], *, solid: bool = False) -> Any:
    """Return `ax`, or new axes of a size in inches; `solid` ones are 3-D."""
    if ax is not None:
        if solid != (ax.name == "3d"):
            raise ValueError(
                "Three components need axes made with projection='3d', and any other "
                "plot needs flat ones."
            )
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "This plot needs matplotlib, which is anypca's `plot` extra. Run: pip "
            "install matplotlib"
        ) from error
    figure = plt.figure(figsize=size, layout="constrained")
    return figure.add_subplot(projection="3d" if solid else None)


def label(name: object) -> str:
    return short_label(str(name), 28)
