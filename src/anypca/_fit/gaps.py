"""Fit rows with gaps, by EM on their observed entries."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .._backends import HOST, Array, ArraySpec, memory
from .._backends.sums import add_up
from .._core import ppca
from .._core.model import Model
from .._core.pca import Centring, centre
from .._core.scaling import DROPPED, split
from .._core.spectrum import (
    filled,
    nonzero,
    orthonormal,
    signed,
    squared_svd,
    tie_margins,
)
from .._data import DataMatrix
from .._data.blocks import cut
from .._data.filled import Filled, with_values
from .._errors import GapsError, warn
from .._options import Options

MOST_STEPS = 1000
_BLOCK_ENTRIES = {True: 2**18, False: 2**24}  # on the host, and on a device

# Adds up a function's arrays over all pieces of the data.
Total = Callable[[Callable[[DataMatrix], list[Array]]], list[Array]]
# Fits the data, with each piece first passed through a function if one is given.
Fit = Callable[[Options, Callable[[DataMatrix], DataMatrix] | None], Model]


def fit(exact: Fit, total: Total, options: Options, output: ArraySpec) -> Model:
    """Return the exact fit if no more than whole columns are missing, or else EM's."""
    try:
        return exact(options, None)
    except GapsError:
        pass
    wide = output.factorization
    means, variances, counts, missing = _columns(total, wide)
    absent, weight = counts == 0, float((counts + missing).max())
    if absent.all():
        raise ValueError(
            "X has no observed value at all. Check its mask or fill value."
        )
    given = (
        HOST.ones(1)
        if options.feature_weight is None
        else HOST.xp.array(options.feature_weight)
    )
    if absent.any():
        options = options._replace(feature_weight=tuple((given * ~absent).tolist()))
    rough = partial(_filled_with, means)
    if not missing[~absent].any():
        model = exact(options, rough)
    else:
        model = _by_em(exact, total, options, output, (means, variances, weight))
    return replace(model, absent=output.copy(absent * 1.0)) if absent.any() else model


def _by_em(
    exact: Fit, total: Total, options: Options, output: ArraySpec, columns: Any
) -> Model:
    (means, variances, weight), spec = columns, output.accumulation
    asked, wide, np = options.n_components, output.factorization, HOST.xp
    roots = np.sqrt(options.feature_weight or HOST.ones(len(means)))
    d = int((roots > 0).sum())
    if not isinstance(asked, int | None) or (asked or d) > weight - 2 or d < 2:
        raise ValueError(
            f"With gaps, n_components={asked!r} cannot be estimated from {weight:g} "
            f"samples of {d} features. Pass a count, well below the number of samples."
        )
    k = asked or d
    q = min(k, d - 1)  # d - 1 factors and the noise span every covariance
    if not memory.fits(wide, size := 40.0 * len(means) * (q + 1) ** 2):
        raise memory.too_large(wide, size, f"EM for {k} components", "Ask for fewer.")
    deviations = HOST.ones(len(means))
    if options.standardize:
        varies = variances > (output.eps * means) ** 2
        deviations = np.sqrt(
            np.where(varies, variances * weight / (weight - options.ddof), 1.0)
        )
    origin, inv_scale = means * options.center, roots / deviations
    # The fit with the gaps at their means is the start, and checks all else.
    plain = options._replace(n_components=k, standardize=False, tol=0.0)
    plain = plain._replace(feature_weight=tuple((inv_scale**2).tolist()))
    start = exact(plain, partial(_filled_with, means))
    unit = math.sqrt(start.total) or 1.0  # a trace of 1 keeps every square in range
    scale = np.where(roots > 0, deviations / np.where(roots > 0, roots, 1), DROPPED)
    loadings = wide.asarray(start.loadings)[:, :q] / unit
    noise = max(1 - float(wide.xp.sum(loadings**2)), 1e-4) / (d - q)
    by = ppca.Factors(loadings, wide.zeros(len(means)), noise)
    centring = Centring(origin, None, inv_scale / unit)
    by, steps = _converged(total, wide, spec, centring, by, options)

    values, vectors = squared_svd(wide, by.loadings.mT)
    if k > q:
        vectors = wide.xp.concat([vectors, wide.zeros(1, len(means))])
        vectors = filled(wide, vectors, wide.asarray(np.arange(k)) == q, 1)
    live = wide.asarray(roots > 0)
    vectors = orthonormal(wide, vectors * live, nearly=False) * live
    growth = unit**2 * weight / (weight - options.ddof)
    values = np.r_[HOST.asarray(values), [0.0] * (k - q)] + by.noise
    near = wide.asarray(1 - tie_margins(HOST, values, k, 32))
    spreads = wide.xp.sum(by.loadings**2, axis=1) + by.noise * live
    mean = split(
        output.bits, origin, HOST.asarray(by.offset) * unit * scale * (roots > 0)
    )
    scaled = options.standardize or options.feature_weight
    rest = by.noise * (d - k) * growth
    return Model(
        output.copy(signed(wide, vectors, near)),
        output.copy(values * growth),
        output.copy(HOST.ones(k) * 2 * least_noise(spec) * growth),
        output.copy(mean[0]),
        output.copy(mean[1]),
        output.copy(scale) if scaled else None,
        output.copy((spreads * growth) ** 0.5),
        float(values.sum() * growth + rest),
        rest,
        1 / max(1, d - k),
        1 / max(1, d - k) ** 2,
        weight,
        options.ddof,
        "em",
        start.names,
        deviations=output.copy(deviations[: len(means) * options.standardize])
        if options.feature_weight
        else None,
        n_dropped=len(means) - d,
        n_iter=steps,
    )


def _converged(
    total: Total,
    wide: ArraySpec,
    spec: ArraySpec,
    centring: Centring,
    by: ppca.Factors,
    options: Options,
) -> tuple[ppca.Factors, int]:
    xp, tol = wide.xp, options.tol or (1e-6 if spec.bits == 64 else 1e-4)
    for step in range(1, MOST_STEPS + 1):
        sums = list(map(wide.asarray, total(partial(_expected, centring, by))))
        loadings, offset, noise = ppca.maximised(wide, by, sums, options.center)
        values, vectors = squared_svd(wide, loadings.mT)
        new = ppca.Factors(
            vectors.mT * values**0.5, offset, max(float(noise), least_noise(spec))
        )
        # How far the last covariance is from having these eigenpairs.
        pull = (vectors @ by.loadings) @ by.loadings.mT - (
            values + new.noise - by.noise
        )[:, None] * vectors
        change, by = (
            float(xp.max(xp.linalg.vector_norm(pull, axis=1) / (values + new.noise))),
            new,
        )
        if change <= tol:
            return by, step
    warn(
        f"EM has not converged in {MOST_STEPS:,} steps: the last still changed a component "
        f"by {change:.1e}. Lower n_components, or raise tol."
    )
    return by, MOST_STEPS


def least_noise(spec: ArraySpec) -> float:
    """Return the share of the total variance that keeps each row's system regular."""
    return 1e-13 if spec.bits == 64 else 1e-6


def _columns(total: Total, wide: ArraySpec) -> tuple[Array, ...]:
    """Return each column's observed mean, variance and weight, and its missing weight."""
    means: Any = 0.0
    for _ in range(2):  # measured about the first mean, the second is exact
        counts, sums, squares, missing = map(
            HOST.asarray, total(partial(_observed, means))
        )
        offset = sums / nonzero(HOST, counts)
        means, variances = means + offset, squares / nonzero(HOST, counts) - offset**2
    if not HOST.xp.isfinite(variances).all():
        raise ValueError(
            "X contains infinity, or values too large to square. Mask them."
        )
    return means, variances, counts, missing


def _blocks(data: DataMatrix, by: Centring, held: int) -> Iterator[tuple[Array, ...]]:
    """Yield centred blocks with zeros in their gaps, where they are seen, and weights."""
    spec, given = data.spec.accumulation, data.weights.given
    by = Centring(*(v if v is None else spec.asarray(v) for v in by))
    step = max(16, _BLOCK_ENTRIES[spec.hardware.on_host] // (data.d + held))
    for span in cut(data.n, step):
        z, seen = observed_part(spec, data.read(span), by)
        w = spec.ones(z.shape[0], 1) if given is None else given[span, :]
        # A row with no value says nothing, and does not count.
        w = w * spec.xp.max(seen, axis=1, keepdims=True)
        yield spec.xp.where(w > 0, z, 0.0), seen, w


def observed_part(spec: ArraySpec, x: Array, by: Centring) -> tuple[Array, Array]:
    z = centre(spec, x, by)
    seen = ~spec.xp.isnan(z)
    if by.inv_scale is not None:
        seen = seen & (by.inv_scale > 0)
    return spec.xp.where(seen, z, 0.0), spec.asarray(seen)


def _observed(shift: Any, data: DataMatrix) -> list[Array]:
    blocks = _blocks(data, Centring(HOST.zeros(data.d) + shift), 0)
    terms = (
        [(w.T @ y)[0, :] for y in (seen, z, z * z, 1 - seen)] for z, seen, w in blocks
    )
    return add_up(data.spec, terms)


def _expected(centring: Centring, by: ppca.Factors, data: DataMatrix) -> list[Array]:
    spec = data.spec.accumulation
    by = ppca.Factors(spec.asarray(by.loadings), spec.asarray(by.offset), by.noise)
    blocks = _blocks(data, centring, 4 * (by.loadings.shape[1] + 1) ** 2)
    return add_up(spec, (ppca.expected_sums(spec, by, *block) for block in blocks))


def _filled_with(means: Array, data: DataMatrix) -> DataMatrix:
    """Fill the gaps, and give no weight to a row that is nothing else."""
    xp, blocks = data.spec.xp, _blocks(data, Centring(means), 0)
    w = xp.concat([w for _, _, w in blocks])
    if data.weights.n_nonzero > int(xp.count_nonzero(w)):
        data = data.weighted(xp.reshape(w, data.shape[:-1]))
    return Filled(data, partial(with_values, means))
