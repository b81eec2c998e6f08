"""Under a tracer on a CPU, let the compiled program call the ordinary fit.

That fit can read values, so it takes cheaper products where they are accurate enough.
"""

import math
from dataclasses import replace
from functools import partial

from .._backends import HOST, Array, NDArray, type_name
from .eager import fit_values
from .traced import Job

np = HOST.xp


def by_callback(job: Job, x: Array, w: Array | None = None) -> dict[str, Array]:
    """Return what `traced.in_float64` does."""
    *stack, _, d = x.shape
    shapes = {name: (*stack, *shape) for name, shape in _shapes(job, d).items()}
    output = HOST.with_bits(job.output.bits)
    options = replace(job.options, shares_count=True)
    there = replace(job, options=options, output=output, scores=False)
    arrays = (x,) if w is None else (x, w)
    found = job.output.call_back(partial(_on_host, there), shapes, *arrays)
    return found | {"in_range": job.output.xp.isfinite(found["variances"][..., :1])}


def _shapes(job: Job, d: int) -> dict[str, tuple[int, ...]]:
    options, k = job.options, job.options.count
    assert k is not None
    shapes: dict[str, tuple[int, ...]] = {"components": (k, d)}
    shapes |= dict.fromkeys(("variances", "ratios", "noise_floor"), (k,))
    shapes |= dict.fromkeys(("mean", "mean_lo"), (d,))
    if options.standardize or options.feature_weight is not None:
        shapes["scale"] = (d,)
    if job.whitening.kind == "zca" and k < options.dimension(d):
        shapes["spans_rows"] = (1,)
    return shapes


def _on_host(job: Job, x: NDArray, w: NDArray | None = None) -> dict[str, NDArray]:
    """Fit a matrix or a stack. The results of a matrix that is refused are NaN."""
    output, (*stack, _, d) = job.output, x.shape
    shapes = _shapes(job, d)
    try:
        with output.exact():
            rows = x if "float" in type_name(x) else output.asarray(x)
            rows = (
                output.as_complex(output.asarray(rows))
                if job.options.is_complex
                else rows
            )
            found = fit_values(rows, w if w is None else HOST.asarray(w), job)
    except ValueError as error:
        if isinstance(error, MemoryError):
            raise
        if not stack:
            return {
                name: output.zeros(*each) * math.nan for name, each in shapes.items()
            }
        parts = [_on_host(job, x[i], w if w is None else w[i]) for i in range(len(x))]
        return {name: np.stack([part[name] for part in parts]) for name in shapes}
    arrays = {"spans_rows": output.zeros(*stack, 1)} | found.fitted.arrays()
    return {name: output.asarray(arrays[name]) for name in shapes}
