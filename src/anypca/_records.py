"""Fitted state as plain values and named arrays: the content of files and pickles.

docs/format.md specifies it. What was once written must load for good.
"""

from dataclasses import asdict, fields
from typing import Any

from ._backend import Array
from ._model import ARRAYS, Model
from ._moments import Moments
from ._options import Options
from ._stream import Stream

Header = dict[str, Any]
Arrays = dict[str, Array]
Record = tuple[Header, Arrays]

_MOMENT_ARRAYS = ("origin", "offset", "covariance")


def from_model(model: Model) -> Record:
    return _flatten("model", model.parts(), ARRAYS)


def to_model(header: Header, arrays: Arrays) -> Model:
    parts: Header = {"scale": None} | _gather("model", header, arrays)
    model = Model(**parts | {"names": _names(parts["names"])})
    k, d = model.components.shape
    shapes = {"components": (k, d), "variances": (k,), "floors": (k,)}
    _check_shapes(parts, {name: shapes.get(name, (d,)) for name in ARRAYS})
    return model


def from_stream(stream: Stream) -> Record:
    """Flatten a settled stream, with its solution if it has one."""
    header = {
        "stream": {"d": stream.d, "names": stream.names, "batches": stream.batches}
    }
    arrays = {"stream.like": stream.like}
    records = [
        _flatten(part, _fields(moments), _MOMENT_ARRAYS)
        for part, moments in (("local", stream.local), ("shared", stream.shared))
        if moments
    ]
    for options, model in stream.solved.items():
        records += [from_model(model), ({"solved_for": asdict(options)}, {})]
    for more_header, more_arrays in records:
        header |= more_header
        arrays |= more_arrays
    return header, arrays


def to_stream(header: Header, arrays: Arrays) -> Stream:
    parts = _gather("stream", header, arrays)
    d = parts["d"]
    for part in {"local", "shared"} & header.keys():
        moments = _gather(part, header, arrays)
        _check_shapes(moments, {"origin": (d,), "offset": (d,), "covariance": (d, d)})
        parts[part] = Moments(**moments)
    stream = Stream(**parts | {"names": _names(parts["names"])})
    if "model" in header:
        stream.solved[Options(**header["solved_for"])] = to_model(header, arrays)
    return stream


def _fields(moments: Moments) -> Header:
    return {f.name: getattr(moments, f.name) for f in fields(moments)}


def _flatten(prefix: str, parts: Header, array_names: tuple[str, ...]) -> Record:
    plain = {name: value for name, value in parts.items() if name not in array_names}
    arrays = {
        f"{prefix}.{name}": parts[name]
        for name in array_names
        if parts[name] is not None
    }
    return {prefix: plain}, arrays


def _gather(prefix: str, header: Header, arrays: Arrays) -> Header:
    start = f"{prefix}."
    mine = {
        name.removeprefix(start): x
        for name, x in arrays.items()
        if name.startswith(start)
    }
    return {**header[prefix], **mine}


def _names(names: Any) -> Any:
    return None if names is None else tuple(names)


def _check_shapes(parts: Header, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if parts[name] is not None and tuple(parts[name].shape) != shape:
            raise ValueError(
                f"{name} has shape {tuple(parts[name].shape)}, not {shape}"
            )
