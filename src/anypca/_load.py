"""Read a saved estimator."""

from . import _files
from ._incremental import IncrementalPCA
from ._pca import PCA

_CLASSES: dict[str, type[PCA | IncrementalPCA]] = {
    "PCA": PCA,
    "IncrementalPCA": IncrementalPCA,
}


def load(path: _files.PathLike) -> PCA | IncrementalPCA:
    """Return the estimator that `save` wrote, on NumPy. No code in the file is run.

    A truncated, altered, foreign or newer file raises `ValueError`.
    """
    header, arrays = _files.read(path)
    try:
        estimator = _CLASSES[header["class"]](**header["params"])
        estimator._options()
        estimator._restore(header, arrays)
        return estimator.set_output(transform=header["output"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load {path}: its content is not valid ({error})."
        ) from error
