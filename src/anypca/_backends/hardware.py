"""What each kind of card is good at, and what its libraries cannot do."""

import math
import os
from dataclasses import dataclass
from typing import Literal, TypeAlias

# The precision to which a float32 matrix product rounds its inputs.
MatmulType: TypeAlias = Literal["float32", "tf32", "half"]

# cuSOLVER's `eigh` is reported to fail on a matrix of a few more rows than the first of
# these, whatever the memory, and on a stack of a few times the second.
_CUSOLVER_ROWS, _CUSOLVER_MATRICES = 23_000, 4096
_TF32_OVERRIDES: dict[str, MatmulType] = {"0": "float32", "1": "tf32"}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a device is good at.

    The choice of method depends on these facts and not on timings, so results are
    reproducible.
    """

    on_host: bool = False
    # In bytes; 0 if the device has no memory of its own, or its size is unknown.
    memory: float = 0.0
    fast_float64: bool = False  # multiplies float64 about as fast as float32
    slow_float64: bool = False  # at least 16 times slower than float32
    # Half types that it can multiply with a float32 result.
    half_products: tuple[str, ...] = ()
    ignores_tf32: bool = False  # the card has no TF32, so the setting does not matter
    is_nvidia: bool = False

    @property
    def largest_eigh(self) -> float:
        """The most rows that a matrix given to `eigh` may have."""
        return _CUSOLVER_ROWS if self.is_nvidia else math.inf

    @property
    def eighs_at_once(self) -> int | None:
        """The most matrices that one call of `eigh` may take, if there is a limit."""
        return _CUSOLVER_MATRICES if self.is_nvidia else None

    def matmul_type(self, asked: MatmulType) -> MatmulType:
        """Return the precision of float32 products, given the one a library asks for."""
        if asked == "half":
            return asked
        if self.ignores_tf32:
            return "float32"
        if self.is_nvidia:  # cuBLAS obeys this variable, whatever it is asked
            return _TF32_OVERRIDES.get(
                os.environ.get("NVIDIA_TF32_OVERRIDE", ""), asked
            )
        return asked


def nvidia(name: str, capability: tuple[int, int], memory: float) -> Hardware:
    """Describe a CUDA card."""
    # These share the H100's chip, with most of its float64 units disabled.
    capped = not {"H20", "H800"}.isdisjoint(name.replace("-", " ").split())
    halves = ("float16", "bfloat16")[: (capability >= (7, 0)) + (capability >= (8, 0))]
    fast = capability in ((8, 0), (9, 0)) and not capped
    half_rate = capability in ((6, 0), (7, 0), (10, 0))  # P100, V100 and B200
    return Hardware(
        memory=memory,
        fast_float64=fast,
        slow_float64=not (fast or half_rate),
        half_products=halves,
        ignores_tf32=capability < (8, 0),
        is_nvidia=True,
    )


def amd(architecture: str, memory: float) -> Hardware:
    """Describe a ROCm card by its `gcnArchName`, such as "gfx942:sramecc+:xnack-"."""
    return Hardware(
        memory=memory,
        fast_float64=architecture.startswith(("gfx90a", "gfx94")),  # MI200 and MI300
        slow_float64=architecture.startswith("gfx1"),  # Radeon
        ignores_tf32=not architecture.startswith(("gfx94", "gfx95")),
    )
