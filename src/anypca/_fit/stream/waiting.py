"""Small batches are copied to a buffer, so that many of them share one d × d pass."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._backends import Array, ArraySpec, precision_of, spec_of, type_name
from ..._data import DataMatrix, Dense, matrix_of
from ..._moments.kernels import Bytes
from ..._moments.ladder import Ladder, ladder
from ..._options import Options
from .solving import judged

# The buffer is measured once it has this many rows, or this many batches.
_ENOUGH_ROWS, _ENOUGH_BATCHES = 8192, 1024
# With its buffer, a stream holds less than four times its covariance, or else this much.
# One of many streams holds less, though it then merges more often.
_COVARIANCES, _COVARIANCES_IF_MANY, _LEAST_BYTES = 3.75, 1.5, 112 * 2**10
# What Python needs for each copy, beside its entries.
_ARRAY_BYTES = 200
# A batch is buffered only if its sum of squares is `_FLOAT32_HEADROOM` times below
# float32's largest number, or within `_FLOAT64_BOUNDS` for float64. Any other batch is
# measured at once, while it can still be refused.
_FLOAT32_HEADROOM, _FLOAT64_BOUNDS = 64, (1e-200, 1e200)
_FLOATS = "float16", "bfloat16", "float32", "float64"


@dataclass(frozen=True, kw_only=True)
class Intake:
    """How batches are to be measured."""

    options: Options
    # The bits of the products; None chooses the cheapest that are accurate enough for
    # `n_components`.
    bits: int | None
    half_life: float | None = None
    is_one_of_many: bool = False

    def room(self, d: int) -> float:
        """Return the bytes that may wait beside each covariance of d columns."""
        most = _COVARIANCES_IF_MANY if self.is_one_of_many else _COVARIANCES
        return max(most * 8 * d * d, _LEAST_BYTES) - 8 * d * d

    @property
    def judged_for(self) -> Options:
        """Whoever has chosen the products may ask for any number of components."""
        return judged(self.options, for_all=self.bits is not None)

    def kernels(self, data: DataMatrix) -> Ladder:
        kernels = ladder(data, covariance=True)
        # Some fit of a stack nearly always needs the last kernel.
        return kernels[-1:] if self.bits == 64 or data.batch else kernels


class Batch(NamedTuple):
    rows: Array  # a copy, known to be finite
    weights: Array | None = None  # (n, 1)


class Waiting(NamedTuple):
    """Batches that are all of one type and one intake."""

    spec: ArraySpec
    intake: Intake
    room: float  # the bytes that are left
    batches: tuple[Batch, ...] = ()
    n: int = 0
    weight: float = 0.0

    @property
    def is_full(self) -> bool:
        is_enough = self.n >= _ENOUGH_ROWS or len(self.batches) >= _ENOUGH_BATCHES
        return is_enough or self.room < 0

    def accepts(self, spec: ArraySpec, intake: Intake, copy: Array) -> bool:
        is_alike = spec is self.spec and copy.dtype == self.batches[0].rows.dtype
        return is_alike and intake == self.intake

    def with_batch(self, batch: Batch, weight: float) -> "Waiting":
        n, d = batch.rows.shape[-2:]
        size = n * d * getattr(batch.rows, "itemsize", 8) + _ARRAY_BYTES
        size += 0 if batch.weights is None else 8 * n + _ARRAY_BYTES
        return Waiting(
            spec=self.spec,
            intake=self.intake,
            room=self.room - size,
            batches=(*self.batches, batch),
            n=self.n + n,
            weight=self.weight + weight,
        )

    def rows(self) -> DataMatrix:
        xp = self.spec.xp
        joined = xp.concat([batch.rows for batch in self.batches], axis=-2)
        if joined.ndim > 2:
            data: DataMatrix = Dense.stack(joined, spec_of(joined))
        else:
            data = matrix_of(joined, None, fitting=True)
        if all(batch.weights is None for batch in self.batches):
            return data
        weights = [
            self.spec.accumulation.ones(x.shape[-2], 1) if w is None else w
            for x, w in self.batches
        ]
        return data.weighted(xp.concat(weights)[:, 0])


def is_short(n: int, d: int, itemsize: int, intake: Intake) -> bool:
    """Say whether a batch has so few rows that a pass of its own would be wasteful."""
    return 2 * n < _ENOUGH_ROWS and 2 * n * d * itemsize < intake.room(d)


def batch_that_can_wait(data: DataMatrix, intake: Intake) -> Batch | None:
    """Return a copy of a short batch, unless something in it might have to be refused."""
    if not is_short(data.n, data.d, data.itemsize, intake):
        return None
    spec, x, given = data.spec, data.read(slice(0, data.n)), data.weights.given
    # Bytes are always finite, and are multiplied fastest unconverted.
    if Bytes.serves(data):
        return Batch(spec.xp.asarray(x, copy=True))
    if type_name(x) not in _FLOATS:
        x = spec.asarray(x)
    if precision_of(x) != data.precision:  # the copy would not show its rounding
        return None
    if (copy := checked_copy(spec, x)) is None:
        return None
    return Batch(copy, None if given is None else spec.accumulation.copy(given))


def checked_copy(spec: ArraySpec, x: Array) -> Array | None:
    """Return a copy of floats, if their squares can be summed with no risk."""
    copy = spec.xp.asarray(x, copy=True)
    size = spec.sum_of_squares(copy)
    if spec.bits == 32:
        return copy if size < spec.huge / _FLOAT32_HEADROOM else None
    low, high = _FLOAT64_BOUNDS
    is_safe = low < size < high or size == 0 == spec.xp.count_nonzero(copy)
    return copy if is_safe else None
