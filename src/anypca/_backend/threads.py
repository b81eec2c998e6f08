"""Split NumPy work over threads, each with a single-threaded BLAS.

OpenBLAS gains little from its own threads on a narrow product, and NumPy centres a
block on one core. Splitting the rows keeps every core busy in both.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from .override import Override, Undo
from .place import Place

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
def _shared_blas() -> set[Any]:
    """Return the libraries with one limit for the process; MKL has one per thread."""
    elsewhere: list[dict[str, Any]] = []
    other = threading.Thread(target=lambda: elsewhere.extend(_blas().info()))
    with _blas().limit(limits=1):
        other.start()
        other.join()
        return {each for each in _blas().lib_controllers if each.info() in elsewhere}


def _set(counts: dict[Any, int]) -> None:
    for library, count in counts.items():
        library.set_num_threads(count)


def _set_shared(counts: dict[Any, int]) -> None:
    _set(counts)
    # Until some `with` ends, threadpoolctl ignores limits from every other thread.
    with _blas().select(filepath=[]).limit():
        pass


def _limit_shared(undo: Undo) -> None:
    _limit.allowed = _blas_threads()
    before = {library: library.num_threads for library in _shared_blas()}
    undo.append(partial(_set_shared, before))
    _set_shared(dict.fromkeys(before, 1))


@contextmanager
def _limit_this_thread() -> Iterator[None]:
    """Limit the libraries that `_limit`, which must be held, does not reach."""
    others = set(_blas().lib_controllers) - _shared_blas()
    before = {library: library.num_threads for library in others}
    try:
        _set(dict.fromkeys(before, 1))
        yield
    finally:
        try:
            _set(before)
        finally:
            _set(before)  # Ctrl-C may have cut the first short


def _blas_threads() -> int:
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


class _Limit(Override):
    allowed = 1


_limit = _Limit(_limit_shared)


def workers(place: Place, tasks: int, bytes_each: int) -> int:
    """Return how many threads to split `tasks` over: as many as BLAS may use, or 1."""
    if place.library != "numpy" or tasks < 2:
        return 1
    with _limit.lock:
        allowed = _limit.allowed if _limit.changed else _blas_threads()
    allowed = min(allowed, _CORES)
    # BLAS's own threads do nearly as well on large blocks, so a few are left to them.
    enough = tasks >= allowed * (1 if bytes_each < 2**24 else 4)
    return allowed if enough and allowed * bytes_each <= _BUFFERS else 1


@contextmanager
def one_blas_thread(wanted: bool = True) -> Iterator[None]:
    """Keep BLAS to one thread; its idle ones would spin on the cores that ours need."""
    if wanted:
        with _limit.held(), _limit_this_thread():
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
        with _limit_this_thread():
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
