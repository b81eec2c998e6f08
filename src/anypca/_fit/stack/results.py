"""What is asked of a stack's fit, and its results as arrays by name."""

from dataclasses import dataclass

from ..._backends import Array, ArraySpec, float_type, is_complex, spec_of
from ..._core import affine, pairs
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
    scores: bool  # return scores, rather than the arrays that a `Projection` needs
    halves: bool = True  # half-precision rows give half-precision scores

    def real_form(self, x: Array) -> Array:
        return spec_of(x).as_real(x) if self.options.is_complex else x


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


def complex_form(results: Results) -> Results:
    """Return the results that users see as complex ones; the others stay in real form."""
    spec = spec_of(results["mean"])
    with spec.exact():
        changed = {
            "components": spec.as_complex(results["components"][..., ::2, :]),
            "variances": spec.contiguous(results["variances"][..., ::2]),
            "ratios": 2 * results["ratios"][..., ::2],
            "mean": spec.as_complex(results["mean"]),
        }
        if "scores" in results:
            changed["scores"] = spec.as_complex(results["scores"])
    return results | changed


def real_form(results: Results) -> Results:
    """Undo `complex_form`, if the results are complex."""
    if not is_complex(results["components"]):
        return results
    spec = spec_of(results["mean"])
    with spec.exact():
        return results | {
            "components": pairs.with_rotations(
                spec, spec.as_real(results["components"])
            ),
            "variances": pairs.twice(spec, results["variances"]),
            "ratios": pairs.twice(spec, results["ratios"] / 2),
            "mean": spec.as_real(results["mean"]),
        }


def scores_of(axes: Axes, x: Array, job: Job) -> Array:
    """Return scores that have the gradients of the axes as well as those of `x`."""
    spec = job.output.accumulation
    steps = affine.forward(spec, axes, job.whitening, job.output.bits)
    return spec.xp.astype(
        affine.apply(spec, steps, x), float_type(x, halves=job.halves)
    )
