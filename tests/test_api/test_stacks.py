"""`stack_axis`: each fit of a stack against a float64 SVD of its own rows."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from allocations import allocated
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    c8,
    complex_rows,
    f4,
    normal_rows,
    planted,
    reference,
)
from backends import host
from stored import through_a_file

from anypca import PCA, IncrementalPCA, NotFittedError, Projection, load, plot, stats
from anypca._data import stack as chunks
from anypca._fit.stream import stacked

SAVED = Path(__file__).parents[1] / "saved"
HEADS = {"stack_axis": 1, "feature_axis": -1}
both_estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


def heads(count=5, n=48, d=6):
    """Return (4, head, token, feature). Each head's variances fall at its own rate."""
    each = [
        planted(n, d, (0.85 - 0.15 * i) ** np.arange(d), i) + i for i in range(count)
    ]
    return np.stack(each).reshape(count, 4, -1, d).swapaxes(0, 1)


X = heads().astype(f4)
MASK = normal_rows(4, 12) > -0.7


def rows_of(x):
    return [x[:, i].reshape(-1, x.shape[-1]) for i in range(x.shape[1])]


def like(x, each):
    """Put the results for each head's rows back in the layout of `x`."""
    y = np.stack(each)
    return y.reshape(len(y), x.shape[0], x.shape[2], *y.shape[2:]).swapaxes(0, 1)


def padded(each, axis=0):
    most = max(x.shape[axis] for x in each)
    widths = (
        [(0, (most - x.shape[axis]) * (at == axis)) for at in range(x.ndim)]
        for x in each
    )
    return np.stack([np.pad(x, width) for x, width in zip(each, widths, strict=True)])


def check(fitted, rights, counts, tol=1e-4):
    counts = np.broadcast_to(counts, len(rights))
    pairs = list(zip(rights, counts, strict=True))
    assert fitted.n_components_.tolist() == counts.tolist()
    assert_each_close(
        fitted.explained_variance_, padded([r.variances[:k] for r, k in pairs]), tol
    )
    assert_close_to_scale(
        fitted.components_, padded([r.components[:k] for r, k in pairs]), 10 * tol
    )
    assert_close_to_scale(fitted.mean_ + 1, [r.mean + 1 for r in rights], tol)
    d = len(rights[0].mean)
    noise = [r.variances[k:].sum() / max(1, d - k) for r, k in pairs]
    np.testing.assert_allclose(fitted.noise_variance_, noise, rtol=1e-2, atol=1e-12)


def counts_for(rights, fraction):
    return [
        1 + (r.variances.cumsum() <= fraction * r.variances.sum()).sum() for r in rights
    ]


@pytest.fixture(params=["together", "in chunks", "alone"])
def grouping(request, monkeypatch):
    if request.param != "together":
        entries = 2 if request.param == "in chunks" else 1
        for name in ("_HOST_CHUNK", "_DEVICE_CHUNK"):
            monkeypatch.setattr(chunks, name, entries * 48 * 6)
        for name in ("_HOST_GROUP", "_DEVICE_GROUP"):
            monkeypatch.setattr(stacked, name, entries * 6 * 6)
    if request.param == "alone":
        monkeypatch.setattr(chunks, "_LARGEST_MATRIX", 1)


@both_estimators
def test_fit_and_apply(backend, dtype, estimator, grouping):
    x, tol = heads().astype(dtype), PROMISE[dtype]
    rights = [reference(rows) for rows in rows_of(x)]
    fitted = estimator(3, whiten=True, **HEADS).fit(backend(x))
    check(fitted, rights, 3, tol)
    assert backend.holds(fitted.components_, dtype)
    assert fitted.n_samples_.tolist() == [48] * 5
    scores = fitted.transform(backend(x))
    assert backend.holds(scores, dtype)
    assert_close_to_scale(
        scores, like(x, [r.scores(3, True) for r in rights]), 10 * tol
    )
    back = like(x, [r.scores(3) @ r.components[:3] + r.mean for r in rights])
    assert_close_to_scale(fitted.inverse_transform(scores), back, 10 * tol)
    assert_close_to_scale(fitted.residual(backend(x)), x - back, 100 * tol)
    densities = like(x, [r.log_density(3) for r in rights])
    assert_close_to_scale(fitted.score_samples(backend(x)), densities, 100 * tol)


@both_estimators
def test_each_fit_has_its_own_count(backend, estimator, grouping):
    rights = [reference(rows) for rows in rows_of(X)]
    counts = counts_for(rights, 0.95)
    assert len(set(counts)) > 2
    fitted = estimator(0.95, whiten=True, **HEADS).fit(backend(X))
    check(fitted, rights, counts)
    pairs = list(zip(rights, counts, strict=True))
    white = like(X, padded([r.scores(k, True) for r, k in pairs], axis=1))
    assert_close_to_scale(fitted.transform(backend(X)), white, 1e-3)
    assert_close_to_scale(
        stats.hotelling_t2(fitted, backend(X)), (white**2).sum(-1), 1e-3
    )
    lost = like(X, [(r.scores(6)[:, k:] ** 2).sum(-1) for r, k in pairs])
    assert_close_to_scale(stats.q_residuals(fitted, backend(X)), lost, 1e-3)
    densities = like(X, [r.log_density(k) for r, k in pairs])
    assert_close_to_scale(fitted.score_samples(backend(X)), densities, 1e-3)
    covariances = np.stack([r.covariance(k) for r, k in pairs])
    assert_close_to_scale(fitted.get_covariance(), covariances, 1e-3)
    assert_close_to_scale(fitted.get_precision(), np.linalg.inv(covariances), 1e-3)


ATTRIBUTES = (
    "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_",
    "mean_", "var_", "loadings_", "noise_variance_", "n_components_", "n_samples_",
)  # fmt: skip


@both_estimators
@pytest.mark.parametrize(
    "options",
    [
        {"n_components": None},
        {"n_components": "kaiser"},
        {"n_components": "rank", "max_components": 4},
        {"n_components": "mle"},
        {"n_components": "parallel"},
        {"n_components": "gavish-donoho"},
        {"n_components": 0.9, "standardize": True},
        {"n_components": 0.99, "center": False, "ddof": 0},
        {"n_components": 0.9, "feature_weight": [1, 2, 0, 1, 3, 1]},
        {"n_components": 0.9, "whiten": "zca", "whiten_eps": 0.1},
    ],
    ids=str,
)
def test_unstack_gives_the_ordinary_fits(estimator, options):
    fitted = estimator(**options, **HEADS).fit(X, sample_weight=MASK)
    for stack in (fitted, through_a_file(fitted), fitted.select(1)):
        for i, one in enumerate(stack.unstack()):
            right = estimator(**options, feature_axis=-1).fit(
                X[:, i], sample_weight=MASK
            )
            right = right.select(1) if stack.n_components == 1 else right
            assert one.get_params().keys() == right.get_params().keys()
            assert (one.stack_axis, one.feature_axis) == (None, -1)
            for name in ATTRIBUTES:
                found, wanted = (np.asarray(getattr(f, name)) for f in (one, right))
                assert_close_to_scale(found + 1e-9, wanted + 1e-9, 1e-3)
                corner = np.asarray(getattr(stack, name)[i])[*map(slice, wanted.shape)]
                np.testing.assert_array_equal(corner, found)
            assert_close_to_scale(
                one.transform(X[:, i]), right.transform(X[:, i]), 1e-3
            )
            assert_each_close(
                stats.control_limits(one), stats.control_limits(right), 1e-3
            )
            assert str(one.summary())[:40] == str(right.summary())[:40]


@both_estimators
@pytest.mark.parametrize("shape", [(4, 12), (4, 1, 12), (4, 5, 12), (4, 1, 1)], ids=str)
def test_weights(backend, estimator, shape):
    w = np.random.default_rng(0).integers(0, 4, shape).astype(f4)
    whole = np.broadcast_to(
        w.reshape(4, -1, w.shape[-1] if w.ndim > 1 else 1), (4, 5, 12)
    )
    x = np.where(whole[..., None] > 0, X, f4("nan"))
    fitted = estimator(2, **HEADS).fit(backend(x), sample_weight=backend(w))
    each = zip(rows_of(X), rows_of(whole[..., None]), strict=True)
    check(fitted, [reference(rows, v[:, 0]) for rows, v in each], 2)
    assert fitted.n_samples_.tolist() == whole.sum(axis=(0, 2)).tolist()


@both_estimators
@pytest.mark.parametrize(
    ("stack_axis", "feature_axis", "own_axis"),
    [
        ((2, 3), 1, 1),
        ((-1, 2), -4, -2),
        (0, (3, 1), (2, 0)),
        (3, (1, -1), (1, -1)),
        ((4, 0, 2), None, None),
    ],
)
def test_any_layout(estimator, stack_axis, feature_axis, own_axis):
    x = normal_rows(7 * 3 * 2 * 9, 4).reshape(7, 3, 2, 9, 4) * np.arange(1, 5)
    fitted = estimator(2, stack_axis=stack_axis, feature_axis=feature_axis).fit(x)
    stack = np.atleast_1d(stack_axis) % 5
    matrices = np.moveaxis(x, stack, range(len(stack)))
    scores, frozen = fitted.transform(x), fitted.to_projection()
    assert_close_to_scale(frozen.transform(x), scores, 1e-12)
    assert scores.flags.c_contiguous
    features = np.atleast_1d(3 if feature_axis is None else feature_axis) % 5
    gone = [at for at in features if at != min(features)]
    scores_by_fit = np.moveaxis(
        scores, [at - sum(g < at for g in gone) for at in stack], range(len(stack))
    )
    residuals = np.moveaxis(
        x - fitted.inverse_transform(scores), stack, range(len(stack))
    )
    each = np.ndindex(matrices.shape[: len(stack)]), fitted.unstack(), frozen.unstack()
    for at, one, frozen_one in zip(*each, strict=True):
        assert one.feature_axis == own_axis
        right = PCA(2, feature_axis=own_axis).fit(matrices[at])
        for found in (
            scores_by_fit[at],
            *(f.transform(matrices[at]) for f in (one, frozen_one)),
        ):
            assert_close_to_scale(found, right.transform(matrices[at]), 1e-8)
        assert_close_to_scale(1 + residuals[at], 1 + right.residual(matrices[at]), 1e-8)


@both_estimators
def test_many_rows_in_several_axes_of_a_stack(estimator, monkeypatch):
    monkeypatch.setattr(stacked, "_HOST_GROUP", 5 * 40 * 40)
    x = normal_rows(3 * 90 * 4 * 50, 40).reshape(3, 90, 4, 50, 40) * np.arange(40)
    found = estimator(2, stack_axis=(0, 2), feature_axis=-1).fit(x).explained_variance_
    for i, j in np.ndindex(3, 4):
        assert_each_close(
            found[i, j], reference(x[i, :, j].reshape(-1, 40)).variances[:2], 1e-8
        )


@both_estimators
def test_complex_data(backend, estimator):
    each = [
        planted(48, 4, (0.8 - 0.3 * i) ** np.arange(4), i, complex_rows)
        for i in range(3)
    ]
    x, rights = np.stack(each).astype(c8), [reference(rows) for rows in each]
    fitted, counts = (
        estimator(0.9, stack_axis=0).fit(backend(x)),
        counts_for(rights, 0.9),
    )
    assert fitted.n_components_.tolist() == counts
    scores = padded([r.scores(k) for r, k in zip(rights, counts, strict=True)], axis=1)
    assert_close_to_scale(fitted.transform(backend(x)), scores, 1e-3)
    one = fitted.unstack()[2]
    assert_close_to_scale(
        one.transform(backend(x[2])), rights[2].scores(counts[2]), 1e-3
    )


@both_estimators
def test_fewer_rows_than_features_give_mahalanobis_distances(backend, estimator):
    x, new = (normal_rows(3 * n, 20, n).reshape(3, n, 20).astype(f4) for n in (6, 4))
    fitted = estimator(whiten="zca", whiten_eps=0.1, stack_axis=0).fit(backend(x))
    z = new - x.mean(axis=1, keepdims=True)
    inverses = np.linalg.inv([np.cov(rows.T) + 0.1 * np.eye(20) for rows in x])
    for each in (fitted, fitted.to_projection(), through_a_file(fitted)):
        found = (host(each.transform(backend(new))) ** 2).sum(-1)
        assert_each_close(found, (z @ inverses * z).sum(-1), 1e-4)
        assert_each_close(
            (host(each.unstack()[1].transform(new[1])) ** 2).sum(-1), found[1], 1e-4
        )


@both_estimators
def test_one_steep_fit_among_easy_ones(backend, dtype, estimator):
    deviations = np.geomspace(1, 2e-4 if dtype is f4 else 2e-7, 6)
    x = np.stack(
        [normal_rows(600, 6), planted(600, 6, deviations), normal_rows(600, 6, 1)]
    )
    x, fitted = x.astype(dtype), estimator(stack_axis=0)
    if estimator is PCA:
        fitted.fit(backend(x))
    else:
        fitted.fit_batches(map(backend, np.split(x, 3, axis=1)))
    right = [reference(rows).variances for rows in x]
    assert_each_close(fitted.explained_variance_, right, PROMISE[dtype])


@both_estimators
def test_null_components_are_those_of_an_ordinary_fit(backend, estimator):
    x = np.stack(
        [planted(30, 6, [3, 2, 1, 0.5, 0.2][:rank], rank) for rank in (2, 5, 3)]
    )
    x[:, :, 5] = 0
    x[0, :, 2:], x[2, :, 3:] = 1, 2
    x = x.astype(f4)
    fitted = estimator(stack_axis=0).fit(backend(x))
    assert_close_to_scale(
        fitted.components_, [PCA().fit(m).components_ for m in x], 1e-3
    )
    with pytest.warns(RuntimeWarning, match="4 of 6 components"):
        fitted.set_params(whiten=True).transform(backend(x))


@pytest.mark.parametrize(
    "options", [{}, {"half_life": 20}, {"sketch_size": 6}], ids=str
)
def test_any_split_of_a_stream(backend, dtype, grouping, options):
    x, stream = heads().astype(dtype), IncrementalPCA(3, **HEADS, **options)
    weights = np.ones((4, 5, 12))
    weights[2, 1:3, 5:] = 0  # only this batch weighs its fits differently
    for batch, w in zip(np.split(x, 4), np.split(weights, 4), strict=True):
        stream.partial_fit(backend(batch), sample_weight=None if w.all() else w)
        stream = (
            pickle.loads(pickle.dumps(stream)) if w[0, 0, 0] > w[0, 1, 5] else stream
        )
    rights = []
    for rows, w in zip(rows_of(x), rows_of(weights[..., None]), strict=True):
        later = w.sum() - w[:, 0].cumsum()
        rights.append(
            reference(rows, w[:, 0] * 0.5 ** (later / options.get("half_life", np.inf)))
        )
    check(stream, rights, 3, PROMISE[dtype])
    right = np.stack([r.variances[:3] for r in rights])
    assert (
        abs(host(stream.explained_variance_) - right).max(1) <= stream.error_bound_
    ).all()
    check(stream.set_params(n_components=2), rights, 2, PROMISE[dtype])


def test_an_expert_with_no_rows_yet():
    gates = np.ones((4, 5, 12))
    gates[:2, 3] = 0
    stream = IncrementalPCA(2, **HEADS).partial_fit(X[:2], sample_weight=gates[:2])
    assert stream.n_samples_seen_.tolist() == [24, 24, 24, 0, 24]
    with pytest.raises(NotFittedError, match="matrix 3"):
        stream.transform(X)
    assert_same_fit(stream.unstack()[4], PCA(2, feature_axis=-1).fit(X[:2, 4]), 1e-4)
    stream.partial_fit(X[2:])
    assert_same_fit(stream.unstack()[3], PCA(2, feature_axis=-1).fit(X[2:, 3]), 1e-4)


def test_merge(backend, monkeypatch):
    first = IncrementalPCA(3, **HEADS).partial_fit(backend(X[:1]))
    monkeypatch.setattr(stacked, "_HOST_GROUP", 2 * 6 * 6)  # as on another device
    second, third = (IncrementalPCA(3, **HEADS).partial_fit(x) for x in (X[1:3], X[3:]))
    whole = IncrementalPCA(3).merge(first).merge(second).merge(through_a_file(third))
    check(whole, [reference(rows) for rows in rows_of(X)], 3)
    assert backend.holds(whole.transform(backend(X)), f4)
    assert backend.holds(whole.components_, f4)
    with pytest.raises(ValueError, match="rows in common"):
        whole.merge(second)
    with pytest.raises(ValueError, match="rows in common"):
        whole.unstack()[2].merge(first.unstack()[2])
    pooled = first.unstack()[0].merge(first.unstack()[1])
    assert_same_fit(pooled, PCA(3, feature_axis=-1).fit(X[:1, :2]), 1e-4)
    for other in (IncrementalPCA(**HEADS).fit(X[:, :4]), IncrementalPCA().fit(X[0, 0])):
        with pytest.raises(ValueError, match=r"differ in .*stack"):
            whole.merge(other)


def test_a_far_merge_keeps_float64s_digits():
    x = np.stack([planted(200, 4, [1, 1, 1, 1e-3], seed) for seed in (0, 1)])
    x[:, 100:] += 1e3 * np.stack([reference(rows).components[0] for rows in x])[:, None]
    a, b = (IncrementalPCA(stack_axis=0).fit(half) for half in np.split(x, 2, axis=1))
    right = [reference(rows).variances for rows in x]
    assert_each_close(a.merge(b).explained_variance_, right, 1e-8)


@both_estimators
def test_select_and_align(backend, estimator):
    fitted = estimator(0.95, **HEADS).fit(backend(X))
    components, counts = host(fitted.components_), fitted.n_components_
    for each in (fitted, fitted.to_projection()):
        picked = each.select([2, 0])
        scores = host(fitted.transform(backend(X)))[..., [2, 0]]
        assert_close_to_scale(picked.transform(backend(X)), scores, 1e-5)
        last = picked.unstack()[4].transform(backend(X[:, 4]))
        assert_close_to_scale(last, scores[:, 4, :, 1:], 1e-5)
        with pytest.raises(ValueError, match="matrix 3 has none"):
            each.select([2]).unstack()
        signs = np.sign(normal_rows(5, components.shape[1]))
        found = each.align(components * signs[..., None]).transform(backend(X))
        assert_close_to_scale(
            found, host(each.transform(backend(X))) * signs[:, None], 1e-5
        )
    assert fitted.select([2, 0]).n_components_.tolist() == (1 + (counts > 2)).tolist()
    assert (host(fitted.align(-components[0]).components_) * components[0]).sum(
        -1
    ).max() <= 0


@both_estimators
def test_stored(backend, estimator):
    fitted = estimator(0.95, whiten=True, **HEADS).fit(backend(X), sample_weight=MASK)
    scores = host(fitted.transform(backend(X)))
    for each in (
        through_a_file(fitted),
        pickle.loads(pickle.dumps(fitted)),
        copy.deepcopy(fitted),
        estimator().load_state_dict(fitted.state_dict()),
        fitted.to(X),
    ):
        assert each.stack_axis == 1
        assert_close_to_scale(each.transform(X), scores, 1e-6)
        assert_each_close(each.noise_variance_, fitted.noise_variance_, 1e-12)
        if estimator is IncrementalPCA:
            w = np.r_[MASK.ravel(), np.ones(12)]
            rights = [reference(np.r_[rows, rows[:12]], w) for rows in rows_of(X)]
            check(each.set_params(n_components=1).partial_fit(X[:1]), rights, 1)


def test_saved_formats():
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    x = np.stack([rows[:, :4], rows[:, -4:] * [9, 1, 1, 1]], axis=1)
    rights = [reference(x[:, i]) for i in (0, 1)]
    counts = counts_for(rights, 0.8)
    assert counts[0] != counts[1]
    scores = padded([r.scores(k) for r, k in zip(rights, counts, strict=True)], axis=1)
    fitted, stream, frozen = pickle.loads((SAVED / "stack-7.pickle").read_bytes())
    for each in (fitted, load(SAVED / "stack-7.safetensors")):
        check(each, rights, counts, 1e-8)
    for each in (stream, load(SAVED / "stack-stream-7.safetensors")):
        check(each.partial_fit(x[10:]), rights, counts, 1e-8)
    apart = load(SAVED / "stack-apart-7.safetensors").partial_fit(x[10:])
    check(apart, [rights[0], reference(x[1:, 1])], 2, 1e-8)
    assert_close_to_scale(frozen.transform(x), scores.swapaxes(0, 1), 1e-8)


@pytest.mark.only("torch")
@both_estimators
def test_bfloat16(backend, estimator):
    x = backend(X).bfloat16()
    fitted = estimator(2, **HEADS).fit(x)
    check(fitted, [reference(rows) for rows in rows_of(host(x))], 2)
    assert fitted.transform(x).dtype == x.dtype


@both_estimators
def test_gradients(estimator):
    torch = pytest.importorskip("torch")
    x = torch.tensor(heads(2, 12, 3), requires_grad=True)
    w = torch.tensor(1 + normal_rows(4, 3) ** 2, requires_grad=True)
    fitted = estimator(2, whiten=True, **HEADS)
    assert torch.autograd.gradcheck(
        lambda x, w: fitted.fit_transform(x, None, w), (x, w)
    )
    assert torch.autograd.gradcheck(fitted.fit(x).transform, x)
    scores = estimator(0.95, **HEADS).fit_transform(torch.tensor(X, requires_grad=True))
    with pytest.raises(ValueError, match="different numbers of components"):
        scores.sum().backward()


@pytest.mark.only("jax")
def test_a_projection_under_jit(backend):
    import jax

    fitted = PCA(0.95, **HEADS).fit(x := backend(X))
    frozen, right = fitted.to_projection(), fitted.transform(x)
    assert_close_to_scale(jax.jit(Projection.transform)(frozen, x), right, 1e-5)
    assert_close_to_scale(jax.jit(fitted.transform)(x), right, 1e-5)
    first = jax.jit(lambda p: p.unstack()[0].transform(x[:, 0]))(frozen)
    assert_close_to_scale(first, right[:, 0], 1e-5)


def test_a_projection_from_data_is_unstacked():
    x = np.stack(rows_of(X))
    for rows, one in zip(x, Projection.from_data(x, 2).unstack(), strict=True):
        assert_close_to_scale(one.transform(rows), reference(rows).scores(2), 1e-4)


@both_estimators
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((16, 64, 1024, 32), HEADS),
        ((16_000, 48, 7, 7), {"stack_axis": (2, 3)}),
        ((3, 100_000, 8, 16), {"stack_axis": (0, 2)}),
    ],
)
def test_the_input_is_not_copied_whole(estimator, shape, axes):
    x, fitted = np.random.default_rng(0).random(shape, f4), estimator(1, **axes)
    assert allocated(lambda: fitted.fit_transform(x)) < x.nbytes / 3


@both_estimators
@pytest.mark.parametrize(
    ("options", "x", "more", "words"),
    [
        ({"stack_axis": 1}, X, {}, "Set feature_axis"),
        ({"stack_axis": 0}, X[0, 0], {}, "too few"),
        ({"stack_axis": 4, "feature_axis": 1}, X, {}, "too few"),
        ({"stack_axis": 3, "feature_axis": -1}, X, {}, "twice"),
        ({"stack_axis": 1.5}, X, {}, "stack_axis=1.5"),
        (HEADS, X[:, :0], {}, "nothing to fit"),
        (HEADS, X, {"y": MASK}, "may be a mask"),
        (HEADS, X, {"sample_weight": MASK.T}, r"shape \(12, 4\)"),
        (HEADS, X, {"sample_weight": np.ones((5, 12))}, r"shape \(5, 12\)"),
        (HEADS, X, {"sample_weight": -1.0 * MASK}, "^sample_weight.*not negative"),
        (HEADS | {"feature_weight": [1, 2]}, X, {}, "^feature_weight has 2"),
        (
            HEADS,
            np.where(np.arange(5)[:, None, None] == 3, np.nan, X),
            {},
            "matrix 3.*NaN",
        ),
        (HEADS, X * f4([1, 1, 1e30, 1, 1])[:, None, None], {}, "matrix 2.*do not fit"),
    ],
)
def test_bad_input(estimator, options, x, more, words):
    with pytest.raises(ValueError, match=words):
        estimator(2, **options).fit(x, **more)


def test_a_refused_batch_adds_nothing():
    stream, bad = IncrementalPCA(2, **HEADS).partial_fit(X[:2]), X[2:].copy()
    bad[1, 4, 3, 2] = np.inf
    for batch, words in [
        (bad, r"matrix 4: X contains infinity, first at row \(1, 3\), column 2"),
        (X[:, :4], r"shape \(4,\), but the fits have shape \(5,\)"),
        (X[..., :5], "5 features"),
    ]:
        with pytest.raises(ValueError, match=words):
            stream.partial_fit(
                batch, sample_weight=np.arange(len(batch))[:, None, None]
            )
        with pytest.raises(
            ValueError, match=words.replace("matrix 4: ", "").replace("1, 3", "1, 4, 3")
        ):
            stream.transform(batch)
    check(stream.partial_fit(X[2:]), [reference(rows) for rows in rows_of(X)], 2)


def test_what_a_stack_cannot_do():
    fitted = PCA(2, **HEADS).fit(X)
    for call in (
        fitted.summary,
        lambda: fitted.impute(X),
        lambda: PCA(2, feature_weight=[0] + [1] * 5, **HEADS).fit(X).score(X),
        lambda: stats.varimax(fitted),
        lambda: stats.control_limits(fitted),
        lambda: plot.scree(fitted),
        lambda: copy.copy(fitted).set_output(transform="pandas").transform(X),
    ):
        with pytest.raises(ValueError, match=r"unstack\(\)"):
            call()
    for call, words in [
        (lambda: PCA(2, missing="em", **HEADS).fit(X), "missing='em'"),
        (lambda: PCA(2, stack_axis=0).fit_covariance(np.eye(3), 9), "stack_axis"),
        (PCA(2).fit(X[0, 0]).unstack, "single fit"),
        (PCA(2).fit(X[0, 0]).to_projection().unstack, "single fit"),
        (
            lambda: fitted.set_params(stack_axis=None).transform(X[0, 0]),
            "does not suit",
        ),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_labels_are_not_ignored():
    xarray = pytest.importorskip("xarray")
    with pytest.raises(TypeError, match="labels could not be matched"):
        PCA(2, **HEADS).fit(xarray.DataArray(X))


def test_input_that_is_not_a_plain_array():
    sparse, lazy = map(pytest.importorskip, ("scipy.sparse", "dask.array"))
    for x, words in [(sparse.eye(3), "sparse"), (lazy.from_array(X), "in slices")]:
        with pytest.raises(TypeError, match=f"With stack_axis.*{words}"):
            PCA(2, stack_axis=0).fit(x)
    scores = PCA(2, stack_axis=0).fit_transform(rows_of(X))
    assert_close_to_scale(scores[3], reference(rows_of(X)[3]).scores(2), 1e-4)


@both_estimators
def test_progress(estimator, terminal):
    estimator(2, verbose=True, **HEADS).fit(X)
    assert "5/5" in terminal.readouterr().err
