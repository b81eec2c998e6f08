"""Data frames in and out, through narwhals."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._backends import Array, as_array, is_dask, to_numpy
from .._errors import warn
from .._options import Names
from . import dask
from .stores import is_store
from .xarray import is_labelled

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def read(
    X: Any, feature_axis: int | None = None, *, stores: bool = False, name: str = "X"
) -> tuple[Array, Names | None]:
    """Return the numbers in `X`, and its column labels if it is a frame.

    With `stores`, an array in a file is left there.
    """
    if type(X) is np.ndarray:
        return as_array(X, name), None
    if not hasattr(type(X), "columns"):
        return (X if stores and is_store(X) else as_array(X, name)), None
    if hasattr(X, "to_dask_array"):
        return dask.from_frame(X, _numbers), read(X._meta, feature_axis)[1]
    if feature_axis in (0, -2):
        raise ValueError("A frame's features are its columns. Unset feature_axis.")
    lazy = hasattr(X, "collect")  # asking it for its columns would run it
    names = _names(getattr(X, "column_names", None) or (() if lazy else X.columns))
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise ValueError(
            f"X has several columns named {twice!r}. Give each a unique name."
        )
    if _mostly_zero(X):
        return _as_csr(X), names
    kinds = set(getattr(X, "dtypes", ())) if names else set()
    # NumPy's own types need no look at each column, of which there may be thousands.
    plain = all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds)
    if kinds and plain and not hasattr(X, "to_cupy"):
        return X.to_numpy(np.float32 if kinds == {np.dtype("f4")} else float), names
    return _through_narwhals(X)


def _through_narwhals(X: Any) -> tuple[Array, Names | None]:
    import narwhals as nw

    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"X is a {type(X).__module__}.{type(X).__name__}, not a table in memory. "
            "Convert it, as with collect() or pyarrow.table(X)."
        )
    # Arrow and Parquet carry an unnamed pandas index as a column.
    if index := [n for n in frame.columns if str(n).startswith("__index_level_")]:
        frame = frame.drop(index)
    schema = frame.schema
    kinds = set(schema.values())
    if len(schema) == 1 and not next(iter(kinds)).is_numeric():
        values = frame.get_column(frame.columns[0]).to_numpy()
        if len(values) and np.ndim(values[0]):
            return as_array(values), None
    if odd := {kind for kind in kinds if not (kind.is_numeric() or kind == nw.Boolean)}:
        columns = (frame.get_column(name) for name in schema if schema[name] in odd)
        frame = frame.with_columns(_as_numbers(nw, each) for each in columns)
    names = _names(schema)
    if not names:
        return np.empty((len(frame), 0)), names
    on_gpu = hasattr(X, "to_cupy")
    dtype = np.float32 if kinds == {nw.Float32()} else np.float64
    plain = all(kind.is_integer() or kind.is_float() for kind in kinds) and not on_gpu
    if not plain and dtype is np.float64 and kinds != {nw.Float64()}:
        frame = frame.select(nw.all().cast(nw.Float64))
    if on_gpu:  # cuDF stays there
        return as_array(frame.to_native().to_cupy(na_value=np.nan)), names
    return as_array(frame.to_numpy()).astype(dtype, copy=False), names


def _names(labels: Any) -> Names:
    return tuple(
        n if type(n) is str else int(n) if isinstance(n, Integral) else str(n)
        for n in labels
    )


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


def _numbers(frame: Any) -> Array:
    return read(frame)[0]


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


def check_names(
    found: Names | None, fitted: Names | None, *, lenient: bool = False
) -> None:
    """Raise unless two frames have the same columns in the same order."""
    if found is None or fitted is None or found == fitted:
        return
    unnamed = found == tuple(range(len(fitted)))
    if lenient and unnamed and all(type(n) is str for n in fitted):
        warn(
            "X has no feature names, but the fit had; they are taken by position.",
            UserWarning,
        )
        return
    message = "The feature names should match those that were passed during fit.\n"
    groups = {
        "unseen at fit time": set(found) - set(fitted),
        "seen at fit time, yet now missing": set(fitted) - set(found),
    }
    for title, group in groups.items():
        if group:
            listed = sorted(map(str, group))
            lines = listed[:5] + ["..."] * (len(listed) > 5)
            message += f"Feature names {title}:\n" + "".join(f"- {x}\n" for x in lines)
    if not any(groups.values()):
        message += "Feature names must be in the same order as they were in fit.\n"
    raise ValueError(message + "Select the fitted columns, in their order.")


def check_labels(values: Any, names: Names | None, what: str) -> None:
    """Raise if a series, with a value for each column, is labelled in another order."""
    if names and hasattr(values, "iloc"):
        labels = tuple(map(str, values.index))
        if labels not in (tuple(map(str, names)), tuple(map(str, range(len(names))))):
            raise ValueError(
                f"{what} is not labelled as the columns are. Select its values in their "
                "order, or pass a plain array."
            )


def warn_of_row_order(X: Any, values: Any, what: str) -> None:
    """Warn if values that go with the rows have the labels of X's, in another order."""
    theirs = _indexes(values)
    for dim, ours in _indexes(X).items() if theirs else ():
        other = theirs.get(dim, ours)
        if (
            len(other) == len(ours)
            and not ours.equals(other)
            and ours.isin(other).all()
        ):
            warn(
                f"{what} has the labels of X's rows in another order, but is taken by "
                "position. Reindex it like X, or pass a plain array.",
                UserWarning,
            )


def _indexes(x: Any) -> dict[Any, Any]:
    """Return the pandas indexes of a frame's rows, or of a labelled array's dimensions."""
    if type(x).__module__.startswith("pandas"):
        return {None: x.index} if hasattr(x, "iloc") else {}
    return dict(x.indexes) if is_labelled(x) else {}


def name_array(names: Sequence[Any]) -> Array:
    """Return names as scikit-learn holds them."""
    return np.asarray(names, dtype=object)


def write(values: Array, names: Sequence[Any], library: Any, source: Any) -> Any:
    """Return scores as a frame, with the pandas index of `source` if any."""
    if values.ndim != 2 or is_dask(values):
        raise ValueError(
            f"A {library} frame holds a 2-D array in memory, not these scores. Use "
            "set_output(transform='default')."
        )
    import narwhals as nw

    labels = [str(name) for name in names]
    frame = nw.from_numpy(to_numpy(values), labels, backend=library).to_native()
    if library == "pandas":
        frame.columns = list(names)
    if library == "pandas" and nw.dependencies.is_pandas_dataframe(source):
        frame.index = source.index
    return frame
