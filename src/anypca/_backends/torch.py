"""PyTorch."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import array_api_compat as compat

from .arrays import spec_of
from .hardware import Hardware, MatmulType, amd, nvidia
from .lazy import lazy
from .library import Array, Rule
from .numpy import BFLOAT16
from .spec import ArraySpec, library_of
from .strips import strip_bytes, strip_scatter
from .sums import Buffer
from .tracing import tracing_anypca_needs_torch_2_9

_AS_IT_IS = nullcontext()
# Keyed by the values of torch's `fp32_precision`, and of its older matmul precision
# setting, which is read on a CPU.
_MATMUL_TYPES: dict[str, MatmulType] = {
    "none": "float32", "ieee": "float32", "tf32": "tf32", "bf16": "half",
    "highest": "float32", "high": "tf32", "medium": "half",
}  # fmt: skip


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
        return _is_wrapped(x)

    @staticmethod
    def tracks_gradient(x: Array) -> bool:
        return bool(x.requires_grad) or _has_tangent(x)

    @staticmethod
    def may_have_derivative(x: Array) -> bool:
        # A tensor inside `vmap` does not show the gradient of the one that it wraps.
        return TorchSpec.tracks_gradient(x) or _is_wrapped(x)

    @staticmethod
    def with_derivatives(
        rule: Rule, values: list[Array], constants: list[Array], inputs: list[Array]
    ) -> list[Array]:
        if not any(TorchSpec.is_traced(x) or _has_tangent(x) for x in inputs):
            return list(_deferred().apply(lambda: (rule, values, constants), *inputs))
        both = zip(values, rule(2, constants, inputs), strict=True)
        return [x + (y - y.detach()).to(x.dtype) for x, y in both]

    @staticmethod
    def detach(x: Array) -> Array:
        return x.detach()

    @staticmethod
    def addmm(z: Array, matrix: Array, bias: Array | None, out: Array = None) -> Array:
        # One call takes half of the time of two, for a row of each matrix of a stack.
        if (
            bias is not None
            and z.ndim == 3 == matrix.ndim
            and z.shape[0] == matrix.shape[0]
        ):
            return bias.baddbmm(z, matrix)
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
            return amd(card.gcnArchName, card.total_memory)
        return nvidia(card.name, (card.major, card.minor), card.total_memory)

    @lazy
    def _has_fp32_precision(self) -> bool:
        return hasattr(_torch().backends, "fp32_precision")  # since torch 2.9

    def _asked_matmul_type(self) -> MatmulType:
        backends, on_cuda = _torch().backends, self.kind == "cuda"
        # The older getters can raise once a user has set `fp32_precision`.
        if self._has_fp32_precision:
            switches = backends.cuda if on_cuda else backends.mkldnn
            return _MATMUL_TYPES.get(switches.matmul.fp32_precision, "half")
        if on_cuda:
            return "tf32" if backends.cuda.matmul.allow_tf32 else "float32"
        return _MATMUL_TYPES[_torch().get_float32_matmul_precision()]

    def multiplies_into_float32(self, half_type: str) -> bool:
        # `baddbmm` has `out_dtype` since torch 2.8. For float16, it refuses that argument
        # while `allow_fp16_accumulation` is set.
        if (
            not super().multiplies_into_float32(half_type)
            or _torch().__version__ < "2.8"
        ):
            return False
        matmul = _torch().backends.cuda.matmul
        return not (half_type == "float16" and matmul.allow_fp16_accumulation)

    @lazy
    def _autocast(self) -> str | None:
        kind: str = self.device.type
        return kind if _torch().amp.is_autocast_available(kind) else None

    def exact(self, *, host: bool = True) -> AbstractContextManager[object]:
        if (kind := self._autocast) and _torch().is_autocast_enabled(kind):
            return _both(super().exact(), _torch().autocast(kind, enabled=False))
        return super().exact() if host else _AS_IT_IS

    def from_numpy(self, x: Array) -> Array:
        if x.dtype == BFLOAT16:
            return self.from_numpy(x.view("i2")).view(_torch().bfloat16)
        y = _torch().from_numpy(x)
        return y if self.kind == "cpu" else y.to(self.device)

    def copy(self, x: Array) -> Array:
        torch = _torch()
        if torch.is_inference_mode_enabled():
            # A copy made in inference mode could never be used in training.
            with torch.inference_mode(False):
                return self.copy(x)
        if library_of(x) is not TorchSpec or x.device != self.device:
            return self.asarray(x)
        compact = torch.contiguous_format
        return x.detach().to(self.dtype, copy=True, memory_format=compact)

    @property
    def home(self) -> ArraySpec:
        # NumPy's syrk halves the multiplications, and a CPU tensor is viewed for free.
        return self.host.with_bits(self.bits) if self.kind == "cpu" else self

    def fastest_view(self, x: Array) -> Array:
        # NumPy has no lazy conjugate, so a conjugate view would be copied.
        if self.home is self or self.is_sparse(x) or x.is_conj():
            return x.detach()
        if x.dtype is _torch().bfloat16:
            return x.resolve_neg().view(_torch().int16).numpy(force=True).view(BFLOAT16)
        return x.numpy(force=True) if _known_to_numpy(x) else x.detach()

    def views_as_real(self, x: Array) -> bool:
        return bool(x.is_complex() and x.is_contiguous() and not x.is_conj())

    def as_real(self, x: Array) -> Array:
        if not x.is_complex():
            return super().as_real(x)
        return _torch().view_as_real(x.resolve_conj()).flatten(-2)

    def as_complex(self, x: Array) -> Array:
        if self.is_traced(x) or self.tracks_gradient(x) or x.storage_offset() % 2:
            return _torch().complex(x[..., ::2], x[..., 1::2])
        pairs = x.contiguous().view(*x.shape[:-1], x.shape[-1] // 2, 2)
        return _torch().view_as_complex(pairs)

    def is_contiguous(self, x: Array) -> bool:
        return bool(x.is_contiguous())

    def contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def split_rows(self, x: Array, lengths: list[int]) -> Sequence[Array]:
        return x.split(lengths)  # type: ignore[no-any-return]

    def subtract(self, x: Array, shift: Array, buffer: Buffer | None) -> Array:
        if buffer is None:
            return self.asarray(x) - shift
        out = buffer.shaped(self, x.shape)
        # A GPU converts `x` as it subtracts. A CPU would first make a temporary copy.
        widens = self.kind != "cpu" and x.is_floating_point() and x.itemsize > 1
        if x.dtype == self.dtype or widens:
            return _torch().sub(x, shift, out=out)
        return out.copy_(x).sub_(shift)

    def probe(self, y: Array) -> Array:
        y = y.detach() if y.requires_grad else y
        return (y.sum() if y.itemsize > 2 else super().probe(y)).item()

    def for_checkpoint(self, x: Array) -> Array:
        # `torch.load` refuses NumPy arrays, and a fit on MPS keeps its float64 moments in
        # NumPy.
        return x.clone() if self.owns(x) else _torch().from_numpy(x.copy())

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

    # array-api-compat's `take` functions launch three more kernels, to handle negative
    # indices.

    def take_rows(self, x: Array, order: Array) -> Array:
        index = order.long()[..., None]  # older releases take no other integers
        return x.gather(-2, index.expand(*order.shape, x.shape[-1]))

    def first_where(self, x: Array, mask: Array) -> Array:
        return x.gather(-1, mask.to(_torch().uint8).argmax(-1, keepdim=True))

    def eigh(self, matrix: Array) -> Array:
        # `vmap` hides its matrices from the shape, but a function's own rule sees them.
        if self.hardware.eighs_at_once and _is_wrapped(matrix):
            return _mapped_eigh().apply(matrix, self)
        return super().eigh(matrix)

    def check_traceable(self) -> None:
        tracing_anypca_needs_torch_2_9()
        if self.kind == "mps":
            raise TypeError(
                "MPS has no eigh or SVD, so a fit on it cannot run under vmap, func.grad "
                "or compile. Pass a stack of matrices and use backward(), or move the "
                "data to the CPU."
            )

    def svd(self, x: Array) -> Array:
        # CUDA's default driver loses small singular values. Only CUDA accepts a `driver`.
        driver = "gesvd" if self.kind == "cuda" and x.ndim == 2 else None
        return _torch().linalg.svd(x, full_matrices=False, driver=driver)

    def csr_parts(self, x: Any) -> tuple[Array, Array, Array]:
        if self.kind == "mps":
            raise TypeError("MPS has no compressed sparse tensors. Pass X.cpu().")
        x = x.detach().to_sparse_csr()
        return x.values().detach(), x.col_indices(), x.crow_indices()

    def csr_pair(self, parts: tuple[Array, ...], shape: tuple[int, int]) -> Any:
        # In torch 2.11 the public constructor warns, even when told to check nothing.
        matrix = _torch().ops.aten._sparse_compressed_tensor_unsafe(
            *parts[::-1],
            shape,
            dtype=self.dtype,
            layout=_torch().sparse_csr,
            device=self.device,
        )
        return matrix, lambda: matrix.t().to_sparse_csr()

    def column_sums(self, columns: Array, entries: Array, width: int) -> Array:
        # Unlike a weighted bincount, this has a deterministic form on CUDA.
        return self.zeros(width).index_add_(0, columns, entries)


def _is_wrapped(x: Array) -> bool:
    return bool(_torch()._C._functorch.is_functorch_wrapped_tensor(x))


def _has_tangent(x: Array) -> bool:
    return _torch().autograd.forward_ad.unpack_dual(x).tangent is not None


@cache
def _deferred() -> Any:
    """Return the function that runs a `Rule` in the backward pass, and not before."""
    torch = _torch()

    class Deferred(torch.autograd.Function):  # type: ignore[misc,name-defined]
        @staticmethod
        def forward(context: Any, given: Any, *inputs: Array) -> tuple[Array, ...]:
            context.rule, values, constants = given()
            saved = (x.clone() if x.is_inference() else x for x in inputs)
            # Users may write to the results, which share their memory with the constants.
            context.save_for_backward(*saved, *(x.clone() for x in constants))
            context.set_materialize_grads(False)
            return tuple(x.detach() for x in values)

        @staticmethod
        def backward(context: Any, *grads: Array) -> tuple[Array, ...]:
            needed, saved = context.needs_input_grad[1:], context.saved_tensors
            is_nested, count = torch.is_grad_enabled(), len(needed)
            with torch.inference_mode(False), torch.enable_grad():
                # A view keeps one input's gradient apart from another that it depends on.
                inputs = [x.view_as(x) for x in saved[:count]]
                results = context.rule(1 + is_nested, list(saved[count:]), inputs)
            both = zip(results, grads, strict=True)
            used = [(y, g) for y, g in both if g is not None and y.requires_grad]
            if not used:
                return (None,) * (1 + count)
            with spec_of(inputs[0]).exact():
                found = torch.autograd.grad(
                    [y for y, _ in used],
                    list(itertools.compress(inputs, needed)),
                    [g.to(y.dtype) for y, g in used],
                    create_graph=is_nested,
                    allow_unused=True,
                )
            each = iter(found)
            return None, *(next(each) if is_needed else None for is_needed in needed)

    return Deferred


@cache
def _mapped_eigh() -> Any:
    """Return `ArraySpec.eigh` with a rule for `vmap`. Its input never needs a gradient."""

    class MappedEigh(_torch().autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(matrix: Array, spec: TorchSpec) -> tuple[Array, ...]:
            return tuple(ArraySpec.eigh(spec, matrix))

        @staticmethod
        def setup_context(*_: object) -> None:
            pass

        @staticmethod
        def vmap(_: object, axes: Any, matrix: Array, spec: TorchSpec) -> Any:
            return MappedEigh.apply(matrix.movedim(axes[0], 0), spec), (0, 0)

    return MappedEigh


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
