"""`moments`, `orient`, `effective_rank`, `principal_angles` and `frechet_distance`."""

import pickle

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    c8,
    complex_rows,
    f4,
    f8,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host

from anypca import PCA, IncrementalPCA, Projection, stats

X = falling(120, 6)
STACK = np.stack([falling(120, 6, seed=seed) * f4(1 + seed) for seed in range(3)])


@pytest.mark.parametrize(("center", "ddof"), [(True, 1), (False, 0)])
def test_moments(backend, is_complex, center, ddof):
    x = (complex_rows(120, 6) + 3j).astype(c8) if is_complex else X + 100
    w = np.arange(120) % 3
    stream = IncrementalPCA(center=center, ddof=ddof, standardize=True)
    for rows, weights in zip(np.split(x, 3), np.split(w, 3), strict=True):
        stream.partial_fit(backend(rows), sample_weight=weights)
    weight, mean, covariance = found = stream.moments()
    right = np.average(host(x), 0, w) * center
    z = host(x) - right
    tol = 1e-6 if backend.has_float64 else 1e-5
    assert weight == found.weight == 120
    assert_close_to_scale(host(mean) + 1, right + 1, tol)
    assert_close_to_scale(covariance, (z.T * w) @ z.conj() / (120 - ddof), tol)
    assert backend.holds(covariance, np.result_type(x, f8))


def test_moments_of_a_stack_and_of_few_rows(backend):
    found = IncrementalPCA(stack_axis=0).partial_fit(backend(STACK)).moments()
    assert found.weight.tolist() == [120] * 3
    assert_close_to_scale(found.covariance, [np.cov(x.T) for x in STACK], 1e-6)
    wide = normal_rows(3, 1100).astype(f4)
    found = IncrementalPCA(50).partial_fit(backend(wide)).moments()
    assert_close_to_scale(found.covariance, np.cov(wide.T), 1e-6)


def test_moments_decompose_nothing_and_share_nothing(monkeypatch):
    x = falling(3_000, 300) * np.geomspace(1, 0.01, 300, dtype=f4)
    for name in ("eigh", "eigvalsh", "svd"):
        monkeypatch.delattr(np.linalg, name)
    stream = IncrementalPCA(ddof=0).partial_fit(x)
    for each in stream.moments()[1:]:
        each[...] = 0
    found = pickle.loads(pickle.dumps(stream.moments()))
    assert_close_to_scale(found.covariance, np.cov(x.T, ddof=0), 1e-12)


def test_moments_that_are_not_there():
    for stream, words in [
        (IncrementalPCA(), "not fitted"),
        (IncrementalPCA().partial_fit(X[:1]), "too few for ddof"),
        (IncrementalPCA(1, sketch_size=2).partial_fit(X), "sketch"),
    ]:
        with pytest.raises(ValueError, match=words):
            stream.moments()


FITS = {
    "PCA": lambda x: PCA(3, whiten="zca").fit(x),
    "stream": lambda x: IncrementalPCA(3).fit(x),
    "Projection": lambda x: Projection.from_data(x, 3),
}


def components(fitted):
    return host(
        fitted.components if isinstance(fitted, Projection) else fitted.components_
    )


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_orient(backend, is_complex, fit):
    x = (complex_rows(120, 4) * [4, 3, 2, 1]).astype(c8) if is_complex else X
    turns = np.exp([1j, 2j, -2j]) if is_complex else np.array([-1, 1, -1])
    right, fitted = reference(x), fit(backend(x))
    y = 1e3 + (right.scores(3) / turns).real.sum(axis=1)
    found = components(fitted.orient(backend(x), y))
    trends = (y - y.mean()) @ (right.z @ found.conj().T)
    assert (trends.real > 0).all()
    assert abs(trends.imag).max() < 1e-3 * abs(trends).min()
    assert_close_to_scale(abs(found @ right.components[:3].conj().T), np.eye(3), 1e-4)
    assert_close_to_scale(components(fitted), right.components[:3], 1e-3)
    assert_close_to_scale(components(fitted.align(found)), found, 1e-5)


def test_orient_a_stack_by_the_label_of_each_text(backend):
    y, x = np.arange(8) % 2 == 0, normal_rows(8 * 3 * 5, 4).reshape(8, 3, 5, 4)
    x[..., 0] += 9 * y[:, None, None] * np.array([1, -1, 1])[:, None]
    fitted = PCA(1, stack_axis=1, feature_axis=-1).fit(x := backend(x.astype(f4)))
    for each in (fitted, fitted.to_projection()):
        assert np.sign(components(each.orient(x, y))[:, 0, 0]).tolist() == [1, -1, 1]


def test_orient_matches_labels():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(X, columns=list("abcdef"))
    y = pd.Series(-reference(X).scores(1)[:, 0]).iloc[::-1]
    for fitted in (PCA(1).fit(table), Projection.from_data(table, 1)):
        assert_close_to_scale(
            components(fitted.orient(table, y)), -components(fitted), 1e-6
        )


def test_a_turned_projection_keeps_its_gradients():
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(normal_rows(9, 3), requires_grad=True), -torch.arange(9.0)

    def scores(x, whiten):
        return Projection.from_data(x, 2, whiten=whiten).orient(x, y).transform(x)

    for whiten in (True, "zca"):
        assert torch.autograd.gradcheck(scores, (x, whiten))


@pytest.mark.only("jax")
def test_orient_and_align_under_jit(backend):
    import jax

    frozen, y = (
        Projection.from_data(x := backend(X), 2),
        backend(-reference(X).scores(2).sum(1)),
    )
    for found in (
        jax.jit(Projection.orient)(frozen, x, y),
        jax.jit(Projection.align)(frozen, -frozen.components),
    ):
        assert_close_to_scale(found.components, -host(frozen.components), 1e-6)
    assert np.isnan(
        host(jax.jit(Projection.orient)(frozen, x, y * np.nan).components)
    ).all()


@pytest.mark.parametrize(
    ("y", "words"),
    [
        (np.ones(120), "same for all"),
        (np.r_[np.nan, np.arange(119)], "NaN"),
        (np.arange(119), r"y has shape \(119,\)"),
        (["a", "b"] * 60, "text"),
    ],
)
def test_orient_refuses(y, words):
    with pytest.raises(ValueError, match=words):
        PCA(2).fit(X).orient(X, y)


def entropy_rank(deviations):
    shares = np.asarray(deviations) / np.sum(deviations)
    return np.exp(-(shares * np.log(shares)).sum())


def test_effective_rank(backend, is_complex):
    deviations, rows = [5, 2, 1, 0.1], complex_rows if is_complex else normal_rows
    x = backend(planted(80, 7, deviations, rows=rows).astype(c8 if is_complex else f4))
    stream = IncrementalPCA(1).fit(x)
    for fitted in (PCA().fit(x), PCA("rank").fit(x), stream):
        assert_each_close(stats.effective_rank(fitted), entropy_rank(deviations), 1e-4)
    assert stream.n_components_ == 1
    with pytest.raises(ValueError, match="whole spectrum"):
        stats.effective_rank(PCA(2).fit(x))


def test_effective_rank_of_a_stack(backend):
    x = np.stack([planted(40, 5, [1, 1, 1]), np.ones((40, 5)), planted(40, 5, [3, 1])])
    stream = IncrementalPCA(1, stack_axis=0).fit(backend(x.astype(f4)))
    assert_each_close(stats.effective_rank(stream), [3, 0, entropy_rank([3, 1])], 1e-4)


def test_a_stream_that_was_judged_for_few_components_has_an_effective_rank(backend):
    deviations = 1 / np.arange(1, 65)
    stream = IncrementalPCA(1).fit(backend(planted(5_000, 64, deviations).astype(f4)))
    assert_each_close(stats.effective_rank(stream), entropy_rank(deviations), 1e-4)


def test_the_effective_rank_of_a_collapsed_stream():
    collapsed = planted(2_000, 768, [3, 2, 1])
    stream = IncrementalPCA(1).partial_fit(collapsed.astype(f4))
    assert_each_close(stats.effective_rank(stream), entropy_rank([3, 2, 1]), 1e-4)
    # Here the small singular values matter, and float32 products may hide them.
    for noise in (3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3):
        x = (collapsed + noise * normal_rows(2_000, 768, 5)).astype(f4)
        try:
            found = stats.effective_rank(IncrementalPCA(1).partial_fit(x))
        except ValueError:
            found = stats.effective_rank(IncrementalPCA().partial_fit(x))
        assert_each_close(found, entropy_rank(reference(x).variances ** 0.5), 0.02)


def test_principal_angles(backend, dtype):
    angles = np.array([1e-6 if dtype is f8 else 1e-3, 0.5, np.pi / 2 - 1e-3])
    basis = np.linalg.qr(normal_rows(8, 8))[0]
    turned = np.cos(angles)[:, None] * basis[:3] + np.sin(angles)[:, None] * basis[4:7]
    a, b = (
        backend((normal_rows(50, len(rows), len(rows)) @ rows).astype(dtype))
        for rows in (basis[:4], turned)
    )
    first, second = PCA(4).fit(a), IncrementalPCA(3).fit(b)
    for pair in ((first, second), (second.to_projection(), first.to(np.ones(1)))):
        found = stats.principal_angles(*pair)
        assert backend.holds(found, dtype)
        assert_each_close(found, angles, 1e-3 if dtype is f4 else 1e-8)


def test_principal_angles_of_stacks_complex_fits_and_labels():
    stack, one = PCA(2, stack_axis=0).fit(STACK), PCA(2).fit(STACK[0])
    cosines = np.linalg.svd(host(stack.components_) @ one.components_.T)[1]
    assert_close_to_scale(np.cos(stats.principal_angles(stack, one)), cosines, 1e-6)
    a, b = (PCA(2).fit(complex_rows(30, 5, seed)) for seed in (0, 1))
    cosines = np.linalg.svd(a.components_ @ b.components_.conj().T)[1]
    assert_each_close(np.cos(stats.principal_angles(a, b)), cosines, 1e-10)
    uneven = PCA(0.9, stack_axis=0).fit(np.stack([X, X * f4([99, 1, 1, 1, 1, 1])]))
    for other, words in [(a, "6 and 5 features"), (uneven, "unstack")]:
        with pytest.raises(ValueError, match=words):
            stats.principal_angles(one, other)
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(host(X), columns=list("abcdef"))
    ours, theirs = PCA().fit(table), PCA().fit(table.iloc[:, ::-1])
    assert stats.principal_angles(ours.select(2), theirs.select(2)).max() < 1e-10
    assert stats.frechet_distance(ours, theirs) < 1e-12
    moments = pickle.dumps(IncrementalPCA().fit(table.iloc[:, ::-1]).moments())
    assert stats.frechet_distance(ours, pickle.loads(moments)) < 1e-12


def frechet(x, y):
    """The trace of the root is the sum of the singular values of the rows' products."""
    a, b = (reference(rows).z / np.sqrt(len(rows) - 1) for rows in (x, y))
    apart = ((host(x).mean(0) - host(y).mean(0)) ** 2).sum()
    return apart + (a**2).sum() + (b**2).sum() - 2 * np.linalg.svd(a @ b.T)[1].sum()


@pytest.mark.parametrize("n", [300, 10], ids=["tall", "singular"])
def test_frechet_distance(backend, dtype, n):
    x, y = (falling(n, 20, dtype, seed) * dtype(1 + seed) for seed in (0, 1))
    x[:, 3] = y[:, 3] = y[:, 4] = 2
    streams = [IncrementalPCA(2).partial_fit(backend(rows)) for rows in (x, y)]
    for pair in (
        streams,
        [each.moments() for each in streams],
        [PCA(standardize=True).fit(backend(x)), PCA().fit(y)],
    ):
        assert_each_close(stats.frechet_distance(*pair), frechet(x, y), PROMISE[dtype])
    assert 0 <= stats.frechet_distance(*streams[:1] * 2) < 1e-12


def test_frechet_distance_of_nearly_equal_steep_sets():
    x = planted(200, 40, np.geomspace(1, 1e-5, 40))
    found = stats.frechet_distance(
        IncrementalPCA().fit(x), IncrementalPCA().fit(1.001 * x)
    )
    assert_each_close(found, 1e-6 * x.var(axis=0, ddof=1).sum(), 1e-6)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: PCA(2).fit(X), "discarded"),
        (lambda: PCA().fit(X[:, :5]), "6 and 5 features"),
        (lambda: IncrementalPCA(center=False).fit(X), "center=False"),
        (lambda: IncrementalPCA(center=False).fit(X).moments(), "center=False"),
        (lambda: IncrementalPCA(stack_axis=0).fit(STACK), "unstack"),
        (lambda: IncrementalPCA().fit(X.view(c8)), "Complex"),
        (lambda: PCA(feature_weight=[0, 1, 1, 1, 1, 1]).fit(X), "every feature"),
    ],
)
def test_frechet_distance_refuses(other, words):
    with pytest.raises(ValueError, match=words):
        stats.frechet_distance(PCA().fit(X), other())
