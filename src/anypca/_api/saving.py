"""An estimator, with its options, as the content of a file or of a `state_dict`."""

from typing import TYPE_CHECKING, Any

from .._backends import HOST, spec_of
from .._interop import labelled
from .._io import labels as saved_labels
from .._io import records, states
from .._io.records import Arrays, Header, Record

if TYPE_CHECKING:
    from .estimator import Estimator


def saved(estimator: "Estimator", record: Record) -> Record:
    """Add the options to a record of the fit, and convert its labels for a file."""
    (header, arrays), defaults = record, _base(estimator)._defaults()
    params = {name: getattr(estimator, name) for name in defaults}
    params["feature_weight"] = estimator._options().feature_weight
    params["feature_axis"] = estimator._axis
    outputs = getattr(estimator, "_sklearn_output_config", {})
    header = header | {
        "params": records.plain_params(params, defaults),
        "output": outputs.get("transform"),
    }
    if (own := labelled.of_values(estimator.feature_weight)) is not None:
        # The saved weights are in the order of the fit's labels, if it has any.
        labels = own if estimator._labels is None else estimator._labels
        header["weight_labels"] = saved_labels.to_text(labels)
    if inverse := outputs.get("inverse_transform"):
        header["inverse_output"] = inverse
    header, arrays = saved_labels.for_file(header, arrays)
    return header | {"format": records.format_of(header)}, arrays


def restored(kind: Any, header: Header, arrays: Arrays) -> "Estimator":
    """Undo `saved`, for an estimator of this class."""
    estimator: Estimator = kind(**header["params"])
    estimator._options()
    estimator.feature_axis = estimator._axis  # JSON has no tuples
    if text := header.get("weight_labels"):
        weights, labels = estimator.feature_weight, saved_labels.from_text(text)
        estimator.feature_weight = labelled.with_labels(weights, labels)
    if header.get("fitted", True):
        estimator._restore(saved_labels.from_file(header, arrays), arrays)
    inverse = header.get("inverse_output")
    return estimator.set_output(transform=header["output"], inverse_transform=inverse)


def state_of(estimator: "Estimator") -> dict[str, Any]:
    if estimator._state is None:
        empty = {"class": _base(estimator).__name__, "fitted": False}
        return states.packed(*saved(estimator, (empty, {})), HOST)
    header, arrays = saved(estimator, estimator._record())
    return states.packed(header, arrays, spec_of(records.example_of(arrays)))


def from_state(like: "Estimator", state: Any) -> "Estimator":
    """Return a new estimator with this state, which must be of the same class."""
    base = _base(like)
    try:
        header, arrays = states.unpacked(state)
        if header["class"] != base.__name__:
            raise ValueError(f"it was made by {header['class']}")
        estimator = restored(base, header, arrays)
        if estimator._state is not None:
            # `torch.load` may have put the arrays on another device.
            with (spec := spec_of(records.example_of(arrays))).exact():
                estimator._state = estimator._moved(spec)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{like._name} cannot load this state: {error}.") from error
    return estimator


def _base(estimator: "Estimator") -> Any:
    """Loading runs no user's code, so a subclass is saved as the class that it extends."""
    return next(each for each in type(estimator).__mro__ if each.__module__ == "anypca")
