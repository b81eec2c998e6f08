"""Residuals, partial whitening, and fits frozen as a `Projection`."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    normal_rows,
    reference,
)
from backends import host
from sparse_input import sparse_maker

from anypca import PCA, IncrementalPCA, Projection, load, pca, stats

X = falling(40, 8)
SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("k", [2, 6])
def test_residual(backend, standardize, k):
    x, right = backend(X + f4(1000)), reference(X + f4(1000), standardize=standardize)
    rest = (right.z - right.scores(k) @ right.components[:k]) * right.scale
    fitted = PCA(k, whiten=True, standardize=standardize).fit(x)
    for each in (fitted, fitted.to_projection()):
        assert backend.holds(each.residual(x), f4)
        assert_close_to_scale(each.residual(x), rest, 1e-4)


@pytest.mark.only("torch")
def test_a_half_residual_is_rounded_once(backend):
    x = backend(
        (normal_rows(200, 16) + 300 * normal_rows(200, 1, 1)).astype(f4)
    ).bfloat16()
    right = reference(host(x))
    found = PCA(1).fit(x).residual(x)
    assert found.dtype == x.dtype
    assert_close_to_scale(
        found, right.z - right.scores(1) @ right.components[:1], 2**-8
    )


@pytest.mark.only("numpy", "torch")
def test_statistics_of_half_rows_are_float32(backend):
    rows = (normal_rows(200, 50) * 100).astype("f2")
    x, right = backend(rows), reference(rows.astype(f4))
    fitted = PCA(5).fit(x)
    assert backend.holds(fitted.score_samples(x), f4)
    assert_each_close(fitted.score_samples(x), right.log_density(5), 1e-5)
    assert_each_close(
        stats.q_residuals(fitted, x), (right.scores(50)[:, 5:] ** 2).sum(axis=1), 1e-4
    )


@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.parametrize("power", [0, 0.25])
def test_whiten_power(backend, whiten, power):
    options = {"whiten": whiten, "whiten_eps": 0.1, "whiten_power": power}
    x, right = backend(X), reference(X)
    scores = right.scores(8) / (right.variances + 0.1) ** power
    scores = scores @ right.components if whiten == "zca" else scores
    assert_close_to_scale(pca(x, 8, **options).scores, scores, 1e-4)
    fits = PCA(**options).fit(x), IncrementalPCA(**options).fit(x)
    for fitted in (*fits, Projection.from_data(x, 8, **options)):
        assert_close_to_scale(fitted.transform(x), scores, 1e-4)
        assert_close_to_scale(fitted.inverse_transform(fitted.transform(x)), X, 1e-5)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("d", [30, 100])
def test_zca_with_an_eps_keeps_the_null_space(backend, standardize, d):
    rows, new = normal_rows(20, d) + 50, normal_rows(1, d, 1) + 50
    right = reference(host(backend(rows)), standardize=standardize)
    values, vectors = np.linalg.eigh(np.cov(right.z.T) + 0.01 * np.eye(d))
    z = (host(backend(new)) - right.mean) / right.scale
    options = {"whiten": "zca", "whiten_eps": 0.01, "standardize": standardize}
    fitted = PCA(**options).fit(backend(rows))
    frozen = Projection.from_data(backend(rows), None, **options)
    for each in (fitted, fitted.to_projection(), frozen):
        scores = each.transform(backend(new))
        assert_close_to_scale(scores, z @ vectors / values**0.5 @ vectors.T, 1e-4)
        assert_close_to_scale(each.inverse_transform(scores), new, 1e-5)
    fewer = PCA(5, **options).fit(backend(rows)).transform(backend(new))
    assert np.linalg.norm(host(fewer)) < 10


@pytest.mark.only("numpy", "torch-cpu", "cupy")
def test_sparse_rows(backend):
    rows = X * (X > 0)
    fitted, x = PCA(2).fit(rows), sparse_maker(backend)(rows)
    assert_close_to_scale(fitted.residual(x), fitted.residual(rows), 1e-5)
    assert_close_to_scale(
        Projection.from_data(x, 2).transform(x), fitted.transform(rows), 1e-4
    )


def test_weights_of_a_stack(backend, dtype):
    x = np.stack([falling(12, 5, dtype, seed) for seed in range(4)]).reshape(
        2, 2, 12, 5
    )
    w = np.arange(12) < np.array([[[12], [9]], [[4], [7]]])
    found = pca(backend(x), 3, sample_weight=backend(w), whiten=True)
    for at in np.ndindex(2, 2):
        right = reference(x[at], w[at])
        assert_close_to_scale(
            host(found.scores)[at], right.scores(3, True), PROMISE[dtype]
        )
    x[1, 0, -1] = np.nan
    frozen = Projection.from_data(backend(x), 3, sample_weight=backend(w))
    assert_close_to_scale(frozen.components, found.components, PROMISE[dtype])
    with pytest.raises(ValueError, match=r"NaN.*row \(1, 0, 11\).*has no weight"):
        pca(backend(x), 3, sample_weight=backend(w))
    frozen = Projection.from_data(backend(x), 5, sample_weight=backend(w))
    assert (host(frozen.explained_variance)[1, 0] > 0).tolist() == [1, 1, 1, 0, 0]
    with pytest.warns(RuntimeWarning, match="2 of 5 components"):
        Projection.from_data(backend(x), 5, sample_weight=backend(w), whiten=True)


def test_a_frozen_stream(backend):
    maps = np.moveaxis(X.reshape(4, 10, 8), -1, 1)
    stream = IncrementalPCA(3, whiten=True, feature_axis=1).partial_fit(backend(maps))
    frozen, right = stream.to_projection(), reference(X).scores(3, True)
    stream.partial_fit(backend(2 * maps))
    assert_close_to_scale(
        frozen.transform(maps), np.moveaxis(right.reshape(4, 10, 3), -1, 1), 1e-4
    )
    assert_close_to_scale(frozen.transform(backend(X[0])), right[0], 1e-4)
    matrix, bias = frozen.affine()
    assert backend.holds(matrix, f4)
    assert_close_to_scale(X @ host(matrix) + host(bias), right, 1e-4)
    assert len(pickle.dumps(frozen.to(X))) < 1500
    for bad, cause in ((X[0, :5], "5 features"), (X[0] * np.nan, "NaN")):
        with pytest.raises(ValueError, match=cause):
            frozen.transform(backend(bad))


def test_a_stack_of_projections_broadcasts(backend):
    x = np.stack([X, X[::-1] * 2 + 1])
    frozen = Projection.from_data(backend(x), 2)
    assert_close_to_scale(
        frozen.transform(backend(x)), [reference(one).scores(2) for one in x], 1e-4
    )
    assert frozen.transform(backend(X[0])).shape == (2, 2)


def test_to_a_torch_device():
    torch, x = pytest.importorskip("torch"), X.astype(float) + 1e6
    fitted = PCA(2).fit(x)
    assert fitted.to("cpu").components_.dtype == torch.float64
    assert fitted.to_projection().to(torch.device("meta")).mean.is_meta


def test_a_projection_keeps_its_mean_on_a_narrow_device(backend):
    x = (X + 1e4).astype(f4)
    frozen = Projection.from_data(x.astype(float), 2).to(backend(x))
    assert_close_to_scale(frozen.transform(backend(x)), reference(x).scores(2), 1e-5)


def test_open_files():
    fitted, file = PCA(2, whiten=True, whiten_power=0.2).fit(X), io.BytesIO()
    fitted.save(file)
    assert_close_to_scale(
        load(io.BytesIO(file.getvalue())).transform(X), fitted.transform(X), 0
    )
    with pytest.raises(ValueError, match="truncated"):
        load(io.BytesIO(file.getvalue()[:-3]))


def test_a_pickled_projection_of_format_1():
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    frozen = pickle.loads((SAVED / "projection-1.pickle").read_bytes())
    assert_close_to_scale(
        frozen.transform(rows),
        reference(rows, standardize=True).scores(2, "zca"),
        1e-12,
    )
