"""Check data and weights, and word what is wrong with them."""

import math
import warnings
from dataclasses import replace
from inspect import currentframe
from pathlib import Path
from typing import Any

from ._backend import Array, Place, Sparse, as_array, detach, fastest_view, place_of
from ._rows import Rows, Weights

_PACKAGE = str(Path(__file__).parent)


class NotFittedError(ValueError, AttributeError):
    """An estimator was used before it was fitted."""


def warn(message: str) -> None:
    """Warn at the user's line, however deep the call."""
    frame, level = currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def feature_position(shape: tuple[int, ...], axis: int | None, *, fitting: bool) -> int:
    """Return the axis that holds the features, counted from the front."""
    ndim = len(shape)
    if ndim < 2:
        raise ValueError(
            f"Expected 2D array, got {ndim}D array of shape {shape}. Reshape your data "
            "with X.reshape(-1, 1) for one feature or X.reshape(1, -1) for one row."
        )
    if axis is None and fitting and ndim > 2:
        raise ValueError(
            f"X has shape {shape}, which can mean two things. For one PCA over all "
            "samples, name the feature axis: feature_axis=-1 for tokens, 1 for NCHW "
            "maps. For one PCA per leading index, call anypca.pca(X, k)."
        )
    if axis is not None and not -ndim <= axis < ndim:
        raise ValueError(f"feature_axis={axis} is out of range for shape {shape}.")
    return ndim - 1 if axis is None else axis % ndim


def data_place(x: Array | Sparse) -> Place:
    return x.place if isinstance(x, Sparse) else place_of(x)


def as_rows(x: Array | Sparse, axis: int | None, *, fitting: bool) -> Rows:
    """View an array as unweighted rows."""
    x = fastest_view(x) if fitting else x
    place = data_place(x)
    position = feature_position(tuple(x.shape), axis, fitting=fitting)
    if position != x.ndim - 1:
        if isinstance(x, Sparse):
            raise ValueError("Sparse input must have its features last. Transpose it.")
        x = place.xp.moveaxis(x, position, -1)
    if fitting and x.shape[-1] == 0:
        raise ValueError(
            f"X is empty: found 0 feature(s) (shape={tuple(x.shape)}) while a minimum "
            "of 1 is required."
        )
    return Rows(x, place, Weights.equal(math.prod(x.shape[:-1])))


def weigh(rows: Rows, sample_weight: Any, name: str = "sample_weight") -> Rows:
    """Attach weights that have the shape of the sample axes."""
    if sample_weight is None:
        return rows
    place, shape = rows.place.widest, tuple(rows.data.shape[:-1])
    given = detach(as_array(sample_weight, name))
    if tuple(given.shape) != shape:
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, but the samples have shape "
            f"{shape}. Give one value per sample."
        )
    if not rows.n:
        return rows
    xp = place.xp
    w = xp.reshape(place.put(given), (-1, 1))
    least, most = float(xp.min(w)), float(xp.max(w))
    if not 0 <= least <= most < math.inf:
        raise ValueError(
            f"{name} holds {least if least < 0 else most}. Weights count rows, "
            "so each must be finite and not negative."
        )
    if most == 0:
        return replace(rows, weights=Weights(w, 0.0, 0.0, 0))
    total, heaviest = float(xp.sum(w)), int(xp.argmax(w))
    check_total(total)
    roots = xp.sqrt(w / most)
    weights = Weights(roots, total, total / most, int(xp.count_nonzero(w)), heaviest, w)
    return replace(rows, weights=weights)


def check_total(weight: float) -> None:
    if weight == math.inf:
        raise ValueError("The sum of sample_weight overflows. Scale the weights down.")


def check_width(found: int, expected: int, owner: str, what: str = "features") -> None:
    if found != expected:
        raise ValueError(
            f"X has {found} {what}, but {owner} is expecting {expected} {what} as "
            "input. Check the array, and feature_axis."
        )


def check_enough(n: int, weight: float, ddof: float) -> None:
    """Raise unless the divisor, total weight less `ddof`, is positive."""
    if n == 0:
        raise ValueError("X is empty: found 0 sample(s). Pass at least two rows.")
    if weight == 0:
        raise ValueError("sample_weight is all zero. Give some row a non-zero weight.")
    if weight <= ddof and weight == n:
        raise ValueError(
            f"X has {n} sample(s), too few for ddof={ddof:g}. Pass more rows, or "
            "lower ddof."
        )
    if weight <= ddof * (1 + 1e-6):  # weights meant to sum to 1 may miss by rounding
        raise ValueError(
            f"sample_weight sums to {weight:g}, too little for ddof={ddof:g}. Weights "
            "count rows: scale them up, or use ddof=0."
        )
    if weight < 1.05 * ddof and weight != n:
        warn(
            f"sample_weight sums to {weight:g}, so variances divide by only "
            f"{weight - ddof:.2g}. Weights count rows: if these are shares, use ddof=0."
        )


def check_finite(rows: Rows) -> None:
    """Raise at the first NaN or infinity; called once a result has shown one."""
    xp = rows.place.xp
    for span in rows.spans():
        x = detach(rows.place.put(rows.raw(span)))
        bad = ~xp.isfinite(x) & (rows.roots(span) > 0)
        if xp.any(bad):
            row, column = (int(axis[0]) for axis in xp.nonzero(bad))
            index: list[int] = []
            flat = span.start + row
            for size in reversed(rows.data.shape[:-1]):
                flat, at = divmod(flat, size)
                index.insert(0, at)
            missing = bool(xp.isnan(x[row, column]))
            raise ValueError(
                f"X contains {'NaN (a missing value)' if missing else 'infinity'}, first "
                f"at row {index[0] if len(index) == 1 else tuple(index)}, column "
                f"{rows.names[column] if rows.names else column!r}. Drop those rows or "
                "impute the values."
            )


def out_of_range(what: str, kind: str) -> ValueError:
    wider = "" if kind == "float64" else ", or convert it to a wider float type"
    return ValueError(f"{what} do not fit in {kind}. Change the units of X{wider}.")
