"""A fit as an `nn.Module`, a layer that whitens as it trains, and fits across ranks."""

from ._distributed import all_reduce
from ._layer import PCALayer
from ._whitening import BatchWhitening

__all__ = ["BatchWhitening", "PCALayer", "all_reduce"]
