"""Fitted state as plain values and named arrays: the content of files and pickles.

docs/contributing/format.md specifies it. Each table below maps a saved key, which never
changes, to the current name of its field. `older.py` brings what earlier releases saved
into this form.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from .._backends import HOST, Array, Precision, library_of, spec_of
from .._backends.tracing import outside_trace
from .._core.components import spans_all_rows
from .._data.weights import RowCounts
from .._fit.stream import origins
from .._fit.stream.stacked import Stacked
from .._fit.stream.state import Stream
from .._model.model import Discarded, Model, per_fit
from .._moments.moments import Moments
from .._moments.sketch import Sketch, anonymous
from .._options import Names, Options, product_bits
from . import labels

Header = dict[str, Any]
Arrays = dict[str, Array]
Record = tuple[Header, Arrays]
Table = dict[str, str]

_DISCARDED_VALUES = {
    "leftover": "variance",
    "leftover_squares": "squares",
    "leftover_cubes": "cubes",
}
_MODEL_VALUES = {
    "weight": "weight",
    "effective": "effective",
    "ddof": "ddof",
    "solver": "solver",
    "n_dropped": "n_dropped",
    "n_iter": "n_iter",
    "input_rounding": "input_rounding",
    "selection": "selection",
    "data_ndim": "data_ndim",
}
_PER_FIT = "total", "weight", "effective", "input_rounding", *_DISCARDED_VALUES
_MODEL_ARRAYS = {
    "components": "components",
    "variances": "variances",
    "floors": "noise_floor",
    "mean": "mean",
    "mean_tail": "mean_lo",
    "scale": "scale",
    "feature_deviations": "feature_deviations",
}
# These are saved only if the fit has them.
_OPTIONAL_ARRAYS = {
    "deviations": "unweighted_scale",
    "absent": "absent",
    "filler": "filler",
    "remaining_moments": "remaining_moments",
    "thresholds": "thresholds",
    "first_discarded": "first_discarded",
}
_COUNT_VALUES = {"weight": "weight", "live": "nonzero", "effective": "effective"}
_MOMENT_VALUES = {"eps": "eps"}
_PRECISION_VALUES = {"of_spread": "of_spread", "of_mean": "of_mean", "least": "least"}
_MOMENT_ARRAYS = {
    "origin": "origin",
    "offset": "offset",
    "covariance": "covariance",
    "errors": "errors",  # only if the stream has them
}
_SKETCH_VALUES = {"size": "size", "standardize": "standardize", "lossy": "lossy"}
_STREAM_VALUES = {"d": "d", "batches": "batches", "final": "is_final", "stack": "stack"}
_STREAM_ARRAYS = {"like": "like"}
_OPTION_VALUES = {
    "n_components": "n_components",
    "center": "center",
    "standardize": "standardize",
    "ddof": "ddof",
    "solver": "solver",
    "tol": "tol",
    "seed": "seed",
    "feature_weight": "feature_weight",
    "max_components": "max_components",
}


def from_model(model: Model) -> Record:
    header, arrays = _from_solution(model)
    header |= labels.to_header(model.names) | {"complex": model.is_complex}
    return header, arrays


def to_model(header: Header, arrays: Arrays) -> Model:
    d = arrays["model.components"].shape[-1] // _parts(header)
    names = labels.from_header(header, header["model"]["names"], d)
    return _to_solution(header, arrays, names)


def _from_solution(model: Model) -> Record:
    header, named = _flatten(
        "model", model, _MODEL_VALUES, _MODEL_ARRAYS | _OPTIONAL_ARRAYS
    )
    header["model"] |= _values_of(model.discarded, _DISCARDED_VALUES)
    header["model"]["total"] = per_fit(model.totals)
    # A stack has a number for each fit.
    header["model"] = {
        key: x.ravel().tolist() if getattr(x, "ndim", 0) else x
        for key, x in header["model"].items()
    }
    header["model"]["names"] = labels.names_of(model.names)
    return header, named


def _to_solution(header: Header, arrays: Arrays, names: Names | None) -> Model:
    *stack, k, d = arrays["model.components"].shape
    values = dict(header["model"])
    for key in (key for key in _PER_FIT if isinstance(values[key], list)):
        values[key] = HOST.xp.reshape(values[key], (*stack, 1))
    record = {"model": values}, {"model.scale": None} | arrays
    shapes = {"components": (k, d), "variances": (k,), "floors": (k,)}
    optional: Header = {
        name: arrays.get(f"model.{key}") for key, name in _OPTIONAL_ARRAYS.items()
    }
    parts = _gather("model", record, _MODEL_VALUES, _MODEL_ARRAYS, shapes, d, stack)
    discarded = Discarded(**_gather("model", record, _DISCARDED_VALUES, {}, {}, d))
    totals = HOST.ones(*stack, 1) * values["total"]
    parts |= {"selection": tuple(parts["selection"]), "is_complex": header["complex"]}
    model = Model(**parts, **optional, names=names, totals=totals, discarded=discarded)
    with model.spec.exact():
        spans = spans_all_rows(
            k=model.counts // model.parts,
            dimension=model.dimension // model.parts,
            n_samples=model.weight,
            discarded=discarded.variance,
        )
        return (
            replace(model, spans_rows=model.spec.copy(spans)) if spans.any() else model
        )


def from_stream(stream: Stream) -> Record:
    """Flatten a settled stream, with its solution if it has one."""
    own, like = _flatten("stream", stream, _STREAM_VALUES, _STREAM_ARRAYS)
    own["stream"]["names"] = labels.names_of(stream.names)
    judged = (_values_of(each, _OPTION_VALUES) for each in stream.judged_for)
    own["stream"]["judged_for"] = sorted(judged, key=repr)
    own |= {"complex": stream.is_complex, "sketch_size": stream.sketch_size}
    records = [(own | labels.to_header(stream.names), like)]
    for part, moments, sources in (
        ("local", stream.local, stream.local_origins),
        ("shared", stream.shared, stream.shared_origins),
    ):
        if moments:
            records.append(_from_moments(part, moments))
            records.append(({}, {f"{part}.origins": sources.view("u1")}))
    if isinstance(stream, Stacked):
        records.append(_from_groups(stream))
    for options, model in stream.solved.items():
        records.append(_from_solution(model))
        records.append(_flatten("solved_for", options, _OPTION_VALUES, {}))
    header = {key: value for part, _ in records for key, value in part.items()}
    return header, {key: x for _, part in records for key, x in part.items()}


def to_stream(header: Header, arrays: Arrays) -> Stream:
    record, size = (header, arrays), header["sketch_size"]
    parts = _gather("stream", record, _STREAM_VALUES, _STREAM_ARRAYS, {}, 0)
    parts["stack"] = stack = tuple(parts["stack"])
    for part in {"local", "shared"} & header.keys():
        with outside_trace(), (output := spec_of(parts["like"])).exact():
            parts[part] = _to_moments(part, record, parts["d"], stack).to(output.home)
        parts[f"{part}_origins"] = origins.from_bytes(
            arrays[f"{part}.origins"].tobytes()
        )
    names = labels.from_header(
        header, header["stream"]["names"], parts["d"] // _parts(header)
    )
    parts["is_complex"] = is_complex = header["complex"]
    judged = (_to_options(each, is_complex) for each in header["stream"]["judged_for"])
    parts["judged_for"] = frozenset(judged)
    if "groups" in header:
        parts |= {"groups": _to_groups(record), "data_ndim": header["data_ndim"]}
    kind = Stacked if "groups" in header else Stream
    stream = kind(**parts, names=names, sketch_size=size)
    with stream.output.exact():
        stream = stream.with_extreme_noted()
    if "model" in header:
        options = _to_options(header["solved_for"], is_complex)
        stream.solved[options] = _to_solution(header, arrays, names)
    return stream


def _from_groups(stream: Stacked) -> Record:
    each = list(map(from_stream, stream.groups))
    arrays = {
        f"{number}.{key}": x
        for number, (_, named) in enumerate(each)
        for key, x in named.items()
    }
    headers = [header for header, _ in each]
    return {"groups": headers, "data_ndim": stream.data_ndim}, arrays


def _to_groups(record: Record) -> tuple[Stream, ...]:
    header, arrays = record
    each: dict[str, Arrays] = defaultdict(dict)
    for key, x in arrays.items():
        number, _, name = key.partition(".")
        each[number][name] = x
    return tuple(to_stream(own, each[str(i)]) for i, own in enumerate(header["groups"]))


def _to_options(values: Header, is_complex: bool) -> Options:
    named = {name: values[key] for key, name in _OPTION_VALUES.items()}
    named["feature_weight"] = named["feature_weight"] and tuple(named["feature_weight"])
    return Options(**named, is_complex=is_complex)


def example_of(arrays: Arrays) -> Array:
    """Return an array of a record that has the library, device and type of the results."""
    return arrays["stream.like" if "stream.like" in arrays else "model.components"]


def picklable(record: Record) -> Record:
    header, arrays = record
    return header, {key: library_of(x).picklable(x) for key, x in arrays.items()}


def plain_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments as JSON holds them."""

    def plain(name: str, value: Any) -> Any:
        if value is None or isinstance(value, bool | str | tuple):
            return value
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        if name == "compute_dtype":
            return f"float{product_bits(value)}"
        # A generator's state has changed since the fit, so it could not repeat the fit.
        return None if name == "random_state" else bool(value)

    return {name: plain(name, value) for name, value in params.items()}


def _parts(header: Header) -> int:
    return 2 if header["complex"] else 1


def _from_moments(part: str, moments: Moments) -> Record:
    header, arrays = _flatten(part, moments, _MOMENT_VALUES, _MOMENT_ARRAYS)
    counts, sketch = moments.counts, moments.sketch
    header[part] |= _values_of(counts, _COUNT_VALUES)
    header[part]["precision"] = _values_of(moments.precision, _PRECISION_VALUES)
    if sketch:
        name = f"{part}_sketch"
        header[name] = _values_of(sketch, _SKETCH_VALUES)
        with outside_trace(), sketch.spec.exact():
            rows = anonymous(sketch.rows())
        arrays |= {f"{name}.rows": rows, f"{name}.lost": sketch.lost}
    return header, arrays


def _to_moments(part: str, record: Record, d: int, stack: Sequence[int]) -> Moments:
    (header, arrays), sketch = record, None
    if (name := f"{part}_sketch") in header:
        values = _gather(name, record, _SKETCH_VALUES, {"lost": "lost"}, {}, d)
        rows = arrays[f"{name}.rows"]
        sketch = Sketch(blocks=(spec_of(rows).xp.reshape(rows, (-1, d)),), **values)
    counts = RowCounts(**_gather(part, record, _COUNT_VALUES, {}, {}, d))
    shapes = {} if sketch else {"covariance": (d, d)}
    record = header, {f"{part}.errors": None} | arrays
    values = _gather(part, record, _MOMENT_VALUES, _MOMENT_ARRAYS, shapes, d, stack)
    given = header[part]["precision"]
    precision = Precision(**{_PRECISION_VALUES[key]: x for key, x in given.items()})
    return Moments(**values, counts=counts, precision=precision, sketch=sketch)


def _flatten(prefix: str, source: object, values: Table, arrays: Table) -> Record:
    named = {f"{prefix}.{key}": getattr(source, name) for key, name in arrays.items()}
    header = {prefix: _values_of(source, values)}
    return header, {key: x for key, x in named.items() if x is not None}


def _values_of(source: object, values: Table) -> Header:
    return {key: getattr(source, name) for key, name in values.items()}


def _gather(
    prefix: str,
    record: Record,
    values: Table,
    arrays: Table,
    shapes: Header,
    length: int,
    stack: Sequence[int] = (),
) -> Header:
    """Return fields by name. Each fit's array that is not in `shapes` has this `length`."""
    header, named = record
    fields = {name: header[prefix][key] for key, name in values.items()}
    for key, name in arrays.items():
        fields[name] = x = named[f"{prefix}.{key}"]
        shape = *stack, *shapes.get(key, (length,))
        if x is not None and tuple(x.shape) != shape:
            raise ValueError(f"{key} has shape {tuple(x.shape)}, not {shape}")
    return fields
