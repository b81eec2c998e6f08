"""A host matrix that is small enough to process in one step."""

from .._backends import ArraySpec, spec_of
from .._core.centring import Centring, centre, dithered
from .._core.moments import Sums
from . import blocks
from .dense import Dense
from .matrix import DataMatrix

# Up to this many multiplications, a pass costs less than planning one would.
_MULTIPLICATIONS = 2**23


def is_small(data: DataMatrix) -> bool:
    spec, entries = data.spec, data.n * data.d
    one_block = 8 * entries <= blocks.HOST_BYTES
    if not one_block or entries * min(data.n, data.d) > _MULTIPLICATIONS:
        return False
    plain = type(data) is Dense and not data.batch and data.weights.sqrt is None
    return plain and spec.hardware.on_host and spec.accumulation.bits == 64


class Small(Dense):
    """A small matrix, which needs no sample, no blocks and no threads."""

    def __init__(self, data: DataMatrix) -> None:
        vars(self).update(vars(data), x=data.read(slice(0, data.n)))

    def rough_centring(self, *, covariance: bool) -> Centring:
        own = spec_of(self.x)
        mean = own.ones(self.n) @ own.asarray(self.x) / self.n
        spec, shift = self.spec, self.spec.asarray(mean)
        # Products in a wider type than the data's have digits to spare.
        if covariance and own.bits == spec.bits:
            shift = dithered(spec, shift, abs(spec.asarray(self.x[0, :]) - shift))
        return Centring(shift=shift)

    def sums(self, *, covariance: bool, products: ArraySpec) -> Sums:
        assert self.centring is not None
        z, ones = centre(self.spec, self.x, self.centring), self.spec.ones(self.n)
        second = z.T @ z if covariance else ones @ (z * z)
        if self.bar is not None:
            self.bar.reset(total=1)
            self.bar.update()
        widen = self.spec.accumulation.asarray
        return Sums(
            products=widen(second), rows=widen(ones @ z), weights=self.weights.mass
        )
