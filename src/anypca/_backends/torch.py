"""PyTorch."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import array_api_compat as compat

from .lazy import lazy
from .portable import Array, ArraySpec, Hardware, library_of, nvidia
from .strips import strip_bytes, strip_scatter
from .sums import Buffer

_AS_IT_IS = nullcontext()


def _torch() -> Any:
    return sys.modules["torch"]


class TorchSpec(ArraySpec):
    mutable = True
    owns = staticmethod(compat.is_torch_array)

    @staticmethod
    def locate(x: Array) -> tuple[Any, Any]:
        device = x.device
        return device, device

    @staticmethod
    def to_numpy(x: Array) -> Array:
        return (x if _known_to_numpy(x) else x.float()).numpy(force=True)

    @staticmethod
    def is_sparse(x: Array) -> bool:
        return x.layout is not _torch().strided

    @staticmethod
    def is_traced(x: Array) -> bool:
        if type(x).__name__ in ("FakeTensor", "FunctionalTensor") or x.is_meta:
            return True
        return _torch().func.debug_unwrap(x, recurse=False) is not x

    @staticmethod
    def tracks_gradient(x: Array) -> bool:
        dual = _torch().autograd.forward_ad.unpack_dual
        return bool(x.requires_grad) or dual(x).tangent is not None

    @staticmethod
    def detach(x: Array) -> Array:
        return x.detach()

    @staticmethod
    def addmm(z: Array, matrix: Array, bias: Array | None, out: Array = None) -> Array:
        if bias is None or z.ndim != 2 or z.is_sparse_csr:
            return ArraySpec.addmm(z, matrix, bias)
        if out is None:
            return bias.addmm(z, matrix)
        return _torch().addmm(bias, z, matrix, out=out)

    @lazy
    def kind(self) -> str:
        return str(self.device.type)

    @lazy
    def hardware(self) -> Hardware:
        if self.kind != "cuda":
            return Hardware(on_host=self.kind == "cpu")
        card = _torch().cuda.get_device_properties(self.device)
        if _torch().version.hip:
            return Hardware(memory=card.total_memory)
        return nvidia(card.name, (card.major, card.minor), card.total_memory)

    def for_products(self) -> ArraySpec:
        backends = _torch().backends
        switches = backends.cuda if self.kind == "cuda" else backends.mkldnn
        # Only fp32_precision reflects every switch; the older getters can raise.
        lowered = switches.matmul.fp32_precision not in ("ieee", "none")
        return self.accumulation if lowered else self

    @lazy
    def _autocast(self) -> str | None:
        kind: str = self.device.type
        return kind if _torch().amp.is_autocast_available(kind) else None

    def exact(self, *, host: bool = True) -> AbstractContextManager[object]:
        if (kind := self._autocast) and _torch().is_autocast_enabled(kind):
            return _both(super().exact(), _torch().autocast(kind, enabled=False))
        return super().exact() if host else _AS_IT_IS

    def from_numpy(self, x: Array) -> Array:
        y = _torch().from_numpy(x)
        return y if self.kind == "cpu" else y.to(self.device)

    def copy(self, x: Array) -> Array:
        torch = _torch()
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # or it could never take part in training
                return self.copy(x)
        if library_of(x) is not TorchSpec or x.device != self.device:
            return self.asarray(x)
        compact = torch.contiguous_format
        return x.detach().to(self.dtype, copy=True, memory_format=compact)

    def fastest_view(self, x: Array) -> Array:
        # NumPy's syrk halves the multiplications, and a CPU tensor is viewed for free.
        viewable = self.kind == "cpu" and not self.is_sparse(x) and _known_to_numpy(x)
        return x.numpy(force=True) if viewable else x.detach()

    def is_contiguous(self, x: Array) -> bool:
        return bool(x.is_contiguous())

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        if buffer is None:
            return self.asarray(x) - shift
        out = buffer.shaped(self, x.shape)
        # A GPU widens as it subtracts; a CPU would first make a copy of its own.
        widens = self.kind != "cpu" and x.is_floating_point() and x.itemsize > 1
        if x.dtype == self.dtype or widens:
            return _torch().sub(x, shift, out=out)
        return out.copy_(x).sub_(shift)

    def probe(self, y: Array) -> Array:
        y = y.detach() if y.requires_grad else y
        return (y.sum() if y.itemsize > 2 else super().probe(y)).item()

    def keep_rows(self, z: Array, keep: Array) -> Array:
        return z.masked_fill_(~keep, 0)

    def scatter(self, blocks: Iterable[tuple[Array, Array | None]]) -> list[Array]:
        # Before macOS 15, MPS would add to a copy of a strided lane.
        old = self.kind == "mps" and not _torch().backends.mps.is_macos_or_newer(15, 0)
        if old or self.hardware.on_host:
            return super().scatter(blocks)
        return strip_scatter(self, _add_product, blocks)

    def panel_bytes(self, width: int) -> float:
        return strip_bytes(self, width)

    # array-api-compat spends three more launches on indices that may be negative.

    def take_rows(self, x: Array, order: Array) -> Array:
        return x.gather(-2, order[..., None].expand(*order.shape, x.shape[-1]))

    def first_where(self, x: Array, mask: Array) -> Array:
        return x.gather(-1, mask.to(_torch().uint8).argmax(-1, keepdim=True))

    def svd(self, x: Array) -> Array:
        # CUDA's default driver loses small values; no other device takes this one.
        driver = "gesvd" if self.kind == "cuda" and x.ndim == 2 else None
        return _torch().linalg.svd(x, full_matrices=False, driver=driver)

    def csr_parts(self, x: Any) -> tuple[Array, Array, Array]:
        if self.kind == "mps":
            raise TypeError("MPS has no compressed sparse tensors. Pass X.cpu().")
        x = x.detach().to_sparse_csr()
        return x.values(), x.col_indices(), x.crow_indices()

    def csr_pair(self, parts: tuple[Array, ...], shape: tuple[int, int]) -> Any:
        matrix = _torch().sparse_csr_tensor(
            *parts[::-1], shape, device=self.device, check_invariants=False
        )
        return matrix, lambda: matrix.t().to_sparse_csr()

    def column_sums(self, columns: Array, entries: Array, width: int) -> Array:
        # Unlike a weighted bincount, this has a deterministic form on CUDA.
        return self.zeros(width).index_add_(0, columns, entries)


def _add_product(c: Array, a: Array, b: Array) -> None:
    if a.dtype == c.dtype:
        c.baddbmm_(a.mT, b)
    else:
        _torch().baddbmm(c, a.mT, b, out_dtype=c.dtype, out=c)


def _known_to_numpy(x: Array) -> bool:
    return x.itemsize > 2 or not x.is_floating_point() or x.dtype == _torch().float16


@contextmanager
def _both(
    first: AbstractContextManager[object], second: AbstractContextManager[object]
) -> Iterator[None]:
    with first, second:
        yield
