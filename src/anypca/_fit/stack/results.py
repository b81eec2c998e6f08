"""What is asked of a stack's fit, and its results as arrays by name."""

from dataclasses import dataclass

from ..._backends import Array, ArraySpec, float_type
from ..._core import affine
from ..._core.model import Axes
from ..._options import Options, Whitening

# Tracers take a dict of arrays, but not a record.
Results = dict[str, Array]
AXES = "components", "variances", "noise_floor", "mean", "mean_lo", "scale"
NAMES = *AXES, "basis", "coupling", "spans_rows", "ratios", "scores"


@dataclass(frozen=True, kw_only=True)
class Job:
    options: Options
    whitening: Whitening
    output: ArraySpec
    scores: bool  # they are wanted, and not all that a later projection would need


def projection_arrays(axes: Axes, ratios: Array, whitening: Whitening) -> Results:
    """Name the arrays that a `Projection` holds. The names depend on the options alone."""
    found = {name: y for name in AXES if (y := getattr(axes, name)) is not None}
    if whitening.kind == "zca" and axes.span:
        found |= {"basis": axes.span.basis, "coupling": axes.span.coupling}
    elif whitening.kind == "zca":
        v = axes.components
        found |= {"basis": v, "coupling": 0 * v[..., : v.shape[-2]]}
    return found | {"ratios": ratios}


def results_of(axes: Axes, ratios: Array, job: Job) -> Results:
    """Return all but the scores, in the type of the results."""
    if job.scores:
        found = {
            name: getattr(axes, name) for name in ("components", "variances", "mean")
        }
        found["ratios"] = ratios
    else:
        found = projection_arrays(axes, ratios, job.whitening)
        k, d = axes.components.shape[-2:]
        if job.whitening.kind == "zca" and k < job.options.dimension(d):
            none = job.output.zeros(*ratios.shape[:-1], 1)
            found["spans_rows"] = none if axes.spans_rows is None else axes.spans_rows
    return {name: job.output.asarray(y) for name, y in found.items()}


def scores_of(axes: Axes, x: Array, job: Job) -> Array:
    """Return scores that have the gradients of the axes as well as those of `x`."""
    spec = job.output.accumulation
    steps = affine.forward(spec, axes, job.whitening, job.output.bits)
    return spec.xp.astype(affine.apply(spec, steps, x), float_type(x))
