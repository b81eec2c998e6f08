"""Climb the ladder with a batch that cannot be read again later.

A batch is multiplied again, by the next kernel, if the rounding error of the stream's
scatter matrix would exceed its *allowance*: the most that keeps the promise.

More rows only raise the eigenvalues of a scatter matrix. So an error that is small beside
the wanted eigenvalues now will stay small, and the eigenvalues need checking again only
when the error has doubled.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from .._backends import HOST, Array, ArraySpec, NDArray, noise
from .._core.accuracy import (
    ABSORPTION_ERROR,
    BIASED,
    DISCARDED_TOLERANCE,
    PRODUCT_ERROR,
    PROMISES,
    one_pass_error,
)
from .._core.centring import centring_on
from .._core.components import count_by_rule
from .._core.eigen import eigenpairs, orthonormal, safe_divisor
from .._data import DataMatrix
from .._options import Options
from .deflation import Directions
from .kernels import Bounded, Kernel
from .ladder import Ladder
from .merging import merged, with_covariance
from .moments import Moments, diagonal_of, relative_errors, unscaled
from .passes import in_eigenbasis, moments_by
from .scaling import Scaling, column_scaling, scaled_covariance, scaled_errors

np = HOST.xp

# The bounds on k eigenvalues come from a subspace of k + `_SPARE_DIMENSIONS` dimensions, if
# that is less than `_SUBSPACE_SHARE` times d.
_SPARE_DIMENSIONS, _SUBSPACE_SHARE = 8, 1 / 4
_SUBSPACE_SEED = 0x5EED_B0D
# With split products, up to this fraction of the directions may be null directions, which
# are multiplied in float64.
_NULL_SHARE = 1 / 32
# Products that have failed are tried again when the weight has grown by this factor.
_RETRY_GROWTH = 8
# From this many columns on, a pass for their variances costs little beside the products.
_WORTH_A_LOOK = 256
# With the column that sums the rows, this many directions fill a CPU's widest register.
_DEFLATED = 15


@dataclass(frozen=True, kw_only=True)
class NullDirections:
    """Directions of no variance, such as layer normalisation leaves. All on the host."""

    rows: NDArray  # (m, d), in the units of the data
    duals: NDArray  # (m, d): `rows @ duals.T` is the identity


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """The error that the last eigenvalue check allowed for one kind of products."""

    errors: NDArray | float = 0.0  # for each column, or for all
    null: NullDirections | None = None  # these directions must be multiplied in float64
    # Do not try these products again until the stream has this weight.
    retry_at: float = 0.0

    def faded(self, share: float) -> "Allowance":
        return replace(self, errors=self.errors * share, retry_at=self.retry_at * share)


def _rounding_errors(moments: Moments, scaling: Scaling) -> NDArray:
    """Return the most that rounding may have moved the scatter along each column."""
    if moments.errors is None:
        errors = HOST.asarray(scaling.variances * relative_errors(moments))
    else:
        errors = HOST.asarray(scaled_errors(moments, scaling))
    return cast(NDArray, errors * moments.weight)


def _own_units(scaling: Scaling) -> NDArray | float:
    """Return what undoes standardising, for an allowance that is kept.

    A column that grows lowers the standardised eigenvalues, so it must cause a new check.
    """
    if scaling.standard_deviations is None:
        return 1.0
    units: NDArray = HOST.asarray(scaling.standard_deviations**2 * scaling.varies)
    return units


def _has_faint_column(
    before: Moments | None, rows: DataMatrix, kernel: Kernel, options: Options
) -> bool:
    """Say whether the columns' variances alone rule out a kernel for all components.

    No column has less than the last variance. This pass costs little beside the products
    and the eigenvalues that it may save.
    """
    batch = unscaled(moments_by(kernel, rows, covariance=False))
    both = merged(before and diagonal_of(before), batch.to((before or batch).spec))
    variances = HOST.asarray(column_scaling(both, options, kernel.eps).variances)
    error = BIASED * PRODUCT_ERROR * kernel.eps * variances.max()
    least = variances[variances > 0].min(initial=math.inf)
    return bool(error * batch.weight / both.weight > PROMISES[32].tolerance * least)


def _for_plain_products(
    moments: Moments, scaling: Scaling, options: Options
) -> Allowance:
    """Return the allowance for float32 products, whether deflated or not."""
    if (wanted := _wanted(moments, scaling, options, 32)) is None:
        return Allowance()
    # Huge rows could absorb a share of the later variances: see `_solvers/absorption.py`.
    d = moments.d
    later = (1 - wanted.values[: min(wanted.count.item() - 1, d // 2)].sum()) / d
    bearable = max(wanted.tolerance / ABSORPTION_ERROR, 1 / moments.counts.nonzero)
    allowed = np.minimum(wanted.allowed(d), PRODUCT_ERROR * bearable * later)
    return Allowance(errors=allowed * wanted.total * moments.weight)


def _worth_deflating(
    moments: Moments, scaling: Scaling, allowed: Allowance
) -> Directions | None:
    """Return the leading directions, if float32 might do for what they leave."""
    matrix, gain = scaled_covariance(moments, scaling), scaling.inv_scale
    total = float(scaling.variances.sum()) or 1.0
    basis = _leading_subspace(HOST, matrix / total, 2 * _DEFLATED)
    ritz = eigenpairs(HOST, basis @ matrix @ basis.mT).leading(_DEFLATED)
    vectors = ritz.vectors @ basis
    left = (scaling.variances - ritz.values @ vectors**2).max() * moments.weight
    if not BIASED * PRODUCT_ERROR * HOST.single.eps * left <= allowed.errors / 2:
        return None
    vectors = vectors[::-1]
    return Directions(
        directions=vectors * (gain > 0) / safe_divisor(HOST, gain),
        duals=(vectors * gain).mT,
    )


def _for_precise_products(
    moments: Moments, scaling: Scaling, options: Options, bits: int, errors: NDArray
) -> Allowance:
    """Return the allowance for split or float64 products, which absorb no rows.

    If one bound for all columns is too tight for their rounding `errors`, allow each an
    error in proportion to its size.
    """
    if (wanted := _wanted(moments, scaling, options, bits)) is None:
        return Allowance()
    float64, d, unit = moments.spec, moments.d, wanted.total * moments.weight
    if errors.ndim > 1 or errors.max() <= wanted.allowed(d) * unit / 2:
        return Allowance(errors=wanted.allowed(d) * unit)

    # Let λ be the last wanted eigenvalue of S. By Weyl's inequality, an error within t
    # times S + λI changes each wanted eigenvalue by a fraction of at most 2t. To find t,
    # the columns are scaled to a variance of 1, and the term added to the diagonal is
    # capped at 1, as a larger one would not help.
    shares = HOST.asarray(float64.diagonal(wanted.matrix))
    sizes = safe_divisor(HOST, shares) ** 0.5
    lift = np.where(shares > 0, np.clip(wanted.last / sizes**2, 0, 1), 1.0)
    divisors = float64.asarray(sizes)
    matrix = wanted.matrix / divisors / divisors[:, None]
    eigen = eigenpairs(float64, matrix + float64.asarray(lift) * float64.eye(d))
    values, null = HOST.asarray(eigen.values), None
    count = int((values <= one_pass_error(d) * moments.eps).sum())
    if bits == 32 and 0 < count <= _NULL_SHARE * d:
        values, vectors = values[:-count], HOST.asarray(eigen.vectors[-count:, :])
        gain = HOST.asarray(scaling.inv_scale) / sizes
        duals = vectors * (gain > 0) / safe_divisor(HOST, gain)
        null = NullDirections(rows=vectors * gain, duals=duals)
    allowed = np.minimum(
        wanted.tolerance / 2 * values[-1], DISCARDED_TOLERANCE * wanted.rest
    )
    return Allowance(errors=allowed * shares * unit, null=null)


@dataclass(frozen=True, kw_only=True)
class _Wanted:
    """Lower bounds on the wanted variances, as fractions of the total variance.

    All but `values` and `matrix` have the shape (..., 1).
    """

    values: NDArray  # with zeros past the wanted ones
    count: NDArray
    last: NDArray
    rest: NDArray  # the sum of the others; infinite if there are none
    matrix: Array  # the covariance, over the total
    total: NDArray
    tolerance: float

    def allowed(self, d: int) -> Array:
        """Return the error that every one of d columns may have."""
        return np.minimum(
            self.tolerance * self.last, DISCARDED_TOLERANCE * self.rest / d
        )


def _wanted(
    moments: Moments, scaling: Scaling, options: Options, bits: int
) -> _Wanted | None:
    float64, variances = moments.spec, HOST.asarray(scaling.variances)
    varying, total = HOST.row_sum(variances > 0), HOST.row_sum(variances)
    if not varying.any():
        return None
    most = options.most_needed(int(varying.max()))
    unit = float64.asarray(safe_divisor(HOST, total)[..., None])
    matrix = scaled_covariance(moments, scaling) / unit
    values = HOST.asarray(_lower_bounds(float64, matrix, most))
    k = np.minimum(np.maximum(varying, 1), most)
    if options.by_share:
        k = np.minimum(k, count_by_rule(values, options.n_components, 1.0, moments.d))
    k, index = k + k % options.parts, np.arange(values.shape[-1])
    k = np.minimum(k, len(index))
    values = values * (index < k)
    return _Wanted(
        values=values,
        count=k,
        last=HOST.row_sum(values * (index == k - 1)),
        rest=np.where(k < varying, 1 - HOST.row_sum(values), math.inf),
        matrix=matrix,
        total=total,
        tolerance=PROMISES[bits].tolerance,
    )


def _lower_bounds(float64: ArraySpec, matrix: Array, k: int) -> Array:
    """Return at least k descending values, each at most the eigenvalue of its rank."""
    d, size = matrix.shape[-1], k + _SPARE_DIMENSIONS
    if size < _SUBSPACE_SHARE * d:
        basis = _leading_subspace(float64, matrix, size)
        matrix = basis @ matrix @ basis.mT
    return -float64.xp.sort(-float64.xp.linalg.eigvalsh(matrix))


def _leading_subspace(float64: ArraySpec, matrix: Array, size: int) -> Array:
    """Take two power steps, which are enough here and far quicker than converging."""
    basis = noise(float64, _SUBSPACE_SEED, slice(0, size), matrix.shape[-1]) @ matrix
    return orthonormal(float64, basis @ matrix)


@dataclass(frozen=True, kw_only=True)
class Margin:
    """The allowance for each kind of products that was checked, under these options."""

    options: Options | None
    allowances: dict[str, Allowance] = field(default_factory=dict)
    leading: Directions | None = None  # to deflate, if plain products are not allowed

    def with_allowance(self, kind: str, allowed: Allowance) -> "Margin":
        return replace(self, allowances=self.allowances | {kind: allowed})

    def faded(self, share: float) -> "Margin":
        faded = {kind: each.faded(share) for kind, each in self.allowances.items()}
        return replace(self, allowances=faded)


UNKNOWN_MARGIN = Margin(options=None)


def with_batch(
    before: Moments | None,
    rows: DataMatrix,
    kernels: Ladder,
    options: Options,
    margin: Margin,
    output: ArraySpec,
) -> tuple[Moments | None, Margin]:
    """Return the covariance with one more batch, by the first kernel that is allowed.

    Return None for it if not even float64 resolves the variances that `options` want.
    """
    margin = margin if margin.options == options else Margin(options=options)
    rough, bits = None, output.bits

    def including(batch: Moments, null: NullDirections | None = None) -> Moments:
        batch = unscaled(batch)
        batch = batch if null is None else _exact_along(null, rows, batch)
        return merged(before and with_covariance(before), batch.to(output.home))

    def rungs() -> Iterator[Kernel]:
        for kernel in kernels:
            yield kernel
            if margin.leading and Bounded.serves(kernel, rows.d):
                yield Bounded(products=kernel.products, leading=margin.leading)

    for kernel in rungs():
        if kernel.eps <= output.eps**2:  # it has digits to spare for any spectrum
            return including(moments_by(kernel, rows)), margin
        known = margin.allowances.get(kernel.name, Allowance())
        if kernel.eps > output.eps or (before and before.weight < known.retry_at):
            continue
        looks = options.needs_all and rows.d >= _WORTH_A_LOOK
        looks = looks and kernel.eps >= HOST.single.eps and not np.any(known.errors)
        if looks and _has_faint_column(before, rows, kernel, options):
            weight = rows.weights.counts.weight + (before.weight if before else 0)
            failed = replace(known, retry_at=_RETRY_GROWTH * weight)
            margin = margin.with_allowance(kernel.name, failed)
            continue
        rough = moments_by(kernel, rows)
        both = including(rough, known.null)
        scaling = column_scaling(both, options, output.eps)
        errors = _rounding_errors(both, scaling)
        units = _own_units(scaling)
        # The stream refuses variances that have overflowed.
        has_overflowed = not (np.isfinite(errors.sum()) and np.isfinite(units).all())
        if has_overflowed or (errors * units <= known.errors).all():
            return both, margin
        if kernel.eps < HOST.single.eps:
            allowed = _for_precise_products(both, scaling, options, bits, errors)
        else:
            allowed = _for_plain_products(both, scaling, options)
        is_allowed = (errors <= allowed.errors / 2).all()
        can_deflate = Bounded.serves(kernel, rows.d) and both.spec is HOST
        if isinstance(kernel, Bounded) or (can_deflate and not is_allowed):
            margin = replace(margin, leading=_worth_deflating(both, scaling, allowed))
        if is_allowed:
            both = including(rough, allowed.null) if allowed.null else both
            allowed = replace(allowed, errors=allowed.errors * units)
            return both, margin.with_allowance(kernel.name, allowed)
        failed = replace(known, retry_at=_RETRY_GROWTH * both.weight)
        margin = margin.with_allowance(kernel.name, failed)
    has_float64 = rows.spec.accumulation.bits == 64
    return None if has_float64 else including(in_eigenbasis(rows, rough)), margin


def _exact_along(null: NullDirections, data: DataMatrix, batch: Moments) -> Moments:
    """Replace the covariance's products with a few directions by float64 ones."""
    float64 = batch.spec
    rows, duals = float64.asarray(null.rows), float64.asarray(null.duals)
    z = data.replace(
        spec=float64, centring=centring_on(float64, batch.origin, batch.offset)
    )
    image = sum((rows @ block.mT) @ block for block in map(z.block, z.spans()))
    missed = image / data.weights.mass - rows @ batch.covariance
    half = duals.mT @ (missed - (missed @ rows.mT) @ duals / 2)
    return replace(batch, covariance=batch.covariance + half + half.mT)
