"""The content of a `PCALayer`'s `state_dict`; docs/format.md specifies it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._api import projection
from .._api.estimator import check_no_absent, checked_model
from .._api.projection import Projection
from .._api.results import Settings
from .._backends import HOST, is_complex, memory
from .._core.affine import fold
from .._core.centring import split_mean
from .._errors import NotFittedError, needs_real
from .._model.apply import absorbed_maps, check_whitening
from .._model.axes import Axes, of_attributes
from .._options import Whitening

FORMAT = 2
SETTINGS = (
    "format", "n_components", "zca", "shifted", "has_axis", "axis",
    "scores_fit_half", "rows_fit_half",
)  # fmt: skip
# float16 results must have room for this many standard deviations.
_DEVIATIONS = 16


def shapes(d: int, k: int, zca: bool) -> dict[str, tuple[int, ...]]:
    width = d if zca else k
    return {
        "shift": (d,), "matrix": (d, width), "bias": (width,),
        "inverse_matrix": (width, d), "mean": (d,),
        "components": (k, d), "inv_deviations": (k,), "centring": (3, d),
    }  # fmt: skip


BUFFERS = tuple(shapes(0, 0, False))  # all but `settings`


def flags_of(settings: Tensor, k: int) -> dict[str, int]:
    """Read the settings of a layer that should have k components."""
    flags = dict(zip(SETTINGS, map(int, settings.tolist()), strict=False))
    # Averaging the weights of models can round this integer down by one.
    if flags["format"] > 1 and flags["n_components"] == k - 1:
        flags["n_components"] = k
    return flags


def check(state: dict[str, Any], size: tuple[int, int]) -> None:
    """Raise unless a state that has `settings` is empty, or whole and of this size."""
    k = len(state.get("components", ()))
    flags, names = flags_of(state["settings"], k), BUFFERS
    if flags["format"] > FORMAT:
        raise ValueError("This PCALayer state has a newer format. Upgrade anypca.")
    if not flags["format"]:
        return
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"The PCALayer state lacks {', '.join(missing)}.")
    if (found := (len(state["mean"]), flags["n_components"])) != size:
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
        if fitted.components.ndim > 2:
            raise ValueError(
                "This Projection is a stack, with components of shape "
                f"{tuple(fitted.components.shape)}. Pass one that was fitted to a single "
                "matrix."
            )
        return projection.opened(fitted)
    model = checked_model(fitted, "PCALayer")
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
        memory.require_square(HOST, axes.d, remedy)
    there = fold(HOST, absorbed_maps(axes, whitening, "forward", bits, looks=True))
    back = fold(HOST, absorbed_maps(axes, whitening, "inverse", bits, looks=True))
    scale = HOST.ones(axes.d) if axes.scale is None else axes.scale
    each = axes.gains(HOST, whitening.eps, whitening.power) if whitening.kind else 1
    score_spread = (axes.variances**0.5 * each).max()
    reach = abs(axes.mean) + _DEVIATIONS * axes.spreads(HOST) * scale
    half = torch.finfo(torch.float16)
    # Whitening can amplify the input's own rounding far beyond the fitted spread.
    rounding = (half.eps * reach @ abs(there.matrix)).max()
    settings = (
        FORMAT, axes.k, whitening.kind == "zca", there.shift is not None,
        position is not None, position or 0,
        _DEVIATIONS * score_spread + rounding < half.max, reach.max() < half.max,
    )  # fmt: skip
    bits = 32 if abs(axes.mean).max() < HOST.single.huge else 64
    mean = split_mean(bits, HOST.asarray(axes.mean), HOST.asarray(axes.mean_lo))
    state = {
        "shift": HOST.zeros(axes.d) if there.shift is None else there.shift,
        "matrix": there.matrix,
        "bias": there.bias,
        "inverse_matrix": back.matrix,
        "mean": back.bias,
        "components": HOST.asarray(axes.components),
        "inv_deviations": axes.gains(HOST),
        "centring": HOST.xp.stack([*mean, 1 / HOST.asarray(scale)]),
        "settings": [int(value) for value in settings],
    }
    return {name: torch.tensor(value, device="cpu") for name, value in state.items()}
