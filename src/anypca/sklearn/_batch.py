"""The subclass of scikit-learn's `PCA`."""

import math
from numbers import Integral
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from .._api.sizes import require_scores
from .._backends import Array, spec_of
from .._docs import documented
from .._fit import pipeline
from .._options import Options
from ._plain import (
    THEIRS,
    Plain,
    as_input,
    check_params,
    overrides,
    set_attributes,
    unchanged_on_failure,
    validated,
)

_PARAMS = tuple(THEIRS["PCA"]().get_params())
Base: Any = THEIRS["PCA"]
# Libraries override these. Only scikit-learn's own `fit` calls them as they expect.
_STEPS = "_fit", "_fit_full", "_fit_truncated"


@documented
class PCA(Plain, Base):  # type: ignore[misc]
    """A drop-in replacement for scikit-learn's `PCA` that is exact with any solver.

    It is a subclass of `sklearn.decomposition.PCA`, with the same arguments, methods and
    assignable attributes. For sample weights, missing values, standardising and the
    other features of anypca, use `anypca.PCA`.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        How many components to keep: that number, the fewest that explain more than that
        fraction of the variance, or Minka's estimate. None keeps
        min(n_samples, n_features), or one less where scikit-learn would use ARPACK.
    $sklearn_copy
    $sklearn_whiten
    svd_solver : str, default="auto"
        Checked as in scikit-learn, so it limits `n_components` in the same way. anypca
        chooses the solver that runs.
    tol : float, default=0.0
        Ignored, as the result is exact.
    iterated_power : int or "auto", default="auto"
        Ignored. It is an option of scikit-learn's randomized solver.
    n_oversamples : int, default=10
        Ignored, like `iterated_power`.
    power_iteration_normalizer : str, default="auto"
        Ignored, like `iterated_power`.
    random_state : int, numpy.random.RandomState or None, default=None
        Ignored, as every fit can be repeated.

    Attributes
    ----------
    $sklearn_attributes
    n_samples_ : int
        The number of samples.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from anypca.sklearn import PCA
    >>> X = [[2, 0, 1], [3, 2, 2], [4, 4, 3], [5, 6, 4]]
    >>> make_pipeline(StandardScaler(), PCA(1)).fit_transform(X).round(2).tolist()
    [[-2.32], [-0.77], [0.77], [2.32]]
    """

    __module__ = "anypca.sklearn"  # the name that pickles record

    @documented
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the principal components of `X`.

        $sklearn_fit
        """
        with unchanged_on_failure(self):
            if overrides(self, Base, *_STEPS):
                super().fit(X, y)
            else:
                self._fit_exactly(X)
        return self

    @documented
    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Fit the components to `X`, and return the scores of `X`.

        Parameters
        ----------
        $sklearn_data
        $y

        $sklearn_scores

        $sklearn_errors
        """
        with unchanged_on_failure(self):
            if overrides(self, Base, *_STEPS):
                return super().fit_transform(X, y)
            require_scores(X, self.n_components)
            return Plain.transform(self.fit(X), X)

    # `set_output` wraps only a class's own method.
    @documented
    def transform(self, X: Any) -> Array:
        """Return the scores of `X`.

        $sklearn_transform
        """
        return super().transform(X)

    def score_samples(self, X: Any) -> Array:
        """Return the log-likelihood of each sample under probabilistic PCA.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        array of shape (n_samples,)
            The log-likelihoods. They are -inf if the model's covariance is singular, as
            when a kept component has no variance.
        """
        check_is_fitted(self)
        k, d = self.components_.shape
        has_no_noise = k < d and not self.noise_variance_
        if not (has_no_noise or math.inf in self._divisors()):
            return super().score_samples(X)
        # scikit-learn would invert that covariance, and return its rounding error.
        scores = Plain.transform(self, X)
        return spec_of(scores).ones(scores.shape[0]) * -math.inf

    def _fit_exactly(self, X: Any) -> None:
        try:
            check_params(self, "PCA", X, _PARAMS)
        except ValueError as error:
            if not isinstance(error, TypeError):  # bad X is named before a bad pair
                validated(self, X, reset=True)
            raise
        x = validated(self, X, reset=True)
        output, (n, d), asked = spec_of(x), x.shape, self.n_components
        # ARPACK can find all pairs but one, and users' shapes depend on that.
        arpack = self.svd_solver == "arpack" or (
            self.svd_solver == "auto" and output.is_sparse(x)
        )
        asked = min(n, d) - arpack if asked is None else asked
        counted = isinstance(asked, Integral)
        if counted and not arpack <= asked <= min(n, d) - arpack:
            raise ValueError(
                f"n_components={asked!r} must be between {int(arpack)} and "
                f"min(n_samples, n_features)={min(n, d)}{', less 1,' * arpack} with "
                f"svd_solver={'arpack' if arpack else self.svd_solver!r}"
            )
        # One row has no variance, where scikit-learn's is NaN.
        count = max(1, int(asked)) if counted else asked
        options = Options.checked(count, True, False, min(1, n - 1))
        with output.exact():
            data = as_input(X, x).rows(None)
            model = pipeline.fit(data, options, output).model
            set_attributes(self, model, int(asked) if counted else model.k, output)
        self.n_samples_ = n
