"""A frozen fit that tracers, pytrees and checkpoints can carry."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, overload

from .._backends import (
    Array,
    ArraySpec,
    ArrayT,
    NDArray,
    as_array,
    float_type,
    memory,
    spec_like,
    spec_of,
)
from .._backends.tracing import one_op
from .._core import affine
from .._core.affine import Affine, Direction
from .._core.components import spans_all_rows
from .._core.model import Axes, Model, Span
from .._data import DataMatrix
from .._fit.project import checked
from .._fit.stack.results import Results, projection_arrays
from .._interop import frames
from .._options import Count, Whiten, Whitening
from .function import fitted
from .rows import RowMap, over_rows

_PUBLIC = "components", "variances", "ratios", "mean"

# The options as a projection stores them: whiten, whiten_eps, whiten_power, whether the
# components span all rows, and the feature axis. Saved pickles fix this order.
Stored = tuple[Whiten, float, float, bool, int | None]


class Projection(NamedTuple):
    """A fit as a named tuple of arrays, and so a pytree in JAX and in torch.

    Make one with `from_data`, or with an estimator's `to_projection`. `details` is
    private: it holds the other arrays and the options that the methods need.

    Examples
    --------
    >>> from anypca import Projection
    >>> line = Projection.from_data([[0, 0], [3, 4], [6, 8]], 1)
    >>> line.transform([9, 12]).round(6).tolist()
    [10.0]
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    mean: Array
    details: dict[str, Any]

    @classmethod
    def from_data(
        cls,
        X: Any,
        n_components: Count,
        *,
        whiten: Whiten = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 0.5,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        sample_weight: Any = None,
        feature_weight: Any = None,
    ) -> "Projection":
        """Fit each n × d matrix of `X` as `pca` does: traceable and differentiable."""
        settings = {
            "n_components": n_components, "center": center, "standardize": standardize,
            "ddof": ddof, "feature_weight": feature_weight, "whiten": whiten,
            "whiten_eps": whiten_eps, "whiten_power": whiten_power, "scores": False,
        }  # fmt: skip
        arrays = fitted(X, sample_weight, settings)
        usual = False
        if "spans_rows" in arrays:
            spans_rows, (k, d) = (
                arrays.pop("spans_rows"),
                arrays["components"].shape[-2:],
            )
            n = X.shape[-2] if hasattr(X, "shape") else len(X)
            n = k if n_components is None else n
            usual = bool(spans_all_rows(k=k, dimension=d, n_samples=n, discarded=0))
            if sample_weight is not None and whiten_eps:
                floor = arrays["noise_floor"]
                arrays["noise_floor"] = _with_exceptions((usual,), floor, spans_rows)
        return _packed(arrays, (whiten, whiten_eps, whiten_power, usual, None))

    @overload
    def transform(self, X: NDArray) -> NDArray: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    def transform(self, X: Any) -> Any:
        """Return the scores of rows or of one vector; a stack's axes broadcast."""
        return _applied(self, X, "forward")

    @overload
    def inverse_transform(self, X: NDArray) -> NDArray: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that have the scores `X`."""
        return _applied(self, X, "inverse")

    @overload
    def residual(self, X: NDArray) -> NDArray: ...
    @overload
    def residual(self, X: ArrayT) -> ArrayT: ...
    @overload
    def residual(self, X: Any) -> Any: ...
    def residual(self, X: Any) -> Any:
        """Return `X` less its reconstruction, rounded only once."""
        return _applied(self, X, "residual")

    def affine(self) -> tuple[Array, Array]:
        """Return `(A, b)`, such that the scores are `X @ A + b`.

        That multiplies before it centres, so a mean far above the spread costs digits.
        """
        arrays, settings = _unpacked(self)
        matrix, bias = _affine(settings, self.mean, arrays)
        return matrix, bias

    def to(self, like: Any) -> "Projection":
        """Return a copy in the library and on the device of an array, or a torch device."""
        arrays, settings = _unpacked(self)
        own = spec_of(self.mean)
        spec = spec_like(like).with_bits(own.bits)
        with spec.exact():
            moved = {name: spec.copy(x) for name, x in arrays.items()}
            if spec.bits < own.bits:  # keep the digits that the mean loses
                lost = self.mean - own.asarray(moved["mean"]) + arrays["mean_lo"]
                moved["mean_lo"] = spec.copy(lost)
        return _packed(moved, settings)


Projection.__module__ = "anypca"  # the name that pickles record


@dataclass(frozen=True, kw_only=True)
class _Settings:
    whitening: Whitening
    spans_rows: bool
    axis: int | None

    @classmethod
    def of(cls, stored: Stored) -> "_Settings":
        whiten, eps, power, spans_rows, axis = stored
        whitening = Whitening.checked(whiten, eps, power)
        return cls(whitening=whitening, spans_rows=spans_rows, axis=axis)


def of_model(model: Model, whitening: Whitening, axis: int | None) -> Projection:
    spec = model.spec
    with spec.exact():
        arrays = projection_arrays(model.axes, model.ratios, whitening)
        arrays = {name: spec.copy(x) for name, x in arrays.items()}
    spans_rows = whitening.kind == "zca" and model.spans_rows
    return _packed(
        arrays, (whitening.kind, whitening.eps, whitening.power, spans_rows, axis)
    )


def _packed(arrays: Results, settings: Stored) -> Projection:
    details = {name: arrays[name] for name in sorted(arrays) if name not in _PUBLIC}
    # As a key with no leaf, the options are static to every tracer.
    details["settings"] = {settings: ()}
    return Projection(
        components=arrays["components"],
        explained_variance=arrays["variances"],
        explained_variance_ratio=arrays["ratios"],
        mean=arrays["mean"],
        details=details,
    )


def _unpacked(projection: Projection) -> tuple[Results, Stored]:
    arrays = {
        "components": projection.components,
        "variances": projection.explained_variance,
        "ratios": projection.explained_variance_ratio,
        "mean": projection.mean,
        **projection.details,
    }
    (settings,) = arrays.pop("settings")
    return arrays, settings


@one_op
def _with_exceptions(
    _: bool, usual: tuple[bool], floor: Array, spans_rows: Array
) -> Array:
    """Make negative the noise floors of each matrix that its weights make an exception.

    Whether components span all rows usually follows from shapes, and is a static setting.
    With weights it depends on values. A new array for it would change the structure of the
    pytree, on which users' loops and checkpoints depend, so it is kept in this sign.
    """
    spec, (expected,) = spec_of(floor), usual
    with spec.exact():
        return spec.xp.where(spans_rows == float(expected), floor, -floor - spec.tiny)


def _axes(arrays: Results, settings: _Settings, traced: bool) -> Axes:
    components, floor = arrays["components"], arrays["noise_floor"]
    spec, (k, d), span, spans_rows = spec_of(floor), components.shape[-2:], None, None
    if "basis" in arrays:
        span = Span(basis=arrays["basis"], coupling=arrays["coupling"])
    if span and settings.whitening.eps and k < d:
        is_exception = floor[..., :1] < 0
        if settings.spans_rows or traced or spec.xp.any(is_exception):
            spans_rows = spec.asarray(
                ~is_exception if settings.spans_rows else is_exception
            )
            floor = spec.xp.abs(floor)
    return Axes(
        components=components,
        variances=arrays["variances"],
        noise_floor=floor,
        mean=arrays["mean"],
        mean_lo=arrays["mean_lo"],
        scale=arrays.get("scale"),
        spans_rows=spans_rows,
        span=span,
    )


def _steps(
    arrays: Results,
    settings: _Settings,
    direction: Direction,
    rows: ArraySpec,
    traced: bool,
) -> list[Affine]:
    """Return the maps for data in the spec `rows`, worked out in the fit's widest type."""
    own = spec_of(arrays["mean"])
    widest = own.accumulation if rows.xp is own.xp else own.factorization
    traced = traced or any(map(own.is_traced, arrays.values()))
    axes = _axes(arrays, settings, traced)
    return affine.maps(widest, axes, settings.whitening, direction, rows.bits)


@one_op
def _affine(traced: bool, stored: Stored, mean: Array, arrays: Results) -> list[Array]:
    spec = spec_of(mean)
    with spec.exact():
        widest = spec.accumulation
        settings = _Settings.of(stored)
        if settings.whitening.kind == "zca":
            remedy = "Call transform, which needs no such matrix."
            memory.check_square(widest, int(mean.shape[-1]), "A ZCA matrix", remedy)
        steps = _steps(arrays, settings, "forward", widest, traced)
        whole = affine.fold(widest, steps)
        assert whole.shift is not None
        bias = whole.bias - whole.shift[..., None, :] @ whole.matrix
        bias = bias if bias.ndim > 2 else bias[0, :]
        return [spec.asarray(whole.matrix), spec.asarray(bias)]


def _applied(projection: Projection, X: Any, direction: Direction) -> Array:
    arrays, stored = _unpacked(projection)
    return _apply((stored, direction), X, arrays)


@one_op
def _apply(
    traced: bool, both: tuple[Stored, Direction], X: Any, arrays: Results
) -> Array:
    stored, direction = both
    settings, own = _Settings.of(stored), spec_of(arrays["mean"])
    x, names = frames.read(X, stores=True)
    *stack, k, d = arrays["components"].shape
    n_scores = d if settings.whitening.kind == "zca" or direction == "residual" else k
    traced = traced or any(map(own.is_traced, arrays.values()))
    whole = bool(traced or stack or any(map(own.tracks_gradient, arrays.values())))
    if whole and spec_of(x := as_array(x)).xp is not own.xp:
        x = own.asarray(x)
    is_inverse = direction == "inverse"
    how = RowMap(
        function=partial(_project, arrays, settings, direction, whole, traced),
        n_inputs=n_scores if is_inverse else d,
        n_outputs=d if is_inverse else n_scores,
        owner="Projection",
        inputs="scores" if is_inverse else "features",
    )
    if len(x.shape) == 1:
        return over_rows(how, None, None, x[None, :], view=False)[..., 0, :]
    return over_rows(how, settings.axis, names, x, view=not whole)


def _project(
    arrays: Results,
    settings: _Settings,
    direction: Direction,
    whole: bool,
    traced: bool,
    data: DataMatrix,
) -> Array:
    """Map rows: in blocks, unless a stack, a tracer or gradients need them `whole`."""
    spec = data.spec
    steps = _steps(arrays, settings, direction, spec, traced or spec.is_traced(data.x))
    steps = [step.converted(spec.asarray) for step in steps]
    if not (whole or spec.is_traced(data.x)):
        return checked(data, data.project(steps))
    x = spec.xp.reshape(data.x, data.shape)
    y = spec.xp.astype(affine.apply(spec, steps, spec.asarray(x)), float_type(x))
    return y if traced else checked(data.replace(batch=(1,)), y)
