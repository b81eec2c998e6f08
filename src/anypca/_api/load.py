"""Read a saved estimator."""

from typing import Any

from .._io import files, records
from .batch import PCA
from .incremental import IncrementalPCA

_CLASSES: dict[str, type[PCA | IncrementalPCA]] = {
    "PCA": PCA,
    "IncrementalPCA": IncrementalPCA,
}


def load(path: files.File) -> Any:
    """Return the `PCA` or `IncrementalPCA` that `save` wrote, on NumPy.

    `path` may be an open binary file. No code in it is run. A truncated, altered,
    foreign or newer file raises `ValueError`.
    """
    header, arrays = files.read(path)
    try:
        estimator = _CLASSES[header["class"]](**header["params"])
        estimator._options()
        estimator._restore(header, arrays)
        estimator._grid, inverse = records.to_grid(header), header.get("inverse_output")
        estimator.set_output(transform=header["output"], inverse_transform=inverse)
        return estimator
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load {path}: its content is not valid ({error})."
        ) from error
