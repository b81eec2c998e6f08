"""Apply `Axes` to rows. Every estimator, `pca` and `Projection` do so here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._backends import (
    HOST,
    Array,
    ArraySpec,
    Buffer,
    float_type,
    memory,
    spec_of,
    type_name,
)
from .._core import affine
from .._core.affine import Affine, times
from .._core.centring import Centring, centre, split_mean
from .._data import DataMatrix, Dense
from .._errors import out_of_range, warn
from .._options import Whitening
from .axes import Axes
from .maps import Direction, RowParts, maps, row_parts
from .model import Model

# Up to this many entries, a matrix needs neither blocks nor threads.
_SMALL = 2**18
# With this many rows for each component, `absorbed` maps repay the work of making them.
_ROWS_EACH = 8
# If the mean is within this many standard deviations of zero, subtracting it after the
# product, and not before, loses at most two bits.
_SMALL_MEAN = 4
_SPARSE_ROWS = 512  # the fewest that a stack makes dense at a time

RowFunction = Callable[[Any, DataMatrix], Array]  # takes `Axes` or a `Model`, and rows


def transform(
    whitening: Whitening, direction: Direction, axes: Axes, data: DataMatrix
) -> Array:
    """Return the scores of rows, the rows of scores, or the residuals of rows."""
    if _needs_whole_rows(axes, data):
        spec = _spec_for(axes, data)
        steps = quick_maps(axes, whitening, direction, spec)
        copies = 1 if direction == "forward" and whitening.kind != "zca" else 2
        function = partial(affine.apply, spec, steps)
        return _broadcast(axes, data, spec, function, copies, has_width=True)
    spec, is_small = data.spec, math.prod(data.shape) <= _SMALL
    is_few = is_small or data.n < _ROWS_EACH * axes.k
    if is_few and not (axes.is_lasting or data.is_sparse):
        return checked(data, data.project(quick_maps(axes, whitening, direction, spec)))
    is_small = is_small and not data.is_sparse
    steps = _prepared_maps(axes, whitening, direction, spec, is_small, data.n)
    scores = checked(data, data.project(steps))
    has_warned = whitening in axes.cache or not whitening.kind
    if is_small and has_warned and direction == "forward" and data.is_plain():
        axes.cache[type(data.x), whitening] = spec, steps
    return scores


def plain_scores(axes: Axes, data: DataMatrix) -> Array:
    """Return scores that are not whitened, in float32 or better."""
    return transform(Whitening(), "forward", axes, data.replace(halves=False))


def transform_small(axes: Axes, whitening: Whitening, x: Any) -> Array | None:
    """Return the scores of a small, plain matrix, or None for any other input.

    A server may project one row at a time. Working out what kind of input it is would then
    cost more than the product.
    """
    spec, steps = axes.cache.get((type(x), whitening)) or (axes.spec, None)
    is_known = steps or (type(x) is type(axes.components) and spec.mutable)
    if not is_known or axes.is_complex or axes.is_live:
        return None
    shape: Any = () if getattr(x, "is_nested", False) else x.shape
    if len(shape) != 2 or shape[1] != axes.d or shape[0] * shape[1] > _SMALL:
        return None
    alike = x.dtype == spec.dtype and x.device == spec.device and not spec.is_sparse(x)
    if not alike or spec.for_products() is not spec:
        return None
    with spec.exact(host=steps is None):
        if steps is None and isinstance(axes, Model):
            check_whitening(axes, whitening)
            steps = _prepared_maps(axes, whitening, "forward", spec, True, shape[0])
            axes.cache[type(x), whitening] = spec, steps
        y = affine.apply(spec, steps or maps(spec, axes, whitening, "forward"), x)
        return y if spec.is_traced(y) or math.isfinite(spec.probe(y)) else None


@dataclass(frozen=True, kw_only=True)
class Projector:
    """What `RowParts` need of some axes, in the rows' own spec."""

    centring: Centring
    components: Array
    inv_deviations: Array  # 1 / the standard deviation of each score


def projector(axes: Axes, spec: ArraySpec) -> Projector:
    def make(own: ArraySpec, convert: Callable[[Array], Array]) -> Projector:
        by, gains = axes.centring(own), axes.gains(own)
        if spec.bits < own.bits:
            shift, shift_lo = split_mean(spec.bits, by.shift, by.shift_lo)
            by = replace(by, shift=shift, shift_lo=shift_lo)
        return Projector(
            centring=by.converted(convert),
            components=convert(axes.components),
            inv_deviations=convert(gains[..., None, :] if axes.stack else gains),
        )

    if axes.is_live or not axes.is_lasting:
        return make(_own_spec(axes, spec), spec.asarray)
    return axes.cached(
        spec, Projector, lambda: make(axes.spec.factorization, spec.copy)
    )


def map_parts(
    function: Callable[[RowParts], Array],
    width: int | None,
    halves: bool,
    axes: Axes,
    data: DataMatrix,
    adjust: Callable[[RowParts, DataMatrix, slice], RowParts] | None = None,
) -> Array:
    """Apply a function of the scores, the whitened scores and the residuals.

    `adjust` may first change those of each span of rows.
    """
    spec = _spec_for(axes, data)
    onto = projector(axes, spec)

    def parts_of(x: Array, buffer: Buffer | None = None) -> RowParts:
        z = centre(spec, x, onto.centring, buffer)
        return row_parts(z, onto.components, onto.inv_deviations)

    def part(rows: DataMatrix, span: slice, buffer: Buffer | None, _: Array) -> Array:
        parts = parts_of(rows.read(span), buffer)
        return function(adjust(parts, rows, span) if adjust else parts)

    if _needs_whole_rows(axes, data):
        data = data.replace(halves=halves and data.halves)
        return _broadcast(
            axes, data, spec, lambda x: function(parts_of(x)), 2, has_width=bool(width)
        )
    return checked(data, data.map(part, width, halves=halves))


def checked(data: DataMatrix, y: Array) -> Array:
    """Check that the results are finite, and give them the input's sample axes."""
    _check_finite(data, y)
    if len(data.shape) == 2 or data.batch:
        return y
    return data.spec.xp.reshape(y, (*data.shape[:-1], *y.shape[1:]))


def _check_finite(data: DataMatrix, y: Array) -> None:
    # NaN and infinity in the input reach the result, which is cheaper to search.
    spec = spec_of(y)
    doubtful = not spec.is_traced(y) and not math.isfinite(spec.probe(y))
    if doubtful and not spec.xp.all(spec.xp.isfinite(y)):
        raise data.first_bad_value() or out_of_range("The results", type_name(y))


def _needs_whole_rows(axes: Axes, data: DataMatrix) -> bool:
    """Say whether results cannot be written block by block into one array of rows."""
    return axes.is_live or axes.stack != data.batch


def _spec_for(axes: Axes, data: DataMatrix) -> ArraySpec:
    """Return the rows' spec, unless the axes would lose their derivatives there."""
    spec, own = data.spec, axes.spec
    stays = not axes.is_live or spec.xp is own.xp or spec.may_have_derivative(data.x)
    return spec if stays or spec.is_traced(data.x) else own.for_products()


def _own_spec(axes: Axes, rows: ArraySpec) -> ArraySpec:
    """Return the spec in which to make maps, where the axes are, for rows in `rows`."""
    return axes.spec.with_bits(max(axes.spec.bits, rows.bits))


def _broadcast(
    axes: Axes,
    data: DataMatrix,
    spec: ArraySpec,
    function: Callable[[Array], Array],
    copies: int,
    *,
    has_width: bool,
) -> Array:
    """Apply a function that broadcasts rows over a stack, and holds `copies` of them."""
    xp, is_matrix = spec.xp, len(data.shape) == 2
    with spec.exact():
        if is_matrix and not isinstance(data, Dense) and data.n:
            spans = data.spans(least=_SPARSE_ROWS)
            parts = [function(data.read(span)) for span in spans]
            y = xp.concat(parts, axis=-2 if has_width else -1)
        else:
            x = data.x if isinstance(data, Dense) else data.read(slice(0, data.n))
            if not data.spec.is_traced(x):
                samples = HOST.xp.broadcast_shapes(data.shape[:-1], (*axes.stack, 1))
                shape, remedy = (*samples, axes.d), "Pass fewer rows at a time."
                memory.require_result(spec, shape, remedy, copies=copies)
            y = function(data.spec.xp.reshape(x, data.shape))
        dtype = float_type(data.x, halves=data.halves and has_width)
        y = xp.astype(y, dtype if xp is data.spec.xp else axes.spec.dtype, copy=False)
        _check_finite(data, y)
        return y


def quick_maps(
    axes: Axes, whitening: Whitening, direction: Direction, spec: ArraySpec
) -> list[Affine]:
    """Return maps for rows in `spec`, with no work on the components beforehand."""
    own = _own_spec(axes, spec)
    if axes.basis is not None:  # ZCA's derivatives divide by small differences
        own = own.accumulation
    if own is spec:
        return maps(spec, axes, whitening, direction)
    with own.exact():
        steps = affine.with_shift_in(spec.bits, maps(own, axes, whitening, direction))
    return [step.converted(spec.asarray) for step in steps]


def _prepared_maps(
    axes: Axes,
    whitening: Whitening,
    direction: Direction,
    spec: ArraySpec,
    is_small: bool,
    n: int,
) -> list[Affine]:
    """Return the maps that are quickest to apply to n rows in `spec`."""
    # On the host, centring a few rows is quicker than finding out whether they need it. On
    # a device, finding out means waiting for it, which pays only once.
    on_host = spec.hardware.on_host
    looks = not is_small if on_host else axes.is_lasting

    def make() -> list[Affine]:
        # Another library's threads would busy-wait through NumPy's pass.
        source = axes.to(HOST) if spec.xp is HOST.xp is not axes.spec.xp else axes
        steps = absorbed_maps(source, whitening, direction, spec.bits, looks=looks)
        # With fewer components, two maps are cheaper than one.
        pays = 2 * axes.k >= axes.d and (axes.is_lasting or n > _ROWS_EACH * axes.d)
        if len(steps) > 1 and pays and not axes.stack:
            steps = [affine.fold(source.spec.factorization, steps)]
        return [step.converted(spec.copy) for step in steps]

    return axes.cached(spec, (whitening, direction, looks), make)


def absorbed_maps(
    axes: Axes, whitening: Whitening, direction: Direction, bits: int, *, looks: bool
) -> list[Affine]:
    """Return `absorbed` maps in float64, for rows of `bits` bits.

    If it `looks` at the axes' values, it may save a pass over the rows.
    """
    float64 = axes.spec.factorization
    xp, spans_rows = float64.xp, axes.spans_rows
    if looks and spans_rows is not None and not axes.spec.xp.any(spans_rows > 0):
        axes = replace(axes, spans_rows=None)
    steps = affine.with_shift_in(bits, maps(float64, axes, whitening, direction))
    centred = affine.absorbed(steps)
    if not looks or direction != "forward":
        return centred
    deviations = axes.spreads(float64)
    if axes.scale is not None:
        deviations = deviations * float64.asarray(axes.scale)
    excess = xp.abs(float64.asarray(axes.mean)) - _SMALL_MEAN * deviations
    is_small = xp.all(times(excess, xp.abs(centred[0].matrix)) <= 0)
    return affine.absorbed(steps, shift=False) if is_small else centred


def count_silent(model: Model, whitening: Whitening) -> int:
    """Return how many components whiten to zero; for a stack, the largest such number.

    With as many components as samples, centring leaves the last one no variance. That says
    nothing about the data, so the result is 0 if it is the only one.
    """
    if not (whitening.kind and whitening.power):
        return 0
    spectrum = model.spectrum
    silent = spectrum.variances + whitening.eps <= spectrum.noise_floor
    if not silent.any():
        return 0
    counts = HOST.row_sum(silent & model.is_kept)
    keeps_all = model.counts // model.parts + 1 > model.weight
    return int((counts * ~(keeps_all & (counts <= model.parts))).max())


def warn_of_silence(silent: int, k: int) -> None:
    if silent:
        warn(
            f"{silent} of {k} components have no variance beyond rounding noise, so "
            "their scores whiten to zero. Set whiten_eps to whiten them too, or lower "
            "n_components to leave them out."
        )


def check_whitening(model: Model, whitening: Whitening) -> None:
    """Warn, once for each setting, if some components whiten to zero."""
    if whitening.kind and whitening not in model.cache:
        silent = count_silent(model, whitening)
        warn_of_silence(silent // model.parts, model.n_components)
        model.cache[whitening] = True
