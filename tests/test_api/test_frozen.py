"""A `Projection` serves wherever a fit does."""

import gc
import weakref

import numpy as np
import pytest
from answers import assert_close_to_scale, f4, falling, normal_rows, reference
from backends import host
from sliced import Sliced

from anypca import PCA, IncrementalPCA, Projection, pca, stats

X = falling(40, 8) + f4(100)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_statistics(backend, whiten):
    right, x = reference(X, standardize=True), backend(X)
    t2 = (right.scores(3, True) ** 2).sum(1)
    q = (right.z**2).sum(1) - (right.scores(3) ** 2).sum(1)
    options = {"whiten": whiten, "standardize": True}
    frozen = Projection.from_data(x, 3, **options)
    stack = Projection.from_data(backend(np.stack([X, X])), 3, **options)
    for statistic, values in {stats.hotelling_t2: t2, stats.q_residuals: q}.items():
        assert_close_to_scale(statistic(frozen, x), values, 1e-4)
        assert_close_to_scale(statistic(frozen, x[5, :]), values[5], 1e-4)
        assert_close_to_scale(statistic(stack, x), np.stack([values] * 2), 1e-4)


def test_statistics_pass_gradients_through_the_fit():
    torch = pytest.importorskip("torch")

    def both(x, new):
        frozen = Projection.from_data(x, 2)
        return stats.hotelling_t2(frozen, new), stats.q_residuals(frozen, new)

    rows = (torch.tensor(normal_rows(n, 4, n), requires_grad=True) for n in (9, 2))
    assert torch.autograd.gradcheck(both, tuple(rows))


@pytest.mark.only("torch")
@pytest.mark.parametrize("rows", [40, 5])
def test_a_layer(backend, rows):
    from anypca.torch import PCALayer

    x, options = backend(X), {"whiten": "zca", "whiten_eps": 0.1}
    fitted = PCA(5, **options).fit(x[:rows])
    tracked = Projection.from_data(x[:rows].clone().requires_grad_(), 5, **options)
    for frozen in (fitted.to_projection(), tracked):
        layer = PCALayer.from_pca(frozen)
        assert_close_to_scale(layer(x), fitted.transform(x), 1e-4)
        assert_close_to_scale(layer.q_residuals(x), stats.q_residuals(fitted, x), 1e-4)
    stack = x.reshape(2, 20, 8)
    frozen = Projection.from_data(stack, 2)
    assert_close_to_scale(
        PCALayer.from_pca(frozen)(stack), frozen.transform(stack), 1e-4
    )


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_an_estimator_has_an_affine_map(backend, estimator):
    matrix, bias = estimator(3, whiten=True).fit(backend(X - 100)).affine()
    assert backend.holds(matrix, f4)
    scores = (X - 100) @ host(matrix) + host(bias)
    assert_close_to_scale(scores, reference(X).scores(3, True), 1e-4)


@pytest.mark.only("numpy", "torch", "cupy")
def test_a_change_to_the_arrays_is_seen(backend):
    x = backend(X)
    frozen = Projection.from_data(x, 3)
    scores = host(frozen.transform(x))
    frozen.components[1] *= -1
    assert_close_to_scale(frozen.transform(x), scores * [1, -1, 1], 1e-5)
    shifted = frozen._replace(mean=frozen.mean + frozen.components[0])
    assert_close_to_scale(shifted.transform(x), scores * [1, -1, 1] - [1, 0, 0], 1e-4)
    if backend.library == "torch":
        frozen.transform(x)
        frozen.mean.requires_grad_()
        assert frozen.transform(x).requires_grad


@pytest.mark.only("numpy", "torch-cpu", "cupy")
@pytest.mark.parametrize(
    "part", [np.s_[2], np.s_[:, 5], np.s_[1:, 3:], np.s_[1, 3]], ids=str
)
def test_a_write_is_seen_beside_a_constant_column(backend, part):
    x = backend(X * (np.arange(8) > 0).astype(f4))
    frozen = PCA(3).fit(x).to_projection()
    frozen.transform(x)
    # A write through torch's `data` leaves no other trace.
    (frozen.components.data if backend.library == "torch" else frozen.components)[
        part
    ] = 0
    right = host(x - frozen.mean) @ host(frozen.components).T
    assert_close_to_scale(frozen.transform(x), right, 1e-4)


@pytest.mark.only("torch-cpu")
def test_a_tensor_may_move_to_other_memory(backend):
    x = backend(X)
    frozen = Projection.from_data(x, 3)
    scores = host(frozen.transform(x))
    frozen.components.data = -frozen.components
    assert_close_to_scale(frozen.transform(x), -scores, 1e-5)
    frozen.components.share_memory_().data[...] *= -1
    assert_close_to_scale(frozen.transform(x), scores, 1e-5)


def test_a_plain_number_may_replace_the_mean():
    frozen = PCA(3).fit(X - 100).to_projection()._replace(mean=f4(0))
    assert_close_to_scale(frozen.transform(X), X @ frozen.components.T, 1e-5)


@pytest.mark.only("numpy", "torch", "cupy", "jax")
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_nothing_outlives_the_projection(backend, whiten):
    frozen = Projection.from_data(backend(X), 3, whiten=whiten)
    frozen.transform(backend(X))
    alive = weakref.ref(frozen.components)
    del frozen
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("rows", [1, 2])
def test_a_matrix_with_few_rows_gets_null_components(backend, rows):
    x, mask = (
        normal_rows(96, 3).reshape(2, 3, 16, 3).astype(f4),
        np.ones((2, 3, 16), bool),
    )
    mask[1, 2, rows:] = False
    found = pca(backend(x), 3, sample_weight=backend(mask))
    variances, components = host(found.explained_variance), host(found.components)
    assert_close_to_scale(variances[0, 1], reference(x[0, 1]).variances, 1e-4)
    spread = ((x[1, 2, 0] - x[1, 2, rows - 1]) ** 2).sum() / 2
    assert variances[1, 2] == pytest.approx([spread, 0, 0], rel=1e-4, abs=0)
    assert_close_to_scale(components[1, 2] @ components[1, 2].T, np.eye(3), 1e-5)
    assert_close_to_scale(host(found.mean)[1, 2], x[1, 2, :rows].mean(0), 1e-6)
    mask[1, 0] = False
    with pytest.raises(
        ValueError, match=r"In matrix \(1, 0\): sample_weight is all zero"
    ):
        pca(backend(x), 3, sample_weight=backend(mask))


@pytest.mark.only("jax")
def test_partitioning_keeps_it_frozen_in_equinox(backend):
    import jax

    eqx = pytest.importorskip("equinox")
    frozen = Projection.from_data(x := backend(X), 3, whiten=True)
    model = eqx.nn.Linear(3, 1, key=jax.random.key(0)), frozen

    def loss(trained, fixed):
        head, projection = eqx.combine(trained, fixed, is_leaf=is_projection)
        return (jax.vmap(head)(projection.transform(x)) ** 2).mean()

    def is_projection(node):
        return isinstance(node, Projection)

    trained, fixed = eqx.partition(model, eqx.is_inexact_array, is_leaf=is_projection)
    steps = jax.tree.map(lambda g: -0.1 * g, jax.grad(loss)(trained, fixed))
    head, after = eqx.combine(
        eqx.apply_updates(trained, steps), fixed, is_leaf=is_projection
    )
    assert (head.weight != model[0].weight).all()
    assert_close_to_scale(after.transform(x), reference(X).scores(3, True), 1e-4)


def test_align_matches_a_projection_by_its_labels():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdefgh"))
    fitted = PCA(4).fit(frame)
    flipped = fitted.align(-fitted.components_).to_projection()
    turned = PCA(4).fit(frame.iloc[:, ::-1]).align(flipped)
    assert_close_to_scale(turned.components_, flipped.components[:, ::-1], 1e-4)


def test_a_projection_may_be_cast_to_bfloat16():
    torch = pytest.importorskip("torch")
    frozen = Projection.from_data(x := torch.tensor(falling(40, 8)), 2)
    cast = torch.utils._pytree.tree_map(torch.Tensor.bfloat16, frozen)
    right = (x - cast.mean - cast.details["mean_lo"]) @ cast.components.float().T
    assert_close_to_scale(cast.transform(x), right, 1e-5)


def test_a_stack_refuses_other_leading_axes(backend):
    stack = Projection.from_data(backend(np.stack([X, X])), 2)
    with pytest.raises(ValueError, match=r"\(3, 40, 8\), but .* stack of shape \(2,\)"):
        stack.transform(backend(np.stack([X, X, X])))


def test_a_stack_refuses_a_dask_array():
    lazy = pytest.importorskip("dask.array").from_array(X)
    with pytest.raises(TypeError, match="Compute the Dask array first"):
        Projection.from_data(np.stack([X, X]), 2).transform(lazy)


def test_wide_zca_restores_a_feature_of_no_weight_as_its_mean(backend):
    x, weights = falling(4, 6), [1, 1, 0, 1, 1, 1]
    fitted = PCA(whiten="zca", whiten_eps=0.1, feature_weight=weights).fit(backend(x))
    new = normal_rows(3, 6).astype(f4)
    right = np.where(weights, new, x.mean(0))
    for each in (fitted, fitted.to_projection()):
        white = host(each.transform(backend(new))).astype(f4)
        white[:, 2] = 0.01
        assert_close_to_scale(each.inverse_transform(backend(white)), right, 1e-5)


@pytest.mark.only("numpy", "torch-cpu", "cupy")
@pytest.mark.parametrize("rows", [1, 40_000])
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_a_write_to_one_entry_counts(backend, whiten, rows):
    frozen = Projection.from_data(backend(X), 3, whiten=whiten)
    x = backend(normal_rows(rows, 8).astype(f4) + f4(100))
    frozen.transform(x)
    frozen.components[1, 3] = 5
    v, gains = host(frozen.components), host(frozen.explained_variance) ** -0.5
    right = (host(x) - reference(X).mean) @ v.T
    assert_close_to_scale(
        frozen.transform(x), right * gains @ v if whiten else right, 1e-5
    )


@pytest.mark.only("jax")
def test_replaced_components_count_under_jit(backend):
    import jax

    frozen = Projection.from_data(x := backend(X), 3, whiten="zca")
    doubled = frozen._replace(components=2 * frozen.components)
    found = jax.jit(Projection.transform)(doubled, x)
    assert_close_to_scale(found, 4 * reference(X).scores(3, "zca"), 1e-4)


def test_a_stack_gives_results_where_the_rows_are(backend):
    stack = Projection.from_data(np.stack([X, 2 * X]), 2)
    assert backend.holds(stack.transform(backend(X)), f4)
    assert type(stack.to(backend(X)).transform(X)) is np.ndarray


@pytest.mark.only("torch")
def test_a_numpy_stack_passes_the_gradient_of_tensors(backend):
    stack = Projection.from_data(np.stack([X, X[:, ::-1]]), 2)
    x = backend(X).requires_grad_()
    (stack.transform(x).sum() + x.sum()).backward()
    assert_close_to_scale(
        x.grad, np.tile(1 + stack.components.sum((0, 1)), (40, 1)), 1e-5
    )


@pytest.mark.parametrize("holder", ["file", "sparse"])
@pytest.mark.parametrize("kind", ["stack", "gradients"])
def test_files_and_sparse_rows(kind, holder, monkeypatch, small_blocks):
    monkeypatch.setattr("anypca._interop.stores.PIECE_BYTES", 2**9)
    rows = falling(1500, 8).clip(0)
    given = Sliced(rows, 100)
    if holder == "sparse":
        given = pytest.importorskip("scipy.sparse").csr_array(rows)
    x = np.stack([rows, 2 * rows]) if kind == "stack" else rows
    if kind == "gradients":
        x = pytest.importorskip("torch").tensor(rows, requires_grad=True)
    frozen = Projection.from_data(x, 2)
    for apply in (Projection.transform, Projection.residual, stats.q_residuals):
        assert_close_to_scale(apply(frozen, given), apply(frozen, rows), 1e-5)
    scores = frozen.transform(given)
    assert_close_to_scale(
        scores[0] if kind == "stack" else scores, reference(rows).scores(2), 1e-4
    )
    assert kind == "stack" or scores.requires_grad
