"""Reorder labelled values to match the labels of features or of samples."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .._backends import HOST, Array, as_array, is_dtensor, spec_of
from .._labels import Labels, match, overlap
from .._shapes import Axis, feature_positions
from . import dask, frames, xarray


def in_column_order(matrix: Any) -> Any:
    """Put the rows of a square pandas frame in the order of its columns."""
    if not (frames.is_pandas(matrix) and matrix.ndim == 2):
        return matrix
    rows, columns = matrix.axes
    are_alike = rows.is_unique and columns.is_unique and set(rows) == set(columns)
    return matrix.reindex(columns) if are_alike and not _is_default(rows) else matrix


def _is_default(index: Any) -> bool:
    """Say whether this is pandas' default index, or a Dask partition of it."""
    return getattr(index, "step", None) == 1


def own_labels(X: Any, axis: Axis = None) -> Labels | None:
    """Return the labels of a frame's columns, or along an xarray's axis, or its last."""
    if xarray.is_labelled(X):
        return (
            xarray.features_of(X, _feature_dims(X, None, axis)) if X.ndim > 1 else None
        )
    return frames.labels_of(X) if frames.is_frame(X) else None


def expected_scores(X: Any, ours: Labels) -> Labels | None:
    """Return the labels that scores must have, or None if they go by position.

    A pipeline may rename scores, so a frame must match `ours` only if it has at least one
    of those labels.
    """
    if xarray.is_labelled(X) and set(ours.dims) <= set(X.dims):
        return ours
    if len(ours.dimensions) > 1 and not frames.is_frame(X):
        return ours
    found = own_labels(X)
    return ours if found and overlap(found, ours) else None


def in_order(
    x: Array, found: Labels | None, expected: Labels | None, what: str
) -> Array:
    """Reorder the last axis of `x` from the labels `found` to the labels `expected`."""
    if found is None or expected is None:
        return x
    if set(found.dims) == set(expected.dims) and found.dims != expected.dims:
        places = xarray.write(HOST.xp.arange(x.shape[-1]), found, None, (), None)
        return _taken(x, for_features(places, expected, what))
    orders = match(found, expected, what)
    if not any(orders):
        return x
    places = HOST.xp.arange(x.shape[-1]).reshape(found.shape if orders[1:] else -1)
    for axis, order in enumerate(orders):
        places = places if order is None else places.take(order, axis)
    return _taken(x, places.ravel())


def for_features(values: Any, labels: Labels | None, what: str) -> Any:
    """Return a value for each feature, reordered to `labels` if `values` has labels."""
    values = dask.computed(values)
    if labels is None or values is None:
        return values
    if xarray.is_labelled(values):
        return xarray.spread(values, labels, what).values.ravel()
    if frames.is_frame(values) and len(values) == 1:  # as from polars' `var()`
        numbers, found = frames.read(values, name=what)
    elif not frames.is_pandas(values):
        _check_grid(values, labels, what)
        return values
    elif values.ndim == 2 and len(labels.dimensions) == 2 and values.shape[1] > 1:
        return for_features(_as_xarray(values), labels, what)
    else:
        numbers, found = as_array(values, what), Labels.of(values.index)
    return in_order(numbers.ravel(), found, labels, what)


def _check_grid(values: Any, labels: Labels, what: str) -> None:
    """Refuse a plain array with the features' axes in another order."""
    if len(labels.shape) == 1:
        return
    shape = tuple(as_array(values, what).shape)
    found, expected = ([n for n in each if n > 1] for each in (shape, labels.shape))
    if len(found) == len(expected) and found != expected:
        raise ValueError(
            f"{what} has shape {shape}, but the features have shape {labels.shape}. "
            "Give it their axes, in their order."
        )


def of_values(values: Any) -> Labels | None:
    """Return the labels that a value for each feature has by itself, if any."""
    if xarray.is_labelled(values := dask.computed(values)):
        return xarray.labels_along(values, values.dims)
    if frames.is_frame(values) and len(values) == 1:
        return frames.labels_of(values)
    if not frames.is_pandas(values):
        return None
    if values.ndim == 2 and values.shape[1] > 1:
        return of_values(_as_xarray(values))
    return Labels.of(values.index)


def with_labels(values: Any, labels: Labels) -> Any:
    """Undo `of_values`. Without pandas or xarray, the values stay plain."""
    with suppress(ImportError):
        if not labels.of_frame:
            return xarray.write(HOST.xp.asarray(values), labels, None, (), None)
        import pandas

        return pandas.Series(values, labels.flat.to_pandas())
    return values


def of_scores(X: Any) -> Labels | None:
    """Return the labels that some scores have for their components."""
    if xarray.is_labelled(X) and "component" in X.dims:
        return xarray.labels_along(X, ["component"])
    return own_labels(X)


def are_titles(labels: Iterable[Any]) -> bool:
    return all(re.fullmatch(r"PC[1-9]\d*", str(label)) for label in labels)


def check_titles_by_position(titles: Sequence[Any], variances: Array) -> None:
    """Refuse all titles but PC1, PC2, ..., for a fit that does not keep its own.

    Refuse those too unless the variances fall, as `select` may have reordered them.
    """
    is_known = not spec_of(variances).is_traced(variances)
    is_ordered = is_known and (HOST.xp.diff(HOST.asarray(variances)) <= 0).all()
    if not is_ordered or list(titles) != [f"PC{i + 1}" for i in range(len(titles))]:
        raise ValueError(
            f"A Projection cannot match the labels {list(map(str, titles))[:3]}, as it "
            "numbers its components by position, even after select. Pass a plain array in "
            "its own order."
        )


def for_components(
    mask: Any, *, titles: list[str] | None = None, variances: Array = None
) -> Any:
    """Put a labelled mask of components in their order.

    A fit passes the `titles` of its components, or their `variances` if it keeps none.
    """
    if frames.is_pandas(mask) and mask.ndim == 1:
        labels = mask.index.tolist()
    elif xarray.is_labelled(mask) and mask.ndim == 1:
        labels = mask[mask.dims[0]].values.tolist()
    else:
        return mask
    values = mask.values.tolist()
    if not all(isinstance(value, bool) for value in values):
        return values
    if not are_titles(labels):
        places = _numbers_from_zero(labels)
    elif titles is None:
        check_titles_by_position(labels, variances)
        return values
    else:
        places = [titles.index(label) for label in labels if label in titles]
    if sorted(places) != list(range(len(labels))):
        raise ValueError(
            f"The labels of the mask, such as {labels[0]!r}, do not number the components. "
            "Label it as stats.table does, or 0, 1, ..., or pass a plain array."
        )
    return [values[at] for at in HOST.xp.argsort(places)]


def _numbers_from_zero(labels: list[Any]) -> list[int]:
    """Return the numbers that end the labels, which may count from 0 or from 1."""
    found = [re.fullmatch(r"\D*(\d+)", str(label)) for label in labels]
    numbers = [int(each[1]) for each in found if each]
    return numbers if 0 in numbers else [number - 1 for number in numbers]


def for_samples(values: Any, X: Any, features: Any, what: str) -> Any:
    """Return values that go with the samples of `X`, in its order if both have labels.

    `features` are the dimensions of an xarray that do not hold samples.
    """
    if dask.is_partitioned(values):
        if frames.index_of(X) is not None or xarray.is_labelled(X):
            values = values.compute()
        elif dask.is_partitioned(X) and values.npartitions == X.npartitions:
            return dask.from_frames(partial(_for_partition, what), values, X)
    if not (frames.is_pandas(values) or xarray.is_labelled(values)):
        return values
    if xarray.is_labelled(X):
        samples = xarray.labels_along(X, [d for d in X.dims if d not in features])
    elif (index := frames.index_of(X)) is not None and not index.equals(
        getattr(values, "index", None)
    ):
        samples = Labels.of(index)
    else:
        return values
    if not samples.dimensions:
        return values
    if len(samples.dimensions) == 2 and values.shape == samples.shape:
        values = values if xarray.is_labelled(values) else _as_xarray(values)
    if xarray.is_labelled(values):
        return _with_samples_first(values, samples, what)
    if len(values) > len(samples) and samples and not samples.flat.is_numbered:
        values = values[values.index.isin(samples.flat.to_pandas())]  # X is a subset
    found = Labels.of(values.index)
    (order,) = match(found, samples, what)
    return values if order is None else values.iloc[order]


def _for_partition(what: str, values: Any, rows: Any) -> Array:
    if not _is_default(values.index):
        values = for_samples(values, rows, (), what)
    return as_array(values, what)


def for_rows(values: Any, X: Any, fitted: Labels | None, axis: Axis, what: str) -> Any:
    """Return in memory values for the samples of `X`, whose features are a fit's."""
    values = dask.computed(values)
    has_labels = frames.is_pandas(values) or xarray.is_labelled(values)
    if has_labels and dask.is_partitioned(X):
        X = X[[]].compute()  # only the index
    return for_samples(values, X, _feature_dims(X, fitted, axis), what)


def write(
    y: Array,
    labels: Labels,
    library: str,
    source: Any,
    inputs: Labels | None,
    axis: Axis,
) -> Any:
    """Label results. Sample labels come from `source`, whose features were `inputs`."""
    if not hasattr(y, "ndim") or getattr(y, "is_nested", False) or is_dtensor(y):
        raise TypeError(
            f"The results for a {type(source).__name__} of sequences or shards cannot be "
            f"given to {library}. Use set_output(transform='default'), or pass one array."
        )
    taken = _feature_dims(source, inputs, axis)
    if library == "xarray":
        return xarray.write(y, labels, source, taken, axis)
    index = frames.index_of(source)
    if xarray.is_labelled(source):
        kept = [dim for dim in source.dims if dim not in taken]
        index = source.indexes.get(kept[0])
    return frames.write(y, labels, library, index)


def _feature_dims(X: Any, fitted: Labels | None, axis: Axis) -> list[Any]:
    if not xarray.is_labelled(X):
        return []
    if fitted is None:
        return [X.dims[at] for at in feature_positions(X.shape, axis, 1)]
    return xarray.feature_dims(X, fitted, axis)


def _with_samples_first(values: Any, samples: Labels, what: str) -> Any:
    """Match an xarray to the samples. An extra dimension may hold several values each."""
    count, named = len(samples.dimensions), set(samples.dims) & set(values.dims)
    if not named and values.shape[:1] == (math.prod(samples.shape),):
        return xarray.in_order(values, values.dims[:1], samples, what)
    if values.ndim != count + 1 or len(named) < count:
        return xarray.spread(values, samples, what)
    values = values.transpose(*samples.dims, ...)
    return xarray.in_order(values, samples.dims, samples, what)


def _taken(x: Array, places: Any) -> Array:
    spec = spec_of(x)
    return spec.xp.take(x, spec.xp.asarray(places, device=spec.device), axis=-1)


def _as_xarray(frame: Any) -> Any:
    """Return a frame that covers two dimensions, without pandas' default numbers."""
    import xarray as xr

    array = xr.DataArray(frame)
    axes = zip(array.dims, frame.axes, strict=True)
    return array.drop_vars([d for d, each in axes if Labels.of(each).flat.is_numbered])
