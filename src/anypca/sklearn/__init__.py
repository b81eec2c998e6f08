"""scikit-learn's own two classes, solved by anypca. This needs the `sklearn` extra."""

import sklearn as _sklearn  # first, so that a missing extra is named and not SciPy

from ._batch import PCA
from ._incremental import IncrementalPCA
from ._patching import patch, unpatch

__all__ = ["PCA", "IncrementalPCA", "patch", "unpatch"]
