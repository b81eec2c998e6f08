"""`pca` and `Projection` under every tracer, and their derivatives."""

import io
import traceback
from functools import partial

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    f4,
    f8,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA, Projection, pca

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.only("torch-cpu", "torch-cuda", "jax", "jax-portable"),
]
in_jax = pytest.mark.only("jax", "jax-portable")
in_torch = pytest.mark.only("torch-cpu", "torch-cuda")
TIED = np.r_[np.eye(3), -np.eye(3)]


@pytest.fixture(autouse=True)
def a_torch_that_can_trace(request):
    if "torch" in request.node.name:
        needs_torch("2.9")


def tracers(backend):
    """Return ways to run a function of stacks without its values."""
    library = pytest.importorskip(backend.library)
    if backend.library == "jax":
        return [lambda f: library.jit(library.vmap(f))]
    return [library.vmap, partial(library.compile, fullgraph=True, backend="aot_eager")]


@pytest.mark.parametrize("shape", [(30, 6), (6, 30)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"whiten": True}, {"whiten": "zca", "standardize": True, "center": False}],
    ids=["plain", "scaled"],
)
def test_results_with_masks(backend, dtype, shape, options, request):
    x = np.stack([falling(*shape, dtype, seed) * 10.0**seed for seed in range(3)])
    w = np.random.default_rng(0).integers(1, 4, x.shape[:2]) * (
        np.arange(shape[0]) != 2
    )
    fit = {name: value for name, value in options.items() if name != "whiten"}

    def results(x, w):
        frozen = Projection.from_data(x, 3, sample_weight=w, **options)
        return *pca(x, 3, sample_weight=w, **options), frozen.transform(x)

    # Compiling takes seconds, so all eight crossings are left to the stress session.
    compiles = request.config.option.scale > 1 or (dtype is f4) == (shape[0] == 30)
    for traced in tracers(backend)[: 1 + compiles]:
        found = traced(results)(backend(x), backend(w))
        assert all(backend.holds(y, dtype) for y in found)
        for i, tol in enumerate([PROMISE[dtype]] * 3):
            scores, v, variances, ratios, mean, again = (host(y)[i] for y in found)
            right = reference(x[i], w[i], **fit)
            assert_close_to_scale(scores, right.scores(3, options["whiten"]), tol)
            assert_close_to_scale(again, scores, tol)
            assert_close_to_scale(v, right.components[:3], tol)
            assert_each_close(variances, right.variances[:3], tol)
            assert_each_close(ratios, right.variances[:3] / right.variances.sum(), tol)
            assert_close_to_scale(mean, right.mean, tol)


@pytest.mark.parametrize("shape", [(200, 8), (9, 200)], ids=str)
def test_small_variances_beside_a_large_mean(backend, dtype, shape):
    reach = 1e-7 if dtype is f8 else 1e-4
    x = (planted(*shape, np.geomspace(1, 1.1 * reach, 8)) + 30).astype(dtype)
    found = tracers(backend)[0](lambda x: pca(x, 8))(backend(x[None]))
    assert_each_close(
        found.explained_variance[0], reference(x).variances[:8], PROMISE[dtype]
    )


def test_nan_for_just_the_matrices_that_are_refused(backend):
    x, w = np.stack([normal_rows(12, 4)] * 11).astype(f4), np.ones((11, 12), f4)
    x[1, 3, 2], x[2, 0, 0], x[3], x[4] = np.nan, np.inf, x[3] * 1e30, x[4] * 1e-30
    w[5, 1], w[6], w[7, 2], w[8] = -1, 0, np.nan, 0.05
    x[9], x[10] = 7, x[10] * 1e-15
    refused = []
    for one, weights in zip(x, w, strict=True):
        try:
            refused.append(not pca(backend(one), 3, sample_weight=backend(weights)))
        except ValueError:
            refused.append(True)
    assert refused == [False] + [True] * 8 + [False] * 2
    for traced in tracers(backend):
        found = traced(lambda x, w: pca(x, 3, sample_weight=w))(backend(x), backend(w))
        for y in found:
            flat = host(y).reshape(11, -1)
            assert np.isnan(flat[refused]).all()
            assert np.isfinite(flat[np.logical_not(refused)]).all()
        # Directions of no variance are those of an eager fit too.
        assert_close_to_scale(
            found.components[9], pca(backend(x[9]), 3).components, 1e-5
        )


def test_too_few_rows_are_nan_alone_and_null_in_a_stack(backend):
    x, w = normal_rows(24, 4).reshape(2, 12, 4).astype(f4), np.ones((2, 12), f4)
    w[0, 1:], w[1, 2:] = 0, 0
    x, w = backend(x), backend(w)

    def variances(x, w):
        return pca(x, 3, sample_weight=w).explained_variance

    for traced in tracers(backend)[:1]:  # it maps over the matrices
        assert np.isnan(host(traced(variances)(x, w))).all()
        stacked = traced(variances)(x[None, ...], w[None, ...])
        assert_close_to_scale(stacked[0], variances(x, w), 1e-5)


def zca(x, eps=0.0, power=0.5, k=None, w=None, new=None):
    """Whiten by the textbook formula, which is smooth at ties."""
    values, vectors = np.linalg.eigh(np.cov(x.T, fweights=w))
    values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k]
    z = (x if new is None else new) - np.average(x, axis=0, weights=w)
    return z @ (vectors * (values + eps) ** -power) @ vectors.T


MASK = np.array([1, 0, 2, 1, 1, 0, 1])
ZCA = {"whiten": "zca"}
SMOOTH = {
    "ties": (TIED, lambda x, w: pca(x, 3, **ZCA).scores, zca),
    "near ties": (
        TIED + 1e-7 * normal_rows(6, 3),
        lambda x, w: pca(x, 3, **ZCA).scores,
        zca,
    ),
    "kept ties, any power": (
        planted(7, 5, [2, 2, 2, 1, 1]),
        lambda x, w: pca(x, 3, whiten_eps=0.1, whiten_power=0.3, **ZCA).scores,
        partial(zca, eps=0.1, power=0.3, k=3),
    ),
    "wide, new rows": (
        normal_rows(4, 7),
        lambda x, w: Projection.from_data(x, None, whiten_eps=0.1, **ZCA).transform(
            x[:, ::2].sum(1)[:, None] * x + x**2
        ),
        lambda x: zca(x, 0.1, new=x[:, ::2].sum(1)[:, None] * x + x**2),
    ),
    "wide, of low rank, new rows": (
        planted(6, 9, [2, 1]),
        lambda x, w: Projection.from_data(x, None, whiten_eps=0.1, **ZCA).transform(
            x**2 + 1
        ),
        lambda x: zca(x, 0.1, new=x**2 + 1),
    ),
    "feature weights": (
        normal_rows(7, 4),
        lambda x, w: pca(x, 2, standardize=True, feature_weight=[4, 0, 1, 9]).scores,
        lambda x: reference(reference(x, standardize=True).z * [2, 0, 1, 3]).scores(2),
    ),
    "wide, masked": (
        normal_rows(7, 9),
        lambda x, w: pca(x, 2, standardize=True, sample_weight=w).scores,
        lambda x: reference(x, MASK, standardize=True).scores(2),
    ),
    "residual at a tie": (
        planted(7, 4, [2, 2, 1, 0.5]),
        lambda x, w: Projection.from_data(x, 2).residual(x),
        lambda x: x - x.mean(axis=0) - zca(x, power=0, k=2),
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_two_derivatives_equal_finite_differences(backend, name):
    rows, ours, theirs = SMOOTH[name]
    way, h = normal_rows(*rows.shape, 1), 1e-4
    probe = normal_rows(*theirs(rows).shape, 2)
    behind, here, ahead = ((theirs(rows + t * way) * probe).sum() for t in (-h, 0, h))
    right = [(ahead - behind) / (2 * h), (ahead - 2 * here + behind) / h**2]
    x, along, weigh, w = map(backend, (rows, way, probe, MASK))

    def loss(t):
        return (ours(x + t * along, w) * weigh).sum()

    zero, library = backend(np.zeros(())), pytest.importorskip(backend.library)
    if backend.library == "jax":
        found = library.jit(library.value_and_grad(library.grad(loss)))(zero)
        assert_each_close(found, right, 2e-4)
        return
    slope = library.func.grad(loss)
    assert_each_close(
        [host(slope(zero)), host(library.func.jacrev(slope)(zero))], right, 1e-5
    )
    (first,) = library.autograd.grad(
        loss(zero.requires_grad_()), zero, create_graph=True
    )
    assert_each_close(
        [host(first), host(library.autograd.grad(first, zero)[0])], right, 1e-5
    )


@in_torch
def test_compiled_gradients_and_a_second_length(backend):
    def loss(x):
        return pca(x, 2, whiten="zca").scores.abs().sum()

    compiled = tracers(backend)[1](loss)
    for n in (9, 14, 20):
        found, right = (backend(normal_rows(n, 4)).requires_grad_() for _ in "ab")
        (compiled(found) + loss(right)).backward()
        assert_close_to_scale(found.grad, right.grad, 1e-9)


@in_torch
def test_a_bad_matrix_leaves_the_gradients_of_others(backend):
    import torch

    x = backend(np.stack([normal_rows(9, 3), np.full((9, 3), np.nan)]))
    slope = torch.func.grad(lambda x: pca(x, 2).scores[..., 0, 0].nansum())
    assert_close_to_scale(slope(x)[0], slope(x[0]), 1e-12)


def test_meta_tensors():
    needs_torch("2.9")
    x = pytest.importorskip("torch").empty(4, 9, 5, device="meta").bfloat16()
    found = pca(x, 2, whiten="zca", sample_weight=x[..., 0])
    assert (found.scores.shape, found.scores.dtype) == (x.shape, x.dtype)
    assert Projection.from_data(x, 2).transform(x).shape == (4, 9, 2)
    with pytest.raises(ValueError, match="pass an integer"):
        pca(x[0], 0.9)


def test_a_projection_is_an_argument_and_a_result(backend):
    x = np.stack([falling(20, 5, f4, seed) for seed in range(2)])
    options = {"whiten": "zca", "standardize": True}
    for traced in tracers(backend):
        frozen = traced(lambda x: Projection.from_data(x, 2, **options))(backend(x))
        scores = traced(lambda p, x: p.transform(x))(frozen, backend(x))
        assert_close_to_scale(
            scores, [PCA(2, **options).fit_transform(one) for one in x], 1e-4
        )
        matrix, bias = traced(lambda p: p.affine())(frozen)
        assert_close_to_scale(
            x @ host(matrix) + host(bias).reshape(2, 1, 5), scores, 1e-4
        )


@in_jax
def test_jit_of_a_stream_that_is_not_solved_yet(backend):
    x = falling(40, 5)
    stream = IncrementalPCA(2, whiten=True).partial_fit(backend(x))
    right = reference(x).scores(2, True)
    assert_close_to_scale(
        pytest.importorskip("jax").jit(stream.transform)(backend(x)), right, 1e-4
    )
    assert_close_to_scale(stream.transform(backend(x)), right, 1e-4)


@in_jax
def test_equinox(backend):
    eqx, x = pytest.importorskip("equinox"), falling(40, 5)

    class Net(eqx.Module):
        fit: object

    def frozen(x):
        return PCA(2, whiten="zca").fit(backend(x)).to_projection()

    eqx.tree_serialise_leaves(file := io.BytesIO(), Net(frozen(x)))
    file.seek(0)
    blank = Net(Projection.from_data(backend(normal_rows(9, 5)), 2, whiten="zca"))
    net = eqx.tree_deserialise_leaves(file, blank)
    run = eqx.filter_jit(lambda net, x: net.fit.transform(x))
    assert_close_to_scale(run(net, backend(x)), reference(x).scores(2, "zca"), 1e-4)

    net = Net(PCA(2).fit(x))
    assert_close_to_scale(run(net, backend(x)), reference(x).scores(2), 1e-4)
    with pytest.raises(Exception, match="Error at leaf") as caught:
        eqx.tree_serialise_leaves(io.BytesIO(), net)
    assert "Keep its to_projection" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_an_estimator_says_what_to_trace_instead(backend, estimator):
    traced = tracers(backend)[0](lambda x: estimator(2).fit_transform(x))
    with pytest.raises(TypeError, match="Projection.from_data"):
        traced(backend(normal_rows(9, 4)[None]))


@pytest.mark.only("jax")
def test_a_traced_count_is_explained(backend):
    jit, x = (
        pytest.importorskip("jax").jit,
        backend(normal_rows(20, 3).astype(np.float32)),
    )
    with pytest.raises(ValueError, match="static_argnames"):
        jit(pca)(x, 2)
    assert jit(pca, static_argnames="n_components")(x, 2).scores.shape == (20, 2)


def test_weights_decide_for_each_matrix_whether_zca_spans_its_rows(backend):
    x = normal_rows(24, 20).reshape(2, 12, 20).astype(f4)
    w = (np.arange(12) < np.array([[6], [12]])).astype(f4)
    options = {"whiten": "zca", "whiten_eps": 0.01}
    right = [
        PCA(6, **options).fit(rows, sample_weight=weights).transform(rows)
        for rows, weights in zip(x, w, strict=True)
    ]

    def fit(x, w):
        return Projection.from_data(x, 6, sample_weight=w, **options)

    for run in (lambda f: f, *tracers(backend)):
        frozen = run(fit)(backend(x), backend(w))
        assert_close_to_scale(frozen.transform(backend(x)), right, 1e-4)
        scores = run(lambda p, x: p.transform(x))(frozen, backend(x))
        assert_close_to_scale(scores, right, 1e-4)
        # Loops and checkpoints need one structure, whatever the values.
        assert frozen.details.keys() == fit(backend(x), None).details.keys()
        assert frozen.details["settings"] == fit(backend(x), None).details["settings"]


def test_none_under_a_tracer_gives_null_components_for_masked_rows(backend):
    x, w = normal_rows(12, 20).astype(f4), (np.arange(12) < 6).astype(f4)
    traced = tracers(backend)[0](lambda x, w: pca(x, None, sample_weight=w))
    found = traced(backend(x[None]), backend(w[None])).explained_variance
    assert_close_to_scale(found[0], reference(x, w).variances, 1e-5)


@pytest.mark.parametrize("k", [4, 64])
def test_one_huge_row(backend, k):
    x = normal_rows(2000, 64).astype(f4)
    x[7] *= 3e4
    found = tracers(backend)[0](lambda x: pca(x, k))(backend(x[None]))
    assert backend.holds(found.explained_variance, f4)
    assert_each_close(found.explained_variance[0], reference(x).variances[:k], 1e-4)


@in_jax
def test_the_derivative_of_a_function_that_is_jitted_already(backend):
    import jax

    def first(x):
        return pca(x, 1).explained_variance[0]

    x, right = falling(30, 4), reference(falling(30, 4))
    slope = 2 / 29 * right.scores(1) @ right.components[:1]
    assert_close_to_scale(jax.grad(jax.jit(first))(backend(x)), slope, 1e-5)
    both = jax.vmap(jax.grad(jax.jit(first)))(backend(np.stack([x, x])))
    assert_close_to_scale(both[1], slope, 1e-5)
    w = backend(np.ones((2, 30), f4))
    weighted = jax.vmap(jax.jit(lambda x, w: pca(x, 2, sample_weight=w).scores))
    assert_close_to_scale(
        weighted(backend(np.stack([x, x])), w)[1], right.scores(2), 1e-5
    )
    assert_close_to_scale(jax.grad(jax.checkpoint(first))(backend(x)), slope, 1e-5)
    assert_close_to_scale(jax.grad(first)(backend(x)), slope, 1e-5)
    _, looped = jax.lax.scan(lambda _, x: (0, first(x)), 0, backend(x[None]))
    assert_each_close(looped, right.variances[:1], 1e-5)
    assert not jax.config.jax_enable_x64


@pytest.mark.only("jax")
def test_float64_that_only_a_context_enables(backend):
    jax, x = pytest.importorskip("jax"), normal_rows(2_000, 200)
    right = reference(x @ x.T @ x).variances[:3]
    fit = jax.jit(lambda x: pca(x, 3).explained_variance)
    with jax.enable_x64(True):
        x = jax.numpy.asarray(x)
        for _ in range(3):  # the input is still being computed, in another thread
            assert_each_close(fit(x @ x.T @ x), right, 1e-8)


@pytest.mark.parametrize(
    ("k", "whiten"), [(2, False), (2, True), (2, "zca"), (4, "zca")]
)
def test_a_third_derivative_is_not_a_wrong_number(backend, k, whiten):
    x, direction = backend(falling(40, 4)), backend(normal_rows(40, 4, 1).astype(f4))

    def loss(step):
        return (
            pca(x + step * direction, k, whiten=whiten, whiten_eps=0.1).scores ** 4
        ).sum()

    library, zero = pytest.importorskip(backend.library), backend(np.zeros(1, f4))[0]
    grad = getattr(library, "func", library).grad
    assert np.isfinite(host(grad(grad(loss))(zero)))
    assert not np.isfinite(host(grad(grad(grad(loss)))(zero)))


def test_a_mapped_transform_fills_gaps(backend):
    x = falling(60, 4)
    x[::7, 1] = np.nan
    fitted = PCA(2, missing="em").fit(backend(x))
    mapped = tracers(backend)[0](fitted.transform)(backend(x[None]))
    assert_close_to_scale(host(mapped)[0], fitted.transform(x), 1e-5)


@in_torch
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_compile_breaks_its_graph_to_fit(backend, estimator):
    torch, x = pytest.importorskip("torch"), falling(40, 4)

    def twice(rows):
        fitted = estimator(2)
        scores = fitted.fit_transform(1 * rows)
        getattr(fitted, "partial_fit", fitted.fit)(rows)
        return scores + fitted.transform(rows)

    found = torch.compile(twice, backend="aot_eager")(backend(x))
    assert_close_to_scale(found, 2 * reference(x).scores(2), 1e-4)


@in_torch
@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("scores", [lambda x: pca(x, 2).scores, PCA(2).fit_transform])
def test_torchscript_would_freeze_a_fit(backend, scores):
    with pytest.raises(TypeError, match="torch.jit.trace"):
        pytest.importorskip("torch").jit.trace(
            lambda x: scores(x), backend(falling(40, 4))
        )


@in_torch
def test_a_feature_weight_is_not_silently_constant(backend):
    x, weights = (backend(y).requires_grad_() for y in (falling(40, 4), np.ones(4, f4)))
    with pytest.raises(ValueError, match="feature_weight that needs a gradient"):
        PCA(2, feature_weight=weights).fit_transform(x).sum().backward()
