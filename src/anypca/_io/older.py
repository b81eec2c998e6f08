"""Bring what earlier releases stored into today's form.

Each function leaves what is already in today's form as it is. tests/saved has examples.
What cannot be converted is allowed for where it is used: labels that were saved as text, a
`PCALayer` that lacks its components, and a model that was pickled inside `record`.
"""

import math
import sys
from collections.abc import Container
from types import ModuleType
from typing import Any

from .._backends import spec_of
from .._fit.stream import origins
from .._labels import Dimension, Labels
from .._labels.plain import plain_labels
from . import labels
from .records import Arrays, Header, Record

# The main classes once took these, and ignored them.
_REMOVED_PARAMS = (
    "copy", "batch_size", "iterated_power", "n_oversamples", "power_iteration_normalizer",
)  # fmt: skip
# Older data has no key where a value was the default, or did not exist yet.
_MODEL = {
    "n_dropped": 0, "n_iter": 0, "input_rounding": 0.0, "selection": (), "data_ndim": 0,
}  # fmt: skip
_STREAM = {"final": False, "judged_for": (), "stack": ()}
_OPTIONS = {
    "solver": "auto", "tol": 0.0, "seed": 0, "feature_weight": None, "max_components": None,
}  # fmt: skip


def params(saved: dict[str, Any], known: Container[str] = ()) -> dict[str, Any]:
    """Return saved arguments without those that are gone, unless they are `known`."""
    return {n: x for n, x in saved.items() if n not in _REMOVED_PARAMS or n in known}


def pickled(
    state: dict[str, Any], known: Container[str], defaults: dict[str, Any]
) -> dict[str, Any]:
    """Return the attributes of a pickled estimator, whose `_state` is a record.

    Its class, which may be a subclass, has the `known` arguments. `defaults` are ours.
    """
    state = defaults | params(state, known)
    grid = state.pop("_grid", None)
    if grid and state["_state"]:
        header, arrays = state["_state"]
        state["_state"] = header | {"grid": grid}, arrays
    return state


def record(header: Header, arrays: Arrays) -> Record:
    """Return the record of a fit."""
    header = {"complex": False, "sketch_size": 0} | header
    names = header["stream" if "stream" in header else "model"]["names"]
    if "labels" not in header:
        header |= labels.to_header(_labels(names, header.get("grid")))
    if "model" in header and "data_ndim" not in header["model"]:
        # Weights that add up to less than the number of components do not count rows.
        weight, k = header["model"]["weight"], arrays["model.components"].shape[0]
        effective = weight if weight >= k else 0.0
        header["model"] = _MODEL | {"effective": effective} | header["model"]
    if "solved_for" in header:
        header["solved_for"] = _OPTIONS | header["solved_for"]
    if "stream" not in header:
        return header, arrays
    stream = header["stream"] = _STREAM | header["stream"]
    stream["judged_for"] = [_OPTIONS | each for each in stream["judged_for"]]
    for part in {"local", "shared"} & header.keys():
        defaults = {"effective": header[part]["live"], "precision": {}}
        header[part] = defaults | header[part]
        if f"{part}.origins" not in arrays:
            hashes = _hashes(part, header, arrays)
            found = origins.from_bytes(b"".join(each[:8] for each in hashes))
            arrays = arrays | {f"{part}.origins": found.view("u1")}
    return header, arrays


def _hashes(part: str, header: Header, arrays: Arrays) -> list[bytes]:
    """Return stand-ins for the origins of rows, which are equal if the rows may overlap."""
    if part == "shared":  # any two reductions may
        return [b"all_reduce"]
    origin, covariance = arrays["local.origin"], arrays["local.covariance"]
    with (spec := spec_of(origin)).exact():
        variances = covariance if covariance.ndim == 1 else spec.diagonal(covariance)
    own = origins.fingerprint(
        origin, variances, header[part]["weight"], header[part]["live"]
    )
    return [*map(bytes.fromhex, header["stream"].get("loaded", ())), own]


def _labels(names: Any, grid: Any) -> Labels | None:
    """Read the keys that held labels. A stream may have both `names` and a `grid`."""
    dimensions = [
        Dimension(
            name=dim,
            size=size,
            labels=labels
            and plain_labels([math.nan if x is None else x for x in labels]),
        )
        for dim, size, labels in grid or ()
    ]
    if names and len(dimensions) == 1:
        labels = dimensions[0].labels or plain_labels(names)
        dimensions = [
            Dimension(size=len(names), labels=labels, saved_text=tuple(names))
        ]
    elif names and not dimensions:
        return Labels.of(names)
    return Labels(dimensions=tuple(dimensions)) if dimensions else None


def lacking_in_layer(number: int) -> tuple[str, ...]:
    """Return the buffers that a `PCALayer`'s state lacks in the format of this number."""
    return () if number > 1 else ("components", "inv_deviations", "centring")


def complete_layer(
    buffers: dict[str, Any],
    shapes: dict[str, tuple[int, ...]],
    like: Any,
    prefix: str = "",
) -> None:
    """Give a `PCALayer`'s state of format 1 zeros for the buffers that it lacks."""
    for name in lacking_in_layer(1):
        buffers.setdefault(prefix + name, like.new_zeros(shapes[name]))


def complete_whitening(buffers: dict[str, Any], prefix: str = "") -> None:
    """Give a `BatchWhitening`'s state zeros for the buffers that it lacks."""
    names = prefix + "running_mean", prefix + "running_covariance"
    if all(name in buffers for name in names):
        mean, covariance = (buffers[name] for name in names)
        buffers.setdefault(f"{names[1]}_lo", covariance.new_zeros(covariance.shape))
        buffers.setdefault(prefix + "running_rounding", mean.new_zeros(mean.shape))


def name_modules(package: ModuleType) -> None:
    """Keep the names of the modules that pickled results once referred to."""
    sys.modules.update({"anypca._functional": package, "anypca._summary": package})
