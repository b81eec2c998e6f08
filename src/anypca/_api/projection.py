"""A frozen fit that tracers, pytrees and checkpoints can carry."""

from typing import Any, NamedTuple, cast, overload

from .._backends import Array, ArrayT, NDArray, spec_like, spec_of
from .._docs import documented
from .._inputs import is_array, read, read_stack
from .._interop import labelled
from .._interop.stores import in_memory
from .._io.labels import from_text, to_text
from .._labels import Labels
from .._model.axes import Axes
from .._model.model import Model, fitted_of
from .._options import Count, Whiten, component_indices, flag
from . import frozen
from .attributes import Attributes
from .function import Request, results_for, usually_spans
from .results import Results, Settings, Stored, axes_of, from_list, results_of

_DETAILS = Results._fields[Results._fields.index("scores") + 1 :]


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
        max_components: int | None = None,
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
        labels = None
        if not is_array(X):  # a compiler is spared the reader
            given = read_stack(X, sample_weight)
            X, sample_weight, labels = given.x, given.weights, given.labels
            feature_weight = labelled.for_features(
                feature_weight, labels, "feature_weight"
            )
        request = Request(
            n_components=n_components,
            max_components=max_components,
            whiten=whiten,
            whiten_eps=whiten_eps,
            whiten_power=whiten_power,
            center=center,
            standardize=standardize,
            ddof=ddof,
            feature_weight=feature_weight,
            scores=False,
        )
        results = results_for(X, sample_weight, request)
        usual = usually_spans(request, X.shape[-2], *results.components.shape[-2:])
        stored = whiten, whiten_eps, whiten_power, usual, None
        return _packed(results, stored, _as_text(labels))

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
        k, stored = self.components.shape[-2], _stored(self)
        chosen = labelled.for_components(components, variances=self.explained_variance)
        indices = component_indices(chosen, k)
        usual = stored[3] and len(indices) == k
        arrays = frozen.selected((stored, indices, usual), self.mean, _listed(self))
        return _packed(
            from_list(arrays), (*stored[:3], usual, *stored[4:]), _labels_of(self)
        )

    @documented
    def align(self, reference: Any) -> "Projection":
        """Return a copy whose components have the same signs as another fit's.

        $align
        """
        theirs = components_of(reference, feature_labels(self))
        arrays = frozen.aligned(_stored(self), theirs, _listed(self))
        return _packed(from_list(arrays), _stored(self), _labels_of(self))

    @documented
    def orient(self, X: Any, y: Any) -> "Projection":
        """Return a copy in which each component's scores on `X` rise with `y`.

        $orient
        """
        static = _stored(self), None if is_array(X) else _labels_of(self)
        arrays = frozen.oriented(static, X, y, _listed(self))
        return _packed(from_list(arrays), _stored(self), _labels_of(self))

    @documented
    def unstack(self) -> list["Projection"]:
        """Return the fits of a stack as ordinary ones.

        $unstack

        Notes
        -----
        Under `jit` or `vmap` the values cannot be read, so each fit keeps any padding.
        """
        stored = Settings.of(_stored(self)).unstacked().stored()
        each = frozen.unstacked(_stored(self), _listed(self))
        return [_packed(results, stored, _labels_of(self)) for results in each]

    @documented
    def affine(self) -> tuple[Array, Array]:
        """Return `(A, b)`, such that the scores of a matrix `X` are `X @ A + b`.

        $affine

        Notes
        -----
        For a stack of fits, `A` has the shape (..., n_features, n_components) and `b`
        has the shape (..., 1, n_components).
        """
        matrix, bias = frozen.folded(_stored(self), self.components, _listed(self))
        return matrix, bias

    @documented
    def to(self, like: Any) -> "Projection":
        """Return a copy of the fit in another array library, or on another device.

        $to
        """
        results = frozen.moved(_stored(self), _listed(self), spec_like(like))
        return _packed(results, _stored(self), _labels_of(self))


Projection.__module__ = "anypca"  # the name that pickles record


def of_model(model: Model, settings: Settings, labels: Labels | None) -> Projection:
    with model.spec.exact():
        copy = fitted_of(model).to(model.spec)
        results = results_of(copy, settings.whitening, settings.spans_rows)
    return _packed(results, settings.stored(), _as_text(labels))


def opened(projection: Projection) -> tuple[Axes, Settings]:
    settings = Settings.of(_stored(projection))
    with spec_of(projection.components).exact():
        return axes_of(from_list(_listed(projection)), settings), settings


def applied(projection: Projection, X: Any, task: frozen.Task) -> Array:
    # A compiler is spared the labels, as its input has none.
    is_labelled = "labels" in projection.details and not is_array(X)
    labels = _labels_of(projection) if is_labelled else None
    return frozen.applied((_stored(projection), task, labels), X, _listed(projection))


def components_of(fitted: Any, labels: Labels | None) -> Array:
    """Return the components of any kind of fit, or an array, in the order of `labels`."""
    if isinstance(fitted, Projection):
        return labelled.in_order(
            fitted.components, feature_labels(fitted), labels, "reference"
        )
    if is_array(fitted) and not labels:  # a compiler is spared the reader
        return fitted
    if not isinstance(fitted, Attributes):
        fitted = getattr(fitted, "components_", fitted)
        return in_memory(read(fitted, None, labels, stack=True).x)
    model = fitted._model()
    with model.spec.exact():
        x = model.as_given(model.directions)
        return labelled.in_order(x, fitted._labels, labels, "reference")


def feature_labels(projection: Projection) -> Labels | None:
    text = _labels_of(projection)
    return None if text is None else from_text(text)


def _as_text(labels: Labels | None) -> str | None:
    return None if labels is None else to_text(labels)


def _labels_of(projection: Projection) -> str | None:
    (text,) = projection.details.get("labels", (None,))
    return cast(str | None, text)


def _packed(results: Results, settings: Stored, labels: str | None) -> Projection:
    named = zip(_DETAILS, results[-len(_DETAILS) :], strict=True)
    details = {name: x for name, x in named if x is not None}
    # As a key with no leaf, the options are static to every tracer.
    details["settings"] = {settings: ()}
    if labels is not None:
        details["labels"] = {labels: ()}
    return Projection(
        components=results.components,
        explained_variance=results.variances,
        explained_variance_ratio=results.ratios,
        mean=results.mean,
        details=details,
    )


def _stored(projection: Projection) -> Stored:
    (settings,) = projection.details["settings"]
    return cast(Stored, settings)


def _listed(projection: Projection) -> list[Array]:
    """Return the arrays as `as_list` does."""
    details = [projection.details.get(name, []) for name in _DETAILS]
    return [*projection[:4], [], *details]
