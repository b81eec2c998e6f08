"""Data frames in and out, through narwhals."""

import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._backends import Array, as_array, is_dask, to_numpy
from .._options import Names
from . import dask
from .stores import is_store


def read(
    X: Any, feature_axis: int | None = None, *, stores: bool = False
) -> tuple[Array, Names | None]:
    """Return the numbers in `X`, and its column labels if it is a frame.

    With `stores`, an array in a file is left there.
    """
    if type(X) is np.ndarray:
        return as_array(X), None
    if not hasattr(type(X), "columns"):
        return (X if stores and is_store(X) else as_array(X)), None
    if hasattr(X, "to_dask_array"):
        return dask.from_frame(X, _numbers), read(X._meta, feature_axis)[1]
    import narwhals as nw

    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"X is a {type(X).__module__}.{type(X).__name__}, not a table in memory. "
            "Convert it, as with collect() or pyarrow.table(X)."
        )
    if feature_axis in (0, -2):
        raise ValueError("A frame's features are its columns. Unset feature_axis.")
    # Arrow and Parquet carry an unnamed pandas index as a column.
    frame = frame.drop(n for n in frame.columns if str(n).startswith("__index_level_"))
    if _mostly_zero(native := frame.to_native()):
        labels = (int(n) if isinstance(n, Integral) else str(n) for n in native.columns)
        return _as_csr(native), tuple(labels)
    schema = frame.schema
    for name, kind in schema.items():
        if kind in (nw.Object, nw.Unknown):  # pandas' decimal, mixed and sparse columns
            as_array(frame.get_column(name).to_numpy(), f"Column {name!r}")
        elif not (kind.is_numeric() or kind == nw.Boolean):
            raise ValueError(
                f"Column {name!r} has type {kind}, and PCA needs numbers. Drop it, or "
                "encode it as numbers (one-hot for text or categories)."
            )
    names = tuple(int(n) if isinstance(n, Integral) else str(n) for n in schema)
    kinds = set(schema.values())
    if kinds - {nw.Float32()} and kinds - {nw.Float64()}:
        frame = frame.select(nw.all().cast(nw.Float64))
    native = frame.to_native()
    if names and hasattr(native, "to_cupy"):  # cuDF stays on its GPU
        return as_array(native.to_cupy(na_value=np.nan)), names
    return as_array(frame.to_numpy() if names else np.empty((len(frame), 0))), names


def _numbers(frame: Any) -> Array:
    return read(frame)[0]


def _mostly_zero(frame: Any) -> bool:
    """Say whether most columns of a frame are pandas' sparse ones, and all are numbers."""
    kinds = list(getattr(frame, "dtypes", ()))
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
    return (
        pandas.concat(columns, axis=1, ignore_index=True)
        .astype(kind)
        .sparse.to_coo()
        .tocsr()
    )


def check_names(found: Names | None, fitted: Names | None) -> None:
    """Raise unless two frames have the same columns in the same order."""
    if found is None or fitted is None or found == fitted:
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


def name_array(names: Sequence[Any]) -> Array:
    """Return names as scikit-learn holds them."""
    return np.asarray(names, dtype=object)


def write(values: Array, names: Sequence[str], library: Any, source: Any) -> Any:
    """Return scores as a frame, with the pandas index of `source` if any."""
    if values.ndim != 2 or is_dask(values):
        raise ValueError(
            f"A {library} frame holds a 2-D array in memory, not these scores. Use "
            "set_output(transform='default')."
        )
    import narwhals as nw

    frame = nw.from_numpy(to_numpy(values), list(names), backend=library).to_native()
    if library == "pandas" and nw.dependencies.is_pandas_dataframe(source):
        frame.index = source.index
    return frame
