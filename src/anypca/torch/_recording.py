"""Stream the outputs or the inputs of a model's layers into one PCA each."""

import copy
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

from torch import nn

from .._api.incremental import IncrementalPCA
from .._backends import as_array, is_dtensor, is_packed, spec_of
from .._errors import warn
from .._inputs import is_array
from .._options import one_of
from .._shapes import Layout, Shape, with_ones
from . import _sharing
from ._hooks import hooked, without_compiled_graphs
from ._matching import Layer, layers_of
from ._outputs import first_argument, first_tensor, selected, with_feature_axis


class Fits(dict[str, IncrementalPCA]):
    """The dict that `record` yields, with an `IncrementalPCA` for each layer's name.

    Attributes
    ----------
    sample_weight : array or None
        The weights of the samples in the forward passes that follow, such as an
        attention mask. It has the shape of what is recorded without the feature axis,
        and is repeated along any axes that it lacks.
    """

    __module__ = "anypca.torch"  # the name that pickles record
    __slots__ = ("sample_weight",)  # so that a misspelt name raises

    def __init__(self, streams: Mapping[str, IncrementalPCA]) -> None:
        super().__init__(streams)
        self.sample_weight: Any = None


@contextmanager
def record(
    model: nn.Module,
    layers: Layer | Iterable[Layer],
    estimator: IncrementalPCA,
    *,
    at: Literal["output", "input"] = "output",
    select: Callable[[Any], Any] | None = None,
    sample_weight: str | None = None,
) -> Iterator[Fits]:
    """Fit a PCA to the activations of each of some layers, while a model runs.

    Each forward pass inside the `with` block adds a layer's output to that layer's fit.
    The outputs are not changed, and no gradient passes through the fits. The hooks are
    removed when the block ends, also after an error.

    Parameters
    ----------
    model : torch.nn.Module
        The model that holds the layers.
    layers : str, module class, or iterable of them
        Names as `model.named_modules()` gives them, glob patterns of such names, or
        classes such as `torch.nn.Linear`. A `*` also matches dots, but a pattern leaves
        out what lies inside another of its matches.
    estimator : IncrementalPCA
        Each layer gets an unfitted copy of it. Unless it has a `feature_axis`, the
        features of a convolution, a pooling layer or a batch, instance or group
        normalisation are its channels. Those of other layers are on the last axis.
    at : {"output", "input"}, default="output"
        Whether to record what a layer returns, or its first argument. Layers that get
        the same tensor in turn, as a query, a key and a value projection do, share the
        work and the memory.
    select : callable or None, default=None
        It is given the layer's output or argument as it is, even a tuple, and returns
        what to record, such as some of the features, or all split into heads. If what
        is to be recorded is a tuple or a mapping, its first item is taken.
    sample_weight : str or None, default=None
        The argument of the model's call that holds the weights of the samples, such as
        `"attention_mask"`. They are repeated along any axes that they lack. A call that
        leaves the argument out counts all samples.

    Yields
    ------
    dict of str to IncrementalPCA
        The fit of each layer, by name. For weights that the model is not given, set the
        dict's `sample_weight` attribute before each forward pass.

    Raises
    ------
    ValueError
        If the model has no such layer, or an output is not finite. Also if an output has
        more than three axes, and neither the estimator nor the kind of layer says which
        holds the features, or if the weights could belong to several of its axes.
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
    is_input = one_of("at", at, ("output", "input")) == "input"
    if not (select is None or callable(select)):
        raise TypeError(f"select={select!r} must be a function of a layer's {at}.")
    modules = layers_of(model, layers)
    fits = Fits({name: _clone(estimator) for name in modules})
    recorder = _Recorder(fits, estimator.feature_axis, select)
    with without_compiled_graphs(), ExitStack() as hooks:
        if sample_weight is not None:
            recorder.keyword = keyword = _Keyword(model, sample_weight)
            hooks.enter_context(hooked(model, keyword.enter, before=True))
        for name, module in modules.items():
            add = partial(recorder.input if is_input else recorder.output, name, module)
            hooks.enter_context(hooked(module, add, before=is_input))
        if sample_weight is not None:
            hooks.enter_context(hooked(model, keyword.leave, before=False, always=True))
        for fit in fits.values():
            fit._is_one_of_many = True
            hooks.callback(vars(fit).pop, "_is_one_of_many")
        yield fits
    recorder.last = None
    _sharing.settle(fits.values())
    if idle := [name for name, stream in fits.items() if stream._state is None]:
        warn(
            f"Nothing was recorded from {idle}. A layer is recorded only when it is "
            "called, which a ModuleList never is, nor a layer whose parent uses its "
            "weights directly.",
            UserWarning,
        )


def _clone(estimator: IncrementalPCA) -> IncrementalPCA:
    stream = copy.copy(estimator)
    stream._state = None
    if stream.feature_axis is None:
        stream.feature_axis = -1
    return stream


class _Keyword(threading.local):
    """The weights in the call of the model that this thread is in."""

    def __init__(self, model: nn.Module, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(
                f"sample_weight must name an argument of the model, not be a "
                f"{type(name).__name__}. Set the attribute fits.sample_weight to an array."
            )
        forward = getattr(model, "_orig_mod", model).forward  # if it is compiled
        parameters = inspect.signature(forward).parameters
        by_position = (n for n, p in parameters.items() if p.kind < p.VAR_POSITIONAL)
        self.positions, self.is_known = list(by_position), name in parameters
        self.name, self.calls = name, list[Any]()

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(self.positions, args, strict=False)) | kwargs
        self.calls.append(given.get(self.name))
        self.is_known = self.is_known or self.name in given
        if not self.is_known:  # it may be misspelt
            raise ValueError(
                f"sample_weight={self.name!r}, but the model's forward names no such "
                f"argument, and it was called with {list(given)}."
            )

    def leave(self, _: Any) -> None:
        del self.calls[-1:]

    def weights(self, layer: str) -> Any:
        if not self.calls:
            raise ValueError(
                f"The layer {layer!r} ran outside a call of the model, so there is no "
                f"{self.name!r} to weigh it by. Pass record the module that you call."
            )
        return self.calls[-1]


class _Recorder:
    keyword: _Keyword | None = None
    last: _sharing.Step | None = None

    def __init__(
        self, fits: Fits, axis: Any, select: Callable[[Any], Any] | None
    ) -> None:
        self.fits, self.axis, self.select = fits, axis, select
        # The axes that each layer's last weights had. Their lengths may not always show it.
        self.weighted_axes: dict[str, Shape] = {}

    def input(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._add(name, module, first_argument(name, module, args, kwargs), True)

    def output(self, name: str, module: nn.Module, output: Any) -> None:
        self._add(name, module, output, False)

    def _add(self, name: str, module: nn.Module, value: Any, is_input: bool) -> None:
        fit, weights = self.fits[name], self._weights(name)
        x = first_tensor(name, selected(name, self.select, value), is_input)
        if is_packed(x):
            x = type(x)(x.data.detach(), *x[1:])
        elif not x.is_nested:
            x = x.detach()[None] if x.ndim == 1 else x.detach()
            if self.axis is None:
                whole = value if self.select else None
                x, fit.feature_axis = with_feature_axis(
                    name, module, x, whole, is_input
                )
            if isinstance(weights, list | tuple):
                weights = as_array(weights, "sample_weight")
            if is_array(weights) and not is_dtensor(x):
                weights = self._spread(name, weights, tuple(x.shape))
        label, others = f"this call of the layer {name!r}", self.fits.values()
        self.last = _sharing.add(fit, label, value, x, weights, self.last, others)

    def _weights(self, name: str) -> Any:
        if self.keyword is None:
            return self.fits.sample_weight
        if self.fits.sample_weight is not None:
            raise ValueError(
                f"Both sample_weight={self.keyword.name!r} and fits.sample_weight are set. "
                "Use one of them."
            )
        return self.keyword.weights(name)

    def _spread(self, name: str, weights: Any, shape: Shape) -> Any:
        """Return weights with an axis for each of the samples'."""
        fit, xp = self.fits[name], spec_of(weights).xp
        try:
            layout = Layout.of(len(shape), fit._stack_axis, fit._axis)
            samples = [shape[at] for at in layout.samples]
            if samples == [math.prod(weights.shape)]:  # the layer has joined the tokens
                weights = xp.reshape(weights, (-1,))
            grid, found = layout.grid(shape), tuple(weights.shape)
            axes = layout.axes_of(
                found,
                grid,
                "sample_weight",
                known=self.weighted_axes.get(name, ()),
                starts_with_batch=self.keyword is not None,
            )
        except ValueError as error:
            remedy = " To pass other weights than the model's, set fits.sample_weight."
            raise ValueError(
                f"{error}{remedy if self.keyword else ''} Nothing was added from this call "
                f"of the layer {name!r}."
            ) from None
        self.weighted_axes[name] = axes
        weights = xp.reshape(weights, with_ones(found, axes, len(grid)))
        return weights if layout.stack else xp.broadcast_to(weights, grid)


def _ignore(*_: Any) -> None:
    """Do nothing. Models that earlier releases pickled inside `record` name this."""
