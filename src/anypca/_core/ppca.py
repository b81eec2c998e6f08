"""Probabilistic PCA of rows with gaps: z = W t + offset + noise, with t standard normal.

M. Tipping and C. Bishop, 1999; the expanded step is that of Liu, Rubin and Wu, 1998. In
every function `seen` is 1 for an observed entry, and `z` is 0 wherever it is not.
"""

import math
from typing import NamedTuple

from .._backends import Array, ArraySpec


class Factors(NamedTuple):
    loadings: Array  # W, d × q
    offset: Array  # (d,)
    noise: float  # its variance


def posterior(spec: ArraySpec, by: Factors, z: Array, seen: Array) -> tuple[Array, ...]:
    """Return each row's expected t, its covariance, and the observed residuals."""
    xp, w, q = spec.xp, by.loadings, by.loadings.shape[1]
    pairs = xp.reshape(w[:, :, None] * w[:, None, :], (-1, q * q))
    precision = xp.reshape(seen @ pairs, (-1, q, q)) + by.noise * spec.eye(q)
    inverse = xp.linalg.inv(precision)
    z = z - seen * by.offset
    t = (inverse @ (z @ w)[..., None])[..., 0]
    return t, by.noise * inverse, z - seen * (t @ w.T)


def log_density(spec: ArraySpec, by: Factors, z: Array, seen: Array) -> Array:
    """Return the log-likelihood of each row's observed entries."""
    xp, (t, spread, rest) = spec.xp, posterior(spec, by, z, seen)
    distance = xp.sum(rest * rest, axis=1) / by.noise + xp.sum(t * t, axis=1)
    volume = xp.sum(seen, axis=1) * math.log(2 * math.pi * by.noise)
    return (xp.linalg.slogdet(spread)[1] - distance - volume) / 2


def expected_sums(
    spec: ArraySpec, by: Factors, z: Array, seen: Array, weights: Array
) -> list[Array]:
    """Return, with u = (t, 1), the sums that `maximised` takes."""
    xp, (t, spread, rest), n = spec.xp, posterior(spec, by, z, seen), z.shape[0]
    u = xp.concat([t, spec.ones(n, 1)], axis=1)
    lift = spec.eye(u.shape[1])[:-1, :]
    second = u[:, :, None] * u[:, None, :] + lift.T @ spread @ lift
    second, rest = xp.reshape(second, (n, -1)), rest * weights**0.5
    by_column = (seen * weights).T @ second
    squares = xp.sum(rest * rest, axis=0)
    spreads = (seen * weights).T @ xp.reshape(spread, (n, -1))
    cross = rest.T @ (u * weights**0.5)
    return [by_column, cross, spreads, squares, weights.T @ second]


def maximised(
    spec: ArraySpec, by: Factors, sums: list[Array], center: bool
) -> tuple[Array, Array, Array]:
    """Return the next loadings, offset and noise variance.

    Each column's residual is regressed on u, so nothing large is squared and cancelled.
    """
    xp, w, (d, q) = spec.xp, by.loadings, by.loadings.shape
    second, cross, spreads, squares, overall = sums
    second = xp.reshape(second, (d, q + 1, q + 1))
    overall = xp.reshape(overall, (q + 1, -1))
    pull = (xp.reshape(spreads, (d, q, q)) @ w[..., None])[..., 0]
    m, counts = q + center, second[:, q, q]
    cross = (cross - xp.concat([pull, spec.zeros(d, 1)], axis=1))[:, :m]
    unseen = spec.asarray(counts == 0)[:, None, None] * spec.eye(m)
    step = xp.linalg.solve(second[:, :m, :m] + unseen, cross[..., None])[..., 0]
    noise = (xp.sum(squares) + xp.sum(pull * w) - xp.sum(step * cross)) / xp.sum(counts)
    # Letting t have any mean and covariance, folded into W, makes the steps far longer.
    w, mean = w + step[:, :q], overall[q, :q] / overall[q, q] * int(center)
    covariance = overall[:q, :q] / overall[q, q] - mean[:, None] * mean
    offset = by.offset + step[:, q] + w @ mean if center else by.offset
    return w @ xp.linalg.cholesky(covariance), offset, noise
