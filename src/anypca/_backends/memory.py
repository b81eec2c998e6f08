"""Refuse a workspace or a result that the machine or the device cannot hold."""

import math
import os
import sys
from pathlib import Path

from .spec import ArraySpec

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


def fits(spec: ArraySpec, size: float, *, eigh: int = 0) -> bool:
    """Say whether a device can hold `size` bytes, and decompose a matrix of `eigh` rows."""
    has_room = size <= _ALWAYS_FITS or size <= capacity(spec)
    return has_room and eigh <= spec.hardware.largest_eigh


def require(
    spec: ArraySpec, size: float, task: str, remedy: str, *, eigh: int = 0
) -> None:
    """Raise unless a task `fits`. Every refusal for size is made here."""
    if not fits(spec, size):
        raise WorkspaceError(
            f"{task} needs about {size / 2**30:,.1f} GiB, but there are only "
            f"{capacity(spec) / 2**30:,.1f} GiB. {remedy}"
        )
    if eigh > (most := spec.hardware.largest_eigh):
        raise WorkspaceError(
            f"{task} must decompose a matrix of {eigh:,} × {eigh:,}, but the GPU's solver "
            f"takes at most {most:,} rows. {remedy}"
        )


def require_result(
    spec: ArraySpec, shape: tuple[int, ...], remedy: str, *, copies: float = 1
) -> None:
    """Raise unless so many copies of a result fit, in the type of `spec`."""
    if (size := copies * math.prod(shape) * spec.bits / 8) > _ALWAYS_FITS:
        sides = " × ".join(f"{side:,}" for side in shape)
        require(spec, size, f"A result of {sides}", remedy)


def require_square(
    spec: ArraySpec, d: int, remedy: str, *, stack: tuple[int, ...] = ()
) -> None:
    """Raise unless a d × d result can be made, which takes 3 copies in float64."""
    require_result(spec, (*stack, d, d), remedy, copies=3 * 64 / spec.bits)
