"""Improve a rough fit of rows with missing values, by EM on their observed entries."""

import math
from dataclasses import fields, replace
from functools import partial

from ..._backends import HOST, Array, ArraySpec, NDArray
from ..._backends.sums import add_up
from ..._core import components, ppca
from ..._core.centring import Centring, split_mean
from ..._core.eigen import padded, safe_divisor, squared_svd
from ..._core.model import Discarded, Model
from ..._core.scaling import Scaling, columns_in_use
from ..._data import DataMatrix
from ..._data.filled import observed_blocks
from ..._errors import warn
from ..._options import Options
from ..steps.finalize import signed, unweighted_scale

np = HOST.xp

MOST_STEPS = 1000
# By the bits of the sums: the change at which EM stops unless `tol` says otherwise, and the
# least noise, as a share of the total variance, that keeps each row's system regular.
_DEFAULT_TOL, LEAST_NOISE = {32: 1e-4, 64: 1e-6}, {32: 1e-6, 64: 1e-13}
# The start has at least this share of noise, as EM is slow to raise it from none.
_LEAST_STARTING_NOISE = 1e-4
# EM converges to about float32's accuracy in any type, so its signs take those margins.
_SIGN_BITS = 32
_SUMS = [field.name for field in fields(ppca.ExpectedSums)]


def column_gains(scaling: Scaling, options: Options) -> NDArray:
    """Return what multiplies each column. Unlike in `inv_scale`, a constant one counts."""
    in_use: NDArray = np.sign(options.feature_roots(scaling.origin.shape[-1]))
    return in_use if scaling.scale is None else in_use / scaling.scale


def fit(data: DataMatrix, start: Model, scaling: Scaling, options: Options) -> Model:
    """Return the likeliest model, from a `start` that has the same `scaling`."""
    output, k, d = start.spec, start.k, start.dimension
    float64, gains = output.factorization, column_gains(scaling, options)
    q = min(k, d - 1)  # d - 1 factors and the noise span every covariance
    unit = math.sqrt(start.total) or 1.0  # a trace of 1 keeps every square in range
    loadings = float64.asarray(start.loadings)[:, :q] / unit
    noise = max(1 - float(float64.xp.sum(loadings**2)), _LEAST_STARTING_NOISE) / (d - q)
    factors = ppca.Factors(loadings=loadings, offset=float64.zeros(data.d), noise=noise)
    centring = Centring(shift=scaling.origin, inv_scale=gains / unit)
    factors, steps = _converged(data, output, centring, factors, options)

    in_use = columns_in_use(float64, options, data.d)
    values, vectors = _components(float64, factors, k, in_use)
    to_units = unit**2 * start.weight / (start.weight - options.ddof)
    variances = float64.xp.sum(factors.loadings**2, axis=1)
    variances = variances + factors.noise * float64.asarray(gains > 0)
    offset = (
        HOST.asarray(factors.offset) * unit / safe_divisor(HOST, gains) * (gains > 0)
    )
    mean, mean_lo = split_mean(output.bits, centring.shift, offset)
    rest, each = factors.noise * (d - k) * to_units, 1 / max(1, d - k)
    floor = 2 * LEAST_NOISE[output.accumulation.bits] * to_units
    return replace(
        start,
        components=output.copy(vectors),
        variances=output.copy(values * to_units),
        noise_floor=output.ones(k) * floor,
        mean=output.copy(mean),
        mean_lo=output.copy(mean_lo),
        scale=None if scaling.scale is None else output.copy(scaling.scale),
        feature_deviations=output.copy((variances * to_units) ** 0.5),
        totals=np.array([values.sum() * to_units + rest]),
        discarded=Discarded(variance=rest, squares=each, cubes=each**2),
        solver="em",
        unweighted_scale=unweighted_scale(output, scaling, options),
        n_iter=steps,
    )


def _components(
    float64: ArraySpec, factors: ppca.Factors, k: int, in_use: Array | None
) -> tuple[NDArray, Array]:
    """Return k variances of the factors' covariance, on the host, and their directions."""
    eigen = squared_svd(float64, factors.loadings.mT)
    q, vectors = eigen.values.shape[0], padded(float64, eigen.vectors, k, -2)
    if k > q:  # the last component is all noise
        is_null = float64.asarray(np.arange(k)) >= q
        vectors = components.with_null_directions(float64, vectors, is_null, k - q)
    vectors = components.orthonormal_within(float64, vectors, in_use)
    values = padded(HOST, HOST.asarray(eigen.values), k, -1) + factors.noise
    return values, signed(float64, vectors, values, HOST.zeros(k), _SIGN_BITS)


def _converged(
    data: DataMatrix,
    output: ArraySpec,
    centring: Centring,
    factors: ppca.Factors,
    options: Options,
) -> tuple[ppca.Factors, int]:
    bits, float64 = output.accumulation.bits, output.factorization
    xp, tol = float64.xp, options.tol or _DEFAULT_TOL[bits]
    for step in range(1, MOST_STEPS + 1):
        sums = _expected_sums(float64, data, centring, factors)
        loadings, offset, noise = ppca.maximised(float64, factors, sums, options.center)
        eigen, noise = (
            squared_svd(float64, loadings.mT),
            max(float(noise), LEAST_NOISE[bits]),
        )
        # How far the last covariance is from having these eigenpairs.
        residuals = (eigen.vectors @ factors.loadings) @ factors.loadings.mT
        residuals -= (eigen.values + noise - factors.noise)[:, None] * eigen.vectors
        lengths = xp.linalg.vector_norm(residuals, axis=1)
        change = float(xp.max(lengths / (eigen.values + noise)))
        loadings = eigen.vectors.mT * eigen.values**0.5
        factors = ppca.Factors(loadings=loadings, offset=offset, noise=noise)
        if change <= tol:
            return factors, step
    warn(
        f"EM has not converged in {MOST_STEPS:,} steps: the last still changed a component "
        f"by {change:.1e}. Lower n_components, or raise tol."
    )
    return factors, MOST_STEPS


def _expected_sums(
    float64: ArraySpec, data: DataMatrix, centring: Centring, factors: ppca.Factors
) -> ppca.ExpectedSums:
    totals = map(float64.asarray, data.total(partial(_of_piece, centring, factors)))
    return ppca.ExpectedSums(**dict(zip(_SUMS, totals, strict=True)))


def _of_piece(
    centring: Centring, factors: ppca.Factors, data: DataMatrix
) -> list[Array]:
    spec = data.spec.accumulation
    loadings, offset = spec.asarray(factors.loadings), spec.asarray(factors.offset)
    factors = replace(factors, loadings=loadings, offset=offset)
    # Each row has four matrices of its factors' moments at a time.
    blocks = observed_blocks(data, centring, 4 * (loadings.shape[1] + 1) ** 2)
    sums = (ppca.expected_sums(spec, factors, *block) for block in blocks)
    return add_up(spec, ([getattr(each, name) for name in _SUMS] for each in sums))
