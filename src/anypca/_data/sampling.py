"""Choose a sample of rows, and find tiny columns in it before the first pass."""

import math

from .._backends import Array, ArraySpec
from .._core.centring import inverse_power_of_two

# The rough mean is taken from `_SAMPLE_RUNS` runs of consecutive rows, each of up to
# `_RUN_ENTRIES` entries.
_SAMPLE_RUNS, _RUN_ENTRIES = 8, 2**16
# A sample of the spectrum takes more and shorter runs, as neighbours are often alike.
_SHORT_RUNS, _GOLDEN_RATIO = 32, (1 + math.sqrt(5)) / 2
# For an input of up to `_SMALL_INPUT` entries, repeating the pass is quicker than gathering
# a fair sample. So its sample is only its first `_FIRST_ROWS` rows.
_SMALL_INPUT, _FIRST_ROWS = 2**15, 32


def runs_for_mean(n: int, d: int) -> list[slice]:
    if n * d <= _SMALL_INPUT:
        return [slice(0, min(n, _FIRST_ROWS))][:n]
    length = max(2, min(math.isqrt(n) // 4, _RUN_ENTRIES // d))
    return _runs(n, min(_SAMPLE_RUNS, math.ceil(n / length)), length)


def runs_for_spectrum(n: int, rows: int) -> list[slice]:
    """Return short runs of consecutive rows, with up to `rows` rows in all."""
    count = min(_SHORT_RUNS, n)
    return _runs(n, count, max(1, min(rows, n) // count))


def _runs(n: int, count: int, length: int) -> list[slice]:
    """Evenly spaced runs could all fall on one phase, such as a text's first token."""
    stride, length = n / count, min(length, n // count)
    phases = (_GOLDEN_RATIO * at % 1 for at in range(count))
    starts = [int(at * stride + p * (stride - length)) for at, p in enumerate(phases)]
    return [slice(start, start + length) for start in starts]


def lift_of_tiny_columns(spec: ArraySpec, sample: Array) -> Array | None:
    """Return an `inv_scale` for centred columns whose squares would underflow, or None.

    Trained networks have dead features, of sizes such as 1e-33.
    """
    xp = spec.xp
    sizes = spec.ones(sample.shape[0]) @ xp.abs(sample)
    tiny = (sizes > 0) & (sizes < sample.shape[0] * math.sqrt(spec.tiny) / spec.eps)
    if not xp.any(tiny):
        return None
    return spec.asarray(inverse_power_of_two(spec, xp.where(tiny, sizes, 1.0)))
