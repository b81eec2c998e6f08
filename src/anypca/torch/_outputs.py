"""What a layer's output holds, and on which axis its features are."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._backends import is_packed
from ._layer import PCALayer
from ._whitening import BatchWhitening

# The names of torch's layers that put channels first, with their number of spatial axes.
_CHANNELS_FIRST = re.compile(
    r"(?:Lazy)?(?:Conv|ConvTranspose|BatchNorm|InstanceNorm|\w+Pool)(\d)d"
    r"|SyncBatchNorm|GroupNorm"
)


def with_feature_axis(name: str, module: nn.Module, x: Tensor) -> tuple[Tensor, int]:
    """Return an output with an axis of samples, and its feature axis, or refuse it."""
    module = getattr(module, "_orig_mod", module)  # if it is compiled
    if isinstance(module, PCALayer):
        return x, -1 if module._axis is None else module._axis
    if isinstance(module, BatchWhitening):
        return x, -1 if module.feature_axis is None else module.feature_axis
    if kind := _channels_first(module):
        is_single = (
            kind[1] and x.ndim == int(kind[1]) + 1 and "BatchNorm" not in kind[0]
        )
        maps = x[None] if is_single else x
        # A subclass may have moved the channels to the end.
        counts = (
            getattr(module, n, None)
            for n in ("out_channels", "num_features", "num_channels")
        )
        channels = next(filter(None, counts), maps.shape[1])
        if maps.shape[1] == channels:
            return maps, 1
        if x.shape[-1] == channels:
            return x, -1
    elif x.ndim <= 3 or isinstance(module, nn.Linear | nn.Embedding):
        return x, -1
    raise ValueError(
        f"The layer {name!r} returned the shape {tuple(x.shape)}, whose features may be on "
        "any axis. Give the estimator a feature_axis: 1 for NCHW maps, or -1 for the last."
    )


def _channels_first(module: nn.Module) -> re.Match[str] | None:
    """Match the name of the torch layer that a module is, or is derived from."""
    for each in type(module).__mro__:
        kind = _CHANNELS_FIRST.fullmatch(each.__name__)
        if kind and each.__module__.startswith("torch."):
            return kind
    return None


def first_tensor(name: str, output: Any) -> Any:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list) and not is_packed(output):
        output = output[0] if output else output
    if not (isinstance(output, Tensor) or is_packed(output)):
        raise TypeError(
            f"The layer {name!r} returned a {type(output).__name__}, not a tensor. Name "
            "a layer inside it."
        )
    return output
