"""Fit rows with missing values: exactly if only whole columns are missing, or by EM."""

from dataclasses import replace
from functools import partial

from ..._backends import HOST, ArraySpec, memory
from ..._core.model import Model
from ..._core.scaling import column_scaling
from ..._data import DataMatrix
from ..._data.filled import filled_with
from ..._errors import MissingValuesError
from ..._options import Options
from .. import pipeline
from ..chunked import in_pieces_or_whole
from . import em
from .columns import observed_columns

# EM holds about five float64 matrices of k × k for each column.
_BYTES_PER_PAIR = 40.0


def fit(data: DataMatrix, options: Options, output: ArraySpec) -> Model:
    def exact(data: DataMatrix, options: Options) -> Model:
        return pipeline.fit(in_pieces_or_whole(data, options), options, output).model

    try:
        return exact(data, options)
    except MissingValuesError:
        columns = observed_columns(data)
    absent = columns.observed == 0
    if absent.all():
        raise ValueError("X has no observed value. Check its mask or fill value.")
    if absent.any():
        weights = HOST.xp.where(absent, 0.0, options.feature_weight or 1.0)
        options = replace(options, feature_weight=tuple(weights.tolist()))
    at_means = data.prepared(partial(filled_with, columns.means))
    if not columns.missing[~absent].any():
        model = exact(at_means, options)
    else:
        k = _count(options, data.d, columns.weight, output.factorization)
        scaling = column_scaling(columns.moments(), options, output.eps)
        # The start is the fit with missing values at their means, which also checks all
        # else. It takes the observed entries' scaling, and not its own.
        weights = tuple((em.column_gains(scaling, options) ** 2).tolist())
        rough = replace(
            options, n_components=k, standardize=False, tol=0.0, feature_weight=weights
        )
        model = em.fit(data, exact(at_means, rough), scaling, options)
    return replace(model, absent=output.copy(absent * 1.0)) if absent.any() else model


def _count(options: Options, width: int, weight: float, float64: ArraySpec) -> int:
    """Return how many components EM is to find, if it can."""
    asked, d = options.n_components, options.dimension(width)
    if not isinstance(asked, int | None) or (asked or d) > weight - 2 or d < 2:
        raise ValueError(
            f"With missing values, n_components={asked!r} cannot be estimated from "
            f"{weight:g} samples of {d} features. Pass a count, well below the number of "
            "samples."
        )
    k = asked or d
    if not memory.fits(float64, size := _BYTES_PER_PAIR * width * min(k + 1, d) ** 2):
        raise memory.too_large(
            float64, size, f"EM for {k} components", "Ask for fewer."
        )
    return k
