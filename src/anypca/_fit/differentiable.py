"""A fit that gradients pass through.

The numbers come from an ordinary fit of the detached data. The core's centring, scaling
and projection then run once more on the data itself, so that its library sees them.
"""

from dataclasses import replace
from typing import Any

from .._backends import Array, float_type, spec_of
from .._core.affine import forward_matrix
from .._core.derivatives import differentiable
from .._core.model import Model
from .._core.moments import from_sums
from .._core.pca import Centring, Eigen, centre, project
from .._core.scaling import scaling_for
from .._core.spectrum import nonzero
from .._data import Dense, matrix_of
from .._options import Options, Whitening
from .finish import range_error, spectrum_on_host
from .project import checked
from .rank import known_count
from .run import fit


def differentiable_fit(
    x: Array, options: Options, whitening: Whitening
) -> tuple[Any, ...]:
    """Return `pca`'s results as a stack, and the most components that whiten to zero."""
    output, (n, d) = spec_of(x), x.shape[-2:]
    spec, xp = output.accumulation, output.xp
    k = known_count(options, n, n, d)
    k = k or fit(matrix_of(x, -1, fitting=True), options, output).k
    x = xp.reshape(x, (-1, n, d))
    data = Dense.stack(output.detach(x), spec)
    # A kept component moves with every other, so all are found.
    model = fit(data, options._replace(n_components=None), output, spec)
    values, floor = (each[:, :k] for each in spectrum_on_host(model))
    model.cache["spectrum"] = values, floor
    if error := range_error(model, output):
        raise error

    shift, _, unit = model.cache["centring"]
    unit = unit if unit is None else spec.asarray(unit)
    near = Centring(spec.asarray(shift), None, unit)
    z = centre(spec, x, near)
    sums = xp.sum(z * z, axis=-2), xp.sum(z, axis=-2)
    moments, _ = from_sums(spec, *sums, n, near, (n, n), spec.eps)
    scaling, _ = scaling_for(moments, options, output.eps)
    inv_scale = scaling.inv_scale if options.standardize else None
    z = centre(spec, x, Centring(scaling.origin, scaling.offset, inv_scale))

    # With a trace of 1, squares and gaps stay in range whatever the units.
    total = nonzero(spec, spec.asarray(model.total))
    unit_z = z / (xp.sqrt(total) * (n - options.ddof) ** 0.5)[..., None]
    shares = Eigen(model.variances / total, model.components)
    errors = spec.asarray(model.cache["errors"]) / total
    shares = differentiable(spec, unit_z, shares, errors, k)
    kept: Model = replace(model, noise_floor=model.noise_floor[:, :k], scale=None)
    kept = replace(kept, components=shares.vectors, variances=shares.values * total)
    scores = project(spec, z, forward_matrix(spec, kept, whitening), None)
    if whitening.kind == "zca":
        scores = project(spec, scores, kept.components, None)
    scores = checked(Dense.stack(x, output), xp.astype(scores, float_type(x)))
    trace = xp.sum(unit_z * unit_z, axis=(-2, -1))[:, None]
    ratios = shares.values / nonzero(spec, trace)
    others = kept.components, kept.variances, ratios, scaling.origin + scaling.offset
    silent = (values <= floor).sum(axis=-1).max() if whitening.kind else 0
    return scores, *map(output.asarray, others), int(silent)
