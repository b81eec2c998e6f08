"""A layer that whitens with each batch's own covariance, and remembers it."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import HOST, ArraySpec, memory, precision_named, spec_of, split
from .._backends.tracing import one_op
from .._core import affine
from .._core.accuracy import PRODUCT_ERROR, PROMISES, variance_along
from .._core.centring import Centring
from .._data import Dense
from .._docs import documented
from .._fit import layer
from .._io import older
from .._model.maps import maps
from .._moments.kernels import Kernel, Whole
from .._moments.ladder import Ladder, ladder, precise
from .._moments.moments import covariance
from .._options import Whiten, Whitening, amount, axis, count, flag
from ._module import WideModule, along, buffer_type, check_tensor, is_readable

# n_components, whiten, whiten_eps and whiten_power, as plain values for a compiler.
Settings = tuple[int, Whiten, float, float]
# A running covariance was rounded once, where the error estimates assume this many times.
_AVERAGED = 16
_BUFFERS = (
    "running_mean",
    "running_covariance",
    "running_covariance_lo",
    "running_rounding",
    "num_rows_tracked",
)
_HALF_TYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_HALF_PRECISIONS: dict[str, tuple[float, ...]] = {
    name: astuple(precision_named(name)) for name in _HALF_TYPES.values()
}


@dataclass(frozen=True, kw_only=True)
class _Solved:
    """The matrix for evaluation, and what it was solved from."""

    covariance: Tensor
    settings: Settings
    matrix: Tensor


@documented
class BatchWhitening(WideModule):
    """A layer that decorrelates its features, and is used as `BatchNorm` is.

    In training mode it centres and whitens each batch with that batch's own mean and
    covariance, and gradients pass through both. It also updates a running mean and a
    running covariance, which it uses in evaluation mode. Covariances have the divisor
    n_samples. The layer has no learned scale or shift.

    Parameters
    ----------
    n_features : int
        The number of features of the input.
    n_components : int or None, default=None
        How many components to keep. None keeps all.
    whiten : bool or "zca", default="zca"
        $whiten_choices
        Only `"zca"` changes smoothly from one batch to the next.
    whiten_eps : float, default=1e-5
        $whiten_eps_meaning
    $whiten_power
    momentum : float or None, default=0.1
        The weight of each new batch in the running mean and covariance, from 0 to 1.
        With None, all samples so far have the same weight.
    feature_axis : int, default=-1
        The axis that holds the features; all other axes hold samples. Use 1 for NCHW
        feature maps.
    sync : bool, default=False
        Whether to train on the batches of all `torch.distributed` ranks as one batch.
    $buffer_options

    Attributes
    ----------
    running_mean : torch.Tensor of shape (n_features,)
        The mean that evaluation subtracts.
    running_covariance : torch.Tensor of shape (n_features, n_features)
        The covariance that evaluation whitens with.
    running_covariance_lo : torch.Tensor of shape (n_features, n_features)
        The further digits of that covariance, which float32 cannot hold.
    running_rounding : torch.Tensor of shape (n_features,)
        The variance that rounding to a half type may have given each feature.
    num_rows_tracked : torch.Tensor of shape ()
        The number of samples that the layer has seen in training mode.

    Notes
    -----
    In evaluation mode the whitening matrix is computed once, and again only when the
    running covariance changes. A compiled or exported layer cannot see such a change, so
    call `eval()` again after you write to its buffers.

    Examples
    --------
    >>> import torch
    >>> from anypca.torch import BatchWhitening
    >>> x = torch.randn(500, 2) @ torch.tensor([[2.0, 1.0], [0.0, 1.0]])
    >>> white = BatchWhitening(2)(x)
    >>> torch.allclose(white.T.cov(correction=0), torch.eye(2), atol=1e-3)
    True
    """

    __module__ = "anypca.torch"  # the name that pickles record
    running_mean: Tensor
    running_covariance: Tensor
    running_covariance_lo: Tensor  # the digits that float32 cannot hold
    running_rounding: Tensor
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
        like = torch.empty(d, device=device, dtype=buffer_type(dtype))
        self._add_buffer("running_mean", like)
        self._add_buffer("running_covariance", like.new_empty(d, d))
        self._add_buffer("running_covariance_lo", like.new_empty(d, d))
        self._add_buffer("running_rounding", like.new_empty(d))
        self._add_buffer("num_rows_tracked", like.new_empty((), dtype=torch.int64))

    @staticmethod
    def _initialise(name: str, buffer: Tensor) -> Tensor:
        buffer.zero_()
        return buffer.fill_diagonal_(1) if name == "running_covariance" else buffer

    def reset_running_stats(self) -> None:
        """Reset the running mean to zero, and the running covariance to the identity."""
        for name in _BUFFERS:
            self._initialise(name, self.get_buffer(name))

    reset_parameters = reset_running_stats  # what is called after `to_empty`

    @documented
    def forward(self, x: Tensor) -> Tensor:
        """Return `x` whitened, and in training mode update the running statistics.

        A training batch that is not finite gives NaN, and leaves the running statistics
        as they were.

        Parameters
        ----------
        $tensor

        Returns
        -------
        torch.Tensor of shape (..., n_features) or (..., n_components)
            The whitened samples, in the float type of `x`. With `whiten="zca"` they
            have the shape of `x`.

        Raises
        ------
        ValueError
            If `x` is complex or has the wrong number of features, or if a training
            batch has fewer than two samples. Also if the buffers were cast to half
            precision, or in evaluation mode are not finite.
        """
        self._check_buffers("running_covariance")
        check_tensor(x, self.running_mean)
        function: Any = self._evaluate
        if self.training:
            function = partial(self._train_on, half=_HALF_TYPES.get(x.dtype))
        expected = self.n_features, "BatchWhitening", "features"
        return along(self.feature_axis, function, x, self.running_mean.dtype, expected)

    def extra_repr(self) -> str:
        sizes = f"{self.n_features}, {self.n_components}"
        return f"{sizes}, whiten={self.whiten!r}, momentum={self.momentum}"

    @property
    def _settings(self) -> Settings:
        return self.n_components, self.whiten, self.whiten_eps, self.whiten_power

    @property
    def _covariance(self) -> tuple[Tensor, Tensor]:
        return self.running_covariance, self.running_covariance_lo

    def _train_on(self, x: Tensor, half: str | None) -> Any:
        if x.is_nested:
            raise TypeError(
                "BatchWhitening cannot train on a nested x. Pass x.values()."
            )
        rows = x.reshape(-1, self.n_features)
        pooled = self.sync and dist.is_initialized() and dist.get_world_size() > 1
        if rows.shape[0] < 2 and not pooled:
            raise ValueError(
                f"BatchWhitening needs more than 1 sample to train, got {rows.shape[0]}. "
                "Call eval(), or drop a loader's last batch."
            )
        # A compiler would trace the collectives, and must leave them to run.
        function = torch.compiler.disable(_whitened) if pooled else _whitened  # type: ignore[no-untyped-call]
        y, *moments = function((self._settings, pooled, half), rows)
        n, mean, matrix = (each.detach() for each in moments)
        self._remember(n, mean, matrix, _of_halves(half, mean, matrix))
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def _remember(
        self, n: Tensor, mean: Tensor, matrix: Tensor, rounding: Tensor | None
    ) -> None:
        old_mean, high, low = self.running_mean, *self._covariance
        old, step = high.to(matrix.dtype) + _valid(high, low), mean - old_mean
        share: Any = self.momentum
        if share is None:
            seen = self.num_rows_tracked.to(matrix.dtype)
            share = n / (n + seen)
            matrix = matrix + seen / (n + seen) * step[:, None] * step
        new_mean = ((1 - share) * old_mean + share * mean).to(high.dtype)
        new = (1 - share) * old + share * matrix
        new_high = new.to(high.dtype)
        good = new_high.isfinite().all() & new_mean.isfinite().all()
        old_mean.copy_(torch.where(good, new_mean, old_mean))
        high.copy_(torch.where(good, new_high, high))
        low.copy_(torch.where(good, new - new_high, low))
        self.num_rows_tracked.add_(n * good)
        faded = (1 - share) * self.running_rounding
        faded = faded if rounding is None else faded + share * rounding
        self.running_rounding.copy_(torch.where(good, faded, self.running_rounding))

    def _evaluate(self, x: Tensor) -> Tensor:
        self._solve()
        if self._solved is not None:
            matrix = self._solved.matrix
        elif is_readable(self.running_covariance):
            raise ValueError(
                "The running statistics of this BatchWhitening are not finite. Call "
                "reset_running_stats(), and pass it some batches in training mode."
            )
        else:  # under a tracer, with nothing solved beforehand
            matrix = _running_matrix(
                self._settings, *self._covariance, self.running_rounding
            )
        z, matrix = x - self.running_mean, matrix.to(x.dtype)
        if _is_exporting():  # that graph will run under another program's settings
            return z @ matrix
        return cast(Tensor, _evaluated((), z, matrix))

    def _solve(self) -> None:
        """Keep the matrix for evaluation in step with the running covariance.

        Only its values show a write through `.data`, as weight averaging makes.
        """
        now, solved = self.running_covariance, self._solved
        if self.training or not is_readable(now) or now.itemsize < 4:
            return
        if solved and solved.settings == self._settings:
            then = solved.covariance
            if (then.device, then.dtype) == (now.device, now.dtype) and then.equal(now):
                return
        self._solved = None
        if not (now.isfinite().all() & self.running_mean.isfinite().all()):
            return
        with torch.inference_mode(False), torch.no_grad():
            now = now.clone()
            matrix = _running_matrix(
                self._settings, now, self.running_covariance_lo, self.running_rounding
            )
            self._solved = _Solved(
                covariance=now, settings=self._settings, matrix=matrix
            )

    # Compiled code cannot detect a changed covariance, so `eval()`, `to()` and
    # `load_state_dict()` recompute the matrix.

    def train(self, mode: bool = True) -> Self:
        self._undo_casts()
        super().train(mode)._solve()
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._undo_casts()
        self._solved, before = None, self.running_covariance
        super()._apply(fn, recurse)._keep_digits(before)
        self._solve()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        given = state_dict.get(name := prefix + "running_covariance")
        if given is not None and given.itemsize < 4:
            raise ValueError(
                f"{name} is in half precision, whose rounding whitening would amplify. "
                "Keep it in float32 when you convert a checkpoint. To load this one, call "
                "float() on it, and then renew the statistics in training mode."
            )
        older.complete_whitening(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if given is not None and given.shape == self.running_covariance.shape:
            self._keep_digits(given)
        self._solved = None
        self._solve()

    def _keep_digits(self, before: Tensor) -> None:
        """Keep what a float64 covariance has lost in becoming float32."""
        now = self.running_covariance
        if now.itemsize < before.itemsize and not (now.is_meta or before.is_meta):
            low = self.running_covariance_lo.to(before)  # of an earlier float32
            lost = before - before.float() + _valid(before, low)
            self.running_covariance_lo = lost.to(now)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_solved": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        older.complete_whitening(state["_buffers"])
        super().__setstate__(state)
        self._solve()


def _valid(high: Tensor, low: Tensor) -> Tensor:
    """Drop low digits that cannot belong to `high`, as after a write to it alone."""
    return low.where(low.abs() <= HOST.single.eps * high.abs(), 0.0)


@one_op
def _whitened(
    traced: bool, static: tuple[Settings, bool, str | None], x: Tensor
) -> tuple[Tensor, ...]:
    """Return the whitened rows, and the count, mean and covariance of all ranks' rows."""
    own, (settings, pooled, half), rows = spec_of(x), static, x.shape[0]
    spec = own.for_products()
    total: Any = _Pooled.apply if pooled else lambda each: each
    n = total(x.new_full((), rows, dtype=torch.int64))
    # Measured from a rough mean first, a large one costs no digits.
    shift = total(x.detach().sum(0)) / n
    z = x - shift

    kernels = _kernels(z, pooled, traced)
    for kernel in kernels:
        scatter, sums = map(total, _Sums.apply(z, kernel))  # type: ignore[no-untyped-call]
        offset = sums / n
        matrix = covariance(scatter.clone(), offset, n)
        halves = _of_halves(half, shift, matrix.detach())
        rounding = layer.BatchErrors(products=kernel.eps, rows=own.eps, halves=halves)
        there = _matrix(spec, matrix, settings, rounding)
        if kernel is kernels[-1] or not _amplifies_rounding(matrix, there, kernel.eps):
            break
    y = _projected(z, own.asarray(there), own.asarray(-spec.asarray(offset) @ there))
    return y, n, shift + offset, matrix


def _kernels(z: Tensor, pooled: bool, traced: bool) -> Ladder:
    """Return the rungs that could serve whitening, which amplifies small variances."""
    own, (n, d) = spec_of(z), z.shape
    if traced or not is_readable(z):  # no error could be checked
        return (Whole(products=own.accumulation),)
    # All ranks must choose alike, whatever the sizes of their batches.
    n = math.ceil(split.LEAST_WORK / d**2) if pooled else n
    shaped = Dense(z.new_empty(1, 1).expand(n, d), own, None)
    return precise(ladder(shaped, covariance=True))


def _of_halves(half: str | None, mean: Tensor, matrix: Tensor) -> Tensor | None:
    """Return the variance that rounding to a half type could give each feature."""
    if half is None:
        return None
    of_spread, of_mean, least = _HALF_PRECISIONS[half]
    return of_spread**2 * matrix.diagonal() + (of_mean * mean) ** 2 + least**2


def _amplifies_rounding(matrix: Tensor, there: Tensor, eps: float) -> bool:
    """Say whether products of this precision could show in the results' variances."""
    matrix, there = matrix.detach(), there.detach().to(matrix.dtype)
    errors = PRODUCT_ERROR * eps * variance_along(there.mT, matrix.diagonal())
    variances = ((matrix @ there) * there).sum(0)
    return bool(errors.max() > PROMISES[32].tolerance * variances.max())


def _is_exporting() -> bool:
    is_exporting = getattr(torch.compiler, "is_exporting", bool)  # since torch 2.7
    return bool(is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


@one_op
def _evaluated(_: bool, __: tuple[()], z: Tensor, matrix: Tensor) -> Tensor:
    return _projected(z, matrix, None)


def _projected(z: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Return `z @ matrix + bias`. Whitening would amplify the rounding of TF32."""
    own = spec_of(z)
    if (spec := own.for_products()) is own:
        y = own.addmm(z, matrix, bias)
    elif split.pays(own, z.numel() * matrix.shape[1]):
        y = split.addmm(own, z, matrix, bias)
    else:
        widened = (x if x is None else spec.asarray(x) for x in (z, matrix, bias))
        y = own.asarray(spec.addmm(*widened))
    return cast(Tensor, y)


@one_op
def _running_matrix(
    _: bool, settings: Settings, high: Tensor, low: Tensor, halves: Tensor
) -> Tensor:
    spec = spec_of(high)
    with spec.exact():
        widest, low = spec.accumulation, _valid(high, low)
        has_low = widest.asarray((low != 0).any())
        eps = (spec.eps + has_low * (widest.eps - spec.eps)) / _AVERAGED
        matrix = widest.asarray(high) + low
        rounding = layer.BatchErrors(products=eps, rows=spec.eps, halves=halves)
        there = _matrix(spec.for_products(), matrix, settings, rounding)
        return cast(Tensor, spec.asarray(there))


def _matrix(
    spec: ArraySpec, matrix: Tensor, settings: Settings, rounding: layer.BatchErrors
) -> Tensor:
    """Return the map from centred rows to results, given their covariance."""
    k, kind, whiten_eps, power = settings
    remedy = "Whiten groups of features separately."
    memory.require(spec, 0, "BatchWhitening", remedy, eigh=matrix.shape[-1])
    whitening = Whitening(kind=kind, eps=whiten_eps, power=power)
    axes = layer.whitening_axes(spec, matrix, k, whitening, rounding)
    steps = affine.absorbed(maps(spec, axes, whitening, "forward"))
    return cast(Tensor, affine.fold(spec, steps).matrix)


class _Sums(torch.autograd.Function):
    """`z.mT @ z` and the sum of the rows, in the device's widest type.

    The product's gradient is one product in the rows' own type, where autograd would
    make two wide ones.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(z: Tensor, kernel: Kernel) -> tuple[Any, Any]:
        widest = spec_of(z).accumulation
        kernel = kernel if z.shape[0] else Whole(products=widest)
        rows = Dense(z.detach(), kernel.products, None)
        sums = kernel.sums(rows, Centring(shift=kernel.products.zeros(rows.d)), True)
        # Autograd must not be given views.
        return widest.asarray(sums.products).clone(), widest.asarray(sums.rows).clone()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Kernel], output: Any) -> None:
        context.save_for_backward(inputs[0])

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (z,), (scatter, sums) = context.saved_tensors, grads
        with spec_of(z).exact():
            return sums.to(z.dtype).addmm(z, (scatter + scatter.mT).to(z.dtype)), None


class _Pooled(torch.autograd.Function):
    """The sum over all ranks, each of whose losses depends on it."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        return _Pooled.apply(*grads)  # type: ignore[no-untyped-call]
