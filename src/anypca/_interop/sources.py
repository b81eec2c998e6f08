"""Tell data that is not in memory from data that is."""

from typing import Any

from .._backends import ArraySpec, is_dask, library_of
from .._data.chunked import Source
from .._data.parts import Parts
from .._shapes import Axis
from .dask import Graph
from .stores import Store, is_store


def source_of(
    x: Any, axis: Axis, weights: Any, *, ordered: bool = False
) -> Source | None:
    """Return None for an array in memory. `half_life` needs an `ordered` source."""
    if library_of(x) is not ArraySpec or isinstance(x, Parts):
        return None
    if hasattr(x, "variable") and x.chunks and not ordered:  # an xarray over Dask
        x = x.data
    if not is_dask(x):
        if not is_store(x):
            return None
        return Store(x, axis, weights, fitting=True, in_order=ordered)
    if ordered:
        raise ValueError(
            "half_life needs rows in order, which Dask does not keep. Compute each block "
            "in turn, as in fit_batches(block.compute() for block in X.blocks)."
        )
    return Graph(x, axis, weights)
