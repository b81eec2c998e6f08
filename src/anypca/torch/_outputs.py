"""What a layer's output or input holds, and on which axis its features are."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends import is_packed
from ._layer import PCALayer
from ._whitening import BatchWhitening

# The names of torch's layers that put channels first, with their number of spatial axes.
_CHANNELS_FIRST = re.compile(
    r"(?:Lazy)?(?:Conv|ConvTranspose|BatchNorm|InstanceNorm|\w+Pool)(\d)d"
    r"|SyncBatchNorm|GroupNorm"
)


def with_feature_axis(
    name: str, module: nn.Module, x: Tensor, whole: Any, is_input: bool
) -> tuple[Tensor, int]:
    """Return a tensor with an axis of samples, and its feature axis, or refuse it.

    If `select` has made the tensor, `whole` is what that was given.
    """
    module = getattr(module, "_orig_mod", module)  # if it is compiled
    if whole is None:
        found = _by_kind(module, x, is_input)
    else:
        found = _after_select(module, x, whole, is_input)
    if found is None:
        raise ValueError(
            f"The layer {name!r} gave the shape {tuple(x.shape)}, whose features may be on "
            "any axis. Give the estimator a feature_axis: 1 for NCHW maps, or -1 for the "
            "last."
        )
    return found


def _by_kind(module: nn.Module, x: Tensor, is_input: bool) -> tuple[Tensor, int] | None:
    if isinstance(module, PCALayer):
        return x, -1 if module._axis is None else module._axis
    if isinstance(module, BatchWhitening):
        return x, -1 if module.feature_axis is None else module.feature_axis
    if not (kind := _channels_first(module)):
        is_last = x.ndim <= 3 or isinstance(module, nn.Linear | nn.Embedding)
        return (x, -1) if is_last else None
    is_single = kind[1] and x.ndim == int(kind[1]) + 1 and "BatchNorm" not in kind[0]
    maps = x[None] if is_single else x
    # A subclass may have moved the channels to the end.
    names = (
        "in_channels" if is_input else "out_channels",
        "num_features",
        "num_channels",
    )
    channels = next(filter(None, (getattr(module, n, 0) for n in names)), maps.shape[1])
    if maps.shape[1] == channels:
        return maps, 1
    return (x, -1) if x.shape[-1] == channels else None


def _after_select(
    module: nn.Module, x: Tensor, whole: Any, is_input: bool
) -> tuple[Tensor, int] | None:
    """Features that were last stay so. Channels must visibly be where they were."""
    found = None
    if isinstance(whole, Tensor) and whole.ndim > 1 and not whole.is_nested:
        found = _by_kind(module, whole, is_input)
    elif not _channels_first(module):
        return _by_kind(module, x, is_input)
    if found is None:
        return (x, -1) if x.ndim == 2 else None
    before, axis = found
    # A matrix may be one sample's channels and positions.
    if axis == -1 or (
        x.ndim == 2 and not x.shape[0] == before.shape[axis] != x.shape[1]
    ):
        return x, -1
    has_stayed = x.ndim == before.ndim and x.shape[axis] == before.shape[axis]
    return (x, axis) if has_stayed and x.shape[-1] != x.shape[axis] else None


def _channels_first(module: nn.Module) -> re.Match[str] | None:
    """Match the name of the torch layer that a module is, or is derived from."""
    for each in type(module).__mro__:
        kind = _CHANNELS_FIRST.fullmatch(each.__name__)
        if kind and each.__module__.startswith("torch."):
            return kind
    return None


def first_argument(name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if args:
        return args[0]
    first = next(iter(inspect.signature(module.forward).parameters), None)
    if first not in kwargs:
        raise TypeError(
            f"The layer {name!r} was called without its first argument, {first!r}. Name a "
            "layer inside it."
        )
    return kwargs[first]


def selected(name: str, select: Callable[[Any], Any] | None, value: Any) -> Any:
    if select is None:
        return value
    try:
        return select(value)
    except Exception as error:
        error.add_note(
            f"select was given the {type(value).__name__} of the layer {name!r}."
        )
        raise


def first_tensor(name: str, value: Any, is_input: bool) -> Any:
    verb = "was given" if is_input else "returned"
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list) and not is_packed(value):
        value = value[0] if value else value
    if is_packed(value):
        return value
    if not isinstance(value, Tensor):
        raise TypeError(
            f"The layer {name!r} {verb} a {type(value).__name__}, not a tensor. Name a "
            "layer inside it, or have select return a tensor."
        )
    if is_input and value.dtype in (torch.int32, torch.int64):
        raise TypeError(
            f"The layer {name!r} was given integers, such as token indices, which are not "
            "features. Record its output, or have select convert them."
        )
    if not value.ndim:
        raise ValueError(
            f"The layer {name!r} {verb} a single number, which has no features. Name a "
            "layer before it."
        )
    return value
