"""What decides the signs in `align` and `orient`: one number for each component."""

from typing import Any

from .._backends import Array, ArraySpec, is_complex, library_of, spec_of
from .._core.eigen import padded, safe_divisor
from .._inputs import read
from .._inputs.stacks import per_sample
from .._interop import frames, labelled
from .._interop.stores import in_memory
from .._labels import Labels
from .._model.axes import Axes
from .._shapes import Axis, Layout
from .rows import gathered


def overlaps(axes: Axes, reference: Array) -> Array:
    """Return each component's inner product with its row of `reference`, or 0."""
    shape, d = tuple(reference.shape), axes.n_features
    if len(shape) < 2 or shape[-1] != d or shape[:-2] not in ((), axes.stack):
        wanted = ", ".join(map(str, (*axes.stack, "k", d)))
        raise ValueError(f"reference has shape {shape}, not ({wanted}).")
    if is_complex(reference) and not axes.is_complex:
        raise ValueError("reference is complex, but this fit is real.")
    reference = library_of(reference).detach(reference)
    if axes.is_complex:
        with spec_of(reference).exact():
            reference = spec_of(reference).as_real(reference)
    spec, k = _widest(axes.spec, axes.components, reference), axes.n_components
    with spec.exact():
        ours = spec.asarray(axes.spec.detach(axes.components)[..., :: axes.parts, :])
        theirs = padded(spec, spec.asarray(reference), k, -2)[..., :k, :]
        if axes.is_complex:
            ours, theirs = spec.xp.conj(spec.as_complex(ours)), spec.as_complex(theirs)
        # A reference may have NaN in the columns that a fit leaves out.
        sums = spec.xp.sum(spec.xp.where(ours != 0, ours * theirs, 0.0), axis=-1)
        return spec.xp.where(spec.xp.isfinite(sums), sums, 0.0)


def trends(
    scores: Any, y: Any, X: Any, labels: Labels | None, axis: Axis, stack_axis: Axis
) -> Array:
    """Return the covariance of `y` with the scores of `X`, up to a positive factor."""
    given = read(gathered(scores), axis, None)
    y = given.flatten(labelled.for_rows(y, X, labels, axis, "y"))
    y, x = frames.read(y, name="y")[0], in_memory(given.x)
    x, y = (library_of(each).detach(each) for each in (x, y))
    own, spec = spec_of(x), _widest(spec_of(x), x, y)
    layout = Layout.of(x.ndim, stack_axis, given.axis, 1).of_scores()
    xp, stack = spec.xp, tuple(x.shape[at] for at in layout.stack)
    with own.exact():
        y = spec.asarray(per_sample(y, x, layout, "y"))
        y = y if y.ndim == 1 else xp.reshape(y, (*stack, -1))
        if not spec.is_traced(y):
            _check_varies(spec, y)
        rows = own.xp.permute_dims(x, layout.order(1))
        rows = spec.asarray(own.as_real(rows) if is_complex(x) else rows)
        rows = xp.reshape(rows, (*stack, y.shape[-1], rows.shape[-1]))
        y = y / safe_divisor(spec, spec.row_max(xp.abs(y)))
        y = y - xp.mean(y, axis=-1, keepdims=True)
        found = (y[..., None, :] @ (rows - rows[..., :1, :]))[..., 0, :]
        return spec.as_complex(found) if is_complex(x) else found


def _check_varies(spec: ArraySpec, y: Array) -> None:
    if not spec.xp.all(spec.xp.isfinite(y)):
        raise ValueError("y holds NaN or infinity. Leave those samples out of X and y.")
    if not y.shape[-1] or spec.xp.any(spec.row_max(y) == spec.row_min(y)):
        raise ValueError(
            "y is the same for all samples, so no scores rise with it. Pass samples of "
            "both kinds, with y of 0 and 1."
        )


def _widest(spec: ArraySpec, *arrays: Array) -> ArraySpec:
    """A tracer cannot be moved to the host, where float64 always is."""
    tracers = [x for x in arrays if library_of(x).is_traced(x)]
    return spec_of(tracers[0]).accumulation if tracers else spec.factorization
