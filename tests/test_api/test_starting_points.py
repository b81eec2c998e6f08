"""Feature weights, a given covariance, fading streams, signs, and the rules for k."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from answers import (
    SOLVERS,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host

from anypca import PCA, IncrementalPCA, load
from anypca._fit import n_components as thresholds

X = falling(60, 6)
W = np.array([4, 0, 1, 0.25, 9, 1])
SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("standardize", [False, True])
def test_feature_weights(backend, standardize):
    plain, options = reference(X, standardize=standardize), {"standardize": standardize}
    right, options["feature_weight"] = reference(plain.z * W**0.5), backend(W)
    fits = [PCA(**options, svd_solver=solver) for solver in SOLVERS[1:]]
    fits += IncrementalPCA(**options), IncrementalPCA(**options, sketch_size=7)
    for fitted in fits:
        assert_close_to_scale(
            scores := fitted.fit_transform(backend(X)), right.scores(5), 1e-4
        )
        assert_close_to_scale(
            fitted.inverse_transform(scores), np.where(W > 0, X, plain.mean), 1e-5
        )
    if standardize:
        assert_each_close(fitted.scale_, plain.scale, 1e-5)
    else:
        assert fitted.scale_ is None
    fitted = PCA(2, **options).fit(backend(X))
    assert_each_close(fitted.noise_variance_, right.variances[2:].sum() / 3, 1e-4)
    fitted.save(file := io.BytesIO())
    assert_close_to_scale(
        load(io.BytesIO(file.getvalue())).fit(X).transform(X), right.scores(2), 1e-4
    )


@pytest.mark.parametrize("weights", [W[:5], -W, 0 * W, W * np.nan])
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_bad_feature_weights(estimator, weights):
    with pytest.raises(ValueError, match="feature_weight"):
        estimator(2, feature_weight=weights).fit(X)


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True, "ddof": 0}, {"center": False}]
)
def test_fit_covariance(backend, options):
    matrix = np.cov(X.T, ddof=options.get("ddof", 1)).astype(f4)
    fitted = PCA(3, **options).fit_covariance(
        backend(matrix), 60, backend(X.mean(axis=0))
    )
    assert_same_fit(fitted, PCA(3, **options).fit(X), 1e-5)
    assert backend.holds(fitted.components_, f4)


def test_a_matrix_that_is_no_covariance():
    impossible = np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]])
    for matrix, mean, cause in (
        (np.triu(abs(impossible)), None, "not symmetric"),
        (impossible * np.outer(*[[1e6, 1, 1e-6]] * 2), None, "semi-definite.*-0.8"),
        (np.diag([1, -1e-9]), None, "semi-definite"),
        (X, None, "square"),
        (np.eye(3) * np.nan, None, "finite"),
        (np.eye(3), [1, 2], "mean has shape"),
    ):
        with pytest.raises(ValueError, match=cause):
            PCA().fit_covariance(matrix, 50, mean)


@pytest.mark.parametrize("k", [2, 4, None])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_matrix_that_is_slightly_indefinite(backend, dtype, k, standardize):
    matrix = np.array(
        [[1, 0.9, 0.7, 0.2], [0.9, 1, 0.3, 0.4], [0.7, 0.3, 1, 0.1], [0.2, 0.4, 0.1, 1]]
    )
    values, vectors = (each[..., ::-1] for each in np.linalg.eigh(matrix))
    assert -0.05 < values[-1] < -0.01
    with pytest.warns(RuntimeWarning, match=f"eigenvalue {values[-1]:.2g}"):
        fitted = PCA(k, standardize=standardize).fit_covariance(
            backend(matrix.astype(dtype)), 100
        )
    assert_close_to_scale(fitted.explained_variance_, values.clip(0)[:k], 1e-5)
    cosines = host(fitted.components_)[:2] @ vectors[:, :2]
    assert_close_to_scale(abs(cosines), np.eye(2), 1e-5)
    assert fitted.noise_variance_ >= 0


@pytest.mark.parametrize("sketch_size", ["auto", 6])
def test_half_life_whatever_the_batches(backend, sketch_size):
    x, mask = X + np.arange(60, dtype=f4)[:, None] / 20, np.arange(60) % 5 > 0
    right = reference(x[mask], 0.5 ** (np.arange(48)[::-1] / 10))
    for cuts in ([], [1, 30]):
        stream = IncrementalPCA(3, half_life=10, sketch_size=sketch_size)
        for rows in np.split(np.arange(60), cuts):
            stream.partial_fit(backend(x[rows]), sample_weight=mask[rows])
            stream.save(io.BytesIO())
        assert_each_close(stream.explained_variance_, right.variances[:3], 1e-5)
        assert_close_to_scale(stream.mean_, right.mean, 1e-5)
        assert_each_close(stream.n_samples_seen_, (1 - 0.5**4.8) / (1 - 0.5**0.1), 1e-5)


def test_half_life_forgets_a_long_past():
    stream = IncrementalPCA(2, half_life=4).partial_fit(1e3 * normal_rows(5000, 6))
    rows = np.tile(X, (100, 1))
    right = reference(rows[-600:], 0.5 ** (np.arange(600)[::-1] / 4))
    assert_each_close(
        stream.partial_fit(rows).explained_variance_, right.variances[:2], 1e-5
    )
    with pytest.raises(ValueError, match="half_life"):
        stream.merge(IncrementalPCA().fit(X))


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_align(backend, estimator):
    fitted, right = estimator(3).fit(backend(X)), reference(X)
    turned = fitted.align(right.components[:2] * [[-1], [1]] + 0.1 * normal_rows(2, 6))
    assert_close_to_scale(
        turned.transform(backend(X)), right.scores(3) * [-1, 1, 1], 1e-4
    )
    assert_close_to_scale(fitted.transform(backend(X)), right.scores(3), 1e-4)
    again = pickle.loads(pickle.dumps(PCA(4).fit(X[5:]).align(turned)))
    assert (again.components_[:3] * host(turned.components_)).sum(axis=1).min() > 0.5
    with pytest.raises(ValueError, match=r"not \(k, 6\)"):
        fitted.align(np.eye(5))


@pytest.mark.parametrize("rule", ["parallel", "gavish-donoho", "rank"])
@pytest.mark.parametrize("shape", [(200, 30), (40, 150)], ids=str)
def test_a_planted_rank_is_recovered(backend, rule, shape):
    x = planted(*shape, [9, 8, 7, 6]) + (rule != "rank") * normal_rows(*shape, 7)
    for estimator in (PCA, IncrementalPCA):
        assert estimator(rule).fit(backend(x.astype(f4))).n_components_ == 4


def test_noise_passes_the_parallel_threshold_once_in_twenty():
    threshold = (
        PCA("parallel", standardize=True).fit(normal_rows(50, 8))._model().thresholds[0]
    )
    firsts = [
        np.linalg.eigvalsh(np.corrcoef(normal_rows(8, 50, s)))[-1] for s in range(2000)
    ]
    assert 0.025 < np.mean(firsts > threshold) < 0.08


def test_the_published_gavish_donoho_factor():
    assert_each_close(thresholds.gavish_donoho(np.ones(50), 50, 50) ** 0.5, 2.858, 1e-3)


def test_format_2():
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    right = reference(rows[:, :3] * [1, 2, 3]).scores(2)
    rows[:, 3] = np.nan
    saved = (
        load(SAVED / "pca-2.safetensors"),
        pickle.loads((SAVED / "pca-2.pickle").read_bytes()),
    )
    for fitted in saved:
        assert_close_to_scale(fitted.transform(rows.reshape(-1, 2, 2)), right, 1e-12)
        assert np.isnan(fitted.mean_[3])


def test_mle_counts_rows_by_their_weights():
    x = planted(300, 20, [9, 7, 5]) + normal_rows(300, 20, 4)
    assert PCA("mle").fit(x, sample_weight=np.ones(300)).n_components_ == 3
    with pytest.raises(ValueError, match="n_samples=1 .*sum of the weights"):
        PCA("mle", ddof=0).fit(x, sample_weight=np.full(300, 1 / 300))


@pytest.mark.parametrize("rule", ["parallel", "gavish-donoho"])
def test_rows_that_have_faded_are_no_evidence(rule):
    x = (
        normal_rows(20_000, 80)
        * np.r_[3, 3, np.ones(78)]
        @ np.linalg.qr(normal_rows(80, 80, 1))[0]
    )
    stream = IncrementalPCA(rule, half_life=50).fit_batches(np.split(x, 4))
    assert stream.n_components_ == 2


def test_a_half_life_too_short_for_a_variance_is_named():
    with pytest.raises(ValueError, match=r"after half_life, sums to 1.*ddof=1"):
        IncrementalPCA(1, half_life=0.01).fit(X)


def test_the_parallel_threshold_of_large_data_is_a_high_percentile(monkeypatch):
    monkeypatch.setattr(thresholds, "_MOST", 60)  # as few draws as large data gets
    threshold = thresholds.horn(np.ones(8), 49, seed=0)[0]
    noise = (np.corrcoef(normal_rows(8, 50, seed)) for seed in range(2000))
    firsts = np.array([np.linalg.eigvalsh(matrix)[-1] for matrix in noise])
    assert 0.02 < np.mean(firsts > threshold) < 0.13


@pytest.mark.parametrize("rule", ["parallel", "gavish-donoho"])
def test_rows_of_almost_no_weight_do_not_make_noise_into_components(rule):
    x, w = normal_rows(500, 30), np.where(np.arange(500) < 40, 1, 1e-6)
    stream = IncrementalPCA(rule)
    for rows in np.split(np.arange(500), [20, 300]):
        stream.partial_fit(x[rows], sample_weight=w[rows]).save(file := io.BytesIO())
        stream = load(io.BytesIO(file.getvalue()))
    assert stream.n_components_ == 1
    assert PCA(rule).fit(x, sample_weight=w).n_components_ == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_rank_of_a_float32_covariance(backend, seed):
    x = (normal_rows(200, 3, seed) @ normal_rows(3, 10, seed + 1)).astype(f4)
    z = x - x.mean(axis=0)
    for matrix in (np.cov(x.T).astype(f4), z.T @ z / 199):
        assert PCA("rank").fit_covariance(backend(matrix), 200).n_components_ == 3
        with pytest.warns(RuntimeWarning, match="7 of 10 components"):
            fitted = PCA(whiten=True).fit_covariance(backend(matrix), 200)
        assert not host(fitted.transform(backend(x)))[:, 3:].any()


def test_a_float32_covariance_keeps_its_small_columns(backend):
    x = (falling(200, 6) * np.geomspace(1, 1e-6, 6)).astype(f4)
    fitted = PCA("rank").fit_covariance(backend(np.cov(x.T).astype(f4)), 200)
    assert_each_close(fitted.explained_variance_[:4], reference(x).variances[:4], 1e-4)


def test_faded_rows_count_as_their_effective_number():
    x = falling(3000, 6)
    stream = IncrementalPCA(2, half_life=100).fit_batches(np.split(x, 3))
    w = 0.5 ** (np.arange(3000) / 100)
    header = json.loads(stream.state_dict()["anypca"])
    assert header["local"]["live"] == pytest.approx(w.sum() ** 2 / (w @ w), abs=1)
