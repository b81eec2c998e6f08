"""A cheaper kind of EM step, which regresses each column on the factors.

It takes d·q² operations for each row, whereas the expected moments take d²·q, and many
missing values do not slow it down. But it cannot add a factor. The parameter-expanded step
is that of Liu, Rubin and Wu, 1998.
"""

from dataclasses import dataclass, fields
from functools import partial

from ..._backends import Array, ArraySpec
from ..._backends.sums import add_up
from ..._core import ppca
from ..._core.eigen import padded, safe_divisor
from ..._data import DataMatrix
from ..._data.filled import observed_blocks
from .gaussian import Gaussian, gaussian_of


@dataclass(frozen=True, kw_only=True)
class _Sums:
    """Weighted sums over rows, with u = (t, 1). Matrices are flattened."""

    products: Array  # for each column, E[u] E[u]ᵀ over the rows where it is observed
    covariances: Array  # the covariance of t, over the same rows
    cross_products: Array  # of each column's residual with u
    squares: Array  # of each column's residual
    all_products: Array  # over all rows
    all_covariances: Array


_NAMES = [field.name for field in fields(_Sums)]


def step(data: DataMatrix, gaussian: Gaussian, rows_each: float) -> Gaussian:
    """Return a likelier model. A weight of 1 counts as `rows_each` rows."""
    totals = data.total(partial(_of_piece, gaussian))
    each = (gaussian.spec.asarray(total) * rows_each for total in totals)
    return _maximised(gaussian, _Sums(**dict(zip(_NAMES, each, strict=True))))


def _of_piece(gaussian: Gaussian, data: DataMatrix) -> list[Array]:
    spec = data.spec.accumulation
    by, (d, q) = gaussian.factors(spec), gaussian.loadings.shape
    blocks = observed_blocks(data, gaussian.centring(spec), ppca.entries_per_row(d, q))
    sums = (_of_block(spec, by, *block) for block in blocks)
    return add_up(spec, ([getattr(each, name) for name in _NAMES] for each in sums))


def _of_block(
    spec: ArraySpec, by: ppca.Factors, z: Array, seen: Array, weights: Array
) -> _Sums:
    xp, t, n = spec.xp, ppca.posterior(spec, by, z, seen), z.shape[0]
    u = xp.concat([t.mean, spec.ones(n, 1)], axis=1)
    weighted = u * weights
    products = xp.reshape(weighted[:, :, None] * u[:, None, :], (n, -1))
    covariances = xp.reshape(t.covariance(), (n, -1)) * weights
    fitted = u @ xp.concat([by.loadings.mT, by.offset[None, :]])
    fitted *= seen
    residuals = z - fitted
    return _Sums(
        products=seen.mT @ products,
        covariances=seen.mT @ covariances,
        cross_products=residuals.mT @ weighted,
        squares=weights.mT @ (residuals * residuals),
        all_products=xp.sum(products, axis=0),
        all_covariances=xp.sum(covariances, axis=0),
    )


def _maximised(before: Gaussian, sums: _Sums) -> Gaussian:
    """Regress each column's residual on u, so that no large squares cancel."""
    spec, by = before.spec, before.factors(before.spec)
    xp, w, (d, q) = spec.xp, by.loadings, by.loadings.shape

    def second_moments(products: Array, covariances: Array) -> Array:
        of_t = xp.reshape(covariances, (-1, q, q))
        of_u = padded(spec, padded(spec, of_t, q + 1, -1), q + 1, -2)
        return xp.reshape(products, (-1, q + 1, q + 1)) + of_u

    second = second_moments(sums.products, sums.covariances)
    overall = second_moments(sums.all_products, sums.all_covariances)[0, ...]
    pull = (xp.reshape(sums.covariances, (d, q, q)) @ w[..., None])[..., 0]
    counts = second[:, q, q]
    cross = sums.cross_products - padded(spec, pull, q + 1, -1)
    # A prior that shares a column's variance among its loadings keeps a column with few
    # values from being fitted exactly. Its noise is judged by the freedom that is left.
    never_seen = spec.asarray(counts == 0)[:, None]
    ridge = (
        padded(spec, q * before.noises[:, None] * spec.ones(q), q + 1, -1) + never_seen
    )
    inverse = xp.linalg.inv(second + ridge[:, None, :] * spec.eye(q + 1))
    shrinking = ridge * padded(spec, w, q + 1, -1)
    step = (inverse @ (cross - shrinking)[..., None])[..., 0]
    gained = xp.sum(step * (cross + shrinking + ridge * step), axis=1)
    squares = sums.squares[0, :] + xp.sum(pull * w, axis=1) - gained
    freedom = counts - (q + 1) + xp.sum(spec.diagonal(inverse) * ridge, axis=1)
    # Parameter expansion: letting t have any mean and covariance, which are then absorbed
    # into W and the offset, makes the steps far longer.
    w, mean = w + step[:, :q], overall[q, :q] / overall[q, q]
    covariance = overall[:q, :q] / overall[q, q] - mean[:, None] * mean
    units = safe_divisor(spec, before.weights)
    return gaussian_of(
        before.frame,
        loadings=w @ xp.linalg.cholesky(covariance) / units[:, None],
        offset=(by.offset + step[:, q] + w @ mean) / units,
        noises=squares / xp.maximum(freedom, 1.0) / units / units,
    )
