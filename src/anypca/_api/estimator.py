"""What `PCA` and `IncrementalPCA` share: everything that follows from a fitted model."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, overload

from .._backends import (
    HOST,
    Array,
    ArraySpec,
    ArrayT,
    NDArray,
    is_dask,
    library_of,
    reshaped,
    spec_like,
    spec_of,
    to_numpy,
)
from .._backends.tracing import check_no_torchscript, uncompiled
from .._data.matrix import ProgressBar
from .._data.stack import Stack
from .._docs import documented
from .._errors import needs_real, needs_single, no_stack
from .._fit.missing import imputation
from .._inputs import Input, flat_values, read, read_to_fit
from .._inputs.given import has_derivative
from .._inputs.stacks import array_of, read_stack_to_fit
from .._interop import frames, labelled, xarray
from .._interop.equinox import NoPytree
from .._interop.sklearn import checked_names
from .._interop.stores import in_memory
from .._labels import Labels
from .._model import likelihood
from .._model.apply import (
    RowFunction,
    check_whitening,
    plain_scores,
    transform,
    transform_small,
)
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
from .._shapes import Layout, Shape, feature_positions, without_stack
from . import signs
from .gradients import live_model
from .projection import Projection, components_of, of_model
from .results import Settings
from .rows import RowMap, gathered, over_input, over_stack
from .saving import Saving
from .sizes import require_scores


class Estimator(Saving, NoPytree):
    n_components: Count
    max_components: int | None = None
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
    def _unstacked(self) -> Sequence[object]:
        """Return the state of each fit of a stack."""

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
    @uncompiled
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
        if self.feature_axis is None and self.stack_axis is None:
            require_scores(X, self.n_components, self.max_components)
        try:
            # A subclass's `fit` may take no weights.
            self.fit(*((X, y) if sample_weight is None else (X, y, sample_weight)))
            if not has_derivative((X, sample_weight)):
                return self.transform(X)
            return self._with(live_model(self, X, sample_weight)).transform(X)
        except BaseException:
            self._state = before
            raise

    @overload
    def transform(self, X: NDArray) -> NDArray: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    @uncompiled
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
        plain = self.feature_axis is self.stack_axis is None and not model.data_ndim
        # Under a tracer, the shortcut could not see that there are gaps to fill.
        plain = plain and not self._takes_missing
        scores = transform_small(model, whitening, X) if plain else None
        if scores is None:
            check_whitening(model, whitening)
            function = partial(transform, whitening, "forward")
            scores = self._map(function, X, self._score_shape(), only_projects=True)
        if (library := self._output()) == "default":
            return scores
        self._single_model(f"set_output({library!r})")
        if library == "xarray":
            labels = Labels.of(model.titles, "component")
        else:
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
        how = RowMap(
            function=partial(
                imputation.blanking, partial(transform, whitening, "inverse")
            ),
            axes=model,
            takes=self._score_shape(),
            gives=self._feature_shape(),
            owner=self._name,
            inputs="scores",
            only_projects=True,
        )
        return self._as_rows(self._applied(how, X, inputs), X, inputs)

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
        direction: Direction = "ablated" if flag("keep_mean", keep_mean) else "residual"
        function = partial(
            imputation.blanking, partial(transform, Whitening(), direction)
        )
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
        if some := self._takes_missing or model.n_dropped:
            self._single_model("With features of no weight, the likelihood")
        density = (imputation if some else likelihood).log_density
        return self._map(density, X, (), fill=False)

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
            As in scikit-learn, the class's name in lower case with the column's position,
            as in `pca0`, `pca1`. With `whiten="zca"`, the names of the features.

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
        model = self._single_model("summary")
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

        $align

        $example
        >>> float(fitted.align([[-1.0, 0.0]]).components_[0, 0])
        -1.0
        """
        theirs = components_of(reference, self._labels)
        return self._turned(signs.overlaps(self._model(), theirs))

    @documented
    def orient(self, X: Any, y: Any) -> Self:
        """Return a copy in which each component's scores on `X` rise with `y`.

        $orient

        $example
        >>> float(fitted.orient(X, [1, 0, 1, 0]).components_[0, 0])
        -1.0
        """
        scores = self._map(plain_scores, X, (self._model().n_components,), halves=False)
        return self._turned(
            signs.trends(scores, y, X, self._labels, self._axis, self._stack_axis)
        )

    @documented
    def unstack(self) -> list[Self]:
        """Return the fits of a stack as ordinary ones.

        $unstack

        Examples
        --------
        >>> import numpy as np
        >>> from anypca import PCA
        >>> heads = np.random.default_rng(0).random((4, 100, 8))
        >>> [one.components_.shape for one in PCA(2, stack_axis=0).fit(heads).unstack()]
        [(2, 8), (2, 8), (2, 8), (2, 8)]
        """
        if not (state := self._fitted()).stack:
            raise no_stack(self._name)
        axis = without_stack(self._axis, self._stack_axis, state.data_ndim)
        fits = [copy.copy(self) for _ in range(math.prod(state.stack))]
        for fit, own in zip(fits, self._unstacked(), strict=True):
            fit.feature_axis, fit.stack_axis, fit._state = axis, None, own
        return fits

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

    def _turned(self, overlaps: Array) -> Self:
        with (model := self._model()).spec.exact():
            return self._with(model.aligned(overlaps))

    def _with(self, model: Model) -> Self:
        other = copy.copy(self)
        other._state = self._with_model(model)
        return other

    def _weights_in_fit(self, w: Array | None, n: int) -> Array | None:
        """Return the weights that `fit` gives to n rows, which came with the weights w."""
        return w

    def _selected(self, components: Any) -> Any:
        model = self._model()
        indices = component_indices(
            labelled.for_components(components, titles=model.titles), model.n_components
        )
        with model.spec.exact():
            other = self._holding(model.selected(indices))
        other.n_components, other.max_components = len(indices), None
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

    def _single_model(self, what: str) -> Model:
        if (model := self._model()).stack:
            raise needs_single(what)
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
        given = read(gathered(scores), self._axis, None)
        x = in_memory(given.x)
        return x, feature_positions(tuple(x.shape), given.axis, 1)[0]

    def _settings(self) -> Settings:
        whitening, axis = self._whitening(), self._axis
        return Settings(
            whitening=whitening,
            spans_rows=whitening.kind == "zca" and self._model().spans_rows is not None,
            axis=axis,
            shape=self._feature_shape() if isinstance(axis, tuple) else None,
            stack_axis=self._stack_axis if self._model().stack else None,
            data_ndim=self._model().data_ndim,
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
        axes(self.stack_axis, "stack_axis")
        asked = self.n_components, self.center, self.standardize, self.ddof
        if is_complex is None:
            is_complex = self._state is not None and self._state.is_complex
        return Options.checked(
            *asked, self.max_components, is_complex=is_complex, **more
        )

    def _whitening(self) -> Whitening:
        return Whitening.checked(self.whiten, self.whiten_eps, self.whiten_power)

    def _read(self, X: Any, expected: Labels | None) -> Input:
        _check_not_exporting(X)
        return read(X, self._axis, expected)

    def _read_to_fit(
        self, X: Any, fitted: Labels | None, sample_weight: Any, others: Sequence[Any]
    ) -> Input:
        given = read_to_fit(X, axes(self.feature_axis), fitted, sample_weight, others)
        _check_has_values(given.x)
        return given

    def _stack_to_fit(
        self, X: Any, fitted: Labels | None, sample_weight: Any, others: Sequence[Any]
    ) -> tuple[Stack, ArraySpec]:
        """Return the matrices along `stack_axis`, and the spec of the results."""
        _check_has_values(x := array_of(X))
        layout = Layout.of(x.ndim, self._stack_axis, self._axis, fitting=True)
        with (output := spec_of(x)).exact():
            return read_stack_to_fit(x, layout, fitted, sample_weight, others), output

    def _expected_scores(self, X: Any, whitening: Whitening) -> Labels | None:
        if whitening.kind != "zca":
            if not (frames.is_frame(X) or xarray.is_labelled(X)):
                return None
            if (found := labelled.of_scores(X)) and labelled.are_titles(found):
                return Labels.of(self._model().titles, found.dimensions[0].name)
            return labelled.expected_scores(
                X, Labels.of(self._score_names(), "component")
            )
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
        self._single_model(f"set_output({library!r})")
        labels = self._features() if library == "xarray" else self._columns()
        if like_input and self._labels is None:  # then only X has labels to give back
            labels = labelled.own_labels(X, self._axis) or labels
        if like_input and xarray.is_labelled(X):
            labels = xarray.named_like(X, labels)
        return labelled.write(y, labels, library, X, inputs, self._axis)

    def _map(
        self,
        function: RowFunction,
        X: Any,
        gives: Shape,
        *,
        fill: bool = True,
        halves: bool = True,
        only_projects: bool = False,
    ) -> Array:
        """Apply a function to rows like the fitted ones; it `gives` each this shape."""
        model = self._model()
        if fill and self._takes_missing:
            checked_model(self, "missing='em'")
            function = partial(imputation.filling, function)
        how = RowMap(
            function=function,
            axes=model,
            takes=self._feature_shape(),
            gives=gives,
            owner=self._name,
            halves=halves,
            only_projects=only_projects and not (self._takes_missing or model.is_live),
        )
        return self._applied(how, X, self._labels)

    def _applied(self, how: RowMap, X: Any, expected: Labels | None) -> Any:
        if self.stack_axis is None and not how.axes.stack:
            return over_input(how, self._read(X, expected))
        _check_not_exporting(X)
        return over_stack(how, self._axis, self._stack_axis, X)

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


def _check_has_values(x: Any) -> None:
    if type(x) is HOST.xp.ndarray:
        return
    _check_not_exporting(x)
    check_no_torchscript()
    if library_of(x).is_traced(library_of(x).detach(x)):
        raise TypeError(
            "An estimator cannot be fitted under jit, vmap or torch.func, or to a meta "
            "tensor, as X has no values there. Use anypca.pca or Projection.from_data."
        )


def check_no_absent(model: Model, what: str) -> None:
    if model.absent is not None:
        raise ValueError(
            f"A {what} takes no missing values, and this fit has columns that are missing "
            "throughout. Drop them, and fit again."
        )


def checked_model(fitted: Estimator, what: str | None, *, stack: bool = False) -> Model:
    """Return the model of what a user passed as a fitted estimator.

    A complex fit is refused in the name of `what`, unless that is None. So is a stack,
    unless `stack` allows it.
    """
    if not isinstance(fitted, Estimator):
        raise TypeError(
            "This function needs a fitted anypca.PCA or IncrementalPCA; got "
            f"{type(fitted).__module__}.{type(fitted).__name__}."
        )
    if what and not stack:
        fitted._single_model(what)
    return fitted._real_model(what) if what else fitted._model()
