"""A fit as an `nn.Module`, and one fit across `torch.distributed` ranks."""

from ._distributed import all_reduce
from ._layer import PCALayer

__all__ = ["PCALayer", "all_reduce"]
