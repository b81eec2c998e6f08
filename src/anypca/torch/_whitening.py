"""A layer that whitens with each batch's own covariance, and remembers it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import ArraySpec, spec_of
from .._backends.sums import inner
from .._backends.tracing import one_op
from .._core import affine
from .._core.moments import covariance
from .._fit.traced import layer
from .._options import Whiten, Whitening, amount, axis, count, flag
from ._module import WideModule, along, buffer_type, is_readable

# n_components, whiten, whiten_eps and whiten_power, as plain values for a compiler.
Settings = tuple[int, Whiten, float, float]
# A running covariance was rounded once, where the error estimates assume this many times.
_AVERAGED = 16
# On a CPU, rows are widened in up to so many blocks of at least so many, within the cache.
_MOST_BLOCKS, _BLOCK_ROWS = 8, 1024


@dataclass(frozen=True, kw_only=True)
class _Solved:
    """The matrix for evaluation, and what it was solved from."""

    covariance: Tensor
    settings: Settings
    matrix: Tensor


class BatchWhitening(WideModule):
    """To whitening what `BatchNorm` is to scaling, with no parameters.

    In training it centres and whitens by the batch's own mean and covariance (divisor
    n), with gradients through both, and updates the running ones. In evaluation it
    uses those.

    Parameters
    ----------
    n_features, n_components : int
        The input's width, and how many directions to keep; None keeps all.
    whiten, whiten_eps, whiten_power
        As on `PCA`. Only "zca" varies smoothly from one batch to the next.
    momentum : float or None
        A batch's share in the running moments. None pools all rows seen.
    feature_axis : int
        All other axes are samples; 1 suits NCHW maps.
    sync : bool
        Train on the batches of all `torch.distributed` ranks as one.
    device, dtype
        Of the buffers.
    """

    __module__ = "anypca.torch"  # the name that pickles record
    running_mean: Tensor
    running_covariance: Tensor
    num_rows_tracked: Tensor
    _solved: _Solved | None = None

    def __init__(
        self,
        n_features: int,
        n_components: int | None = None,
        *,
        whiten: Whiten = "zca",
        whiten_eps: float = 1e-5,
        whiten_power: float = 0.5,
        momentum: float | None = 0.1,
        feature_axis: int = -1,
        sync: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_features = d = count("n_features", n_features)
        k = d if n_components is None else count("n_components", n_components)
        if k > d:
            raise ValueError(f"n_components={k} is more than n_features={d}.")
        if momentum is not None and amount("momentum", momentum) > 1:
            raise ValueError(f"momentum={momentum!r} must be None, or from 0 to 1.")
        whitening = Whitening.checked(whiten, whiten_eps, whiten_power)
        self.whiten, self.whiten_eps = whitening.kind, whitening.eps
        self.whiten_power = whitening.power
        self.n_components, self.momentum = k, momentum
        self.feature_axis, self.sync = axis(feature_axis), flag("sync", sync)
        like = torch.zeros(d, device=device, dtype=buffer_type(dtype))
        self.register_buffer("running_mean", like)
        self.register_buffer("running_covariance", (like + 1).diag())
        self.register_buffer("num_rows_tracked", like.new_zeros((), dtype=torch.int64))

    def reset_running_stats(self) -> None:
        """Forget all rows: the mean becomes zero and the covariance the identity."""
        self.running_mean.zero_()
        self.running_covariance.zero_().fill_diagonal_(1)
        self.num_rows_tracked.zero_()

    reset_parameters = reset_running_stats  # what is called after `to_empty`

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` whitened, in its own type."""
        function = self._train_on if self.training else self._evaluate
        expected = self.n_features, "BatchWhitening", "features"
        y = along(self.feature_axis, function, x, self.running_mean.dtype, expected)
        return y.contiguous() if x.is_contiguous() else y  # models go on to `view` it

    def extra_repr(self) -> str:
        sizes = f"{self.n_features}, {self.n_components}"
        return f"{sizes}, whiten={self.whiten!r}, momentum={self.momentum}"

    @property
    def _settings(self) -> Settings:
        return self.n_components, self.whiten, self.whiten_eps, self.whiten_power

    def _train_on(self, x: Tensor) -> Any:
        rows = x.reshape(-1, self.n_features)
        pooled = self.sync and dist.is_initialized() and dist.get_world_size() > 1
        if rows.shape[0] < 2 and not pooled:
            raise ValueError(
                f"BatchWhitening needs more than 1 sample to train, got {rows.shape[0]}. "
                "Call eval(), or drop a loader's last batch."
            )
        # A compiler would trace the collectives, and must leave them to run.
        function = torch.compiler.disable(_whitened) if pooled else _whitened  # type: ignore[no-untyped-call]
        y, *moments = function((self._settings, pooled), rows)
        self._remember(*(each.detach() for each in moments))
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def _remember(self, n: Tensor, mean: Tensor, matrix: Tensor) -> None:
        old_mean, old = self.running_mean, self.running_covariance
        step = mean - old_mean
        share: Any = self.momentum
        if share is None:
            seen = self.num_rows_tracked.to(matrix.dtype)
            share = n / (n + seen)
            matrix = matrix + seen / (n + seen) * step[:, None] * step
        new_mean = (old_mean + share * step).to(old.dtype)
        new = (old + share * (matrix - old)).to(old.dtype)
        good = new.isfinite().all() & new_mean.isfinite().all()
        old_mean.copy_(torch.where(good, new_mean, old_mean))
        old.copy_(torch.where(good, new, old))
        self.num_rows_tracked.add_(n * good)

    def _evaluate(self, x: Tensor) -> Tensor:
        self._solve()
        if self._solved is not None:
            matrix = self._solved.matrix
        else:  # under a tracer, with nothing solved beforehand
            matrix = _running_matrix(self._settings, self.running_covariance)
        y: Tensor = (x - self.running_mean) @ matrix.to(x.dtype)
        return y

    def _solve(self) -> None:
        """Keep the matrix for evaluation in step with the running covariance.

        Only its values show a write through `.data`, as weight averaging makes.
        """
        now, solved = self.running_covariance, self._solved
        if self.training or not is_readable(now):
            return
        if solved and solved.settings == self._settings:
            then = solved.covariance
            if (then.device, then.dtype) == (now.device, now.dtype) and then.equal(now):
                return
        with torch.inference_mode(False), torch.no_grad():
            now = now.clone()
            matrix = _running_matrix(self._settings, now)
            self._solved = _Solved(
                covariance=now, settings=self._settings, matrix=matrix
            )

    # A tracer cannot look for a change, so the usual causes of one solve at once.

    def train(self, mode: bool = True) -> Self:
        super().train(mode)._solve()
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._solved = None
        super()._apply(fn, recurse)._solve()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._solve()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_solved": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._solve()


@one_op
def _whitened(_: bool, both: tuple[Settings, bool], x: Tensor) -> tuple[Tensor, ...]:
    """Return the whitened rows, and the count, mean and covariance of all ranks' rows."""
    own, (settings, pooled) = spec_of(x), both
    total: Any = _Pooled.apply if pooled else lambda each: each
    n = total(x.new_full((), x.shape[0], dtype=torch.int64))
    # Measured from a rough mean first, a large one costs no digits.
    shift = total(x.detach().sum(0)) / n
    scatter, sums = map(total, _Sums.apply(z := x - shift))  # type: ignore[no-untyped-call]
    offset = sums / n
    matrix = covariance(scatter.clone(), offset, n)
    there = _matrix(own, matrix, settings, own.accumulation.eps)
    y = own.addmm(z, there, -own.asarray(offset) @ there)
    return y, n, shift + offset, matrix


@one_op
def _running_matrix(_: bool, settings: Settings, matrix: Tensor) -> Tensor:
    spec = spec_of(matrix)
    with spec.exact():
        return _matrix(
            spec, spec.accumulation.asarray(matrix), settings, spec.eps / _AVERAGED
        )


def _matrix(spec: ArraySpec, matrix: Tensor, settings: Settings, eps: float) -> Tensor:
    """Return the map from centred rows to results, given a covariance made at `eps`."""
    k, kind, whiten_eps, power = settings
    whitening = Whitening(kind=kind, eps=whiten_eps, power=power)
    axes = layer.axes_of(spec, matrix, k, whitening, eps)
    steps = affine.forward(spec, axes, whitening, None)
    return cast(Tensor, affine.fold(spec, steps).matrix)


class _Sums(torch.autograd.Function):
    """`z.mT @ z` and the sum of the rows, in the device's widest type.

    The product's gradient is one product in the rows' own type, where autograd would
    make two wide ones.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(z: Tensor) -> tuple[Any, Any]:
        widest = spec_of(z).accumulation
        count = max(1, min(_MOST_BLOCKS, z.shape[0] // _BLOCK_ROWS)) if z.is_cpu else 1
        blocks = map(widest.asarray, z.tensor_split(count))
        terms = ((inner(widest, x, x), x.new_ones(x.shape[0]) @ x) for x in blocks)
        scatter, sums = map(sum, zip(*terms, strict=True))
        return scatter, sums

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor], output: Any) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        (z,), (scatter, sums) = context.saved_tensors, grads
        with spec_of(z).exact():
            return sums.to(z.dtype).addmm(z, (scatter + scatter.mT).to(z.dtype))


class _Pooled(torch.autograd.Function):
    """The sum over all ranks, each of whose losses depends on it."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        return _Pooled.apply(*grads)  # type: ignore[no-untyped-call]
