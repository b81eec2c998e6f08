"""From rows to scores and back: one code path for estimators, function and layer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ._backend import (
    Array,
    Place,
    Scratch,
    Sparse,
    add_to_rows,
    detach,
    float_type,
    full_precision,
    is_traced,
    join,
    one_blas_thread,
    outside_trace,
    subtract,
    to_host,
    tracks_gradient,
)
from ._linalg import nonzero
from ._model import Model
from ._moments import sparse_spans
from ._options import Whitening
from ._rows import Rows
from ._scaling import split
from ._validation import check_finite, out_of_range, warn


class Affine(NamedTuple):
    """The map (x - shift) @ matrix + bias."""

    shift: Array | None
    matrix: Array
    bias: Array | None

    def apply(self, x: Array) -> Array:
        y = (x if self.shift is None else x - self.shift) @ self.matrix
        return y if self.bias is None else add_to_rows(y, self.bias)


def chain(steps: Sequence[Affine], x: Array) -> Array:
    for step in steps:
        x = step.apply(x)
    return x


def fold(steps: Sequence[Affine]) -> Affine:
    """Return one map that equals several; only the first may have a shift."""
    shift, matrix, bias = steps[0]
    for step in steps[1:]:
        matrix = matrix @ step.matrix
        bias = step.bias if bias is None else step.apply(bias)
    return Affine(shift, matrix, bias)


def whitening_gain(place: Place, variances: Array, floors: Array) -> Array:
    """Return 1 / deviation, or 0 where that would only amplify rounding."""
    xp = place.xp
    gain = 1 / xp.sqrt(nonzero(place, variances))
    return xp.where(variances > floors, gain, xp.zeros_like(gain))


def warn_of_silence(silent: int, k: int) -> None:
    if silent:
        warn(
            f"{silent} of {k} components have no variance beyond rounding noise, and "
            "whiten to zero. Lower n_components, or set whiten_eps."
        )


def check_whitening(model: Model, whitening: Whitening) -> None:
    """Warn, once for each setting, if some components whiten to zero."""
    if whitening.kind and whitening not in model.cache:
        silent = to_host(model.variances) + whitening.eps <= to_host(model.floors)
        warn_of_silence(int(silent.sum()), model.k)
        model.cache[whitening] = True


def forward_steps(model: Model, whitening: Whitening, place: Place) -> list[Affine]:
    """Return the maps from rows to scores, with scale and whitening folded in."""
    wide, xp = model.place.wide, model.place.wide.xp
    matrix, spread = wide.put(model.components).T, wide.put(model.feature_deviations)
    if whitening.kind:
        variances = wide.put(model.variances) + whitening.eps
        matrix = matrix * whitening_gain(wide, variances, wide.put(model.floors))
    if model.scale is not None:
        scale = wide.put(model.scale)
        matrix, spread = matrix / scale[:, None], spread * scale
    mean, tail = wide.put(model.mean), wide.put(model.mean_tail)
    # Moving the mean past the product saves a sweep, but only a small one is safe.
    if xp.all(xp.abs(mean) @ xp.abs(matrix) <= 4 * (spread @ xp.abs(matrix))):
        shift, lost = None, mean + tail
    else:
        shift, lost = split(place, mean, tail)
    steps = [Affine(shift, place.own(matrix), place.own(-(wide.put(lost) @ matrix)))]
    if whitening.kind == "zca":
        steps.append(Affine(None, place.own(model.components), None))
    return steps


def inverse_steps(model: Model, whitening: Whitening, place: Place) -> list[Affine]:
    """Return the maps from scores back to rows."""
    wide = model.place.wide
    matrix = wide.put(model.components)
    if whitening.kind:
        matrix = (
            matrix * wide.xp.sqrt(wide.put(model.variances) + whitening.eps)[:, None]
        )
    if model.scale is not None:
        matrix = matrix * wide.put(model.scale)
    mean = wide.put(model.mean) + wide.put(model.mean_tail)
    steps = [Affine(None, place.own(matrix), place.own(mean))]
    if whitening.kind == "zca":
        steps.insert(0, Affine(None, place.own(model.components.T), None))
    return steps


def cached(model: Model, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
    """Return state that is moved to a caller's device once, not on every call."""
    if key not in model.cache:
        with outside_trace(), full_precision(model.place):
            model.cache[key] = make()
    return model.cache[key]


def project(model: Model, whitening: Whitening, inverse: bool, rows: Rows) -> Array:
    """Return the scores of `rows`, or the rows of scores if `inverse`."""
    place = rows.place

    def make() -> list[Affine]:
        steps = (inverse_steps if inverse else forward_steps)(model, whitening, place)
        if len(steps) == 1 or 2 * model.k < model.d:
            return steps
        with full_precision(place):
            shift, matrix, bias = fold(steps)
        return [Affine(shift, place.own(matrix), place.own(bias))]

    first, *rest = cached(model, (whitening, inverse, place.key), make)
    if isinstance(data := rows.data, Sparse) and rows.n:

        def of_span(span: slice, _: Scratch) -> Array:
            return chain(rest, _sparse_product(data.rows(span), first))

        with full_precision(place):
            spans = sparse_spans(rows)
            return finished(rows, join(place, of_span, spans, rows.workers(spans, 0)))

    def of_block(x: Array, scratch: Scratch) -> Array:
        if first.shift is not None:
            x = subtract(place, x, first.shift, scratch)
        return chain([first._replace(shift=None), *rest], place.put(x))

    plain = data.ndim == 2 and getattr(data, "dtype", None) == place.dtype
    return map_rows(rows, of_block, whole=plain and first.shift is None and not rest)


def _sparse_product(x: Sparse, step: Affine) -> Array:
    place = x.place
    if step.shift is None:
        return step.apply(x.native(place))
    # Shifting would fill the matrix in. Only a column that is mostly filled can have
    # a mean far above its spread, so those alone are made dense and shifted.
    filled = place.xp.bincount(x.columns, minlength=x.shape[1]) > x.shape[0] // 2
    others = step.matrix * place.put(~filled)[:, None]
    bias = step.bias - step.shift @ others
    dense = Affine(step.shift[filled], step.matrix[filled], bias)
    return dense.apply(x.dense_where(filled)) + x.native(place) @ others


def map_rows(
    rows: Rows, function: Callable[[Array, Scratch], Array], *, whole: bool = False
) -> Array:
    """Apply a function of a matrix block by block, keeping the sample axes."""
    place, n = rows.place, rows.n

    def part(span: slice, scratch: Scratch) -> Array:
        return _narrowed(rows, function(rows.raw(span), scratch))

    with full_precision(place):
        if not n:
            return finished(rows, function(place.zeros(0, rows.d), Scratch()))
        # The gradient of each slice would be as large as the whole input.
        whole = whole or tracks_gradient(rows.data)
        spans = [slice(0, n)] if whole else rows.spans(least=512)
        threads = rows.workers(spans, 2**13 * rows.d)
        with one_blas_thread(threads > 1):
            return finished(rows, join(place, part, spans, threads))


def _narrowed(rows: Rows, y: Array) -> Array:
    data = rows.data.values if isinstance(rows.data, Sparse) else rows.data
    return rows.place.xp.astype(y, float_type(data), copy=False)


def finished(rows: Rows, y: Array) -> Array:
    """Return results in the type and shape of the input, having seen them finite."""
    xp, y = rows.place.xp, _narrowed(rows, y)
    if not is_traced(y):
        _check_result(rows, y)
    return xp.reshape(y, (*rows.data.shape[:-1], *y.shape[1:]))


def _check_result(rows: Rows, y: Array) -> None:
    """NaN and infinity in the input reach the result, which is cheaper to search."""
    xp = rows.place.xp
    flat = xp.reshape(detach(y), (-1,))
    # A dot is quickest, but on a GPU it has a size limit or makes a copy.
    probe = flat @ flat if rows.place.on_host else xp.sum(flat)
    if not math.isfinite(probe) and not xp.all(xp.isfinite(flat)):
        check_finite(rows)
        raise out_of_range("The results", str(y.dtype).rpartition(".")[2])
