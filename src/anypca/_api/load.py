"""Read a saved estimator."""

from typing import Any

from .._io import files
from .batch import PCA
from .incremental import IncrementalPCA

_CLASSES: dict[str, type[PCA | IncrementalPCA]] = {
    "PCA": PCA,
    "IncrementalPCA": IncrementalPCA,
}


def load(path: files.File) -> Any:
    """Read an estimator from a file that its `save` method wrote.

    Unlike a pickle, the file cannot run code when it is loaded.

    Parameters
    ----------
    path : str, path-like or binary file
        A path, or a file that is open for reading.

    Returns
    -------
    PCA or IncrementalPCA
        The estimator, with its options and its fit. Its arrays are in NumPy, wherever
        it was fitted; its `to` method moves them.

    Raises
    ------
    ValueError
        If the file is truncated or altered, was not written by anypca, or has a newer
        format than this version reads.
    OSError
        If the file cannot be opened.

    Examples
    --------
    >>> from anypca import PCA, load
    >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).save("pca.safetensors")
    >>> load("pca.safetensors").components_.round(2).tolist()
    [[0.6, 0.8]]
    """
    header, arrays = files.read(path)
    try:
        return _CLASSES[header["class"]]._from_saved(header, arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load {path}: its content is not valid ({error})."
        ) from error
