"""Settle, once for all solvers, how many components to keep and their signs."""

from dataclasses import replace

from .._backends import HOST, Array, ArraySpec, highest, lowest
from .._core.accuracy import along
from .._core.model import Model
from .._core.pca import Centring
from .._core.scaling import split
from .._core.spectrum import filled, orthonormal, signed, tie_margins
from .._errors import out_of_range
from .._options import Names
from .solve import Solution, SpectrumStatus, residual

np = HOST.xp  # for the status, which is on the host


def finish(
    solution: Solution,
    status: SpectrumStatus,
    solver: str,
    names: Names | None,
    spec: ArraySpec,
) -> Model:
    problem, rule, scaling = solution.problem, solution.rule, solution.problem.scaling
    wide, values = problem.moments.spec, status.values
    found = min(rule.needed(values), values.shape[-1])
    errors, wanted = status.errors[..., :found], rule.known or found
    values, real = _without_noise(values, errors, rule.rank, wanted)
    floor = _padded(HOST, errors + status.rounding[..., :found], wanted, -1)
    k = rule.kept(values[..., :wanted], floor)
    kept, floor = values[..., :k], floor[..., :k]

    vectors = solution.spectrum.vectors[..., : min(k, found), :]
    missing = 0 if real is None else max(0, k - int(lowest(real)))
    if missing:
        null = wide.asarray(np.arange(k) >= real) > 0
        vectors = filled(wide, _padded(wide, vectors, k, -2), null, missing)
    if missing or solution.spectrum.transposed:
        # A filler overlaps little with few others; a blurred direction may do anything.
        least = 1e3 * floor + (1e3 * problem.output.eps) ** 2 * kept[..., :1]
        clear = ((kept > least) | (kept == 0)).all() and (
            not missing or 2 * k <= rule.d
        )
        vectors = orthonormal(wide, vectors, nearly=clear)
        # Until now they leaked into large columns, and took on those columns' rounding.
        status = status._replace(
            rounding=HOST.asarray(along(vectors, scaling.rounding))
        )
        floor = _padded(HOST, errors, k, -1)[..., :k] + status.rounding
    check_range(spec, kept, floor)

    near = wide.asarray(1 - tie_margins(HOST, values, k, problem.output.bits))
    stack = values.ndim > 1
    model = Model(
        spec.copy(signed(wide, vectors, near)),
        spec.copy(kept),
        spec.copy(np.minimum(floor, spec.huge)),
        *split(spec, scaling.origin, scaling.offset),
        None if scaling.scale is None else spec.copy(scaling.scale),
        spec.copy(wide.xp.sqrt(scaling.variances)),
        wide.asarray(rule.total) if stack else rule.total.item(),
        *((0.0, 1.0, 1.0) if stack else _discarded(solution, status, k)),
        problem.moments.weight,
        problem.options.ddof,
        solver,
        names,
    )
    centring = Centring(problem.moments.origin, None, problem.moments.inv_scale)
    model.cache.update(
        spectrum=(kept, floor), errors=errors, rank=rule.rank, centring=centring
    )
    return model


def _without_noise(
    values: Array, errors: Array, rank: Array, wanted: int
) -> tuple[Array, Array | None]:
    """Zero the values lost in rounding; if any is wanted, count the real ones too."""
    found, least = errors.shape[-1], np.min(errors, axis=-1, keepdims=True)
    if (
        min(found, lowest(rank)) >= wanted
        and lowest(values[..., found - 1 : found] - least) > 0
    ):
        return values, None
    real = np.minimum((values > least).sum(axis=-1, keepdims=True), rank)
    values = np.where(np.arange(values.shape[-1]) < real, values, 0.0)
    # Weights can make k larger than the number of rows, and so of pairs found.
    return _padded(HOST, values, wanted, -1), real


def _padded(spec: ArraySpec, x: Array, length: int, axis: int) -> Array:
    if x.shape[axis] >= length:
        return x
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return spec.xp.concat([x, spec.zeros(*shape)], axis=axis)


def _discarded(
    solution: Solution, status: SpectrumStatus, k: int
) -> tuple[float, float, float]:
    """Return the sum of the discarded variances, and of their squared and cubed shares."""
    found, unfound, error = residual(solution, status, k)
    variance, unfound, total = (
        found + unfound,
        max(0.0, unfound),
        solution.rule.total.item(),
    )
    rounding = solution.columns.rounding.item() - sum(status.rounding[:k].tolist())
    if variance <= error + abs(rounding):
        return 0.0, 1.0, 1.0
    shares = [value / variance for value in status.values[k:].tolist() if value > 0]
    mass = unfound / variance
    # The variances not found are taken to be equal, each with this share.
    each = 0.0
    if unfound:
        unseen = max(0.0, status.residual_sq_norm.item())
        each = min(unseen * total / variance * total / unfound, mass)
    squares, cubes = sum(x * x for x in shares), sum(x * x * x for x in shares)
    return variance, squares + mass * each, cubes + mass * each**2


def check_range(spec: ArraySpec, values: Array, floor: Array) -> None:
    """Raise unless variances on the host fit a spec's type, or are only noise."""
    most, least = highest(values[..., 0]), lowest(values[..., -1])
    if most > spec.huge or (
        least < spec.tiny and ((values > floor) & (values < spec.tiny)).any()
    ):
        what = f"The variances, from {most:.3g} down to {least:.3g},"
        raise out_of_range(what, f"float{spec.bits}")


def spectrum_on_host(model: Model) -> tuple[Array, Array]:
    """Return the variances and their noise floors, without reading a fresh fit again."""
    if "spectrum" not in model.cache:
        model.cache["spectrum"] = (
            HOST.asarray(model.variances),
            HOST.asarray(model.noise_floor),
        )
    variances, floor = model.cache["spectrum"]
    return variances, floor


def moved(model: Model, spec: ArraySpec) -> Model:
    """Return a copy on another library or device, as precise as that allows."""
    spec = spec.with_bits(model.spec.bits)
    check_range(spec, *spectrum_on_host(model))
    mean, mean_lo = split(spec, HOST.asarray(model.mean), HOST.asarray(model.mean_lo))
    names = "components", "variances", "noise_floor", "scale", "feature_deviations"
    arrays = {n: spec.copy(x) for n in names if (x := getattr(model, n)) is not None}
    return replace(model, mean=mean, mean_lo=mean_lo, **arrays)
