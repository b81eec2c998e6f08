"""Split NumPy work over threads, each with a single-threaded BLAS.

OpenBLAS gains little from its own threads on a narrow product, and NumPy centres a
block on one core. Splitting the rows keeps every core busy in both.

OpenBLAS has one thread limit for the whole process. If another thread saved and restored
the limit while we had lowered it, as scikit-learn's KMeans does, our limit would stay in
force. So we lower it only while no other thread can run a user's code.
"""

import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from .numpy import HOST, NumPySpec
from .spec import ArraySpec

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beyond this many bytes of buffers in all, BLAS's own threads do the work.
_BUFFERS = 128 * 2**20
CORES = os.cpu_count() or 1
_held: dict[Any, int] = {}  # each BLAS's original thread count, while it is limited


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _counts() -> dict[Any, int]:
    return {library: library.num_threads for library in _blas().lib_controllers}


def _set(counts: dict[Any, int]) -> None:
    for library, count in counts.items():
        library.set_num_threads(count)
    # threadpoolctl ignores limits from every other thread until one of its contexts has
    # exited, so enter and exit an empty one.
    with _blas().select(filepath=[]).limit():
        pass


def _alone() -> bool:
    """Say whether all other threads belong to Jupyter, tqdm, a debugger or Dask's pool."""
    me = threading.current_thread()
    # Dask's default pool works for the main thread alone.
    pool = getattr(sys.modules.get("dask.threaded"), "default_pool", None)
    ours = {me, *getattr(pool, "_threads", ())}
    return me is threading.main_thread() and all(
        thread in ours
        or type(thread).__module__.startswith(("tqdm.", "IPython.", "ipykernel."))
        or getattr(thread, "is_pydev_daemon_thread", False)
        for thread in threading.enumerate()
    )


def workers(spec: ArraySpec, tasks: int, bytes_each: int) -> int:
    """Return how many threads to split `tasks` over: as many as BLAS may use, or 1."""
    if tasks < 2 or not isinstance(spec, NumPySpec) or not _alone():
        return 1
    allowed = min(CORES, min((_held or _counts()).values(), default=1))
    return allowed if tasks >= allowed and allowed * bytes_each <= _BUFFERS else 1


def one_blas_thread(workers: int) -> AbstractContextManager[None]:
    """Limit BLAS to one thread while we use several, as its idle threads busy-wait."""
    return _limited() if workers > 1 and not _held else nullcontext()


def beside(spec: ArraySpec) -> AbstractContextManager[None]:
    """Keep BLAS's threads asleep while another library's work on the CPU is to follow.

    They would busy-wait through that work. Our own threads take their place.
    """
    return one_blas_thread(workers(HOST, CORES, 0) if spec.hardware.on_host else 1)


@contextmanager
def _limited() -> Iterator[None]:
    before = _counts()
    try:
        _held.update(before)
        _set(dict.fromkeys(before, 1))
        yield
    finally:
        _held.clear()
        try:
            _set(before)
        finally:
            _set(before)  # Ctrl-C may have interrupted the first call


def share(
    work: Callable[[Iterator[Item]], Result], items: Sequence[Item], count: int
) -> list[Result]:
    """Run `work` on `count` fixed parts of `items`, so that sums are reproducible."""
    if count == 1:
        return [work(iter(items))]
    from concurrent.futures import ThreadPoolExecutor

    stop, setting = threading.Event(), threading.Lock()

    def run(index: int) -> Result:
        # MKL has a separate limit for each thread. If Ctrl-C interrupts a thread's start,
        # the pool does not wait for it, and it must not lower a limit that is restored.
        with setting:
            if index and not stop.is_set():
                _set({library: 1 for library, now in _counts().items() if now > 1})
        part = items[index * len(items) // count : (index + 1) * len(items) // count]
        return work(item for item in part if not stop.is_set())

    # A new pool for each call is safe after a fork. Copying the context gives each thread
    # NumPy's error state.
    with one_blas_thread(count), ThreadPoolExecutor(count - 1) as pool:
        try:
            others = [
                pool.submit(contextvars.copy_context().run, run, index)
                for index in range(1, count)
            ]
            return [run(0), *(other.result() for other in others)]
        finally:
            with setting:
                stop.set()
