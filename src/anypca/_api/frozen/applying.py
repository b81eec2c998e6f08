"""Apply a `Projection` to rows: eagerly by its model, or else straight from its arrays."""

import re
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ..._analysis.likelihood import map_parts
from ..._axes import Shape, among_themselves
from ..._backends import (
    HOST,
    Array,
    ArraySpec,
    as_array,
    float_type,
    is_complex,
    is_dask,
    library_of,
    memory,
    spec_of,
)
from ..._backends.tracing import one_op
from ..._core import affine
from ..._core.affine import STATISTICS, Affine, Direction, Statistic
from ..._core.model import Model
from ..._data import DataMatrix, Dense
from ..._fit.project import checked, transform, transform_small
from ..._fit.stack.results import Results
from ..._inputs import is_array, read
from ..._interop import labelled, xarray
from ..._interop.stores import in_memory
from ..._io.labels import from_text
from ..._labels import Labels
from ..._options import Whitening
from ..rows import RowMap, over_input, over_rows
from .models import Known, known
from .state import Settings, Stored, axes_of

Task = Literal[Direction, Statistic]


@one_op
def folded(traced: bool, stored: Stored, mean: Array, arrays: Results) -> list[Array]:
    """Return the matrix and the bias that give the scores."""
    spec = spec_of(mean)
    with spec.exact():
        widest = spec.accumulation
        settings = Settings.of(stored)
        if settings.whitening.kind == "zca":
            remedy = "Call transform, which needs no such matrix."
            d = int(arrays["mean_lo"].shape[-1])  # of the real form, if complex
            memory.require_square(widest, d, remedy, stack=tuple(mean.shape[:-1]))
        steps = _steps(arrays, settings, "forward", widest, traced)
        whole = affine.fold(widest, steps)
        assert whole.shift is not None
        bias = whole.bias - whole.shift[..., None, :] @ whole.matrix
        bias = bias if bias.ndim > 2 else bias[0, :]
        matrix, bias = spec.asarray(whole.matrix), spec.asarray(bias)
        # For complex data, the rows for the imaginary parts add no information.
        if is_complex(arrays["components"]):
            matrix, bias = spec.as_complex(matrix[..., ::2, :]), spec.as_complex(bias)
        return [spec.contiguous(matrix), spec.contiguous(bias)]


@one_op
def applied(
    traced: bool, static: tuple[Stored, Task, str | None], X: Any, arrays: Results
) -> Array:
    stored, task, labels = static
    # Do not use the cached model under a tracer: what is derived must not outlive the
    # trace.
    found = None if traced or library_of(X).is_traced(X) else known(arrays, stored)
    if found and task == "forward" and (y := _small_scores(found, X)) is not None:
        return y
    settings, own = Settings.of(stored), spec_of(arrays["mean"])
    k, d = arrays["components"].shape[-2:]
    expected = _expected(X, labels, settings, task, k)
    stack = tuple(arrays["mean"].shape[:-1])
    given = read(X, settings.axis, expected, vector=True, stack=bool(stack))
    x = given.x
    if found:
        function = partial(_by_model, found.model, settings.whitening, task)
    else:
        traced = traced or any(map(own.is_traced, arrays.values()))
        function = partial(_by_arrays, arrays, settings, task, traced)
        x = as_array(in_memory(x))
        _check_rows(x, stack if settings.axis is None else ())
        if spec_of(x).xp is not own.xp and not library_of(x).is_traced(x):
            real = own.asarray(spec_of(x).as_real(x) if is_complex(x) else x)
            x = own.as_complex(real) if is_complex(x) else real

    features = settings.shape or (d,)
    scores = features if settings.whitening.kind == "zca" else (k,)
    gives: Shape = scores if task == "forward" else features
    how = RowMap(
        function=function,
        takes=scores if task == "inverse" else features,
        gives=() if task in STATISTICS else gives,
        owner="Projection",
        inputs="scores" if task == "inverse" else "features",
        halves=task not in STATISTICS,
        is_complex=is_complex(arrays["components"]),
        only_projects=bool(found) and task not in STATISTICS,
    )
    if len(x.shape) == len(how.takes):
        return _of_one_sample(how, settings, x)
    return over_input(how, replace(given, x=x), view=bool(found))


def _check_rows(x: Array, stack: Shape) -> None:
    """Refuse rows that cannot be mapped all at once."""
    if is_dask(x):
        raise TypeError(
            "A Projection that is a stack, or has gradients, needs an array in memory. "
            "Compute the Dask array first."
        )
    pairs = zip(reversed(x.shape[:-2]), reversed(stack), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in pairs):
        raise ValueError(
            f"X has shape {tuple(x.shape)}, but this Projection is a stack of shape "
            f"{stack}. Pass one matrix for all of its fits, or one for each."
        )


def _small_scores(found: Known, X: Any) -> Array | None:
    model, whitening = found.model, found.settings.whitening
    if found.settings.axis not in (None, -1) or not is_array(X):
        return None
    if X.ndim != 1:
        return transform_small(model, whitening, X)
    y = transform_small(model, whitening, X[None, :])
    return None if y is None else y[0, :]


def _of_one_sample(how: RowMap, settings: Settings, x: Array) -> Array:
    """Map one sample, whose axes are only the feature axes, in their order in a batch."""
    axis = among_themselves(settings.axis) if isinstance(settings.axis, tuple) else None
    y = over_rows(how, axis, None, x[None, ...], view=False)
    return y[..., 0, *[slice(None)] * len(how.gives)]


def _expected(
    X: Any, labels: str | None, settings: Settings, task: Task, k: int
) -> Labels | None:
    """Return the labels that `X` must have, if it has any."""
    features = None if labels is None else from_text(labels)
    if task != "inverse":
        return features
    if settings.whitening.kind == "zca":
        return None if features is None else labelled.expected_scores(X, features)
    # The names of scores start with that of the estimator's class, which is not kept.
    has_scores = xarray.is_labelled(X) and "component" in X.dims
    found = (
        xarray.labels_along(X, ["component"]) if has_scores else labelled.own_labels(X)
    )
    named = re.fullmatch(r"(\w*pca)\d+", str(found[0])) if found else None
    return named and Labels.of([f"{named[1]}{i}" for i in range(k)], "component")


def _by_model(
    model: Model, whitening: Whitening, task: Task, data: DataMatrix
) -> Array:
    if task == "t2" or task == "q":
        return map_parts(model, STATISTICS[task], None, False, data)
    return transform(model, whitening, task, data)


def _by_arrays(
    arrays: Results, settings: Settings, task: Task, traced: bool, data: DataMatrix
) -> Array:
    """Map all rows at once, as a stack, a tracer or gradients need."""
    spec, traced_rows = data.spec, traced or data.spec.is_traced(data.x)
    if not traced_rows:
        _require_room(arrays, settings, task, data)
    x = data.x if isinstance(data, Dense) else data.read(slice(0, data.n))
    x = spec.asarray(spec.xp.reshape(x, data.shape))
    if task == "t2" or task == "q":
        axes = axes_of(arrays, settings, traced_rows)
        y = STATISTICS[task](affine.parts_of(spec, axes, x))
    else:
        steps = _steps(arrays, settings, task, spec, traced_rows)
        y = affine.apply(spec, [step.converted(spec.asarray) for step in steps], x)
    halves = data.halves and task not in STATISTICS
    y = spec.xp.astype(y, float_type(data.x, halves=halves))
    return y if traced else checked(data.replace(batch=(1,)), y)


def _require_room(
    arrays: Results, settings: Settings, task: Task, data: DataMatrix
) -> None:
    """The rows are centred for each fit of a stack, and then projected."""
    *stack, d = arrays["mean_lo"].shape
    samples = HOST.xp.broadcast_shapes(data.shape[:-1], (*stack, 1))
    only_scores = task == "forward" and settings.whitening.kind != "zca"
    remedy, copies = "Pass fewer rows at a time.", 1 if only_scores else 2
    memory.require_result(data.spec, (*samples, d), remedy, copies=copies)


def _steps(
    arrays: Results,
    settings: Settings,
    direction: Direction,
    rows: ArraySpec,
    traced: bool,
) -> list[Affine]:
    """Return the maps for data in the spec `rows`, worked out in the fit's widest type."""
    own = spec_of(arrays["mean"])
    widest = own.accumulation if rows.xp is own.xp else own.factorization
    traced = traced or any(map(own.is_traced, arrays.values()))
    axes = axes_of(arrays, settings, traced)
    return affine.maps(widest, axes, settings.whitening, direction, rows.bits)
