"""`Axes`: the part of a fit that is applied to rows, selected from, or moved."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar, cast

from .._backends import HOST, Array, ArraySpec, NDArray, lazy, spec_of
from .._backends.tracing import outside_trace
from .._core import pairs
from .._core.accuracy import svd_errors
from .._core.affine import times
from .._core.centring import Centring, split_mean
from .._core.eigen import safe_divisor

Value = TypeVar("Value")
# The axis along which each of these arrays has an entry for each component.
_COMPONENT_AXES = {
    "components": -2, "variances": -1, "noise_floor": -1, "basis": -2, "coupling": -1,
    "ratios": -1, "thresholds": -1,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True, eq=False)
class Axes:
    """A centre, a scale and some directions, or a stack of them. All share one spec.

    A complex fit is in the real form of `pairs`, where k, d and every sum are doubled.
    """

    components: Array  # (..., k, d)
    variances: Array  # (..., k)
    noise_floor: Array  # (..., k): a variance at or below it is rounding noise
    mean: Array  # (..., d)
    mean_lo: Array  # (..., d): the part of the mean that `mean` cannot hold
    # (..., d): what columns are divided by, for standardising and feature weights
    # together. It is `DROPPED` where a weight is zero.
    scale: Array | None = None
    # (..., 1): 1 where `components.spans_all_rows`. It may be None if no matrix does.
    spans_rows: Array | None = None
    # ZCA depends on the kept subspace, and not on how tied components turn in it. So it
    # has derivatives of its own: those of a basis (..., k, d), and those of the covariance
    # in that basis (..., k, k). The values of these two arrays are not used.
    basis: Array | None = None
    coupling: Array | None = None
    is_complex: bool = False
    # The arrays are traced or have derivatives, so they cannot be read, or copied away.
    is_live: bool = False
    # It holds only values that can be computed again from the fields above.
    cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False)
    # The axes will be applied again, so work that speeds that up is worth doing once.
    is_lasting: ClassVar[bool] = False

    @lazy
    def spec(self) -> ArraySpec:
        return spec_of(self.components)

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(self.variances.shape[:-1])

    @property
    def k(self) -> int:
        return int(self.components.shape[-2])

    @property
    def d(self) -> int:
        return int(self.components.shape[-1])

    @property
    def parts(self) -> int:
        return 1 + self.is_complex

    @property
    def n_components(self) -> int:
        return self.k // self.parts

    @property
    def n_features(self) -> int:
        return self.d // self.parts

    @property
    def may_be_padded(self) -> bool:
        return bool(self.stack)

    @property
    def is_kept(self) -> NDArray:
        """(..., k), on the host: False for the zeros that pad a fit in a stack."""

        def read() -> NDArray:
            rows = self.spec.detach(self.components)
            return cast(NDArray, HOST.asarray(self.spec.xp.any(rows != 0, axis=-1)) > 0)

        if not self.may_be_padded:
            return cast(NDArray, HOST.ones(self.k) > 0)
        return self.cached(HOST, "is_kept", read)

    @property
    def counts(self) -> NDArray:
        """(..., 1), on the host: each fit's own k."""
        return cast(NDArray, HOST.row_sum(self.is_kept))

    def arrays(self) -> dict[str, Array]:
        """Return the fields that hold arrays of `spec`, by name."""
        return {name: x for name, x in vars(self).items() if hasattr(x, "ndim")}

    def with_arrays(self, arrays: dict[str, Array], **others: Any) -> Self:
        return replace(self, **arrays, **others)

    def spreads(self, spec: ArraySpec) -> Array:
        """Return a lower bound on each column's standard deviation, after scaling."""
        squares = spec.asarray(self.components) ** 2
        return spec.xp.sqrt(times(spec.asarray(self.variances), squares))

    def centring(self, spec: ArraySpec) -> Centring:
        return Centring(
            shift=spec.asarray(self.mean),
            shift_lo=spec.asarray(self.mean_lo),
            inv_scale=None if self.scale is None else 1 / spec.asarray(self.scale),
        )

    def gains(self, spec: ArraySpec, eps: float = 0.0, power: float = 0.5) -> Array:
        """Return (variance + eps)^-power, or 0 where it would only amplify rounding."""
        variances = spec.asarray(self.variances)
        variances = variances + eps if eps else variances
        if not power:
            return spec.xp.ones_like(variances)
        is_real = variances > (spec.asarray(self.noise_floor) if power > 0 else 0)
        # An infinite variance has a gain of 0, and a derivative of 0.
        if power > 0:
            return spec.xp.where(is_real, variances, math.inf) ** -power
        return spec.xp.where(is_real, safe_divisor(spec, variances) ** -power, 0.0)

    def taken(self, at: tuple[int, ...]) -> dict[str, Array]:
        """Return the arrays that have an entry for each real component, at these."""
        spec, arrays = self.spec, self.arrays()
        taken = {
            name: spec.take(arrays[name], at, axis)
            for name, axis in _COMPONENT_AXES.items()
            if name in arrays
        }
        if self.coupling is not None:
            taken["coupling"] = spec.take(taken["coupling"], at, -2)
        return taken

    def selected(self, indices: tuple[int, ...]) -> Self:
        """Return axes with only these components, in this order."""
        at = pairs.both_parts(indices) if self.is_complex else indices
        taken = self.taken(at)
        if len(at) < self.k:  # a smaller span takes its derivatives from its components
            taken |= {"spans_rows": None, "basis": None, "coupling": None}
        return self.with_arrays(taken)

    def aligned(self, overlaps: Array) -> Self:
        """Turn each component by the sign or phase of its entry in `overlaps` (..., k)."""
        spec, wide = self.spec, spec_of(overlaps)
        sizes = wide.xp.abs(overlaps)
        turns = wide.xp.where(sizes == 0, 1.0, overlaps / safe_divisor(wide, sizes))

        def turned(rows: Array) -> Array:
            if not self.is_complex:
                return rows * spec.asarray(turns)[..., None]
            parts = spec.asarray(wide.as_real(turns))
            cos, sin = (
                pairs.twice(spec, parts[..., at::2])[..., None] for at in (0, 1)
            )
            return rows * cos - pairs.rotated(spec, rows.mT).mT * sin

        arrays = {"components": spec.contiguous(turned(self.components))}
        if self.basis is not None:
            coupling = turned(turned(self.coupling).mT).mT
            arrays |= {"basis": turned(self.basis), "coupling": coupling}
        return self.with_arrays(arrays)

    def to(self, spec: ArraySpec) -> Self:
        """Return a copy in `spec`, without derivatives."""
        arrays = self.arrays()
        if spec.bits < self.spec.bits:
            mean = HOST.asarray(self.mean), HOST.asarray(self.mean_lo)
            arrays["mean"], arrays["mean_lo"] = split_mean(spec.bits, *mean)
        copies = {name: spec.copy(x) for name, x in arrays.items()}
        return self.with_arrays(copies, is_live=False)

    def cached(self, spec: ArraySpec, key: object, make: Callable[[], Value]) -> Value:
        """Return `make()` for rows in `spec`, so that it is made and moved only once."""
        if (found := self.cache.get((key, spec))) is None:
            own = (
                nullcontext() if self.spec.single is spec.single else self.spec.exact()
            )
            with outside_trace(), own:
                found = self.cache[key, spec] = make()
        return cast(Value, found)

    def __getstate__(self) -> dict[str, object]:
        # Dask sends axes to its workers, which may lack a device that the cache has used.
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        return state | {"cache": {}}


@dataclass(frozen=True, kw_only=True, eq=False)
class Fitted(Axes):
    """Axes with the other arrays that `pca` returns and a `Projection` holds."""

    ratios: Array  # (..., k): each variance over the total
    scores: Array | None = None


def of_attributes(fitted: Any) -> Axes:
    """Return the axes of an estimator that has scikit-learn's attributes."""
    spec = spec_of(fitted.components_)
    components = spec.asarray(fitted.components_)
    k = components.shape[0]
    # A user may have set only the attributes that plain scores need.
    given = getattr(fitted, "explained_variance_", None)
    has_variances = fitted.whiten or getattr(given, "shape", ()) == (k,)
    variances = (
        spec.asarray(fitted.explained_variance_) if has_variances else spec.zeros(k)
    )
    zeros = spec.zeros(components.shape[1])
    # Only `anypca.sklearn` knows its rounding error. Assume the least for any other.
    floor = getattr(fitted, "_noise_floor", ())
    if len(floor) == k:
        floor = spec.asarray(HOST.xp.array(floor))
    else:
        floor = svd_errors(spec, variances, spec.eps)
    return Axes(
        components=components,
        variances=variances,
        noise_floor=floor,
        mean=zeros if fitted.mean_ is None else spec.asarray(fitted.mean_),
        mean_lo=zeros,
    )
