"""One PCA for NumPy, CuPy and PyTorch arrays, computed where they already live."""

import importlib
from types import ModuleType

from ._functional import pca
from ._incremental import IncrementalPCA
from ._load import load
from ._pca import PCA

__all__ = ["PCA", "IncrementalPCA", "load", "pca"]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that `import anypca` never pays for torch.
    if name in ("plot", "stats", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
