"""From rows to scores and back: one path for the estimators, `pca` and the layer."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from .._backends import Array, ArraySpec, outside_trace, type_name
from .._core import affine
from .._core.affine import Affine
from .._core.model import Model
from .._core.pca import Centring, centre, project
from .._data import DataMatrix
from .._errors import out_of_range, warn
from .._options import Whitening
from .finish import spectrum_on_host

_SMALL = 2**18  # entries


def count_silent(model: Model, whitening: Whitening) -> int:
    """Return how many components whiten to zero; of a stack, the most."""
    if not whitening.kind:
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
    model: Model, whitening: Whitening, inverse: bool, spec: ArraySpec
) -> list[Affine]:
    """Return the affine maps for data in `spec`, still in the model's float64."""
    wide = model.spec.factorization
    if inverse:
        return affine.inverse_steps(wide, model, whitening)
    matrix = affine.forward_matrix(wide, model, whitening)
    small = affine.mean_is_small(wide, model, matrix)
    return affine.forward_steps(wide, model, whitening, matrix, None if small else spec)


def cached(model: Model, spec: ArraySpec, key: Any, make: Callable[[], Any]) -> Any:
    """Return state that is moved to a caller's spec once, not on every call."""
    if (found := model.cache.get((key, spec))) is None:
        own = nullcontext() if model.spec.single is spec.single else model.spec.exact()
        with outside_trace(), own:
            found = model.cache[key, spec] = make()
    return found


def transform(
    model: Model, whitening: Whitening, inverse: bool, data: DataMatrix
) -> Array:
    """Return the scores of `data`, or the rows of scores if `inverse`."""

    def make() -> list[Affine]:
        steps = steps_of(model, whitening, inverse, data.spec)
        if 2 * model.k >= model.d and not data.batch:  # or two steps are cheaper
            steps = [affine.fold(steps)]
        return [affine.rounded(data.spec, step) for step in steps]

    steps = cached(model, data.spec, (whitening, inverse), make)
    scores = checked(data, data.project(steps))
    warned = whitening in model.cache or not whitening.kind
    if warned and not inverse and data.is_plain():
        model.cache[type(data.x), whitening] = data.spec, steps
    return scores


def transform_again(model: Model, whitening: Whitening, x: Any) -> Array | None:
    """Return the scores of a small matrix like one seen before, or None to go the long way.

    Serving projects a row at a time, where finding the way costs more than the product.
    """
    if (known := model.cache.get((type(x), whitening))) is None:
        return None
    spec, steps = known
    shape, (shift, matrix, _) = x.shape, steps[0]
    if len(shape) != 2 or shape[1] != matrix.shape[0] or shape[0] * shape[1] > _SMALL:
        return None
    alike = x.dtype == spec.dtype and x.device == spec.device and not spec.is_sparse(x)
    if not alike or spec.for_products() is not spec:
        return None
    with spec.exact():
        y = x if shift is None else centre(spec, x, Centring(shift))
        for _, matrix, bias in steps:
            y = project(spec, y, matrix, bias)
        return y if math.isfinite(spec.probe(y)) else None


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
