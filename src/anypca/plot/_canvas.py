"""Axes to draw on, and users' names as plain text."""

from typing import Any

from .._model.summary import short_label

# Without these, matplotlib reads a name like "$a or $b" as mathematics.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Any, size: tuple[float, float], *, is_3d: bool = False) -> Any:
    """Return `ax`, or if it is None, the axes of a new figure of `size` inches."""
    if ax is not None:
        if is_3d != (ax.name == "3d"):
            raise ValueError(
                "A plot of three components needs axes made with projection='3d'."
                if is_3d
                else "This plot needs 2-D axes, but ax was made with projection='3d'."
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
    return figure.add_subplot(projection="3d" if is_3d else None)


def lay_out(ax: Any) -> None:
    """Give the axes the place in the figure that they will have when they are drawn."""
    ax.get_xlim()  # matplotlib autoscales only when the limits are read
    if engine := ax.figure.get_layout_engine():
        engine.execute(ax.figure.figure)  # the whole figure, if this is a subfigure
    ax.apply_aspect()


def note_above(ax: Any, side: str) -> Any:
    """Return the small title on one side. Even a blank one keeps its room in the layout."""
    return ax.set_title(ax.get_title(side) or " ", loc=side, size="small")


def label(name: object) -> str:
    return short_label(str(name), 28)
