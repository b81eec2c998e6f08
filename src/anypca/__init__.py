"""Principal component analysis for NumPy, PyTorch, CuPy and JAX arrays.

Results are in the library and on the device of the input. Start with `PCA`, or with
`IncrementalPCA` for data that arrives in batches. The modules `anypca.stats`,
`anypca.plot`, `anypca.torch` and `anypca.sklearn` are imported on first use.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from ._api.batch import PCA
from ._api.function import PCAResult, SVDResult, pca
from ._api.incremental import IncrementalPCA, StreamMoments
from ._api.load import load
from ._api.projection import Projection
from ._api.svd import svd
from ._errors import NotFittedError
from ._io import older as _older
from ._model.summary import Summary as Summary  # pickles name it here

if TYPE_CHECKING:
    from . import plot as plot
    from . import sklearn as sklearn
    from . import stats as stats
    from . import torch as torch

__all__ = [
    "PCA",
    "IncrementalPCA",
    "NotFittedError",
    "PCAResult",
    "Projection",
    "SVDResult",
    "StreamMoments",
    "load",
    "pca",
    "svd",
]
__version__ = "0.1.0"

_older.name_modules(sys.modules[__name__])


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that `import anypca` never pays for torch.
    if name in ("plot", "sklearn", "stats", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
