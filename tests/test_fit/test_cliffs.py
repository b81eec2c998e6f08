"""Ordinary calls that must not cost far more than their neighbours do."""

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
    f8,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host
from cases import pick, run_cases
from sparse_input import sparse_maker
from steps import record_steps

from anypca import PCA, pca, svd
from anypca._solvers.operator import CovarianceOperator


@pytest.fixture
def steps(monkeypatch):
    return record_steps(monkeypatch)


def thin_product(n, d, rank, dtype, rows=normal_rows):
    return ((rows(n, rank) * np.geomspace(1, 0.05, rank)) @ rows(rank, d, 1)).astype(
        dtype
    )


@pytest.mark.parametrize("k", [8, 12])
@pytest.mark.parametrize("shape", [(2_000, 100), (100, 2_000)], ids=str)
def test_svd_at_and_above_the_rank_takes_one_solve(backend, dtype, steps, shape, k):
    x = thin_product(*shape, 8, dtype)
    u, s, vh = map(host, svd(backend(x), k))
    assert steps.names.count("solve") == 1
    assert "refine" not in steps.names
    right = np.linalg.svd(x.astype(f8), compute_uv=False)
    assert_each_close(s[:8], right[:8], PROMISE[dtype] / 2)
    assert (s[8:] <= 10 * np.finfo(dtype).eps * s[0]).all()
    for rows in (u.T, vh):
        assert_close_to_scale(rows @ rows.T, np.eye(k), PROMISE[dtype] / 10)
    assert_close_to_scale(u * s @ vh, x, PROMISE[dtype] / 10)


@pytest.mark.only("numpy", "torch-cpu", "cupy")
@pytest.mark.parametrize("k", [8, 12])
def test_krylov_finishes_at_and_above_the_rank(backend, dtype, k):
    x = thin_product(600, 500, 8, dtype)
    fitted = PCA(k, svd_solver="krylov").fit(backend(x))
    assert fitted.solver_ == "krylov"
    right = reference(x)
    assert_each_close(
        fitted.explained_variance_[:8], right.variances[:8], PROMISE[dtype]
    )
    assert_close_to_scale(fitted.components_[:8], right.components[:8], PROMISE[dtype])
    assert not host(fitted.explained_variance_)[8:].any()
    assert fitted.noise_variance_ == 0


@pytest.mark.only("numpy", "torch-cpu")
def test_a_faint_direction_is_not_taken_for_null(backend, cases):
    def run(rng, notes):
        n, d = pick(rng, [(3_000, 96), (96, 3_000), (700, 600)])
        rank, faint = rng.integers(1, 20), 10 ** rng.uniform(-4, -2)
        rows, dtype = pick(rng, [(normal_rows, f4), (complex_rows, c8)])
        deviations = np.r_[np.geomspace(1, 0.1, rank), faint]
        x = (planted(n, d, deviations, rng.integers(99), rows) * 7).astype(dtype)
        options = {
            "center": pick(rng, (True, False)),
            "standardize": rng.random() < 0.3,
        }
        w = pick(rng, (None, rng.integers(0, 3, n)))
        notes.extend([x.shape, dtype, rank, faint, options, w is None])
        right = reference(x, w, **options).variances
        fitted = PCA(rank + 3, **options).fit(backend(x), sample_weight=w)
        covered = np.flatnonzero(right[: rank + 3] >= 1e-8 * right[0])
        assert_each_close(
            host(fitted.explained_variance_)[covered], right[covered], 1e-4
        )
        fewer = PCA(int(rank), **options).fit(backend(x), sample_weight=w)
        assert_each_close(fewer.noise_variance_, right[rank:].sum() / (d - rank), 1e-2)

    run_cases(cases, run)


def test_a_column_in_tiny_units_is_not_taken_for_rounding():
    x = thin_product(3_000, 96, 4, f4)
    x[:, 0] = 1e-7 * normal_rows(3_000, 1, 2)[:, 0]
    assert_each_close(
        PCA(6).fit(x).explained_variance_[4], reference(x).variances[4], 1e-2
    )


def test_a_looser_tol_takes_fewer_products(monkeypatch):
    x, real, counts = falling(1_500, 1_200), CovarianceOperator.__call__, []

    def counting(operator, block):
        counts[-1] += len(block)
        return real(operator, block)

    monkeypatch.setattr(CovarianceOperator, "__call__", counting)
    for tol in (1e-5, 1e-3, 1e-2, 1e-1):
        counts.append(0)
        fitted = PCA(40, svd_solver="krylov", tol=tol).fit(x)
        assert_each_close(fitted.explained_variance_, 1 / np.arange(1, 41), tol)
    assert counts == sorted(counts, reverse=True)
    assert counts[-1] < counts[0]


def test_pca_does_not_resolve_the_variance_that_it_discards(steps):
    x = planted(3_000, 96, [1, 1, 0.5, 1e-3]).astype(f4)
    assert_each_close(pca(x, 3).explained_variance, reference(x).variances[:3], 1e-4)
    assert steps.names == ["float32", "solve"]


@pytest.mark.parametrize("form", ["dense", "sparse", "wide"])
@pytest.mark.parametrize("standardize", [False, True])
def test_few_columns_with_a_weight(backend, is_complex, form, standardize):
    n = 9 if form == "wide" else 200
    x = falling(n, 60) + (1j * falling(n, 60, seed=1) if is_complex else 0)
    x[normal_rows(n, 60) > 0.5] = 0
    weights, w = (
        np.where(np.arange(60) % 5 == 2, np.arange(60) / 9, 0),
        1 + np.arange(n) % 3,
    )
    if form == "sparse" and backend.library not in ("numpy", "torch", "cupy"):
        pytest.skip("this library has no sparse matrix")
    given = sparse_maker(backend)(x) if form == "sparse" else backend(x)
    fitted = PCA(4, feature_weight=weights, standardize=standardize)
    fitted.fit(given, sample_weight=w)
    whole = reference(x, w, standardize=standardize)
    right = reference(whole.z * weights**0.5, w)
    assert_each_close(fitted.explained_variance_, right.variances[:4], 1e-4)
    assert_close_to_scale(fitted.components_, right.components[:4], 1e-4)
    assert_close_to_scale(fitted.mean_, whole.mean, 1e-6)
    assert_close_to_scale(fitted.transform(given), right.scores(4), 1e-4)
    assert_each_close(fitted.noise_variance_, right.variances[4:].sum() / 8, 1e-2)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_columns_without_weight_take_no_part_in_the_solver(backend, form):
    x, weights = falling(1_500, 1_200), np.arange(1_200) % 100 == 0
    given = sparse_maker(backend)(x) if form == "sparse" else x
    fitted = PCA(feature_weight=weights)
    assert allocated(lambda: fitted.fit(given)) < 2 * 8 * 1_200**2  # two covariances
    assert_same_fit(
        fitted,
        PCA(12, feature_weight=weights).fit_covariance(np.cov(x.T), 1_500, x.mean(0)),
        1e-5,
    )
