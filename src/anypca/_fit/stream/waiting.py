"""Small batches are copied to a buffer, so that many of them share one d × d pass."""

from dataclasses import dataclass, replace

from ..._backends import Array, ArraySpec, float_type, precision_of, spec_of, type_name
from ..._data import DataMatrix, matrix_of
from ..._moments.kernels import Bytes
from ..._moments.ladder import Ladder, ladder
from ..._options import Options
from .solving import judged

# The buffer is measured once it has this many rows, or this many batches.
_ENOUGH_ROWS, _ENOUGH_BATCHES = 8192, 1024
# A batch is buffered only if its sum of squares is `_FLOAT32_HEADROOM` times below
# float32's largest number, or within `_FLOAT64_BOUNDS` for float64. Any other batch is
# measured at once, while it can still be refused.
_FLOAT32_HEADROOM, _FLOAT64_BOUNDS = 64, (1e-200, 1e200)


@dataclass(frozen=True, kw_only=True)
class Intake:
    """How batches are to be measured."""

    options: Options
    # The bits of the products; None chooses the cheapest that are accurate enough for
    # `n_components`.
    bits: int | None
    half_life: float | None = None

    @property
    def judged_for(self) -> Options:
        """Whoever has chosen the products may ask for any number of components."""
        return judged(self.options, for_all=self.bits is not None)

    def kernels(self, data: DataMatrix) -> Ladder:
        kernels = ladder(data, covariance=True)
        return kernels[-1:] if self.bits == 64 else kernels


@dataclass(frozen=True, kw_only=True)
class Waiting:
    """Copies of batches that are known to be finite, all of one type and one intake."""

    spec: ArraySpec
    intake: Intake
    batches: tuple[Array, ...] = ()
    weights: tuple[Array | None, ...] = ()
    n: int = 0
    weight: float = 0.0

    @property
    def is_full(self) -> bool:
        return self.n >= _ENOUGH_ROWS or len(self.batches) >= _ENOUGH_BATCHES

    def accepts(self, spec: ArraySpec, intake: Intake, copy: Array) -> bool:
        alike = type_name(copy) == type_name(self.batches[0])
        return alike and spec is self.spec and intake == self.intake

    def with_batch(self, data: DataMatrix, copy: Array) -> "Waiting":
        given = data.weights.given
        weights = None if given is None else data.spec.accumulation.copy(given)
        return replace(
            self,
            batches=(*self.batches, copy),
            weights=(*self.weights, weights),
            n=self.n + data.n,
            weight=self.weight + data.weights.counts.weight,
        )

    def rows(self) -> DataMatrix:
        joined = spec_of(self.batches[0]).xp.concat(self.batches)
        data = matrix_of(joined, None, fitting=True)
        if all(w is None for w in self.weights):
            return data
        weights = [
            self.spec.accumulation.ones(x.shape[0], 1) if w is None else w
            for x, w in zip(self.batches, self.weights, strict=True)
        ]
        return data.weighted(self.spec.xp.concat(weights)[:, 0])


def copy_that_can_wait(data: DataMatrix) -> Array | None:
    """Return a copy of a small batch, unless something in it might have to be refused."""
    if data.n >= _ENOUGH_ROWS // 2:
        return None
    spec, xp, x = data.spec, data.spec.xp, data.read(slice(0, data.n))
    # Bytes are always finite, and are multiplied fastest unconverted.
    if Bytes.serves(data):
        return xp.asarray(x, copy=True)
    copy = xp.astype(x, float_type(x), copy=True)
    if precision_of(copy) != data.precision:  # the copy would not show its rounding
        return None
    flat = xp.reshape(copy, (-1,))
    size = float(spec.probe(flat) if type_name(copy) == "float16" else flat @ flat)
    if spec.bits == 32:
        return copy if abs(size) < spec.huge / _FLOAT32_HEADROOM else None
    low, high = _FLOAT64_BOUNDS
    return copy if low < size < high or size == 0 == xp.count_nonzero(flat) else None
