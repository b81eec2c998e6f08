"""A few centred rows on the host, and what they show of the spectrum of all."""

import math
from dataclasses import dataclass, replace

from ..._backends import HOST, Array, ArraySpec, lazy, noise
from ..._core.deflation import Deflation
from ..._core.eigen import Eigen, safe_divisor
from ..._solvers.forecast import forecast, rough_eigenpairs

_PROBES, _PROBE_SEED = 8, 0x9207_E5
# A column takes few values if this share of its entries equal the one before them.
_REPEATED_SHARE = 0.4
# Squares within this power of the type's range leave room for the rows not sampled.
_SAFE_POWER = 0.6


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Its columns have a length of 1, since rounding does not depend on their units."""

    spec: ArraySpec
    z: Array
    deviations: Array  # of the columns, in their own units

    def in_own_units(self) -> "Sample":
        shares = self.deviations / self.spec.xp.max(self.deviations)
        return replace(self, z=self.z * shares)

    def leading(self, width: int, *, steps: int) -> Eigen:
        def times(block: Array) -> Array:
            return (block @ self.z.mT) @ self.z

        return rough_eigenpairs(self.spec, times, self.z.shape[1], width, steps=steps)

    def forecast(self, leading: Eigen, size: int | None = None) -> Array:
        """Return `size` variances, or else one for each column that varies."""
        flat = self.spec.xp.reshape(self.z, (-1,))
        total = float(flat @ flat)
        return forecast(HOST.asarray(leading.values), total, size or round(total))

    @lazy
    def can_be_probed(self) -> Array:
        """0 for a column that takes few values, as a flag does, and 1 for the others.

        Equal terms are all rounded the same way. Probes average over the columns, and would
        miss that larger error in a few.
        """
        same = self.spec.asarray(self.z[1:, :] == self.z[:-1, :])
        count = self.spec.ones(same.shape[0]) @ same
        return self.spec.asarray(count < _REPEATED_SHARE * same.shape[0])

    def deflation(self, directions: Array) -> Deflation:
        """Take orthonormal directions of the sample back to the data's units."""
        spec, xp, z = self.spec, self.spec.xp, self.z
        inverse = spec.asarray(self.deviations > 0) / safe_divisor(
            spec, self.deviations
        )
        remainder = z - (z @ directions.mT) @ directions if directions.shape[0] else z
        shares = xp.sqrt(spec.ones(z.shape[0]) @ (remainder * remainder))
        signs = xp.sign(noise(spec, _PROBE_SEED, slice(0, z.shape[1]), _PROBES))
        weights = self.can_be_probed * inverse / (shares + math.sqrt(spec.eps))
        return Deflation(
            directions=directions * self.deviations,
            duals=(directions * inverse).mT,
            probes=signs * weights[:, None],
        )


def standardised(spec: ArraySpec, rows: Array) -> Sample | None:
    """Return None if the rows hardly vary, or their squares are near the range's ends."""
    squares = spec.ones(rows.shape[0]) @ (rows * rows)
    sizes = HOST.asarray(squares)
    sizes = sizes[sizes != 0]
    least, most = spec.tiny**_SAFE_POWER, spec.huge**_SAFE_POWER
    if (
        min(len(sizes), rows.shape[0]) < 2
        or not least < sizes.min() <= sizes.max() < most
    ):
        return None
    lengths = spec.xp.sqrt(squares)
    z, deviations = (
        rows / safe_divisor(spec, lengths),
        lengths / math.sqrt(rows.shape[0]),
    )
    return Sample(spec=spec, z=z, deviations=deviations)
