"""Affine maps of rows, or of stacks of rows. `_model/maps.py` makes those of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .._backends import Array, ArraySpec, Buffer, spec_of, split
from .centring import split_mean


@dataclass(frozen=True, kw_only=True)
class Affine:
    """The map (x - shift - shift_lo) * factors @ matrix * gains + bias.

    In a sequence, only the first has a shift. All but `matrix` are vectors, or stacks of
    vectors, and may be left out.
    """

    matrix: Array
    shift: Array | None = None
    shift_lo: Array | None = None
    factors: Array | None = None
    gains: Array | None = None
    bias: Array | None = None
    # A skip connection, for the last map only: it adds the first map's shifted rows, times
    # these factors.
    skip: Array | None = None

    def converted(self, convert: Callable[[Array], Array]) -> "Affine":
        parts = {name: convert(x) for name, x in vars(self).items() if x is not None}
        return Affine(**parts)


def apply(
    spec: ArraySpec,
    steps: Sequence[Affine],
    x: Array,
    buffer: Buffer | None = None,
    out: Array | None = None,
    *,
    under_tf32: bool = False,
) -> Array:
    """Return rows after a sequence of maps; `out` may be used for the result."""
    first, last = steps[0], steps[-1]
    if first.shift is None:
        z = spec.asarray(x)
    else:
        z = spec.subtract(x, first.shift[..., None, :], buffer)
    if first.shift_lo is not None:
        z -= as_row(first.shift_lo)
    y = z
    for step in steps:
        y = y if step.factors is None else y * as_row(step.factors)
        bias = None if step.bias is None else as_row(step.bias)
        added = bias if step.gains is None else None
        if under_tf32:
            y = split.addmm(spec, y, step.matrix, added)
        else:
            y = spec.addmm(y, step.matrix, added, out if step is last else None)
        if step.gains is not None:
            y = (
                y * as_row(step.gains)
                if bias is None
                else y * as_row(step.gains) + bias
            )
    return y if last.skip is None else y + z * as_row(last.skip)


def with_shift_in(bits: int, steps: Sequence[Affine]) -> list[Affine]:
    """Return the same maps, with a shift that a float type of `bits` bits holds exactly."""
    first, *rest = steps
    if first.shift is None or (spec := spec_of(first.shift)).bits <= bits:
        return [first, *rest]
    shift, shift_lo = split_mean(bits, first.shift, first.shift_lo)
    return [replace(first, shift=spec.asarray(shift), shift_lo=shift_lo), *rest]


def absorbed(steps: Sequence[Affine], *, shift: bool = True) -> list[Affine]:
    """Return equal maps that make fewer passes over the rows.

    The factors and gains go into the matrices. `shift_lo` goes into the biases, and without
    `shift` the whole shift does.
    """
    first, count = steps[0], len(steps)
    rest = first.shift_lo
    if not shift and first.shift is not None:
        rest = first.shift + rest
    results = []
    for i, step in enumerate(steps):
        matrix, bias = step.matrix, step.bias
        matrix = matrix if step.factors is None else matrix * step.factors[..., None]
        matrix = matrix if step.gains is None else matrix * as_row(step.gains)
        if rest is not None and i == 0:
            bias = _plus(bias, -times(rest, matrix))
        if rest is not None and i == count - 1 and step.skip is not None:
            bias = _plus(bias, -rest * step.skip)
        kept = step.shift if shift else None
        results.append(Affine(shift=kept, matrix=matrix, bias=bias, skip=step.skip))
    return results


def fold(spec: ArraySpec, steps: Sequence[Affine]) -> Affine:
    """Return one map that equals a sequence of `absorbed` ones."""
    first, *rest = steps
    matrix, bias = first.matrix, first.bias
    for step in rest:
        matrix = matrix @ step.matrix
        bias = step.bias if bias is None else _plus(step.bias, times(bias, step.matrix))
    if steps[-1].skip is not None:
        matrix = matrix + spec.eye(matrix.shape[-1]) * as_row(steps[-1].skip)
    return Affine(shift=first.shift, matrix=matrix, bias=bias)


def times(vector: Array, matrix: Array) -> Array:
    """Return `vector @ matrix`, also for a stack of each."""
    return (vector[..., None, :] @ matrix)[..., 0, :]


def _plus(bias: Array | None, more: Array) -> Array:
    return more if bias is None else bias + more


def as_row(vector: Array) -> Array:
    """Make a stack of vectors broadcast over rows. `addmm` adds a plain one fastest."""
    return vector if vector.ndim == 1 else vector[..., None, :]
