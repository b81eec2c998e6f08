"""Columns that hold a vector in each row: Arrow's arrays, and those of `datasets`."""

import sys
from typing import Any

from .._backends import HOST, Array, as_array, spec_of
from .._data.parts import Parts, joined_if_small
from .items import concatenated

# A shuffled data set has a chunk for each row. Up to this mean length, Arrow joins chunks
# faster than they can be viewed one by one.
_SHORT_CHUNK = 64


def is_arrow(x: Any) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(x, (arrow.Array, arrow.ChunkedArray))


def only_column(X: Any) -> Any:
    """Return the column of an Arrow table or batch that has only one, of vectors."""
    arrow = sys.modules.get("pyarrow")
    if arrow is None or not isinstance(X, (arrow.Table, arrow.RecordBatch)):
        return None
    return (
        X.column(0) if X.num_columns == 1 and _holds_vectors(X.schema[0].type) else None
    )


def of_arrow(column: Any) -> Array:
    if not _holds_vectors(column.type):
        return as_array(column.to_numpy(zero_copy_only=False))
    if not hasattr(column, "chunks") or not len(column):
        return _vectors(
            column.combine_chunks() if hasattr(column, "chunks") else column
        )
    first = _vectors(column[:_SHORT_CHUNK].combine_chunks())

    def checked(part: Any) -> Array:
        if (x := _vectors(part)).shape[1:] != first.shape[1:]:
            raise _ragged(first.shape[1:], x.shape[1:])
        return x

    if len(column) >= _SHORT_CHUNK * column.num_chunks:
        views = [checked(chunk) for chunk in column.chunks if len(chunk)]
        if first.ndim == 2 and len({view.dtype for view in views}) == 1:
            return concatenated(views)
    # Nulls turn integers into floats, so every block must be read as such.
    kind = first.dtype if first.dtype.kind == "f" else float

    def read(span: slice) -> Array:
        return checked(column[span].combine_chunks()).astype(kind, copy=False)

    return joined_if_small(Parts(len(column), read))


def of_dataset(column: Any) -> Array:
    """Read a column of Hugging Face's `datasets`, in the format that its data set has."""
    dataset = column.source
    kind = dataset.format["type"] if hasattr(dataset, "format") else "nested"
    if kind in (None, "numpy", "arrow", "pandas", "polars") or not len(column):
        return of_arrow(dataset.with_format("arrow")[column.column_name])

    def read(span: slice) -> Array:
        rows = column[span]
        if isinstance(rows, list) and hasattr(rows[0], "__dlpack__"):
            return spec_of(rows[0]).xp.stack(rows)
        return as_array(rows)

    return joined_if_small(Parts(len(column), read))


def _holds_vectors(kind: Any) -> bool:
    types, kind = sys.modules["pyarrow"].types, getattr(kind, "storage_type", kind)
    return bool(types.is_nested(kind) and hasattr(kind, "value_type"))


def _vectors(array: Any) -> Array:
    """Return one Arrow array of lists as NumPy's view of it, with NaN for any null."""
    if hasattr(array, "to_numpy_ndarray") and not array.null_count:
        return array.to_numpy_ndarray()
    array = getattr(array, "storage", array)
    if not _holds_vectors(array.type):
        return as_array(array.to_numpy(zero_copy_only=False))
    present = array.drop_null() if array.null_count else array
    lengths = present.value_lengths().to_numpy()
    width = int(lengths[0]) if len(lengths) else getattr(array.type, "list_size", 0)
    if (lengths != width).any():
        raise _ragged((int(lengths.min()),), (int(lengths.max()),))
    values = _vectors(present.flatten())
    x = values.reshape(len(present), width, *values.shape[1:])
    if present is array:
        return x
    whole = HOST.xp.full(
        (len(array), *x.shape[1:]),
        HOST.xp.nan,
        x.dtype if x.dtype.kind == "f" else float,
    )
    whole[array.is_valid().to_numpy(zero_copy_only=False)] = x
    return whole


def _ragged(one: tuple[int, ...], other: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"X is a column whose rows differ in length, such as {one} and {other}. Give every "
        "row the same length. If they are sequences, pass them as a list of arrays."
    )
