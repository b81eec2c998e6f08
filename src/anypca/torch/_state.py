"""The content of a `PCALayer`'s `state_dict`; docs/contributing/format.md specifies it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._api import projection
from .._api.estimator import check_no_absent, checked_model
from .._api.projection import Projection
from .._api.results import Settings
from .._backends import HOST, is_complex, memory
from .._core.affine import fold, times
from .._core.centring import split_mean
from .._errors import NotFittedError, needs_real
from .._model.apply import absorbed_maps, check_whitening
from .._model.axes import Axes, of_attributes
from .._options import Whitening
from .._shapes import Shape, as_tuple

FORMAT = 2
SETTINGS = (
    "format", "n_components", "zca", "shifted", "has_axis", "axis",
    "scores_fit_half", "rows_fit_half",
)  # fmt: skip
# float16 results must have room for this many standard deviations.
_DEVIATIONS = 16


def shapes(d: int, k: int, zca: bool, stack: Shape = ()) -> dict[str, Shape]:
    width = d if zca else k
    each = {
        "shift": (d,), "matrix": (d, width), "bias": (width,),
        "inverse_matrix": (width, d), "mean": (d,),
        "components": (k, d), "inv_deviations": (k,), "centring": (3, d),
    }  # fmt: skip
    return {name: (*stack, *shape) for name, shape in each.items()}


def setting_names(stack: Shape) -> list[str]:
    return [*SETTINGS, *(f"stack_axis_{i}" for i in range(len(stack)))]


BUFFERS = tuple(shapes(0, 0, False))  # all but `settings`


def flags_of(settings: Tensor, k: int, stack: Shape) -> dict[str, int]:
    """Read the settings of a layer that should have k components."""
    flags = dict(zip(setting_names(stack), map(int, settings.tolist()), strict=False))
    # Averaging the weights of models can round this integer down by one.
    if flags["format"] > 1 and flags["n_components"] == k - 1:
        flags["n_components"] = k
    return flags


def check(state: dict[str, Any], size: tuple[int, int], stack: Shape) -> None:
    """Raise unless a state that has `settings` is empty, or whole and of this size."""
    k = state["components"].shape[-2] if "components" in state else 0
    flags, names = flags_of(state["settings"], k, stack), BUFFERS
    if flags["format"] > FORMAT:
        raise ValueError("This PCALayer state has a newer format. Upgrade anypca.")
    if not flags["format"]:
        return
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"The PCALayer state lacks {', '.join(missing)}.")
    if (theirs := tuple(state["mean"].shape[:-1])) != stack:
        raise ValueError(
            f"The state is of a PCALayer with stack_shape={theirs}, not {stack}. Build one "
            "of that shape."
        )
    if (found := (state["mean"].shape[-1], flags["n_components"])) != size:
        raise ValueError(
            f"The state is of a PCALayer{found}, not a PCALayer{size}. Build one that size."
        )
    if not all(state[n].itemsize >= 4 and state[n].isfinite().all() for n in names):
        raise ValueError(
            "The PCALayer state is not finite, or is in half precision. Keep its "
            "tensors in float32 when you convert a checkpoint."
        )


def opened(fitted: Any) -> tuple[Axes, Settings]:
    if any(kind.__name__ == "_BasePCA" for kind in type(fitted).__mro__):
        if getattr(fitted, "components_", None) is None:
            name = type(fitted).__name__
            raise NotFittedError(f"This {name} is not fitted. Call fit first.")
        whitening = Whitening(kind=bool(fitted.whiten))
        settings = Settings(whitening=whitening, spans_rows=False, axis=None)
        return of_attributes(fitted), settings
    if isinstance(fitted, Projection):
        if is_complex(fitted.components):
            raise needs_real("PCALayer")
        return projection.opened(fitted)
    model = checked_model(fitted, "PCALayer", stack=True)
    check_whitening(model, fitted._whitening())
    check_no_absent(model, "PCALayer")
    return model, fitted._settings()


def state_of(axes: Axes, options: Settings) -> dict[str, Tensor]:
    """Return a layer's `state_dict` for a fit, in float64 on the host."""
    whitening, position = options.whitening, options.axis
    if isinstance(position, tuple):
        raise ValueError(
            f"A PCALayer takes one feature axis, not feature_axis={position}. Use "
            "to_projection(), or fit on flattened rows and put nn.Flatten before it."
        )
    bits = axes.spec.bits
    axes = replace(axes, basis=None, coupling=None).to(HOST)
    if whitening.kind == "zca":
        remedy = "Use to_projection(), which needs no such matrix."
        memory.require_square(HOST, axes.d, remedy, stack=axes.stack)
    there = fold(HOST, absorbed_maps(axes, whitening, "forward", bits, looks=True))
    back = fold(HOST, absorbed_maps(axes, whitening, "inverse", bits, looks=True))
    ones = HOST.ones(*axes.stack, axes.d)
    scale = ones if axes.scale is None else axes.scale
    each = axes.gains(HOST, whitening.eps, whitening.power) if whitening.kind else 1
    score_spread = (axes.variances**0.5 * each).max()
    reach = abs(axes.mean) + _DEVIATIONS * axes.spreads(HOST) * scale
    half = torch.finfo(torch.float16)
    # Whitening can amplify the input's own rounding far beyond the fitted spread.
    rounding = times(half.eps * reach, abs(there.matrix)).max()
    settings = (
        FORMAT, axes.k, whitening.kind == "zca", there.shift is not None,
        position is not None, position or 0,
        _DEVIATIONS * score_spread + rounding < half.max, reach.max() < half.max,
        *as_tuple(options.stack_positions(axes.stack)),
    )  # fmt: skip
    bits = 32 if abs(axes.mean).max() < HOST.single.huge else 64
    mean = split_mean(bits, HOST.asarray(axes.mean), HOST.asarray(axes.mean_lo))
    state = {
        "shift": 0 * ones if there.shift is None else there.shift,
        "matrix": there.matrix,
        "bias": there.bias,
        "inverse_matrix": back.matrix,
        "mean": back.bias,
        "components": HOST.asarray(axes.components),
        "inv_deviations": axes.gains(HOST),
        "centring": HOST.xp.stack([*mean, 1 / HOST.asarray(scale)], axis=-2),
        "settings": [int(value) for value in settings],
    }
    return {name: torch.tensor(value, device="cpu") for name, value in state.items()}
