"""Time contenders in turn, and report each one's time, error and memory."""

import ctypes
import gc
import math
import re
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Call = Callable[[], Any]

ROUNDS = 7
ONLY: list[str] = []  # a route is timed only if its title has all of these words
# Idle BLAS and OpenMP threads spin for a while, which would slow the next contender.
PAUSE = 0.2
# Quick calls are repeated to fill a sample; slow ones get three samples, or just one.
SAMPLE_SECONDS, SLOW_SECONDS, SLOWEST_SECONDS = 0.1, 1.0, 5.0
_failed: list[str] = []


@dataclass(frozen=True)
class Result:
    seconds: float
    error: float | None
    memory: float


def host_memory(call: Call) -> float:
    """Return a call's peak extra bytes: as traced or, on Linux, as resident if more."""
    gc.collect()
    if sys.platform != "linux":
        return allocated(call)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    traced = allocated(call)
    return max(traced, _resident("VmHWM") - before)


def allocated(call: Call) -> float:
    """Return the peak of a call's Python and NumPy allocations."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def race(
    title: str, contenders: dict[str, Call], error: Callable[[Any], float], **how: Any
) -> dict[str, Result]:
    """Measure contenders, and print their times as multiples of the first one's."""
    print(f"\n### {title}", flush=True)  # above any failures
    results = measure(contenders, error, **how)
    _print(results)
    return results


def measure(
    contenders: dict[str, Call],
    error: Callable[[Any], float],
    *,
    memory: Callable[[Call], float] = host_memory,
    synchronise: Call = lambda: None,
    starts_cold: bool = False,
    promise: float = math.inf,
) -> dict[str, Result]:
    """Time contenders in turn. One that fails is reported, and has no result.

    `error` is given what a contender returns, unless that is None. A contender of
    anypca's also fails if its error exceeds `promise`. A slow warm-up counts as a sample,
    unless the first call `starts_cold`, as on a GPU that compiles its kernels then.
    """

    def timed(call: Call, repeats: int) -> tuple[float, Any]:
        time.sleep(PAUSE)
        synchronise()
        start = time.perf_counter()
        for _ in range(repeats):
            answer = call()
        synchronise()
        return (time.perf_counter() - start) / repeats, answer

    errors, warm_up = {}, {}
    failed = {}
    for name, call in contenders.items():
        try:
            warm_up[name], answer = timed(call, 1)
            errors[name] = None if answer is None else error(answer)
        except Exception as cause:  # one contender must not stop the others
            failed[name] = f"{type(cause).__name__}: {cause}"[:300]
    contenders = {name: call for name, call in contenders.items() if name not in failed}
    for name, found in errors.items():
        if name.startswith("anypca") and found is not None and not found <= promise:
            failed[name] = (
                f"Its error of {found:.1e} breaks the promise of {promise:g}."
            )
    slowest = math.inf if starts_cold else SLOWEST_SECONDS
    samples = {n: [warm_up[n]] * (warm_up[n] > slowest) for n in contenders}
    for round_ in range(ROUNDS):
        for name, call in contenders.items():
            guess = min([warm_up[name], *samples[name]])
            if (
                guess < (SLOWEST_SECONDS if round_ < 3 else SLOW_SECONDS)
                or not samples[name]
            ):
                repeats = max(1, int(SAMPLE_SECONDS / guess))
                samples[name].append(timed(call, repeats)[0])
    results = {
        name: Result(statistics.median(samples[name]), errors[name], memory(call))
        for name, call in contenders.items()
    }
    for name, cause in failed.items():
        print(f"\nFAILED {name}: {cause}", flush=True)
    _failed.extend(failed)
    return results


def failures(*, everyone: bool = False) -> str | None:
    """Return an exit message if anypca has failed anywhere, or anyone has."""
    names = [name for name in _failed if everyone or name.startswith("anypca")]
    return f"Failed: {'; '.join(names)}" if names else None


def _print(results: dict[str, Result]) -> None:
    ours = next(iter(results.values())).seconds
    print("\n| | ms | Time ratio | Error | Extra MB |")
    print("|---|--:|--:|--:|--:|")
    for name, r in results.items():
        error = "" if r.error is None else f"{r.error:.0e}"
        digits = 3 if r.seconds < 1e-4 else 2 if r.seconds < 0.01 else 0
        ms = f"{r.seconds * 1e3:,.{digits}f}"
        cells = name, ms, f"{r.seconds / ours:.2f}", error, f"{r.memory / 1e6:,.0f}"
        print(f"| {' | '.join(cells)} |", flush=True)
