"""`Axes` in the form that users get them: flat, and with complex numbers as such."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from .._backends import Array, ArraySpec, as_array, is_complex, library_of, spec_of
from .._core import pairs
from .._core.perturbation import zero_with_derivatives
from .._model.axes import Fitted
from .._model.maps import largest_variance
from .._options import Whiten, Whitening
from .._shapes import Axis, Shape, last_axes, without_stack

# One feature axis, or for each of several its number and its length.
StoredAxis = int | tuple[tuple[int, int], ...] | None
# The options as a projection stores them: whiten, whiten_eps, whiten_power, whether the
# components span all rows, and the feature axis. An estimator's stack adds its `stack_axis`
# and `data_ndim`. Saved pickles depend on this order.
Stored = tuple[Whiten, float, float, bool, StoredAxis, *tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Settings:
    whitening: Whitening
    spans_rows: bool  # usually: `_stored_floor` explains the exceptions
    axis: Axis
    shape: Shape | None = None  # of the features, if they have several axes
    stack_axis: Axis = None
    data_ndim: int = 0  # as in `Model`

    @classmethod
    @lru_cache(maxsize=64)  # every call of a `Projection` needs them
    def of(cls, stored: Stored) -> "Settings":
        whiten, eps, power, spans_rows, each, *stacking = stored
        axis, shape = (
            zip(*each, strict=True) if isinstance(each, tuple) else (each, None)
        )
        stack_axis, data_ndim = stacking or (None, 0)
        return cls(
            whitening=Whitening.checked(whiten, eps, power),
            spans_rows=spans_rows,
            axis=axis,
            shape=shape,
            stack_axis=stack_axis,
            data_ndim=data_ndim,
        )

    def stored(self) -> Stored:
        how, axis = self.whitening, self.axis
        each: StoredAxis = (
            tuple(zip(axis, self.shape or (), strict=True))
            if isinstance(axis, tuple)
            else axis
        )
        stored = how.kind, how.eps, how.power, self.spans_rows, each
        return (
            stored
            if self.stack_axis is None
            else (*stored, self.stack_axis, self.data_ndim)
        )

    def stack_positions(self, stack: Shape) -> Axis:
        """Return `stack_axis`. The fits of `from_data` meet the axes before the rows."""
        if self.stack_axis is None and stack:
            return last_axes(len(stack) + 2)[:-2]
        return self.stack_axis

    def unstacked(self) -> "Settings":
        axis = without_stack(self.axis, self.stack_axis, self.data_ndim)
        return replace(self, axis=axis, stack_axis=None, data_ndim=0)


class Results(NamedTuple):
    """The arrays of `pca`, or of a `Projection`. Those after `scores` stay in real form."""

    components: Array
    variances: Array
    ratios: Array
    mean: Array
    scores: Array = None
    basis: Array = None
    coupling: Array = None
    mean_lo: Array = None
    noise_floor: Array = None
    scale: Array = None


def public_results(fitted: Fitted) -> Results:
    spec, scores = fitted.spec, fitted.scores
    found = Results(
        fitted.components, fitted.variances, fitted.ratios, fitted.mean, scores
    )
    if fitted.is_complex:
        found = Results(
            components=spec.as_complex(found.components[..., ::2, :]),
            variances=found.variances[..., ::2],
            ratios=2 * found.ratios[..., ::2],
            mean=spec.as_complex(found.mean),
            scores=None if scores is None else spec.as_complex(scores),
        )
    return Results(*(None if y is None else spec.contiguous(y) for y in found))


def results_of(fitted: Fitted, whitening: Whitening, usually_spans: bool) -> Results:
    """Return the arrays of a `Projection`. Which it has depends on the options alone."""
    spec, floor = fitted.spec, fitted.noise_floor
    basis, coupling, spans_rows = fitted.basis, fitted.coupling, fitted.spans_rows
    if whitening.kind == "zca" and basis is None:
        largest = largest_variance(spec, fitted.variances, whitening.eps)
        change = zero_with_derivatives(spec, fitted.variances) / largest
        basis, coupling = 1 * fitted.components, change[..., None] * spec.eye(fitted.k)
    if _whitens_outside(whitening) and (usually_spans or spans_rows is not None):
        floor = _stored_floor(spec, floor, spans_rows, usually_spans)
    private = (basis, coupling, fitted.mean_lo, floor, fitted.scale)
    return Results(
        *public_results(fitted)[:5],
        *(None if y is None else spec.contiguous(y) for y in private),
    )


def axes_of(results: Results, settings: Settings, compiled: bool = False) -> Fitted:
    """Undo `results_of`. The axes share the arrays, so any write to those counts."""
    components, variances, ratios, mean = results[:4]
    spec, floor, spans_rows = spec_of(components), results.noise_floor, None
    if has_pairs := is_complex(components):
        components = pairs.with_rotations(spec, spec.as_real(components))
        variances, ratios = (pairs.twice(spec, y) for y in (variances, ratios / 2))
        mean = spec.as_real(mean)
    elif not getattr(mean, "ndim", 0):  # a user has put a plain number in its place
        mean = spec.asarray(as_array(mean)) + spec.zeros(
            *variances.shape[:-1], components.shape[-1]
        )
    if (
        _whitens_outside(settings.whitening)
        and components.shape[-2] < components.shape[-1]
    ):
        floor, spans_rows = _opened_floor(spec, floor, settings.spans_rows)
    basis, coupling = results.basis, results.coupling
    if basis is not None and not (_has_derivative(basis) or _has_derivative(coupling)):
        basis = coupling = None
    return Fitted(
        components=components,
        variances=variances,
        ratios=ratios,
        noise_floor=floor,
        mean=mean,
        mean_lo=results.mean_lo,
        scale=results.scale,
        spans_rows=spans_rows,
        basis=basis,
        coupling=coupling,
        is_complex=has_pairs,
        is_live=compiled or basis is not None,
    )


def with_liveness(axes: Fitted) -> Fitted:
    """Look for tracers and derivatives, which `axes_of` leaves to those who must know."""
    arrays = axes.arrays().values()
    is_live = axes.spec.is_traced(axes.components) or any(map(_has_derivative, arrays))
    return replace(axes, is_live=True) if is_live else axes


def _stored_floor(
    spec: ArraySpec, floor: Array, spans_rows: Array | None, usual: bool
) -> Array:
    """Negate the floors of each fit whose `spans_rows` is not the `usual` value.

    With weights, that depends on values, and cannot be a static setting. Nor can it be
    another array, as an Equinox checkpoint opens only in a pytree with the same arrays.
    """
    spans_rows = spec.zeros(1) if spans_rows is None else spans_rows
    return spec.xp.where(spans_rows == float(usual), floor, -floor - spec.tiny)


def _opened_floor(spec: ArraySpec, stored: Array, usual: bool) -> tuple[Array, Array]:
    """Return the noise floors and `spans_rows`."""
    is_exception = stored[..., :1] < 0
    return spec.xp.abs(stored), spec.asarray(~is_exception if usual else is_exception)


def _whitens_outside(whitening: Whitening) -> bool:
    return whitening.kind == "zca" and whitening.eps > 0


def _has_derivative(x: Array) -> bool:
    return library_of(x).may_have_derivative(x)


def as_list(results: Results) -> list[Array]:
    """Return what `one_op` can: an empty list stands for an absent array."""
    return [[] if y is None else y for y in results]


def from_list(listed: list[Array]) -> Results:
    return Results(*[None if isinstance(y, list) else y for y in listed])
