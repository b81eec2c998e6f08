"""Plots of the fit alone."""

from typing import Any

import numpy as np

from .._analysis.summary import feature_labels, strongest
from .._api.estimator import Estimator, checked_model
from .._backends import HOST
from ._canvas import PLAIN, axes, label

_BARS, _FEATURES, _COMPONENTS = 60, 40, 20


def scree(fitted: Estimator, *, ax: Any = None) -> Any:
    """Draw each component's share of the variance and the running sum; return `ax`.

    After `n_components="parallel"` it also draws the share that noise would reach.
    """
    model = checked_model(fitted)
    shares = 100 * HOST.asarray(fitted.explained_variance_ratio_)
    ax, at = axes(ax, (6.4, 4.0)), np.arange(1, len(shares) + 1)
    few = len(shares) <= _BARS
    if few:
        ax.bar(at, shares, label="each component")
    else:  # bars would be thinner than a pixel
        ax.fill_between(at, shares, step="mid", color="C0", label="each component")
    ax.plot(at, shares.cumsum(), ".-" if few else "-", color="C1", label="cumulative")
    if model.thresholds is not None:
        noise = 100 * HOST.asarray(model.thresholds) / model.total
        label = "parallel analysis, 95%"
        ax.plot(at, noise, "_--", color="C3", markersize=14, label=label)
    ax.set(xlabel="Component", ylabel="Share of variance (%)", ylim=(0, 103))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.margins(x=0.01)
    ax.legend(frameon=False, loc="best")
    return ax


def loadings(fitted: Estimator, *, ax: Any = None) -> Any:
    """Draw the loadings as a heat map; return `ax`.

    It shows the first 20 components and the 40 features that load them most.
    """
    model = checked_model(fitted)
    values = HOST.asarray(fitted.loadings_[:, : min(model.k, _COMPONENTS)])
    rows, names = strongest(values, _FEATURES), feature_labels(model)
    values, k = values[rows], values.shape[1]
    ax = axes(ax, (max(5.0, 3.6 + 0.3 * k), max(3.0, 1.0 + 0.2 * len(rows))))
    reach = abs(values).max() or 1.0
    image = ax.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    ax.set_xticks(range(k), [f"PC{i + 1}" for i in range(k)], rotation=90 * (k > 4))
    ax.set_yticks(range(len(rows)), [label(names[i]) for i in rows], **PLAIN)
    ax.tick_params(labelsize="small", length=0)
    if len(rows) < model.d:
        ax.set_title(f"The {len(rows)} strongest of {model.d:,} features")
    ax.figure.colorbar(image, ax=ax, label="Loading")
    return ax
