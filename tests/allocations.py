"""Measure the peak of a call's Python and NumPy allocations."""

import tracemalloc


def allocated(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
