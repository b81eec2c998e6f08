"""What both classes share: plain attributes, which every method reads afresh."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import decomposition, get_config
from sklearn.utils.validation import check_is_fitted, validate_data

from .._backends import HOST, Array, ArraySpec, precision_named, spec_of
from .._data import matrix_of
from .._errors import check_width
from .._inputs import Input
from .._model.apply import transform
from .._model.axes import of_attributes
from .._model.model import Model
from .._options import Whitening

# As they were before any patch.
THEIRS = {name: getattr(decomposition, name) for name in ("PCA", "IncrementalPCA")}
_PROBE = np.array([[1.0, 0, 2], [0, 3, 1], [4, 1, 0], [2, 2, 5]])
_accepted: set[str] = set()


def check_params(self: Any, name: str, X: Any, names: tuple[str, ...]) -> None:
    """Let scikit-learn judge the parameters by a fit of four rows, and raise in its way.

    Its public interface checks parameters only in `fit`. Its own checks of estimators, and
    users' code, catch its private `InvalidParameterError`, so ours would not do.
    """
    params, thin = {each: getattr(self, each) for each in names}, sparse.issparse(X)
    if isinstance(asked := params["n_components"], Integral) and int(asked) > 1:
        params["n_components"] = 1
    if isinstance(params.get("random_state", 0), np.random.RandomState | None):
        params["random_state"] = 0
    if (key := repr((thin, params))) not in _accepted:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            probe = sparse.csr_matrix(_PROBE) if thin else _PROBE.copy()
            THEIRS[name](**params).fit(probe)
        _accepted.add(key)


@contextmanager
def unchanged_on_failure(self: Any) -> Iterator[None]:
    """Undo a refused fit: validation records the new features before anything is solved."""
    before = dict(vars(self))
    try:
        yield
    except BaseException:
        vars(self).clear()
        vars(self).update(before)
        raise


def overrides(self: Any, owner: type, *names: str) -> bool:
    """Say whether a subclass has replaced any of these methods of `owner`."""
    kind = type(self)
    return any(getattr(kind, n, None) is not getattr(owner, n, None) for n in names)


def validated(self: Any, X: Any, *, reset: bool) -> Array:
    """Check `X` as scikit-learn does; NaN is left to the fit, which finds it for free."""
    usual = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.char in "fd"
    if usual:
        return validate_data(self, X, reset=reset, skip_check_array=True)
    dispatched = get_config()["array_api_dispatch"] and hasattr(X, "__dlpack__")
    xp = spec_of(X).xp if dispatched else np
    options = {"accept_sparse": ("csr", "csc"), "ensure_all_finite": False}
    types = [xp.float64, xp.float32]
    return validate_data(self, X, reset=reset, dtype=types, **options)


def as_input(X: Any, x: Array) -> Input:
    """Return the validated `x`. It is float64 if `X` was float16, but no more precise."""
    is_half = str(getattr(X, "dtype", "")) == "float16"
    return Input(
        x=x, axis=None, precision=precision_named("float16") if is_half else None
    )


def set_attributes(self: Any, model: Model, k: int, spec: ArraySpec) -> None:
    """Give an estimator the first k components of a model, as arrays of its own."""
    spectrum = model.spectrum
    variances, floor = spectrum.variances, spectrum.noise_floor
    rest = model.discarded.variance + float(variances[k:].sum())
    self.components_ = spec.copy(model.components[:k, :])
    self.mean_, self.n_components_ = spec.copy(model.mean), k
    self.explained_variance_ = spec.copy(variances[:k])
    self.explained_variance_ratio_ = spec.asarray(variances[:k] / (model.total or 1.0))
    root, scalar = math.sqrt(model.weight - model.ddof), np.dtype(f"f{spec.bits // 8}")
    self.singular_values_ = spec.asarray(variances[:k] ** 0.5 * root)
    self.noise_variance_ = scalar.type(rest / max(1, model.d - k))
    self._noise_floor = floor[:k].tolist()  # every array attribute must be in `spec`


class Plain:
    def transform(self: Any, X: Any) -> Array:
        """Return the scores of `X`, which is centred before any product."""
        if overrides(self, THEIRS["PCA"], "_transform"):
            return super().transform(X)  # type: ignore[misc]
        check_is_fitted(self)
        x = validated(self, X, reset=False)
        own = spec_of(self.components_)
        if own.bits > spec_of(x).bits:  # scikit-learn's scores have the wider type
            thin = sparse.issparse(x)
            x = x.astype(np.float64) if thin else spec_of(x).accumulation.asarray(x)
        data = matrix_of(x, None, fitting=False)
        check_width(data.d, self.components_.shape[1], type(self).__name__)
        data = data.for_products(self.components_.shape[0])
        with data.spec.exact():
            axes, whitening = of_attributes(self), Whitening(kind=bool(self.whiten))
            if not axes.k and (error := data.first_bad_value()):
                raise error
            return transform(whitening, "forward", axes, data)

    def _divisors(self: Any) -> Array:
        """Return the variances to whiten by: infinite for those that are only rounding."""
        axes = of_attributes(self)
        variances = HOST.asarray(axes.variances)
        return np.where(variances > HOST.asarray(axes.noise_floor), variances, np.inf)

    # scikit-learn scales these two by the variances again if `whiten` is set.

    def get_covariance(self) -> Array:
        """Return the covariance matrix of the probabilistic PCA model.

        Returns
        -------
        array of shape (n_features, n_features)
            The covariance matrix. Unlike scikit-learn's, it does not depend on `whiten`.
        """
        return super(Plain, self._unwhitened()).get_covariance()  # type: ignore[misc]

    def get_precision(self) -> Array:
        """Return the precision matrix of the probabilistic PCA model.

        Returns
        -------
        array of shape (n_features, n_features)
            The inverse of `get_covariance()`.
        """
        return super(Plain, self._unwhitened()).get_precision()  # type: ignore[misc]

    def _unwhitened(self: Any) -> Any:
        other = copy.copy(self)
        other.whiten = False
        return other

    # skl2onnx looks a model up by its exact class, and then asks for these.

    def onnx_converter(self) -> Any:
        from skl2onnx.operator_converters.decomposition import convert_truncated_svd

        def convert(scope: Any, operator: Any, container: Any) -> None:
            operator.raw_operator = exported = copy.copy(operator.raw_operator)
            if exported.whiten:
                exported.explained_variance_ = exported._divisors()
            convert_truncated_svd(scope, operator, container)

        return convert

    def onnx_shape_calculator(self) -> Any:
        from skl2onnx.shape_calculators import svd

        return svd.calculate_sklearn_truncated_svd_output_shapes
