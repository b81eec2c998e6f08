"""A fitted projection inside a network."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._backends import HOST, TorchSpec
from .._core.affine import as_row, times
from .._docs import documented
from .._errors import NotFittedError, needs_single
from .._io import older
from .._model.maps import RowParts, row_parts
from .._options import axes, axis, count, flag
from .._shapes import Shape, as_tuple
from . import _state
from ._module import (
    WideModule,
    along,
    along_stack,
    buffer_type,
    check_tensor,
    is_readable,
)


@documented
class PCALayer(WideModule):
    """A fitted PCA as a `torch.nn.Module`, with buffers and no parameters.

    Make one with `from_pca`. To load a checkpoint, build an empty layer of the same size
    and call `load_state_dict`, which also restores the whitening, the scaling and the
    axes.

    Gradients pass to the input. The layer can be compiled and exported, and it does not
    check its input for NaN. `half()` and `bfloat16()` leave the buffers in float32.

    Parameters
    ----------
    n_features : int
        The number of features of the fit.
    n_components : int
        The number of components of the fit.
    feature_axis : int or None, default=None
        The axis of the input that holds the features. None takes the fit's
        `feature_axis`, or the last axis if the fit has none.
    stack_shape : tuple of int, default=()
        For a fit with a `stack_axis`, the shape of its stack.
    zca : bool, default=False
        Whether the empty buffers have the shapes for `whiten="zca"`. Only a loader that
        compares shapes before it loads, such as Hugging Face's, needs this or
        `stack_shape`.
    $buffer_options

    Examples
    --------
    >>> import torch
    >>> from anypca import PCA
    >>> from anypca.torch import PCALayer
    >>> x = torch.randn(100, 16)
    >>> layer = PCALayer.from_pca(PCA(4).fit(x))
    >>> layer(x).shape
    torch.Size([100, 4])
    >>> PCALayer(16, 4).load_state_dict(layer.state_dict())
    <All keys matched successfully>
    """

    __module__ = "anypca.torch"  # the name that pickles record
    shift: Tensor
    matrix: Tensor
    bias: Tensor
    inverse_matrix: Tensor
    mean: Tensor
    components: Tensor
    inv_deviations: Tensor
    centring: Tensor
    settings: Tensor
    stack_shape: Shape = ()

    def __init__(
        self,
        n_features: int,
        n_components: int,
        *,
        feature_axis: int | None = None,
        stack_shape: Shape = (),
        zca: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_features = d = count("n_features", n_features)
        self.n_components = k = count("n_components", n_components)
        self.feature_axis = axis(feature_axis)
        lengths = as_tuple(axes(stack_shape or None, "stack_shape"))
        self.stack_shape = stack = tuple(count("stack_shape", n) for n in lengths)
        # A copy of `settings` on the host, so that `forward` never waits for a device.
        self._flags = dict.fromkeys(_state.setting_names(stack), 0)
        for name, shape in _state.shapes(d, k, flag("zca", zca), stack).items():
            self._add_buffer(
                name, torch.empty(shape, device=device, dtype=buffer_type(dtype))
            )
        settings = torch.empty(len(self._flags), device=device, dtype=torch.int64)
        self._add_buffer("settings", settings)

    @staticmethod
    def _initialise(name: str, buffer: Tensor) -> Tensor:
        # NaN shows which buffers a partial load has left out.
        return buffer.fill_(0 if name == "settings" else math.nan)

    @classmethod
    def from_pca(cls, fitted: Any) -> Self:
        """Return a layer that computes the same scores as a fit.

        Parameters
        ----------
        fitted : PCA, IncrementalPCA or Projection
            The fit, which may also be scikit-learn's or that of `anypca.sklearn`. The
            layer holds a copy of it, without any feature labels.

        Returns
        -------
        PCALayer
            The layer, in the float type of the fit. It is on the device of the fit if
            that is in torch, and otherwise on the CPU.

        Raises
        ------
        ValueError
            If the fit is complex, has a tuple as `feature_axis`, or has a feature that
            was missing in every sample.
        """
        fit, settings = _state.opened(fitted)
        spec = fit.spec
        # Buffers made under inference_mode could never take part in training.
        with torch.inference_mode(False):
            layer = cls(fit.d, fit.k, device="cpu", dtype=torch.float64)
            layer.load_state_dict(_state.state_of(fit, settings))
            device = spec.device if isinstance(spec, TorchSpec) else "cpu"
            return layer.to(device, getattr(torch, f"float{spec.bits}"))

    @documented
    def forward(self, x: Tensor) -> Tensor:
        """Return the scores of `x`: its coordinates along the components.

        Parameters
        ----------
        $tensor

        Returns
        -------
        torch.Tensor of shape (..., n_components)
            The scores, in the float type of `x`. With ZCA they have the shape of `x`.

        $layer_errors
        """
        shift = self.shift
        # On a CPU, looking at one fit's shift costs less than subtracting zeros.
        looks = shift.is_cpu and not (self.stack_shape or torch.compiler.is_compiling())
        skip = looks and is_readable(shift) and not shift.any()

        def scores(z: Tensor) -> Any:
            matrix, bias = self.matrix.to(z.dtype), self.bias.to(z.dtype)
            return TorchSpec.addmm(
                z if skip else z - as_row(shift), matrix, as_row(bias)
            )

        return self._run(scores, x, self.n_features, "features", "scores_fit_half")

    @documented
    def inverse(self, scores: Tensor) -> Tensor:
        """Reconstruct samples from their scores, undoing any whitening and scaling.

        Parameters
        ----------
        scores : torch.Tensor of shape (..., n_components)
            Scores, as `forward` returns them.

        Returns
        -------
        torch.Tensor of shape (..., n_features)
            The reconstructed samples, in the float type of `scores`.

        $layer_errors
        """

        def rows(z: Tensor) -> Any:
            matrix, mean = self.inverse_matrix.to(z.dtype), self.mean.to(z.dtype)
            return TorchSpec.addmm(z, matrix, as_row(mean))

        return self._run(rows, scores, self.bias.shape[-1], "scores", "rows_fit_half")

    @documented
    def residual(self, x: Tensor, *, keep_mean: bool = False) -> Tensor:
        """Return the part of `x` that the kept components do not explain.

        Parameters
        ----------
        $tensor
        $keep_mean

        Returns
        -------
        torch.Tensor of shape (..., n_features)
            The residuals, in the units of the data and in the float type of `x`.
        """
        keep_mean = flag("keep_mean", keep_mean)

        def rest(rows: RowParts) -> Tensor:
            mean, mean_lo, inv_scale = map(as_row, self.centring.unbind(-2))
            y: Tensor = rows.residuals / inv_scale
            return y + mean_lo + mean if keep_mean else y

        return self._of_parts(rest, x)

    @documented
    def hotelling_t2(self, x: Tensor) -> Tensor:
        """Return Hotelling's T² of each sample, as `anypca.stats.hotelling_t2` does.

        Parameters
        ----------
        $tensor

        Returns
        -------
        torch.Tensor of shape (...)
            The squared Mahalanobis distance from the mean within the kept components,
            in float32 or better.
        """
        return self._of_parts(lambda rows: (rows.whitened * rows.whitened).sum(-1), x)

    @documented
    def q_residuals(self, x: Tensor) -> Tensor:
        """Return the Q statistic of each sample, as `anypca.stats.q_residuals` does.

        Parameters
        ----------
        $tensor

        Returns
        -------
        torch.Tensor of shape (...)
            The squared distance from the reconstruction, after any scaling, in float32
            or better.
        """
        return self._of_parts(lambda rows: (rows.residuals * rows.residuals).sum(-1), x)

    def to_linear(self) -> nn.Linear:
        """Return a trainable `torch.nn.Linear` that computes the same scores.

        It multiplies before it centres, so it loses digits if the mean is far larger
        than the standard deviations.

        Returns
        -------
        torch.nn.Linear
            A new module. It takes its features last, whatever `feature_axis` is.

        Raises
        ------
        ValueError
            If the layer holds a stack.
        """
        self._check_fitted()
        if self.stack_shape:
            raise needs_single("to_linear")
        matrix = self.matrix
        bias = HOST.asarray(self.bias) - HOST.asarray(self.shift) @ HOST.asarray(matrix)
        # On "meta" the constructor draws nothing from the global random state.
        linear = nn.Linear(matrix.shape[0], matrix.shape[1], device="meta")
        weight = matrix.T.clone(memory_format=torch.contiguous_format)
        linear.weight = nn.Parameter(weight)
        linear.bias = nn.Parameter(matrix.new_tensor(bias))
        return linear

    def extra_repr(self) -> str:
        stack = f", stack_shape={self.stack_shape}" if self.stack_shape else ""
        return f"n_features={self.n_features}, n_components={self.n_components}{stack}"

    def _of_parts(self, function: Callable[[RowParts], Tensor], x: Tensor) -> Tensor:
        def result(z: Tensor) -> Tensor:
            mean, mean_lo, inv_scale = map(as_row, self.centring.unbind(-2))
            z, components = (
                (z - mean - mean_lo) * inv_scale,
                self.components.to(z.dtype),
            )
            return function(row_parts(z, components, as_row(self.inv_deviations)))

        self._check_fitted()
        if self._flags["format"] < 2:
            raise ValueError(
                "This PCALayer's state is of format 1, which lacks the components. Make "
                "it again with PCALayer.from_pca."
            )
        return self._run(result, x, self.n_features, "features", None)

    def _run(
        self,
        function: Callable[[Tensor], Tensor],
        x: Tensor,
        width: int,
        what: str,
        fits: str | None,
    ) -> Tensor:
        self._check_fitted()
        check_tensor(x, self.matrix)
        if x.dtype == torch.float16 and fits and not self._flags[fits]:
            raise ValueError(
                "This PCALayer's results can overflow float16. Pass bfloat16 or "
                "float32, or fit on data in smaller units."
            )
        dtype, expected = self.matrix.dtype, (width, "PCALayer", what)
        if not self.stack_shape:
            return along(self._axis, function, x, dtype, expected)
        stack_axis = tuple(self._flags.values())[len(_state.SETTINGS) :]
        stack = dict(zip(stack_axis, self.stack_shape, strict=True))
        return along_stack(self._axis, stack, function, x, dtype, expected)

    @property
    def _axis(self) -> int | None:
        is_of_fit = self.feature_axis is None and self._flags["has_axis"]
        return self._flags["axis"] if is_of_fit else self.feature_axis

    def _check_fitted(self) -> None:
        if not self._flags["format"]:
            self._read_settings()
        if not self._flags["format"]:
            unset = self._unset() if is_readable(self.settings) else []
            some = 0 < len(unset) < len(self._buffers) - 1
            lacks = f", as nothing was loaded into {', '.join(unset)}" if some else ""
            raise NotFittedError(
                f"This PCALayer is not fitted{lacks}. Make it with "
                "PCALayer.from_pca(fitted), or load a whole state_dict and call eval()."
            )
        self._check_buffers("matrix")

    def _read_settings(self) -> None:
        if is_readable(self.settings):
            flags = _state.flags_of(self.settings, self.n_components, self.stack_shape)
            # `to_empty` may leave anything in the settings.
            if (
                not 0 < flags["format"] <= _state.FORMAT
                or flags["n_components"] != self.n_components
                or set(self._unset()) - set(older.lacking_in_layer(flags["format"]))
            ):
                flags["format"] = 0
            self._flags = flags

    def _unset(self) -> list[str]:
        buffers = ((name, getattr(self, name)) for name in _state.BUFFERS)
        return [name for name, x in buffers if x.is_meta or x.isnan().any()]

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Averaging a model's buffers rounds these integers towards zero.
        flags = list(self._flags.values())
        if flags[0] and is_readable(self.settings) and self.settings.tolist() != flags:
            destination[prefix + "settings"] = self.settings.new_tensor(flags)

    # Loaders set buffers in many ways, and a tracer could no longer read them.

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not self._flags["format"]:  # every exporter walks the modules first
            self._read_settings()
        return super().named_modules(*args, **kwargs)

    def register_buffer(
        self, name: str, tensor: Tensor | None, persistent: bool = True
    ) -> None:
        super().register_buffer(name, tensor, persistent)
        if name == "settings":
            self._read_settings()

    def train(self, mode: bool = True) -> Self:
        if not self._flags["format"]:
            self._read_settings()
        return super().train(mode)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        size = self.n_features, self.n_components
        settings = state_dict.get(prefix + "settings")
        # Some loaders pass one tensor at a time, which leaves nothing to check.
        count = sum(prefix + name in state_dict for name in self._buffers)
        whole = settings is not None and not settings.is_meta and count > 1
        if whole and state_dict[prefix + "settings"][0] < _state.FORMAT:
            like = state_dict.get(prefix + "mean", self.mean)
            older.complete_layer(state_dict, _state.shapes(*size, False), like, prefix)
        names = [name for name in self._buffers if prefix + name in state_dict]
        state = {name: state_dict[prefix + name] for name in names}
        if whole:
            stack = self.stack_shape or tuple(state.get("mean", self.mean).shape[:-1])
            _state.check(state, size, stack)
            if stack != self.stack_shape:
                self._become_stack(stack)
        for name in {"matrix", "bias", "inverse_matrix"} & state.keys():
            known = self._shape(name), self._shape(name, zca=True)
            if getattr(self, name).shape != state[name].shape in known:
                setattr(self, name, getattr(self, name).new_zeros(state[name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if whole and state["settings"][0]:
            self._keep_digits(state["shift"], state["matrix"], state["bias"])
        if settings is not None:
            self._read_settings()

    def _become_stack(self, stack: Shape) -> None:
        self.stack_shape = stack
        for name in _state.BUFFERS:
            setattr(self, name, getattr(self, name).new_zeros(self._shape(name)))
        self.settings = self.settings.new_zeros(len(_state.setting_names(stack)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers, size = state["_buffers"], (state["n_features"], state["n_components"])
        older.complete_layer(buffers, _state.shapes(*size, False), buffers["mean"])
        super().__setstate__(state)

    def _shape(self, name: str, zca: bool = False) -> tuple[int, ...]:
        size = self.n_features, self.n_components
        return _state.shapes(*size, zca, self.stack_shape)[name]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._undo_casts()
        before = self.shift, self.matrix, self.bias
        super()._apply(fn, recurse)._keep_digits(*before)
        return self

    def _keep_digits(self, shift: Tensor, matrix: Tensor, bias: Tensor) -> None:
        """Let the bias take over the digits that a narrower shift has lost."""
        if self.shift.itemsize < shift.itemsize and not self.shift.is_meta:
            self.bias = (bias - times(shift - shift.float(), matrix)).to(self.bias)
