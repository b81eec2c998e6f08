"""A fitted projection inside a network."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._api.estimator import Estimator, checked_model
from .._backends import HOST, TorchSpec
from .._core.affine import Affine, fold
from .._core.pca import project
from .._errors import NotFittedError, check_width, feature_position
from .._fit.finish import moved
from .._fit.project import check_whitening, steps_of
from .._options import axis, count

# The entries of the `settings` buffer; docs/format.md specifies them.
_SETTINGS = (
    "format", "n_components", "zca", "shifted", "has_axis", "axis",
    "scores_fit_half", "rows_fit_half",
)  # fmt: skip
_FORMAT = 1
# float16 results must have room for this many standard deviations.
_DEVIATIONS = 16


class PCALayer(nn.Module):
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
    device, dtype
        Of the buffers.
    """

    __module__ = "anypca.torch"  # the name that pickles record
    shift: Tensor
    matrix: Tensor
    bias: Tensor
    inverse_matrix: Tensor
    mean: Tensor
    settings: Tensor
    _zero_shift: tuple[int, int] | None = None  # its stamp, while known to be zero

    def __init__(
        self,
        n_features: int,
        n_components: int,
        *,
        feature_axis: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_features = d = count("n_features", n_features)
        self.n_components = k = count("n_components", n_components)
        self.feature_axis = axis(feature_axis)
        # A copy of `settings` on the host, so that `forward` never reads the device.
        self._flags = dict.fromkeys(_SETTINGS, 0)
        dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        shapes = {
            "shift": (d,), "matrix": (d, k), "bias": (k,),
            "inverse_matrix": (k, d), "mean": (d,),
        }  # fmt: skip
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, device=device, dtype=dtype))
        settings = torch.zeros(len(_SETTINGS), device=device, dtype=torch.int64)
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
            layer.load_state_dict(_state_of(fitted))
            device = spec.device if isinstance(spec, TorchSpec) else "cpu"
            return layer.to(device, getattr(torch, f"float{spec.bits}"))

    def forward(self, x: Tensor) -> Tensor:
        """Return the scores of `x`."""
        self._check_fitted()
        step = Affine(self._shift(), self.matrix, self.bias)
        return self._run(step, x, "features", self._flags["scores_fit_half"])

    def inverse(self, scores: Tensor) -> Tensor:
        """Return the rows that have these scores."""
        self._check_fitted()
        step = Affine(None, self.inverse_matrix, self.mean)
        return self._run(step, scores, "scores", self._flags["rows_fit_half"])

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

    def _shift(self) -> Tensor | None:
        """Skip a shift of zero, unless it has been written to since that was known."""
        if torch.compiler.is_compiling() or self._zero_shift != _stamp(self.shift):
            return self.shift
        return None

    def _read_settings(self) -> None:
        if not self.settings.is_meta:
            flags = _flags_of(self.settings)
            # Anything else is what `to_empty` leaves.
            if (flags["format"], flags["n_components"]) != (_FORMAT, self.n_components):
                flags["format"] = 0
            self._flags = flags
            self._zero_shift = None if flags["shifted"] else _stamp(self.shift)

    def _check_fitted(self) -> None:
        # Some loaders set buffers directly, and never call `load_state_dict`.
        if not self._flags["format"] and not torch.compiler.is_compiling():
            self._read_settings()
        if not self._flags["format"]:
            raise NotFittedError(
                "This PCALayer is not fitted. Make it with PCALayer.from_pca(fitted), "
                "or load a state_dict into it."
            )

    def _run(self, step: Affine, x: Tensor, what: str, fits_half: int) -> Tensor:
        if x.is_complex():
            raise ValueError(f"Complex data not supported: the input is {x.dtype}.")
        if x.dtype == torch.float16 and not fits_half:
            raise ValueError(
                "This PCALayer's results can overflow float16. Pass bfloat16 or "
                "float32, or fit on data in smaller units."
            )
        position = self._position(x)
        check_width(x.shape[position], step.matrix.shape[0], "PCALayer", what)
        inner = torch.promote_types(x.dtype, step.matrix.dtype)
        if inner != step.matrix.dtype:
            step = Affine(*(part if part is None else part.to(inner) for part in step))
        kind = x.device.type
        lowered = kind != "meta" and torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if lowered else nullcontext():
            z = x.movedim(position, -1).to(inner)
            z = z if step.shift is None else z - step.shift
            y: Tensor = project(TorchSpec, z, step.matrix, step.bias)
        y = y.movedim(-1, position)
        return y.to(x.dtype) if x.is_floating_point() else y

    def _position(self, x: Tensor) -> int:
        chosen = self.feature_axis
        if chosen is None and self._flags["has_axis"]:
            chosen = self._flags["axis"]
        if x.ndim == 1:
            return 0
        return feature_position(tuple(x.shape), chosen, fitting=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, but not into a half type, where a gain of 1e5 is infinite."""

        def convert(buffer: Tensor) -> Tensor:
            new = fn(buffer)
            least = torch.float32 if buffer.is_floating_point() else torch.int64
            if new.dtype in (buffer.dtype, least, torch.float64):
                return new
            return buffer.to(new.device, least)

        before, zero = (self.shift, self.matrix, self.bias), self._shift() is None
        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        self._keep_digits(*before)
        self._zero_shift = _stamp(self.shift) if zero else None
        return self

    def _keep_digits(self, shift: Tensor, matrix: Tensor, bias: Tensor) -> None:
        """Let the bias take over the digits that a narrower shift has lost."""
        if self.shift.itemsize < shift.itemsize and not self.shift.is_meta:
            self.bias = (bias - (shift - shift.float()) @ matrix).to(self.bias)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        settings = state_dict.get(prefix + "settings")
        # Some loaders pass one tensor at a time, which leaves nothing to check.
        whole = settings is not None and not settings.is_meta and len(state_dict) > 1
        if whole:
            flags = _flags_of(state_dict[prefix + "settings"])
            self._check_state(flags, state_dict, prefix)
            self._resize(self.n_features if flags["zca"] else self.n_components)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if whole and flags["format"]:
            self._keep_digits(*(state_dict[prefix + name] for name in Affine._fields))
        if settings is not None:
            self._read_settings()

    def _check_state(
        self, flags: dict[str, int], state: dict[str, Any], prefix: str
    ) -> None:
        if flags["format"] > _FORMAT:
            raise ValueError("This PCALayer state has a newer format. Upgrade anypca.")
        if not flags["format"]:
            return
        if missing := [name for name in self._buffers if prefix + name not in state]:
            raise ValueError(f"The PCALayer state lacks {', '.join(missing)}.")
        size = len(state[prefix + "mean"]), flags["n_components"]
        if size != (self.n_features, self.n_components):
            raise ValueError(
                f"The state is of a PCALayer{size}, not a {self}. Build one that size."
            )
        tensors = [state[prefix + name] for name in self._buffers]
        if not all(x.itemsize >= 4 and x.isfinite().all() for x in tensors):
            raise ValueError(
                "The PCALayer state is not finite, or is in half precision. Keep its "
                "tensors in float32 when you convert a checkpoint."
            )

    def _resize(self, width: int) -> None:
        if width != len(self.bias):
            self.matrix = self.matrix.new_zeros(self.n_features, width)
            self.bias = self.bias.new_zeros(width)
            self.inverse_matrix = self.inverse_matrix.new_zeros(width, self.n_features)


def _flags_of(settings: Tensor) -> dict[str, int]:
    return dict(zip(_SETTINGS, map(int, settings.tolist()), strict=False))


def _stamp(x: Tensor) -> tuple[int, int]:
    """Return what changes when a tensor is replaced or written to, without reading it."""
    return id(x), 0 if x.is_inference() else x._version


def _state_of(fitted: Estimator) -> dict[str, Tensor]:
    """Return a layer's `state_dict` for a fit, in float64 on the host."""
    whitening, position = fitted._whitening(), axis(fitted.feature_axis)
    check_whitening(fitted._model(), whitening)
    model = moved(fitted._model(), HOST)
    there = fold(steps_of(model, whitening, False, HOST))
    back = fold(steps_of(model, whitening, True, HOST))
    score_spread = 1.0 if whitening.kind else float(model.variances[0]) ** 0.5
    spread = model.feature_deviations * (1.0 if model.scale is None else model.scale)
    reach, half = abs(model.mean) + _DEVIATIONS * spread, torch.finfo(torch.float16)
    # Whitening can amplify the input's own rounding far beyond the fitted spread.
    rounding = (half.eps * reach @ abs(there.matrix)).max()
    settings = (
        _FORMAT, model.k, whitening.kind == "zca", there.shift is not None,
        position is not None, position or 0,
        _DEVIATIONS * score_spread + rounding < half.max, reach.max() < half.max,
    )  # fmt: skip
    state = {
        "shift": HOST.zeros(model.d) if there.shift is None else there.shift,
        "matrix": there.matrix,
        "bias": there.bias,
        "inverse_matrix": back.matrix,
        "mean": back.bias,
        "settings": [int(value) for value in settings],
    }
    return {name: torch.tensor(value, device="cpu") for name, value in state.items()}
