"""The features in each batch that a loader yields."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._backends import TorchSpec, is_packed, type_name
from .._interop import frames
from .._shapes import Axis
from . import columns
from .given import shape_of
from .items import Sequences


def batches_of(iterable: Any, axis: Axis) -> Iterable[Any]:
    """Return what to iterate over. A table would yield its columns, or their names."""
    for method in ("iter_batches", "to_batches"):  # a Parquet file; an Arrow data set
        if type(iterable).__module__.startswith("pyarrow") and hasattr(
            iterable, method
        ):
            batches: Iterable[Any] = getattr(iterable, method)()
            return batches
    if frames.is_frame(iterable):
        raise TypeError(
            "fit_batches was given one table. Pass it to fit or partial_fit."
        )
    last = max(axis) if isinstance(axis, tuple) else axis or 0
    if hasattr(iterable, "ndim") and last > 0:
        raise TypeError(
            "fit_batches would take this array apart, which moves its feature axis. "
            "Pass it to fit or partial_fit."
        )
    return iterable  # type: ignore[no-any-return]


def features_of(
    batch: Any, axis: Axis, after_sequences: bool
) -> tuple[Any, tuple[Any, ...]]:
    """Return the features of a batch, and its other items, such as labels.

    `after_sequences` says that the batch before was a list of sequences.
    """
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a mapping with keys {list(batch)}. Pass the features alone, as "
            "in fit_batches(batch[key] for batch in loader)."
        )
    if not isinstance(batch, tuple | list) or not batch or is_packed(batch):
        return batch, ()
    first, *others = batch
    if not _holds_samples(first):  # so it is a row itself
        return _checked(batch), ()
    if after_sequences:
        return Sequences(batch), ()
    shapes = [
        shape for shape in map(shape_of, batch) if len(shape) == len(shape_of(first))
    ]
    # Labels have an entry for each sample.
    lengths_differ = len(shapes[0]) > 1 and len({shape[0] for shape in shapes}) > 1
    are_alike = bool(others) and _are_alike(batch, axis)
    if not (lengths_differ or are_alike):
        return _checked(first), tuple(others)
    # Two such items may still be a source and its target.
    if lengths_differ and are_alike and others[1:]:
        return Sequences(batch), ()
    raise ValueError(
        f"A batch holds {len(batch)} items, with shapes such as {shapes[0]} and "
        f"{shapes[1]}. They may all be samples, or be samples and their targets. For the "
        "first alone, pass (batch[0] for batch in loader). For all, call partial_fit with "
        "each batch."
    )


def _holds_samples(item: Any) -> bool:
    if columns.is_arrow(item):
        return columns.holds_vectors(item.type)
    shape, kind = shape_of(item), str(getattr(item, "dtype", ""))
    if len(shape) == 1 and shape[0] and kind.startswith(("object", "List", "Array")):
        return bool(shape_of(next(iter(item))))  # a series of vectors
    return len(shape) > 1 or hasattr(item, "get_shape") or hasattr(item, "column_name")


def _are_alike(batch: Any, axis: Axis) -> bool:
    """Say whether all items could hold samples with the same features."""
    shapes = list(map(shape_of, batch))
    kinds = {
        type_name(item).startswith(("float", "bfloat", "complex"))
        for item in batch
        if hasattr(item, "dtype")
    }
    ndim = len(shapes[0])
    if ndim < 2 or len(kinds) > 1 or any(len(shape) != ndim for shape in shapes):
        return False
    axes = axis if isinstance(axis, tuple) else (-1 if axis is None else axis,)

    def agree_on(some: Iterable[int]) -> bool:
        inside = [at for at in some if -ndim <= at < ndim]
        return len({tuple(shape[at] for at in inside) for shape in shapes}) == 1

    # The list itself may be the first axis. But a map and its target differ only in their
    # channels.
    sample_axes = (at for at in range(ndim) if at not in axes and at - ndim not in axes)
    is_target = len(batch) == 2 and agree_on(sample_axes)
    return agree_on(axes) or (not is_target and agree_on(at - (at > 0) for at in axes))


def _checked(features: Any) -> Any:
    first = features[0] if type(features) in (tuple, list) and features else None
    if TorchSpec.owns(first) and getattr(first, "ndim", 0) == 1:
        raise ValueError(
            "A batch is a list of 1-D tensors, which could be rows or columns: a "
            "DataLoader gives columns if each sample is a list. Make each sample one "
            "tensor, or stack the batch."
        )
    return features
