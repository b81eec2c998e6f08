"""Labels in files, in pickles, and as the static text of a `Projection`."""

import base64
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .._backends import HOST, Array
from .._errors import warn
from .._labels import Coordinate, Dimension, Labels
from .._labels.plain import Foreign, Plain

Header = dict[str, Any]
# The attributes of the CF conventions that say what values mean. Others, such as `history`
# and `source`, often hold paths and names that a shared file should not.
_DESCRIPTIVE = {
    "units", "long_name", "standard_name", "axis", "positive", "calendar", "cell_methods",
    "valid_min", "valid_max", "valid_range", "flag_values", "flag_masks", "flag_meanings",
}  # fmt: skip


def names_of(labels: Any) -> tuple[str | int, ...] | None:
    """Return a frame's column names as text or integers."""
    return labels.flat.text if labels is not None and labels.of_frame else None


def to_header(labels: Any) -> Header:
    if labels is None:
        return {}
    return {"labels": _mapped(_flattened(labels), _for_pickle)}


def from_header(header: Header, names: Any, d: int) -> Labels | None:
    """Return the labels of d features, from a pickle or from what `from_file` gave."""
    if "labels" not in header:
        return None
    labels = _gathered(_mapped(header["labels"], _from_pickle))
    if names:
        dimension = replace(labels.flat, saved_text=tuple(names))
        labels = replace(labels, dimensions=(dimension,))
    if math.prod(labels.shape) != d:
        raise ValueError(f"the labels have shape {labels.shape}, for {d} features")
    return labels


def for_file(
    header: Header, arrays: dict[str, Array]
) -> tuple[Header, dict[str, Array]]:
    """Move the labels' bytes to tensors, and write as text what only a pickle can hold."""
    if "labels" not in header:
        return header, arrays
    tensors: dict[str, Array] = {}
    lost: set[str] = set()

    def stored(part: Any) -> Any:
        if isinstance(part, bytes):
            name = f"labels.{len(tensors)}"
            tensors[name] = HOST.xp.frombuffer(part, "u1")
            return {"tensor": name}
        kind = type(part["object"])
        lost.add(f"{kind.__module__}.{kind.__qualname__}")
        return str(part["object"])

    header = header | {"labels": _mapped(_described(header["labels"]), stored)}
    if lost:
        warn(
            f"A file cannot hold labels or attributes of type {', '.join(sorted(lost))}, "
            "so they are saved as text, which still matches them. To keep them, convert "
            "them to numbers, text, dates or tuples, or pickle the fit.",
            UserWarning,
        )
    return header, arrays | tensors


def from_file(header: Header, arrays: dict[str, Array]) -> Header:
    """Undo `for_file`, as far as that can be done."""
    if "labels" not in header:
        return header
    whole = _mapped(header["labels"], lambda part: arrays[part["tensor"]].tobytes())
    return header | {"labels": whole}


def to_text(labels: Labels) -> str:
    """Return what matching needs as one string, which any tracer takes as a constant."""

    def encoded(part: bytes | Foreign) -> Any:
        if isinstance(part, Foreign):
            return part.text
        return {"base64": base64.b64encode(part).decode()}

    located = (c for c in labels.coordinates if c.values is not None)
    coordinates = tuple(replace(each, attrs=("dict",)) for each in located)
    bare = Labels(dimensions=labels.dimensions, coordinates=coordinates)
    return json.dumps(_flattened(bare), default=encoded)


@lru_cache(maxsize=8)
def from_text(text: str) -> Labels:
    parts = json.loads(text)
    return _gathered(_mapped(parts, lambda part: base64.b64decode(part["base64"])))


def _described(parts: Plain) -> Plain:
    """Return flattened labels with only the attributes that describe values."""

    def kept(attrs: Plain) -> Plain:
        tag, *items = attrs  # each is ("tuple", key, value)
        return tag, *(
            i for i in items if isinstance(i[1], str) and i[1] in _DESCRIPTIVE
        )

    dimensions, coordinates, name, attrs = parts
    return dimensions, [(*c[:-1], kept(c[-1])) for c in coordinates], name, kept(attrs)


def _flattened(labels: Labels) -> Plain:
    dimensions = [(each.name, each.size, each.labels) for each in labels.dimensions]
    coordinates = [(c.name, c.dims, c.values, c.attrs) for c in labels.coordinates]
    return dimensions, coordinates, labels.name, labels.attrs


def _gathered(parts: Plain) -> Labels:
    dimensions, coordinates, name, attrs = parts
    return Labels(
        dimensions=tuple(
            Dimension(name=dim, size=size, labels=labels)
            for dim, size, labels in dimensions
        ),
        coordinates=tuple(
            Coordinate(name=key, dims=dims, values=values, attrs=own)
            for key, dims, values, own in coordinates
        ),
        name=name,
        attrs=attrs,
    )


def _mapped(form: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested tuples, with `function` applied to each part that JSON cannot hold."""
    if isinstance(form, tuple | list):
        return tuple(_mapped(part, function) for part in form)
    return (
        form if form is None or isinstance(form, str | int | float) else function(form)
    )


def _for_pickle(part: bytes | Foreign) -> Any:
    return {"object": part.value} if isinstance(part, Foreign) else part


def _from_pickle(part: Any) -> bytes | Foreign:
    if isinstance(part, bytes):
        return part
    return Foreign(value=part["object"], text=str(part["object"]))
