"""The one reader: it turns whatever a user passes into rows, weights and labels."""

from .batches import batches_of, features_of
from .given import Input, flat_values, is_array
from .items import Sequences
from .reader import is_plain_matrix, read, read_stack, read_to_fit

__all__ = [
    "Input",
    "Sequences",
    "batches_of",
    "features_of",
    "flat_values",
    "is_array",
    "is_plain_matrix",
    "read",
    "read_stack",
    "read_to_fit",
]
