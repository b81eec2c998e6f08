"""The ladder: the kernels that serve some rows, cheapest first, and how to climb it.

Every route takes its kernels from `ladder`, and moves up while the error that a kernel
states is too large. Routes differ only in when they can tell that:

- rows in memory are judged by their solution (`_fit/pipeline.py`);
- a batch is judged before it is let go (`allowance.py`);
- the whitening layer is judged by its result;
- a file's covariance starts at the top, as a second pass would cost more than that.
"""

from .._backends import HOST, split
from .._data import DataMatrix, Dense, blocks
from .kernels import Bytes, Kernel, Split, TensorCores, Whole

# A pass on tensor cores may fail its check and be repeated. Only an input with at least
# this many entries is worth that risk.
HALF_PRODUCT_ENTRIES = 2**24
# Up to this many multiplications, a pass costs less than planning one would.
SMALL_WORK = 2**23

Ladder = tuple[Kernel, ...]


def ladder(
    rows: DataMatrix, *, covariance: bool, uncentred: bool = False, thin: bool = False
) -> Ladder:
    """Return the kernels for the covariance, or else for a Gram matrix or Krylov.

    `uncentred` allows tensor cores. `thin` products are bound by memory traffic, which
    float64 would double however fast a card multiplies it.
    """
    spec, widest = rows.spec, rows.spec.accumulation
    plain = Whole if is_small(rows) else Kernel
    if covariance and plain is Kernel and Bytes.serves(rows):
        return (Bytes(products=widest),)
    kernels: list[Kernel] = []
    if spec is not widest:
        is_large = uncentred and rows.n * rows.d >= HALF_PRODUCT_ENTRIES
        if covariance and is_large and TensorCores.serves(rows):
            kernels.append(TensorCores(products=spec))
        if spec.for_products() is spec and (thin or not spec.hardware.fast_float64):
            kernels.append(plain(products=spec))
        if covariance and can_split(rows):
            method = split.method_for(spec, rows.n, rows.d)
            kernels.append(Split(products=spec, method=method))
    return *kernels, plain(products=widest)


def precise(kernels: Ladder) -> Ladder:
    """Return the kernels that are more precise than float32, or else the last."""
    return tuple(k for k in kernels if k.eps < HOST.single.eps) or kernels[-1:]


def is_small(rows: DataMatrix) -> bool:
    spec, entries = rows.spec, rows.n * rows.d
    if 8 * entries > blocks.HOST_BYTES or entries * min(rows.n, rows.d) > SMALL_WORK:
        return False
    is_plain = type(rows) is Dense and rows.x.ndim == 2 and rows.weights.sqrt is None
    return is_plain and spec.hardware.on_host and spec.accumulation.bits == 64


def can_split(rows: DataMatrix) -> bool:
    """Say whether split products would make the covariance quicker than float64 ones."""
    return not rows.batch and split.pays_for_covariance(rows.spec, rows.n, rows.d)
