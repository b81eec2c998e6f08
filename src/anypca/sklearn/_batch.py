"""The subclass of scikit-learn's `PCA`."""

from numbers import Integral
from typing import Any, Self

from .._backends import Array, spec_of
from .._data import matrix_of
from .._fit import pipeline
from .._options import Options
from ._plain import THEIRS, Plain, check_params, set_attributes, validated

_PARAMS = tuple(THEIRS["PCA"]().get_params())
Base: Any = THEIRS["PCA"]


class PCA(Plain, Base):  # type: ignore[misc]
    """scikit-learn's `PCA`, with its arguments, and exact whatever `svd_solver` names."""

    __module__ = "anypca.sklearn"  # the name that pickles record

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`."""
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
            data = matrix_of(x, None, fitting=True)
            model = pipeline.fit(data, options, output).model
            set_attributes(self, model, int(asked) if counted else model.k, output)
        self.n_samples_ = n
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Return `fit(X).transform(X)`."""
        return Plain.transform(self.fit(X), X)

    # `set_output` wraps only a class's own method.
    def transform(self, X: Any) -> Array:
        """Return the scores of `X`."""
        return super().transform(X)
