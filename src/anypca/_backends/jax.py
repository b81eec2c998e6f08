"""JAX."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat as compat
import numpy as np

from .hardware import Hardware
from .lazy import lazy
from .portable import Array, ArraySpec, NDArray, Unchanged, library_of


def _jax() -> Any:
    return sys.modules["jax"]


class JaxSpec(ArraySpec):
    owns = staticmethod(compat.is_jax_array)

    @staticmethod
    def locate(x: Array) -> tuple[Any, Any]:
        device, jax = compat.device(x), _jax()
        # The fit's small arrays are replicated on every shard.
        if isinstance(device, jax.NamedSharding):
            device = jax.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
        return device, (device, jax.config.jax_enable_x64)

    @staticmethod
    def to_numpy(x: Array) -> Array:
        return np.asarray(x)

    @staticmethod
    def is_traced(x: Array) -> bool:
        return isinstance(x, _jax().core.Tracer)

    @staticmethod
    def detach(x: Array) -> Array:
        return _jax().lax.stop_gradient(x) if JaxSpec.is_traced(x) else x

    @lazy
    def hardware(self) -> Hardware:
        device = next(iter(getattr(self.device, "device_set", [self.device])))
        # A tracer has no device, and most likely runs on the default one.
        card = device or _jax().devices()[0]
        if "cuda" in card.client.platform_version:
            is_old = float(card.compute_capability) < 8
            return Hardware(is_nvidia=True, ignores_tf32=is_old)
        return Hardware(on_host=getattr(device, "platform", "") == "cpu")

    @contextmanager
    def exact(self, *, host: bool = True) -> Iterator[None]:
        if self.matmul_type() != "float32" and self.accumulation.bits == 32:
            raise ValueError(
                "NVIDIA_TF32_OVERRIDE=1 makes float32 products too coarse, and JAX has no "
                "float64 to use instead. Unset that variable, or set jax_enable_x64."
            )
        with super().exact(), _jax().default_matmul_precision("highest"):
            yield

    def asarray(self, x: Array) -> Array:
        # A tracer has no device: it goes wherever the computation does.
        if library_of(x) is JaxSpec and (self.device is None or self.is_traced(x)):
            return x.astype(self.dtype)
        return super().asarray(x)

    def from_numpy(self, x: Array) -> Array:
        # Needs no compilation.
        return _jax().device_put(np.asarray(x, self.dtype), self.device)

    def fastest_view(self, x: Array) -> Array:
        # JAX compiles each operation for each shape, so a first fit would take seconds.
        whole = not self.is_traced(x) and len(x.devices()) == 1
        kinds = f"float{self.bits}", f"complex{2 * self.bits}"
        viewable = whole and self.hardware.on_host and x.dtype.name in kinds
        return np.asarray(x) if viewable else self.detach(x)

    def watch(self, matrix: Array, at: NDArray, vectors: list[Array]) -> Unchanged:
        return lambda _: True  # JAX arrays are immutable

    def true_indices(self, mask: Array) -> Array:
        # JAX's `nonzero` refuses an array on a mesh with explicit axes.
        return _jax().device_put(np.flatnonzero(np.asarray(mask)), self.device)

    def is_sharded(self, x: Array) -> bool:
        return not self.is_traced(x) and not x.is_fully_replicated

    def rows(self, x: Array, start: int, stop: int) -> Array:
        if not self.is_sharded(x):
            return x[start:stop]
        # A slice across shards would either gather all the shards or raise an error.
        block = self.xp.zeros((stop - start, *x.shape[1:]), x.dtype, device=self.device)
        for shard in x.addressable_shards:
            first, last, _ = shard.index[0].indices(len(x))
            low, high = max(start, first), min(stop, last)
            if low < high and not shard.replica_id:
                part = shard.data[low - first : high - first]
                where = slice(low - start, high - start), *shard.index[1:]
                block = block.at[where].set(_jax().device_put(part, self.device))
        return block
