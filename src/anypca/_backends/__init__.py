"""What the Array API standard lacks. The algorithms meet a library only through here."""

from . import cupy, dpnp, jax  # a library is known once its class exists
from .arrays import (
    as_array,
    float_type,
    is_complex,
    is_dask,
    is_dtensor,
    is_packed,
    read,
    reshaped,
    spec_like,
    spec_of,
    to_numpy,
    type_name,
)
from .lazy import lazy
from .numpy import HOST, highest, lowest
from .portable import Array, ArraySpec, ArrayT, NDArray, library_of
from .precision import EXACT, Precision, precision_named, precision_of
from .random import noise, seed_from
from .sums import RUN, Buffer
from .torch import TorchSpec
