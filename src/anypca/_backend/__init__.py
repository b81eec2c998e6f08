"""All that the Array API standard lacks: the one place the core names a library."""

from .convert import (
    as_array,
    detach,
    fastest_view,
    float_type,
    is_dask,
    is_traced,
    mark,
    on_fastest_view,
    tracks_gradient,
)
from .kernels import RUN, Total, gram, svd
from .lazy import lazy
from .memory import WorkspaceError, fits, require
from .place import HOST, Array, Place, library_of, place_of, to_host, to_numpy
from .seeded import noise, seed_from
from .settings import full_precision, outside_trace
from .sparse import Sparse
from .sweeps import Scratch, add_to_rows, divide, join, subtract
from .threads import one_blas_thread, share, workers

__all__ = [
    "HOST",
    "RUN",
    "Array",
    "Place",
    "Scratch",
    "Sparse",
    "Total",
    "WorkspaceError",
    "add_to_rows",
    "as_array",
    "detach",
    "divide",
    "fastest_view",
    "fits",
    "float_type",
    "full_precision",
    "gram",
    "is_dask",
    "is_traced",
    "join",
    "lazy",
    "library_of",
    "mark",
    "noise",
    "on_fastest_view",
    "one_blas_thread",
    "outside_trace",
    "place_of",
    "require",
    "seed_from",
    "share",
    "subtract",
    "svd",
    "to_host",
    "to_numpy",
    "tracks_gradient",
    "workers",
]
