"""What `PCA` and `IncrementalPCA` share: everything that follows from a fitted model."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, overload

from .._analysis import likelihood
from .._analysis.summary import Summary, summarise
from .._backends import (
    Array,
    ArraySpec,
    ArrayT,
    NDArray,
    is_dask,
    spec_like,
    spec_of,
    to_numpy,
)
from .._core.model import Model
from .._data import DataMatrix
from .._errors import NotFittedError
from .._fit.project import check_whitening, transform, transform_again
from .._interop import frames
from .._interop.equinox import NoPytree
from .._interop.sklearn import Protocol, checked_names
from .._io import files, records
from .._io.records import Arrays, Header, Record
from .._options import Count, Options, Whiten, Whitening, axis, flag
from .projection import Projection, of_model
from .rows import over_rows


class Estimator(Protocol, NoPytree, ABC):
    n_components: Count
    whiten: Whiten
    whiten_eps: float
    whiten_power: float = 0.5  # a default here serves pickles that are older than it
    center: bool
    standardize: bool
    ddof: float
    feature_axis: int | None
    verbose: bool
    _state: Any = None  # replaced in one assignment, so a failure leaves it whole

    @abstractmethod
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self: ...

    @abstractmethod
    def _model(self) -> Model: ...

    @abstractmethod
    def _moved(self, spec: ArraySpec) -> Any: ...

    @abstractmethod
    def _record(self) -> Record: ...

    @abstractmethod
    def _restore(self, header: Header, arrays: Arrays) -> None: ...

    @overload
    def fit_transform(
        self, X: NDArray, y: Any = ..., sample_weight: Any = ...
    ) -> NDArray: ...
    @overload
    def fit_transform(
        self, X: ArrayT, y: Any = ..., sample_weight: Any = ...
    ) -> ArrayT: ...
    @overload
    def fit_transform(self, X: Any, y: Any = ..., sample_weight: Any = ...) -> Any: ...
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Return `fit(X, y, sample_weight).transform(X)`."""
        before = self._state
        try:
            return self.fit(X, y, sample_weight).transform(X)
        except BaseException:
            self._state = before
            raise

    @overload
    def transform(self, X: NDArray) -> NDArray: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    def transform(self, X: Any) -> Array:
        """Return the scores of `X`, in its own library, device and float type.

        The feature axis becomes k long (d with `whiten="zca"`); other axes are kept.
        Gradients pass to `X`, and a Dask array stays lazy.
        """
        model, whitening = self._model(), self._whitening()
        plain = self.feature_axis is None
        scores = transform_again(model, whitening, X) if plain else None
        if scores is None:
            check_whitening(model, whitening)
            width = model.d if whitening.kind == "zca" else model.k
            scores = self._map(
                partial(transform, model, whitening, "forward"), X, width
            )
        if (library := self._output()) == "default":
            return scores
        return frames.write(scores, self.get_feature_names_out(), library, X)

    @overload
    def inverse_transform(self, X: NDArray) -> NDArray: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that have the scores `X`, undoing whitening and scaling."""
        model, whitening = self._model(), self._whitening()
        x, names = self._read(X)
        ours = tuple(self.get_feature_names_out()) if names else ()
        if names and not set(names).isdisjoint(ours):
            frames.check_names(names, ours)
        expected = model.d if whitening.kind == "zca" else model.k, self._name, "scores"
        function = partial(transform, model, whitening, "inverse")
        return over_rows(function, model.d, expected, axis(self.feature_axis), names, x)

    @overload
    def residual(self, X: NDArray) -> NDArray: ...
    @overload
    def residual(self, X: ArrayT) -> ArrayT: ...
    @overload
    def residual(self, X: Any) -> Any: ...
    def residual(self, X: Any) -> Array:
        """Return `X` less its reconstruction: centred, and without the kept directions.

        It is computed in float32 or better, and rounded to the type of `X` only once.
        """
        model = self._model()
        return self._map(partial(transform, model, Whitening(), "residual"), X, model.d)

    @overload
    def score_samples(self, X: NDArray) -> NDArray: ...
    @overload
    def score_samples(self, X: ArrayT) -> ArrayT: ...
    @overload
    def score_samples(self, X: Any) -> Any: ...
    def score_samples(self, X: Any) -> Array:
        """Return each sample's log-likelihood under probabilistic PCA."""
        return self._map(partial(likelihood.log_density, self._model()), X, None)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood of the samples."""
        each = self.score_samples(X)
        if is_dask(each):
            each = each.compute()
        if 0 in each.shape:
            raise ValueError("X is empty, so it has no mean log-likelihood.")
        spec = spec_of(each).accumulation
        with spec.exact():
            return float(to_numpy(spec.xp.mean(spec.asarray(each))))

    def get_covariance(self) -> Array:
        """Return the model's d × d covariance, in the units of the data."""
        return likelihood.covariance(self._model())

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`."""
        return likelihood.covariance(self._model(), -1)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return `pca0`, `pca1`, ...; with `whiten="zca"`, the names of the features."""
        names = checked_names(self, input_features)
        if self._whitening().kind != "zca":
            names = [f"{self._name.lower()}{i}" for i in range(self.n_components_)]
        return frames.name_array(names)

    def summary(self) -> Summary:
        """Return the variance table and the loadings, to print or show in a notebook."""
        model = self._model()
        with model.spec.exact():
            return summarise(model)

    def to(self, like: Any) -> Self:
        """Return a copy in the library and on the device of an array, or a torch device."""
        spec = spec_like(like)
        moved = copy.copy(self)
        with spec.exact():
            moved._state = self._moved(spec)
        return moved

    def to_projection(self) -> Projection:
        """Return the fit as a frozen pytree, without a stream's d × d state."""
        model, whitening = self._model(), self._whitening()
        check_whitening(model, whitening)
        return of_model(model, whitening, axis(self.feature_axis))

    def save(self, path: files.File) -> None:
        """Write the fit for `anypca.load`: to an open binary file, or a path atomically."""
        self._options()
        header, arrays = self._record()
        # `load` runs no user's code, so a subclass is saved as the class it extends.
        base: Any = next(c for c in type(self).__mro__ if c.__module__ == "anypca")
        params = {name: getattr(self, name) for name in base._defaults()}
        params = records.plain_params(params, base._defaults())
        output = getattr(self, "_sklearn_output_config", {}).get("transform")
        header |= {"params": params, "output": output}
        files.write(path, header | {"format": records.format_of(header)}, arrays)

    @property
    def components_(self) -> Array:
        """The directions, k × d: orthonormal, each with its largest entry positive."""
        return self._derived(lambda m, _: m.components)

    @property
    def explained_variance_(self) -> Array:
        """The variance along each component, falling."""
        return self._derived(lambda m, _: m.variances)

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each variance's share of the total; zeros for constant data."""
        return self._derived(lambda m, _: m.ratios)

    @property
    def singular_values_(self) -> Array:
        """The singular values of the centred, scaled and weighted data."""
        root = math.sqrt(self._model().weight - self._model().ddof)
        return self._derived(lambda m, wide: wide.asarray(m.variances) ** 0.5 * root)

    @property
    def loadings_(self) -> Array:
        """The components times their standard deviations, d × k."""
        return self._derived(lambda m, _: m.loadings)

    @property
    def mean_(self) -> Array:
        """What is subtracted from each feature; zeros with `center=False`."""
        return self._derived(lambda m, _: m.mean)

    @property
    def scale_(self) -> Array | None:
        """Each feature's standard deviation; None unless standardised.

        A constant has 1, or its size if that is more and rounding makes it vary.
        """
        unscaled = self._model().scale is None
        return None if unscaled else self._derived(lambda m, _: m.scale)

    @property
    def noise_variance_(self) -> float:
        """The discarded variance, averaged over the d - k discarded directions."""
        return self._model().noise_variance

    @property
    def n_components_(self) -> int:
        """The number of components kept."""
        return self._model().k

    @property
    def n_samples_(self) -> int | float:
        """The number of samples, or the sum of their weights."""
        weight: float = self._fitted().weight
        return int(weight) if weight == int(weight) else weight

    @property
    def n_features_in_(self) -> int:
        """The number of features."""
        return int(self._fitted().d)

    @property
    def feature_names_in_(self) -> Array:
        """The column names, if the fit was on a frame whose names are all text."""
        names = self._fitted().names
        if not names or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a fit on named columns.")
        return frames.name_array(names)

    @property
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

    def _options(self, **more: Any) -> Options:
        """Check every parameter, and return those that decide a fit."""
        self._whitening()
        axis(self.feature_axis)
        flag("copy", getattr(self, "copy", True))
        return Options.checked(
            self.n_components, self.center, self.standardize, self.ddof, **more
        )

    def _whitening(self) -> Whitening:
        return Whitening.checked(self.whiten, self.whiten_eps, self.whiten_power)

    def _derived(self, function: Callable[[Model, ArraySpec], Array]) -> Array:
        """Return a fresh array, so that no change to it can reach the fit."""
        model = self._model()
        spec = model.spec
        with spec.exact():
            return spec.copy(function(model, spec.factorization))

    def _read(self, X: Any) -> tuple[Array, Any]:
        if type(X).__name__ == "FakeTensor":  # its stand-ins would end up in the cache
            raise TypeError(
                "torch cannot export an estimator. Use anypca.torch.PCALayer, or "
                "to_projection()."
            )
        return frames.read(X, self.feature_axis, stores=True)

    def _map(
        self, function: Callable[[DataMatrix], Array], X: Any, width: int | None
    ) -> Array:
        """Apply a function to rows like the fitted ones; it yields `width` values each."""
        state, (x, names) = self._fitted(), self._read(X)
        if names:
            frames.check_names(names, state.names)
        expected = state.d, self._name, "features"
        return over_rows(function, width, expected, axis(self.feature_axis), names, x)

    def _progress(
        self, unit: str, total: int | None = None
    ) -> AbstractContextManager[Any]:
        if not self.verbose:
            return nullcontext()
        from tqdm import tqdm

        bar: AbstractContextManager[Any] = tqdm(desc=self._name, unit=unit, total=total)
        return bar

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        # Pickles hold the saved form, so that they outlive changes to private classes.
        saved = self._state and records.picklable(self._record())
        return vars(self) | {"_state": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._state:
            self._restore(*self._state)


def checked_model(fitted: Estimator) -> Model:
    """Return the model of what a user passed as a fitted estimator."""
    if not isinstance(fitted, Estimator):
        raise TypeError(
            "The first argument must be a fitted anypca.PCA or IncrementalPCA, not a "
            f"{type(fitted).__module__}.{type(fitted).__name__}."
        )
    return fitted._model()
