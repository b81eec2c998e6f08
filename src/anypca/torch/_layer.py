"""A fitted projection inside a network."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._api.estimator import Estimator, checked_model
from .._backends import HOST, TorchSpec
from .._core.affine import RowParts, row_parts
from .._errors import NotFittedError
from .._options import axis, count, flag
from . import _state
from ._module import WideModule, along, buffer_type, is_readable


class PCALayer(WideModule):
    """A fitted PCA as a module with no parameters.

    Make one with `from_pca`, or build an empty one and load a `state_dict`, which
    brings the whitening, standardising and feature axis with it. Buffers never narrow
    below float32, and results have the type of the input.

    Parameters
    ----------
    n_features, n_components : int
        The d and k of the fit.
    feature_axis : int or None
        Overrides the fit's feature axis. If neither has one, features are last.
    zca : bool
        Give the empty buffers ZCA's shapes, for a loader that compares shapes first.
    device, dtype
        Of the buffers.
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

    def __init__(
        self,
        n_features: int,
        n_components: int,
        *,
        feature_axis: int | None = None,
        zca: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_features = d = count("n_features", n_features)
        self.n_components = k = count("n_components", n_components)
        self.feature_axis = axis(feature_axis)
        # A copy of `settings` on the host, so that `forward` never waits for a device.
        self._flags = dict.fromkeys(_state.SETTINGS, 0)
        for name, shape in _state.shapes(d, k, flag("zca", zca)).items():
            empty = torch.zeros(shape, device=device, dtype=buffer_type(dtype))
            self.register_buffer(name, empty)
        settings = torch.zeros(len(self._flags), device=device, dtype=torch.int64)
        self.register_buffer("settings", settings)

    @classmethod
    def from_pca(cls, fitted: Estimator) -> Self:
        """Return the layer that equals a fitted `PCA` or `IncrementalPCA`.

        It has the fit's float type, and its device if the fit is in torch.
        """
        spec = (model := checked_model(fitted)).spec
        # Buffers made under inference_mode could never take part in training.
        with torch.inference_mode(False):
            layer = cls(model.d, model.k, device="cpu", dtype=torch.float64)
            layer.load_state_dict(_state.state_of(fitted))
            device = spec.device if isinstance(spec, TorchSpec) else "cpu"
            return layer.to(device, getattr(torch, f"float{spec.bits}"))

    def forward(self, x: Tensor) -> Tensor:
        """Return the scores of `x`."""
        shift = self.shift
        # On a CPU, looking at the shift costs less than subtracting zeros.
        looks = shift.is_cpu and not torch.compiler.is_compiling()
        skip = looks and is_readable(shift) and not shift.any()

        def scores(z: Tensor) -> Any:
            matrix, bias = self.matrix.to(z.dtype), self.bias.to(z.dtype)
            return TorchSpec.addmm(z if skip else z - shift, matrix, bias)

        return self._run(scores, x, self.n_features, "features", "scores_fit_half")

    def inverse(self, scores: Tensor) -> Tensor:
        """Return the rows that have these scores."""

        def rows(z: Tensor) -> Any:
            matrix, mean = self.inverse_matrix.to(z.dtype), self.mean.to(z.dtype)
            return TorchSpec.addmm(z, matrix, mean)

        return self._run(rows, scores, self.bias.shape[0], "scores", "rows_fit_half")

    def residual(self, x: Tensor) -> Tensor:
        """Return `x` less its reconstruction, rounded only once."""
        return self._of_parts(lambda rows: rows.residuals / self.centring[2], x)

    def hotelling_t2(self, x: Tensor) -> Tensor:
        """Return each sample's T², as `anypca.stats` does, in float32 or better."""
        return self._of_parts(lambda rows: (rows.whitened * rows.whitened).sum(-1), x)

    def q_residuals(self, x: Tensor) -> Tensor:
        """Return each sample's Q, as `anypca.stats` does, in float32 or better."""
        return self._of_parts(lambda rows: (rows.residuals * rows.residuals).sum(-1), x)

    def to_linear(self) -> nn.Linear:
        """Return the equal `nn.Linear`, which takes its features last.

        It multiplies before it centres, so a mean far above the spread costs digits.
        """
        self._check_fitted()
        matrix = self.matrix
        bias = HOST.asarray(self.bias) - HOST.asarray(self.shift) @ HOST.asarray(matrix)
        # On "meta" the constructor draws nothing from the global random state.
        linear = nn.Linear(matrix.shape[0], matrix.shape[1], device="meta")
        weight = matrix.T.clone(memory_format=torch.contiguous_format)
        linear.weight = nn.Parameter(weight)
        linear.bias = nn.Parameter(matrix.new_tensor(bias))
        return linear

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, n_components={self.n_components}"

    def _of_parts(self, function: Callable[[RowParts], Tensor], x: Tensor) -> Tensor:
        def result(z: Tensor) -> Tensor:
            z = (z - self.centring[0] - self.centring[1]) * self.centring[2]
            return function(
                row_parts(z, self.components.to(z.dtype), self.inv_deviations)
            )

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
        if x.dtype == torch.float16 and fits and not self._flags[fits]:
            raise ValueError(
                "This PCALayer's results can overflow float16. Pass bfloat16 or "
                "float32, or fit on data in smaller units."
            )
        chosen = self.feature_axis
        if chosen is None and self._flags["has_axis"]:
            chosen = self._flags["axis"]
        return along(chosen, function, x, self.matrix.dtype, (width, "PCALayer", what))

    def _check_fitted(self) -> None:
        if not self._flags["format"]:
            self._read_settings()
        if not self._flags["format"]:
            raise NotFittedError(
                "This PCALayer is not fitted. Make it with PCALayer.from_pca(fitted), "
                "or load a state_dict into it and call eval()."
            )

    def _read_settings(self) -> None:
        if is_readable(self.settings):
            flags = _state.flags_of(self.settings)
            known = 0 <= flags["format"] <= _state.FORMAT
            # Anything else is what `to_empty` leaves.
            if not known or flags["n_components"] != self.n_components:
                flags["format"] = 0
            self._flags = flags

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
        names = [name for name in self._buffers if prefix + name in state_dict]
        state = {name: state_dict[prefix + name] for name in names}
        size, settings = (self.n_features, self.n_components), state.get("settings")
        # Some loaders pass one tensor at a time, which leaves nothing to check.
        whole = settings is not None and not settings.is_meta and len(state) > 1
        if whole and state["settings"][0] < 2:
            for name in _state.SINCE_FORMAT_2:
                empty = state.get("mean", self.mean).new_zeros(self._shape(name))
                state[name] = state_dict.setdefault(prefix + name, empty)
        if whole:
            _state.check(state, size)
        for name in {"matrix", "bias", "inverse_matrix"} & state.keys():
            known = self._shape(name), self._shape(name, zca=True)
            if getattr(self, name).shape != state[name].shape in known:
                setattr(self, name, getattr(self, name).new_zeros(state[name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if whole and state["settings"][0]:
            self._keep_digits(state["shift"], state["matrix"], state["bias"])
        if settings is not None:
            self._read_settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in _state.SINCE_FORMAT_2:
            if name not in self._buffers:
                self.register_buffer(name, self.mean.new_zeros(self._shape(name)))

    def _shape(self, name: str, zca: bool = False) -> tuple[int, ...]:
        return _state.shapes(self.n_features, self.n_components, zca)[name]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.shift, self.matrix, self.bias
        super()._apply(fn, recurse)._keep_digits(*before)
        return self

    def _keep_digits(self, shift: Tensor, matrix: Tensor, bias: Tensor) -> None:
        """Let the bias take over the digits that a narrower shift has lost."""
        if self.shift.itemsize < shift.itemsize and not self.shift.is_meta:
            self.bias = (bias - (shift - shift.float()) @ matrix).to(self.bias)
