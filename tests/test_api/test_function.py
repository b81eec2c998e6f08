"""`pca()` on stacks, and gradients."""

from functools import partial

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

from anypca import PCA, IncrementalPCA, Projection, pca
from anypca._data import stack as chunks

in_torch = pytest.mark.only("torch")


@pytest.mark.parametrize("shape", [(30, 6), (6, 30), (150, 160)], ids=str)
@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_each_matrix_is_fitted_alone(backend, dtype, shape, whiten):
    x = np.stack([falling(*shape, dtype, seed) * 10.0**seed for seed in range(6)])
    found = pca(backend(x.reshape(2, 3, *shape)), 3, whiten=whiten)
    assert all(backend.holds(y, dtype) and y.shape[:2] == (2, 3) for y in found)
    for index, one in zip(np.ndindex(2, 3), x, strict=True):
        scores, components, variances, ratios, mean = (host(y)[index] for y in found)
        right, tol = reference(one), PROMISE[dtype]
        assert_close_to_scale(scores, right.scores(3, whiten), tol)
        assert_close_to_scale(components, right.components[:3], tol)
        assert_each_close(variances, right.variances[:3], tol)
        assert_each_close(ratios, right.variances[:3] / right.variances.sum(), tol)
        assert_close_to_scale(mean, right.mean, tol)


@pytest.mark.parametrize("largest", [1, 2**23], ids=["one by one", "together"])
def test_zca_of_all_rows_ignores_the_sum_of_weights(backend, monkeypatch, largest):
    monkeypatch.setattr(chunks, "_LARGEST_MATRIX", largest)
    x, new = normal_rows(6, 20).astype(f4), normal_rows(3, 20, 1).astype(f4)
    covariance = np.cov(x.T, fweights=np.full(6, 2))
    values, vectors = np.linalg.eigh(covariance + 0.1 * np.eye(20))
    right = (new - x.mean(axis=0)) @ (vectors / values**0.5) @ vectors.T
    options = {"whiten": "zca", "whiten_eps": 0.1, "sample_weight": np.full((2, 6), 2)}
    frozen = Projection.from_data(backend(np.stack([x, x])), None, **options)
    assert_close_to_scale(frozen.transform(backend(new)), np.stack([right] * 2), 1e-4)


@pytest.mark.parametrize("limit", ["_HOST_CHUNK", "_MOST_MATRICES", "_LARGEST_MATRIX"])
def test_large_stacks_go_in_parts(backend, monkeypatch, limit):
    monkeypatch.setattr(chunks, limit, 1)
    x = np.stack([falling(20, 5, f4, seed) for seed in range(5)])
    assert_close_to_scale(
        pca(backend(x), 2).scores, [reference(one).scores(2) for one in x], 1e-4
    )


def test_one_matrix_takes_any_n_components(backend):
    x = falling(40, 8)
    for asked in (None, 0.8, "kaiser"):
        assert_close_to_scale(
            pca(backend(x), asked).scores, PCA(asked).fit_transform(x), 1e-4
        )


def test_constant_and_low_rank_matrices_whiten_to_zero(backend):
    x = np.stack(
        [np.full((20, 4), 7.0), planted(20, 4, [2, 1]), normal_rows(20, 4)]
    ).astype(f4)
    with pytest.warns(RuntimeWarning, match="whiten to zero"):
        scores = pca(backend(x), 3, whiten=True).scores
    assert_close_to_scale(
        host(scores).std(axis=1, ddof=1), [[0, 0, 0], [1, 1, 0], [1, 1, 1]], 1e-5
    )


INPUTS = {
    "tall": normal_rows(7, 4),
    "wide": normal_rows(4, 7),
    "stack": normal_rows(12, 3).reshape(2, 6, 3),
    "tied zeros": np.c_[normal_rows(9, 3) * [3, 2, 1], np.zeros((9, 2))],
    "tied discarded": planted(8, 5, [3, 2, 1, 1, 1]),
    "low rank and wide": planted(5, 8, [2, 1]),
}


def one_direction(backend):
    """Say whether to check a random direction, and not each entry by a fit of its own.

    A card, real or not, differs from the CPU only in the fit's numbers.
    """
    return "-as-" in backend.name or backend.name.startswith("torch-cuda")


@in_torch
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"whiten": "zca", "center": False}, {"whiten": True, "ddof": 0}],
    ids=str,
)
def test_gradcheck(wide_backend, name, options):
    import torch

    x = wide_backend(INPUTS[name]).requires_grad_()
    check = partial(torch.autograd.gradcheck, fast_mode=one_direction(wide_backend))
    assert check(lambda x: tuple(pca(x, 2, **options))[:4], x)


@in_torch
@pytest.mark.parametrize("name", ["tall", "wide"])
def test_second_derivatives(wide_backend, name):
    import torch

    def results(x):
        return tuple(pca(x, 2, standardize=True, whiten=True))

    x = wide_backend(INPUTS[name]).requires_grad_()
    fast = one_direction(wide_backend)
    assert torch.autograd.gradcheck(results, x, fast_mode=fast)
    assert torch.autograd.gradgradcheck(lambda x: results(x)[:4], x, fast_mode=fast)


@in_torch
def test_gradient_with_tied_zeros_equals_finite_differences(backend):
    rows, way = (
        np.c_[normal_rows(50, 3) * [3, 2, 1], np.zeros((50, 2))],
        normal_rows(50, 5, 1),
    )
    x = backend(rows.astype(f4)).requires_grad_()
    pca(x, 1).components.sum().backward()
    ahead, behind = (reference(rows + h * way).components[0] for h in (1e-6, -1e-6))
    assert_each_close((host(x.grad) * way).sum(), (ahead - behind).sum() / 2e-6, 1e-4)


@in_torch
@pytest.mark.parametrize(
    "rows", [np.ones((6, 4)), planted(6, 4, [1, 1]), normal_rows(3, 4)]
)
def test_gradients_stay_finite_when_kept_values_tie(backend, rows):
    x = backend(rows.astype(f4)).requires_grad_()
    sum(y.square().sum() for y in pca(x, 3, standardize=True)).backward()
    assert x.grad.isfinite().all()


@in_torch
def test_a_fraction_is_differentiable(backend):
    x = backend(planted(20, 4, [3, 2, 0.1]).astype(f4)).requires_grad_()
    found = pca(x, 0.9)
    found.explained_variance.sum().backward()
    assert_close_to_scale(x.grad, 2 * found.scores @ found.components / 19, 1e-5)


@in_torch
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize("offset", [0, 100])
def test_estimators_detach_their_fit(wide_backend, estimator, offset):
    import torch

    x = wide_backend(normal_rows(8, 4) + offset).requires_grad_()
    fitted = estimator(2, whiten=True, standardize=True).fit(
        x, sample_weight=x[:, 0] ** 2
    )
    assert not fitted.components_.requires_grad
    assert torch.autograd.gradcheck(fitted.transform, x)
    assert torch.autograd.gradcheck(fitted.inverse_transform, x[:, :2])
    assert torch.autograd.gradcheck(fitted.score_samples, x)


@in_torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from inside torch
def test_forward_mode(wide_backend):
    import torch

    x = wide_backend(normal_rows(7, 4)).requires_grad_()
    for function in (lambda x: pca(x, 2).scores, PCA(2).fit(x).transform):
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)


@pytest.mark.parametrize("tracked", [False, True])
def test_none_keeps_what_the_matrix_with_most_samples_would(backend, tracked):
    if tracked and backend.library != "torch":
        pytest.skip("this library has no eager gradients")
    x, w = normal_rows(24, 20).reshape(2, 12, 20), np.arange(12) < np.array([[6], [4]])
    stack = backend(x).requires_grad_() if tracked else backend(x)
    found = pca(stack, None, sample_weight=backend(w))
    assert found.components.shape == (2, 6, 20)
    for variances, rows, mask in zip(host(found.explained_variance), x, w, strict=True):
        assert_close_to_scale(variances, reference(rows, mask).variances[:6], 1e-5)


@in_torch
def test_feature_weights_must_be_constants(backend):
    x, weights = backend(falling(20, 3)), backend(np.ones(3)).requires_grad_()
    with pytest.raises(TypeError, match="feature_weight.*constant"):
        pca(x, 2, feature_weight=weights)
    with pytest.raises(ValueError, match="feature_weight has 2 values"):
        pca(x, 2, feature_weight=[1, 2])


def test_many_tiny_matrices_agree_with_one_at_a_time(backend):
    # NumPy takes so many short rows by columns, and settles clear signs apart from ties.
    x = normal_rows(600 * 8, 3).reshape(600, 8, 3) * [3, 2, 1]
    x[::7, 4:] = x[::7, :4, [1, 0, 2]]
    found = pca(backend(x.astype(np.float32)), 3)
    for index in (*range(0, 600, 35), *range(1, 600, 97)):
        alone = pca(x[index].astype(np.float32), 3)
        assert_close_to_scale(host(found.components)[index], alone.components, 1e-4)
        assert_close_to_scale(host(found.scores)[index], alone.scores, 1e-4)


@in_torch
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"whiten": "zca", "standardize": True, "feature_weight": [1, 2, 0, 3]},
        {"whiten": True, "center": False},
    ],
    ids=["plain", "zca", "uncentred"],
)
def test_fit_transform_has_the_gradient_of_its_fit(wide_backend, estimator, options):
    import torch

    def scores(x, w):
        return estimator(2, feature_axis=1, **options).fit_transform(x, sample_weight=w)

    x = wide_backend(normal_rows(8, 4).reshape(2, 4, 4)).requires_grad_()
    w = wide_backend(np.arange(1.0, 9).reshape(2, 4)).requires_grad_()
    assert torch.autograd.gradcheck(scores, (x, w), fast_mode=True)
    assert torch.autograd.gradgradcheck(scores, (x, w), fast_mode=True)


@pytest.mark.only("torch-cpu")
def test_fit_transform_of_other_forms_has_that_gradient(backend):
    import torch

    x, rows = backend(normal_rows(6, 4)).requires_grad_(), backend(normal_rows(6, 4, 1))
    for scores in (
        PCA(1).fit_transform,
        PCA(1, missing="em").fit_transform,
        IncrementalPCA(2, half_life=3).fit_transform,
        lambda x: PCA(1).fit_transform(torch.complex(x[:, :2], x[:, 2:])),
        lambda x: tuple(PCA(2, feature_axis=-1).fit_transform([x[:2], x[2:]])),
        lambda x: PCA(2, feature_axis=(1, 2)).fit_transform(x.reshape(6, 2, 2)),
        lambda w: PCA(2).fit_transform(rows, sample_weight=w[:, 0] ** 2 + 1),
    ):
        assert torch.autograd.gradcheck(scores, x)
    fitted = PCA(2)
    fitted.fit_transform(x)
    assert not fitted.transform(x.detach()).requires_grad


@pytest.mark.only("jax")
def test_fit_transform_under_jax_grad(backend):
    import jax

    x, probe = backend(falling(20, 4)), normal_rows(20, 2).astype(f4)
    found = jax.grad(lambda x: (PCA(2).fit_transform(x) * probe).sum())(x)
    right = jax.grad(lambda x: (pca(x, 2).scores * probe).sum())(x)
    assert_close_to_scale(found, right, 1e-4)


class Logged(PCA):
    def fit(self, X, y=None):
        return super().fit(X.exp())


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (PCA(1, missing="em"), "missing values"),
        (IncrementalPCA(1, sketch_size=2), "a sketch"),
        (Logged(1), "a subclass"),
    ],
    ids=["em", "sketch", "subclass"],
)
def test_a_fit_without_a_derivative_refuses_the_backward_pass(
    backend, estimator, cause
):
    rows = falling(30, 5, float)
    rows[0, 0] = np.nan if cause == "missing values" else 1
    scores = estimator.fit_transform(x := backend(rows).requires_grad_())
    assert_close_to_scale(scores, estimator.transform(x.detach()), 1e-10)
    with pytest.raises(ValueError, match=rf"{cause}.*fit\(X\).transform\(X\)"):
        scores.sum().backward()


@pytest.mark.only("torch-cpu")
def test_a_gradient_costs_nothing_until_it_is_asked_for(backend):
    import torch

    def products(x):
        with torch.profiler.profile() as profile:
            found = pca(x, 2, whiten="zca")
        return found, [e.name for e in profile.events() if "mm" in e.name]

    x = backend(falling(200, 8))
    (plain, needed), (tracked, made) = products(x), products(x.clone().requires_grad_())
    assert made == needed
    assert all(
        y.requires_grad and y.equal(z) for y, z in zip(tracked, plain, strict=True)
    )


@pytest.mark.only("torch-cpu")
def test_a_result_may_be_changed_before_the_backward_pass(backend):
    x, y = (backend(normal_rows(9, 4)).requires_grad_() for _ in "xy")
    pca(x, 2).components.mul_(2).sum().backward()
    pca(y, 2).components.sum().backward()
    assert_close_to_scale(x.grad, 2 * y.grad, 1e-12)


def slope(function, *arrays):
    import torch

    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    return torch.autograd.grad(function(*inputs), inputs)


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize(
    ("unit", "mean", "weight", "options"),
    [
        (1, 30, None, {"center": False, "standardize": True}),
        (1, 1e4, None, {"center": False, "standardize": True}),
        (1e-18, 0, None, {}),
        (1e-25, 0, None, {"standardize": True}),
        (1e15, 0, 1.0, {}),
        (1, 0, 1e-50, {"ddof": 0}),
        (1, 0, 1e37, {"ddof": 0}),
    ],
    ids=str,
)
def test_float32_gradients_equal_those_of_float64(backend, unit, mean, weight, options):
    x = ((normal_rows(40, 6) + mean) * unit).astype(f4)
    weights = () if weight is None else (weight * np.linspace(1, 2, 40),)

    def second(x, w=None):
        return pca(x, 3, sample_weight=w, **options).explained_variance[1]

    found, right = slope(second, x, *weights), slope(second, x.astype(float), *weights)
    for ours, theirs in zip(found, right, strict=True):
        assert_close_to_scale(ours, theirs, 1e-4)


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_a_feature_of_no_weight_adds_nothing_to_gradients(backend, whiten):
    import torch

    def both(x):
        frozen = Projection.from_data(
            x, 3, whiten=whiten, feature_weight=[1, 0, 1, 1, 1]
        )
        return frozen.residual(x), frozen.inverse_transform(frozen.transform(x))

    assert torch.autograd.gradcheck(both, backend(normal_rows(9, 5)).requires_grad_())


@pytest.mark.only("torch-cpu")
def test_inference_mode_loses_no_gradient(backend):
    import torch

    rows, weights = normal_rows(9, 4), np.linspace(1, 2, 9)
    with torch.inference_mode():
        w = torch.tensor(weights)
    x = backend(rows).requires_grad_()
    loss = pca(x, 2, sample_weight=w).components.sum()
    with torch.inference_mode():
        loss.backward()
    (right,) = slope(lambda x: pca(x, 2, sample_weight=weights).components.sum(), rows)
    assert_close_to_scale(x.grad, right, 1e-12)
