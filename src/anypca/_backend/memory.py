"""Refuse a workspace that the machine or the device cannot hold."""

import math
import os
import sys
from pathlib import Path

from .place import Place

_ALWAYS_FITS = 2**28
_CONTAINER_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


class WorkspaceError(MemoryError, ValueError):
    """A request needs more memory than there is."""


def capacity(place: Place) -> float:
    """Return the bytes of memory that a place has in all."""
    if place.library == "cupy":
        return float(place.device.mem_info[1])
    if place.library == "torch" and place.device.type == "cuda":
        return float(sys.modules["torch"].cuda.mem_get_info(place.device)[1])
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


def fits(place: Place, size: float) -> bool:
    return size <= _ALWAYS_FITS or size <= capacity(place)


def require(place: Place, size: float, task: str, remedy: str) -> None:
    """Raise unless `size` bytes can be had."""
    if not fits(place, size):
        raise WorkspaceError(
            f"{task} needs about {size / 2**30:,.1f} GiB, but there are only "
            f"{capacity(place) / 2**30:,.1f} GiB. {remedy}"
        )
