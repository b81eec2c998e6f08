"""A frozen fit that tracers, pytrees and checkpoints can carry."""

from typing import Any, NamedTuple, cast, overload

from .._backends import Array, ArrayT, NDArray, is_complex, spec_like, spec_of
from .._core.components import spans_all_rows
from .._core.model import Model
from .._docs import documented
from .._fit.stack.results import Results, complex_form, projection_arrays, real_form
from .._inputs import is_array, read_stack
from .._interop import labelled
from .._io.labels import from_text, to_text
from .._labels import Labels
from .._options import Count, Whiten, component_indices, flag
from .frozen import applying, models, state
from .frozen.state import Settings, Stored
from .function import fitted

_PUBLIC = "components", "variances", "ratios", "mean"


@documented
class Projection(NamedTuple):
    """A finished fit as a named tuple of arrays, which is a pytree in JAX and in torch.

    Unlike an estimator, it can be an argument or a result of a function under `jit`,
    `vmap` or `compile`, and a field of an Equinox module. Make one with `from_data` or
    with an estimator's `to_projection`, not with the constructor.

    $equinox
    The whitening options and any feature labels are static parts of the pytree, so a
    template for loading a checkpoint must have the same ones.

    Parameters
    ----------
    $result_arrays
    details : dict
        Private: the other arrays, the options and the labels that the methods need.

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
    @documented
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
        """Fit a projection to a matrix, or to each matrix in a stack.

        Like `pca`, it passes gradients through the fit in torch and JAX, and runs under
        `jit`, `vmap` and `torch.compile`.

        Parameters
        ----------
        $stack_arguments

        Returns
        -------
        Projection
            The fit. For a stack, each of its arrays has the leading axes of `X`.

        Raises
        ------
        $stack_errors
        """
        settings = {
            "n_components": n_components, "center": center, "standardize": standardize,
            "ddof": ddof, "feature_weight": feature_weight, "whiten": whiten,
            "whiten_eps": whiten_eps, "whiten_power": whiten_power, "scores": False,
        }  # fmt: skip
        labels = None
        if not is_array(X):  # a compiler is spared the reader
            given = read_stack(X, sample_weight)
            X, sample_weight, labels = given.x, given.weights, given.labels
            settings["feature_weight"] = labelled.for_features(
                feature_weight, labels, "feature_weight"
            )
        arrays = fitted(X, sample_weight, settings)
        usual = False
        if "spans_rows" in arrays:
            spans_rows, (k, d) = (
                arrays.pop("spans_rows"),
                arrays["components"].shape[-2:],
            )
            n = k if n_components is None else X.shape[-2]
            usual = bool(spans_all_rows(k=k, dimension=d, n_samples=n, discarded=0))
            if sample_weight is not None and whiten_eps:
                floor = arrays["noise_floor"]
                arrays["noise_floor"] = state.with_exceptions(
                    (usual,), floor, spans_rows
                )
        stored = whiten, whiten_eps, whiten_power, usual, None
        return _packed(arrays, stored, _as_text(labels))

    @overload
    def transform(self, X: NDArray) -> NDArray: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    @documented
    def transform(self, X: Any) -> Any:
        """Return the scores of `X`: its coordinates along the components.

        Gradients pass to `X` and to the arrays of the projection.

        Parameters
        ----------
        $frozen_samples

        $returns_scores

        Raises
        ------
        ValueError
            If `X` does not have the fitted features, or is not finite. Under `jit`,
            `vmap` or `compile` its values are not checked.
        """
        return applied(self, X, "forward")

    @overload
    def inverse_transform(self, X: NDArray) -> NDArray: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    @documented
    def inverse_transform(self, X: Any) -> Any:
        """Reconstruct samples from their scores, undoing any whitening and scaling.

        Parameters
        ----------
        $scores
            It may also be the vector of a single sample's scores.

        $returns_reconstruction
        """
        return applied(self, X, "inverse")

    @overload
    def residual(self, X: NDArray, *, keep_mean: bool = ...) -> NDArray: ...
    @overload
    def residual(self, X: ArrayT, *, keep_mean: bool = ...) -> ArrayT: ...
    @overload
    def residual(self, X: Any, *, keep_mean: bool = ...) -> Any: ...
    @documented
    def residual(self, X: Any, *, keep_mean: bool = False) -> Any:
        """Return the part of `X` that the kept components do not explain.

        Parameters
        ----------
        $frozen_samples
        $keep_mean

        $returns_residual
        """
        return applied(
            self, X, "ablated" if flag("keep_mean", keep_mean) else "residual"
        )

    @documented
    def select(self, components: Any) -> "Projection":
        """Return a copy that keeps only some of the components.

        Parameters
        ----------
        $components

        Returns
        -------
        Projection
            The copy. In a stack, every fit keeps the same indices.

        $select_errors
        TypeError
            If `components` is a traced array, as it decides the shape of the result.
        """
        indices = component_indices(
            labelled.for_components(components), self.components.shape[-2]
        )
        arrays, stored = state.selected(*_unpacked(self), indices)
        return _packed(arrays, stored, _labels_of(self))

    @documented
    def affine(self) -> tuple[Array, Array]:
        """Return `(A, b)`, such that the scores of a matrix `X` are `X @ A + b`.

        $affine

        Notes
        -----
        For a stack of fits, `A` has the shape (..., n_features, n_components) and `b`
        has the shape (..., 1, n_components).
        """
        arrays, settings = _unpacked(self)
        matrix, bias = applying.folded(settings, self.mean, arrays)
        return matrix, bias

    @documented
    def to(self, like: Any) -> "Projection":
        """Return a copy of the fit in another array library, or on another device.

        $to
        """
        arrays, settings = _unpacked(self)
        own, arrays = spec_of(self.mean), real_form(arrays)
        spec = spec_like(like).with_bits(own.bits)
        with spec.exact():
            moved = {name: spec.copy(x) for name, x in arrays.items()}
            if spec.bits < own.bits:  # keep the digits that the mean loses
                lost = arrays["mean"] - own.asarray(moved["mean"]) + arrays["mean_lo"]
                moved["mean_lo"] = spec.copy(lost)
        moved = complex_form(moved) if is_complex(self.components) else moved
        return _packed(moved, settings, _labels_of(self))


Projection.__module__ = "anypca"  # the name that pickles record


def of_model(model: Model, settings: Settings, labels: Labels | None) -> Projection:
    spec = model.spec
    with spec.exact():
        arrays = projection_arrays(model.axes, model.ratios, settings.whitening)
        arrays = {name: spec.copy(x) for name, x in arrays.items()}
    arrays = complex_form(arrays) if model.is_complex else arrays
    return _packed(arrays, settings.stored(), _as_text(labels))


def to_model(projection: Projection) -> tuple[Model, Settings]:
    """Return a single projection as a model, without its gradients."""
    arrays, stored = _unpacked(projection)
    if projection.components.ndim > 2:
        raise ValueError(
            f"This Projection is a stack, with components of shape "
            f"{tuple(projection.components.shape)}. Pass one that was fitted to a single "
            "matrix."
        )
    spec, settings = spec_of(projection.components), Settings.of(stored)
    arrays = {name: spec.detach(x) for name, x in arrays.items()}
    return models.model_of(arrays, settings), settings


def applied(projection: Projection, X: Any, task: applying.Task) -> Array:
    arrays, stored = _unpacked(projection)
    # A compiler is spared the labels, as its input has none.
    is_labelled = "labels" in projection.details and not is_array(X)
    labels = _labels_of(projection) if is_labelled else None
    return applying.applied((stored, task, labels), X, arrays)


def feature_labels(projection: Projection) -> Labels | None:
    text = _labels_of(projection)
    return None if text is None else from_text(text)


def _as_text(labels: Labels | None) -> str | None:
    return None if labels is None else to_text(labels)


def _labels_of(projection: Projection) -> str | None:
    (text,) = projection.details.get("labels", (None,))
    return cast(str | None, text)


def _packed(arrays: Results, settings: Stored, labels: str | None) -> Projection:
    details = {name: arrays[name] for name in sorted(arrays) if name not in _PUBLIC}
    # As a key with no leaf, the options are static to every tracer.
    details["settings"] = {settings: ()}
    if labels is not None:
        details["labels"] = {labels: ()}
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
    arrays.pop("labels", None)
    return arrays, settings
