"""The scree plot and the heat map of loadings, which need no samples."""

from typing import Any

import numpy as np

from .._api.estimator import Estimator, checked_model
from .._backends import HOST, Array
from .._docs import documented
from .._model.model import Model
from .._model.summary import feature_labels, strongest
from ._canvas import PLAIN, axes, label

_BARS, _FEATURES, _COMPONENTS = 60, 40, 20
_TICKS = 15  # up to this many components, each has its own tick
_TOP = 103.0  # the end of an axis of percentages, which leaves room for a marker at 100
_HEADROOM = 1.1  # the end of an axis that is fitted to the bars, over the tallest


@documented
def scree(fitted: Estimator, *, ax: Any = None) -> Any:
    """Draw the explained variance ratio of each component, and the cumulative sum.

    A dashed line marks the threshold that chose the components: the fraction that their
    sum had to exceed, or the variance that each had to exceed for ``"kaiser"`` or
    ``"parallel"``. These two rules give the cumulative sum its own axis on the right.
    ``"parallel"`` also shows the first five discarded components, in grey.

    Parameters
    ----------
    $plotted_fit
    $ax

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex.
    TypeError
        If `fitted` is not an anypca estimator.
    $needs_matplotlib

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, plot
    >>> X = np.random.default_rng(0).normal(size=(100, 4)) * [4, 3, 2, 1]
    >>> ax = plot.scree(PCA().fit(X))
    >>> [round(bar.get_height()) for bar in ax.patches]  # in percent
    [54, 26, 15, 5]
    """
    model = checked_model(fitted, "anypca.plot")
    kept = 100 * HOST.asarray(fitted.explained_variance_ratio_)
    discarded, thresholds = _parallel_analysis(model)
    ratios = np.r_[kept, discarded]
    ax, at = axes(ax, (6.4, 4.0)), np.arange(1, len(ratios) + 1)
    few, k = len(ratios) <= _BARS, len(kept)
    name = "kept" if len(discarded) else "each component"
    drawn = [_bars(ax, at[:k], kept, few, color="C0", label=name)]
    if len(discarded):
        drawn.append(_bars(ax, at[k:], discarded, few, color="0.7", label="discarded"))
    style = ".-" if few else "-"
    (cumulative,) = ax.plot(at, ratios.cumsum(), style, color="C1", label="cumulative")
    drawn.append(cumulative)
    top, rule, mean = _TOP, fitted.n_components, 100 / model.dimension
    # A rule has not chosen these components if `max_components` has cut them short, or if
    # it was set after the fit.
    if len(thresholds):
        name = "parallel analysis, 95%"
        drawn += ax.plot(at, thresholds, f"{style}-", color="C3", label=name)
    elif rule == "kaiser" and kept[-1] > mean:
        thresholds = np.array([mean])
        drawn.append(_level(ax, mean, "mean variance (Kaiser)"))
    elif (
        isinstance(rule, float | np.floating)
        and kept[:-1].sum() <= 100 * rule < kept.sum()
    ):
        drawn.append(_level(ax, 100 * rule, f"{100 * rule:.6g}% of the variance"))
    has_two_axes = len(thresholds) > 0
    if has_two_axes:
        # On a scale up to 100%, the crossing would often be too small to see.
        top = _HEADROOM * max(ratios.max(), thresholds.max())
        _move_to_right_axis(ax, cumulative, top / _TOP)
    ax.set(xlabel="Principal component", ylabel="Explained variance (%)", ylim=(0, top))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    if model.selection:  # the positions are not these components' numbers
        step = -(-k // _TICKS)
        ax.set_xticks(at[:k:step], [str(i + 1) for i in model.selection[::step]])
    elif len(at) <= _TICKS:
        ax.set_xticks(at)
    ax.margins(x=0.01)
    others = [each for each in ax.get_legend_handles_labels()[0] if each not in drawn]
    # Bars of similar height can fill the axes, and then the legend needs a background.
    ax.legend(
        handles=others + drawn,
        frameon=has_two_axes,
        edgecolor="none",
        loc="best",
    )
    return ax


def _parallel_analysis(model: Model) -> tuple[Array, Array]:
    """Return the first discarded variances and all thresholds, in % of the total."""
    discarded = thresholds = np.zeros(0)
    if model.thresholds is None:
        return discarded, thresholds
    if model.first_discarded is not None:
        discarded, thresholds = HOST.asarray(model.first_discarded)
    thresholds = np.r_[HOST.asarray(model.thresholds), thresholds]
    return 100 * discarded / model.total, 100 * thresholds / model.total


def _level(ax: Any, height: float, name: str) -> Any:
    return ax.axhline(height, linestyle="--", linewidth=1, color="C3", label=name)


def _bars(ax: Any, at: Array, heights: Array, few: bool, **style: Any) -> Any:
    if few:
        return ax.bar(at, heights, **style)
    # Separate bars would be thinner than a pixel.
    edges, heights = np.r_[at - 0.5, at[-1] + 0.5], np.r_[heights, heights[-1]]
    return ax.fill_between(edges, heights, step="post", linewidth=0, **style)


def _move_to_right_axis(ax: Any, line: Any, factor: float) -> None:
    """Draw a line `factor` times as high, and add an axis that gives its true values."""
    from matplotlib.transforms import Affine2D

    line.set_transform(Affine2D().scale(1, factor) + ax.transData)
    there_and_back = (lambda y: y / factor, lambda y: y * factor)
    right = ax.secondary_yaxis("right", functions=there_and_back)
    right.set_ylabel("Cumulative (%)", color=line.get_color())
    right.tick_params(colors=line.get_color())


@documented
def loadings(fitted: Estimator, *, ax: Any = None) -> Any:
    """Draw the loadings as a heat map, with a row for each feature.

    The map shows `loadings_` for at most the first 20 components. If there are more than
    40 features, it shows the 40 with the largest loadings on those components.

    Parameters
    ----------
    $plotted_fit
    $ax

    $returns_axes

    Raises
    ------
    ValueError
        If the estimator is not fitted or is complex.
    TypeError
        If `fitted` is not an anypca estimator.
    $needs_matplotlib

    Examples
    --------
    >>> import numpy as np
    >>> from anypca import PCA, plot
    >>> X = np.random.default_rng(0).normal(size=(100, 4)) * [4, 3, 2, 1]
    >>> ax = plot.loadings(PCA(2).fit(X))
    >>> ax.images[0].get_array().shape
    (4, 2)
    """
    model = checked_model(fitted, "anypca.plot")
    values = HOST.asarray(fitted.loadings_[:, : min(model.k, _COMPONENTS)])
    rows, names = strongest(values, _FEATURES), feature_labels(model)
    values, k = values[rows], values.shape[1]
    ax = axes(ax, (max(5.0, 3.6 + 0.3 * k), max(3.0, 1.0 + 0.2 * len(rows))))
    reach = abs(values).max() or 1.0
    image = ax.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    ax.set_xticks(range(k), model.titles[:k], rotation=90 * (k > 4))
    ax.set_yticks(range(len(rows)), [label(names[i]) for i in rows], **PLAIN)
    ax.tick_params(labelsize="small", length=0)
    if len(rows) < model.d:
        ax.set_title(f"The {len(rows)} strongest of {model.d:,} features")
    ax.figure.colorbar(image, ax=ax, label="Loading")
    return ax
