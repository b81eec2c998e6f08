"""The subclass of scikit-learn's `IncrementalPCA`."""

import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from .._api import incremental
from .._backends import HOST, Array
from ._plain import THEIRS, Plain, check_params, set_attributes, validated

_PARAMS = tuple(THEIRS["IncrementalPCA"]().get_params())
Base: Any = THEIRS["IncrementalPCA"]


class IncrementalPCA(Plain, Base):  # type: ignore[misc]
    """scikit-learn's `IncrementalPCA`, with its arguments, and exact for any batches."""

    __module__ = "anypca.sklearn"  # the name that pickles record

    def fit(self, X: Any, y: Any = None) -> Self:
        """Start again, with all of `X`."""
        check_params(self, "IncrementalPCA", None, _PARAMS)
        x = validated(self, X, reset=True)
        self.batch_size_ = self.batch_size or 5 * x.shape[1]
        k = self.n_components or min(*x.shape, self.batch_size_)
        if self.batch_size_ < k <= x.shape[0] - self.batch_size_:
            raise ValueError(
                f"batch_size={self.batch_size_} is less than n_components={k}."
            )
        k = k if k > x.shape[1] else min(k, x.shape[0])
        return self._add(incremental.IncrementalPCA(k), x)

    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        """Add one batch, and solve."""
        check_params(self, "IncrementalPCA", None, _PARAMS)
        if check_input and sparse.issparse(X):
            raise TypeError(
                "IncrementalPCA.partial_fit does not support sparse input. Make it dense, "
                "or use fit."
            )
        first = getattr(self, "components_", None) is None
        x = validated(self, X, reset=first)
        if first:
            k = self.n_components or min(x.shape)
            return self._add(incremental.IncrementalPCA(k), x)
        if self.n_components not in (None, k := len(self.components_)):
            raise ValueError(
                f"Number of input features has changed from {k} to {self.n_components} "
                "between calls to partial_fit. Keep n_components as it was, or call fit."
            )
        stream = copy.copy(getattr(self, "_stream", None))
        if not (stream and self._is_unedited(stream)):
            stream = self._from_attributes()
        return self._add(stream.set_params(n_components=k), x)

    # `set_output` wraps only a class's own method.
    def transform(self, X: Any) -> Array:
        """Return the scores of `X`."""
        return super().transform(X)

    def _add(self, stream: Any, x: Array) -> Self:
        (n, d), k = x.shape, stream.n_components
        if k > d:
            raise ValueError(
                f"n_components={k} invalid for n_features={d}. Ask for fewer."
            )
        if k > n and stream._state is None:
            raise ValueError(
                f"n_components={k} must be less or equal to the batch number of samples "
                f"{n} for the first partial_fit call."
            )
        seen = stream.partial_fit(x).n_samples_seen_
        # One row has no variance, where scikit-learn's is NaN.
        model = stream.set_params(ddof=int(seen > 1))._model()
        set_attributes(self, model, k, HOST)  # scikit-learn's are float64 too
        self.var_, self.n_samples_seen_ = HOST.copy(stream.var_), round(seen)
        self._stream = stream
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
        return incremental.IncrementalPCA(k).partial_fit(rows, sample_weight=weights)
