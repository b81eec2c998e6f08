"""Attach hooks to a model for a while, so that they always run and never outlast it."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import nn

from .._backends.tracing import uncompiled

# A module keeps its hooks, and how to call them, in these dicts under the handles' ids.
_DICTS = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks",
    "_forward_hooks_always_called",
)  # fmt: skip
_attached: set[int] = set()


@contextmanager
def hooked(
    module: nn.Module,
    function: Callable[..., None],
    *,
    before: bool,
    always: bool = False,
) -> Iterator[None]:
    """Pass a module's `args, kwargs` to a function `before` each call, or else its output.

    With `always`, a call that has raised counts too.
    """

    def hook(_: nn.Module, args: Any, other: Any) -> None:
        _once(function, *((args, other) if before else (other,)))

    if before:
        handle = module.register_forward_pre_hook(hook, with_kwargs=True)
    else:
        handle = module.register_forward_hook(hook, always_call=always)
    dicts = [each for name in _DICTS if handle.id in (each := getattr(module, name))]
    try:
        _attached.add(handle.id)
        for each in dicts:
            _leave_out_of_copies(each)
        yield
    finally:
        handle.remove()
        _attached.discard(handle.id)
        for each in dicts:
            if _attached.isdisjoint(each):
                vars(each).pop("__reduce_ex__", None)


def without_compiled_graphs() -> AbstractContextManager[Any]:
    """Run compiled models eagerly, as a graph that exists already would skip new hooks."""
    has_compiled = "torch._dynamo" in sys.modules
    if has_compiled and hasattr(torch.compiler, "set_stance"):  # since torch 2.6
        return cast(
            AbstractContextManager[Any], torch.compiler.set_stance("force_eager")
        )
    return nullcontext()


@uncompiled  # a fit reads values
def _once(function: Callable[..., None], *args: Any) -> None:
    # Checkpointing repeats the forward pass during the backward one.
    if torch._C._current_graph_task_id() == -1:
        function(*args)


def _leave_out_of_copies(hooks: Any) -> None:
    """Keep our hooks out of a copy or a pickle of a module, where none could remove them.

    The dict itself must stay, as the handles of users' own hooks refer to it.
    """

    def reduced(_: int) -> tuple[Any, ...]:
        kept = [(key, hook) for key, hook in hooks.items() if key not in _attached]
        return OrderedDict, (), None, None, iter(kept)

    hooks.__reduce_ex__ = reduced
