"""Data frames in and out, through narwhals."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._backends import Array, as_array, is_dask, to_numpy
from .._data.parts import Parts, joined_if_small
from .._labels import Labels, match
from .._shapes import Axis
from . import dask
from .stores import is_store

# Each block of a wider Arrow table would cost more to slice than to multiply.
_MOST_COLUMNS = 1024
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def is_frame(x: Any) -> bool:
    return hasattr(type(x), "columns") or _is_anndata(x)


def _is_anndata(x: Any) -> bool:
    return hasattr(type(x), "var_names")


def is_pandas(x: Any) -> bool:
    """Say whether `x` is a series or a frame of pandas, and so has labelled rows."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(x, (pandas.Series, pandas.DataFrame))


def index_of(x: Any) -> Any:
    """Return the labels of the rows as a pandas index, or None if there are none."""
    if _is_anndata(x):
        return x.obs_names
    return x.index if is_pandas(x) else None


def labels_of(frame: Any) -> Labels | None:
    """Return the column labels that `read` would return, without reading the data."""
    columns = _columns(frame)
    if _is_anndata(frame):
        return Labels.of(columns)
    # A single column that is not of numbers may hold a vector in each row.
    return read(frame)[1] if len(columns) < 2 else Labels.of(columns)


def read(
    X: Any, feature_axis: Axis = None, *, stores: bool = False, name: str = "X"
) -> tuple[Array, Labels | None]:
    """Return the numbers in `X`, and its column labels if it is a frame.

    With `stores`, an array in a file is left there.
    """
    if type(X) is np.ndarray:
        return as_array(X, name), None
    if not is_frame(X):
        return (X if stores and is_store(X) else as_array(X, name)), None
    if dask.is_partitioned(X):
        labels = read(X._meta, feature_axis)[1]
        return dask.from_frames(partial(_partition, labels), X), labels
    if feature_axis in (0, -2):
        raise ValueError("A frame's features are its columns. Unset feature_axis.")
    columns = _columns(X)
    if _is_anndata(X):
        if X.X is None:
            raise ValueError("This AnnData has no X. Pass one of its layers.")
        return read(X.X, stores=stores)[0], Labels.of(columns)
    if not (getattr(columns, "is_unique", False) or len(set(columns)) == len(columns)):
        twice = Counter(columns).most_common(1)[0][0]
        raise ValueError(
            f"X has several columns named {twice!r}. Give each a unique name."
        )
    names = Labels.of(columns)
    if (rows := _arrow_floats(X, len(columns))) is not None:
        return rows if stores else rows[:], names
    if _mostly_zero(X):
        return _as_csr(X), names
    kinds = set(getattr(X, "dtypes", ())) if names else set()
    # With only NumPy dtypes, skip the check of each column: there may be thousands.
    plain = all(isinstance(kind, np.dtype) and kind.kind in "biufc" for kind in kinds)
    if kinds and plain and not hasattr(X, "to_cupy"):
        if any(kind.kind == "c" for kind in kinds):
            return as_array(X.to_numpy(np.result_type(*kinds)), name), names
        is_narrow = kinds in ({np.dtype("f4")}, {np.dtype("f2")})
        return X.to_numpy(kinds.pop() if is_narrow else float), names
    return _through_narwhals(X, names)


def _columns(frame: Any) -> Any:
    if is_pandas(frame):
        return frame.columns
    if _is_anndata(frame):
        return frame.var_names
    # Asking a lazy frame for its columns would run its query.
    if hasattr(frame, "collect"):
        return []
    columns = getattr(frame, "column_names", None) or frame.columns
    if not isinstance(columns, list):
        return columns
    return [name for name in columns if not _is_index(name)]


def _is_index(name: Any) -> bool:
    """Say whether a column is an unnamed pandas index, as Arrow and Parquet carry it."""
    return isinstance(name, str) and name.startswith("__index_level_")


def _arrow_floats(X: Any, width: int) -> Array | None:
    """Return the rows of an Arrow table or batch of one float type, by Arrow's own code."""
    arrow = sys.modules.get("pyarrow")
    if arrow is None or not isinstance(X, (arrow.Table, arrow.RecordBatch)):
        return None
    kind, *others = set(X.schema.types) or {arrow.null()}
    is_plain = not others and arrow.types.is_floating(kind) and X.num_columns == width
    if not (is_plain and X.num_rows):
        return None
    if kind == arrow.float16():  # `to_tensor` cannot fill in its nulls
        return np.stack([c.to_numpy(zero_copy_only=False) for c in X.columns], axis=1)

    def read(span: slice) -> Array:
        batches = X[span].to_batches() if isinstance(X, arrow.Table) else [X[span]]
        rows = [b.to_tensor(null_to_nan=True).to_numpy() for b in batches if b.num_rows]
        return np.concatenate(rows) if rows[1:] else rows[0]

    if width > _MOST_COLUMNS:
        return read(slice(None))
    return joined_if_small(Parts(X.num_rows, read))


def _through_narwhals(X: Any, names: Labels) -> tuple[Array, Labels | None]:
    import narwhals as nw

    if type(X).__name__ == "RecordBatch":  # which narwhals does not read
        X = sys.modules["pyarrow"].table(X)
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"X is a {type(X).__module__}.{type(X).__name__}, not a table in memory. "
            "Convert it, as with collect() or pyarrow.table(X)."
        )
    if index := list(filter(_is_index, frame.columns)):
        frame = frame.drop(index)
        names = Labels.of(frame.columns)
    schema = frame.schema
    kinds = set(schema.values())
    if len(schema) == 1 and not next(iter(kinds)).is_numeric():
        values = frame.get_column(frame.columns[0]).to_numpy()
        if len(values) and np.ndim(values[0]):
            return as_array(values), None
    if odd := {kind for kind in kinds if not (kind.is_numeric() or kind == nw.Boolean)}:
        columns = (frame.get_column(name) for name in schema if schema[name] in odd)
        frame = frame.with_columns(_as_numbers(nw, each) for each in columns)
    if not names:
        return np.empty((len(frame), 0)), names
    on_gpu = hasattr(X, "to_cupy")
    narrow = {"Float32": np.float32, "Float16": np.float16}
    dtype = narrow.get(str(*kinds), np.float64) if len(kinds) == 1 else np.float64
    plain = all(kind.is_integer() or kind.is_float() for kind in kinds) and not on_gpu
    if not plain and dtype is np.float64 and kinds != {nw.Float64()}:
        # Arrow would refuse to round a large integer, such as a time in nanoseconds.
        others = [name for name in schema if on_gpu or not schema[name].is_integer()]
        frame = frame.with_columns(nw.col(others).cast(nw.Float64))
    if on_gpu:  # cuDF data stays on the GPU
        return as_array(frame.to_native().to_cupy(na_value=np.nan)), names
    return as_array(frame.to_numpy()).astype(dtype, copy=False), names


def _as_numbers(nw: Any, column: Any) -> Any:
    """Return a column of objects as floats, or say what is wrong with it."""
    name, kind = f"Column {column.name!r}", column.dtype
    if kind in (nw.Object, nw.Unknown, nw.String):
        values = column.to_numpy()
        cells = () if values.dtype.kind in "biuf" else enumerate(values.tolist())
        texts = [(at, v) for at, v in cells if isinstance(v, str)]
        words = [(at, v) for at, v in texts if not _NUMBER.fullmatch(v)]
        if words and 2 * len(words) <= len(values):
            raise ValueError(
                f"{name} holds {words[0][1]!r} at row {words[0][0]}, among numbers. Read "
                "it as missing, as with na_values or pandas.to_numeric(errors='coerce')."
            )
        if not texts:
            numbers = as_array(values, name)
            if numbers.ndim == 1:
                library = column.implementation
                return nw.new_series(column.name, numbers, backend=library)
    raise ValueError(
        f"{name} has type {kind}, and PCA needs numbers. Drop it, or encode it as numbers "
        "(one-hot for text or categories); vectors in a column must be passed alone."
    )


def _partition(labels: Labels | None, frame: Any) -> Array:
    """Read a partition and match its columns to `labels`, which Dask does not check."""
    numbers, found = read(frame)
    (order,) = match(found, labels, "a partition of X")
    return numbers if order is None else numbers[:, order]


def _mostly_zero(frame: Any) -> bool:
    """Say whether most columns of a frame are pandas' sparse ones, and all are numbers."""
    kinds = list(frame.dtypes) if hasattr(type(frame), "sparse") else []
    if not any(hasattr(kind, "fill_value") for kind in set(kinds)):
        return False
    fills = [getattr(kind, "fill_value", None) for kind in kinds]
    sparse = sum(isinstance(fill, Real | np.bool_) and fill == 0 for fill in fills)
    return 2 * sparse > len(kinds) and all(kind.kind in "biuf" for kind in kinds)


def _as_csr(frame: Any) -> Any:
    single = all(getattr(kind, "subtype", kind) == np.float32 for kind in frame.dtypes)
    pandas = sys.modules["pandas"]
    kind = pandas.SparseDtype(np.float32 if single else np.float64, 0)
    columns = [
        column
        if getattr(column.dtype, "fill_value", None) == 0
        else pandas.Series(column.to_numpy(kind.subtype, na_value=np.nan), frame.index)
        for _, column in frame.items()
    ]
    joined = pandas.concat(columns, axis=1, ignore_index=True)
    return joined.astype(kind).sparse.to_coo().tocsr()


def name_array(names: Sequence[Any]) -> Array:
    """Return names as scikit-learn holds them."""
    return np.asarray(names, dtype=object)


def write(values: Array, labels: Labels, library: Any, index: Any) -> Any:
    """Return results as a frame; pandas also takes the `index`, if there is one."""
    if values.ndim != 2 or is_dask(values):
        raise ValueError(
            f"A {library} frame holds a 2-D array in memory, not these scores. Use "
            "set_output(transform='default')."
        )
    import narwhals as nw

    # Only pandas takes labels that are not text, and it gets them afterwards.
    names = range(len(labels)) if library == "pandas" else labels.flat.text
    schema = [str(name) for name in names]
    frame = nw.from_numpy(to_numpy(values), schema, backend=library).to_native()
    if library == "pandas":
        frame.columns = labels.flat.to_pandas()
    if library == "pandas" and index is not None:
        frame.index = index
    return frame
