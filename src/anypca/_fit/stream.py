"""Everything a one-pass fit remembers, as a value that is replaced, never changed."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._backends import Array, ArraySpec, float_type, lazy, memory, spec_of, type_name
from .._backends.tracing import outside_trace
from .._core.model import Model
from .._core.moments import Moments, merge, unscaled
from .._data import DataMatrix, matrix_of
from .._errors import check_enough, check_total, out_of_range, warn
from .._options import Names, Options
from .finish import moved, spectrum_on_host
from .rank import known_count
from .run import fit_moments, moments_of

MAX_FEATURES = 16_384
# Small batches wait until they have this many rows, so they share one d × d pass.
_GATHER_ROWS = 8192
_GATHER_BATCHES = 1024


class Waiting(NamedTuple):
    """Copies of small batches that are known to be finite."""

    rows: tuple[Array, ...]
    weights: tuple[Array | None, ...]
    n: int
    weight: float
    key: tuple[ArraySpec, int | None, str]  # equal for batches that wait together


@dataclass(frozen=True, eq=False)
class Stream:
    like: Array  # an empty array in the spec of the results
    d: int
    names: Names | None
    batches: int = 0
    local: Moments | None = None
    shared: Moments | None = None  # rows that every rank of a group already counts
    waiting: Waiting | None = None
    solved: dict[Options, Model] = field(default_factory=dict, init=False)

    @property
    def output(self) -> ArraySpec:
        return spec_of(self.like)

    @property
    def weight(self) -> float:
        parts = self.local, self.shared, self.waiting
        return sum(part.weight for part in parts if part)

    def add(self, data: DataMatrix, bits: int | None) -> "Stream":
        """Return the stream with one more batch, whose products take `bits`."""
        check_total(self.weight + data.weights.total)
        stream = replace(self, batches=self.batches + 1)
        if not data.weights.n_nonzero:
            return stream
        if (copy := _small_finite_copy(data)) is None:
            return stream.including(_measured(data, bits), data.spec)
        key, given = (data.spec, bits, type_name(copy)), data.weights.given
        if stream.waiting and stream.waiting.key != key:
            stream = stream.settled()
        old = stream.waiting or Waiting((), (), 0, 0.0, key)
        weights = None if given is None else data.spec.accumulation.copy(given)
        n, weight = old.n + data.n, old.weight + data.weights.total
        waiting = Waiting((*old.rows, copy), (*old.weights, weights), n, weight, key)
        stream = replace(stream, waiting=waiting)
        enough = n >= _GATHER_ROWS or len(waiting.rows) >= _GATHER_BATCHES
        return stream._flushed() if enough else stream

    def including(
        self, moments: Moments | None, entered: ArraySpec | None = None
    ) -> "Stream":
        """Return the stream with more rows; `entered` is a spec whose context is on."""
        inside = entered and entered.single is self.output.single
        with nullcontext() if inside else self.output.exact():
            moments = moments and moments.to(self.output.factorization)
            return replace(self, local=merged(self.local, moments))

    def settled(self) -> "Stream":
        """Return the stream with no batch left waiting."""
        return self if self.waiting is None else self._settled

    @lazy
    def _settled(self) -> "Stream":
        """Kept here, so that a reader never writes to an estimator that is being fed."""
        assert self.waiting is not None
        with outside_trace(), self.waiting.key[0].exact():
            return self._flushed()

    def _flushed(self) -> "Stream":
        assert self.waiting is not None
        (spec, bits, _), (batches, weights) = self.waiting.key, self.waiting[:2]
        data = matrix_of(spec.xp.concat(batches), None, fitting=True)
        if any(w is not None for w in weights):
            filled = [
                spec.accumulation.ones(x.shape[0], 1) if w is None else w
                for x, w in zip(batches, weights, strict=True)
            ]
            data = data.weighted(spec.xp.concat(filled)[:, 0])
        return replace(self, waiting=None).including(_measured(data, bits), spec)

    def joined(self, other: "Stream") -> "Stream":
        """Return the stream of both sets of rows."""
        check_total(self.weight + other.weight)
        like = (self if self.weight or not other.weight else other).like
        batches, names = self.batches + other.batches, self.names or other.names
        both = replace(self, like=like, batches=batches, names=names)
        other = other.settled()
        return both.including(other.shared).including(other.local)

    def to(self, spec: ArraySpec) -> "Stream":
        stream, spec = self.settled(), spec.with_bits(self.output.bits)
        local, shared = (
            m and m.to(spec.factorization) for m in (stream.local, stream.shared)
        )
        other = replace(stream, like=spec.zeros(0), local=local, shared=shared)
        other.solved.update({key: moved(m, spec) for key, m in stream.solved.items()})
        return other

    def check_solvable(self, options: Options) -> None:
        """Raise if the rows so far are too few; the stream must be settled."""
        n = sum(part.n_nonzero_weights for part in (self.local, self.shared) if part)
        check_enough(n, self.weight, options.ddof)
        known_count(options, n, self.weight, self.d)

    def model(self, options: Options) -> Model:
        """Solve a settled stream for `options`, or recall having done so."""
        if (model := self.solved.get(options)) is None:
            with outside_trace(), self.output.exact():
                moments = merged(self.shared, self.local)
                assert moments is not None
                model = fit_moments(moments, options, self.output, self.names)
                _warn_of_doubt(model, moments.eps)
            self.solved.clear()
            self.solved[options] = model
        return model


def start(spec: ArraySpec, d: int, names: Names | None) -> Stream:
    """Return an empty stream, if its d × d state is within the limits."""
    remedy = "Use PCA on an array, memmap or sparse matrix, which needs no such state."
    if d > MAX_FEATURES:
        raise ValueError(
            f"A stream is limited to {MAX_FEATURES:,} features, but X has {d:,}: its "
            f"d × d state would take {8 * d * d / 2**30:,.1f} GiB. {remedy}"
        )
    if not memory.fits(wide := spec.factorization, size := 48.0 * d * d):
        raise memory.too_large(wide, size, f"A stream of {d:,} features", remedy)
    return Stream(spec.zeros(0), d, names)


def merged(a: Moments | None, b: Moments | None) -> Moments | None:
    return _in_range(merge(a, b)) if a and b else a or b


def _measured(data: DataMatrix, bits: int | None) -> Moments:
    moments = moments_of(data, bits)
    return moments if moments.inv_scale is None else _in_range(unscaled(moments))


def _in_range(moments: Moments) -> Moments:
    if not math.isfinite(moments.spec.xp.sum(moments.variances)):
        raise out_of_range("The variances", "float64")
    return moments


def _small_finite_copy(data: DataMatrix) -> Array | None:
    """Return a copy of a batch that can wait; later is too late to refuse it."""
    if data.n >= _GATHER_ROWS // 2:
        return None
    spec, xp, x = data.spec, data.spec.xp, data.read(slice(0, data.n))
    if spec.bits == 32:  # the squares of these always fit the state
        copy = xp.astype(x, float_type(x), copy=True)
        return copy if math.isfinite(spec.probe(copy)) else None
    copy = spec.copy(x)
    flat = xp.reshape(copy, (-1,))
    size = float(flat @ flat)
    # Values so extreme that a square may leave the range are measured at once too.
    usual = 1e-200 < size < 1e200 or size == 0 == xp.count_nonzero(flat)
    return copy if usual else None


def _warn_of_doubt(model: Model, eps: float) -> None:
    values = spectrum_on_host(model)[0][: int(model.cache["rank"].item())]
    bound = (64 + math.sqrt(model.d)) * eps
    if doubtful := int((values < bound * values[:1]).sum()):
        wider = ", refit with compute_dtype='float64'" if eps > 2.0**-52 else ""
        warn(
            f"{doubtful} of {model.k} variances are below {bound:.1e} of the first, the "
            f"error bound of a single pass. Lower n_components{wider}, or use PCA on an "
            "array that can be read twice."
        )
