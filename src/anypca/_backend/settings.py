"""Keep ambient settings (autocast, TF32, the current GPU) out of a computation."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from .override import Override, Undo
from .place import Place


def _exact_torch(undo: Undo) -> None:
    backends = sys.modules["torch"].backends
    # Only fp32_precision reflects every switch; the older getters can raise.
    for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
        precision = matmul.fp32_precision
        if precision not in ("ieee", "none"):
            undo.append(partial(setattr, matmul, "fp32_precision", precision))
            matmul.fp32_precision = "none"
            if matmul.fp32_precision == precision:
                # Writing back an inherited value would pin it.
                undo[-1] = partial(setattr, matmul, "fp32_precision", "none")
            matmul.fp32_precision = "ieee"


def _exact_cupy(undo: Undo) -> None:
    core = sys.modules["cupy"]._core
    before = core.get_compute_type(np.float32)
    undo.append(partial(core.set_compute_type, np.float32, before))
    core.set_compute_type(np.float32, 1)  # COMPUTE_TYPE_DEFAULT: no TF32


_TORCH = Override(_exact_torch)
_CUPY = Override(_exact_cupy)


def full_precision(place: Place) -> AbstractContextManager[Any]:
    """Compute in the stated type on the array's own device, with failures raised."""
    # Overflow and NaN are looked for in results, and worded there.
    quiet = np.errstate(all="ignore")
    return quiet if place.library == "numpy" else _exact(place, quiet)


@contextmanager
def _exact(place: Place, quiet: AbstractContextManager[Any]) -> Iterator[None]:
    with quiet, ExitStack() as stack:
        if place.library == "torch":
            torch = sys.modules["torch"]
            stack.enter_context(_TORCH.held())
            if torch.amp.is_autocast_available(place.device.type):
                stack.enter_context(torch.autocast(place.device.type, enabled=False))
        elif place.library == "jax":
            stack.enter_context(sys.modules["jax"].default_matmul_precision("highest"))
        elif place.library == "cupy":
            import cupyx

            stack.enter_context(place.current())
            stack.enter_context(cupyx.errstate(linalg="raise"))
            stack.enter_context(_CUPY.held())
        yield


def outside_trace() -> Any:
    """Return a context in which JAX makes real arrays, even under `jit` or `grad`."""
    jax = sys.modules.get("jax")
    return getattr(jax, "ensure_compile_time_eval", nullcontext)()
