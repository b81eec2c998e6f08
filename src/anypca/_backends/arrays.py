"""Turn a user's input into an array of a known library, and describe its element type."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from numbers import Number
from os import PathLike
from typing import Any

import array_api_compat as compat
import numpy as np

from .library import Array
from .numpy import BFLOAT16, HOST, NumPySpec
from .spec import ArraySpec, library_of

_NARROW = ("float32", "float16", "bfloat16", "float8", "complex64")
_REAL = ("float", "bfloat", "int", "uint", "bool", "longdouble")
_AS_ARRAY = "__array__", "__array_interface__", "__array_struct__", "__buffer__"
_USUAL = {np.dtype("f4"): HOST.single, np.dtype("f8"): HOST}
_SPECS: dict[Any, ArraySpec] = {}
# The bits of the exponent and of the fraction. A float8 type has them in its name.
_HALVES = {"float16": (5, 10), "bfloat16": (8, 7)}
# Data in float32 has usually been computed in float32, and carries a few roundings of it.
_FLOAT32_EPS, _FLOAT32_ROUNDINGS = 2.0**-23, 8
# Rounding once to a narrow type adds a variance of 1/48 to 1/12 of (eps x)², and 1/22 on
# average. This share covers about three roundings. In 4,096 rows of language models'
# bfloat16 activations, the smallest real components were about 1.5 times (eps x)².
_NARROW_SHARE = 1 / 8


def spec_of(x: Array) -> ArraySpec:
    """Return the spec in which to compute on `x`.

    Floats of up to 32 bits, and complex64, get float32. Other types get the device's widest
    float type.
    """
    if type(x) is np.ndarray and (usual := _USUAL.get(x.dtype)):
        return usual
    library, single = library_of(x), HOST.single
    if library is not NumPySpec:
        device, key = library.locate(x)
        if (known := _SPECS.get((type(x), key))) is None:
            xp = library.namespace(x)
            known = _SPECS.setdefault((xp, key), library(xp, device))
            _SPECS[type(x), key] = known
        single = known
    return single if type_name(x).startswith(_NARROW) else single.accumulation


def spec_like(like: Any) -> ArraySpec:
    """Return the spec of an array, or of a torch device."""
    kind = f"{type(like).__module__}.{type(like).__name__}"
    if isinstance(like, str) or kind == "torch.device":
        import torch

        return spec_of(torch.empty(0, device=like))
    if not hasattr(like, "shape") and not isinstance(like, list | tuple):
        raise TypeError(
            f"to() takes an array to follow or a torch device, not {like!r}."
        )
    return spec_of(like if hasattr(like, "__dlpack__") else as_array(like, "like"))


def type_name(x: Array) -> str:
    """Name an array's element type in words that all libraries share."""
    dtype = x.dtype
    return _name_of(type(dtype), dtype)  # type: ignore[arg-type]


# The cache key includes the dtype's class, because comparing the dtypes of two libraries
# can give a warning.
@lru_cache
def _name_of(kind: type, dtype: Any) -> str:
    if kind is type(BFLOAT16) and dtype == BFLOAT16:
        return "bfloat16"
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2]


def is_complex(x: Array) -> bool:
    return type_name(x).startswith("complex")


def float_type(x: Array, *, halves: bool = True) -> Any:
    """Return the type of results computed from `x`, or of their parts if it is complex."""
    if halves and type_name(x) in ("float16", "bfloat16"):
        if not isinstance(x, np.ndarray):
            return x.dtype
        if x.dtype != BFLOAT16:  # which NumPy cannot round to
            return x.dtype.newbyteorder("=")
    return spec_of(x).dtype


def to_numpy(x: Array) -> Array:
    return library_of(x).to_numpy(x)


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """Reshape a sparse or Dask array by its method, which the standard lacks."""
    return (
        x.reshape(shape) if hasattr(x, "reshape") else spec_of(x).xp.reshape(x, shape)
    )


def is_dask(x: object) -> bool:
    return library_of(x) is ArraySpec and bool(compat.is_dask_array(x))


def is_dtensor(x: object) -> bool:
    return hasattr(type(x), "to_local")


def is_packed(x: object) -> bool:
    """Say whether `x` is torch's `PackedSequence`, which is also a tuple."""
    return hasattr(type(x), "batch_sizes")


def as_array(x: Any, name: str = "X") -> Array:
    """Return `x` as a dense or sparse array in its own library. Only X may be complex."""
    if type(x) is np.ndarray and x.dtype in _USUAL:
        return x
    if name != "X" and is_dask(x):
        raise TypeError(f"{name} is a Dask array. Compute it first.")
    library = library_of(x)
    unknown = library is ArraySpec and not compat.is_array_api_obj(x)
    if unknown or (library is NumPySpec and not library.is_sparse(x)):
        x = _as_numpy(x, name)
    if (kind := type_name(x)).startswith(_REAL):
        return x
    if kind.startswith("complex"):
        if name == "X" and kind in ("complex64", "complex128"):
            return x
        remedy = "Convert it to complex64." if name == "X" else "It must be real."
        raise ValueError(
            f"Complex data not supported: {name} has type {kind}. {remedy}"
        )
    if kind.startswith(("str", "bytes", "String")):
        raise ValueError(f"{name} holds text. Convert or encode it as numbers first.")
    raise TypeError(f"{name} has type {kind}. Convert it to real numbers first.")


def _as_numpy(x: Any, name: str) -> Array:
    if isinstance(x, str | PathLike):
        raise TypeError(f"{name} is text or a path. Open the file, and pass its array.")
    if isinstance(x, Mapping):
        kind = type(x).__name__
        raise TypeError(
            f"{name} is a {kind}, not an array. Pass one, like {name}[key]."
        )
    # NumPy would read any other container item by item, which may take minutes.
    if not (isinstance(x, Sequence | Number) or any(hasattr(x, n) for n in _AS_ARRAY)):
        raise _no_array(x, name)
    rows = x if isinstance(x, list | tuple) else ()
    try:
        array = np.asanyarray(_masks_as_nan(rows) if _has_mask(rows) else x)
        objects = array.dtype == object and array.ndim == 1 and len(array)
        if objects and np.ndim(array[0]):  # a column that holds a vector in each row
            listed = array.tolist()
            array = np.array(_masks_as_nan(listed) if _has_mask(listed) else listed)
    except (ValueError, RuntimeError, TypeError) as error:
        remedy = "Pass the array that it holds."
        if rows:
            remedy = "Give every row the same length, library and device."
        raise ValueError(
            f"{name} cannot be read as one rectangular array ({error}). {remedy}"
        ) from error
    if (array := np.asarray(_masks_as_nan(array))).dtype != object:
        return array
    if array.ndim == 0:
        raise _no_array(x, name)
    if any(isinstance(value, str | bytes) for value in array.flat):
        return array.astype(str)
    try:
        null = np.frompyfunc(lambda value: type(value).__name__ == "NAType", 1, 1)
        return np.where(null(array).astype(bool), np.nan, array).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold only real numbers: {error}. Drop it, or encode it as "
            "numbers."
        ) from error


def _no_array(x: Any, name: str) -> TypeError:
    return TypeError(
        f"{name} must be an array, not {type(x).__name__}. For an iterable of batches "
        "use IncrementalPCA.fit_batches."
    )


def _has_mask(items: Sequence[Any]) -> bool:
    """Say whether nested lists hold a masked array. Lists of numbers are not searched."""
    nested = (
        i for i in items if isinstance(i, list | tuple) and i and np.iterable(i[0])
    )
    return any(hasattr(item, "_mask") for item in items) or any(map(_has_mask, nested))


def _masks_as_nan(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_masks_as_nan(item) for item in x]
    # np.ma is slow to import, so it is left alone unless there is a mask.
    if hasattr(x, "_mask") and np.ma.is_masked(x):
        return np.where(np.ma.getmaskarray(x), np.nan, np.asarray(x))
    return x


def to_host(*statuses: Any) -> Sequence[Any]:
    """Copy records of small `(..., m)` arrays to the host, all in one transfer."""
    spec = spec_of(next(iter(vars(statuses[0]).values())))
    if spec is HOST:
        return statuses
    parts = [spec.asarray(x) for status in statuses for x in vars(status).values()]
    ends = list(itertools.accumulate(x.shape[-1] for x in parts))
    fields = iter(np.split(HOST.asarray(spec.xp.concat(parts, axis=-1)), ends, axis=-1))
    return [
        type(status)(**{name: next(fields) for name in vars(status)})
        for status in statuses
    ]


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The standard deviation that rounding may give a column. It is 0 for exact values."""

    of_spread: float = 0.0  # relative to the column's standard deviation
    of_mean: float = 0.0  # relative to its mean: half of the step between two values
    least: float = 0.0  # half of the step between two subnormal values

    def mixed(self, other: "Precision", share: float) -> "Precision":
        """Return the precision of rows of which this `share` has the `other` one."""
        if other == self:
            return self
        of_spread, of_mean, least = (
            math.sqrt((1 - share) * ours**2 + share * theirs**2)
            for ours, theirs in zip(astuple(self), astuple(other), strict=True)
        )
        return Precision(of_spread=of_spread, of_mean=of_mean, least=least)


EXACT = Precision()


def precision_of(x: Array) -> Precision:
    """Return `EXACT` for float64 too, as no fit is more precise than that."""
    return precision_named(type_name(x))


@cache
def precision_named(name: str) -> Precision:
    if name in ("float32", "complex64"):
        eps = _FLOAT32_EPS
        return Precision(of_spread=_FLOAT32_ROUNDINGS * eps, of_mean=eps / 2)
    if float8 := re.match(r"float8_e(\d)m(\d)", name):
        exponent, fraction = map(int, float8.groups())
    elif name in _HALVES:
        exponent, fraction = _HALVES[name]
    else:
        return EXACT
    eps, tiny = 2.0**-fraction, 2.0 ** (2 - 2 ** (exponent - 1))
    return Precision(
        of_spread=math.sqrt(_NARROW_SHARE) * eps, of_mean=eps / 2, least=tiny * eps / 2
    )
