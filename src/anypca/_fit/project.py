"""From rows to scores and back: one path for the estimators, `pca` and the layer."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from .._backends import Array, ArraySpec, type_name
from .._backends.tracing import outside_trace
from .._core import affine
from .._core.affine import Affine, Direction
from .._core.model import HostSpectrum, Model
from .._data import DataMatrix
from .._errors import out_of_range, warn
from .._options import Whitening
from .move import host_spectrum

# Up to this many entries, a matrix needs neither blocks nor threads.
_SMALL = 2**18
State = TypeVar("State")


@dataclass(frozen=True, kw_only=True)
class _Shortcut:
    """The cached maps to scores, for small matrices of one array class."""

    spec: ArraySpec
    steps: list[Affine]


def count_silent(spectrum: HostSpectrum, whitening: Whitening, model: Model) -> int:
    """Return how many components whiten to zero; for a stack, the largest such number.

    With as many components as samples, centring leaves the last one no variance. That says
    nothing about the data, so the result is 0 if it is the only one.
    """
    if not (whitening.kind and whitening.power):
        return 0
    silent = spectrum.variances + whitening.eps <= spectrum.noise_floor
    count = int(silent.sum(axis=-1).max())
    keeps_all = silent.shape[-1] // model.parts + 1 > model.weight
    return 0 if keeps_all and count <= model.parts else count


def warn_of_silence(silent: int, k: int) -> None:
    if silent:
        warn(
            f"{silent} of {k} components have no variance beyond rounding noise, so "
            "their scores whiten to zero. Set whiten_eps to whiten them too, or lower "
            "n_components to leave them out."
        )


def check_whitening(model: Model, whitening: Whitening) -> None:
    """Warn, once for each setting, if some components whiten to zero."""
    if whitening.kind and whitening not in model.cache:
        silent = count_silent(host_spectrum(model), whitening, model)
        warn_of_silence(silent // model.parts, model.n_components)
        model.cache[whitening] = True


def steps_of(
    model: Model, whitening: Whitening, direction: Direction, spec: ArraySpec
) -> list[Affine]:
    """Return the affine maps for data in `spec`, still in the model's float64."""
    float64 = model.spec.factorization
    steps = affine.maps(float64, model.axes, whitening, direction, spec.bits)
    if direction == "forward" and affine.mean_is_small(float64, model, steps[0].matrix):
        return affine.forward(float64, model.axes, whitening, None)
    return steps


def cached(
    model: Model, spec: ArraySpec, key: object, make: Callable[[], State]
) -> State:
    """Return `make()`, cached for `key` and `spec`, so that it is moved only once."""
    if (found := model.cache.get((key, spec))) is None:
        own = nullcontext() if model.spec.single is spec.single else model.spec.exact()
        with outside_trace(), own:
            found = model.cache[key, spec] = make()
    return cast(State, found)


def transform(
    model: Model, whitening: Whitening, direction: Direction, data: DataMatrix
) -> Array:
    """Return the scores of rows, the rows of scores, or the residuals of rows."""
    small = math.prod(data.shape) <= _SMALL and not data.is_sparse
    steps = _maps(model, whitening, direction, data.spec, small)
    scores = checked(data, data.project(steps))
    warned = whitening in model.cache or not whitening.kind
    plain = data.is_plain() and not model.is_complex
    if small and warned and direction == "forward" and plain:
        model.cache[type(data.x), whitening] = _Shortcut(spec=data.spec, steps=steps)
    return scores


def transform_small(model: Model, whitening: Whitening, x: Any) -> Array | None:
    """Return the scores of a small, plain matrix, or None for any other input.

    A server may project one row at a time. Working out what kind of input it is would then
    cost more than the product.
    """
    key = type(x), whitening
    if isinstance(known := model.cache.get(key), _Shortcut):
        spec, steps = known.spec, known.steps
    elif (
        type(x) is type(model.components)
        and model.spec.mutable
        and not model.is_complex
    ):
        spec, steps = model.spec, None
    else:
        return None
    shape: Any = () if getattr(x, "is_nested", False) else x.shape
    if len(shape) != 2 or shape[1] != model.d or shape[0] * shape[1] > _SMALL:
        return None
    alike = x.dtype == spec.dtype and x.device == spec.device and not spec.is_sparse(x)
    if not alike or spec.for_products() is not spec:
        return None
    with spec.exact(host=steps is None):
        if steps is None:
            check_whitening(model, whitening)
            steps = _maps(model, whitening, "forward", spec, True)
            model.cache[key] = _Shortcut(spec=spec, steps=steps)
        y = affine.apply(spec, steps, x)
        return y if spec.is_traced(y) or math.isfinite(spec.probe(y)) else None


def _maps(
    model: Model,
    whitening: Whitening,
    direction: Direction,
    spec: ArraySpec,
    small: bool,
) -> list[Affine]:
    float64 = model.spec.factorization
    # On the host, centring a few rows is quicker than finding out whether they need it.
    centred = small and spec.hardware.on_host

    def make() -> list[Affine]:
        if centred:
            steps = affine.maps(float64, model.axes, whitening, direction, spec.bits)
        else:
            steps = steps_of(model, whitening, direction, spec)
        if len(steps) > 1 and 2 * model.k >= model.d and model.variances.ndim == 1:
            # With fewer components, two maps are cheaper than one.
            steps = [affine.fold(float64, steps)]
        return [step.converted(spec.copy) for step in steps]

    return cached(model, spec, (whitening, direction, centred), make)


def checked(data: DataMatrix, y: Array) -> Array:
    """Check that the results are finite, and give them the input's sample axes."""
    spec, xp = data.spec, data.spec.xp
    # NaN and infinity in the input reach the result, which is cheaper to search.
    doubtful = not spec.is_traced(y) and not math.isfinite(spec.probe(y))
    if doubtful and not xp.all(xp.isfinite(y)):
        raise data.first_bad_value() or out_of_range("The results", type_name(y))
    if len(data.shape) == 2 or data.batch:
        return y
    return xp.reshape(y, (*data.shape[:-1], *y.shape[1:]))
