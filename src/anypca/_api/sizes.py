"""Refuse a result that cannot be held before the fit that would lead to it."""

from typing import Any

from .._backends import (
    HOST,
    Array,
    ArraySpec,
    is_dtensor,
    library_of,
    memory,
    spec_of,
    type_name,
)
from .._fit.traced import Job
from .._interop import xarray
from .._interop.stores import is_store

_REMEDY = "Ask for fewer components, or pass fewer rows at a time."


def require_results(x: Array, job: Job, copies: int) -> None:
    """Raise unless the results for a matrix or a stack fit, with `copies` of its scores."""
    spec, parts, (*stack, n, d) = job.output, job.options.parts, x.shape
    asked = job.options.n_components or min(n, d)
    k = int(min(asked, n, d, job.options.limit)) if isinstance(asked, int) else 1
    # The results of a stack's chunks are joined into new arrays.
    joined = 2 if stack else 1
    memory.require_result(spec, (*stack, k, d), _REMEDY, copies=parts * joined)
    if job.scores:
        width = d if job.whitening.kind == "zca" else k
        share = 0.5 if job.halves and type_name(x).endswith("float16") else 1
        each = parts * share * max(joined, copies)
        memory.require_result(spec, (*stack, n, width), _REMEDY, copies=each)


def require_scores(X: Any, n_components: object, most: object = None) -> None:
    """Raise if the scores of a matrix, which may be sparse or in a file, cannot fit."""
    if getattr(X, "is_nested", False) or is_dtensor(X):
        return
    if library_of(X) is not ArraySpec:
        spec = spec_of(X)
    elif is_store(X) and not xarray.is_labelled(X):  # an xarray may stay lazy
        spec = HOST.single
    else:
        return
    if len(X.shape) == 2 and isinstance(n_components, int | None):
        n, d = X.shape
        share = 0.5 if type_name(X).endswith("float16") else 1
        k = min(n_components or d, most if isinstance(most, int) else d, n, d)
        memory.require_result(spec, (n, k), _REMEDY, copies=share)
