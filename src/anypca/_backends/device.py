"""A device, its float types, and the settings that change its products."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self, cast

import numpy as np

from .hardware import Hardware, MatmulType
from .lazy import lazy
from .library import Array, Library


class Device(Library):
    host: ClassVar[Any]  # NumPy in float64
    mutable = False  # arrays can be written in place
    has_current_device = False  # only the device of the innermost `exact` can be used
    has_syrk = False  # the library's `z.mT @ z` skips half of the multiplications

    def __init__(self, xp: Any, device: Any, single: Self | None = None) -> None:
        self.xp, self.device = xp, device
        self.single: Self = single or self
        self.bits = 64 if single else 32
        self.dtype = xp.float64 if single else xp.float32
        limits = np.finfo(f"float{self.bits}")
        self.eps, self.tiny = float(limits.eps), float(limits.tiny)
        self.huge = float(limits.max)

    @lazy
    def hardware(self) -> Hardware:
        return Hardware()

    @lazy
    def accumulation(self) -> Self:
        """The same device, in float64 if it has that type."""
        wider = self.bits == 32 and self._has_float64()
        return type(self)(self.xp, self.device, self) if wider else self

    @lazy
    def factorization(self) -> Self:
        """The spec for factorising small matrices: float64, on the host if need be."""
        return (
            self.accumulation if self.accumulation.bits == 64 else cast(Self, self.host)
        )

    def _has_float64(self) -> bool:
        info = self.xp.__array_namespace_info__()
        return "float64" in info.dtypes(device=self.device)

    def with_bits(self, bits: int) -> Self:
        """The spec on this device whose float type is closest to `bits` bits."""
        return self.accumulation if bits == 64 else self.single

    def matmul_type(self) -> MatmulType:
        """Return the precision that global settings now give float32 products."""
        return self.hardware.matmul_type(self._asked_matmul_type())

    def _asked_matmul_type(self) -> MatmulType:
        """Return the precision that the library's own switches ask for."""
        return "float32"

    def for_products(self) -> Self:
        """This spec, or float64 while a global setting makes float32 products coarser."""
        return self if self.matmul_type() == "float32" else self.accumulation

    def multiplies_into_float32(self, half_type: str) -> bool:
        """Say whether `scatter` can take blocks of this type as they are."""
        return half_type in self.hardware.half_products

    def exact(self, *, host: bool = True) -> AbstractContextManager[object]:
        """Return a context that overrides this thread's settings, such as autocast.

        With `host=False`, the code inside must compute only on this library's arrays, as
        NumPy's error state may be left unchanged.
        """
        return cast(Device, self.host).exact()

    def with_float64(
        self, function: Callable[..., dict[str, Array]], *arrays: Array
    ) -> dict[str, Array]:
        """Call a function of stacks with float64, if only a setting denies that type.

        Neither the arrays nor the results may be float64, or have derivatives.
        """
        return function(*arrays)

    @property
    def calls_back(self) -> bool:
        """Say whether a traced program can pass its arrays to NumPy for free."""
        return False

    def call_back(
        self,
        function: Callable[..., dict[str, Array]],
        shapes: dict[str, tuple[int, ...]],
        *arrays: Array,
    ) -> dict[str, Array]:
        """Call a function of NumPy stacks whenever the traced program runs.

        Its results have these shapes, and this spec's type.
        """
        raise NotImplementedError

    def check_traceable(self) -> None:
        """Raise if a fit cannot run under a tracer on this device, or in this release."""

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype, device=self.device)

    def ones(self, *shape: int) -> Array:
        return self.xp.ones(shape, dtype=self.dtype, device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.dtype, device=self.device)

    def asarray(self, x: Array) -> Array:
        """Return any library's array here, in this type, sharing memory if it can."""
        raise NotImplementedError
