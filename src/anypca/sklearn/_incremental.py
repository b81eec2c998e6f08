"""The subclass of scikit-learn's `IncrementalPCA`."""

import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from .._api import incremental
from .._backends import HOST, Array
from .._backends.memory import WorkspaceError
from .._docs import documented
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

_PARAMS = tuple(THEIRS["IncrementalPCA"]().get_params())
Base: Any = THEIRS["IncrementalPCA"]
# A sketch keeps at least `_LEAST_SIZE` directions, and `_SIZE_PER_COMPONENT` for each
# component. The more directions are kept past a variance, the smaller its error.
_LEAST_SIZE, _SIZE_PER_COMPONENT = 256, 8


@documented
class IncrementalPCA(Plain, Base):  # type: ignore[misc]
    """A drop-in replacement for scikit-learn's `IncrementalPCA`, exact for any batches.

    It is a subclass of `sklearn.decomposition.IncrementalPCA`, with the same arguments,
    methods and assignable attributes. It keeps the whole covariance matrix. If that does
    not fit in memory, `fit` is still exact, but `partial_fit` keeps a sketch of
    `max(256, 8 * n_components)` directions, and is approximate as scikit-learn's is.

    Parameters
    ----------
    n_components : int or None, default=None
        How many components to keep. None keeps min(n_samples, n_features) of the first
        batch.
    $sklearn_whiten
    $sklearn_copy
    batch_size : int or None, default=None
        The size of scikit-learn's batches in `fit`. It limits the number of components
        as it does there, but does not change the accuracy.

    Attributes
    ----------
    $sklearn_attributes
    var_ : array of shape (n_features,)
        The variance of each feature, with the divisor n_samples.
    n_samples_seen_ : int
        The number of samples so far.
    batch_size_ : int
        After `fit`, the `batch_size`, or `5 * n_features` if that is None.

    Examples
    --------
    >>> from anypca.sklearn import IncrementalPCA
    >>> stream = IncrementalPCA(1).partial_fit([[2, 0, 1], [3, 2, 2]])
    >>> stream.partial_fit([[4, 4, 3], [5, 6, 4]]).explained_variance_.round(2).tolist()
    [10.0]
    """

    __module__ = "anypca.sklearn"  # the name that pickles record

    @documented
    def fit(self, X: Any, y: Any = None) -> Self:
        """Forget all earlier batches, and find the principal components of `X`.

        $sklearn_fit
        """
        with unchanged_on_failure(self):
            # scikit-learn's `fit` passes each batch through a subclass's `partial_fit`.
            if overrides(self, IncrementalPCA, "partial_fit"):
                super().fit(X, y)
                return self
            return self._start(X)

    @documented
    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        """Add one batch of samples, and update the fitted attributes.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
            The batch, which must be dense, real and finite. The first batch needs at
            least `n_components` samples.
        $y
        check_input : bool, default=True
            Whether to run scikit-learn's checks of `X`. Values that are not finite are
            refused either way.

        $returns_self

        $sklearn_errors
        """
        with unchanged_on_failure(self):
            return self._continue(X, check_input)

    # `set_output` wraps only a class's own method.
    @documented
    def transform(self, X: Any) -> Array:
        """Return the scores of `X`.

        $sklearn_transform
        """
        return super().transform(X)

    def _start(self, X: Any) -> Self:
        check_params(self, "IncrementalPCA", None, _PARAMS)
        x = validated(self, X, reset=True)
        self.batch_size_ = self.batch_size or 5 * x.shape[1]
        k = self.n_components or min(*x.shape, self.batch_size_)
        if self.batch_size_ < k <= x.shape[0] - self.batch_size_:
            raise ValueError(
                f"batch_size={self.batch_size_} is less than n_components={k}."
            )
        k = k if k > x.shape[1] else min(k, x.shape[0])
        _check_count(k, x)
        return self._keep(
            incremental.IncrementalPCA(k, ddof=int(x.shape[0] > 1)).fit(as_input(X, x))
        )

    def _continue(self, X: Any, check_input: bool) -> Self:
        check_params(self, "IncrementalPCA", None, _PARAMS)
        if check_input and sparse.issparse(X):
            raise TypeError(
                "IncrementalPCA.partial_fit does not support sparse input. Make it dense, "
                "or use fit."
            )
        first = getattr(self, "components_", None) is None
        # Checking the batches of scikit-learn's `fit` again would drop their frame's names.
        checked = not check_input and type(X) is np.ndarray and X.ndim == 2
        checked = checked and X.shape[1] == getattr(self, "n_features_in_", None)
        x = X if checked else validated(self, X, reset=first)
        if first:
            _check_count(k := self.n_components or min(x.shape), x)
            return self._keep(_started(k, as_input(X, x)))
        if self.n_components not in (None, k := len(self.components_)):
            raise ValueError(
                f"Number of input features has changed from {k} to {self.n_components} "
                "between calls to partial_fit. Keep n_components as it was, or call fit."
            )
        stream = copy.copy(getattr(self, "_stream", None))
        lost = getattr(self, "_lost", 0.0)
        if not stream or stream._state.is_final or not self._is_unedited(stream):
            stream = self._from_attributes()
            variances = getattr(self, "var_", stream.var_)
            lost = np.maximum(variances - stream.var_, 0) * self.n_samples_seen_
        stream.set_params(n_components=k).partial_fit(as_input(X, x))
        return self._keep(stream, lost)

    def _keep(self, stream: Any, lost: Array = 0.0) -> Self:
        """Set the attributes. `lost` is each column's scatter that the stream lacks."""
        k, seen = stream.n_components, stream.n_samples_seen_
        # One row has no variance, where scikit-learn's is NaN.
        model = stream.set_params(ddof=int(seen > 1))._model()
        set_attributes(self, model, k, HOST)  # scikit-learn's are float64 too
        self.var_, self.n_samples_seen_ = (
            HOST.copy(stream.var_) + lost / seen,
            round(seen),
        )
        if outside := np.sum(lost) / max(1, seen - 1):
            self.explained_variance_ratio_ *= model.total / (model.total + outside)
            self.noise_variance_ += outside / max(1, model.d - k)
        self._stream, self._lost = stream, lost
        return self

    def _is_unedited(self, stream: Any) -> bool:
        """Say whether the attributes are still the stream's, but for their signs."""
        names = "components_", "singular_values_"
        pairs = [(abs(getattr(self, n)), abs(getattr(stream, n))) for n in names]
        pairs.append((self.mean_, stream.mean_))
        pairs.append((self.n_samples_seen_, stream.n_samples_seen_))
        return all(np.allclose(*pair, rtol=1e-6, atol=0) for pair in pairs)

    def _from_attributes(self) -> Any:
        """Return a stream of rows that have the mean and the components that were set."""
        k, n = len(self.components_), self.n_samples_seen_
        axes = self.singular_values_[:, None] * self.components_ * np.sqrt(k / n)
        rows, weights = self.mean_ + np.r_[axes, -axes], np.full(2 * k, n / (2 * k))
        return _started(k, rows, weights)


def _started(k: int, x: Array, weights: Array = None) -> incremental.IncrementalPCA:
    """Return a stream of a first batch, which is exact if that fits in memory."""
    stream = incremental.IncrementalPCA(k)
    try:
        return stream.partial_fit(x, sample_weight=weights)
    except WorkspaceError:
        stream.sketch_size = max(_LEAST_SIZE, _SIZE_PER_COMPONENT * k)
        return stream.partial_fit(x, sample_weight=weights)


def _check_count(k: int, x: Array) -> None:
    n, d = x.shape
    if k > d:
        raise ValueError(f"n_components={k} invalid for n_features={d}. Ask for fewer.")
    if k > n:
        raise ValueError(
            f"n_components={k} must be less or equal to the batch number of samples "
            f"{n} for the first partial_fit call."
        )
