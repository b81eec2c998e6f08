"""From whatever was passed to an `Input`: open the container, then match its labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._backends import (
    HOST,
    Array,
    TorchSpec,
    as_array,
    is_dask,
    is_dtensor,
    library_of,
    spec_of,
)
from .._data.parts import Parts
from .._data.weights import check_shape
from .._interop import frames, labelled, xarray
from .._interop.stores import in_memory
from .._labels import Dimension, Labels, match
from .._shapes import Axis, among_themselves, check_feature_shape, feature_positions
from .alignment import weights_for
from .containers import opened
from .given import Input, flat_values, has_no_padding, shape_of

# `Parts` are read in whole entries of their first axis, so these must be about a block.
_LONGEST_ENTRY = 2**22


def read(
    X: Any,
    axis: Axis,
    fitted: Labels | None,
    *,
    vector: bool = False,
    stack: bool = False,
) -> Input:
    """Read samples that a fit is to be applied to, with their features in its order.

    With `vector`, `X` may be one sample that has no axis of samples. With `stack`, the
    fit is one, and a list has a matrix for each of its fits.
    """
    if _is_plain(X, axis, fitted):
        return Input(x=X, axis=axis)
    given = opened(X, axis, fitted, "stack" if stack else "apply")
    x, labels = _matched(given.x, given.axis, fitted, fitting=False, vector=vector)
    return replace(given, x=x, labels=given.labels if labels is None else labels)


def read_to_fit(
    X: Any, axis: Axis, fitted: Labels | None, sample_weight: Any, others: Sequence[Any]
) -> Input:
    """Read samples to fit, with their own labels, and weights in the order of their rows.

    `others` came with them and are ignored, as `y` is.
    """
    if isinstance(X, Input):  # a drop-in has had scikit-learn read it
        return X
    is_plain = sample_weight is None and _is_plain(X, axis, fitted)
    if is_plain and (X.ndim == 2 or all(other is None for other in others)):
        return Input(x=X, axis=axis)
    given = opened(X, axis, fitted, "fit")
    if sample_weight is None:
        for other in others:
            _check_no_mask(X, given, axis, other)
    x, own_axis, axis, dims = given.x, axis, given.axis, ()
    if xarray.is_labelled(x) and x.ndim > 1:
        X, dims = _with_features(x, axis, fitted)
        x, labels = _from_xarray(X, dims, axis, fitted)
    else:
        x, labels = _matched(x, axis, fitted, fitting=True)
        labels = given.labels if labels is None else labels
        if isinstance(axis, tuple):
            labels = _of_shape(x.shape, axis, fitted, labels)
    if (weights := sample_weight) is not None:
        if isinstance(X, list | tuple) and X and not has_no_padding(X):
            weights = weights_for(X, own_axis, weights)
        weights = given.flatten(labelled.for_samples(weights, X, dims, "sample_weight"))
        if is_dtensor(weights):
            raise TypeError(
                "sample_weight is a DTensor, but X is not. Pass its to_local()."
            )
    if isinstance(x, Parts):
        positions = feature_positions(x.shape, axis)
        x = x[:] if 0 in positions or x.entry_bytes > _LONGEST_ENTRY else x
    return replace(given, x=x, labels=labels, weights=weights)


def read_stack(X: Any, sample_weight: Any) -> Input:
    """Read a matrix or a stack of them into memory, with weights as an array."""
    if sample_weight is None and _is_plain(X, None, None):
        return Input(x=X, axis=-1)
    given = opened(X, None, None, "stack")
    x = frames.read(given.x, stores=True)[0]
    if is_dask(x):
        raise TypeError(
            "This function needs an array in memory. Use PCA for a Dask array."
        )
    x = in_memory(x)
    labels = labelled.own_labels(given.x) if given.labels is None else given.labels
    if (w := sample_weight) is not None and x.ndim > 1:
        w = weights_for(X, None, w) if isinstance(X, list | tuple) else w
        w = labelled.for_rows(w, X, None, None, "sample_weight")
        w = as_array(opened(w, None, None, "stack").x, "sample_weight")
        check_shape(w, tuple(x.shape[:-1]), "sample_weight")
    return Input(x=x, axis=-1, labels=labels, weights=w)


def is_plain_matrix(X: Any) -> bool:
    """Say whether `X` is a dense matrix of floats, whose values can be read as they are."""
    if not (_is_plain(X, None, None) and X.ndim == 2):
        return False
    library = library_of(X)
    return not (library.is_sparse(X) or library.is_traced(X))


def _is_plain(X: Any, axis: Axis, fitted: Labels | None) -> bool:
    """Say quickly whether this is the usual case, in which there is nothing to do."""
    if fitted is not None or isinstance(axis, tuple):
        return False
    if type(X) is HOST.xp.ndarray:
        return X.dtype.char in "fd"
    return (
        type(X).__name__ == "Tensor"
        and TorchSpec.owns(X)
        and not X.is_nested
        and X.is_floating_point()
    )


def _matched(
    X: Any, axis: Axis, fitted: Labels | None, *, fitting: bool, vector: bool = False
) -> tuple[Array, Labels | None]:
    """Return the numbers in `X`, with a fit's features along one axis, and their labels."""
    if frames.is_pandas(X) and X.ndim == 1 and not vector:
        raise ValueError(
            "Expected 2D array, got a series, which could be a row or a column. Reshape "
            "your data: use frame.iloc[[i]] for one row, or to_frame() for one feature."
        )
    if fitted is None:
        return frames.read(X, axis, stores=True)
    if frames.is_frame(X):
        x, labels = frames.read(X, axis, stores=True)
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
    elif frames.is_pandas(X):
        X = labelled.for_features(X, fitted, "X")
    if not isinstance(axis, tuple):
        X = xarray.flattened(X, fitted.shape, fitting=fitting)
    return frames.read(X, axis, stores=True)[0], labels


def _with_features(X: Any, axis: Axis, fitted: Labels | None) -> tuple[Any, Any]:
    """Return an xarray with its features in the fit's order, and their dimensions."""
    if fitted is not None:
        return xarray.with_features(X, fitted, axis)
    if axis is None:
        return X, X.dims[1:]
    return X, [X.dims[at] for at in feature_positions(X.shape, axis, fitting=True)]


def _from_xarray(
    X: Any, dims: Any, axis: Axis, fitted: Labels | None
) -> tuple[Array, Labels | None]:
    labels = xarray.features_of(X, dims)
    if isinstance(axis, tuple):
        check_feature_shape(
            labels.shape, (labels if fitted is None else fitted).shape, axis
        )
    else:
        X = xarray.flattened(X, labels.shape, fitting=True)
    return frames.read(X, axis, stores=True)[0], labels


def _of_shape(
    shape: Any, axis: tuple[int, ...], fitted: Labels | None, own: Labels | None
) -> Labels:
    """Return labels for several feature axes. A plain array's have only their shape."""
    sizes = tuple(int(shape[at]) for at in feature_positions(tuple(shape), axis))
    if fitted is not None:
        check_feature_shape(sizes, fitted.shape, axis)
        return fitted
    if own is not None and own.shape == sizes:
        return own
    each = (Dimension(name=f"feature_{i}", size=size) for i, size in enumerate(sizes))
    return Labels(dimensions=tuple(each))


def _check_no_mask(X: Any, given: Input, axis: Axis, y: Any) -> None:
    """Refuse a `y` of zeros and ones that has an entry for each token or pixel."""
    if y is None or any(map(has_no_padding, (X, y))):
        return
    shape = shape_of(X) or shape_of(given.x)
    if len(shape) < 3 or (axis is None and xarray.is_labelled(X)):
        return
    features = feature_positions(shape, axis)
    grid, found = [n for at, n in enumerate(shape) if at not in features], shape_of(y)
    lengths = [[n for n in each if n != 1] for each in (found, grid)]
    if len(grid) < 2 or len(found) < 2 or 0 in grid or lengths[0] != lengths[1]:
        return
    try:
        y = as_array(flat_values(y), "y")
    except (TypeError, ValueError):  # it holds no numbers
        return
    values = spec_of(y).asarray(y)
    if spec_of(y).xp.all((values == 0) | (values == 1)):
        raise ValueError(
            f"y has shape {found} and holds only zeros and ones, so it may be a mask, but "
            "y is ignored. Pass a mask as sample_weight=mask to fit or partial_fit. If "
            "these are labels, leave them out."
        )
