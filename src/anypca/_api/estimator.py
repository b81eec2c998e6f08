"""What `PCA` and `IncrementalPCA` share: everything that follows from a fitted model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, overload

from .._analysis import imputation, likelihood
from .._analysis.summary import Summary, summarise
from .._backends import (
    Array,
    ArraySpec,
    ArrayT,
    NDArray,
    is_dask,
    library_of,
    spec_like,
    spec_of,
    to_numpy,
)
from .._core.model import Model
from .._data import DataMatrix
from .._data.matrix import ProgressBar
from .._fit.project import check_whitening, transform, transform_small
from .._interop import frames, xarray
from .._interop.equinox import NoPytree
from .._interop.sklearn import checked_names
from .._io import files, records
from .._io.records import Arrays, Header, Record
from .._options import Count, Names, Options, Whiten, Whitening, axis, flag, weights_of
from .attributes import Attributes
from .projection import Projection, of_model
from .rows import RowMap, over_rows


class Estimator(Attributes, NoPytree, ABC):
    n_components: Count
    whiten: Whiten
    whiten_eps: float
    whiten_power: float = 0.5  # a default here serves pickles that are older than it
    center: bool
    standardize: bool
    ddof: float
    feature_axis: int | None
    verbose: bool
    feature_weight: Any = None

    @abstractmethod
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self: ...

    @abstractmethod
    def _moved(self, spec: ArraySpec) -> object: ...

    @abstractmethod
    def _with_model(self, model: Model) -> object: ...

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
        before = self._state, self._grid
        try:
            # A subclass's `fit` may take no weights.
            self.fit(*((X, y) if sample_weight is None else (X, y, sample_weight)))
            return self.transform(X)
        except BaseException:
            self._state, self._grid = before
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
        plain = self.feature_axis is None and self._grid is None
        scores = transform_small(model, whitening, X) if plain else None
        if scores is None:
            check_whitening(model, whitening)
            width = model.d if whitening.kind == "zca" else model.k
            function = partial(transform, model, whitening, "forward")
            scores = self._map(function, X, width)
        if (library := self._output()) == "default":
            return scores
        if whitening.kind == "zca" and library == "xarray":
            return self._as_rows(scores, X, library)
        if library != "xarray":
            return frames.write(scores, self.get_feature_names_out(), library, X)
        taken = [dim for dim, _, _ in self._features()]
        return xarray.write(scores, self._score_grid(), X, taken, self.feature_axis)

    @overload
    def inverse_transform(self, X: NDArray) -> NDArray: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that have the scores `X`, undoing whitening and scaling."""
        model, whitening = self._model(), self._whitening()
        scores = self._score_grid() if xarray.is_labelled(X) else None
        x, names = self._read(X, self._grid if whitening.kind == "zca" else scores)
        ours = tuple(self.get_feature_names_out()) if names else ()
        if names and not set(names).isdisjoint(ours):
            frames.check_names(names, ours)
        function = partial(transform, model, whitening, "inverse")
        how = RowMap(
            function=partial(imputation.blanking, model, function),
            n_inputs=model.d if whitening.kind == "zca" else model.k,
            n_outputs=model.d,
            owner=self._name,
            inputs="scores",
        )
        rows = over_rows(how, axis(self.feature_axis), names, x)
        return self._as_rows(rows, X, self._output("inverse_transform"))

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
        function = partial(transform, model, Whitening(), "residual")
        rows = self._map(partial(imputation.blanking, model, function), X, model.d)
        return self._as_rows(rows, X, self._output("inverse_transform"))

    @overload
    def score_samples(self, X: NDArray) -> NDArray: ...
    @overload
    def score_samples(self, X: ArrayT) -> ArrayT: ...
    @overload
    def score_samples(self, X: Any) -> Any: ...
    def score_samples(self, X: Any) -> Array:
        """Return each sample's log-likelihood under probabilistic PCA."""
        model = self._model()
        some = self._takes_missing or model.n_dropped
        density = (imputation if some else likelihood).log_density
        return self._map(partial(density, model), X, None, fill=False)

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
            names = self._score_names()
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

    def align(self, reference: Any) -> Self:
        """Return a copy whose signs agree with another fit's, or with a k × d array.

        Components past the reference's keep theirs. A stream's next batch undoes this.
        """
        model, float64 = self._model(), self._model().spec.factorization
        if isinstance(reference, Estimator):
            frames.check_names(reference._model().names, model.names)
            grid, v = self._grid and reference._grid, reference._model().components
            reference = xarray.write(v, grid, None, (), None) if grid else v
        reference = getattr(reference, "components_", reference)
        x, names = self._read(reference, self._grid, stores=False)
        frames.check_names(names, model.names)
        if x.ndim != 2 or x.shape[1] != model.d:
            raise ValueError(
                f"reference has shape {tuple(x.shape)}, not (k, {model.d})."
            )
        other = copy.copy(self)
        with model.spec.exact():
            other._state = self._with_model(model.aligned(float64.asarray(x)))
        return other

    def to_projection(self) -> Projection:
        """Return the fit as a frozen pytree, without a stream's d × d state."""
        model, whitening = self._model(), self._whitening()
        check_whitening(model, whitening)
        check_no_absent(model, "Projection")
        return of_model(model, whitening, axis(self.feature_axis))

    def save(self, path: files.File) -> None:
        """Write the fit for `anypca.load`: to an open binary file, or a path atomically."""
        weights = self._options().feature_weight
        header, arrays = self._record()
        # `load` runs no user's code, so a subclass is saved as the class it extends.
        base: Any = next(c for c in type(self).__mro__ if c.__module__ == "anypca")
        params = {name: getattr(self, name) for name in base._defaults()}
        params["feature_weight"] = weights
        params = records.plain_params(params, base._defaults())
        outputs = getattr(self, "_sklearn_output_config", {})
        header |= {"params": params, "output": outputs.get("transform")}
        later = {"grid": self._grid, "inverse_output": outputs.get("inverse_transform")}
        header |= {key: value for key, value in later.items() if value}
        files.write(path, header | {"format": records.format_of(header)}, arrays)

    @property
    def _takes_missing(self) -> bool:
        return False

    def _options(self, grid: Any = ..., **more: Any) -> Options:
        """Check every parameter, and return those that decide a fit on a grid.

        If `grid` is left out, it is the grid of the last fit.
        """
        if self.feature_weight is not None:
            grid = self._grid if grid is ... else grid
            weights = xarray.spread(self.feature_weight, grid)
            more["feature_weight"] = weights_of(weights)
        self._whitening()
        axis(self.feature_axis)
        flag("copy", getattr(self, "copy", True))
        asked = self.n_components, self.center, self.standardize, self.ddof
        return Options.checked(*asked, **more)

    def _whitening(self) -> Whitening:
        return Whitening.checked(self.whiten, self.whiten_eps, self.whiten_power)

    def _read(
        self,
        X: Any,
        grid: xarray.Grid | None,
        *,
        fitting: bool = False,
        stores: bool = True,
    ) -> tuple[Array, Names | None]:
        """Return the numbers in `X` with the features of a grid, and a frame's names."""
        if type(X).__name__ == "FakeTensor":  # its stand-ins would end up in the cache
            raise TypeError(
                "torch cannot export an estimator. Use anypca.torch.PCALayer, or "
                "to_projection()."
            )
        if grid and xarray.is_labelled(X):
            X = xarray.matched(X, grid, self.feature_axis)
            if X.ndim == len(grid):
                raise ValueError(
                    f"X is a single sample, with the dimensions {X.dims}. Give it one "
                    "more, as with X.expand_dims('sample')."
                )
        if grid:
            X = xarray.flattened(X, xarray.shape_of(grid), fitting=fitting)
        x, names = frames.read(X, self.feature_axis, stores=stores)
        if fitting:
            frames.check_labels(self.feature_weight, names, "feature_weight")
            if (library := library_of(x)).is_traced(library.detach(x)):
                raise TypeError(
                    "An estimator cannot be fitted under jit, vmap or compile, where X "
                    "has no values. Use anypca.pca or Projection.from_data."
                )
        return x, names

    def _as_rows(self, y: Array, X: Any, library: str) -> Any:
        """Give results that have a value for each feature their shape, or their labels."""
        features = self._features()
        if library == "xarray":
            of_scores = "component" in getattr(X, "dims", ())
            taken = ["component"] if of_scores else [dim for dim, _, _ in features]
            return xarray.write(y, features, X, taken, self.feature_axis)
        if library != "default":
            labels = self._fitted().names or checked_names(self, None)
            return frames.write(y, labels, library, X)
        if len(features) == 1:
            return y
        return y.reshape((*y.shape[:-1], *xarray.shape_of(features)))

    def _map(
        self,
        function: Callable[[DataMatrix], Array],
        X: Any,
        width: int | None,
        *,
        fill: bool = True,
        halves: bool = True,
    ) -> Array:
        """Apply a function to rows like the fitted ones; it yields `width` values each."""
        state, (x, names) = self._fitted(), self._read(X, self._grid)
        if fill and self._takes_missing:
            function = partial(imputation.filling, self._model(), function)
        if names:
            frames.check_names(names, state.names, lenient=True)
        how = RowMap(
            function=function,
            n_inputs=state.d,
            n_outputs=width,
            owner=self._name,
            halves=halves,
        )
        return over_rows(how, axis(self.feature_axis), names, x)

    def _progress(
        self, unit: str, total: int | None = None
    ) -> AbstractContextManager[ProgressBar | None]:
        if not self.verbose:
            return nullcontext()
        from tqdm import tqdm

        bar: AbstractContextManager[ProgressBar] = tqdm(
            desc=self._name, unit=unit, total=total
        )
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


def check_no_absent(model: Model, what: str) -> None:
    if model.absent is not None:
        raise ValueError(
            f"A {what} takes no missing values, and this fit has columns that are missing "
            "throughout. Drop them, and fit again."
        )


def checked_model(fitted: Estimator) -> Model:
    """Return the model of what a user passed as a fitted estimator."""
    if not isinstance(fitted, Estimator):
        raise TypeError(
            "The first argument must be a fitted anypca.PCA or IncrementalPCA; got "
            f"{type(fitted).__module__}.{type(fitted).__name__}."
        )
    return fitted._model()
