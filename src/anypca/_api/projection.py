"""A frozen fit that tracers, pytrees and checkpoints can carry."""

from functools import partial
from typing import Any, NamedTuple, overload

from .._backends import Array, ArrayT, NDArray, as_array, float_type, spec_like, spec_of
from .._backends.tracing import one_op
from .._core import affine
from .._core.model import Axes, Model
from .._fit.project import checked
from .._fit.stacks import Results, arrays_of
from .._interop import frames
from .._options import Count, Whiten, Whitening
from .function import fitted
from .rows import over_rows

_PUBLIC = "components", "variances", "ratios", "mean"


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
    ) -> "Projection":
        """Fit each n × d matrix of `X` as `pca` does: traceable and differentiable."""
        options = n_components, center, standardize, ddof
        whitening = whiten, whiten_eps, whiten_power
        arrays = fitted(X, sample_weight, options, whitening, False)
        k, d = arrays["components"].shape[-2:]
        rows = len(X) if not hasattr(X, "shape") else X.shape[-2]
        complete = whiten == "zca" and (n_components is None or k >= rows) and k < d
        return _packed(arrays, whitening, bool(complete), None)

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
        return _packed(moved, settings[:3], *settings[3:])


Projection.__module__ = "anypca"  # the name that pickles record


def of_model(model: Model, whitening: Whitening, axis: int | None) -> Projection:
    spec = model.spec
    with spec.exact():
        arrays = arrays_of(model, model.ratios, whitening)
        arrays = {name: spec.copy(x) for name, x in arrays.items()}
    return _packed(arrays, whitening, whitening.kind == "zca" and model.complete, axis)


def _packed(arrays: Results, whitening: Any, complete: bool, axis: Any) -> Projection:
    details = {name: arrays[name] for name in sorted(arrays) if name not in _PUBLIC}
    # As a key with no leaf, the options are static to every tracer.
    details["settings"] = {(*whitening, complete, axis): ()}
    return Projection._make((*(arrays[name] for name in _PUBLIC), details))


def _unpacked(projection: Projection) -> tuple[Results, tuple[Any, ...]]:
    arrays = {
        **dict(zip(_PUBLIC, projection[: len(_PUBLIC)], strict=True)),
        **projection.details,
    }
    (settings,) = arrays.pop("settings")
    return arrays, settings


def _steps(arrays: Results, settings: Any, way: str, rows: Any) -> list[affine.Affine]:
    """Return the maps in the spec `rows`, worked out in the fit's widest type."""
    own, whitening = spec_of(arrays["mean"]), Whitening.checked(*settings[:3])
    wide = own.accumulation if rows.xp is own.xp else own.factorization
    smooth = (arrays["basis"], arrays["coupling"]) if "basis" in arrays else None
    given = (arrays.get(name) for name in Axes._fields[:6])
    axes = Axes._make((*given, settings[3], smooth))
    return affine.steps(wide, axes, whitening, way, rows)


@one_op
def _affine(_: bool, settings: Any, mean: Array, arrays: Results) -> Any:
    spec = spec_of(mean)
    with spec.exact():
        wide = spec.accumulation
        steps = _steps(arrays, settings, "forward", wide)
        matrix, bias = affine.fold(wide, steps)[1:3]
        bias = bias - steps[0].shift[..., None, :] @ matrix
        return spec.asarray(matrix), spec.asarray(bias if bias.ndim > 2 else bias[0, :])


def _applied(projection: Projection, X: Any, way: str) -> Array:
    arrays, settings = _unpacked(projection)
    return _apply((settings, way), X, arrays)


@one_op
def _apply(traced: bool, both: Any, X: Any, arrays: Results) -> Array:
    settings, way = both
    x, names = frames.read(X, stores=True)
    own, axis = spec_of(arrays["mean"]), settings[4]
    *stack, k, d = arrays["components"].shape
    ends = d, d if settings[0] == "zca" or way == "residual" else k
    expected, width = ends[::-1] if way == "inverse" else ends
    traced = traced or any(map(own.is_traced, arrays.values()))
    whole = traced or stack or any(map(own.tracks_gradient, arrays.values()))
    if whole and spec_of(x := as_array(x)).xp is not own.xp:
        x = own.asarray(x)
    function = partial(_project, arrays, settings, way, bool(whole), traced)
    what = expected, "Projection", "scores" if way == "inverse" else "features"
    if len(x.shape) == 1:
        y = over_rows(function, width, what, None, None, x[None, :], view=False)
        return y[..., 0, :]
    return over_rows(function, width, what, axis, names, x, view=not whole)


def _project(
    arrays: Results, settings: Any, way: str, whole: bool, traced: bool, data: Any
) -> Array:
    spec = data.spec
    steps = _steps(arrays, settings, way, spec)
    steps = [affine.converted(spec.asarray, step) for step in steps]
    if not (whole or traced or spec.is_traced(data.x)):
        return checked(data, data.project(steps))
    x = spec.xp.reshape(data.x, data.shape)
    y = spec.xp.astype(affine.apply(spec, steps, spec.asarray(x)), float_type(x))
    return y if traced else checked(data.replace(batch=(1,)), y)
