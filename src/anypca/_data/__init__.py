"""Input as a `DataMatrix`: one file for each way of holding it."""

from .._backends import HOST, Array, is_complex, spec_of
from .._options import Names
from .._shapes import Axis, feature_positions, last_axes
from .dense import Dense, joined
from .matrix import DataMatrix
from .pairs import in_pairs
from .parts import Gathered, Parts
from .sparse import Sparse

__all__ = ["DataMatrix", "Dense", "matrix_of"]


def matrix_of(
    x: Array,
    axis: Axis,
    names: Names | None = None,
    *,
    fitting: bool,
    view: bool = True,
    as_complex: bool = False,
) -> DataMatrix:
    """View an array as unweighted rows, with the features that lie along `axis`.

    Complex rows are given as pairs of real numbers, and with `as_complex` real ones too.
    """
    # The usual case has no axes to check or to move.
    if type(x) is HOST.xp.ndarray and x.ndim == 2 and x.size and axis in (None, -1):
        data: DataMatrix = Dense(x, spec_of(x), names)
    else:
        data = _rows_of(x, axis, names, fitting, view)
    return in_pairs(data) if as_complex or is_complex(x) else data


def _rows_of(
    x: Array, axis: Axis, names: Names | None, fitting: bool, view: bool
) -> DataMatrix:
    if isinstance(x, Parts):
        return Gathered(x, lambda block: _rows_of(block, axis, names, fitting, view))
    spec, shape = spec_of(x), tuple(x.shape)
    sparse = spec.is_sparse(x)
    if sparse and len(shape) != 2:
        raise ValueError(
            f"Sparse input must be 2-D, got shape {shape}. Reshape your data to "
            "(rows, features)."
        )
    positions = feature_positions(shape, axis, fitting=fitting)
    if fitting and 0 in shape and not all(shape[at] for at in positions):
        raise ValueError(
            f"X is empty: found 0 feature(s) (shape={shape}) while a minimum of 1 is "
            "required."
        )
    if sparse:
        if positions == (0,):
            raise ValueError("Sparse input must have its features last. Transpose it.")
        return Sparse(x, spec, names)
    if fitting and view:
        x = spec.fastest_view(x)
        spec = spec_of(x)
    if positions != (len(shape) - 1,):
        x = spec.xp.moveaxis(x, positions, last_axes(len(positions)))
    if len(positions) > 1:
        return joined(x, len(positions), spec, names)
    return Dense.flattened(x, spec, names)
