"""What both layers share: buffers of at least float32, and a feature axis."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._axes import feature_position
from .._backends import TorchSpec
from .._errors import check_width


class _Unmade(Tensor):
    """A buffer on the meta device, which knows the values that it is to start with.

    Loaders make what a checkpoint lacks with `empty_like`, and then initialise only the
    layers that they know. So this gives `empty_like` the first values.
    """

    fill: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            y = function(*args, **(kwargs or {}))
        return args[0].fill(y) if function is torch.empty_like and args else y

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _unmade(self.detach().clone(), self.fill)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _unmade(x: Tensor, fill: Callable[[Tensor], Tensor]) -> Tensor:
    unmade = x.as_subclass(_Unmade)
    unmade.fill = fill
    return unmade


class WideModule(nn.Module):
    @staticmethod
    def _initialise(name: str, buffer: Tensor) -> Tensor:
        """Give a buffer its first values, in place."""
        raise NotImplementedError

    def _add_buffer(self, name: str, like: Tensor) -> None:
        fill = partial(self._initialise, name)
        self.register_buffer(name, _unmade(like, fill) if like.is_meta else fill(like))

    def _check_buffers(self, *buffers: Tensor) -> None:
        """Refuse buffers that were narrowed behind the back of `_apply`."""
        for buffer in buffers:
            if buffer.dtype not in (torch.float32, torch.float64):
                raise ValueError(
                    f"The buffers of this {type(self).__name__} were cast to "
                    f"{buffer.dtype}, which has too few digits for them. Keep them in "
                    "float32, as with buffer_dtype=None in FSDP's MixedPrecision, and "
                    "build or load the layer again."
                )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, but not into a half type, where a gain of 1e5 is infinite."""

        def convert(buffer: Tensor) -> Tensor:
            new = fn(buffer)
            if _is_narrow(buffer):  # widening would hide that its digits are lost
                return new.to(buffer.dtype)
            least = torch.float32 if buffer.is_floating_point() else torch.int64
            if new.dtype not in (buffer.dtype, least, torch.float64):
                new = buffer.to(new.device, least)
            if isinstance(buffer, _Unmade) and new.is_meta:
                return _unmade(new, buffer.fill)
            return new

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            given = state_dict.get(prefix + name)
            if given is not None and _is_narrow(buffer) and not _is_narrow(given):
                self._buffers[name] = buffer.float()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _is_narrow(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize < 4


def buffer_type(dtype: torch.dtype | None) -> torch.dtype:
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def is_readable(x: Tensor) -> bool:
    """Say whether a branch on the values of `x` would be neither recorded nor refused."""
    recorded = torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return not recorded and not TorchSpec.is_traced(x)


def along(
    axis: int | None,
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    dtype: torch.dtype,
    expected: tuple[int, str, str],
) -> Tensor:
    """Apply a function with the features last, in at least `dtype` and with no autocast.

    A vector for each sample is rounded to the type of `x`; a single number is not.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"A layer takes a torch tensor; got {type(x).__name__}.")
    if x.is_complex():
        raise ValueError(f"Complex data not supported: the input is {x.dtype}.")
    last, kind = x.ndim - 1, x.device.type  # ONNX's older exporter needs positive axes
    position = last and feature_position(tuple(x.shape), axis, fitting=False)
    if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        check_width(x.shape[position], *expected)
    lowered = kind != "meta" and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if lowered else nullcontext():
        y = function(x.movedim(position, last).to(torch.promote_types(x.dtype, dtype)))
    if y.ndim < x.ndim:
        return y
    y = y.movedim(last, position)
    return y.to(x.dtype) if x.is_floating_point() else y
