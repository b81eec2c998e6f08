"""The pass that measures the columns, and what to do when it goes wrong.

Rows are centred on a rough mean before any product, which is what keeps the digits. The
pass is repeated if that guess was poor, or if a square left the range.
"""

import math
from typing import Any, NamedTuple

from .._backends import ArraySpec, highest, lowest
from .._core.moments import Moments, MomentsStatus, from_sums
from .._core.pca import Centring
from .._core.scaling import Scaling, ScalingStatus, scaling_for
from .._data import DataMatrix
from .._errors import out_of_range
from .._options import Options

# The share of a column's mean square that its mean may have. The error estimates allow
# for a mean that was left in on purpose, so only the column's own variance limits that.
_MEAN_SHARE, _UNCENTRED_MEAN_SHARE = 0.75, 0.97


class Pass(NamedTuple):
    data: DataMatrix  # with no centring, for tensor cores
    products: ArraySpec
    full: bool  # the whole covariance, not only its diagonal
    options: Options | None = None  # given if the scaling is wanted too
    output: Any = None
    tries_left: int = 4

    def centred(self) -> "Pass":
        data, products = self.data, self.products
        data = data.replace(spec=products) if products.bits == 64 else data
        by = Centring(data.first_shift(full=self.full))
        return Pass(data.replace(centring=by), *self[1:])

    @property
    def multiplied_in(self) -> ArraySpec:
        if self.data.centring is None:
            return self.products.single
        sparse = self.data.stored is not None and not self.full
        return self.products.accumulation if sparse else self.products


def step(plan: Pass) -> tuple[Any, ...]:
    data, products, weights = plan.data, plan.multiplied_in, plan.data.weights
    second, sums = data.moments(full=plan.full, products=products)
    wide, counts = products.factorization, (weights.total, weights.n_nonzero)
    by, eps = data.centring or Centring(wide.zeros(data.d)), products.eps
    moments, status = from_sums(wide, second, sums, weights.mass, by, counts, eps)
    if plan.options is None:
        return (plan, moments, None), status
    scaling, more = scaling_for(moments, plan.options, plan.output.eps)
    return (plan, moments, scaling), status, more


def verdict(result: Any, status: MomentsStatus, columns: Any = None) -> Any:
    plan, moments, scaling = result
    data, by, products = plan.data, plan.data.centring, plan.multiplied_in
    least, finite = products.tiny / products.eps, highest(status.most) < math.inf
    in_range = finite and min(lowest(status.least), lowest(status.most)) >= least
    if by is None:
        if not in_range or highest(status.mean_share) > _UNCENTRED_MEAN_SHARE:
            return plan.centred()
    elif not in_range and by.inv_scale is None:
        return data.first_bad_value() or plan._replace(data=_rescaled(data, by))
    elif highest(status.mean_share) > _MEAN_SHARE and plan.tries_left:
        by = by._replace(shift=data.spec.asarray(moments.origin + moments.offset))
        data = data.replace(centring=by)
        return plan._replace(data=data, tries_left=plan.tries_left - 1)
    elif not finite:
        bits = plan.output.bits if columns else 64
        return out_of_range("The variances", f"float{bits}")
    return columns and scaling_error(plan.output, moments, scaling, columns)


def scaling_error(
    output: ArraySpec, moments: Moments, scaling: Scaling, status: ScalingStatus
) -> Exception | None:
    # A stream keeps a variance that underflowed as about `tiny`.
    least = 2 * output.factorization.tiny * scaling.correction
    floor = least * moments.origin.shape[-1]
    lost = lowest(status.total) < floor and status.n_varying[status.total < floor].any()
    if lost or not highest(status.total) < math.inf:
        return out_of_range("The variances", "float64")
    if scaling.scale is not None:
        least = max(output.tiny, math.sqrt(least) if moments.inv_scale is None else 0)
        low, high = lowest(status.scale_range), highest(status.scale_range)
        if not least <= low <= high <= output.huge:
            return out_of_range("The standard deviations", f"float{output.bits}")
    return None


def _rescaled(data: DataMatrix, by: Centring) -> DataMatrix:
    """Scale each column to about 1 by a power of two, which is exact."""
    spec, wide, xp = data.spec, data.spec.factorization, data.spec.xp
    by = Centring(xp.where(xp.isfinite(by.shift), by.shift, 0.0))
    peak = data.replace(centring=by).peaks()
    peak = xp.where(peak > 0, xp.clip(peak, spec.tiny, 1 / spec.tiny), 1.0)
    inv_scale = spec.asarray(2.0 ** -wide.xp.floor(wide.xp.log2(wide.asarray(peak))))
    return data.replace(centring=by._replace(inv_scale=inv_scale))
