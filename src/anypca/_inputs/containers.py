"""Ask a container what it is, and open it or refuse it, before anything is converted."""

from collections.abc import Mapping
from typing import Any

from .._backends import ArraySpec, is_dtensor, is_packed, library_of
from .._data.parts import Parts, joined_if_small
from .._interop import frames
from .._labels import Labels
from .._shapes import Axis
from . import columns, items, tensors
from .given import Input, Mode, shape_of

# What to do with a container that is not an array, by its library and its class.
_AS_BATCHES = "Pass it to IncrementalPCA.fit_batches."
_BY_ITER = "Pass (batch[name] for batch in dataset.iter(1024)) to fit_batches."
_ADVICE = {
    "datasets.Dataset": "Pass one column of vectors, as in X['embedding'].",
    "datasets.IterableDataset": _BY_ITER,
    "datasets.IterableColumn": _BY_ITER,
    "pyarrow.ParquetFile": _AS_BATCHES,
    "pyarrow.Dataset": _AS_BATCHES,
    "pyarrow.RecordBatchReader": _AS_BATCHES,
    "builtins.safe_open": "Pass one of its tensors, as in X.get_slice(name).",
    "torch.Dataset": "Pass a DataLoader of it to IncrementalPCA.fit_batches.",
    "sparse.SparseArray": (
        "Convert it with X.asformat('coo').tocsr(), or a Dask array of them with "
        "X.map_blocks(lambda chunk: chunk.asformat('coo').tocsr())."
    ),
}


def opened(X: Any, axis: Axis, expected: Labels | None, mode: Mode) -> Input:
    """Return the array, frame or xarray that `X` holds."""
    if library_of(X) is not ArraySpec:
        if getattr(X, "is_nested", False):
            return tensors.nested(X, axis, mode)
        if is_dtensor(X):
            return tensors.distributed(X, axis, mode)
    elif isinstance(X, list | tuple):
        if is_packed(X):
            return tensors.packed(X, axis, mode)
        if X and isinstance(X[0], Mapping):
            raise TypeError(
                "X is a list of mappings. Pass their features, as in [row[key] for row in "
                "X], or a data frame of them."
            )
        if not X:
            return Input(x=X, axis=axis)
        _check_kind(X[0])
        return items.opened(X, axis, expected, mode)
    else:
        _check_kind(getattr(X, "_meta", X))
        if isinstance(x := _lazy_array(X), list):
            return items.opened(x, axis, expected, mode)
        if x is not None:
            return Input(x=x, axis=axis)
    if (listed := _objects(X)) is not None:
        return items.opened(listed, axis, expected, mode)
    return Input(x=X, axis=axis)


def _check_kind(X: Any) -> None:
    for kind in type(X).__mro__:
        library = kind.__module__.partition(".")[0]
        if advice := _ADVICE.get(f"{library}.{kind.__name__}"):
            name = f"{library}.{type(X).__name__}".removeprefix("builtins.")
            raise TypeError(
                f"X is a {name}, which cannot be read as one array. {advice}"
            )


def _lazy_array(X: Any) -> Any:
    kind = type(X)
    if (column := columns.only_column(X)) is not None:
        return columns.of_arrow(column)
    if columns.is_arrow(X):
        return columns.of_arrow(X)
    if kind.__name__ == "Column" and kind.__module__.startswith("datasets."):
        return columns.of_dataset(X)
    if kind.__name__ != "PySafeSlice":
        return None
    length, *others = X.get_shape()
    if not length or _is_mapped(X[:1], X[:1]):
        return X[:]
    read_columns = (lambda rows, some: X[rows, some]) if len(others) == 1 else None
    return joined_if_small(Parts(length, X.__getitem__, read_columns))


def _is_mapped(rows: Any, again: Any) -> bool:
    """Say whether two reads share their memory, so that reading copies nothing."""
    return hasattr(rows, "data_ptr") and bool(rows.data_ptr() == again.data_ptr())


def _objects(X: Any) -> list[Any] | None:
    """Return the items of a series, a column or a vector that holds an array in each."""
    if frames.is_pandas(X):
        if X.shape[1:] not in ((), (1,)):
            return None
        X = X.to_numpy().reshape(-1)
    if getattr(X, "ndim", 0) != 1 or str(getattr(X, "dtype", "")) != "object":
        return None
    holds_arrays = library_of(X) is not ArraySpec and len(X) and shape_of(X[0])
    return list(X) if holds_arrays else None
