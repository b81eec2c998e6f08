"""The attributes of a fitted estimator, each a fresh view of its model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from .._backends import HOST, Array, ArraySpec
from .._errors import NotFittedError, needs_single
from .._interop import frames, xarray
from .._interop.sklearn import Protocol
from .._labels import Dimension, Labels
from .._model.model import Model, PerFit, per_fit_in

if TYPE_CHECKING:
    fitted = property
else:

    class fitted(property):
        def __set__(self, instance: Any, value: Any) -> NoReturn:
            raise AttributeError(
                f"{self.fget.__name__} cannot be assigned: projections are derived from "
                "the fit once. To choose signs use align(); for plain attributes that can "
                "be set, use the estimators of anypca.sklearn."
            )


class Attributes(Protocol):
    _state: Any = None  # replaced in one assignment, so a failure leaves it whole

    def _model(self) -> Model:
        model: Model = self._fitted()
        return model

    @fitted
    def components_(self) -> Array:
        """The principal components, as rows: shape (n_components, n_features)."""
        return self._as_maps(self._derived(lambda m, _: m.directions, rows=True))

    @fitted
    def explained_variance_(self) -> Array:
        """The variance along each component: shape (n_components,)."""
        return self._derived(lambda m, _: m.per_pair(m.variances))

    @fitted
    def explained_variance_ratio_(self) -> Array:
        """Each explained variance over the total variance: shape (n_components,)."""
        return self._derived(lambda m, _: m.shares)

    @fitted
    def singular_values_(self) -> Array:
        """The singular values of the centred, scaled data: shape (n_components,)."""

        def roots(m: Model, float64: ArraySpec) -> Array:
            deviations = float64.asarray(m.per_pair(m.variances)) ** 0.5
            return deviations * per_fit_in(float64, (m.weight - m.ddof) ** 0.5)

        return self._derived(roots)

    @fitted
    def loadings_(self) -> Array:
        """Each component times its standard deviation: shape (n_features, n_components)."""
        model = self._model()
        with model.spec.exact():
            return model.spec.contiguous(model.loadings)

    @fitted
    def mean_(self) -> Array:
        """The mean that is subtracted from each feature: shape (n_features,)."""
        return self._as_maps(self._derived(lambda m, _: m.blanked(m.mean), rows=True))

    @fitted
    def var_(self) -> Array:
        """Each feature's variance, with the divisor n_samples: shape (n_features,)."""

        def variances(m: Model, float64: ArraySpec) -> Array:
            scale = 1.0 if m.scale is None else float64.asarray(m.scale)
            squares = (float64.asarray(m.feature_deviations) * scale) ** 2
            squares = m.per_pair(squares) * per_fit_in(float64, 1 - m.ddof / m.weight)
            return m.blanked(m.spec.asarray(squares))

        return self._derived(variances)

    @fitted
    def scale_(self) -> Array | None:
        """Each feature's standard deviation: shape (n_features,), or None."""
        scale = self._model().standard_deviations
        return None if scale is None else self._derived(lambda m, _: m.per_pair(scale))

    @fitted
    def noise_variance_(self) -> float | Any:
        """The mean variance of the discarded directions."""
        return _by_fit(self._model().noise_variance, self._model().stack)

    @fitted
    def n_components_(self) -> int | Any:
        """The number of components that were kept."""
        model = self._model()
        return (
            model.counts[..., 0] // model.parts if model.stack else model.n_components
        )

    @fitted
    def n_samples_(self) -> int | float | Any:
        """The number of samples, or the sum of their weights."""
        weight = _by_fit(self._weight(), self._fitted().stack)
        if self._fitted().stack:
            is_whole = not (weight % 1).any() and weight.max() < 2**63
            return weight.astype(int) if is_whole else weight
        return int(weight) if weight == int(weight) else weight

    def _weight(self) -> PerFit:
        return self._fitted().weight

    @fitted
    def n_features_in_(self) -> int:
        """The number of features."""
        return int(self._fitted().n_features)

    @fitted
    def feature_names_in_(self) -> Array:
        """The column labels of a fitted data frame, as text: shape (n_features,)."""
        labels = self._fitted().names
        names = labels.flat.text if labels and labels.of_frame else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a fit on named columns.")
        return frames.name_array(names)

    @fitted
    def solver_(self) -> str:
        """The solver that produced the result."""
        return self._model().solver

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _labels(self) -> Labels | None:
        """Those of the features, if there is a fit and its data had any."""
        return None if self._state is None else self._state.names

    def _fitted(self) -> Any:
        if self._state is None:
            raise NotFittedError(
                f"This {self._name} is not fitted yet. Call fit first."
            )
        return self._state

    def _derived(
        self, function: Callable[[Model, ArraySpec], Array], *, rows: bool = False
    ) -> Array:
        """Return a fresh array, so that no change to it can reach the fit.

        `rows` have the kind of numbers that the data had.
        """
        model = self._model()
        spec = model.spec
        with spec.exact():
            y = spec.copy(function(model, spec.factorization))
            return model.as_given(y) if rows else y

    def _features(self) -> Labels:
        """Return the features as an xarray is to have them."""
        state = self._fitted()
        unlabelled = Labels(dimensions=(Dimension(size=state.n_features),))
        return unlabelled if self._labels is None else self._labels

    def _columns(self) -> Labels:
        """Return the features as a frame is to have them: `x0`, `x1`, ... if unlabelled."""
        return self._labels or Labels.of([f"x{i}" for i in range(self.n_features_in_)])

    def _as_maps(self, y: Array) -> Any:
        """Label a vector of features, or one for each component, if scores are labelled."""
        if self._output() != "xarray":
            return y
        if self._model().stack:
            raise needs_single("set_output('xarray')")
        if y.ndim == 1:
            return xarray.write(y, self._features(), None, (), None)
        maps = xarray.write(y, self._features().unnamed(), None, (), None)
        names = self._model().titles
        return maps.rename({maps.dims[0]: "component"}).assign_coords(component=names)

    def _score_names(self) -> list[str]:
        """Return scikit-learn's names for the scores, which its pipelines expect."""
        return [f"{self._name.lower()}{i}" for i in range(self._model().n_components)]


def _by_fit(x: PerFit, stack: tuple[int, ...]) -> Any:
    return (x + HOST.zeros(*stack, 1))[..., 0] if stack else x
