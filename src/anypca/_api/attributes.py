"""The attributes of a fitted estimator, each a fresh view of its model."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from .._backends import Array, ArraySpec
from .._core.model import Model
from .._errors import NotFittedError
from .._interop import frames, xarray
from .._interop.sklearn import Protocol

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
    _grid: xarray.Grid | None = None  # the features of a fit on a labelled array

    def _model(self) -> Model:
        model: Model = self._fitted()
        return model

    @fitted
    def components_(self) -> Array:
        """The directions, k × d: orthonormal, each with its largest entry positive."""
        return self._as_maps(self._derived(lambda m, _: m.components))

    @fitted
    def explained_variance_(self) -> Array:
        """The variance along each component, falling."""
        return self._derived(lambda m, _: m.variances)

    @fitted
    def explained_variance_ratio_(self) -> Array:
        """Each variance's share of the total; zeros for constant data."""
        return self._derived(lambda m, _: m.ratios)

    @fitted
    def singular_values_(self) -> Array:
        """The singular values of the centred, scaled and weighted data."""
        root = math.sqrt(self._model().weight - self._model().ddof)
        return self._derived(
            lambda m, float64: float64.asarray(m.variances) ** 0.5 * root
        )

    @fitted
    def loadings_(self) -> Array:
        """The components times their standard deviations, d × k."""
        return self._derived(lambda m, _: m.loadings)

    @fitted
    def mean_(self) -> Array:
        """What is subtracted from each feature.

        With `center=False` that is zero, except for a constant feature that is
        standardised: it becomes zero, so its value is still subtracted.
        """
        return self._as_maps(self._derived(lambda m, _: m.blanked(m.mean)))

    @fitted
    def var_(self) -> Array:
        """Each feature's variance about `mean_`, divided by n as in scikit-learn."""

        def variances(m: Model, float64: ArraySpec) -> Array:
            scale = 1.0 if m.scale is None else float64.asarray(m.scale)
            squares = (float64.asarray(m.feature_deviations) * scale) ** 2
            return m.blanked(m.spec.asarray(squares * (1 - m.ddof / m.weight)))

        return self._derived(variances)

    @fitted
    def scale_(self) -> Array | None:
        """Each feature's standard deviation; None unless standardised.

        A constant has 1, or its size if that is more and rounding makes it vary.
        """
        scale = self._model().standard_deviations
        return None if scale is None else self._derived(lambda *_: scale)

    @fitted
    def noise_variance_(self) -> float:
        """The discarded variance, averaged over the d - k discarded directions."""
        return self._model().noise_variance

    @fitted
    def n_components_(self) -> int:
        """The number of components kept."""
        return self._model().k

    @fitted
    def n_samples_(self) -> int | float:
        """The number of samples, or the sum of their weights."""
        weight: float = self._fitted().weight
        return int(weight) if weight == int(weight) else weight

    @fitted
    def n_features_in_(self) -> int:
        """The number of features."""
        return int(self._fitted().d)

    @fitted
    def feature_names_in_(self) -> Array:
        """The column names, if the fit was on a frame whose names are all text."""
        names = self._fitted().names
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

    def _fitted(self) -> Any:
        if self._state is None:
            raise NotFittedError(
                f"This {self._name} is not fitted yet. Call fit first."
            )
        return self._state

    def _derived(self, function: Callable[[Model, ArraySpec], Array]) -> Array:
        """Return a fresh array, so that no change to it can reach the fit."""
        model = self._model()
        spec = model.spec
        with spec.exact():
            return spec.copy(function(model, spec.factorization))

    def _features(self) -> xarray.Grid:
        state = self._fitted()
        return self._grid or (("feature", state.d, state.names),)

    def _as_maps(self, y: Array) -> Any:
        """Label a vector of features, or one for each component, if scores are labelled."""
        if self._output() != "xarray":
            return y
        maps = xarray.write(y, self._features(), None, (), None)
        if y.ndim == 1:
            return maps
        names = self._score_names()
        return maps.rename(sample="component").assign_coords(component=names)

    def _score_grid(self) -> xarray.Grid:
        return (("component", self.n_components_, tuple(self._score_names())),)

    def _score_names(self) -> list[str]:
        return [f"{self._name.lower()}{i}" for i in range(self.n_components_)]
