"""What both layers share: buffers of at least float32, and a feature axis."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._backends import TorchSpec, is_packed
from .._errors import check_width
from .._interop import frames
from .._shapes import Layout, Shape, check_stack, feature_position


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
    # Each buffer, and a second reference to its memory. FSDP casts buffers by assigning to
    # `.data`, which no method of a module sees, and may then cast them back.
    _memory: Mapping[str, tuple[Tensor, Tensor]] = MappingProxyType({})

    @staticmethod
    def _initialise(name: str, buffer: Tensor) -> Tensor:
        """Give a buffer its first values, in place."""
        raise NotImplementedError

    def _add_buffer(self, name: str, like: Tensor) -> None:
        fill = partial(self._initialise, name)
        self.register_buffer(name, _unmade(like, fill) if like.is_meta else fill(like))
        self._note_memory()

    def _check_buffers(self, name: str) -> None:
        """Undo a cast that has reached the buffer of this name, or else refuse it."""
        buffer: Tensor = getattr(self, name)
        if is_readable(buffer):
            known, memory = self._memory.get(name, (None, buffer))
            if known is not buffer or memory.data_ptr() != buffer.data_ptr():
                self._undo_casts()
        if _is_narrow(buffer):
            raise ValueError(
                f"The buffers of this {type(self).__name__} were cast to {buffer.dtype}, "
                "which has too few digits for them. Keep them in float32, as with "
                "buffer_dtype=None in FSDP's MixedPrecision, and load the layer again."
            )

    def _undo_casts(self) -> None:
        for name, (buffer, memory) in self._memory.items():
            is_ours = self._buffers.get(name) is buffer and is_readable(buffer)
            if is_ours and memory.data_ptr() != buffer.data_ptr():
                wide = memory.to(buffer.device)
                if _is_rounding_of(buffer, wide):
                    buffer.data = wide
        self._note_memory()

    def _note_memory(self) -> None:
        self._memory = {
            name: (buffer, buffer.data)
            for name, buffer in self._buffers.items()
            if type(buffer) is Tensor and is_readable(buffer) and not _is_narrow(buffer)
        }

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

        self._undo_casts()
        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        self._note_memory()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_buffers", ()):
            self._undo_casts()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._undo_casts()
        for name, buffer in self.named_buffers(recurse=False):
            given = state_dict.get(prefix + name)
            if given is not None and _is_narrow(buffer) and not _is_narrow(given):
                self._buffers[name] = buffer.float()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._note_memory()

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        self._undo_casts()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        self._undo_casts()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_memory"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._note_memory()


def _is_rounding_of(x: Tensor, wide: Tensor) -> bool:
    if x.shape != wide.shape or not wide.is_floating_point():
        return False
    if x.dtype == wide.dtype and x.equal(wide):  # it has only moved, and lost nothing
        return False
    rounded = (wide.to(half).to(x.dtype) for half in (torch.bfloat16, torch.float16))
    return any(each.allclose(x, 0, 0, equal_nan=True) for each in rounded)


def _is_narrow(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize < 4


def buffer_type(dtype: torch.dtype | None) -> torch.dtype:
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def is_readable(x: Tensor) -> bool:
    """Say whether a branch on the values of `x` would be neither recorded nor refused."""
    recorded = torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return not recorded and not TorchSpec.is_traced(x)


def check_tensor(x: Any, buffer: Tensor) -> None:
    if not isinstance(x, Tensor):
        remedy = "Convert it, as with torch.as_tensor(x)."
        if frames.is_frame(x):
            remedy = (
                "Pass torch.tensor(x.to_numpy()), with the columns in the fit's order."
            )
        elif is_packed(x):
            remedy = "Pass its data."
        raise TypeError(
            f"A layer takes a torch tensor; got {type(x).__name__}. {remedy}"
        )
    if x.is_nested and x.layout != torch.jagged:
        raise TypeError("A layer takes a nested tensor only with layout=torch.jagged.")
    # By name, as torch 2.4 cannot compile the `hasattr` in `is_dtensor`.
    if type(x).__name__ == "DTensor" != type(buffer).__name__:
        raise TypeError("This layer is not distributed, but x is. Pass x.to_local().")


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
    last = x.ndim - 1  # ONNX's older exporter needs positive axes
    position = last and feature_position(tuple(x.shape), axis, fitting=False)
    y = _of_rows(function, x.movedim(position, last), dtype, expected)
    return y if y.ndim < x.ndim else _like(x, y.movedim(last, position))


def along_stack(
    axis: int | None,
    stack: dict[int, int],
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    dtype: torch.dtype,
    expected: tuple[int, str, str],
) -> Tensor:
    """Do the same with one matrix for each fit. `stack` has the length of each axis."""
    count = len(stack)
    # Working out the axes would take a fifth of the time of one decoding step.
    orders = _orders if torch.compiler.is_compiling() else _remembered_orders
    there, back, back_without_features = orders(x.ndim, tuple(stack), axis)
    rows = x.permute(there)
    shape = rows.shape[:-1]
    if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        check_stack(tuple(shape[:count]), tuple(stack.values()), tuple(stack))
    rows = rows.flatten(count, x.ndim - 2) if shape[count:] else rows.unsqueeze(count)
    y = _of_rows(function, rows, dtype, expected)
    if y.ndim < rows.ndim:
        return y.reshape(shape).permute(back_without_features)
    return _like(x, y.reshape(*shape, y.shape[-1]).permute(back))


def _orders(
    ndim: int, stack_axis: Shape, axis: int | None
) -> tuple[Shape, Shape, Shape]:
    layout = Layout.of(ndim, stack_axis, axis)
    return layout.order(1), layout.back(1), layout.back(0)


_remembered_orders = lru_cache(_orders)


def _of_rows(
    function: Callable[[Tensor], Tensor],
    rows: Tensor,
    dtype: torch.dtype,
    expected: tuple[int, str, str],
) -> Tensor:
    if rows.is_complex():
        raise ValueError(f"Complex data not supported: the input is {rows.dtype}.")
    if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        check_width(rows.shape[-1], *expected)
    kind = rows.device.type
    lowered = kind != "meta" and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if lowered else nullcontext():
        return function(rows.to(torch.promote_types(rows.dtype, dtype)))


def _like(x: Tensor, y: Tensor) -> Tensor:
    y = y.contiguous() if x.is_contiguous() else y  # models go on to `view` it
    return y.to(x.dtype) if x.is_floating_point() else y
