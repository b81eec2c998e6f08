"""Step 3: gather the scaled data for a solver, and read its status in one transfer."""

from dataclasses import replace

from ..._backends import read
from ..._core.scaling import Scaling, input_rounding, scaling_status
from ..._solvers import Problem
from .moments_pass import Measured
from .n_components import known_count
from .plan import Plan


def make_problem(measured: Measured, scaling: Scaling, plan: Plan) -> Problem:
    rounding = input_rounding(scaling, measured.moments.precision, plan.output.eps)
    columns, pass_status = scaling_status(scaling, rounding), measured.status
    if pass_status is None:
        (columns,) = read(columns)
    else:
        columns, pass_status = read(columns, pass_status)
    shape = plan.shape
    # The number of rows is known only after the first pass.
    if shape.chunked and measured.rows is not None:
        k = known_count(plan.options, measured.moments.counts, shape.d)
        shape = replace(shape, n=measured.rows.n * shape.parts, k=k)
    return Problem(
        rows=measured.rows,
        moments=measured.moments,
        scaling=scaling,
        input_rounding=rounding,
        columns=columns,
        pass_status=pass_status,
        options=plan.options,
        output=plan.output,
        shape=shape,
        times=measured.times,
        start=measured.start,
        rounding=measured.rounding,
        tensor_cores=plan.moments_pass.tensor_cores,
    )
