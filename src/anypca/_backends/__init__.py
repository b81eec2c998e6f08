"""What the Array API standard lacks. The algorithms meet a library only through here."""

from . import cupy, dpnp, jax  # a library is known once its class exists
from .arrays import (
    EXACT,
    Precision,
    as_array,
    float_type,
    is_complex,
    is_dask,
    is_dtensor,
    is_packed,
    precision_named,
    precision_of,
    reshaped,
    spec_like,
    spec_of,
    to_host,
    to_numpy,
    type_name,
)
from .lazy import lazy
from .library import Array, ArrayT, NDArray
from .numpy import HOST, highest, lowest
from .random import noise
from .spec import ArraySpec, library_of
from .sums import RUN, Buffer
from .torch import TorchSpec
