"""Read labelled input from any container, and reorder it to match other labels."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from .._axes import Axis, among_themselves, check_feature_shape, feature_positions
from .._backends import HOST, Array, as_array, spec_of
from .._labels import Dimension, Labels, match, overlap
from . import dask, frames, lists, xarray


def read(
    X: Any,
    fitted: Labels | None,
    axis: Axis,
    *,
    fitting: bool = False,
    stores: bool = True,
    vector: bool = False,
) -> tuple[Array, Labels | None]:
    """Return the numbers in `X`, with a fit's features along one axis, and their labels.

    With `vector`, `X` may be one sample that has no axis of samples.
    """
    if axis in (None, -1):
        X = lists.in_one_order(X, fitted)
    if fitted is None:
        return frames.read(X, axis, stores=stores)
    if frames.is_frame(X):
        x, labels = frames.read(X, axis, stores=stores)
        match(labels, fitted, reorder=False)
        return x, labels
    labels = None
    if xarray.is_labelled(X):
        if vector and isinstance(axis, tuple) and X.ndim == len(fitted.dimensions):
            axis = among_themselves(axis)
            one = xarray.with_features(X.expand_dims("sample"), fitted, axis)[0]
            return frames.read(one[0])[0], fitted
        (X, dims), labels = xarray.with_features(X, fitted, axis), fitted
        if X.ndim == len(dims) and not vector:
            raise ValueError(
                f"X is a single sample, with the dimensions {X.dims}. Give it one "
                "more, as with X.expand_dims('sample')."
            )
    elif vector and frames.is_pandas(X) and as_array(X).ndim == 1:
        X = for_features(X, fitted, "X")
    if not isinstance(axis, tuple):
        X = xarray.flattened(X, fitted.shape, fitting=fitting)
    return frames.read(X, axis, stores=stores)[0], labels


def read_to_fit(
    X: Any, fitted: Labels | None, axis: Axis, sample_weight: Any
) -> tuple[Array, Labels | None, Any]:
    """Return the numbers in `X`, its own labels, and weights in the order of its rows."""
    if not xarray.is_labelled(X) or X.ndim < 2:
        x, labels = read(X, fitted, axis, fitting=True)
        if isinstance(axis, tuple):
            labels = _of_shape(x.shape, axis, fitted)
        return x, labels, for_samples(sample_weight, X, (), "sample_weight")
    if fitted is not None:
        X, dims = xarray.with_features(X, fitted, axis)
    elif axis is None:
        dims = X.dims[1:]
    else:
        dims = [X.dims[at] for at in feature_positions(X.shape, axis, fitting=True)]
    labels = xarray.features_of(X, dims)
    weights = for_samples(sample_weight, X, dims, "sample_weight")
    if isinstance(axis, tuple):
        check_feature_shape(
            labels.shape, (labels if fitted is None else fitted).shape, axis
        )
    else:
        X = xarray.flattened(X, labels.shape, fitting=True)
    return frames.read(X, axis, stores=True)[0], labels, weights


def _of_shape(shape: Any, axis: tuple[int, ...], fitted: Labels | None) -> Labels:
    """Record the shape of a plain array's features, as dimensions without labels."""
    sizes = tuple(int(shape[at]) for at in feature_positions(tuple(shape), axis))
    if fitted is not None:
        check_feature_shape(sizes, fitted.shape, axis)
        return fitted
    each = (Dimension(name=f"feature_{i}", size=size) for i, size in enumerate(sizes))
    return Labels(dimensions=tuple(each))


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


def for_samples(values: Any, X: Any, features: Any, what: str) -> Any:
    """Return values that go with the samples of `X`, in its order if both have labels.

    `features` are the dimensions of an xarray that do not hold samples.
    """
    if dask.is_partitioned(values):
        if frames.is_pandas(X) or xarray.is_labelled(X):
            values = values.compute()
        elif dask.is_partitioned(X) and values.npartitions == X.npartitions:
            return dask.from_frames(partial(_for_partition, what), values, X)
    if not (frames.is_pandas(values) or xarray.is_labelled(values)):
        return values
    if xarray.is_labelled(X):
        samples = xarray.labels_along(X, [d for d in X.dims if d not in features])
    elif frames.is_pandas(X) and not X.index.equals(getattr(values, "index", None)):
        samples = Labels.of(X.index)
    else:
        return values
    if not samples.dimensions:
        return values
    if len(samples.dimensions) == 2 and values.shape == samples.shape:
        values = values if xarray.is_labelled(values) else _as_xarray(values)
    if xarray.is_labelled(values):
        return _with_samples_first(values, samples, what)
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
    taken = _feature_dims(source, inputs, axis)
    if library == "xarray":
        return xarray.write(y, labels, source, taken, axis)
    index = source.index if frames.is_pandas(source) else None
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
