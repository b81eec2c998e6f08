"""Probabilistic PCA of rows with missing values: z = W t + offset + noise.

Here t is standard normal. The model is that of M. Tipping and C. Bishop, 1999, and the
expanded step is that of Liu, Rubin and Wu, 1998. In every function `seen` is 1 for an
observed entry, and `z` is 0 wherever it is not.
"""

import math
from dataclasses import dataclass

from .._backends import Array, ArraySpec


@dataclass(frozen=True, kw_only=True)
class Factors:
    loadings: Array  # W, d × q
    offset: Array  # (d,)
    noise: float  # its variance


@dataclass(frozen=True, kw_only=True)
class Posterior:
    """What each row's observed entries say of its t."""

    mean: Array  # (n, q)
    covariance: Array  # (n, q, q)
    residuals: Array  # (n, d): the observed entries less what that mean explains


@dataclass(frozen=True, kw_only=True)
class ExpectedSums:
    """Weighted sums over rows, with u = (t, 1). Matrices are flattened."""

    second_moments: Array  # of u, for each column, over the rows that observe it
    covariances: Array  # of t, likewise
    cross_products: Array  # of each column's residual with u
    squares: Array  # of each column's residual
    overall: Array  # the second moments of u over all rows


def posterior(spec: ArraySpec, by: Factors, z: Array, seen: Array) -> Posterior:
    xp, w, q = spec.xp, by.loadings, by.loadings.shape[1]
    pairs = xp.reshape(w[:, :, None] * w[:, None, :], (-1, q * q))
    precision = xp.reshape(seen @ pairs, (-1, q, q)) + by.noise * spec.eye(q)
    inverse = xp.linalg.inv(precision)
    z = z - seen * by.offset
    t = (inverse @ (z @ w)[..., None])[..., 0]
    residuals = z - seen * (t @ w.T)
    return Posterior(mean=t, covariance=by.noise * inverse, residuals=residuals)


def log_density(spec: ArraySpec, by: Factors, z: Array, seen: Array) -> Array:
    """Return the log-likelihood of each row's observed entries."""
    xp, t = spec.xp, posterior(spec, by, z, seen)
    distance = xp.sum(t.residuals**2, axis=1) / by.noise + xp.sum(t.mean**2, axis=1)
    volume = xp.sum(seen, axis=1) * math.log(2 * math.pi * by.noise)
    _, log_determinant = xp.linalg.slogdet(t.covariance)
    return (log_determinant - distance - volume) / 2


def expected_sums(
    spec: ArraySpec, by: Factors, z: Array, seen: Array, weights: Array
) -> ExpectedSums:
    """The E-step."""
    xp, t, n = spec.xp, posterior(spec, by, z, seen), z.shape[0]
    u = xp.concat([t.mean, spec.ones(n, 1)], axis=1)
    lift = spec.eye(u.shape[1])[:-1, :]
    second = u[:, :, None] * u[:, None, :] + lift.T @ t.covariance @ lift
    second, residuals = xp.reshape(second, (n, -1)), t.residuals * weights**0.5
    by_column = (seen * weights).T
    return ExpectedSums(
        second_moments=by_column @ second,
        covariances=by_column @ xp.reshape(t.covariance, (n, -1)),
        cross_products=residuals.T @ (u * weights**0.5),
        squares=xp.sum(residuals * residuals, axis=0),
        overall=weights.T @ second,
    )


def maximised(
    spec: ArraySpec, by: Factors, sums: ExpectedSums, center: bool
) -> tuple[Array, Array, Array]:
    """The M-step: return the next loadings, offset and noise variance.

    Each column's residual is regressed on u, so nothing large is squared and cancelled.
    """
    xp, w, (d, q) = spec.xp, by.loadings, by.loadings.shape
    second = xp.reshape(sums.second_moments, (d, q + 1, q + 1))
    overall = xp.reshape(sums.overall, (q + 1, -1))
    pull = (xp.reshape(sums.covariances, (d, q, q)) @ w[..., None])[..., 0]
    m, counts = q + center, second[:, q, q]
    cross = (sums.cross_products - xp.concat([pull, spec.zeros(d, 1)], axis=1))[:, :m]
    never_seen = spec.asarray(counts == 0)[:, None, None] * spec.eye(m)
    step = xp.linalg.solve(second[:, :m, :m] + never_seen, cross[..., None])[..., 0]
    squares = xp.sum(sums.squares) + xp.sum(pull * w) - xp.sum(step * cross)
    # Letting t have any mean and covariance, folded into W, makes the steps far longer.
    w, mean = w + step[:, :q], overall[q, :q] / overall[q, q] * int(center)
    covariance = overall[:q, :q] / overall[q, q] - mean[:, None] * mean
    offset = by.offset + step[:, q] + w @ mean if center else by.offset
    return w @ xp.linalg.cholesky(covariance), offset, squares / xp.sum(counts)
