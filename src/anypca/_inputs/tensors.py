"""torch's nested, packed and distributed tensors, as the plain tensors inside them."""

import sys
from dataclasses import replace
from typing import Any

from .._backends import Array, is_dtensor, is_packed
from .._shapes import Axis, feature_positions
from . import items
from .given import Input, Mode


def nested(X: Any, axis: Axis, mode: Mode) -> Input:
    torch = sys.modules["torch"]
    if mode == "stack":
        raise ValueError(items.ragged_in_a_stack("X is a nested tensor."))
    is_whole = X.layout == torch.jagged and X.lengths() is None and X.is_contiguous()
    if not (is_whole and X.ndim > 2 and axis in (None, -1, X.ndim - 1)):
        given = items.opened(items.Sequences(X.unbind()), axis, None, mode)

        def from_items(y: Array) -> Any:
            y = given.restore(y)
            if isinstance(y, list):
                return torch.nested.as_nested_tensor(y, layout=X.layout)
            return y

        return replace(given, restore=from_items)

    def restore(y: Array) -> Any:
        # With the same offsets, the result can be added to the input.
        return torch.nested.nested_tensor_from_jagged(y, X.offsets())

    def flatten(values: Any) -> Array:
        listed = items.opened(items.Sequences(X.unbind()), -1, None, "fit")
        return listed.flatten(values)

    return Input(x=X.values(), axis=axis and -1, restore=restore, flatten=flatten)


def packed(X: Any, axis: Axis, mode: Mode) -> Input:
    if mode == "stack":
        raise ValueError(items.ragged_in_a_stack("X is a PackedSequence."))
    if axis not in (None, -1, X.data.ndim):
        raise ValueError(
            f"A PackedSequence has its features last, not at feature_axis={axis}. Unset it."
        )

    def flatten(values: Any) -> Array:
        if not is_packed(values):
            return values
        orders = (each.sorted_indices for each in (X, values))
        ours, theirs = (order if order is None else order.tolist() for order in orders)
        if ours != theirs or not values.batch_sizes.equal(X.batch_sizes):
            raise ValueError(
                "sample_weight is not packed as X is. Use the same lengths."
            )
        return values.data

    def restore(y: Array) -> Any:
        return type(X)(y, *X[1:])

    return Input(x=X.data, axis=axis and -1, restore=restore, flatten=flatten)


def distributed(X: Any, axis: Axis, mode: Mode) -> Input:
    """Read this rank's rows of a DTensor."""
    if mode == "stack":
        raise TypeError(
            "X is a DTensor, which only PCA and IncrementalPCA fit across ranks. Use "
            "one of them, or pass X.full_tensor()."
        )
    features = feature_positions(tuple(X.shape), axis, fitting=mode == "fit")
    mesh, placements = X.device_mesh, X.placements
    for each in placements:
        if type(each).__name__ != "Shard" or each.dim % X.ndim in features:
            raise ValueError(
                f"X is a DTensor with the placement {each!r}, and only its samples may be "
                "sharded. Redistribute it to Shard(0), or pass X.full_tensor()."
            )

    def restore(y: Array) -> Any:
        # The axes after the features move if the result has another number of them.
        dims = [each.dim % X.ndim for each in placements]
        moved = [dim + (y.ndim - X.ndim) * (dim > min(features)) for dim in dims]
        shape = list(y.shape)
        for before, after in zip(dims, moved, strict=True):
            shape[after] = X.shape[before]
        like = y.new_empty(shape, device="meta")
        shards = list(map(type(placements[0]), moved))
        return type(X).from_local(
            y, mesh, shards, shape=like.shape, stride=like.stride()
        )

    def flatten(values: Any) -> Array:
        if not is_dtensor(values):
            return values
        samples = [dim for dim in range(X.ndim) if dim not in features]
        shards = [type(p)(samples.index(p.dim % X.ndim)) for p in placements]
        return values.redistribute(mesh, shards).to_local()

    groups = tuple(map(mesh.get_group, range(mesh.ndim)))
    return Input(
        x=X.to_local(), axis=axis, restore=restore, flatten=flatten, groups=groups
    )
