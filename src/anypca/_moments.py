"""Weight, mean and covariance: measured from rows, and merged."""

import math
from dataclasses import dataclass, replace

from ._backend import RUN, Array, Place, Scratch, Sparse, gram, lazy, place_of
from ._rows import Rows, cut, scatter_bytes
from ._validation import check_finite, out_of_range


@dataclass(frozen=True, eq=False)
class Moments:
    """The first two moments of some rows, in float64.

    The mean is `origin + offset`, left unadded so that a large mean keeps the digits
    of a small spread.
    """

    weight: float
    live: int  # rows with any weight
    origin: Array
    offset: Array
    covariance: Array  # divided by `weight`; d × d, or only its diagonal
    eps: float  # of the least precise products that went in

    @property
    def place(self) -> Place:
        return place_of(self.origin)

    @lazy
    def variances(self) -> Array:
        return _diagonal(self.place, self.covariance)

    def to(self, wide: Place) -> "Moments":
        return replace(
            self,
            origin=wide.put(self.origin),
            offset=wide.put(self.offset),
            covariance=wide.put(self.covariance),
        )


def merge(a: Moments | None, b: Moments | None) -> Moments | None:
    """Return the moments of two sets of rows together, in the place of the first."""
    if a is None or b is None:
        return a or b
    b = b.to(a.place)
    if a.weight < b.weight:  # the heavier side's origin is nearer the joint mean
        a, b = b, a
    weight = a.weight + b.weight
    p, q = a.weight / weight, b.weight / weight
    step = (b.origin - a.origin) + (b.offset - a.offset)
    between = math.sqrt(p * q) * step
    covariance = between[:, None] * between
    covariance += p * a.covariance
    covariance += q * b.covariance
    offset = a.offset + q * step
    origin = a.origin + offset
    offset = (a.origin - origin) + offset
    eps = max(a.eps, b.eps)
    return _in_range(Moments(weight, a.live + b.live, origin, offset, covariance, eps))


def measure(rows: Rows, *, full: bool, bits: int | None = None) -> Moments:
    """Return the moments of `rows`, in one pass unless the data is awkward.

    Rows are centred on a rough mean before any product, which is what keeps the
    digits. The pass is repeated if that guess was poor or a square left the range.
    `bits` asks for products in another float type than that of the rows.
    """
    if bits == 64:
        rows = replace(rows, place=rows.place.widest)
    place, wide, xp = rows.place, rows.place.wide, rows.place.wide.xp
    inner = place.with_bits(bits) if bits else place
    sparse = isinstance(rows.data, Sparse) and not full
    rows = replace(rows, shift=place.zeros(rows.d) if sparse else _rough_mean(rows))
    for _ in range(5):
        sums, products = (
            _sparse_sums(rows) if sparse else _dense_sums(rows, inner, full)
        )
        offset = sums / rows.weights.mass
        products /= rows.weights.mass
        squares = _diagonal(wide, products)
        if rows.gain is None and _unsafe(wide if sparse else inner, offset, squares):
            check_finite(rows)
            rows = replace(rows, gain=_safe_gain(rows))
            continue
        off_centre = bool(xp.any(offset**2 > 0.75 * squares))
        products -= offset[:, None] * offset if full else offset**2
        if rows.gain is not None:
            unit = 1 / wide.put(rows.gain)
            offset = offset * unit
            products = products * (unit[:, None] if full else unit) * unit
        origin = wide.put(rows.shift)
        if not off_centre:
            break
        rows = replace(rows, shift=place.put(origin + offset))
    if rows.gain is not None:
        # A variance that underflowed must not pass for a constant column.
        lost = wide.put((squares > 0) & (_diagonal(wide, products) < wide.tiny))
        products += wide.tiny * (lost * wide.eye(rows.d) if full else lost)
    weight, live = rows.weights.total, rows.weights.live
    return _in_range(Moments(weight, live, origin, offset, products, inner.eps))


def _diagonal(place: Place, products: Array) -> Array:
    return (
        place.xp.linalg.diagonal(products) + 0 if products.ndim == 2 else products + 0
    )


def _in_range(moments: Moments) -> Moments:
    if not math.isfinite(moments.place.xp.sum(moments.variances)):
        raise out_of_range("The variances", "float64")
    return moments


def _rough_mean(rows: Rows) -> Array:
    """Estimate the mean from a few runs of rows; exact for a constant column."""
    xp, n, heaviest = rows.place.xp, rows.n, rows.weights.heaviest
    anchor = rows.place.put(rows.raw(slice(heaviest, heaviest + 1)))[0, :]
    near = replace(rows, shift=anchor)
    # Reading a small input again is quicker than gathering a fairer sample of it.
    count, length = (1, 32) if n * rows.d <= 2**15 else (8, max(2, math.isqrt(n) // 4))
    total, mass = 0.0, 1.0  # the anchor counts too
    for start in range(0, n, max(length, math.ceil(n / count))):
        run = slice(start, min(start + length, n))
        roots = rows.roots(run)[:, 0]
        total, mass = total + roots @ near.block(run), mass + roots @ roots
    guess = anchor + total / mass
    return xp.where(xp.isfinite(guess), guess, anchor)


def _dense_sums(rows: Rows, place: Place, full: bool) -> list[Array]:
    def term(span: slice, scratch: Scratch) -> tuple[Array, Array]:
        z = place.put(rows.block(span, None, scratch))
        roots = place.put(rows.roots(span))
        sums = _column_sums(place, z, roots)
        if full:
            return sums, gram(place, z)
        z *= z
        return sums, _column_sums(place, z, place.xp.ones_like(roots))

    if full:
        return rows.sum_over(rows.spans(least=RUN), term, scatter_bytes(rows.d))
    return rows.sum_over(rows.spans(least=16), term, 256 * rows.d)


def _column_sums(place: Place, z: Array, factors: Array) -> Array:
    """Return `factors.T @ z` as a vector, in short runs so that rounding stays small."""
    xp, (rows, d) = place.xp, z.shape
    whole = rows - rows % RUN
    if rows <= RUN or place.bits == 64:
        return factors[:, 0] @ z
    runs = xp.reshape(z[:whole, :], (-1, RUN, d))
    sums = xp.reshape(factors[:whole, :], (-1, 1, RUN)) @ runs
    total = xp.sum(sums[:, 0, :], axis=0, dtype=place.widest.dtype)
    return total if whole == rows else total + factors[whole:, 0] @ z[whole:, :]


def _sparse_sums(rows: Rows) -> list[Array]:
    """Return the sums that dense blocks would give, from the stored entries alone."""
    assert isinstance(rows.data, Sparse)
    data, wide, weights = rows.data, rows.place.wide, rows.weights
    xp, shift = wide.xp, wide.put(rows.shift)
    gain = wide.ones(rows.d) if rows.gain is None else wide.put(rows.gain)
    plain = weights.roots is None and rows.gain is None and not xp.any(shift != 0)

    def term(span: slice, _: Scratch) -> tuple[Array, ...]:
        part = data.rows(span)
        z = wide.put(part.values)
        if plain:
            return part.column_sums(z), part.column_sums(z * z)
        w = xp.ones_like(z)
        if weights.roots is not None:
            w = weights.roots[span, 0][part.row_numbers()] ** 2
        z = xp.where(w > 0, (z - shift[part.columns]) * gain[part.columns], w)
        return tuple(map(part.column_sums, (w * z, w * z * z, w, xp.sign(w))))

    sums, squares, *stored = rows.sum_over(sparse_spans(rows), term)
    if plain:
        return [sums, squares]
    # Counting entries, not weights, keeps a full column's missing mass exactly zero.
    missing = xp.where(stored[1] < weights.live, weights.mass - stored[0], 0 * shift)
    gap = shift * gain
    return [sums - missing * gap, squares + missing * gap * gap]


def sparse_spans(rows: Rows) -> list[slice]:
    """Cut sparse rows into blocks whose entries outweigh a dense result's d."""
    assert isinstance(rows.data, Sparse)
    entries = max(2**18 if rows.place.on_host else 2**27, 8 * rows.d)
    return cut(rows.n, max(1, entries * rows.n // max(rows.data.stored, entries)))


def _unsafe(place: Place, offset: Array, squares: Array) -> bool:
    """Say whether squares overflowed or underflowed, or the data is not finite."""
    xp = place.wide.xp
    least = place.tiny / place.eps
    if xp.all((squares >= least) & (squares < math.inf)):
        return False
    small = squares < least
    lost = small & ((offset != 0) | (squares != 0))
    return bool(xp.any(lost | ~xp.isfinite(squares)) | xp.all(small))


def _safe_gain(rows: Rows) -> Array:
    """Return powers of two, exact factors, that bring each column to about 1."""
    place, wide, xp = rows.place, rows.place.wide, rows.place.xp
    peak = place.zeros(rows.d)
    for span in rows.spans():
        peak = xp.maximum(peak, xp.max(xp.abs(rows.block(span)), axis=0))
    peak = xp.where(peak > 0, xp.clip(peak, place.tiny, 1 / place.tiny), peak + 1)
    return place.put(2.0 ** -wide.xp.floor(wide.xp.log2(wide.put(peak))))
