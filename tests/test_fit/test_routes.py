"""Awkward inputs, sent through every route to a fit, give one answer."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host
from sliced import Sliced
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA, Projection, pca

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@dataclass(frozen=True, kw_only=True)
class Case:
    x: np.ndarray
    k: int | None
    weights: np.ndarray | None = None
    options: dict = field(default_factory=dict)


X = falling(40, 6, float)
# Of integers, so that no type adds a rounding error of full rank.
RANK_TWO = np.round(4 * X[:, :2]) @ np.round(3 * normal_rows(2, 6))
ZCA = {"whiten": "zca", "whiten_eps": 0.01}
HALF_MASKED = np.repeat([1.0, 0.0], 6)
CASES = {
    "plain": Case(x=X, k=3),
    "float32 with a large mean": Case(x=(X + 1e3).astype(f4), k=3),
    "null components": Case(x=RANK_TWO, k=4, options={"whiten": True}),
    "null components in float32": Case(
        x=RANK_TWO.astype(f4), k=4, options={"whiten": True}
    ),
    "a constant column": Case(
        x=np.c_[X, np.full(40, 7.0)], k=4, options={"standardize": True}
    ),
    "a column that varies only by rounding": Case(
        x=np.c_[X, 1e8 + np.spacing(1e8) * (np.arange(40) % 2)],
        k=4,
        options={"standardize": True},
    ),
    "a constant column, not centred": Case(
        x=np.c_[X, np.full(40, 7.0)],
        k=4,
        options={"standardize": True, "center": False},
    ),
    "mirrored rows, whose largest entries tie": Case(x=np.r_[X, X[:, ::-1]], k=6),
    "weights that repeat and mask rows": Case(x=X, k=3, weights=np.arange(40.0) % 3),
    "feature weights with a zero": Case(
        x=X, k=None, options={"feature_weight": [4, 0, 1, 0.25, 9, 1]}
    ),
    "feature weights after standardising": Case(
        x=X * np.geomspace(1, 1e6, 6),
        k=3,
        options={"feature_weight": [4, 0, 1, 0.25, 9, 1], "standardize": True},
    ),
    "tiny units, standardised": Case(x=X * 1e-160, k=3, options={"standardize": True}),
    "huge units, standardised": Case(x=X * 1e200, k=3, options={"standardize": True}),
    "wide ZCA of all rows": Case(x=normal_rows(6, 20), k=None, options=ZCA),
    "wide ZCA of all rows that a mask leaves": Case(
        x=normal_rows(12, 20), k=6, weights=HALF_MASKED, options=ZCA
    ),
    "wide ZCA of rows that count twice": Case(
        x=normal_rows(6, 20), k=6, weights=np.full(6, 2.0), options=ZCA
    ),
}


def estimator(case, kind=PCA, **more):
    return kind(case.k, **case.options, **more)


def fitted_to(x, case, **more):
    return estimator(case, **more).fit(x, sample_weight=case.weights).to_projection()


def fed(case, rows, **more):
    weights = None if case.weights is None else case.weights[rows]
    stream = estimator(case, IncrementalPCA, **more)
    return stream.partial_fit(case.x[rows], sample_weight=weights)


def by_merging(case, **more):
    halves = fed(case, slice(0, 5), **more), fed(case, slice(5, None), **more)
    return halves[0].merge(halves[1]).to_projection()


def by_dask(case):
    da = pytest.importorskip("dask.array")
    return fitted_to(da.from_array(case.x, (5, -1)), case)


def by_covariance(case):
    x, w = case.x.astype(float), case.weights
    matrix = np.cov((x - x[0]).T, fweights=w).astype(case.x.dtype)
    n, mean = len(x) if w is None else w.sum(), np.average(x - x[0], 0, w) + x[0]
    return estimator(case).fit_covariance(matrix, n, mean).to_projection()


def by_function(case, x, weights):
    return Projection.from_data(x, case.k, sample_weight=weights, **case.options)


def in_a_stack(case):
    weights = None if case.weights is None else np.stack([case.weights] * 2)
    return by_function(case, np.stack([case.x] * 2), weights)


def with_gradients(case):
    x = pytest.importorskip("torch").tensor(case.x, requires_grad=True)
    return by_function(case, x, case.weights)


def under_a_tracer(case):
    torch = pytest.importorskip("torch")
    needs_torch("2.9")
    fit = torch.vmap(lambda x: by_function(case, x, case.weights))
    return fit(torch.tensor(case.x[None]))


def under_jit(case):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(case.x.dtype == float):
        frozen = jax.jit(lambda x: by_function(case, x, case.weights))(case.x)
        return frozen.to(case.x)


def asked_for_later(case):
    stream = fed(replace(case, k=1), slice(None), compute_dtype="float64")
    return stream.set_params(n_components=case.k).to_projection()


ROUTES = {
    "gram": lambda case: fitted_to(case.x, case, svd_solver="gram"),
    "krylov": lambda case: fitted_to(case.x, case, svd_solver="krylov"),
    "full": lambda case: fitted_to(case.x, case, svd_solver="full"),
    "file": lambda case: fitted_to(Sliced(case.x, 5), case),
    "dask": by_dask,
    "stream": lambda case: fed(case, slice(None)).to_projection(),
    "merge": by_merging,
    "sketch": lambda case: by_merging(case, sketch_size=max(20, case.x.shape[1])),
    "covariance": by_covariance,
    "function": lambda case: by_function(case, case.x, case.weights),
    "stack": in_a_stack,
    "gradients": with_gradients,
    "tracer": under_a_tracer,
    "jit": under_jit,
    "later": asked_for_later,
}
# These keep a covariance in the data's own units, where such squares do not fit.
IN_OWN_UNITS = "stream", "merge", "sketch", "covariance", "later"


def first_of_stack(y, ndim):
    return host(y)[0] if y.ndim > ndim else host(y)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CASES)
def test_every_route_gives_one_answer(name, route, monkeypatch):
    monkeypatch.setattr("anypca._interop.stores.PIECE_BYTES", 1)
    case = CASES[name]
    if "units" in name and route in IN_OWN_UNITS:
        refusal = pytest.raises(ValueError, match="do not fit|must be finite|definite")
        with np.errstate(all="ignore"), refusal:
            ROUTES[route](case)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        right, found = fitted_to(case.x, case), ROUTES[route](case)
    silent = [each for each in caught if "whiten to zero" in str(each.message)]
    assert len(silent) == ("null" in name) * (1 + (route not in ("tracer", "jit")))

    tol, new = PROMISE[case.x.dtype.type], case.x + case.x[::-1] - np.roll(case.x, 1, 1)
    new = np.where(np.ptp(case.x, axis=0) > 1e-9 * abs(case.x[0]), new, case.x)
    for attribute in ("components", "explained_variance", "explained_variance_ratio"):
        expected = getattr(right, attribute)
        ours = first_of_stack(getattr(found, attribute), expected.ndim)
        assert_close_to_scale(ours, expected, tol)
    assert_close_to_scale(first_of_stack(found.mean, 1), right.mean, tol)
    assert_close_to_scale(
        first_of_stack(found.transform(new), 2), right.transform(new), tol
    )


NEAR, HUGE_ROW = normal_rows(300, 2), normal_rows(2000, 64)
HUGE_ROW[7] *= 3e4
STEEP = {
    "near copies": Case(x=NEAR @ [[1, 1], [0, 2.2e-7]], k=2),
    "a steep spectrum": Case(x=planted(300, 8, np.geomspace(1, 1.1e-7, 8)), k=8),
    "a steep spectrum in float32": Case(
        x=planted(300, 8, np.geomspace(1, 10**-3.9, 8)).astype(f4), k=8
    ),
    "one huge row": Case(x=HUGE_ROW.astype(f4), k=64),
}


# A covariance that the user has computed has lost these digits already.
@pytest.mark.parametrize("route", [name for name in ROUTES if name != "covariance"])
@pytest.mark.parametrize("name", STEEP)
def test_every_route_keeps_the_smallest_variances(name, route):
    case = STEEP[name]
    found = first_of_stack(ROUTES[route](case).explained_variance, 1)
    assert_each_close(found, reference(case.x).variances, PROMISE[case.x.dtype.type])


@pytest.mark.parametrize("name", [name for name in CASES if "units" not in name])
@pytest.mark.filterwarnings("ignore:.*whiten to zero")
def test_every_route_gives_one_gradient(name):
    torch, case = pytest.importorskip("torch"), CASES[name]
    needs_torch("2.9")
    x, weights = torch.tensor(case.x, requires_grad=True), case.weights

    def by_pca(x):
        return pca(x, case.k, sample_weight=weights, **case.options).scores

    def loss(scores):
        return (scores * torch.tensor(normal_rows(*scores.shape, 5))).sum()

    right = torch.func.grad(lambda x: loss(by_pca(x)))(x)
    for scores in (
        by_pca(x),
        by_function(case, x, weights).transform(x),
        estimator(case).fit_transform(x, sample_weight=weights),
        estimator(case, IncrementalPCA).fit_transform(x, sample_weight=weights),
    ):
        (found,) = torch.autograd.grad(loss(scores), x)
        assert_close_to_scale(found, right, PROMISE[case.x.dtype.type])


@pytest.mark.filterwarnings("ignore:.*whiten to zero")
@pytest.mark.parametrize("name", [name for name in CASES if "units" not in name])
def test_that_answer_is_right(name):
    case = CASES[name]
    options = {n: v for n, v in case.options.items() if n in ("center", "standardize")}
    right = reference(case.x, case.weights, **options)
    if roots := case.options.get("feature_weight"):
        right = reference(right.z * np.sqrt(roots))
    found = fitted_to(case.x, case).explained_variance
    assert_close_to_scale(
        found, right.variances[: len(found)], PROMISE[case.x.dtype.type]
    )


@pytest.mark.parametrize(
    "name", [name for name in CASES if "constant" in name or "feature weights" in name]
)
def test_one_missing_value_leaves_columns_scaled_alike(name):
    case = replace(CASES[name], k=2)
    holed = case.x.copy()
    holed[3, 0] = np.nan
    found, right = estimator(case, missing="em").fit(holed), estimator(case).fit(case.x)
    assert found.solver_ == "em"
    assert_close_to_scale(found.components_, right.components_, 0.1)
    assert_close_to_scale(found.mean_, right.mean_, 0.1)
    if right.scale_ is not None:
        np.testing.assert_allclose(found.scale_, right.scale_, rtol=0.1)


@pytest.mark.parametrize(
    "name", ["plain", "null components", "mirrored rows, whose largest entries tie"]
)
@pytest.mark.parametrize("whiten", [True, "zca"])
def test_the_whitening_layer_agrees(name, whiten):
    torch = pytest.importorskip("torch")
    from anypca.torch import BatchWhitening

    case, options = CASES[name], {"whiten": whiten, "whiten_eps": 0.1}
    layer = BatchWhitening(6, case.k, momentum=None, dtype=torch.float64, **options)
    layer(torch.tensor(case.x))
    new = normal_rows(5, 6, 9)
    if name == "null components" and whiten == "zca":  # it keeps only some, and any do
        new = case.x[:5]
    right = PCA(case.k, ddof=0, **options).fit(case.x).transform(new)
    assert_close_to_scale(layer.eval()(torch.tensor(new)), right, 1e-8)
