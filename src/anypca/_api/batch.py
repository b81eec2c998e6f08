"""The batch estimator."""

import copy
from functools import partial
from typing import Any, Literal, Self, cast

from .._backends import HOST, ArraySpec, as_array, is_complex, spec_of
from .._backends.tracing import uncompiled
from .._data.chunked import Chunked
from .._docs import documented
from .._errors import needs_real
from .._fit import pipeline, stacks
from .._fit.given import moments_from
from .._fit.missing import fit as missing
from .._fit.missing import imputation
from .._fit.plan import in_pieces_or_whole
from .._fit.stream.state import Stream, start
from .._fit.stream.waiting import Intake
from .._inputs import Input
from .._inputs.given import source_of
from .._interop import frames, labelled
from .._io import records
from .._labels import Labels
from .._model.apply import check_whitening
from .._model.model import Model
from .._model.stacks import unstacked
from .._moments.passes import Measured
from .._options import (
    SOLVERS,
    Count,
    Options,
    Solver,
    Whiten,
    amount,
    one_of,
    seed_from,
)
from .._shapes import Axis
from .attributes import fitted
from .estimator import Estimator, checked_model
from .joining import described


@documented
class PCA(Estimator):
    """Principal component analysis, computed in the library and on the device of the data.

    `fit` finds the directions along which the data varies most, which are the
    principal components. `transform` gives each sample's coordinates along them, which
    are its scores. For data that arrives in batches, use `IncrementalPCA`. For a fit under
    `jit`, `vmap` or `compile`, use `pca`.

    Parameters
    ----------
    $estimator_options
    missing : {"raise", "em"}, default="raise"
        What to do with missing values: NaN, null and masked entries. `"em"` fits
        the covariance that the complete data is expected to have, which it finds by
        expectation-maximisation (EM). It needs real data.
    svd_solver : str, default="auto"
        How to find the components. `"auto"` chooses a solver that suits the data.

        - `"covariance_eigh"` decomposes the covariance matrix, which suits data with
          more samples than features.
        - `"gram"` decomposes the Gram matrix of the samples, which suits data with
          more features than samples.
        - `"krylov"` iterates, which suits few components of a large matrix.
          `"arpack"` and `"randomized"` are other names for it.
        - `"full"` computes a QR decomposition in float64, and then its SVD.
    tol : float, default=0.0
        When iteration stops: the relative residual for `"krylov"`, and the change in
        the last step for EM. With 0, anypca chooses it to keep its usual accuracy.
    random_state : int, numpy.random.Generator, RandomState or None, default=None
        The seed for `"krylov"` and for parallel analysis. None is a fixed seed, so
        that a fit can be repeated.
    $verbose

    Attributes
    ----------
    $fitted_attributes
    n_iter_ : int
        The number of EM steps. It is 0 if the fit did not need EM.

    Notes
    -----
    $attribute_notes

    Examples
    --------
    >>> from anypca import PCA
    >>> X = [[2, 0, 1], [3, 2, 2], [4, 4, 3], [5, 6, 4]]
    >>> fitted = PCA(n_components=1).fit(X)
    >>> fitted.explained_variance_ratio_.round(2).tolist()
    [1.0]
    >>> fitted.transform(X).round(2).tolist()
    [[-3.67], [-1.22], [1.22], [3.67]]

    Take each whole image as one sample:

    >>> import numpy as np
    >>> images = np.random.default_rng(0).random((100, 3, 8, 8))
    >>> PCA(5, feature_axis=(1, 2, 3)).fit_transform(images).shape
    (100, 5)
    """

    __module__ = "anypca"  # the name that pickles record

    def __init__(
        self,
        n_components: Count = None,
        *,
        max_components: int | None = None,
        whiten: Whiten = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 0.5,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        feature_axis: Axis = None,
        stack_axis: Axis = None,
        feature_weight: Any = None,
        missing: Literal["raise", "em"] = "raise",
        svd_solver: Solver = "auto",
        tol: float = 0.0,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.max_components = max_components
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.whiten_power = whiten_power
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.feature_axis = feature_axis
        self.stack_axis = stack_axis
        self.feature_weight = feature_weight
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.missing = missing

    @uncompiled
    @documented
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the principal components of `X`.

        $fit
        """
        if self.stack_axis is not None:
            return self._take(self._of_stack(X, y, sample_weight))
        given = self._read_to_fit(X, None, sample_weight, (y,))
        x, names, seed = given.x, given.labels, seed_from(self.random_state)
        options = self._options(names, is_complex=is_complex(x), seed=seed)
        if options.is_complex and self.missing == "em":
            raise needs_real("missing='em'")
        if given.groups:
            return self._take(self._across_ranks(given, options))
        source = source_of(x, given.axis, given.weights)
        output = source.spec if source else given.spec
        with output.exact(), self._progress("block") as bar:
            data = Chunked(source, names, bar) if source else given.rows(names, bar=bar)
            if self.missing == "em":
                model = missing.fit(data, options, output)
                self._check_blank_weights(names, model)
                return self._take(model)
            data = in_pieces_or_whole(data, options) if source else data
            return self._take(pipeline.fit(data, options, output).model)

    @uncompiled
    @documented
    def fit_covariance(
        self, covariance: Any, n_samples: float, mean: Any = None
    ) -> Self:
        """Find the principal components from a covariance matrix, without the data.

        Parameters
        ----------
        covariance : array or data frame of shape (n_features, n_features)
            A real, symmetric covariance or correlation matrix, computed with the
            divisor `n_samples - ddof`. The labels of its columns are kept.
        n_samples : int or float
            The number of samples that the matrix was computed from.
        mean : array of shape (n_features,) or None, default=None
            The mean of those samples. None means zero.

        $returns_self

        Raises
        ------
        ValueError
            If the matrix is not symmetric, or has a negative eigenvalue beyond a tenth
            of the largest, or if `feature_axis` is a tuple.

        Examples
        --------
        >>> from anypca import PCA
        >>> fitted = PCA().fit_covariance([[1.0, 0.6], [0.6, 1.0]], n_samples=100)
        >>> fitted.explained_variance_ratio_.round(2).tolist()
        [0.8, 0.2]
        """
        if self.stack_axis is not None:
            raise ValueError(
                "fit_covariance takes one matrix. Unset stack_axis, and fit each by itself."
            )
        if isinstance(self._axis, tuple):
            raise ValueError(
                f"A covariance has no shape to give feature_axis={self._axis}. Unset it, "
                "and flatten the rows that you transform."
            )
        covariance = labelled.in_column_order(covariance)
        matrix, names = frames.read(covariance)[0], labelled.own_labels(covariance)
        names = None if names is None else names.unnamed()
        options = self._options(
            names, is_complex=False, seed=seed_from(self.random_state)
        )
        mean = labelled.for_features(mean, names, "mean")
        with (output := spec_of(matrix)).exact():
            moments = moments_from(matrix, n_samples, mean, options.ddof)
            model = pipeline.fit(
                Measured(moments=moments), options, output, names=names
            ).model
            self._check_blank_weights(names, model)
            return self._take(model)

    @documented
    def impute(self, X: Any) -> Any:
        """Return a copy of `X` with its missing values filled in.

        Each missing value becomes its expectation under a model of factors, given the
        observed values of the same sample. The fit does not need `missing="em"` unless
        the fitted data had missing values too.

        Parameters
        ----------
        $samples

        Returns
        -------
        array of shape (..., n_samples, n_features)
            The samples, with their observed values unchanged. A feature that was
            missing in every fitted sample is NaN. To get a data frame, first call
            `set_output(inverse_transform="pandas")`.

        Raises
        ------
        ValueError
            If the fit is complex, or `X` does not have the fitted features.

        Examples
        --------
        >>> import numpy as np
        >>> from anypca import PCA
        >>> X = np.array([[1, 2], [2, 4], [3, np.nan], [4, 8], [5, 10]])
        >>> PCA(1, missing="em").fit(X).impute(X)[2].round(2).tolist()
        [3.0, 6.0]
        """
        checked_model(self, "impute")
        function = partial(imputation.filling, imputation.imputed)
        function = partial(imputation.blanking, function)
        rows = self._map(function, X, self._feature_shape(), fill=False)
        return self._as_rows(rows, X, self._labels, like_input=True)

    @documented
    def select(self, components: Any) -> Self:
        """Return a copy that keeps only some of the components.

        $select

        Examples
        --------
        >>> import numpy as np
        >>> from anypca import PCA
        >>> fitted = PCA(4).fit(np.random.default_rng(0).random((20, 5)))
        >>> fitted.select(3).n_components_, fitted.select([0, 2]).n_components_
        (3, 2)
        """
        return cast(Self, self._selected(components))

    @fitted
    def n_iter_(self) -> int:
        """The number of EM steps, which is 0 if the fit did not need EM."""
        return self._model().n_iter

    @property
    def _takes_missing(self) -> bool:
        return self.missing == "em"

    def _take(self, model: Model) -> Self:
        if self.whiten:
            check_whitening(model, self._whitening())
        self._state = model
        return self

    def _of_stack(self, X: Any, y: Any, sample_weight: Any) -> Model:
        if self._takes_missing:
            raise ValueError(
                "missing='em' cannot fit a stack. Unset stack_axis, and fit each matrix by "
                "itself."
            )
        stack, output = self._stack_to_fit(X, None, sample_weight, (y,))
        seed = seed_from(self.random_state)
        options = self._options(stack.names, is_complex=stack.is_complex, seed=seed)
        with output.exact(), self._progress("fit") as bar:
            return stacks.fit(stack, options, output, bar)

    def _unstacked(self) -> list[Model]:
        with self._model().spec.exact():
            return unstacked(self._model())

    def _across_ranks(self, given: Input, options: Options) -> Model:
        """Fit a DTensor as a stream of one batch on each rank."""
        from . import ranks

        if self._takes_missing:
            raise ValueError("missing='em' cannot fit a DTensor. Pass X.full_tensor().")

        def local() -> Stream:
            with given.spec.exact():
                data = given.rows(given.labels)
                stream = start(given.spec, data.d, given.labels, 0, options.is_complex)
                intake = Intake(options=options, bits=None)
                return stream.add(data, intake).with_origin()

        describe = partial(described, options=options, axis=self._axis)
        stream = ranks.across(given.groups, local, describe)
        stream.check_solvable(options, faded=False)
        return stream.model(options)

    def _check_blank_weights(self, labels: Labels | None, model: Model) -> None:
        """Refuse a weight of NaN that has left out a feature with values."""
        if self.feature_weight is None:
            return
        given = labelled.for_features(self.feature_weight, labels, "feature_weight")
        blank = HOST.xp.isnan(HOST.asarray(as_array(given, "feature_weight")).ravel())
        if model.absent is not None:
            blank &= HOST.asarray(model.absent) == 0
        if blank.any():
            at = int(blank.argmax())
            raise ValueError(
                f"feature_weight is NaN for {blank.sum():,} feature(s) that have values, "
                f"first for {labels[at] if labels else at!r}. Give those a weight, or 0 "
                "to leave them out."
            )

    def _options(self, labels: Any = ..., **more: Any) -> Options:
        one_of("missing", self.missing, ("raise", "em"))
        solver = one_of("svd_solver", self.svd_solver, SOLVERS)
        solver = "krylov" if solver in ("randomized", "arpack") else solver
        tol = amount("tol", self.tol)
        return super()._options(labels, solver=solver, tol=tol, **more)

    def _with_model(self, model: Model) -> Model:
        return model

    def _holding(self, model: Model) -> Self:
        other = copy.copy(self)
        other._state = model
        return other

    def _moved(self, spec: ArraySpec) -> Model:
        return self._model().to(spec.with_bits(self._model().spec.bits))

    def _record(self) -> records.Record:
        return records.from_model(self._model())

    def _restore(self, header: records.Header, arrays: records.Arrays) -> None:
        self._state = records.to_model(header, arrays)
