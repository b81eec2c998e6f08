"""The statistics of `anypca.stats` that describe a whole spectrum, or compare two fits."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .._backends import HOST, Array, is_complex, spec_of
from .._backends.tracing import outside_trace
from .._core import comparing
from .._core.accuracy import PROMISES
from .._core.eigen import safe_divisor
from .._errors import needs_real, needs_single
from .._interop import labelled
from .._io.labels import from_text
from .._labels import Labels
from .._model.axes import Axes
from .._model.model import Model
from .estimator import Estimator, checked_model
from .incremental import IncrementalPCA, StreamMoments
from .projection import Projection, feature_labels, opened


def effective_rank(fitted: Estimator) -> float | Any:
    """Return how many directions the data spreads over, as a number that varies smoothly.

    It is the exponential of the entropy of the singular values, each taken as a share of
    their sum (Roy and Vetterli, 2007).

    Parameters
    ----------
    fitted : PCA or IncrementalPCA
        A fit of all components, or an exact stream with any `n_components`.

    Returns
    -------
    float, or for a stack a NumPy array of its shape
        From 1 to the rank. It is 0 for constant data.

    Raises
    ------
    ValueError
        If the fit has discarded some variance, or is a sketch. Also if a stream was
        multiplied in float32, which served its `n_components`, and has many variances
        that are as small as the rounding error of that.

    Examples
    --------
    >>> from anypca import PCA, stats
    >>> square = [[0, 0, 1], [2, 0, 1], [0, 2, 1], [2, 2, 1]]
    >>> round(stats.effective_rank(PCA().fit(square)), 6)
    2.0
    """
    model = _whole(fitted, "effective_rank")
    np, spectrum = HOST.xp, model.spectrum
    is_real = spectrum.variances > spectrum.noise_floor
    roots = model.per_pair(np.sqrt(spectrum.variances * is_real))
    shares = roots / safe_divisor(HOST, HOST.row_sum(roots))
    entropy = -(shares * np.log(safe_divisor(HOST, shares))).sum(axis=-1)
    rank = np.exp(entropy) * is_real.any(axis=-1)
    return rank if model.stack else float(rank)


def principal_angles(a: Estimator | Projection, b: Estimator | Projection) -> Array:
    """Return the angles between the subspaces that two fits' components span.

    Unlike a comparison of single components, they do not depend on signs, on order, or on
    how tied components are turned. The components are compared as they are, after any
    scaling of the features.

    Parameters
    ----------
    a : PCA, IncrementalPCA or Projection
        A fit, or a stack of them.
    b : PCA, IncrementalPCA or Projection
        A fit of the same features. If both are stacks, they have the same shape.

    Returns
    -------
    array of shape (..., the smaller n_components)
        The angles in radians, from the smallest up, in the library and the type of `a`.

    Raises
    ------
    ValueError
        If the fits have other features, only one is complex, or the fits of a stack have
        different numbers of components.

    Examples
    --------
    >>> from anypca import PCA, stats
    >>> level, diagonal = PCA(1).fit([[0, 0], [1, 0]]), PCA(1).fit([[0, 0], [1, 1]])
    >>> stats.principal_angles(level, diagonal).round(4).tolist()
    [0.7854]
    """
    (ours, labels), (theirs, other_labels) = _axes_of(a), _axes_of(b)
    _check_comparable(ours.n_features, theirs.n_features)
    if ours.is_complex != theirs.is_complex:
        raise ValueError(
            "One fit is complex and the other is real. Fit both to one kind."
        )
    if ours.stack and theirs.stack and ours.stack != theirs.stack:
        raise ValueError(f"The stacks have the shapes {ours.stack} and {theirs.stack}.")
    if not (ours.is_kept.all() and theirs.is_kept.all()):
        raise needs_single("With different numbers of components, principal_angles")
    spec, float64 = ours.spec, ours.spec.factorization
    with spec.exact():
        x, y = (
            float64.copy(each.spec.detach(each.components)) for each in (ours, theirs)
        )
        y = float64.as_complex(y) if ours.is_complex else y
        y = labelled.in_order(y, other_labels, labels, "b")
        y = float64.as_real(y) if ours.is_complex else y
        # In real form, each angle of complex subspaces appears twice.
        return spec.copy(comparing.angles_between(float64, x, y)[..., :: ours.parts])


def frechet_distance(
    a: Estimator | StreamMoments[Any], b: Estimator | StreamMoments[Any]
) -> float:
    """Return the squared Fréchet distance between the Gaussians of two sets of samples.

    On the features of an Inception network, this is the FID. It uses each set's own mean
    and covariance, in the units of the data, and not those of a model with fewer
    components.

    Parameters
    ----------
    a : IncrementalPCA, its moments(), or PCA
        An exact stream with any `n_components`, or a `PCA` that has kept all components.
    b : IncrementalPCA, its moments(), or PCA
        The other set, with the same features.

    Returns
    -------
    float
        The squared distance between the means, plus the trace of A + B - 2 (AB)^½ for the
        covariances A and B.

    Raises
    ------
    ValueError
        If the features differ, or a fit has lost part of its covariance, has
        `center=False`, is complex or is a stack.

    Examples
    --------
    >>> from anypca import IncrementalPCA, stats
    >>> real = IncrementalPCA().partial_fit([[0, 0], [2, 0]])
    >>> made = IncrementalPCA().partial_fit([[0, 3], [2, 3]])
    >>> round(stats.frechet_distance(real, made), 6)
    9.0
    """
    ours, theirs = _gaussian(a), _gaussian(b)
    _check_comparable(ours.mean.shape[-1], theirs.mean.shape[-1])
    float64 = spec_of(ours.mean).factorization
    with float64.exact():
        xp, root = float64.xp, ours.root
        both = (float64.asarray(x) for x in (theirs.mean, theirs.root))
        mean, other = (
            labelled.in_order(x, theirs.labels, ours.labels, "b") for x in both
        )
        spread = float(xp.sum(root * root) + xp.sum(other * other))
        apart = float(xp.sum((ours.mean - mean) ** 2))
        if not (unit := math.sqrt(spread)):
            return apart
        tolerance = PROMISES[min(ours.bits, theirs.bits)].tolerance
        shape = comparing.between_roots(float64, root / unit, other / unit, tolerance)
        return apart + spread * shape


def _whole(fitted: Estimator, what: str) -> Model:
    """Return the model of all components."""
    if isinstance(fitted, IncrementalPCA) and not fitted._fitted().is_final:
        stream = fitted._settled()
        options = replace(fitted._options(), n_components=None, max_components=None)
        stream.check_solvable(options, faded=bool(fitted.half_life))
        with outside_trace(), stream.output.exact():
            return stream.spectrum(options)
    model = checked_model(fitted, None)
    if HOST.xp.any(model.discarded.variance > 0):
        raise ValueError(
            f"{what} needs the whole spectrum, but this fit has discarded some variance. "
            "Fit all components, or use an IncrementalPCA."
        )
    return model


def _axes_of(fitted: Estimator | Projection) -> tuple[Axes, Labels | None]:
    if isinstance(fitted, Projection):
        return opened(fitted)[0], feature_labels(fitted)
    return checked_model(fitted, None), fitted._labels


@dataclass(frozen=True, kw_only=True)
class _Gaussian:
    mean: Array  # in float64, as the root is
    root: Array  # R, such that RᵀR is the covariance
    labels: Labels | None
    bits: int  # of the data


def _gaussian(fitted: Any) -> _Gaussian:
    what = "frechet_distance"
    if isinstance(fitted, IncrementalPCA) and not fitted._fitted().is_final:
        fitted = fitted.moments()
    if not getattr(fitted, "_is_centred", getattr(fitted, "center", True)):
        raise ValueError(
            f"{what} needs the mean, which center=False leaves in. Unset it."
        )
    if isinstance(fitted, StreamMoments):
        labels = None if fitted._labels is None else from_text(fitted._labels)
        bits = fitted._bits
        if is_complex(fitted.mean):
            raise needs_real(what)
        if fitted.mean.ndim > 1:
            raise needs_single(what)
        with (float64 := spec_of(fitted.mean).home.factorization).exact():
            mean, matrix = (
                float64.asarray(fitted.mean),
                float64.asarray(fitted.covariance),
            )
            root = comparing.root_of(float64, matrix, bits)
            return _Gaussian(mean=mean, root=root, labels=labels, bits=bits)
    checked_model(fitted, what)
    if (model := _whole(fitted, what)).n_dropped:
        raise ValueError(f"{what} needs every feature, but this fit has left some out.")
    with (float64 := model.spec.home.factorization).exact():
        root = float64.asarray(model.variances)[:, None] ** 0.5 * float64.asarray(
            model.components
        )
        return _Gaussian(
            mean=float64.asarray(model.mean) + float64.asarray(model.mean_lo),
            root=root if model.scale is None else root * float64.asarray(model.scale),
            labels=fitted._labels,
            bits=model.spec.bits,
        )


def _check_comparable(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise ValueError(
            f"The fits have {ours} and {theirs} features. Fit both to the same features."
        )
