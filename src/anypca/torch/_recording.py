"""Stream the outputs of a model's layers into one PCA each."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from difflib import get_close_matches
from typing import Any, cast

import torch
from torch import nn

from .._api.incremental import IncrementalPCA
from .._backends import is_packed
from .._errors import warn
from ._outputs import first_tensor, with_feature_axis


class Fits(dict[str, IncrementalPCA]):
    """The dict that `record` yields, with an `IncrementalPCA` for each layer's name.

    Attributes
    ----------
    sample_weight : array or None
        The weights of the samples in the forward passes that follow, such as an
        attention mask. It has the shape of a layer's output without the feature axis.
    """

    __module__ = "anypca.torch"  # the name that pickles record
    __slots__ = ("sample_weight",)  # so that a misspelt name raises

    def __init__(self, streams: Mapping[str, IncrementalPCA]) -> None:
        super().__init__(streams)
        self.sample_weight: Any = None


@contextmanager
def record(
    model: nn.Module, layers: str | Iterable[str], estimator: IncrementalPCA
) -> Iterator[Fits]:
    """Fit a PCA to the activations of each of some layers, while a model runs.

    Each forward pass inside the `with` block adds a layer's output to that layer's fit.
    The outputs are not changed, and no gradient passes through the fits. The hooks are
    removed when the block ends, also after an error.

    Parameters
    ----------
    model : torch.nn.Module
        The model that holds the layers.
    layers : str or iterable of str
        The names of the layers, as `model.named_modules()` gives them. If a layer
        returns a tuple or a mapping, its first item is used.
    estimator : IncrementalPCA
        Each layer gets an unfitted copy of it. Unless it has a `feature_axis`, the
        features of a convolution, a pooling layer or a batch, instance or group
        normalisation are its channels. Those of other layers are on the last axis.

    Yields
    ------
    dict of str to IncrementalPCA
        The fit of each layer, by name. To leave out padding, set the dict's
        `sample_weight` attribute to the attention mask before each forward pass. The
        mask has the shape of a layer's output without the feature axis.

    Raises
    ------
    ValueError
        If the model has no such layer, or an output is not finite. Also if an output has
        more than three axes, and neither the estimator nor the kind of layer says which
        holds the features.
    TypeError
        If `estimator` is not an `IncrementalPCA`, or a layer does not return a tensor.

    Warns
    -----
    UserWarning
        If a layer was never called inside the block.

    Examples
    --------
    >>> import torch
    >>> from anypca import IncrementalPCA
    >>> from anypca.torch import record
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
    >>> with record(model, ["0", "1"], IncrementalPCA(2)) as fits:
    ...     output = model(torch.randn(5, 20, 4))
    >>> fits["1"].components_.shape
    torch.Size([2, 8])
    """
    if not isinstance(estimator, IncrementalPCA):
        raise TypeError(
            f"record needs an anypca.IncrementalPCA, not {type(estimator).__name__}: "
            "only a stream can take one batch at a time."
        )
    estimator._options()
    modules = _named(model, [layers] if isinstance(layers, str) else list(layers))
    fits = Fits({name: _clone(estimator) for name in modules})
    with _without_compiled_graphs(), ExitStack() as hooks:
        for name, module in modules.items():
            hook = module.register_forward_hook(
                _Hook(fits, name, estimator.feature_axis)
            )
            hooks.callback(hook.remove)
            hooks.enter_context(_left_out_of_copies(module._forward_hooks))
        yield fits
    if idle := [name for name, stream in fits.items() if stream._state is None]:
        warn(
            f"Nothing was recorded from {idle}. A layer is recorded only when it is "
            "called, which a ModuleList never is. Name a layer inside it.",
            UserWarning,
        )


def _named(model: nn.Module, names: list[Any]) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    known = dict(model.named_modules(remove_duplicate=False))
    if not names:
        raise ValueError("layers is empty. Give names from model.named_modules().")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"layers holds a {type(name).__name__}. Give names, as "
                "model.named_modules() lists them."
            )
        if name not in known:
            near = get_close_matches(name, known, cutoff=0)
            raise ValueError(
                f"The model has no layer {name!r}. The nearest are {near}."
            )
    return {name: known[name] for name in names}


def _clone(estimator: IncrementalPCA) -> IncrementalPCA:
    stream = copy.copy(estimator)
    stream._state = None
    if stream.feature_axis is None:
        stream.feature_axis = -1
    return stream


class _Hook:
    def __init__(self, fits: Fits, name: str, axis: Any) -> None:
        self.fits, self.name, self.axis = fits, name, axis

    def __call__(self, module: nn.Module, _: Any, output: Any) -> None:
        # A fit reads values, so a compiler must leave it to run.
        compiling = torch.compiler.is_dynamo_compiling()
        add = torch.compiler.disable(_add) if compiling else _add  # type: ignore[no-untyped-call]
        add(self.fits, self.name, module, self.axis, output)


@contextmanager
def _left_out_of_copies(hooks: Any) -> Iterator[None]:
    """Keep our hooks out of a copy or a pickle of a module, where none could remove them.

    The dict itself must stay, as the handles of users' own hooks refer to it.
    """

    def reduced(_: int) -> tuple[Any, ...]:
        kept = [
            (key, hook) for key, hook in hooks.items() if not isinstance(hook, _Hook)
        ]
        return OrderedDict, (), None, None, iter(kept)

    hooks.__reduce_ex__ = reduced
    try:
        yield
    finally:
        if sum(isinstance(hook, _Hook) for hook in hooks.values()) == 1:  # our own
            del hooks.__reduce_ex__


def _ignore(*_: Any) -> None:
    """Do nothing. Models that earlier releases pickled inside `record` name this."""


def _without_compiled_graphs() -> AbstractContextManager[Any]:
    """Run compiled models eagerly, as a graph that exists already would skip new hooks."""
    has_compiled = "torch._dynamo" in sys.modules
    if has_compiled and hasattr(torch.compiler, "set_stance"):  # since torch 2.6
        return cast(
            AbstractContextManager[Any], torch.compiler.set_stance("force_eager")
        )
    return nullcontext()


def _add(fits: Fits, name: str, module: nn.Module, axis: Any, output: Any) -> None:
    if torch._C._current_graph_task_id() != -1:
        return  # checkpointing repeats the forward pass during the backward one
    x, weights, stream = first_tensor(name, output), fits.sample_weight, fits[name]
    if is_packed(x):
        x = type(x)(x.data.detach(), *x[1:])
    elif not x.is_nested:
        if not x.ndim:
            raise ValueError(
                f"The layer {name!r} returned a single number, which has no features. Name "
                "a layer before it."
            )
        x = x.detach()[None] if x.ndim == 1 else x.detach()
        if axis is None:
            x, stream.feature_axis = with_feature_axis(name, module, x)
        if x.ndim == 2 and getattr(weights, "ndim", 0) > 1:  # it has joined the tokens
            weights = weights.reshape(-1)
    stream._add(f"this call of the layer {name!r}", x, weights)
