"""A sample of centred rows, and the forecast that it gives of the whole spectrum."""

import math
from dataclasses import dataclass, replace

from ..._backends import Array, ArraySpec, NDArray, read
from ..._core.deflation import Deflation
from ..._core.eigen import Eigen, safe_divisor
from ..._solvers.forecast import forecast, rough_eigenpairs

# A sum of squares must lie between `tiny` and `huge` raised to this power, which leaves a
# margin for the rows that were not sampled.
_SAFE_POWER = 0.6


@dataclass(frozen=True, kw_only=True)
class _Status:
    leading: Array
    total: Array
    n_varying: Array
    n_out_of_range: Array


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Rows with columns scaled to length 1, as rounding error does not depend on units."""

    spec: ArraySpec
    z: Array
    deviations: Array  # the columns' standard deviations, in their own units
    # 1 for a column whose squares are near the ends of the type's range; it is zero in `z`.
    out_of_range: Array

    def in_own_units(self) -> "Sample":
        shares = self.deviations / safe_divisor(
            self.spec, self.spec.row_max(self.deviations)
        )
        return replace(self, z=self.z * shares)

    def leading(self, width: int, *, steps: int) -> Eigen:
        def times(block: Array) -> Array:
            return (block @ self.z.mT) @ self.z

        return rough_eigenpairs(self.spec, times, self.z.shape[1], width, steps=steps)

    def outlook(self, leading: Eigen, size: int | None = None) -> NDArray | None:
        """Forecast `size` variances, or else one for each column that varies.

        Return None if the sample is unusable. This makes one transfer to the host.
        """
        spec, flat = self.spec, self.spec.xp.reshape(self.z, (-1,))
        (status,) = read(
            _Status(
                leading=leading.values,
                total=(flat @ flat)[None],
                n_varying=spec.row_sum(spec.asarray(self.deviations > 0)),
                n_out_of_range=spec.row_sum(self.out_of_range),
            )
        )
        n_varying = int(status.n_varying.item())
        if n_varying < 2 or status.n_out_of_range.item():
            return None
        return forecast(status.leading, status.total.item(), size or n_varying)

    def deflation(self, directions: Array) -> Deflation:
        """Take orthonormal directions of the sample back to the data's units."""
        spec, xp, z = self.spec, self.spec.xp, self.z
        inverse = spec.asarray(self.deviations > 0) / safe_divisor(
            spec, self.deviations
        )
        units = inverse  # these take the columns of [R T] to those of the sample
        if directions.shape[0]:
            scores = z @ directions.mT
            z = xp.concat([z - scores @ directions, scores], axis=1)
            units = xp.concat([inverse, spec.ones(directions.shape[0])])
        shares = xp.sqrt(spec.ones(z.shape[0]) @ (z * z))
        return Deflation(
            directions=directions * self.deviations,
            duals=(directions * inverse).mT,
            gains=units / (shares + math.sqrt(spec.eps)),
        )


def standardised(spec: ArraySpec, rows: Array) -> Sample | None:
    """Return `rows`, overwritten, as a `Sample`; or None if there are fewer than two."""
    if rows.shape[0] < 2:
        return None
    xp, ones = spec.xp, spec.ones(rows.shape[0])
    squares = ones @ (rows * rows)
    in_range = (squares > spec.tiny**_SAFE_POWER) & (squares < spec.huge**_SAFE_POWER)
    lengths = xp.sqrt(xp.where(in_range, squares, 0.0))
    out_of_range = ~in_range & (ones @ xp.abs(rows) != 0)
    z = spec.keep_rows(rows, in_range)
    z /= safe_divisor(spec, lengths)
    return Sample(
        spec=spec,
        z=z,
        deviations=lengths / math.sqrt(rows.shape[0]),
        out_of_range=spec.asarray(out_of_range),
    )
