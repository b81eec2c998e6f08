"""Keep ambient settings (autocast, TF32, the current GPU) out of a computation."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from .place import Place


class Override:
    """A process-wide setting, changed by its first user and restored by its last."""

    def __init__(self, change: Callable[[], Callable[[], None]]) -> None:
        self._change = change
        self.lock = threading.Lock()
        self.users = 0
        if hasattr(os, "register_at_fork"):
            # A fork waits for the lock, or its child could inherit half a change.
            os.register_at_fork(
                before=self.lock.acquire,
                after_in_parent=self.lock.release,
                after_in_child=self._forget_users,
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self._restore = self._change()
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self._restore()

    def _forget_users(self) -> None:
        # The threads that held the setting do not exist in a forked child.
        self.lock.release()
        if self.users:
            self.users = 0
            self._restore()


def _exact_torch() -> Callable[[], None]:
    backends = sys.modules["torch"].backends
    lowered: list[tuple[Any, str]] = []
    # Only fp32_precision reflects every switch; the older getters can raise.
    for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
        precision = matmul.fp32_precision
        if precision not in ("ieee", "none"):
            matmul.fp32_precision = "none"
            # Writing back an inherited value would pin it.
            inherited = matmul.fp32_precision == precision
            lowered.append((matmul, "none" if inherited else precision))
            matmul.fp32_precision = "ieee"

    def restore() -> None:
        for matmul, precision in lowered:
            matmul.fp32_precision = precision

    return restore


def _exact_cupy() -> Callable[[], None]:
    core = sys.modules["cupy"]._core
    before = core.get_compute_type(np.float32)
    core.set_compute_type(np.float32, 1)  # COMPUTE_TYPE_DEFAULT: no TF32
    return lambda: core.set_compute_type(np.float32, before)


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
