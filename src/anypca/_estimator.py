"""What `PCA` and `IncrementalPCA` share: everything that follows from a fitted model."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

from . import _dask, _files, _frames, _likelihood
from ._backend import (
    Array,
    Place,
    as_array,
    full_precision,
    is_dask,
    on_fastest_view,
    to_numpy,
)
from ._model import Model
from ._options import Options, Whiten, Whitening, axis, flag, product_bits
from ._projection import check_whitening, project
from ._records import Arrays, Header, Record
from ._rows import Names, Rows
from ._sklearn import Protocol
from ._summary import Summary, summarise
from ._validation import (
    NotFittedError,
    as_rows,
    check_width,
    data_place,
    feature_position,
)


class Estimator(Protocol, ABC):
    n_components: int | float | str | None
    whiten: Whiten
    whiten_eps: float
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
    def _record(self) -> Record: ...

    @abstractmethod
    def _restore(self, header: Header, arrays: Arrays) -> None: ...

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Return `fit(X, y, sample_weight).transform(X)`."""
        before = self._state
        try:
            return self.fit(X, y, sample_weight).transform(X)
        except BaseException:
            self._state = before
            raise

    def transform(self, X: Any) -> Array:
        """Return the scores of `X`, in its own library, device and float type.

        The feature axis becomes k long (d with `whiten="zca"`); other axes are kept.
        Gradients pass to `X`, and a Dask array stays lazy.
        """
        model, whitening = self._model(), self._whitening()
        check_whitening(model, whitening)
        function = partial(project, model, whitening, False)
        scores = self._map(function, X, self._score_width())
        if (library := self._output()) == "default":
            return scores
        if scores.ndim != 2 or is_dask(scores):
            raise ValueError(
                f"A {library} frame holds a 2-D array in memory, not these scores. Use "
                "set_output(transform='default')."
            )
        return _frames.write(to_numpy(scores), self.get_feature_names_out(), library, X)

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that have the scores `X`, undoing whitening and scaling."""
        model = self._model()
        function = partial(project, model, self._whitening(), True)
        x, names = _frames.read(X, self.feature_axis)
        ours = tuple(self.get_feature_names_out()) if names else ()
        if names and not set(names).isdisjoint(ours):
            _frames.check_names(names, ours)
        check = partial(
            check_width, expected=self._score_width(), owner=self._name, what="scores"
        )
        return _over_rows(function, x, names, axis(self.feature_axis), check, model.d)

    def score_samples(self, X: Any) -> Array:
        """Return each sample's log-likelihood under probabilistic PCA."""
        return self._map(partial(_likelihood.log_density, self._model()), X, None)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood of the samples."""
        each = self.score_samples(X)
        if is_dask(each):
            each = each.compute()
        if 0 in each.shape:
            raise ValueError("X is empty, so it has no mean log-likelihood.")
        place = data_place(each).widest
        with full_precision(place):
            return float(to_numpy(place.xp.mean(place.put(each))))

    def get_covariance(self) -> Array:
        """Return the model's d × d covariance, in the units of the data."""
        return _likelihood.covariance(self._model())

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`."""
        return _likelihood.covariance(self._model(), -1)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return `pca0`, `pca1`, ...; with `whiten="zca"`, the names of the features."""
        d, names = self.n_features_in_, getattr(self, "feature_names_in_", None)
        if input_features is not None:
            if names is not None and list(input_features) != list(names):
                raise ValueError("input_features is not equal to feature_names_in_.")
            if len(input_features) != d:
                raise ValueError(
                    "input_features should have length equal to number of features "
                    f"({d}), got {len(input_features)}."
                )
            names = input_features
        if self._whitening().kind != "zca":
            names = [f"{self._name.lower()}{i}" for i in range(self.n_components_)]
        return _frames.name_array(
            [f"x{i}" for i in range(d)] if names is None else names
        )

    def summary(self) -> Summary:
        """Return the variance table and the loadings, to print or show in a notebook."""
        model = self._model()
        with full_precision(model.place):
            return summarise(model)

    def to(self, like: Any) -> Self:
        """Return a copy whose arrays have the library and device of the array `like`."""
        if not hasattr(like, "shape") and not isinstance(like, list | tuple):
            raise TypeError(
                f"to() takes an array to follow, not {like!r}. For a torch device, pass "
                "torch.empty(0, device=device)."
            )
        place = data_place(as_array(like, "like"))
        moved = copy.copy(self)
        with full_precision(place):
            moved._state = self._fitted().to(place)
        return moved

    def save(self, path: _files.PathLike) -> None:
        """Write the fit to one safetensors file, atomically; `anypca.load` reads it."""
        self._options()
        header, arrays = self._record()
        # `load` runs no user's code, so a subclass is saved as the class it extends.
        base: Any = next(c for c in type(self).__mro__ if c.__module__ == "anypca")
        params = {name: _plain(name, getattr(self, name)) for name in base._defaults()}
        output = getattr(self, "_sklearn_output_config", {}).get("transform")
        _files.write(path, header | {"params": params, "output": output}, arrays)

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
        return self._derived(
            lambda m, wide: (
                wide.xp.sqrt(wide.put(m.variances)) * math.sqrt(m.weight - m.ddof)
            )
        )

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
        """Each feature's standard deviation (1 if constant); None unless standardised."""
        return (
            None if self._model().scale is None else self._derived(lambda m, _: m.scale)
        )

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
        return _frames.name_array(names)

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
        return Whitening.checked(self.whiten, self.whiten_eps)

    def _score_width(self) -> int:
        model = self._model()
        return model.d if self._whitening().kind == "zca" else model.k

    def _derived(self, function: Callable[[Model, Place], Array]) -> Array:
        """Return a fresh array, so that no change to it can reach the fit."""
        model = self._model()
        with full_precision(model.place):
            return model.place.own(function(model, model.place.wide))

    def _map(
        self, function: Callable[[Rows], Array], X: Any, width: int | None
    ) -> Array:
        """Apply a function to rows like the fitted ones; it yields `width` values each."""
        x, names = _frames.read(X, self.feature_axis)
        _frames.check_names(names, self._fitted().names)
        check = partial(check_width, expected=self.n_features_in_, owner=self._name)
        return _over_rows(function, x, names, axis(self.feature_axis), check, width)

    @contextmanager
    def _progress(self, unit: str, total: int | None = None) -> Iterator[Any]:
        if not self.verbose:
            yield None
            return
        from tqdm import tqdm

        with tqdm(desc=self._name, unit=unit, total=total) as bar:
            yield bar

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __getstate__(self) -> dict[str, Any]:
        # Pickles hold the saved form, so that they outlive changes to private classes.
        return vars(self) | {"_state": self._state and self._record()}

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


def _over_rows(
    function: Callable[[Rows], Array],
    x: Array,
    names: Names | None,
    feature_axis: int | None,
    check: Callable[[int], None],
    width: int | None,
) -> Array:
    """Apply a function with the features last, and put its result where they were."""
    position = feature_position(tuple(x.shape), feature_axis, fitting=False)
    if not math.isnan(x.shape[position]):
        check(x.shape[position])
    if is_dask(x):
        each = partial(
            _over_rows,
            function,
            names=None,
            feature_axis=position,
            check=check,
            width=width,
        )
        return _dask.map_chunks(each, x, position, width)

    def of_array(x: Array) -> Array:
        rows = replace(as_rows(x, position, fitting=False), names=names)
        result = function(rows)
        if width and position != x.ndim - 1:
            return rows.place.xp.moveaxis(result, -1, position)
        return result

    return on_fastest_view(of_array, x)


def _plain(name: str, value: Any) -> Any:
    """Return a parameter as JSON holds it."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if name == "compute_dtype":
        return f"float{product_bits(value)}"
    # A generator has moved on since the fit, so it could not repeat it anyway.
    return None if name == "random_state" else bool(value)
