"""Settle, once for all solvers, how many components to keep and their signs."""

from dataclasses import replace

from .._backends import HOST, Array, ArraySpec, highest, lowest
from .._core.accuracy import along
from .._core.model import Model
from .._core.scaling import DROPPED, split
from .._core.spectrum import (
    filled,
    mixing,
    nearest_gaps,
    odd,
    orthonormal,
    signed,
    tie_margins,
)
from .._errors import out_of_range
from .._options import Names
from .._solvers import Problem, Spectrum
from .rank import kept_count
from .solve import SpectrumStatus, residual

np = HOST.xp  # for the status, which is on the host


def finish(
    problem: Problem,
    spectrum: Spectrum,
    status: SpectrumStatus,
    solver: str,
    names: Names | None,
    spec: ArraySpec,
) -> Model:
    moments, scaling, total = problem.moments, problem.scaling, problem.columns.total
    wide, found = moments.spec, problem.count(status.values)
    errors, wanted = status.errors[..., :found], problem.shape.k or found
    values, real = _without_noise(status.values, errors, problem.rank, wanted)
    floor = padded(HOST, errors + status.rounding[..., :found], wanted, -1)
    k, thresholds = kept_count(problem, values[..., :wanted], floor)
    kept, floor = values[..., :k], floor[..., :k]

    vectors = spectrum.vectors[..., : min(k, found), :]
    if missing := 0 if real is None else max(0, k - int(lowest(real))):
        null = wide.asarray(np.arange(k) >= real) > 0
        vectors = filled(wide, padded(wide, vectors, k, -2), null, missing)
    d = problem.options.dimension(problem.shape.d)
    live = wide.asarray(scaling.scale != DROPPED) if d < problem.shape.d else None
    vectors = vectors if live is None else vectors * live
    if missing or spectrum.transposed:
        # A filler overlaps little with few others; a blurred direction may do anything.
        least = 1e3 * floor + (1e3 * problem.output.eps) ** 2 * kept[..., :1]
        few = not missing or 2 * k <= d
        clear = few and ((kept > least) | (kept == 0)).all()
        vectors = orthonormal(wide, vectors, nearly=clear)
        vectors = vectors if live is None else vectors * live
        # Until now they leaked into large columns, and took on those columns' rounding.
        rounding = HOST.asarray(along(vectors, scaling.rounding))
        status = status._replace(rounding=rounding)
        floor = padded(HOST, errors, k, -1)[..., :k] + rounding

    near = _ties(wide, vectors, values, floor, problem.output.bits)
    stack, (mean, mean_lo) = values.ndim > 1, split(spec.bits, *scaling[:2])
    model = Model(
        spec.copy(signed(wide, vectors, near)),
        spec.copy(kept),
        spec.copy(np.minimum(floor, spec.huge)),
        spec.copy(mean),
        spec.copy(mean_lo),
        None if scaling.scale is None else spec.copy(scaling.scale),
        spec.copy(wide.xp.sqrt(scaling.variances)),
        wide.asarray(total) if stack else total.item(),
        *((0.0, 1.0, 1.0) if stack else _discarded(problem, spectrum, status, k)),
        moments.weight,
        problem.options.ddof,
        solver,
        names,
        scaling.deviations
        if scaling.deviations is None
        else spec.copy(scaling.deviations),
        problem.shape.d - d,
        thresholds=thresholds if thresholds is None else spec.copy(thresholds),
    )
    model.cache.update(spectrum=(kept, floor), errors=errors, rank=problem.rank)
    return model


def _ties(
    wide: ArraySpec, vectors: Array, values: Array, errors: Array, bits: int
) -> Array:
    """Return the share of its largest entry at which a vector's entries tie with it.

    Small float32 components can be rounded by more than the usual margin. Only odd
    ones get a margin that wide: in others a near tie is chance, and its sign stands.
    """
    gaps = nearest_gaps(HOST, values, errors.shape[-1])
    margins = tie_margins(HOST, values, gaps, bits)
    if bits == 32 and ((angles := mixing(HOST, values, gaps, errors)) > margins).any():
        wider = np.maximum(angles, margins)
        sent = wide.asarray(np.stack([wider, 1 - wider, 1 - margins]))  # in one upload
        within, if_odd, otherwise = wide.xp.unstack(sent)
        return wide.xp.where(odd(wide, vectors, within), if_odd, otherwise)
    return wide.asarray(1 - margins)


def _without_noise(
    values: Array, errors: Array, rank: Array, wanted: int
) -> tuple[Array, Array | None]:
    """Zero the values lost in rounding; if any is wanted, count the real ones too."""
    found, least = errors.shape[-1], np.min(errors, axis=-1, keepdims=True)
    enough = min(found, lowest(rank)) >= wanted
    if enough and lowest(values[..., found - 1 : found] - least) > 0:
        return values, None
    real = np.minimum((values > least).sum(axis=-1, keepdims=True), rank)
    values = np.where(np.arange(values.shape[-1]) < real, values, 0.0)
    # Weights can make k larger than the number of rows, and so of pairs found.
    return padded(HOST, values, wanted, -1), real


def padded(spec: ArraySpec, x: Array, length: int, axis: int) -> Array:
    if x.shape[axis] >= length:
        return x
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return spec.xp.concat([x, spec.zeros(*shape)], axis=axis)


def _discarded(
    problem: Problem, spectrum: Spectrum, status: SpectrumStatus, k: int
) -> tuple[float, float, float]:
    """Return the sum of the discarded variances, and of their squared and cubed shares."""
    found, unfound, error = residual(problem, spectrum, status, k)
    variance, total = found + unfound, problem.columns.total.item()
    rounding = problem.columns.rounding.item() - sum(status.rounding[:k].tolist())
    if variance <= error + abs(rounding):
        return 0.0, 1.0, 1.0
    shares = np.maximum(status.values[k:], 0.0) / variance
    squares, cubes = float(shares @ shares), float(shares**2 @ shares)
    if unfound <= 0:
        return variance, squares, cubes
    # The variances not found are taken to be equal, each with this share.
    unseen, mass = max(0.0, status.residual_sq_norm.item()), unfound / variance
    each = min(unseen * total / variance * total / unfound, mass)
    return variance, squares + mass * each, cubes + mass * each**2


def range_error(model: Model, spec: ArraySpec | None = None) -> Exception | None:
    """Return an error unless the variances fit a spec's type, or are only noise."""
    spec, (values, floor) = spec or model.spec, spectrum_on_host(model)
    most, least = highest(values[..., 0]), lowest(values[..., -1])
    lost = least < spec.tiny and ((values > floor) & (values < spec.tiny)).any()
    if not lost and most <= spec.huge:
        return None
    what = f"The variances, from {most:.3g} down to {least:.3g},"
    return out_of_range(what, f"float{spec.bits}")


def spectrum_on_host(model: Model) -> tuple[Array, Array]:
    """Return the variances and their noise floors, without reading a fresh fit again."""
    if (found := model.cache.get("spectrum")) is None:
        found = HOST.asarray(model.variances), HOST.asarray(model.noise_floor)
        model.cache["spectrum"] = found
    return found


def moved(model: Model, spec: ArraySpec) -> Model:
    """Return a copy on another library or device, as precise as that allows."""
    spec = spec.with_bits(model.spec.bits)
    if error := range_error(model, spec):
        raise error
    exact = HOST.asarray(model.mean), HOST.asarray(model.mean_lo)
    mean, mean_lo = map(spec.copy, split(spec.bits, *exact))
    names: tuple[str, ...] = "components", "variances", "noise_floor", "scale"
    names += "feature_deviations", "deviations", "absent", "thresholds"
    arrays = {n: spec.copy(x) for n in names if (x := getattr(model, n)) is not None}
    return replace(model, mean=mean, mean_lo=mean_lo, **arrays)
