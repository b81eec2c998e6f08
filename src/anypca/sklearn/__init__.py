"""scikit-learn's own two classes, solved by anypca. This needs the `sklearn` extra."""

from ._batch import PCA
from ._incremental import IncrementalPCA
from ._patching import patch, unpatch

__all__ = ["PCA", "IncrementalPCA", "patch", "unpatch"]
