"""What a `Projection` does with its arrays, each as one operation for a compiler."""

import re
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from .._backends import Array, ArraySpec, is_complex, is_dask, memory, spec_of
from .._backends.tracing import one_op
from .._core import affine
from .._errors import no_stack
from .._inputs import read
from .._interop import labelled
from .._interop.stores import in_memory
from .._io.labels import from_text
from .._labels import Labels
from .._model import stacks
from .._model.apply import (
    RowFunction,
    map_parts,
    plain_scores,
    transform,
    transform_small,
)
from .._model.axes import Axes, Fitted
from .._model.maps import Direction, hotelling_t2, maps, q_residuals
from .._shapes import Shape, among_themselves
from . import signs
from .results import (
    Results,
    Settings,
    Stored,
    as_list,
    axes_of,
    from_list,
    results_of,
    with_liveness,
)
from .rows import RowMap, over_input, over_rows, over_stack

Task = Literal[Direction, "t2", "q", "scores"]  # those of `plain_scores`
_STATISTICS = {"t2": hotelling_t2, "q": q_residuals}


def _opened(compiled: bool, settings: Settings, arrays: list[Array]) -> Fitted:
    results = from_list(arrays)
    if not (is_complex(results.components) or settings.whitening.eps):
        return axes_of(results, settings, compiled)  # it computes nothing
    with spec_of(results.components).exact():
        return axes_of(results, settings, compiled)


@one_op
def folded(
    compiled: bool, stored: Stored, _: Array, arrays: list[Array]
) -> list[Array]:
    """Return the matrix and the bias that give the scores."""
    settings = Settings.of(stored)
    axes = _opened(compiled, settings, arrays)
    spec, widest = axes.spec, axes.spec.accumulation
    if settings.whitening.kind == "zca":
        remedy = "Call transform, which needs no such matrix."
        memory.require_square(widest, axes.d, remedy, stack=axes.stack)
    with spec.exact():
        steps = maps(widest, axes, settings.whitening, "forward")
        whole = affine.fold(widest, affine.absorbed(steps, shift=False))
        matrix, bias = spec.asarray(whole.matrix), spec.asarray(whole.bias)
        bias = bias[..., None, :] if axes.stack else bias
        # For complex data, the rows for the imaginary parts add no information.
        if axes.is_complex:
            matrix, bias = spec.as_complex(matrix[..., ::2, :]), spec.as_complex(bias)
        return [spec.contiguous(matrix), spec.contiguous(bias)]


@one_op
def selected(
    compiled: bool,
    static: tuple[Stored, tuple[int, ...], bool],
    _: Array,
    arrays: list[Array],
) -> list[Array]:
    stored, indices, usually_spans = static
    settings = Settings.of(stored)
    axes = _opened(compiled, settings, arrays)
    with axes.spec.exact():
        return as_list(
            results_of(axes.selected(indices), settings.whitening, usually_spans)
        )


@one_op
def aligned(
    compiled: bool, stored: Stored, reference: Array, arrays: list[Array]
) -> list[Array]:
    settings = Settings.of(stored)
    axes = _opened(compiled, settings, arrays)
    return _turned(axes, settings, signs.overlaps(axes, reference))


@one_op
def oriented(
    compiled: bool,
    static: tuple[Stored, str | None],
    X: Any,
    y: Any,
    arrays: list[Array],
) -> list[Array]:
    stored, text = static
    settings, labels = Settings.of(stored), None if text is None else from_text(text)
    axes, scores = (
        _opened(compiled, settings, arrays),
        applied((stored, "scores", text), X, arrays),
    )
    stack_axis = settings.stack_positions(axes.stack)
    trends = signs.trends(scores, y, X, labels, settings.axis, stack_axis)
    return _turned(axes, settings, trends)


def _turned(axes: Fitted, settings: Settings, overlaps: Array) -> list[Array]:
    with axes.spec.exact():
        turned = axes.aligned(overlaps)
        return as_list(results_of(turned, settings.whitening, settings.spans_rows))


def unstacked(stored: Stored, arrays: list[Array]) -> list[Results]:
    settings = Settings.of(stored)
    axes = _opened(False, settings, arrays)
    if not axes.stack:
        raise no_stack("Projection")
    with axes.spec.exact():
        return [
            results_of(each, settings.whitening, settings.spans_rows)
            for each in stacks.unstacked(axes)
        ]


def moved(stored: Stored, arrays: list[Array], spec: ArraySpec) -> Results:
    settings = Settings.of(stored)
    axes = _opened(False, settings, arrays)
    with spec.exact():
        axes = axes.to(spec.with_bits(axes.spec.bits))
        return results_of(axes, settings.whitening, settings.spans_rows)


@one_op
def applied(
    compiled: bool, static: tuple[Stored, Task, str | None], X: Any, arrays: list[Array]
) -> Array:
    stored, task, labels = static
    settings = Settings.of(stored)
    axes = _opened(compiled, settings, arrays)
    if task == "forward" and (y := _small_scores(axes, settings, X)) is not None:
        return y
    axes, stack = with_liveness(axes), axes.stack
    how = _row_map(axes, settings, task)
    if settings.stack_axis is not None:
        return over_stack(how, settings.axis, settings.stack_axis, X)
    expected = _expected(X, labels, settings, task, axes)
    given = read(X, settings.axis, expected, vector=True, stack=bool(stack))
    x = given.x
    if stack or axes.is_live:
        # Pieces of a matrix can be joined, but leading axes must meet those of the stack.
        x = in_memory(x) if stack and len(x.shape) > 2 else x
        _check_rows(x, stack if settings.axis is None else ())
    if len(x.shape) == len(how.takes):
        return _of_one_sample(how, settings, x)
    return over_input(how, replace(given, x=x))


def _row_map(axes: Axes, settings: Settings, task: Task) -> RowMap:
    features, k = settings.shape or (axes.n_features,), axes.n_components
    scores = features if settings.whitening.kind == "zca" else (k,)
    function: RowFunction
    if task == "t2" or task == "q":
        gives: Shape = ()
        function = partial(map_parts, _STATISTICS[task], None, False)
    elif task == "scores":
        gives, function = (k,), plain_scores
    else:
        gives = scores if task == "forward" else features
        function = partial(transform, settings.whitening, task)
    return RowMap(
        function=function,
        axes=axes,
        takes=scores if task == "inverse" else features,
        gives=gives,
        owner="Projection",
        inputs="scores" if task == "inverse" else "features",
        halves=bool(gives),
        only_projects=bool(gives) and not (axes.stack or axes.is_live),
    )


def _check_rows(x: Array, stack: Shape) -> None:
    if is_dask(x):
        raise TypeError(
            "A Projection that is a stack, or has gradients, gives its results in memory. "
            "Compute the Dask array first."
        )
    pairs = zip(reversed(x.shape[:-2]), reversed(stack), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in pairs):
        raise ValueError(
            f"X has shape {tuple(x.shape)}, but this Projection is a stack of shape "
            f"{stack}. Pass one matrix for all of its fits, or one for each."
        )


def _small_scores(axes: Axes, settings: Settings, X: Any) -> Array | None:
    if settings.axis not in (None, -1) or type(X) is not type(axes.components):
        return None
    if axes.components.ndim > 2:
        return None
    if X.ndim != 1:
        return transform_small(axes, settings.whitening, X)
    y = transform_small(axes, settings.whitening, X[None, :])
    return None if y is None else y[0, :]


def _of_one_sample(how: RowMap, settings: Settings, x: Array) -> Array:
    """Map one sample, whose axes are only the feature axes, in their order in a batch."""
    axis = among_themselves(settings.axis) if isinstance(settings.axis, tuple) else None
    y = over_rows(how, axis, None, x[None, ...])
    return y[..., 0, *[slice(None)] * len(how.gives)]


def _expected(
    X: Any, labels: str | None, settings: Settings, task: Task, axes: Axes
) -> Labels | None:
    """Return the labels that `X` must have, if it has any."""
    features = None if labels is None else from_text(labels)
    if task != "inverse":
        return features
    if settings.whitening.kind == "zca":
        return None if features is None else labelled.expected_scores(X, features)
    found = labelled.of_scores(X)
    if found and labelled.are_titles(found):
        labelled.check_titles_by_position(found, axes.variances)
        return None
    # The names of scores start with that of the estimator's class, which is not kept.
    named = re.fullmatch(r"(\w*pca)\d+", str(found[0])) if found else None
    numbers = range(axes.n_components)
    return named and Labels.of([f"{named[1]}{i}" for i in numbers], "component")
