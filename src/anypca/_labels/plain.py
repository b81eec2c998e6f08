"""Labels as plain data, and back.

Plain data is immutable, compares quickly, can be saved, and needs no library until the
objects are restored. It is None, a finite number, text, or a tuple of a tag and its parts.
docs/contributing/format.md lists the tags, which never change.
"""

import datetime as dt
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

Plain: TypeAlias = Any

_AS_BYTES = "biufcmMSU"  # NumPy's kinds whose memory holds no pointer
_CLOCK = "year", "month", "day", "hour", "minute", "second", "microsecond"
_CFTIME_CLASS = re.compile(r"datetime|Datetime\w+")
# The pandas dtypes that pandas can rebuild from their names.
_NAMED_TYPE = re.compile(r"string|boolean|(U?Int|Float)\d+|\w+\[pyarrow\]")


@dataclass(frozen=True, kw_only=True)
class Foreign:
    """An object that has no plain form. A file keeps only its text."""

    value: Any = field(compare=False)
    text: str


def plain(value: Any) -> Plain:
    """Return the plain form of a label, an attribute or an array of them."""
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if kind is float:
        return value if math.isfinite(value) else ("float", repr(value))
    if kind in (tuple, list):
        return kind.__name__, *map(plain, value)
    if kind is dict:
        return "dict", *map(plain, value.items())
    if kind is bytes:
        return "bytes", value
    if kind is Decimal:
        return "decimal", str(value)
    if kind in (dt.date, dt.time):
        return kind.__name__, value.isoformat()
    if kind is dt.datetime:
        return "datetime", value.isoformat(), _zone_name(value.tzinfo)
    if kind is dt.timedelta:
        return "timedelta", value.days, value.seconds, value.microseconds
    if kind is np.str_:
        return str(value)
    if kind is np.ndarray and value.dtype.kind in _AS_BYTES:
        return "array", value.dtype.str, value.shape, value.tobytes()
    if kind is np.ndarray:
        return "objects", value.shape, *map(plain, value.ravel().tolist())
    if isinstance(value, np.generic) and value.dtype.kind in _AS_BYTES:
        return "item", plain(np.array([value]))
    library = kind.__module__.partition(".")[0]
    if library == "cftime" and _CFTIME_CLASS.fullmatch(kind.__name__):
        clock = (getattr(value, part) for part in _CLOCK)
        return "cftime", kind.__name__, value.calendar, value.has_year_zero, *clock
    if library == "cftime" and isinstance(value, dt.datetime):
        return plain(dt.datetime.fromisoformat(value.isoformat()))
    if library == "pandas" and kind.__name__ in ("NaTType", "NAType"):
        return (kind.__name__.removesuffix("Type"),)
    scalars = "Timestamp", "Timedelta", "Period", "Interval"
    if library == "pandas" and kind.__name__ in scalars and _has_plain_zone(value):
        return "item", plain_labels(_pandas().Index([value]))
    return Foreign(value=value, text=str(value))


def plain_labels(labels: Any) -> Plain:
    """Return the plain form of a list, a vector or a pandas index."""
    if isinstance(labels, list | tuple):
        usual = set(map(type, labels)) <= {str, int}
        return ("list", *labels) if usual else plain(list(labels))
    if isinstance(labels, np.ndarray):
        return _of_vector(labels)
    if hasattr(labels, "levels"):
        levels, codes = map(plain_labels, labels.levels), map(plain, labels.codes)
        return "multi", ("list", *levels), ("list", *codes)
    body = _of_index(labels)
    return body if labels.name is None else ("named", body, plain(labels.name))


def restored(form: Plain) -> Any:
    """Return the object that has this plain form."""
    if isinstance(form, Foreign):
        return form.value
    if not isinstance(form, tuple):
        return form
    return _MAKERS[form[0]](*form[1:])


def as_index(labels: Any) -> Any:
    """Return restored labels as a pandas index."""
    pandas = _pandas()
    if isinstance(labels, pandas.Index):
        return labels
    # Left alone, pandas would infer another type for an array of objects.
    objects = isinstance(labels, np.ndarray) and labels.dtype == object
    return pandas.Index(labels, dtype=object if objects else None, tupleize_cols=False)


def _of_vector(labels: Any) -> Plain:
    """Return a vector's plain form: a list, if that keeps its dtype."""
    if labels.dtype in (np.int64, np.float64) or labels.dtype.kind == "U":
        return plain_labels(labels.tolist())
    if labels.dtype == object:
        kinds = set(map(type, listed := labels.tolist()))
        if kinds <= {str, np.str_, int} and kinds != {int}:
            return plain_labels(listed)
    return plain(labels)


def _of_index(index: Any) -> Plain:
    kind = type(index).__name__
    if kind == "CategoricalIndex":
        categories = plain_labels(index.categories)
        return "categorical", categories, plain(index.codes), bool(index.ordered)
    if kind == "PeriodIndex":
        return "periods", plain(index.asi8), str(index.dtype)
    if kind == "IntervalIndex":
        return "intervals", _of_index(index.left), _of_index(index.right), index.closed
    if kind in ("DatetimeIndex", "TimedeltaIndex") and _has_plain_zone(index):
        in_utc = index if _zone(index) is None else index.tz_convert(None)
        return "times", plain(in_utc.to_numpy()), _zone(index), _step_name(index)
    if isinstance(index.dtype, np.dtype):
        return _of_vector(index.to_numpy())
    if _NAMED_TYPE.fullmatch(str(index.dtype)):
        return "typed", plain(index.tolist()), str(index.dtype)
    return plain_labels(index.tolist())


def _step_name(times: Any) -> str | None:
    """Return the name of an index's frequency, if the name alone describes it.

    The name of a custom frequency omits its holidays, so it would not match the dates.
    """
    try:
        named = _pandas().tseries.frequencies.to_offset(times.freqstr)
    except ValueError:  # such as that of `DateOffset(months=2)`
        return None
    return times.freqstr if named == times.freq else None


def _zone_name(zone: Any) -> str | None:
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _zone(times: Any) -> str | float | None:
    """Return a time zone's name, or else its offset in seconds if that is fixed."""
    if (zone := getattr(times, "tz", None)) is None:
        return None
    offset = zone.utcoffset(None)
    return _zone_name(zone) or (None if offset is None else offset.total_seconds())


def _has_plain_zone(times: Any) -> bool:
    return getattr(times, "tz", None) is None or _zone(times) is not None


def _pandas() -> Any:
    import pandas

    return pandas


def _array(dtype: str, shape: tuple[int, ...], content: bytes) -> Any:
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _objects(shape: tuple[int, ...], *items: Plain) -> Any:
    return np.fromiter(map(restored, items), object, len(items)).reshape(shape)


def _datetime(text: str, zone: str | None) -> dt.datetime:
    from zoneinfo import ZoneInfo

    moment = dt.datetime.fromisoformat(text)
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


def _cftime(kind: str, calendar: str, has_year_zero: bool, *clock: int) -> Any:
    import cftime

    # A loaded file must not be able to call other names.
    if not _CFTIME_CLASS.fullmatch(kind):
        raise ValueError(f"{kind!r} is not a date of cftime.")
    return getattr(cftime, kind)(*clock, calendar=calendar, has_year_zero=has_year_zero)


def _times(values: Plain, zone: str | float | None, step: str | None) -> Any:
    index = _pandas().Index(restored(values))
    if zone is not None:
        tz = zone if isinstance(zone, str) else dt.timezone(dt.timedelta(seconds=zone))
        index = index.tz_localize("UTC").tz_convert(tz)
    return type(index)(index, freq=step)


def _periods(ordinals: Plain, dtype: str) -> Any:
    pandas = _pandas()
    kind = pandas.api.types.pandas_dtype(dtype)
    return pandas.Index(pandas.arrays.PeriodArray(restored(ordinals), kind))


def _categorical(categories: Plain, codes: Plain, ordered: bool) -> Any:
    pandas, known = _pandas(), as_index(restored(categories))
    return pandas.Index(pandas.Categorical.from_codes(restored(codes), known, ordered))


def _multi(levels: Plain, codes: Plain) -> Any:
    indexes = [as_index(level) for level in restored(levels)]
    names = [index.name for index in indexes]
    return _pandas().MultiIndex(indexes, restored(codes), names=names)


_MAKERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "tuple": lambda *items: tuple(map(restored, items)),
    "list": lambda *items: list(map(restored, items)),
    "dict": lambda *items: dict(map(restored, items)),
    "bytes": bytes,
    "decimal": Decimal,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "datetime": _datetime,
    "timedelta": dt.timedelta,
    "array": _array,
    "objects": _objects,
    "item": lambda vector: restored(vector)[0],
    "cftime": _cftime,
    "NaT": lambda: _pandas().NaT,
    "NA": lambda: _pandas().NA,
    "named": lambda body, name: as_index(restored(body)).rename(restored(name)),
    "multi": _multi,
    "categorical": _categorical,
    "periods": _periods,
    "intervals": lambda left, right, closed: _pandas().IntervalIndex.from_arrays(
        restored(left), restored(right), closed
    ),
    "times": _times,
    "typed": lambda items, dtype: _pandas().Index(restored(items), dtype=dtype),
}
