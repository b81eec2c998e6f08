"""All that the Array API standard lacks: the one place where algorithms meet a library."""

from . import cupy, dpnp  # noqa: F401 (a library is known once its class exists)
from .arrays import (
    as_array,
    float_type,
    highest,
    is_dask,
    lowest,
    read,
    spec_of,
    to_numpy,
    type_name,
)
from .jax import outside_trace
from .lazy import lazy
from .memory import WorkspaceError, fits, too_large
from .numpy import HOST
from .portable import Array, ArraySpec, library_of
from .products import RUN, Buffer, add_up, inner, scatter
from .random import noise, seed_from
from .threads import one_blas_thread, share, workers
from .torch import TorchSpec

__all__ = [
    "HOST",
    "RUN",
    "Array",
    "ArraySpec",
    "Buffer",
    "TorchSpec",
    "WorkspaceError",
    "add_up",
    "as_array",
    "fits",
    "float_type",
    "highest",
    "inner",
    "is_dask",
    "lazy",
    "library_of",
    "lowest",
    "noise",
    "one_blas_thread",
    "outside_trace",
    "read",
    "scatter",
    "seed_from",
    "share",
    "spec_of",
    "to_numpy",
    "too_large",
    "type_name",
    "workers",
]  # fmt: skip
