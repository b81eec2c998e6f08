"""Tell data that is not in memory from data that is."""

from typing import Any

from .._backends import ArraySpec, is_dask, library_of
from .._data.chunked import Source
from .dask import Graph
from .stores import Store, is_store


def source_of(x: Any, axis: int | None, weights: Any) -> Source | None:
    if library_of(x) is not ArraySpec:
        return None
    if hasattr(x, "variable") and x.chunks:  # an xarray over Dask
        x = x.data
    if is_dask(x):
        return Graph(x, axis, weights)
    return Store(x, axis, weights, fitting=True) if is_store(x) else None
