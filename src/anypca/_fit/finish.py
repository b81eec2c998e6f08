"""Turn eigenpairs into one answer, whichever solver or route has found them.

`finish` settles the count, the null components, the noise floors and the signs. An eager
fit has its few variances on the host, and can skip the steps that their values show to be
needless. A traced fit takes every step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._backends import HOST, Array, ArraySpec, NDArray, highest, lowest
from .._core import components, pairs
from .._core.accuracy import variance_along
from .._core.centring import split_mean
from .._core.components import SignMargins
from .._core.eigen import padded, safe_divisor
from .._model.model import Discarded, HostSpectrum, Model, PerFit, per_fit
from .._moments.scaling import Scaling, column_scaling, columns_in_use, noise_peak
from .._options import Names, Options
from .._solvers import Problem
from .n_components import kept_counts, parallel_thresholds
from .solve import Solution, remainder, sum_between

np = HOST.xp

# If a variance exceeds its rounding error by this factor, its direction is accurate enough
# to be orthonormalised by Cholesky, which is quicker than QR.
_WELL_RESOLVED = 1e3
# The scree plot of parallel analysis shows this many components after the kept ones.
_DISCARDED_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Fit:
    model: Model
    values: NDArray  # all the variances that the solver found
    raw_values: NDArray  # the same before any was set to zero, so some may be negative
    # The error of each variance that the solver found; there may be fewer than k.
    errors: NDArray
    rank: NDArray  # no more variances than this can differ from zero


@dataclass(frozen=True, kw_only=True)
class Found:
    """Eigenpairs as a solver leaves them, from the largest down."""

    spec: ArraySpec  # of the arrays that have an entry for each column
    vectors: Array
    noise: Array  # (..., d): the variance that rounding the input could give a column
    small: ArraySpec  # of the arrays below: the host, if their values may be read
    values: Array
    errors: Array  # of the values that may be kept
    rank: Array  # no more values than this can differ from zero
    noise_along: Array | None = None  # `noise` along each vector, if that is known
    # If the vectors came from those of ZZᵀ, the eps of that step. They are then only
    # roughly orthogonal.
    slant: float = 0.0
    peak: Array = 1.0  # see `noise_peak`

    @property
    def is_readable(self) -> bool:
        return self.small is HOST


@dataclass(frozen=True, kw_only=True)
class Finished:
    components: Array
    # The others are in the spec `small`.
    values: Array  # all that were found, with zeros for the null ones
    variances: Array
    noise_floor: Array
    noise_along: Array
    # k, or (..., 1) if each fit of a stack has its own number. The others are zeros.
    counts: Array


def finish(
    found: Found,
    options: Options,
    wanted: int,
    bits: int,
    count: Callable[[Array, Array], Array] | None = None,
    *,
    directions: bool = True,
) -> Finished:
    """Keep the `wanted` components, for results of `bits` bits.

    `count` may choose fewer, given their variances and noise floors. Without `directions`,
    signs and null directions are left as they were found.
    """
    spec, small, values, errors = found.spec, found.small, found.values, found.errors
    is_single = found.is_readable and values.ndim == 1
    has_all = is_single and min(len(errors), found.rank.item()) >= wanted
    if not (has_all and values[wanted - 1] > errors[-1]):
        values = components.without_null_variances(small, values, errors, found.rank)
        # Weights can ask for more components than there are rows.
        values = padded(small, values, wanted, -1)
    along, k = found.noise_along, wanted
    counts: Array = k
    if count:
        floor = padded(small, errors + found.peak * along, wanted, -1)
        counts = count(values[..., :wanted], floor)
        k = counts if isinstance(counts, int) else int(highest(counts))
    variances, vectors = values[..., :k], found.vectors
    vectors = vectors[..., : min(k, errors.shape[-1]), :]
    in_use = columns_in_use(spec, options, vectors.shape[-1])
    has_null = not found.is_readable or lowest(variances[..., -1]) == 0
    if directions and (found.slant or has_null):
        # The vectors had spurious entries in large columns, which inflated their noise.
        vectors, along = _orthonormal(found, vectors, variances, in_use), None
    elif in_use is not None:
        vectors = vectors * in_use
    if along is None:
        along = small.asarray(variance_along(vectors, found.noise))
    floor = padded(small, errors, k, -1)[..., :k] + found.peak * along[..., :k]
    if options.is_complex:
        # The two real parts of a component share a variance and a floor.
        floor = small.xp.maximum(floor[..., ::2], floor[..., 1::2])
        margins = _margins(found, values[..., 1::2], floor, bits)
        vectors = components.in_pairs(spec, vectors, margins)
        variances = pairs.twice(small, variances[..., 1::2])
        floor = pairs.twice(small, floor)
    elif directions:
        vectors = _signed(found, vectors, values, floor, bits)
    along = along[..., :k]
    if not isinstance(counts, int):
        is_kept = np.arange(k) < counts
        vectors = vectors * spec.asarray(is_kept[..., None])
        variances, floor, along = variances * is_kept, floor * is_kept, along * is_kept
    return Finished(
        components=vectors,
        values=values,
        variances=variances,
        noise_floor=floor,
        noise_along=along,
        counts=counts,
    )


def spans_rows(
    options: Options, k: Array, d: int, n_samples: Array, discarded: Array
) -> Array:
    """Say whether k of d real columns' components are all that the samples have."""
    k, dimension = k // options.parts, options.dimension(d) // options.parts
    # `fixed_count` means that all components were asked for, whatever the weights sum to.
    n_samples = k if options.fixed_count else n_samples
    return components.spans_all_rows(
        k=k, dimension=dimension, n_samples=n_samples, discarded=discarded
    )


def model_from(
    problem: Problem, solution: Solution, names: Names | None, spec: ArraySpec
) -> Fit:
    """Finish an eager fit, and add its statistics."""
    moments, scaling, status = problem.moments, problem.scaling, solution.status
    float64, options, peak = moments.spec, problem.options, noise_peak(moments)
    m = problem.count(status.values)
    found = Found(
        spec=float64,
        vectors=solution.spectrum.vectors,
        noise=problem.input_rounding,
        small=HOST,
        values=status.values,
        errors=status.errors[..., :m],
        rank=problem.rank,
        noise_along=status.input_rounding[..., :m],
        slant=problem.z.spec.eps if solution.spectrum.transposed else 0.0,
        peak=peak,
    )
    thresholds, count = None, None
    if options.count is None:
        thresholds = parallel_thresholds(problem)
        count = partial(kept_counts, problem, thresholds)
    done = finish(found, options, problem.shape.k or m, problem.output.bits, count)
    kept = HostSpectrum(variances=done.variances, noise_floor=done.noise_floor)
    kept.check_range(spec)

    k, d = done.counts, moments.d
    mean, mean_lo = split_mean(spec.bits, scaling.origin, scaling.offset)
    discarded, spans = Discarded(), None
    if problem.needs_rest:
        discarded = _discarded(problem, solution, k, done.noise_along)
    if moments.weight < d or options.fixed_count:
        spans = spans_rows(options, k, d, moments.weight, discarded.variance)
        spans = spec.copy(spans + 0 * problem.rank) if np.any(spans) else None
    model = Model(
        components=spec.copy(done.components),
        variances=spec.copy(kept.variances),
        noise_floor=spec.copy(np.minimum(kept.noise_floor, spec.huge)),
        mean=spec.copy(mean),
        mean_lo=spec.copy(mean_lo),
        scale=None if scaling.scale is None else spec.copy(scaling.scale),
        spans_rows=spans,
        is_complex=options.is_complex,
        feature_deviations=spec.copy(float64.xp.sqrt(scaling.variances)),
        totals=problem.columns.total,
        discarded=discarded,
        weight=moments.weight,
        effective=moments.counts.effective,
        ddof=options.ddof,
        solver="sketch" if moments.sketch and moments.sketch.size else solution.solver,
        names=names,
        **_rare_fields(problem, done, thresholds, spec),
    )
    vars(model)["spectrum"] = kept  # saves one transfer from the device later
    return Fit(
        model=model,
        values=done.values,
        raw_values=status.values,
        errors=found.errors,
        rank=problem.rank,
    )


def _rare_fields(
    problem: Problem, done: Finished, thresholds: NDArray | None, spec: ArraySpec
) -> dict[str, Any]:
    """Return the fields of a `Model` that most fits leave at their defaults."""
    options, moments, k = problem.options, problem.moments, done.variances.shape[-1]
    fields: dict[str, Any] = {}
    if options.feature_weight is not None:
        fields["n_dropped"] = moments.d - options.dimension(moments.d)
        fields["unweighted_scale"] = unweighted_scale(spec, problem.scaling, options)
    if problem.needs_rest and not options.center:
        centred = column_scaling(
            moments, replace(options, center=True), problem.output.eps
        )
        both = problem.scaling.remaining_mean, centred.variances**0.5
        fields["remaining_moments"] = spec.copy(moments.spec.xp.stack(both, axis=-2))
    if moments.precision.of_mean > problem.output.eps:
        outside = problem.columns.input_rounding - HOST.row_sum(done.noise_along)
        # It stays above 0, as 0 would say that the input's type is not narrow.
        fields["input_rounding"] = per_fit(np.maximum(outside, HOST.tiny))
    if thresholds is not None:
        fields["thresholds"] = spec.copy(thresholds[:k])
        if len(later := thresholds[k : k + _DISCARDED_SHOWN]):
            values = done.values[k : k + len(later)]
            fields["first_discarded"] = spec.copy(np.stack([values, later]))
    return fields


def _signed(
    found: Found, vectors: Array, values: Array, floor: Array, bits: int
) -> Array:
    if found.spec is HOST:
        # The tie margins matter only if a row's maximum and minimum nearly cancel.
        lead = HOST.row_max(vectors) + HOST.row_min(vectors)
        clear = abs(lead) > components.WIDEST_MARGIN[bits]
        if clear.all():
            return vectors * np.sign(lead)
        if vectors.ndim > 2 and (close := ~clear.all(axis=(-2, -1))).mean() < 1 / 2:
            others = _signed(found, vectors[close], values[close], floor[close], bits)
            vectors = vectors * np.sign(lead)
            vectors[close] = others
            return vectors
    margins = _margins(found, values, floor, bits)
    return components.with_signs(found.spec, vectors, margins)


def _margins(found: Found, values: Array, floor: Array, bits: int) -> SignMargins:
    """Return the margins of ties, where the vectors are."""
    margins = components.sign_margins(found.small, values, floor, bits)
    if not found.is_readable:
        return margins
    if margins.if_odd is None or not (margins.if_odd > margins.usual).any():
        return SignMargins(usual=found.spec.asarray(margins.usual))
    both = found.spec.asarray(np.array([margins.usual, margins.if_odd]))  # one transfer
    return SignMargins(usual=both[0, ...], if_odd=both[1, ...])


def unweighted_scale(
    spec: ArraySpec, scaling: Scaling, options: Options
) -> Array | None:
    """Return the scale before feature weights.

    It is None if there are no feature weights, and empty if there is no other scale.
    """
    if options.feature_weight is None:
        return None
    deviations = scaling.standard_deviations
    empty = *scaling.origin.shape[:-1], 0
    return spec.zeros(*empty) if deviations is None else spec.copy(deviations)


def _orthonormal(
    found: Found, vectors: Array, variances: Array, in_use: Array | None
) -> Array:
    """Give null components their directions, and make all orthonormal."""
    spec, is_null, k = found.spec, variances == 0, variances.shape[-1]
    n_null, nearly = k, False
    if found.is_readable:
        n_null = int(highest(HOST.row_sum(is_null)))
        nearly = not found.slant or _well_resolved(found, variances)
        if vectors.ndim == 2:
            vectors = vectors[: k - n_null, :]
            if not found.slant:
                vectors = vectors if in_use is None else vectors * in_use
            elif n_null < k:
                vectors = components.orthonormal_within(
                    spec, vectors, in_use, nearly=nearly
                )
            if not n_null:
                return vectors
            return components.with_null_rows(spec, vectors, k, in_use)
        is_null = spec.asarray(is_null) > 0 if n_null else None
        if is_null is not None and not found.slant:
            vectors = padded(
                spec, vectors if in_use is None else vectors * in_use, k, -2
            )
            last = is_null[..., k - n_null :]
            return components.with_null_rows(spec, vectors, k, in_use, last)
    if n_null:
        vectors = padded(spec, vectors, k, -2)
        vectors = components.with_null_directions(spec, vectors, is_null, n_null)
        # With few components, a random direction is nearly orthogonal to the others.
        nearly = nearly and in_use is None and 2 * k <= vectors.shape[-1]
    return components.orthonormal_within(spec, vectors, in_use, nearly=nearly)


def _well_resolved(found: Found, variances: NDArray) -> bool:
    """Say whether the directions that came from ZZᵀ are nearly orthogonal."""
    k = variances.shape[-1]
    least = _WELL_RESOLVED * padded(HOST, found.errors, k, -1)[..., :k]
    least = least + (_WELL_RESOLVED * found.slant) ** 2 * variances[..., :1]
    return bool(((variances > least) | (variances == 0)).all())


def _discarded(
    problem: Problem, solution: Solution, k: PerFit, rounding: NDArray
) -> Discarded:
    """Summarise the variances past the first k.

    `rounding` is the variance that rounding the input could give each leading component.
    """
    status, columns = solution.status, problem.columns
    rest = remainder(problem, solution, k)
    rest_rounding = per_fit(columns.input_rounding) - sum_between(rounding, 0, k)
    # Where it is only rounding error, the result is `Discarded()`.
    is_noise = 1.0 - (rest.variance > rest.error + abs(rest_rounding))
    variance = (1 - is_noise) * rest.variance
    gain = (1 - is_noise) / (variance + is_noise)
    shares = np.maximum(status.values, 0.0) * gain
    squares, cubes = sum_between(shares**2, k), sum_between(shares**3, k)
    if status.residual_sq_norm.size:
        # Assume that the variances not found are equal. `each` is the fraction of the
        # discarded variance that one of them has.
        mass = np.maximum(rest.not_found, 0.0) * gain
        sq_norm = np.maximum(status.residual_sq_norm, 0.0) * (columns.total * gain) ** 2
        each = per_fit(np.minimum(sq_norm / safe_divisor(HOST, mass), mass))
        squares, cubes = squares + mass * each, cubes + mass * each**2
    numbers = variance, squares + is_noise, cubes + is_noise
    variance, squares, cubes = (
        numbers if status.values.ndim > 1 else map(float, numbers)
    )
    return Discarded(variance=variance, squares=squares, cubes=cubes)
