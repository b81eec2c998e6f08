"""Peers that install only on some machines. Each is None elsewhere."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

IntelPCA: Any = None
if find_spec("sklearnex"):
    IntelPCA = import_module("sklearnex.decomposition").PCA
    warnings.filterwarnings("ignore", "Function stable_cumsum is deprecated")
