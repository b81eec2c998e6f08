"""Contexts and wrappers for JAX's and torch's tracers. Neither library is imported."""

import ast
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_TOO_OLD_TO_TRACE = "2.4.", "2.5.", "2.6.", "2.7.", "2.8."


def tracing_anypca_needs_torch_2_9() -> None:
    """Raise on an older torch. Under `fullgraph=True`, only this name reaches the user."""
    if (version := sys.modules["torch"].__version__).startswith(_TOO_OLD_TO_TRACE):
        raise RuntimeError(
            "Under compile, vmap or func.grad, and on meta tensors, anypca needs torch 2.9 "
            f"or later, not {version}. Upgrade torch, or fit eagerly and use a PCALayer."
        )


def check_no_torchscript() -> None:
    if (torch := sys.modules.get("torch")) and torch.jit.is_tracing():
        raise TypeError(
            "A fit cannot run under torch.jit.trace, which would keep the result of the "
            "example for every input. Use torch.export, or fit first and use a PCALayer."
        )


def uncompiled(function: Function) -> Function:
    """Make `torch.compile` break its graph at a function that needs values, and run it."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


def outside_trace() -> AbstractContextManager[object]:
    """Return a context in which JAX makes concrete arrays, even under `jit` or `grad`."""
    jax = sys.modules.get("jax")
    return getattr(jax, "ensure_compile_time_eval", nullcontext)()


def one_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `torch.compile` record a function's tensor operations, not analyse its code.

    Call the returned wrapper with a dict or a tuple of plain settings, followed by arrays.
    `function` gets one more argument before these: whether it is being compiled. It must
    return an array or a sequence of arrays, as torch 2.9 accepts nothing else.
    """

    def recorded(text: str, *arrays: Any) -> Any:
        return function(True, ast.literal_eval(text), *arrays)

    def call(settings: object, *arrays: Any) -> Any:
        torch = sys.modules.get("torch")
        compiling = torch is not None and torch.compiler.is_dynamo_compiling()
        if torch is None or not compiling or not isinstance(arrays[0], torch.Tensor):
            return function(False, settings, *arrays)
        if torch.__version__.startswith(_TOO_OLD_TO_TRACE):
            torch.compiler.disable(tracing_anypca_needs_torch_2_9)()
        # Pass the settings as text, so that they can hold None and torch does not make
        # their numbers symbolic.
        return torch._dynamo.nonstrict_trace(recorded)(repr(_fixed(settings)), *arrays)

    return call


def _fixed(value: Any) -> Any:
    """Pin the numbers that a compiler has made symbolic, having seen them differ."""
    if isinstance(value, dict):
        return {name: _fixed(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple(_fixed(each) for each in value)
    if isinstance(value, (int, float)):
        return sys.modules["torch"].fx.experimental.symbolic_shapes.guard_scalar(value)
    return value
