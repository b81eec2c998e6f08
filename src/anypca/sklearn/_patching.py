"""Put our classes in scikit-learn's place, for code that imports them itself."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from sklearn import decomposition

from ._batch import PCA
from ._incremental import IncrementalPCA
from ._plain import THEIRS


def patch() -> AbstractContextManager[Any]:
    """Make `sklearn.decomposition.PCA` and `IncrementalPCA` ours, until `unpatch`.

    In a `with` statement the patch ends with the block. A module that has already imported
    either name keeps the class that it got, so call this before importing others.
    """
    undo, before = ExitStack(), {name: getattr(decomposition, name) for name in THEIRS}
    undo.callback(vars(decomposition).update, before)
    vars(decomposition).update(PCA=PCA, IncrementalPCA=IncrementalPCA)
    return undo


def unpatch() -> None:
    """Give `sklearn.decomposition` its own classes again."""
    vars(decomposition).update(THEIRS)
