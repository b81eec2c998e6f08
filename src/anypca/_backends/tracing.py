"""Contexts and wrappers for JAX's and torch's tracers. Neither library is imported."""

import ast
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def outside_trace() -> AbstractContextManager[object]:
    """Return a context in which JAX makes real arrays, even under `jit` or `grad`."""
    jax = sys.modules.get("jax")
    return getattr(jax, "ensure_compile_time_eval", nullcontext)()


def one_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `torch.compile` record a function's tensor operations, not read its code.

    Call the result with a dict or a tuple of plain settings, and then arrays. The function
    is also told, first, whether it is being compiled. It returns an array or a sequence of
    them, as torch 2.9 takes nothing else.
    """

    def recorded(text: str, *arrays: Any) -> Any:
        return function(True, ast.literal_eval(text), *arrays)

    def call(settings: object, *arrays: Any) -> Any:
        torch = sys.modules.get("torch")
        compiling = torch is not None and torch.compiler.is_dynamo_compiling()
        if torch is None or not compiling or not isinstance(arrays[0], torch.Tensor):
            return function(False, settings, *arrays)
        # As text, None can be passed, and no number is made a symbol.
        return torch._dynamo.nonstrict_trace(recorded)(repr(settings), *arrays)

    return call
