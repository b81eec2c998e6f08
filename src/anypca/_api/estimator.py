"""What `PCA` and `IncrementalPCA` share: everything that follows from a fitted model."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, overload

from .._backends import (
    HOST,
    Array,
    ArrayT,
    NDArray,
    as_array,
    is_complex,
    is_dask,
    is_dtensor,
    library_of,
    reshaped,
    spec_like,
    spec_of,
    to_numpy,
)
from .._data import DataMatrix, matrix_of
from .._data.matrix import ProgressBar
from .._docs import documented
from .._errors import needs_real
from .._fit.derivatives import with_derivatives
from .._fit.missing import imputation
from .._inputs import Input, flat_values, read, read_to_fit
from .._inputs.given import has_derivative
from .._interop import frames, labelled, xarray
from .._interop.equinox import NoPytree
from .._interop.sklearn import checked_names
from .._interop.stores import in_memory
from .._labels import Labels
from .._model import likelihood
from .._model.apply import check_whitening, transform, transform_small
from .._model.maps import Direction
from .._model.model import Model
from .._model.summary import Summary, summarise
from .._options import (
    Count,
    Options,
    Whiten,
    Whitening,
    axes,
    component_indices,
    flag,
    weights_of,
)
from .._shapes import Shape, feature_positions
from .projection import Projection, feature_labels, of_model
from .results import Settings
from .rows import RowMap, over_input
from .saving import Saving
from .sizes import require_scores


class Estimator(Saving, NoPytree):
    n_components: Count
    whiten: Whiten
    whiten_eps: float
    whiten_power: float
    center: bool
    standardize: bool
    ddof: float
    verbose: bool

    @abstractmethod
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self: ...

    @abstractmethod
    def _with_model(self, model: Model) -> object: ...

    @abstractmethod
    def _holding(self, model: Model) -> "Estimator":
        """Return a `PCA` with these options and this model."""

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
    @documented
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit the components to `X`, and return the scores of `X`.

        The values are those of `fit(X, y, sample_weight).transform(X)`. Gradients also
        pass through the fit, as they do in `anypca.pca`.

        Parameters
        ----------
        $fit_arguments

        $returns_scores

        $fit_errors
        """
        before = self._state
        if self.feature_axis is None:
            require_scores(X, self.n_components)
        try:
            # A subclass's `fit` may take no weights.
            self.fit(*((X, y) if sample_weight is None else (X, y, sample_weight)))
            if not has_derivative((X, sample_weight)):
                return self.transform(X)
            return self._as_function_of(X, sample_weight).transform(X)
        except BaseException:
            self._state = before
            raise

    @overload
    def transform(self, X: NDArray) -> NDArray: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    @documented
    def transform(self, X: Any) -> Array:
        """Return the scores of `X`: its coordinates along the components.

        The samples are centred and scaled as in the fit, projected on the components,
        and whitened if `whiten` is set. Gradients pass to `X`, and a Dask array stays
        lazy. Use `set_output` to get a data frame or an xarray.

        Parameters
        ----------
        $samples

        $returns_scores

        $sample_errors

        $example
        >>> fitted.transform([[5.0, 3.0]]).round(2).tolist()
        [[3.0]]
        """
        model, whitening = self._model(), self._whitening()
        plain = self.feature_axis is None
        scores = transform_small(model, whitening, X) if plain else None
        if scores is None:
            check_whitening(model, whitening)
            function = partial(transform, model, whitening, "forward")
            scores = self._map(function, X, self._score_shape(), only_projects=True)
        if (library := self._output()) == "default":
            return scores
        labels = self._scores()
        if library != "xarray":
            labels = Labels.of(self.get_feature_names_out().tolist())
        if whitening.kind == "zca" and (library == "xarray" or self._is_named):
            labels = self._features().unnamed()
        return labelled.write(scores, labels, library, X, self._labels, self._axis)

    @overload
    def inverse_transform(self, X: NDArray) -> NDArray: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    @documented
    def inverse_transform(self, X: Any) -> Array:
        """Reconstruct samples from their scores.

        This undoes any whitening, scaling and centring. Gradients pass to `X`.

        Parameters
        ----------
        $scores

        $returns_reconstruction

        Raises
        ------
        ValueError
            If `X` has the wrong number of scores, or is not finite.

        $example
        >>> fitted.inverse_transform([[3.0]]).round(2).tolist()
        [[5.0, 1.0]]
        """
        model, whitening = self._model(), self._whitening()
        inputs = self._expected_scores(X, whitening)
        given = self._read(X, inputs)
        function = partial(transform, model, whitening, "inverse")
        how = RowMap(
            function=partial(imputation.blanking, model, function),
            takes=self._score_shape(),
            gives=self._feature_shape(),
            owner=self._name,
            inputs="scores",
            is_complex=model.is_complex,
            only_projects=True,
        )
        return self._as_rows(over_input(how, given), X, inputs)

    @overload
    def residual(self, X: NDArray, *, keep_mean: bool = ...) -> NDArray: ...
    @overload
    def residual(self, X: ArrayT, *, keep_mean: bool = ...) -> ArrayT: ...
    @overload
    def residual(self, X: Any, *, keep_mean: bool = ...) -> Any: ...
    @documented
    def residual(self, X: Any, *, keep_mean: bool = False) -> Array:
        """Return the part of `X` that the kept components do not explain.

        The result equals `X - inverse_transform(transform(X))` without whitening. It is
        computed in float32 or better and rounded only once, so it is accurate for half
        types too. Gradients pass to `X`.

        Parameters
        ----------
        $samples
        $keep_mean

        $returns_residual

        $sample_errors

        $example
        >>> fitted.residual([[5.0, 3.0]]).round(2).tolist()
        [[0.0, 2.0]]
        >>> fitted.residual([[5.0, 3.0]], keep_mean=True).round(2).tolist()
        [[2.0, 3.0]]
        """
        model = self._model()
        direction: Direction = "ablated" if flag("keep_mean", keep_mean) else "residual"
        function = partial(transform, model, Whitening(), direction)
        function = partial(imputation.blanking, model, function)
        rows = self._map(function, X, self._feature_shape(), only_projects=True)
        return self._as_rows(rows, X, self._labels, like_input=True)

    @overload
    def score_samples(self, X: NDArray) -> NDArray: ...
    @overload
    def score_samples(self, X: ArrayT) -> ArrayT: ...
    @overload
    def score_samples(self, X: Any) -> Any: ...
    @documented
    def score_samples(self, X: Any) -> Array:
        """Return each sample's log-likelihood under probabilistic PCA.

        The model is a Gaussian with the mean `mean_` and the covariance
        `get_covariance()`. For a sample with missing values, the result is the
        log-likelihood of the observed ones.

        Parameters
        ----------
        $samples

        Returns
        -------
        array of shape (..., n_samples)
            The natural logarithm of each sample's density, in float32 or better.

        $likelihood_errors
        """
        model = self._real_model("the likelihood")
        some = self._takes_missing or model.n_dropped
        density = (imputation if some else likelihood).log_density
        return self._map(partial(density, model), X, (), fill=False)

    @documented
    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood of the samples under probabilistic PCA.

        A higher score on held-out samples means a better model, so cross-validation can
        use it to choose `n_components`.

        Parameters
        ----------
        $samples
        $y

        Returns
        -------
        float
            The mean of `score_samples(X)`.

        $likelihood_errors
        """
        each = flat_values(self.score_samples(X))
        if is_dask(each):
            each = each.compute()
        if 0 in each.shape:
            raise ValueError("X is empty, so it has no mean log-likelihood.")
        spec = spec_of(each).accumulation
        with spec.exact():
            return float(to_numpy(spec.xp.mean(spec.asarray(each))))

    @documented
    def get_covariance(self) -> Array:
        """Return the covariance matrix of the probabilistic PCA model.

        It has the explained variances along the components, and `noise_variance_` in
        every other direction. Any scaling is then undone.

        Returns
        -------
        array of shape (n_features, n_features)
            The covariance matrix, in the units of the data.

        Raises
        ------
        ValueError
            If the fit is complex, or leaves out a feature that has a weight of 0 or no
            observed value.
        """
        return likelihood.covariance(self._real_model("get_covariance"))

    @documented
    def get_precision(self) -> Array:
        """Return the precision matrix of the probabilistic PCA model.

        Returns
        -------
        array of shape (n_features, n_features)
            The inverse of `get_covariance()`.

        Raises
        ------
        ValueError
            If the covariance is singular, or `get_covariance` would raise.
        """
        return likelihood.covariance(self._real_model("get_precision"), -1)

    @documented
    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns that `transform` produces.

        Parameters
        ----------
        input_features : sequence of str or None, default=None
            The names of the features, as a scikit-learn pipeline passes them.

        Returns
        -------
        numpy.ndarray of shape (n_components,)
            The class's name in lower case with a number, as in `pca0`, `pca1`. With
            `whiten="zca"`, the names of the features.

        Raises
        ------
        ValueError
            If `input_features` does not match the fitted features.
        """
        names = checked_names(self, input_features)
        if self._whitening().kind != "zca":
            names = self._score_names()
        return frames.name_array(names)

    @documented
    def summary(self) -> Summary:
        """Return tables of the explained variances and the loadings.

        Returns
        -------
        Summary
            Two tables, to print or to show in a notebook. The first has each
            component's standard deviation, variance and explained variance ratio. The
            second has the loadings of up to 30 features on up to six components.
        """
        model = self._model()
        with model.spec.exact():
            return summarise(model)

    @documented
    def to(self, like: Any) -> Self:
        """Return a copy of the fit in another array library, or on another device.

        $to
        """
        spec = spec_like(like)
        moved = copy.copy(self)
        with spec.exact():
            moved._state = self._moved(spec)
        return moved

    @documented
    def align(self, reference: Any) -> Self:
        """Return a copy whose components have the same signs as another fit's.

        The sign of a component is arbitrary, so it can flip between fits of similar
        data. Align the fits before you compare them. For complex data this turns the
        phases. The next batch that an `IncrementalPCA` gets undoes the alignment.

        Parameters
        ----------
        reference : estimator, Projection or array of shape (n_reference, n_features)
            The components to agree with, matched by position. Any components after the
            first n_reference keep their signs.

        Returns
        -------
        same type as self
            The aligned copy.

        Raises
        ------
        ValueError
            If `reference` has other features, or is complex while this fit is real.

        $example
        >>> float(fitted.align([[-1.0, 0.0]]).components_[0, 0])
        -1.0
        """
        model, float64 = self._model(), self._model().spec.factorization
        if isinstance(reference, Estimator):
            theirs, other_model = reference._labels, reference._model()
            with other_model.spec.exact():
                x = other_model.as_given(other_model.directions)
                x = labelled.in_order(x, theirs, self._labels, "reference")
        elif isinstance(reference, Projection):
            x, theirs = reference.components, feature_labels(reference)
            x = labelled.in_order(x, theirs, self._labels, "reference")
        else:
            reference = getattr(reference, "components_", reference)
            x = in_memory(read(reference, None, self._labels, stack=True).x)
        if x.ndim != 2 or x.shape[1] != model.n_features:
            raise ValueError(
                f"reference has shape {tuple(x.shape)}, not (k, {model.n_features})."
            )
        if model.is_complex:
            with spec_of(x).exact():
                x = spec_of(x).as_real(x)
        elif is_complex(x):
            raise ValueError("reference is complex, but this fit is real.")
        other = copy.copy(self)
        with model.spec.exact():
            other._state = self._with_model(model.aligned(float64.asarray(x)))
        return other

    @documented
    def to_projection(self) -> Projection:
        """Return the fit as a `Projection`, which is a named tuple of arrays.

        Use it inside `jit`, `vmap` or `compile`, or as a field of an Equinox module.
        $equinox

        Returns
        -------
        Projection
            The components, the mean, the scaling and the whitening options, without
            the covariance that an `IncrementalPCA` holds.

        Raises
        ------
        ValueError
            If some feature was missing in every fitted sample.
        """
        model, whitening = self._model(), self._whitening()
        check_whitening(model, whitening)
        check_no_absent(model, "Projection")
        return of_model(model, self._settings(), self._labels)

    @documented
    def affine(self) -> tuple[Array, Array]:
        """Return `(A, b)`, such that the scores of a matrix `X` are `X @ A + b`.

        $affine
        """
        return self.to_projection().affine()

    def _as_function_of(self, X: Any, sample_weight: Any) -> Self:
        """Return a copy whose fit has its derivatives in what it was fitted to."""
        model, whitening = self._model(), self._whitening()
        given = self._read(X, self._labels)
        if library_of(given.x).is_sparse(given.x):
            return self  # no gradient reaches a sparse matrix
        spec, x = model.spec, in_memory(given.x)
        with spec.exact():
            data = matrix_of(x, given.axis, fitting=False, as_complex=model.is_complex)
            x, w = data.read(slice(0, data.n)), None
            x = x if library_of(x) is type(spec) else spec.asarray(x)
            if sample_weight is not None:
                w = self._read_to_fit(X, None, sample_weight, ()).weights
                w = spec.accumulation.asarray(as_array(w, "sample_weight"))
                w = spec.xp.reshape(w, (-1,))
            cause = "a DTensor" if is_dtensor(X) else self._lacks_derivative()
            refusal = cause and (
                f"No gradient can pass through the fit of {cause}. To treat the fit as a "
                "constant, call fit(X).transform(X)."
            )
            w = self._weights_in_fit(w, data.n)
            live = with_derivatives(model, x, w, self._options(), whitening, refusal)
        live.cache[whitening] = True  # the fit has given any warning
        other = copy.copy(self)
        other._state = self._with_model(live)
        return other

    def _lacks_derivative(self) -> str | None:
        """Name what keeps the fit from being the plain PCA of the given rows, if any."""
        model = self._model()
        if type(self).fit.__module__.partition(".")[0] != "anypca":
            return "a subclass with its own fit"
        if model.solver == "sketch":
            return "a sketch"
        has_gaps = model.solver == "em" or model.absent is not None
        return "data with missing values" if has_gaps else None

    def _weights_in_fit(self, w: Array | None, n: int) -> Array | None:
        """Return the weights that `fit` gives to n rows, which came with the weights w."""
        return w

    def _selected(self, components: Any) -> Any:
        model = self._model()
        indices = component_indices(
            labelled.for_components(components), model.n_components
        )
        with model.spec.exact():
            other = self._holding(model.selected(indices))
        other.n_components = len(indices)
        return other

    @property
    def _is_named(self) -> bool:
        """Say whether the features have labels, other than pandas' default numbers."""
        return bool(self._labels and not self._labels.flat.is_numbered)

    @property
    def _takes_missing(self) -> bool:
        return False

    def _real_model(self, what: str) -> Model:
        if (model := self._model()).is_complex:
            raise needs_real(what)
        return model

    def _feature_shape(self) -> Shape:
        """Return the shape that one sample's features have in the input."""
        d, axis, labels = self._fitted().n_features, self._axis, self._labels
        if not isinstance(axis, tuple):
            return (d,)
        if labels is None or len(labels.shape) != len(axis):
            raise ValueError(
                f"feature_axis={axis} names {len(axis)} axes, but the fitted features "
                "had no such shape. Fit to data that has these axes."
            )
        return labels.shape

    def _score_shape(self) -> Shape:
        is_zca = self._whitening().kind == "zca"
        return self._feature_shape() if is_zca else (self._model().n_components,)

    def _as_one_array(self, scores: Any) -> tuple[Array, int]:
        """Return scores of any form as one array in memory, and its axis of components."""
        if is_dask(scores):
            scores = scores.compute()
        elif is_dtensor(scores):
            scores = scores.full_tensor()
        given = read(scores, self._axis, None)
        x = in_memory(given.x)
        return x, feature_positions(tuple(x.shape), given.axis, 1)[0]

    def _settings(self) -> Settings:
        whitening, axis = self._whitening(), self._axis
        return Settings(
            whitening=whitening,
            spans_rows=whitening.kind == "zca" and self._model().spans_rows is not None,
            axis=axis,
            shape=self._feature_shape() if isinstance(axis, tuple) else None,
        )

    def _options(
        self, labels: Any = ..., *, is_complex: bool | None = None, **more: Any
    ) -> Options:
        """Check every parameter, and return those that decide a fit of these features.

        If `labels` or `is_complex` is left out, it is that of the last fit.
        """
        if self.feature_weight is not None:
            labels = self._labels if labels is ... else labels
            weights = labelled.for_features(
                self.feature_weight, labels, "feature_weight"
            )
            more["feature_weight"] = weights_of(weights, blanks=self._takes_missing)
        self._whitening()
        axes(self.feature_axis)
        asked = self.n_components, self.center, self.standardize, self.ddof
        if is_complex is None:
            is_complex = self._state is not None and self._state.is_complex
        return Options.checked(*asked, is_complex=is_complex, **more)

    def _whitening(self) -> Whitening:
        return Whitening.checked(self.whiten, self.whiten_eps, self.whiten_power)

    def _read(self, X: Any, expected: Labels | None) -> Input:
        _check_not_exporting(X)
        return read(X, self._axis, expected)

    def _read_to_fit(
        self, X: Any, fitted: Labels | None, sample_weight: Any, others: Sequence[Any]
    ) -> Input:
        given = read_to_fit(X, axes(self.feature_axis), fitted, sample_weight, others)
        if type(x := given.x) is not HOST.xp.ndarray and _has_no_values(x):
            raise TypeError(
                "An estimator cannot be fitted under jit, vmap or compile, or to a meta "
                "tensor, as X has no values there. Use anypca.pca or Projection.from_data."
            )
        return given

    def _expected_scores(self, X: Any, whitening: Whitening) -> Labels | None:
        if whitening.kind != "zca":
            is_labelled = frames.is_frame(X) or xarray.is_labelled(X)
            return labelled.expected_scores(X, self._scores()) if is_labelled else None
        if not frames.is_frame(X):
            return self._labels
        made_up = Labels.of(self.get_feature_names_out().tolist())
        return labelled.expected_scores(X, made_up) or labelled.expected_scores(
            X, self._columns()
        )

    def _as_rows(
        self, y: Array, X: Any, inputs: Labels | None, *, like_input: bool = False
    ) -> Any:
        """Give results that have a value for each feature their shape, or their labels.

        Results that are `like_input` are the same quantity as `X`, and take its name.
        """
        library = self._output("inverse_transform")
        if library == "default":
            shape = () if self._labels is None else self._labels.shape
            is_flat = (
                shape[1:] and not isinstance(self._axis, tuple) and hasattr(y, "ndim")
            )
            return reshaped(y, (*y.shape[:-1], *shape)) if is_flat else y
        labels = self._features() if library == "xarray" else self._columns()
        if like_input and self._labels is None:  # then only X has labels to give back
            labels = labelled.own_labels(X, self._axis) or labels
        if like_input and xarray.is_labelled(X):
            labels = xarray.named_like(X, labels)
        return labelled.write(y, labels, library, X, inputs, self._axis)

    def _map(
        self,
        function: Callable[[DataMatrix], Array],
        X: Any,
        gives: Shape,
        *,
        fill: bool = True,
        halves: bool = True,
        only_projects: bool = False,
    ) -> Array:
        """Apply a function to rows like the fitted ones; it `gives` each this shape."""
        takes, given = self._feature_shape(), self._read(X, self._labels)
        is_live = self._model().is_live
        if fill and self._takes_missing:
            model = self._real_model("missing='em'")
            function = partial(imputation.filling, model, function)
        how = RowMap(
            function=function,
            takes=takes,
            gives=gives,
            owner=self._name,
            halves=halves,
            is_complex=self._fitted().is_complex,
            only_projects=only_projects and not (self._takes_missing or is_live),
        )
        return over_input(how, given, view=not is_live)

    def _progress(
        self, unit: str, total: int | None = None
    ) -> AbstractContextManager[ProgressBar | None]:
        if not self.verbose:
            return nullcontext()
        from tqdm.auto import tqdm

        # With disable=None, tqdm draws in a terminal or notebook, but not in a log.
        bar: AbstractContextManager[ProgressBar] = tqdm(
            desc=self._name, unit=unit, total=total, disable=None
        )
        return bar

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other


def _check_not_exporting(X: Any) -> None:
    if type(X).__name__ == "FakeTensor":  # its stand-ins would end up in the cache
        raise TypeError(
            "torch cannot export an estimator. Use anypca.torch.PCALayer, or "
            "to_projection()."
        )


def _has_no_values(x: Any) -> bool:
    _check_not_exporting(x)
    return library_of(x).is_traced(library_of(x).detach(x))


def check_no_absent(model: Model, what: str) -> None:
    if model.absent is not None:
        raise ValueError(
            f"A {what} takes no missing values, and this fit has columns that are missing "
            "throughout. Drop them, and fit again."
        )


def checked_model(fitted: Estimator, what: str | None) -> Model:
    """Return the model of what a user passed as a fitted estimator.

    A complex fit is refused in the name of `what`, unless that is None.
    """
    if not isinstance(fitted, Estimator):
        raise TypeError(
            "The first argument must be a fitted anypca.PCA or IncrementalPCA; got "
            f"{type(fitted).__module__}.{type(fitted).__name__}."
        )
    return fitted._real_model(what) if what else fitted._model()
