"""Input as a `DataMatrix`: one file for each way of holding it."""

from .._backends import Array, spec_of
from .._errors import feature_position
from .._options import Names
from .dense import Dense
from .matrix import DataMatrix
from .sparse import Sparse

__all__ = ["DataMatrix", "Dense", "matrix_of"]


def matrix_of(
    x: Array,
    axis: int | None,
    names: Names | None = None,
    *,
    fitting: bool,
    view: bool = True,
) -> DataMatrix:
    """View an array as unweighted rows, with the features that lie along `axis`."""
    spec, shape = spec_of(x), tuple(x.shape)
    sparse = spec.is_sparse(x)
    if sparse and len(shape) != 2:
        raise ValueError(
            f"Sparse input must be 2-D, got shape {shape}. Reshape your data to "
            "(rows, features)."
        )
    position = feature_position(shape, axis, fitting=fitting)
    if fitting and not shape[position]:
        raise ValueError(
            f"X is empty: found 0 feature(s) (shape={shape}) while a minimum of 1 is "
            "required."
        )
    if sparse:
        if not position:
            raise ValueError("Sparse input must have its features last. Transpose it.")
        return Sparse(x, spec, names)
    if fitting and view:
        x = spec.fastest_view(x)
        spec = spec_of(x)
    last = x if position == len(shape) - 1 else spec.xp.moveaxis(x, position, -1)
    return Dense(last, spec, names)
