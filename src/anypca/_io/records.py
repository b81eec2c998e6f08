"""Fitted state as plain values and named arrays: the content of files and pickles.

docs/format.md specifies it. What was once written must load for good, so each table below
maps a saved key, which never changes, to today's name of its field.
"""

from numbers import Integral, Real
from typing import Any

from .._backends import Array, library_of, spec_of
from .._core.model import Model
from .._core.moments import Moments
from .._core.sketch import Sketch
from .._fit.stream import Stream
from .._fit.summaries import fingerprint
from .._options import Options, product_bits

Header = dict[str, Any]
Arrays = dict[str, Array]
Record = tuple[Header, Arrays]
Table = dict[str, str]

# Left out while at their defaults, so that a release from before them can read the file.
_LATER_PARAMS = (
    "whiten_power", "sketch_size", "feature_weight", "missing", "half_life",
    "iterated_power", "n_oversamples", "power_iteration_normalizer",
)  # fmt: skip
_LATER_OUTPUTS = {"grid", "inverse_output"}
_MODEL_VALUES = {
    "total": "total",
    "leftover": "residual_variance",
    "leftover_squares": "residual_squares",
    "leftover_cubes": "residual_cubes",
    "weight": "weight",
    "ddof": "ddof",
    "solver": "solver",
    "names": "names",
}
_MODEL_ARRAYS = {
    "components": "components",
    "variances": "variances",
    "floors": "noise_floor",
    "mean": "mean",
    "mean_tail": "mean_lo",
    "scale": "scale",
    "feature_deviations": "feature_deviations",
}
# Only format 2 has these, and only where they are in use.
_LATER_VALUES = {"n_dropped": "n_dropped", "n_iter": "n_iter"}
_LATER_ARRAYS = {
    "deviations": "deviations",
    "absent": "absent",
    "thresholds": "thresholds",
}
_MOMENT_VALUES = {"weight": "weight", "live": "n_nonzero_weights", "eps": "eps"}
_MOMENT_ARRAYS = {"origin": "origin", "offset": "offset", "covariance": "covariance"}
_SKETCH_VALUES = {"size": "size", "standardize": "standardize", "lossy": "lossy"}
_STREAM_VALUES = {"d": "d", "names": "names", "batches": "batches"}
_STREAM_ARRAYS = {"like": "like"}
_OPTION_VALUES = {
    "n_components": "n_components",
    "center": "center",
    "standardize": "standardize",
    "ddof": "ddof",
    "solver": "solver",
    "tol": "tol",
    "seed": "seed",
}
_WEIGHT_VALUES = {"feature_weight": "feature_weight"}  # only where there are any


def from_model(model: Model) -> Record:
    later = {key: name for key, name in _LATER_VALUES.items() if getattr(model, name)}
    values, arrays = _MODEL_VALUES | later, _MODEL_ARRAYS | _LATER_ARRAYS
    return _flatten("model", model, values, arrays)


def to_model(header: Header, arrays: Arrays) -> Model:
    record = header, {"model.scale": None} | arrays
    k, d = arrays["model.components"].shape
    shapes = {"components": (k, d), "variances": (k,), "floors": (k,)}
    later = {name: header["model"].get(key, 0) for key, name in _LATER_VALUES.items()}
    later |= {name: arrays.get(f"model.{key}") for key, name in _LATER_ARRAYS.items()}
    parts = _gather("model", record, _MODEL_VALUES, _MODEL_ARRAYS, shapes, d)
    return Model(**parts, **later)


def from_stream(stream: Stream) -> Record:
    """Flatten a settled stream, with its solution if it has one."""
    records = [_flatten("stream", stream, _STREAM_VALUES, _STREAM_ARRAYS)]
    for part, moments in (("local", stream.local), ("shared", stream.shared)):
        if moments:
            records.append(_flatten(part, moments, _MOMENT_VALUES, _MOMENT_ARRAYS))
        if moments and (sketch := moments.sketch):
            name, xp = f"{part}_sketch", spec_of(sketch.blocks[0]).xp
            arrays = {
                f"{name}.rows": xp.concat(sketch.blocks),
                f"{name}.lost": sketch.lost,
            }
            records.append((_flatten(name, sketch, _SKETCH_VALUES, {})[0], arrays))
    if stream.sketch_size:
        records.append(({"format": 2, "sketch_size": stream.sketch_size}, {}))
    for options, model in stream.solved.items():
        weighted = _WEIGHT_VALUES if options.feature_weight else {}
        records.append(from_model(model))
        records.append(_flatten("solved_for", options, _OPTION_VALUES | weighted, {}))
    header = {key: value for part, _ in records for key, value in part.items()}
    return header, {key: x for _, part in records for key, x in part.items()}


def to_stream(*record: Any) -> Stream:
    parts = _gather("stream", record, _STREAM_VALUES, _STREAM_ARRAYS, {}, 0)
    header, d, size = record[0], parts["d"], record[0].get("sketch_size", 0)
    for part in {"local", "shared"} & header.keys():
        sketch, shapes = None, {} if size else {"covariance": (d, d)}
        if size:
            name = f"{part}_sketch"
            values = _gather(name, record, _SKETCH_VALUES, {"lost": "lost"}, {}, d)
            rows = record[1][f"{name}.rows"]
            sketch = Sketch((spec_of(rows).xp.reshape(rows, (-1, d)),), **values)
        values = _gather(part, record, _MOMENT_VALUES, _MOMENT_ARRAYS, shapes, d)
        parts[part] = Moments(**values, sketch=sketch)
    loaded = [fingerprint(parts["local"])] if "local" in parts else []
    stream = Stream(**parts, sketch_size=size, loaded=frozenset(loaded))
    if "model" in header:
        options = Options(**_gather("solved_for", record, _OPTION_VALUES, {}, {}, d))
        weights = header["solved_for"].get("feature_weight")
        options = options._replace(feature_weight=weights and tuple(weights))
        stream.solved[options] = to_model(*record)
    return stream


def picklable(record: Record) -> Record:
    return record[0], {key: library_of(x).picklable(x) for key, x in record[1].items()}


def format_of(header: Header) -> int:
    """Return the oldest format that can hold a header."""
    params = header["params"]
    later = params.keys() & _LATER_PARAMS or header.keys() & _LATER_OUTPUTS
    later = later or params["n_components"] in ("parallel", "gavish-donoho", "rank")
    return 2 if later or header["output"] == "xarray" else int(header.get("format", 1))


def to_grid(header: Header) -> Any:
    grid = header.get("grid", ())
    dims = ((dim, size, labels and tuple(labels)) for dim, size, labels in grid)
    return tuple(dims) or None


def plain_params(params: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments as JSON holds them."""

    def plain(name: str, value: Any) -> Any:
        if value is None or isinstance(value, bool | str | tuple):
            return value
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        if name == "compute_dtype":
            return f"float{product_bits(value)}"
        # A generator has moved on since the fit, so it could not repeat it anyway.
        return None if name == "random_state" else bool(value)

    params = {name: plain(name, value) for name, value in params.items()}
    unused = {name for name in _LATER_PARAMS if params.get(name) == defaults.get(name)}
    return {name: value for name, value in params.items() if name not in unused}


def _flatten(prefix: str, source: Any, values: Table, arrays: Table) -> Record:
    named = {f"{prefix}.{key}": getattr(source, name) for key, name in arrays.items()}
    header = {prefix: {key: getattr(source, name) for key, name in values.items()}}
    return header, {key: x for key, x in named.items() if x is not None}


def _gather(
    prefix: str, record: Any, values: Table, arrays: Table, shapes: Header, length: int
) -> Header:
    """Return fields by name; an array not in `shapes` must be a vector of `length`."""
    fields = {name: record[0][prefix][key] for key, name in values.items()}
    if fields.get("names") is not None:
        fields["names"] = tuple(fields["names"])
    for key, name in arrays.items():
        fields[name] = x = record[1][f"{prefix}.{key}"]
        if x is not None and tuple(x.shape) != (shape := shapes.get(key, (length,))):
            raise ValueError(f"{key} has shape {tuple(x.shape)}, not {shape}")
    return fields
