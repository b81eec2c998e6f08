"""From rows to scores and back: one path for the estimators, `pca` and the layer."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from .._backends import Array, ArraySpec, type_name
from .._backends.tracing import outside_trace
from .._core import affine
from .._core.affine import Affine
from .._core.model import Model
from .._data import DataMatrix
from .._errors import out_of_range, warn
from .._options import Whitening
from .finish import spectrum_on_host

_SMALL = 2**18  # entries
State = TypeVar("State")


def count_silent(model: Model, whitening: Whitening) -> int:
    """Return how many components whiten to zero; of a stack, the most."""
    if not (whitening.kind and whitening.power):
        return 0
    variances, floor = spectrum_on_host(model)
    return int((variances + whitening.eps <= floor).sum(axis=-1).max())


def warn_of_silence(silent: int, k: int) -> None:
    if silent:
        warn(
            f"{silent} of {k} components have no variance beyond rounding noise, and "
            "whiten to zero. Lower n_components, or set whiten_eps."
        )


def check_whitening(model: Model, whitening: Whitening) -> None:
    """Warn, once for each setting, if some components whiten to zero."""
    if whitening.kind and whitening not in model.cache:
        warn_of_silence(count_silent(model, whitening), model.k)
        model.cache[whitening] = True


def steps_of(
    model: Model, whitening: Whitening, way: str, spec: ArraySpec
) -> list[Affine]:
    """Return the affine maps for data in `spec`, still in the model's float64."""
    wide = model.spec.factorization
    steps = affine.steps(wide, model, whitening, way, spec)
    if way == "forward" and affine.mean_is_small(wide, model, steps[0].matrix):
        return affine.forward(wide, model, whitening, None)
    return steps


def cached(model: Model, spec: ArraySpec, key: Any, make: Callable[[], State]) -> State:
    """Return state that is moved to a caller's spec once, not on every call."""
    found: State | None = model.cache.get((key, spec))
    if found is None:
        own = nullcontext() if model.spec.single is spec.single else model.spec.exact()
        with outside_trace(), own:
            found = model.cache[key, spec] = make()
    return found


def transform(model: Model, whitening: Whitening, way: str, data: DataMatrix) -> Array:
    """Take `data` one of the ways of `affine.steps`."""

    def make() -> list[Affine]:
        steps = steps_of(model, whitening, way, data.spec)
        if 2 * model.k >= model.d and not data.batch:  # or two steps are cheaper
            steps = [affine.fold(model.spec.factorization, steps)]
        return [affine.converted(data.spec.copy, step) for step in steps]

    steps = cached(model, data.spec, (whitening, way), make)
    scores = checked(data, data.project(steps))
    warned = whitening in model.cache or not whitening.kind
    if warned and way == "forward" and data.is_plain():
        model.cache[type(data.x), whitening] = data.spec, steps
    return scores


def transform_again(model: Model, whitening: Whitening, x: Any) -> Array | None:
    """Return the scores of a small matrix like one seen before, or None to go the long way.

    Serving projects a row at a time, where finding the way costs more than the product.
    """
    if (known := model.cache.get((type(x), whitening))) is None:
        return None
    spec, steps = known
    shape, matrix = x.shape, steps[0].matrix
    if len(shape) != 2 or shape[1] != matrix.shape[0] or shape[0] * shape[1] > _SMALL:
        return None
    alike = x.dtype == spec.dtype and x.device == spec.device and not spec.is_sparse(x)
    if not alike or spec.for_products() is not spec:
        return None
    with spec.exact(host=False):
        y = affine.apply(spec, steps, x)
        return y if spec.is_traced(y) or math.isfinite(spec.probe(y)) else None


def checked(data: DataMatrix, y: Array) -> Array:
    """Return results with the sample axes of the input, having seen them finite."""
    spec, xp = data.spec, data.spec.xp
    # NaN and infinity in the input reach the result, which is cheaper to search.
    doubtful = not spec.is_traced(y) and not math.isfinite(spec.probe(y))
    if doubtful and not xp.all(xp.isfinite(y)):
        raise data.first_bad_value() or out_of_range("The results", type_name(y))
    if len(data.shape) == 2 or data.batch:
        return y
    return xp.reshape(y, (*data.shape[:-1], *y.shape[1:]))
