"""The features in a batch, as a loader yields it."""

from collections.abc import Mapping, Sized
from typing import Any

from .._backends import TorchSpec


def features_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a mapping with keys {list(batch)}. Pass the features alone, as "
            "in fit_batches(batch[key] for batch in loader)."
        )
    # A DataLoader yields [X, y]; a list of rows has a first item of one dimension.
    if isinstance(batch, tuple | list) and batch:
        first = batch[0]
        listed = isinstance(first, tuple | list) and first
        nested = listed and isinstance(first[0], Sized)
        if nested or len(getattr(first, "shape", ())) > 1:
            return features_of(first) if _is_collated(first) else first
    if _is_collated(batch):
        raise ValueError(
            "A batch is a list of 1-D tensors, which could be rows or, from a DataLoader "
            "over lists, columns. Make each sample one tensor, or stack the batch."
        )
    return batch


def _is_collated(batch: Any) -> bool:
    first = batch[0] if isinstance(batch, tuple | list) and batch else None
    return TorchSpec.owns(first) and getattr(first, "ndim", 0) == 1
