"""What the reader returns."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal

from .._backends import (
    HOST,
    Array,
    ArraySpec,
    Precision,
    as_array,
    is_dask,
    is_dtensor,
    is_packed,
    library_of,
    spec_of,
)
from .._data import DataMatrix, matrix_of
from .._data.chunked import Source
from .._data.matrix import ProgressBar
from .._data.parts import Parts
from .._interop.dask import Graph
from .._interop.stores import Store, is_store
from .._labels import Labels
from .._shapes import Axis

# What the input is read for. In a "stack", the leading axes hold separate matrices.
Mode = Literal["fit", "apply", "stack"]


def _as_it_is(y: Any) -> Any:
    return y


@dataclass(frozen=True, kw_only=True)
class Input:
    """An array, a sparse matrix, `Parts`, an array in a file or a Dask array."""

    x: Array
    # The feature axis of `x`, which may have fewer axes than the user's input.
    axis: Axis
    labels: Labels | None = None
    weights: Any = None
    precision: Precision | None = None  # if `x` has been widened
    # Gives results for the samples of `x` the form that the input had, and the reverse.
    restore: Callable[[Array], Any] = _as_it_is
    flatten: Callable[[Any], Array] = _as_it_is
    # The process groups whose ranks hold the other rows, one for each axis of the mesh.
    groups: tuple[Any, ...] = ()

    @property
    def spec(self) -> ArraySpec:
        return spec_of(self.x.first if isinstance(self.x, Parts) else self.x)

    def rows(
        self,
        names: Labels | None,
        *,
        as_complex: bool = False,
        bar: ProgressBar | None = None,
    ) -> DataMatrix:
        """Return the weighted rows of an input in memory, for a fit."""
        data = matrix_of(self.x, self.axis, names, fitting=True, as_complex=as_complex)
        data = data.replace(bar=bar, precision=self.precision or data.precision)
        return data if self.weights is None else data.weighted(self.weights)


def shape_of(item: Any) -> tuple[int, ...]:
    """Return the shape of an array, or the one that nested lists seem to have."""
    if isinstance(item, list | tuple):
        return len(item), *(shape_of(item[0]) if item else ())
    if getattr(item, "is_nested", False):
        return item.size(0), *[0] * (item.ndim - 2), item.size(-1)
    return tuple(getattr(item, "shape", ()))


def is_array(X: Any) -> bool:
    """Say whether `X` is a dense array of numbers, which has no labels."""
    has_type = hasattr(type(X), "__dlpack__") and hasattr(X, "dtype")
    return has_type and (type(X) is not HOST.xp.ndarray or X.dtype.kind != "O")


def has_no_padding(x: Any) -> bool:
    """Say whether `x` is a nested tensor or a `PackedSequence`."""
    return bool(getattr(x, "is_nested", False) or is_packed(x))


def flat_values(y: Any) -> Array:
    """Return one number for each sample, in any form of the input, as one array."""
    if is_packed(y):
        return y.data
    if is_dtensor(y):
        return y.full_tensor()
    if getattr(y, "is_nested", False):
        y = y.unbind()
    if not isinstance(y, list | tuple):
        return y
    xp = spec_of(as_array(y[0])).xp
    return xp.concat([xp.reshape(as_array(each), (-1,)) for each in y])


def has_derivative(X: Any) -> bool:
    """Say whether an array, or any array in nested lists, may have a derivative."""
    if isinstance(X, list | tuple):
        return bool(X) and not isinstance(X[0], Number) and any(map(has_derivative, X))
    return library_of(X).may_have_derivative(X)


def source_of(
    x: Any, axis: Axis, weights: Any, *, ordered: bool = False
) -> Source | None:
    """Return None for an array in memory. `half_life` needs an `ordered` source."""
    if isinstance(x, HOST.xp.ndarray | Parts) or library_of(x) is not ArraySpec:
        return None
    if hasattr(x, "variable") and x.chunks and not ordered:  # an xarray over Dask
        x = x.data
    if not is_dask(x):
        if not is_store(x):
            return None
        return Store(x, axis, weights, fitting=True, in_order=ordered)
    if ordered:
        raise ValueError(
            "half_life needs rows in order, which Dask does not keep. Compute each block "
            "in turn, as in fit_batches(block.compute() for block in X.blocks)."
        )
    return Graph(x, axis, weights)
