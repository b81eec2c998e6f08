"""JAX."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import array_api_compat as compat
import numpy as np

from .lazy import lazy
from .portable import Array, ArraySpec, Hardware


def _jax() -> Any:
    return sys.modules["jax"]


class JaxSpec(ArraySpec):
    owns = staticmethod(compat.is_jax_array)

    @staticmethod
    def locate(x: Array) -> tuple[Any, Any]:
        device, jax = compat.device(x), _jax()
        if isinstance(device, jax.NamedSharding):  # small state is whole on every shard
            device = jax.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
        return device, (device, jax.config.jax_enable_x64)

    @staticmethod
    def to_numpy(x: Array) -> Array:
        return np.asarray(x)

    @staticmethod
    def is_traced(x: Array) -> bool:
        return isinstance(x, _jax().core.Tracer)

    @lazy
    def hardware(self) -> Hardware:
        device = next(iter(getattr(self.device, "device_set", [self.device])))
        return Hardware(on_host=getattr(device, "platform", "") == "cpu")

    @contextmanager
    def exact(self) -> Iterator[None]:
        with super().exact(), _jax().default_matmul_precision("highest"):
            yield

    def is_sharded(self, x: Array) -> bool:
        return not self.is_traced(x) and not x.is_fully_replicated

    def rows(self, x: Array, start: int, stop: int) -> Array:
        if not self.is_sharded(x):
            return x[start:stop]
        # Slicing across shards would gather them all, or is refused.
        block = self.xp.zeros((stop - start, *x.shape[1:]), x.dtype, device=self.device)
        for shard in x.addressable_shards:
            first, last, _ = shard.index[0].indices(len(x))
            low, high = max(start, first), min(stop, last)
            if low < high and not shard.replica_id:
                part = shard.data[low - first : high - first]
                where = slice(low - start, high - start), *shard.index[1:]
                block = block.at[where].set(_jax().device_put(part, self.device))
        return block


def outside_trace() -> AbstractContextManager[Any]:
    """Return a context in which JAX makes real arrays, even under `jit` or `grad`."""
    jax = sys.modules.get("jax")
    return getattr(jax, "ensure_compile_time_eval", nullcontext)()
