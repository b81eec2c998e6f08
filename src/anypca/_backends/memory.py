"""Refuse a workspace that the machine or the device cannot hold."""

import math
import os
import sys
from pathlib import Path

from .portable import ArraySpec

_ALWAYS_FITS = 2**28
_CONTAINER_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


class WorkspaceError(MemoryError, ValueError):
    """A request needs more memory than there is."""


def capacity(spec: ArraySpec) -> float:
    """Return the total memory of a device, in bytes."""
    if spec.hardware.memory:
        return spec.hardware.memory
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return float(min(limit for limit in limits if limit > 0))


def fits(spec: ArraySpec, size: float) -> bool:
    return size <= _ALWAYS_FITS or size <= capacity(spec)


def too_large(spec: ArraySpec, size: float, task: str, remedy: str) -> WorkspaceError:
    return WorkspaceError(
        f"{task} needs about {size / 2**30:,.1f} GiB, but there are only "
        f"{capacity(spec) / 2**30:,.1f} GiB. {remedy}"
    )


def check_eigh(spec: ArraySpec, size: int, task: str, remedy: str) -> None:
    """Raise if the device cannot decompose a matrix of `size` rows, whatever its memory."""
    if size > (most := spec.hardware.largest_eigh):
        raise WorkspaceError(
            f"{task} must decompose a matrix of {size:,} × {size:,}, but the GPU's solver "
            f"takes at most {most:,} rows. {remedy}"
        )


def check_square(spec: ArraySpec, d: int, name: str, remedy: str) -> None:
    """Raise if a d × d result cannot fit in memory. Making it takes 3 float64 copies."""
    if not fits(spec, size := 3 * 8.0 * d * d):
        raise too_large(spec, size, f"{name} of {d:,} × {d:,}", remedy)
