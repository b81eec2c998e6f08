"""Columns that hold a vector in each row: Arrow's arrays, and those of `datasets`."""

import sys
from typing import Any

from .._backends import HOST, Array, as_array
from .._data.parts import Parts, joined_if_small
from .given import is_array, shape_of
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
        X.column(0) if X.num_columns == 1 and holds_vectors(X.schema[0].type) else None
    )


def of_arrow(column: Any) -> Array:
    if not holds_vectors(column.type):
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
    form = getattr(dataset, "format", {"type": "nested"})
    is_plain = form["type"] in (None, "numpy", "arrow", "pandas", "polars")
    if is_plain and not form["format_kwargs"]:
        stored = dataset.with_format("arrow")[column.column_name]
        needs_decoding = "struct" in str(stored.type)  # as images do
        if holds_vectors(stored.type) and not needs_decoding:
            return of_arrow(stored)
    rows = column[:_SHORT_CHUNK]
    if not len(column) or (isinstance(rows, list) and is_array(rows[0])):
        return column[:]  # sequences of different lengths

    shape = tuple(as_array(rows).shape[1:])

    def read(span: slice) -> Array:
        found = column[span]
        is_ragged = isinstance(found, list) and is_array(found[0])
        if is_ragged or tuple((found := as_array(found)).shape[1:]) != shape:
            raise _ragged(shape, next(s for s in map(shape_of, found) if s != shape))
        return found

    return joined_if_small(Parts(len(column), read))


def holds_vectors(kind: Any) -> bool:
    types, kind = sys.modules["pyarrow"].types, getattr(kind, "storage_type", kind)
    return bool(types.is_nested(kind) and hasattr(kind, "value_type"))


def _vectors(array: Any) -> Array:
    """Return one Arrow array of lists as NumPy's view of it, with NaN for any null."""
    if hasattr(array, "to_numpy_ndarray") and not array.null_count:
        return array.to_numpy_ndarray()
    array = getattr(array, "storage", array)
    if not holds_vectors(array.type):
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
    kind = x.dtype if x.dtype.kind == "f" else float
    whole = HOST.xp.full((len(array), *x.shape[1:]), HOST.xp.nan, kind)
    whole[array.is_valid().to_numpy(zero_copy_only=False)] = x
    return whole


def _ragged(one: tuple[int, ...], other: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"X is a column whose rows differ in length, such as {one} and {other}. Give every "
        "row the same length. If they are sequences, pass them as a list of arrays."
    )
