"""Make an estimator's fit a function of the rows and weights that it was fitted to."""

from typing import TYPE_CHECKING, Any

from .._backends import Array, as_array, is_dtensor, library_of
from .._data import matrix_of
from .._fit.derivatives import with_derivatives
from .._inputs.stacks import array_of, stack_of, weights_of_stack
from .._interop.stores import in_memory
from .._model.model import Model
from .._shapes import Layout

if TYPE_CHECKING:
    from .estimator import Estimator


def live_model(fitted: "Estimator", X: Any, sample_weight: Any) -> Model:
    """Return the model with its derivatives in `X` and `sample_weight`."""
    model, whitening = fitted._model(), fitted._whitening()
    with (spec := model.spec).exact():
        x, w = (_stacked_rows if model.stack else _rows)(fitted, X, sample_weight)
        if x is None:
            return model  # no gradient reaches a sparse matrix
        x = x if library_of(x) is type(spec) else spec.asarray(x)
        cause = "a DTensor" if is_dtensor(X) else _lacks_derivative(fitted)
        refusal = cause and (
            f"No gradient can pass through the fit of {cause}. To treat the fit as a "
            "constant, call fit(X).transform(X)."
        )
        if (w := fitted._weights_in_fit(w, x.shape[-2])) is not None:
            w = spec.xp.broadcast_to(w, x.shape[:-1])
        live = with_derivatives(model, x, w, fitted._options(), whitening, refusal)
    live.cache[whitening] = True  # the fit has given any warning
    return live


def _rows(fitted: "Estimator", X: Any, sample_weight: Any) -> tuple[Array, Array]:
    """Return the rows as one matrix, and their weights. Either may be None."""
    model, given = fitted._model(), fitted._read(X, fitted._labels)
    if library_of(given.x).is_sparse(given.x):
        return None, None
    x, spec, w = in_memory(given.x), model.spec.accumulation, None
    data = matrix_of(x, given.axis, fitting=False, as_complex=model.is_complex)
    if sample_weight is not None:
        w = fitted._read_to_fit(X, None, sample_weight, ()).weights
        w = spec.xp.reshape(spec.asarray(as_array(w, "sample_weight")), (-1,))
    return data.read(slice(0, data.n)), w


def _stacked_rows(
    fitted: "Estimator", X: Any, sample_weight: Any
) -> tuple[Array, Array]:
    model, x, w = fitted._model(), array_of(X), None
    layout = Layout.of(x.ndim, fitted._stack_axis, fitted._axis)
    rows = stack_of(x, layout, len(layout.features), as_complex=model.is_complex)
    if sample_weight is not None:
        spec = model.spec.accumulation
        w = spec.asarray(weights_of_stack(sample_weight, x, layout))
        w = w if w.ndim == 1 else spec.xp.reshape(w, (*rows.shape, rows.n))
    x = rows.some(slice(0, rows.count)).x
    return rows.spec.xp.reshape(x, (*rows.shape, rows.n, rows.d)), w


def _lacks_derivative(fitted: "Estimator") -> str | None:
    """Name what keeps the fit from being the plain PCA of the given rows, if any."""
    model = fitted._model()
    if type(fitted).fit.__module__.partition(".")[0] != "anypca":
        return "a subclass with its own fit"
    if library_of(fitted.feature_weight).tracks_gradient(fitted.feature_weight):
        return "a feature_weight that needs a gradient"
    if model.solver == "sketch":
        return "a sketch"
    if not model.is_kept.all():
        return "a stack whose fits have different numbers of components"
    has_gaps = model.solver == "em" or model.absent is not None
    return "data with missing values" if has_gaps else None
