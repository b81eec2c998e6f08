"""Sparse input as users have it. test_properties.py crosses it with the options."""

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
    reference,
)
from sparse_input import sparse_maker

from anypca import PCA, IncrementalPCA, pca
from anypca._solvers.operator import CovarianceOperator as Operator

pytestmark = pytest.mark.only("numpy", "torch", "cupy")
X = falling(200, 40) * (normal_rows(200, 40, 5) > 1)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("kind", [bool, np.int64, f4])
def test_scipy_formats(form, kind):
    sparse = pytest.importorskip("scipy.sparse")
    x = (50 * X).astype(kind)
    assert_same_fit(PCA(3).fit(sparse.csr_array(x).asformat(form)), PCA(3).fit(x), 1e-5)


def test_repeated_entries_add_up_and_stay():
    sparse = pytest.importorskip("scipy.sparse")
    x = sparse.csr_matrix(([1.0, 2, 5, 1], [0, 0, 1, 1], [0, 2, 3, 4]), (3, 2))
    assert_same_fit(PCA(2).fit(x), PCA(2).fit([[3, 0], [0, 5], [0, 1]]), 1e-12)
    assert x.nnz == 4


def test_every_entry_point(backend):
    x, right = sparse_maker(backend)(X), reference(X)
    stream = IncrementalPCA(3).partial_fit(x)
    for scores in (PCA(3).fit_transform(x), stream.transform(x), pca(x, 3).scores):
        assert backend.holds(scores, f4)
        assert_close_to_scale(scores, right.scores(3), 1e-4)
    assert_close_to_scale(stream.score_samples(x), right.log_density(3), 1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_full_column_with_a_large_mean(backend, solver):
    rows = X.copy()
    rows[:, 7] = 1e4 + normal_rows(200, 1)[:, 0]
    x, right = sparse_maker(backend)(rows), reference(rows)
    fitted = PCA(3, svd_solver=solver).fit(x)
    assert_each_close(fitted.explained_variance_, right.variances[:3], 1e-5)
    assert_close_to_scale(fitted.transform(x), right.scores(3), 1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_nothing_stored(backend, solver):
    x = sparse_maker(backend)(0 * X)
    assert not PCA(2, svd_solver=solver).fit_transform(x).any()


@pytest.mark.parametrize("solver", SOLVERS)
def test_nan_is_found_or_masked(backend, solver):
    rows, mask = X.copy(), np.arange(200) != 9
    rows[9, 4] = np.nan
    x, fitted = sparse_maker(backend)(rows), PCA(2, svd_solver=solver)
    with pytest.raises(ValueError, match="NaN.*row 9, column 4"):
        fitted.fit(x)
    assert_same_fit(fitted.fit(x, sample_weight=mask), PCA(2).fit(X[mask]), 1e-5)


@pytest.mark.parametrize("turned", [False, True])
def test_a_column_of_incomes_forces_no_dense_matrix(wide_backend, turned):
    rng = np.random.default_rng(0)
    rows = np.eye(400)[(400 * rng.random(2000) ** 3).astype(int)]
    rows[:, -1] = rng.lognormal(10, 0.5, 2000)
    rows[:, -2] += turned * rows[:, -1]
    fitted, right = PCA(6).fit(sparse_maker(wide_backend)(rows)), reference(rows)
    assert fitted.solver_ == "krylov"
    assert_each_close(fitted.explained_variance_, right.variances[:6], 1e-8)
    assert_close_to_scale(fitted.components_, right.components[:6], 1e-7)
    assert_each_close(fitted.noise_variance_, right.variances[6:].mean(), 1e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sizes", [(5e4, 3e5, 40), (3e7,), (3e10,)])
def test_columns_of_any_size_force_no_dense_matrix(dtype, sizes):
    # Incomes and ages, or a time in seconds or milliseconds, beside one-hot columns.
    sparse, rng = pytest.importorskip("scipy.sparse"), np.random.default_rng(0)
    one_hot = np.eye(400)[(400 * rng.random(2000) ** 3).astype(int)]
    large = rng.lognormal(size=(2000, len(sizes))) + 50 * (len(sizes) == 1)
    rows = np.c_[large * sizes, one_hot].astype(dtype)
    # An SVD that also computes vectors blurs values that are this far below the first.
    right = np.linalg.svd(reference(rows).z, compute_uv=False) ** 2 / 1999
    fitted = PCA(10).fit(sparse.csr_array(rows))
    assert fitted.solver_ == "krylov"
    assert_each_close(fitted.explained_variance_, right[:10], 1e-6)
    assert_each_close(fitted.noise_variance_, right[10:].mean(), 1e-3)


def test_kaiser_is_refused_at_once_only_if_it_cannot_be_held(monkeypatch):
    sparse, passes, real = pytest.importorskip("scipy.sparse"), [], Operator.__call__
    monkeypatch.setattr(Operator, "__call__", lambda *a: passes.append(1) or real(*a))
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**28)
    x = sparse.random(
        40_000, 20_000, 5e-4, "csr", random_state=np.random.default_rng(0)
    )
    few = x @ sparse.diags(np.where(np.arange(20_000) < 12, 1e3, 1))
    assert PCA("kaiser").fit(few).n_components_ == 12
    passes.clear()
    with pytest.raises(MemoryError, match="ask for at most"):
        PCA("kaiser").fit(x)
    assert len(passes) <= 6


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda fitted, x: fitted.get_covariance(), "Use components_"),
        (lambda fitted, x: fitted.get_precision(), "Use components_"),
        (lambda fitted, x: fitted.to_projection().affine(), "Call transform"),
        (lambda fitted, x: fitted.residual(x), "fewer rows"),
        (lambda fitted, x: fitted.transform(x), "fewer rows"),
    ],
)
def test_a_result_that_cannot_be_held_is_refused(monkeypatch, call, remedy):
    x = pytest.importorskip("scipy.sparse").diags(
        1 / np.arange(1, 12_001), format="csr"
    )
    fitted = PCA(2, whiten="zca").fit(x)
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**29)
    with pytest.raises(MemoryError, match=f"12,000 × 12,000 needs.*{remedy}"):
        call(fitted, x)


def test_a_fraction_that_cannot_be_held_is_refused_at_once(monkeypatch):
    sparse, passes, real = pytest.importorskip("scipy.sparse"), [], Operator.__call__
    monkeypatch.setattr(Operator, "__call__", lambda *a: passes.append(1) or real(*a))
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**30)
    with pytest.raises(MemoryError, match="ask for at most 2.. components"):
        PCA(0.95).fit(sparse.eye(30_000, format="csr"))
    assert len(passes) <= 2


@pytest.mark.parametrize("error", [MemoryError, np.linalg.LinAlgError])
def test_a_solver_that_fails_is_explained(monkeypatch, error):
    def eigh(*_):
        raise error("deep inside")

    monkeypatch.setattr(np.linalg, "eigh", eigh)
    with pytest.raises(error, match=r"\(deep inside\)\. (Ask|Try)"):
        PCA(2).fit(X)


def test_refusals():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(ValueError, match="features last"):
        PCA(2, feature_axis=0).fit(sparse.csr_array(X))
    with pytest.raises(ValueError, match="must be 2-D"):
        PCA(2).fit(sparse.coo_array(X[0]))
