"""Split NumPy work over threads, each with a single-threaded BLAS.

OpenBLAS gains little from its own threads on a narrow product, and NumPy centres a
block on one core. Splitting the rows keeps every core busy in both.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from .place import Place
from .settings import Override

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beyond this many bytes of buffers in all, BLAS's own threads do the work.
_BUFFERS = 128 * 2**20
_CORES = os.cpu_count() or 1


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@cache
def _shared_blas() -> Any:
    """Return the libraries with one limit for the process; MKL has one per thread."""
    elsewhere: list[dict[str, Any]] = []
    other = threading.Thread(target=lambda: elsewhere.extend(_blas().info()))
    with _blas().limit(limits=1):
        other.start()
        other.join()
        alike = [library for library in _blas().info() if library in elsewhere]
    return _blas().select(filepath=[library["filepath"] for library in alike])


def _limit_blas() -> Callable[[], None]:
    _limit.allowed = _blas_threads()
    limiter = _shared_blas().limit(limits=1)

    def restore() -> None:
        # Until a `with` ends, threadpoolctl ignores limits from every other thread.
        with limiter:
            pass

    return restore


def _blas_threads() -> int:
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


class _Limit(Override):
    allowed = 1


_limit = _Limit(_limit_blas)


def workers(place: Place, tasks: int, bytes_each: int) -> int:
    """Return how many threads to split `tasks` over: as many as BLAS may use, or 1."""
    if place.library != "numpy" or tasks < 2:
        return 1
    with _limit.lock:
        allowed = _limit.allowed if _limit.users else _blas_threads()
    allowed = min(allowed, _CORES)
    # BLAS's own threads do nearly as well on large blocks, so a few are left to them.
    enough = tasks >= allowed * (1 if bytes_each < 2**24 else 4)
    return allowed if enough and allowed * bytes_each <= _BUFFERS else 1


@contextmanager
def one_blas_thread(wanted: bool = True) -> Iterator[None]:
    """Keep BLAS to one thread; its idle ones would spin on the cores that ours need."""
    if wanted:
        # The second limits this thread, and on leaving lets another one restore.
        with _limit.held(), _blas().limit(limits=1):
            yield
    else:
        yield


def share(
    work: Callable[[Iterator[Item]], Result], items: Sequence[Item], count: int
) -> list[Result]:
    """Run `work` on `count` fixed shares of `items`, so that sums are repeatable."""
    if count == 1:
        return [work(iter(items))]
    from concurrent.futures import ThreadPoolExecutor

    stop = threading.Event()

    def run(index: int) -> Result:
        part = items[index * len(items) // count : (index + 1) * len(items) // count]
        with one_blas_thread():
            return work(item for item in part if not stop.is_set())

    # A fresh pool survives fork; a copied context carries NumPy's error state.
    with one_blas_thread(), ThreadPoolExecutor(count - 1) as pool:
        try:
            others = [
                pool.submit(contextvars.copy_context().run, run, index)
                for index in range(1, count)
            ]
            return [run(0), *(other.result() for other in others)]
        finally:
            stop.set()
