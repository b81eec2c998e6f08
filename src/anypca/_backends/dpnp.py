"""dpnp, Intel's arrays on SYCL devices."""

import sys
from functools import partial
from typing import Any

from .library import Array
from .spec import ArraySpec


class DpnpSpec(ArraySpec):
    @staticmethod
    def owns(x: object) -> bool:
        return "dpnp" in sys.modules and isinstance(x, sys.modules["dpnp"].ndarray)

    @staticmethod
    def picklable(x: Array) -> Any:
        return _ByWayOfHost(x)


class _ByWayOfHost:
    """Neither dpnp's arrays nor its devices can be pickled, but a device's name can."""

    def __init__(self, x: Array) -> None:
        self._x = x

    def __reduce__(self) -> tuple[Any, ...]:
        device = self._x.sycl_device.filter_string
        return partial(sys.modules["dpnp"].asarray, device=device), (self._x.asnumpy(),)
