"""Half-precision products as tensor cores make them: exact, but truncated as they add."""

import numpy as np


def truncated_product(a, b):
    """Return `a @ b` for stacks, cutting the sum down to float32 after every 8 terms."""
    a, b, total = a.astype(np.float64), b.astype(np.float64), 0.0
    for at in range(0, a.shape[-1], 8):
        total = total + a[..., at : at + 8] @ b[..., at : at + 8, :]
        total = (total.view(np.int64) & -(2**29)).view(np.float64)
    return total.astype(np.float32)
