"""The derivatives of a fit: a rule that is attached to its results.

The fit runs as usual, on detached data. The rule takes its results as constants, and adds
terms that equal zero but have the right derivatives. It runs only when a derivative is
asked for, unless torch is tracing or in forward mode.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

from .._backends import Array, ArraySpec, memory, spec_of
from .._core import affine, pairs, perturbation
from .._core.accuracy import PROMISES, SVD_ERROR, eigenpairs_of_rows
from .._core.affine import times
from .._core.centring import centre
from .._core.eigen import Eigen, safe_divisor
from .._core.perturbation import Change, zero_with_derivatives
from .._model.axes import Axes, Fitted
from .._model.maps import largest_variance, maps
from .._moments.scaling import columns_in_use
from .._options import Options, Whitening

# The results that depend on the data, and those that the rule needs.
_CHANGING = (
    "components", "variances", "ratios", "mean", "scale", "basis", "coupling", "scores",
)  # fmt: skip
_CONSTANT = (
    "components", "variances", "noise_floor", "mean", "mean_lo", "scale", "spans_rows",
)  # fmt: skip
# Float32 rows give a gradient to about 1e-5, if the kept variances span less than this.
_SHALLOW = 1e4
# Its terms then stay in range too, if the first variance and the scales are this near to 1.
_MODERATE = 1e10
# Two variances are far apart if they differ by this fraction of their sum.
_FAR = 0.1
AxesT = TypeVar("AxesT", bound=Axes)


def with_derivatives(
    axes: AxesT,
    x: Array,
    w: Array | None,
    options: Options,
    whitening: Whitening,
    refusal: str | None = None,
) -> AxesT:
    """Return the fit of rows `x` and weights `w` as a function of both.

    With a `refusal`, asking for a derivative raises that.
    """
    spec, arrays = axes.spec, axes.arrays()
    if whitening.kind == "zca" and "scores" not in arrays:
        arrays["basis"] = spec.copy(axes.components)
        arrays["coupling"] = spec.zeros(*axes.stack, axes.k, axes.k)
    changing = [name for name in _CHANGING if name in arrays]
    constant = [name for name in _CONSTANT if name in arrays]

    def rule(order: int, constants: list[Array], inputs: list[Array]) -> list[Array]:
        if refusal:
            raise ValueError(refusal)
        fixed = Axes(**dict(zip(constant, constants, strict=True)))
        x, w = (*inputs, None)[:2]
        with fixed.spec.exact():
            spec = _spec_of_rows(fixed, options, w is not None, order)
            live = _differentiable(spec, fixed, x, w, options, whitening, order)
            arrays = live.arrays()
            if "scores" in changing:
                steps = maps(fixed.spec.accumulation, live, whitening, "forward")
                steps = affine.absorbed(steps)
                steps = [step.converted(spec.asarray) for step in steps]
                arrays["scores"] = affine.apply(spec, steps, x)
        return [arrays[name] for name in changing]

    results = spec.with_derivatives(
        rule,
        [arrays[name] for name in changing],
        [arrays[name] for name in constant],
        [x] if w is None else [x, w],
    )
    return axes.with_arrays(dict(zip(changing, results, strict=True)), is_live=True)


@dataclass(frozen=True, kw_only=True)
class Decomposed:
    """All eigenpairs of a covariance, without gradients. Values are divided by `unit`."""

    eigen: Eigen
    errors: Array
    noise_floor: Array  # of the kept ones
    unit: Array

    @property
    def k(self) -> int:
        return int(self.noise_floor.shape[-1])


@dataclass(frozen=True, kw_only=True)
class _Rows:
    """The rows as the fit has scaled them, and its centre and scale, all as functions."""

    z: Array  # `z.mT @ z` is the covariance over its `unit`
    has_weight: Array  # (..., n, 1): 1 for each row that counts
    mean: Array
    scale: Array | None


def _spec_of_rows(
    fixed: Axes, options: Options, is_weighted: bool, order: int
) -> ArraySpec:
    """Return the type for arrays as large as the input: the results', if that will do."""
    own, widest, xp = fixed.spec, fixed.spec.accumulation, fixed.spec.xp
    # A tracer, which cannot be read, has the second order. Weights may have any size.
    if order > 1 or own is widest or is_weighted:
        return widest
    first, last = fixed.variances[..., :1], fixed.variances[..., -1:]
    # The derivative of a scale multiplies rounding error by a variance, and not its root.
    span = _SHALLOW**0.5 if options.standardize else _SHALLOW
    sizes = first if fixed.scale is None else xp.concat([first, fixed.scale], axis=-1)
    is_safe = (last * span > first) & (sizes < _MODERATE) & (sizes > 1 / _MODERATE)
    return own.for_products() if xp.all(is_safe) else widest


def _differentiable(
    large: ArraySpec,
    fixed: Axes,
    x: Array,
    w: Array | None,
    options: Options,
    whitening: Whitening,
    order: int,
) -> Fitted:
    spec = fixed.spec.accumulation
    if not spec.is_traced(x):
        remedy = "Gradients hold the whole input, twice. Pass fewer rows."
        memory.require_result(large, x.shape, remedy, copies=2 * options.parts)
    # With a first variance of 1, squares and eigengaps stay in range whatever the units.
    unit = safe_divisor(spec, spec.asarray(fixed.variances)[..., :1])
    rows = _rows(large, fixed, x, w, options, unit)
    found = _decomposed(spec, fixed, spec.detach(rows.z), unit)
    change = perturbation.change_in(large, rows.z, order)
    axes = following(spec, found, change)
    components = axes.components
    if options.is_complex:
        components = _with_fixed_phases(spec, components)
    basis = coupling = None
    if whitening.kind == "zca":
        basis, coupling = _span(spec, rows, found, change, whitening, fixed.spans_rows)
    if (in_use := columns_in_use(spec, options, fixed.d)) is not None:
        # `DROPPED` would magnify the least rounding error in a column of no weight.
        components = components * in_use
        basis = None if basis is None else basis * in_use
    flat = spec.xp.reshape(rows.z, (*fixed.stack, 1, -1))
    trace = safe_divisor(spec, spec.asarray(flat @ flat.mT)[..., 0])
    return Fitted(
        components=components,
        variances=axes.variances,
        ratios=axes.variances / unit / trace,
        noise_floor=fixed.noise_floor,
        mean=rows.mean,
        mean_lo=fixed.mean_lo,
        scale=rows.scale,
        spans_rows=fixed.spans_rows,
        basis=basis,
        coupling=coupling,
    )


def _rows(
    spec: ArraySpec,
    fixed: Axes,
    x: Array,
    w: Array | None,
    options: Options,
    unit: Array,
) -> _Rows:
    """Apply the fit's own centring and scale, and then how both change with the data."""
    xp, by, (n, d) = spec.xp, fixed.centring(spec), x.shape[-2:]
    w = spec.ones(n) if (is_plain := w is None) else spec.asarray(w)
    has_weight, weight = spec.asarray(w > 0)[..., None], spec.row_sum(w)
    if not is_plain:  # a row of no weight may hold NaN
        x = xp.where(has_weight > 0, spec.asarray(x), by.shift[..., None, :])
    z = centre(spec, x, by)
    drift = times(w / weight, z)
    centred = z - drift[..., None, :] if options.center or options.standardize else z
    roots = xp.sqrt(safe_divisor(spec, w) / (weight - options.ddof))[..., None]
    roots = roots * has_weight
    gains, scale = columns_in_use(spec, options, d), fixed.scale
    step = zero_with_derivatives(spec, drift)
    if scale is not None:
        scale = spec.asarray(scale)
        step = step * scale
    if options.standardize:
        squares = times(roots[..., 0] ** 2, centred * centred)
        squares = pairs.pair_sums(spec, squares) if options.is_complex else squares
        # A column that varies has its feature weight as its variance, and others none.
        weights = spec.asarray(options.feature_roots(d) ** 2)
        varies = (squares > weights / 2) & (weights > 0)
        squares = xp.where(varies, squares, 1.0)
        growth = xp.sqrt(squares / spec.detach(squares))
        gains, scale = spec.asarray(varies) / growth, scale * growth
    if not options.center:  # only a constant column that is standardised has a mean
        step = xp.where(by.shift != 0, step, 0.0)
    row_factors = roots * spec.asarray(unit**-0.5)[..., None]
    z = (centred if options.center else z) * row_factors
    z = z if gains is None else z * gains[..., None, :]
    if options.is_complex:
        z = pairs.with_rotations(spec, z)
        has_weight = pairs.twice(spec, has_weight.mT).mT
    return _Rows(z=z, has_weight=has_weight, mean=by.shift + step, scale=scale)


def _decomposed(spec: ArraySpec, fixed: Axes, z: Array, unit: Array) -> Decomposed:
    """Add the discarded eigenpairs, as a kept one's derivative depends on them all.

    They come from what the kept components leave of the rows. So the derivatives are those
    of the components that were returned, however the solver has settled a tie.
    """
    xp, own = spec.xp, fixed.spec
    v, values = spec.asarray(fixed.components), spec.asarray(fixed.variances) / unit
    v = 1.5 * v - 0.5 * (v @ v.mT) @ v  # a Newton step restores the digits of float64
    if own.bits < spec_of(z).bits:
        v = _unmixed(spec, z, v, values)
    floor = spec.asarray(fixed.noise_floor) / unit
    # The floor also holds the input's own rounding, which does not blur a tie.
    errors = xp.minimum(floor, PROMISES[own.bits].tolerance / 2 * values)
    if (count := min(z.shape[-2:]) - fixed.k) > 0:
        large = spec_of(z)
        narrow = large.asarray(v)
        rest, rest_errors = eigenpairs_of_rows(
            large, large.addmm(z @ narrow.mT, -narrow, z)
        )
        rest, rest_errors = rest.leading(count), spec.asarray(rest_errors[..., :count])
        rest_errors = rest_errors + (SVD_ERROR * own.eps) ** 2
        later = xp.minimum(spec.asarray(rest.values), values[..., -1:])
        is_real = later > rest_errors
        values = xp.concat([values, xp.where(is_real, later, 0.0)], axis=-1)
        v = xp.concat(
            [v, xp.where(is_real[..., None], spec.asarray(rest.vectors), 0.0)], axis=-2
        )
        errors = xp.concat([errors, rest_errors], axis=-1)
    eigen = Eigen(values=values, vectors=v)
    return Decomposed(eigen=eigen, errors=errors, noise_floor=floor, unit=unit)


def _unmixed(spec: ArraySpec, z: Array, v: Array, values: Array) -> Array:
    """Take out of each component what rounding it to float32 has mixed in of far others."""
    scores, own, others = z @ v.mT, values[..., None], values[..., None, :]
    is_far = spec.xp.abs(own - others) > _FAR * (own + others)
    return v + spec.xp.where(is_far, scores.mT @ scores / (own - others), 0.0) @ v


def _with_fixed_phases(spec: ArraySpec, components: Array) -> Array:
    """Keep each component's largest entry real as the data changes.

    `following` alone would keep each complex component's phase fixed.
    """
    xp, rows = spec.xp, components[..., ::2, :]
    real, imaginary = rows[..., ::2], rows[..., 1::2]
    is_largest = spec.detach(real) == spec.row_max(spec.detach(real))
    angle = xp.atan2(*(spec.first_where(x, is_largest) for x in (imaginary, real)))
    angle = zero_with_derivatives(spec, angle)
    rows = rows * xp.cos(angle) - pairs.rotated(spec, rows) * xp.sin(angle)
    return pairs.with_rotations(spec, rows)


def following(spec: ArraySpec, found: Decomposed, change: Change) -> Axes:
    """Return the kept axes, about the origin, as functions of the changing covariance."""
    tied = perturbation.ties(spec, found.eigen.values, found.errors, found.k)
    vectors, coupling = perturbation.follow(spec, change, found.eigen, tied)
    values = found.eigen.values[..., : found.k] + spec.xp.linalg.diagonal(coupling)
    return about_origin(spec, found, Eigen(values=values, vectors=vectors))


def about_origin(spec: ArraySpec, found: Decomposed, kept: Eigen) -> Axes:
    origin = spec.zeros(kept.vectors.shape[-1])
    return Axes(
        components=kept.vectors,
        variances=kept.values * found.unit,
        noise_floor=found.noise_floor * found.unit,
        mean=origin,
        mean_lo=origin,
    )


def zca_span(
    spec: ArraySpec,
    found: Decomposed,
    change: Change,
    whiten_eps: float,
    left_out: Array | None = None,
) -> tuple[Array, Array]:
    """Return `Axes.basis` and `Axes.coupling`. Components `left_out` get rows of zeros."""
    xp, eigen, k = spec.xp, found.eigen, found.k
    kept, eps = eigen.leading(k), whiten_eps / found.unit
    if k == eigen.vectors.shape[-1] and whiten_eps:  # the subspace is the whole space
        basis, coupling = kept.vectors, change.times(kept.vectors) @ kept.vectors.mT
    else:
        tied = perturbation.ties(spec, eigen.values, found.errors, k)
        inside, beyond = kept.values + eps > found.noise_floor, tied[..., 0, k:]
        if left_out is not None:
            inside = inside & ~left_out
            zeroed = xp.concat([left_out, xp.zeros_like(beyond)], axis=-1)[..., None]
            eigen = replace(eigen, vectors=xp.where(zeroed, 0.0, eigen.vectors))
        inside = xp.concat([inside, xp.zeros_like(beyond)], axis=-1)
        together = tied | (inside[..., :k, None] & inside[..., None, :])
        basis, coupling = perturbation.follow(spec, change, eigen, together)
    return basis, coupling / largest_variance(spec, kept.values, eps)[..., None]


def _span(
    spec: ArraySpec,
    rows: _Rows,
    found: Decomposed,
    change: Change,
    whitening: Whitening,
    spans_rows: Array | None,
) -> tuple[Array, Array]:
    """Return `zca_span`, also for a ZCA that whitens the directions outside the span.

    Null components then have no part in the result, and their rows are free to carry the
    variance that a change in the data adds outside the span.
    """
    if spans_rows is None or not whitening.eps:
        return zca_span(spec, found, change, whitening.eps)
    is_null = (found.eigen.values[..., : found.k] == 0) & (spans_rows > 0)
    basis, coupling = zca_span(spec, found, change, whitening.eps, is_null)
    z, has_weight = spec.asarray(rows.z), spec.asarray(rows.has_weight)
    rest = perturbation.remainder_rows(spec, z, basis, is_null, has_weight)
    rest = rest * spec.xp.sqrt(found.unit / whitening.eps)[..., None]
    return spec.xp.where(is_null[..., None], rest, basis), coupling
