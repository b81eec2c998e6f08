"""Files and Dask arrays: fit them piece by piece, unless they are better read whole."""

from dataclasses import replace

from .._data import DataMatrix
from .._data.chunked import Chunked
from .._options import Options
from .steps import plan


def in_pieces_or_whole(data: DataMatrix, options: Options) -> DataMatrix:
    """Return the data in the form that the pipeline should be given."""
    if not isinstance(data, Chunked):
        return data
    if data.d > plan.ONE_PASS_FEATURES:  # the choice then depends on the number of rows
        data = data.replace(source=data.source.counted())
    shape = plan.chunked_shape(data, options)
    if plan.choose_for_chunks(shape, options.solver) is not None:
        return data
    shape, size = replace(shape, chunked=False), shape.n * shape.d * shape.bits / 8
    plan.check_workspace(data.spec, shape.direct, shape, size)
    return data.whole()
