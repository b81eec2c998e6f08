"""Improve a rough fit of rows with gaps, by EM on their observed entries."""

import math
from dataclasses import replace
from functools import partial

from .._backends import HOST, Array, ArraySpec
from .._backends.sums import add_up
from .._core import ppca, spectrum
from .._core.model import Model
from .._core.pca import Centring
from .._core.scaling import DROPPED, split
from .._data import DataMatrix
from .._data.filled import observed_blocks
from .._errors import warn
from .._options import Options

MOST_STEPS = 1000

np = HOST.xp


def fit(
    data: DataMatrix, start: Model, means: Array, deviations: Array, options: Options
) -> Model:
    """Return the likeliest model, from a `start` of the columns in the same units."""
    output, k, d = start.spec, start.k, start.dimension
    wide, roots = output.factorization, options.roots(data.d)
    q = min(k, d - 1)  # d - 1 factors and the noise span every covariance
    unit = math.sqrt(start.total) or 1.0  # a trace of 1 keeps every square in range
    loadings = wide.asarray(start.loadings)[:, :q] / unit
    noise = max(1 - float(wide.xp.sum(loadings**2)), 1e-4) / (d - q)
    by = ppca.Factors(loadings, wide.zeros(data.d), noise)
    centring = Centring(means * options.center, None, roots / deviations / unit)
    by, steps = _converged(data, output, centring, by, options)

    live = wide.asarray(roots > 0)
    values, vectors = _axes(wide, by, k, live)
    growth = unit**2 * start.weight / (start.weight - options.ddof)
    spreads = wide.xp.sum(by.loadings**2, axis=1) + by.noise * live
    scale = np.where(roots > 0, deviations / spectrum.nonzero(HOST, roots), DROPPED)
    offset = HOST.asarray(by.offset) * unit * scale * (roots > 0)
    mean, mean_lo = split(output.bits, centring.shift, offset)
    rest, weighted = by.noise * (d - k) * growth, options.feature_weight is not None
    deviations = deviations if options.standardize else deviations[:0]
    return replace(
        start,
        components=output.copy(vectors),
        variances=output.copy(values * growth),
        noise_floor=output.ones(k) * (2 * least_noise(output.accumulation) * growth),
        mean=output.copy(mean),
        mean_lo=output.copy(mean_lo),
        scale=output.copy(scale) if options.standardize or weighted else None,
        feature_deviations=output.copy((spreads * growth) ** 0.5),
        total=float(values.sum() * growth + rest),
        residual_variance=rest,
        residual_squares=1 / max(1, d - k),
        residual_cubes=1 / max(1, d - k) ** 2,
        solver="em",
        deviations=output.copy(deviations) if weighted else None,
        n_iter=steps,
    )


def least_noise(spec: ArraySpec) -> float:
    """Return the share of the total variance that keeps each row's system regular."""
    return 1e-13 if spec.bits == 64 else 1e-6


def _axes(
    wide: ArraySpec, by: ppca.Factors, k: int, live: Array
) -> tuple[Array, Array]:
    """Return k variances of the factors' covariance, on the host, and their directions."""
    values, vectors = spectrum.squared_svd(wide, by.loadings.mT)
    q, d = vectors.shape
    if k > q:
        vectors = wide.xp.concat([vectors, wide.zeros(1, d)])
        vectors = spectrum.filled(wide, vectors, wide.asarray(np.arange(k)) == q, 1)
    vectors = spectrum.orthonormal(wide, vectors * live, nearly=False) * live
    values = np.r_[HOST.asarray(values), [0.0] * (k - q)] + by.noise
    gaps = spectrum.nearest_gaps(HOST, values, k)
    near = wide.asarray(1 - spectrum.tie_margins(HOST, values, gaps, 32))
    return values, spectrum.signed(wide, vectors, near)


def _converged(
    data: DataMatrix,
    output: ArraySpec,
    rows: Centring,
    by: ppca.Factors,
    asked: Options,
) -> tuple[ppca.Factors, int]:
    spec, wide = output.accumulation, output.factorization
    xp, tol = wide.xp, asked.tol or (1e-6 if spec.bits == 64 else 1e-4)
    for step in range(1, MOST_STEPS + 1):
        sums = list(map(wide.asarray, data.total(partial(_expected, rows, by))))
        loadings, offset, noise = ppca.maximised(wide, by, sums, asked.center)
        values, vectors = spectrum.squared_svd(wide, loadings.mT)
        noise = max(float(noise), least_noise(spec))
        # How far the last covariance is from having these eigenpairs.
        pull = (vectors @ by.loadings) @ by.loadings.mT
        pull -= (values + noise - by.noise)[:, None] * vectors
        change = float(xp.max(xp.linalg.vector_norm(pull, axis=1) / (values + noise)))
        by = ppca.Factors(vectors.mT * values**0.5, offset, noise)
        if change <= tol:
            return by, step
    warn(
        f"EM has not converged in {MOST_STEPS:,} steps: the last still changed a component "
        f"by {change:.1e}. Lower n_components, or raise tol."
    )
    return by, MOST_STEPS


def _expected(centring: Centring, by: ppca.Factors, data: DataMatrix) -> list[Array]:
    spec = data.spec.accumulation
    by = ppca.Factors(spec.asarray(by.loadings), spec.asarray(by.offset), by.noise)
    blocks = observed_blocks(data, centring, 4 * (by.loadings.shape[1] + 1) ** 2)
    return add_up(spec, (ppca.expected_sums(spec, by, *block) for block in blocks))
