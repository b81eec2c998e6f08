"""A saved fit as a `state_dict`: one string, and arrays that stay in their library."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from .._backends import HOST, ArraySpec, library_of, spec_of, to_numpy, type_name
from .files import check_format
from .records import Arrays, Header, Record

_HEADER = "anypca"


def packed(header: Header, arrays: Arrays, spec: ArraySpec) -> dict[str, Any]:
    """Return copies of a file's content, in a form that the library of `spec` can load."""
    floats = {name: x for name, x in arrays.items() if type_name(x) != "uint8"}
    header = header | {
        "layout": _layout(floats),
        # Label bytes are NumPy arrays, which `torch.load` refuses, so store them as text.
        "bytes": {
            name: base64.b64encode(x.tobytes()).decode()
            for name, x in arrays.items()
            if name not in floats
        },
    }
    copies = {name: spec.for_checkpoint(x) for name, x in floats.items()}
    if spec.single is HOST.single:
        header["in_numpy"] = True
    return {_HEADER: json.dumps(header, allow_nan=False), **copies}


def unpacked(state: Any) -> Record:
    """Return a file's content, in arrays that `state` does not share."""
    if not isinstance(state, Mapping) or not isinstance(state.get(_HEADER), str):
        raise ValueError(
            f"it has no {_HEADER!r} entry, so state_dict() did not make it"
        )
    header = json.loads(state[_HEADER])
    check_format(header)
    layout, arrays = header.pop("layout"), {}
    in_numpy = header.pop("in_numpy", False)
    for name, (kind, shape) in layout.items():
        if not hasattr(state.get(name), "dtype"):
            raise ValueError(f"it lacks the array {name!r}")
        x = state[name]
        if _layout({name: x})[name] != [kind, shape]:
            raise ValueError(
                f"{name!r} was saved as {kind} of shape {tuple(shape)}, but is now "
                f"{type_name(x)} of shape {tuple(x.shape)}. Keep its type when you "
                "convert a checkpoint"
            )
        was_numpy = in_numpy and getattr(x, "is_cpu", False)  # before `torch.save`
        arrays[name] = _copy(to_numpy(x) if was_numpy else x)
    for name, text in header.pop("bytes").items():
        arrays[name] = HOST.xp.frombuffer(base64.b64decode(text), "u1")
    return header, arrays


def _layout(arrays: Arrays) -> dict[str, list[Any]]:
    return {name: [type_name(x), list(x.shape)] for name, x in arrays.items()}


def _copy(x: Any) -> Any:
    with (spec := spec_of(x)).exact():
        return spec.copy(library_of(x).detach(x))
