"""JAX."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat as compat
import numpy as np

from .hardware import Hardware
from .lazy import lazy
from .library import Array, Rule
from .spec import ArraySpec, library_of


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

    may_have_derivative = is_traced

    @staticmethod
    def with_derivatives(
        rule: Rule, values: list[Array], constants: list[Array], inputs: list[Array]
    ) -> list[Array]:
        jax = _jax()

        def forward_mode(primals: Any, tangents: Any) -> Any:
            values, constants = jax.lax.stop_gradient(primals[:2])

            def results(inputs: list[Array]) -> list[Array]:
                changes = (y - JaxSpec.detach(y) for y in rule(2, constants, inputs))
                both = zip(values, changes, strict=True)
                return [x + change.astype(x.dtype) for x, change in both]

            return jax.jvp(results, primals[2:], tangents[2:])

        attached = jax.custom_jvp(lambda values, *_: values)
        attached.defjvp(forward_mode)
        return list(attached(values, constants, inputs))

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

    def with_float64(
        self, function: Callable[..., dict[str, Array]], *arrays: Array
    ) -> dict[str, Array]:
        jax = _jax()
        if self.accumulation.bits == 64 or jax.default_backend() not in ("cpu", "gpu"):
            return function(*arrays)

        def widened(*arrays: Array) -> dict[str, Array]:
            with jax.enable_x64(True), self.exact():
                return function(*arrays)

        if not any(map(self.is_traced, arrays)):
            return widened(*arrays)
        # JAX would round to float32 if it later mapped or ran the recorded operations one
        # by one. So they are compiled together, and `vmap` records them again for a stack.
        sealed = jax.custom_batching.custom_vmap(jax.jit(widened))

        @sealed.def_vmap  # type: ignore[untyped-decorator]
        def _(size: int, is_mapped: list[bool], *arrays: Array) -> Any:
            stacks = (
                x if has_axis else self.xp.broadcast_to(x, (size, *x.shape))
                for x, has_axis in zip(arrays, is_mapped, strict=True)
            )
            results = self.with_float64(function, *stacks)
            return results, dict.fromkeys(results, True)

        return dict(sealed(*arrays))

    @property
    def calls_back(self) -> bool:
        # A callback would gather the shards of several devices. It may run in a thread
        # that lacks an `enable_x64` context, and would then round float64 arrays.
        jax = _jax()
        is_alone = jax.default_backend() == "cpu" and jax.device_count() == 1
        return bool(is_alone and not jax.config.jax_enable_x64)

    def call_back(
        self,
        function: Callable[..., dict[str, Array]],
        shapes: dict[str, tuple[int, ...]],
        *arrays: Array,
    ) -> dict[str, Array]:
        jax = _jax()
        like = {name: jax.ShapeDtypeStruct(s, self.dtype) for name, s in shapes.items()}

        def viewed(*arrays: Array) -> dict[str, Array]:
            return function(*map(np.asarray, arrays))

        return dict(
            jax.pure_callback(viewed, like, *arrays, vmap_method="broadcast_all")
        )

    def asarray(self, x: Array) -> Array:
        # A tracer has no device: it goes wherever the computation does.
        if library_of(x) is JaxSpec and (self.device is None or self.is_traced(x)):
            return x.astype(self.dtype)
        return super().asarray(x)

    def from_numpy(self, x: Array) -> Array:
        # Needs no compilation.
        return _jax().device_put(np.asarray(x, self.dtype), self.device)

    @property
    def home(self) -> ArraySpec:
        # JAX compiles each operation for each shape, so a first fit would take seconds.
        return self.host.with_bits(self.bits) if self.hardware.on_host else self

    def fastest_view(self, x: Array) -> Array:
        whole = not self.is_traced(x) and len(x.devices()) == 1
        # NumPy would fit integers in float64, which JAX may lack.
        kinds = f"float{self.bits}", f"complex{2 * self.bits}", "float16", "bfloat16"
        viewable = whole and self.home is not self and x.dtype.name in kinds
        return np.asarray(x) if viewable else self.detach(x)

    # JAX compiles a traced function outside `with_float64`, where 64-bit indices are an
    # error. So these two use none.

    def first_where(self, x: Array, mask: Array) -> Array:
        is_first = mask & (self.xp.cumsum(mask, axis=-1, dtype="int32") == 1)
        return self.xp.where(is_first, x, 0).sum(-1, x.dtype, keepdims=True)

    def descending_eigh(self, matrix: Array) -> tuple[Array, Array]:
        values, vectors = self.eigh(matrix)
        return self.xp.flip(values, axis=-1), self.xp.flip(vectors.mT, axis=-2)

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
