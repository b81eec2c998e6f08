"""Step 5: turn a solver's eigenpairs into a `Model`, the same way for every solver.

The variances are few, so the decisions about them are made on the host.
"""

from dataclasses import dataclass

from ..._backends import HOST, Array, ArraySpec, NDArray, highest, lowest
from ..._core import components, pairs
from ..._core.accuracy import variance_along
from ..._core.centring import split_mean
from ..._core.components import SignMargins
from ..._core.eigen import padded
from ..._core.model import Discarded, HostSpectrum, Model
from ..._core.scaling import Scaling, columns_in_use, noise_peak
from ..._options import Names, Options
from ..._solvers import Problem
from .n_components import kept_count
from .ranges import check_variances
from .solve import Solution, remainder

np = HOST.xp

# If a variance exceeds its rounding error by this factor, its direction is accurate enough
# to be orthonormalised by Cholesky, which is quicker than QR.
_WELL_RESOLVED = 1e3


@dataclass(frozen=True, kw_only=True)
class Fit:
    model: Model
    # The error of each variance that the solver found; there may be fewer than k.
    errors: NDArray
    rank: NDArray  # no more variances than this can differ from zero


def finalize(
    problem: Problem, solution: Solution, names: Names | None, spec: ArraySpec
) -> Fit:
    moments, scaling, status = problem.moments, problem.scaling, solution.status
    float64, options, peak = moments.spec, problem.options, noise_peak(moments)

    # Weights can ask for more components than there are rows, hence the padding.
    found = problem.count(status.values)
    wanted, errors = problem.shape.k or found, status.errors[..., :found]
    values = status.values
    if not _none_is_null(values, errors, problem.rank, wanted):
        values = components.without_null_variances(HOST, values, errors, problem.rank)
        values = padded(HOST, values, wanted, -1)
    rounding = status.input_rounding[..., :found]
    floor = padded(HOST, errors + peak * rounding, wanted, -1)

    k, thresholds = kept_count(problem, values[..., :wanted], floor)
    kept = HostSpectrum(variances=values[..., :k], noise_floor=floor[..., :k])
    vectors = solution.spectrum.vectors[..., : min(k, found), :]
    in_use = columns_in_use(float64, options, moments.d)
    if solution.spectrum.transposed or lowest(kept.variances[..., -1]) == 0:
        vectors = _orthonormal_components(
            problem, solution, vectors, kept.variances, in_use
        )
        # Before orthonormalising, the vectors had spurious entries in large columns, which
        # inflated their rounding estimate. So estimate it again.
        rounding = HOST.asarray(variance_along(vectors, problem.input_rounding))
        floor = padded(HOST, errors, k, -1)[..., :k] + peak * rounding
        kept = HostSpectrum(variances=kept.variances, noise_floor=floor)
    elif in_use is not None:
        vectors = vectors * in_use
    if options.is_complex:
        vectors, kept = _in_pairs(float64, vectors, values, kept, problem.output.bits)
    else:
        vectors = signed(
            float64, vectors, values, kept.noise_floor, problem.output.bits
        )
    check_variances(spec, kept)

    mean, mean_lo = split_mean(spec.bits, scaling.origin, scaling.offset)
    model = Model(
        components=spec.copy(vectors),
        variances=spec.copy(kept.variances),
        noise_floor=spec.copy(np.minimum(kept.noise_floor, spec.huge)),
        mean=spec.copy(mean),
        mean_lo=spec.copy(mean_lo),
        scale=None if scaling.scale is None else spec.copy(scaling.scale),
        feature_deviations=spec.copy(float64.xp.sqrt(scaling.variances)),
        totals=problem.columns.total,
        discarded=_discarded(problem, solution, k, rounding),
        weight=moments.weight,
        ddof=options.ddof,
        solver="sketch" if moments.sketch and moments.sketch.size else solution.solver,
        names=names,
        unweighted_scale=unweighted_scale(spec, scaling, options),
        n_dropped=moments.d - options.dimension(moments.d),
        input_rounding=_coarse_rounding(problem, rounding[..., :k]),
        thresholds=None if thresholds is None else spec.copy(thresholds[:k]),
        first_discarded=_first_discarded(spec, values, thresholds, k),
        is_complex=options.is_complex,
    )
    model.cache[HostSpectrum] = kept  # saves one transfer from the device later
    return Fit(model=model, errors=errors, rank=problem.rank)


def signed(
    float64: ArraySpec, vectors: Array, values: NDArray, noise: NDArray, bits: int
) -> Array:
    """Apply the sign rule. `values` and their floors, `noise`, are on the host."""
    if float64 is HOST:
        # The tie margins matter only if a row's maximum and minimum nearly cancel.
        lead = HOST.row_max(vectors) + HOST.row_min(vectors)
        clear = abs(lead) > components.widest_margin(bits)
        if clear.all():
            return vectors * np.sign(lead)
        if vectors.ndim > 2 and (close := ~clear.all(axis=(1, 2))).mean() < 1 / 2:
            others = signed(HOST, vectors[close], values[close], noise[close], bits)
            vectors = vectors * np.sign(lead)
            vectors[close] = others
            return vectors
    margins = components.sign_margins(HOST, values, noise, bits)
    if margins.if_odd is None or not (margins.if_odd > margins.usual).any():
        margins = SignMargins(usual=float64.asarray(margins.usual))
    else:
        # Send both margins to the device in one transfer.
        both = float64.asarray(np.array([margins.usual, margins.if_odd]))
        margins = SignMargins(usual=both[0, ...], if_odd=both[1, ...])
    return components.with_signs(float64, vectors, margins)


def _in_pairs(
    float64: ArraySpec, vectors: Array, values: NDArray, kept: HostSpectrum, bits: int
) -> tuple[Array, HostSpectrum]:
    """Give the two real parts of each complex component one variance, and fix its phase."""
    floor = np.maximum(kept.noise_floor[..., ::2], kept.noise_floor[..., 1::2])
    margins = components.sign_margins(HOST, values[..., 1::2], floor, bits)
    margins = SignMargins(
        usual=float64.asarray(margins.usual),
        if_odd=None if margins.if_odd is None else float64.asarray(margins.if_odd),
    )
    variances, floor = (
        pairs.twice(HOST, x) for x in (kept.variances[..., 1::2], floor)
    )
    kept = HostSpectrum(variances=variances, noise_floor=floor)
    return components.in_pairs(float64, vectors, margins), kept


def unweighted_scale(
    spec: ArraySpec, scaling: Scaling, options: Options
) -> Array | None:
    """Return the scale before feature weights.

    It is None if there are no feature weights, and empty if there is no other scale.
    """
    if options.feature_weight is None:
        return None
    deviations = scaling.standard_deviations
    return spec.zeros(0) if deviations is None else spec.copy(deviations)


def _coarse_rounding(problem: Problem, along_kept: NDArray) -> float:
    """Return `Model.input_rounding`."""
    if problem.moments.precision.of_mean <= problem.output.eps:
        return 0.0
    outside = problem.columns.input_rounding - HOST.row_sum(along_kept)
    # It stays above 0, as 0 would say that the input's type is not narrow.
    return max(highest(outside), HOST.tiny)


def _none_is_null(values: NDArray, errors: NDArray, rank: NDArray, wanted: int) -> bool:
    """Say quickly whether a single matrix has no null component among those wanted."""
    if values.ndim > 1 or min(len(errors), rank.item()) < wanted:
        return False
    return bool(values[wanted - 1] > errors[-1])


def _orthonormal_components(
    problem: Problem,
    solution: Solution,
    vectors: Array,
    variances: NDArray,
    in_use: Array | None,
) -> Array:
    """Give null components their directions, and make all orthonormal."""
    float64, is_null, k = problem.moments.spec, variances == 0, variances.shape[-1]
    n_null = int(highest(HOST.row_sum(is_null)))
    already = not solution.spectrum.transposed
    nearly = already or _well_resolved(problem, solution, variances)
    if vectors.ndim == 2:
        vectors = vectors[: k - n_null, :]
        if already:
            vectors = vectors if in_use is None else vectors * in_use
        elif n_null < k:
            vectors = components.orthonormal_within(
                float64, vectors, in_use, nearly=nearly
            )
        return (
            components.with_null_rows(float64, vectors, k, in_use)
            if n_null
            else vectors
        )
    if n_null:
        vectors, mask = padded(float64, vectors, k, -2), float64.asarray(is_null) > 0
        vectors = components.with_null_directions(float64, vectors, mask, n_null)
    # With few components, a random direction is nearly orthogonal to the others.
    few = not n_null or 2 * k <= problem.options.dimension(problem.shape.d)
    return components.orthonormal_within(
        float64, vectors, in_use, nearly=few and nearly
    )


def _well_resolved(problem: Problem, solution: Solution, variances: NDArray) -> bool:
    """Say whether the directions that came from ZZᵀ are nearly orthogonal."""
    k = variances.shape[-1]
    least = _WELL_RESOLVED * padded(HOST, solution.status.errors, k, -1)[..., :k]
    least = least + (_WELL_RESOLVED * problem.z.spec.eps) ** 2 * variances[..., :1]
    return bool(((variances > least) | (variances == 0)).all())


def _first_discarded(
    spec: ArraySpec, values: NDArray, thresholds: NDArray | None, k: int
) -> Array | None:
    """Return the variances past the first k that have thresholds, and those thresholds."""
    if thresholds is None or len(thresholds) == k:
        return None
    return spec.copy(np.stack([values[k : len(thresholds)], thresholds[k:]]))


def _discarded(
    problem: Problem, solution: Solution, k: int, rounding: NDArray
) -> Discarded:
    """Summarise the variances past the first k.

    `rounding` is the variance that rounding the input could give each leading component.
    """
    status = solution.status
    if status.values.ndim > 1:
        return Discarded()
    rest, total = remainder(problem, solution, k), problem.columns.total.item()
    rest_rounding = problem.columns.input_rounding.item() - sum(rounding[:k].tolist())
    if rest.variance <= rest.error + abs(rest_rounding):
        return Discarded()
    shares = np.maximum(status.values[k:], 0.0) / rest.variance
    squares, cubes = float(shares @ shares), float(shares**2 @ shares)
    if rest.not_found > 0:
        # Assume that the variances not found are equal. `each` is the fraction of the
        # discarded variance that one of them has.
        sq_norm = max(0.0, status.residual_sq_norm.item())
        mass = rest.not_found / rest.variance
        each = min(sq_norm * total / rest.variance * total / rest.not_found, mass)
        squares, cubes = squares + mass * each, cubes + mass * each**2
    return Discarded(variance=rest.variance, squares=squares, cubes=cubes)
