"""The plan chooses a pass and a search that need no repeating."""

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    f8,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host
from real_spectra import like_real
from sliced import Sliced
from steps import record_steps

from anypca import PCA, IncrementalPCA
from anypca._data import matrix_of
from anypca._fit.plan import make_plan
from anypca._options import Options


@pytest.fixture
def steps(monkeypatch):
    return record_steps(monkeypatch)


def assert_whitens(fitted, x, count, tol):
    """Assert that the first so many variances are right, and their scores uncorrelated."""
    right, v = reference(x), host(fitted.components_)
    assert_each_close(fitted.explained_variance_[:count], right.variances[:count], tol)
    assert_close_to_scale(v @ v.T, np.eye(len(v)), 100 * np.finfo(x.dtype).eps)
    white = right.z @ v[:count].T / np.sqrt(right.variances[:count] * (len(x) - 1))
    assert_close_to_scale(white.T @ white, np.eye(count), tol)


@pytest.mark.parametrize(
    ("name", "dtype", "asked", "expected"),
    [
        ("sentence embeddings", f4, 50, ["float32", "solve"]),
        ("patch features", f4, 0.99, ["probed", "solve"]),
        ("patch features", f4, None, ["probed", "solve", "tail"]),
        ("patch features", f8, None, ["float64", "solve", "tail"]),
        ("image patches", f4, None, ["deflated", "solve", "tail"]),
        ("image patches", f8, None, ["float64", "solve", "tail"]),
    ],
)
def test_real_spectra_take_one_pass(steps, name, dtype, asked, expected):
    x = like_real(name, 16_000, f4).astype(dtype)
    fitted = PCA(asked).fit(x)
    assert steps.names == expected
    count = min(fitted.n_components_, x.shape[1] - (name == "patch features"))
    assert_whitens(fitted, x, count, PROMISE[dtype])
    assert_same_fit(PCA(asked).fit(x), fitted, 0)


def test_many_rows_do_not_tempt_the_plan_to_skip_deflation():
    rows = like_real("image patches", 5000)
    data = matrix_of(np.broadcast_to(rows, (400, *rows.shape)), -1, fitting=True)
    options = Options(n_components=None, center=True, standardize=False, ddof=1)
    assert len(make_plan(data, options, data.spec).how.kernel.deflation.directions)


@pytest.mark.parametrize(("d", "power"), [(40, 1.5), (200, 3)])
def test_a_spectrum_too_steep_for_float32_starts_in_float64(steps, d, power):
    x = planted(8000, d, np.arange(1, d + 1) ** -float(power)).astype(f4)
    found = PCA(30 if d == 40 else 150).fit(x).explained_variance_
    assert steps.names[:2] == ["float64", "solve"]
    assert_each_close(found[:20], reference(x).variances[:20], 1e-4)


def test_a_sample_that_misleads_costs_only_time(steps):
    x = normal_rows(6000, 130)
    x[100] += 1e5 * normal_rows(1, 130, 2)[0]
    fitted = PCA().fit(x.astype(f4))
    assert steps.names[:4] == ["probed", "solve", "float64", "solve"]
    assert_each_close(
        fitted.explained_variance_, reference(x.astype(f4)).variances, 1e-4
    )


@pytest.mark.parametrize("standardize", [False, True])
def test_dead_columns_need_no_second_pass(steps, standardize):
    x = (normal_rows(5000, 40) * np.r_[1e-33, 1e-8, np.ones(38)]).astype(f4)
    fitted = PCA(10, standardize=standardize).fit(x)
    assert steps.names == ["float32", "solve"]
    right = reference(x, standardize=standardize)
    assert_each_close(fitted.explained_variance_, right.variances[:10], 1e-5)
    if standardize:
        assert_each_close(fitted.scale_, right.scale, 1e-5)


# The error of a float32 mean could make up all of the second, so a thin product cannot do.
@pytest.mark.parametrize(
    ("deviation", "later"), [(3e-5, ["tail"]), (1e-6, ["float64", "solve"])]
)
def test_a_variance_below_the_promise_is_still_resolved(steps, deviation, later):
    x = planted(8000, 130, np.r_[np.geomspace(1, 0.05, 129), deviation]).astype(f4)
    found = PCA().fit(x).explained_variance_
    assert steps.names == ["probed", "solve", *later]
    assert_each_close(found, reference(x).variances, 2e-9 / deviation)


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_a_table_in_mixed_units_is_solved_once(steps, name):
    x = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")().data
    fitted = PCA().fit(x)
    assert "refine" not in steps.names
    assert name != "wine" or steps.names == ["float64", "solve"]
    assert_whitens(fitted, x, x.shape[1], 1e-8)


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_moments_in_mixed_units_are_solved_once(steps, name):
    x = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")().data
    assert_whitens(IncrementalPCA().fit(x), x, x.shape[1], 1e-8)
    assert_whitens(PCA().fit_covariance(np.cov(x.T), len(x)), x, x.shape[1], 1e-8)
    x[0, -1] = np.nan
    assert PCA(missing="em").fit(x).n_iter_ > 1
    assert not {"tail", "refine"} & set(steps.names)


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("token activations", 0.95, [64]),
        ("token activations", 50, [64]),
        ("token activations", 0.99, ["eigh"]),
        ("sentence embeddings", 0.3, [32]),
        ("sentence embeddings", 0.95, ["eigh"]),
        ("sentence embeddings", "kaiser", ["eigh"]),
    ],
)
def test_a_matrix_is_searched_once(steps, name, asked, expected):
    x = like_real(name, 3000)
    found = PCA(asked, svd_solver="covariance_eigh").fit(x).explained_variance_
    assert steps.searches == expected
    assert_each_close(found, reference(x).variances[: len(found)], 1e-4)


def test_a_sample_says_whether_krylov_will_pay(steps):
    x = falling(2800, 2800)
    assert PCA(0.3).fit(x).solver_ == "krylov"
    steps.clear()
    assert PCA(0.7).fit(x).solver_ == "covariance_eigh"
    assert steps.names == ["float32", "solve"]
    x[:, 0] *= 1e3
    steps.clear()
    assert PCA(3).fit(x).solver_ == "krylov"
    assert steps.names == ["float64", "solve"]


def test_all_components_of_wide_data_start_in_float64(steps):
    x = falling(120, 2000)
    fitted = PCA().fit(x)
    assert steps.names == ["float64", "solve"]
    assert_whitens(fitted, x, 119, 1e-4)


@pytest.mark.only("numpy", "torch-cpu")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
@pytest.mark.parametrize("route", ["fit", "file", "stream"])
def test_bytes_are_multiplied_exactly(backend, steps, dtype, route):
    low, high = (
        (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    rng = np.random.default_rng(0)
    # Mostly at the ends of the range, the products make the largest sums that they can.
    x = rng.choice([low, low + 1, high], (9000, 120), p=[0.9, 0.05, 0.05]).astype(dtype)
    x[:, 0], x[:, 1], x[5, 1] = high, high, low
    if route == "stream":
        fitted = IncrementalPCA(39).fit_batches(map(backend, np.split(x, 9)))
    else:
        fitted = PCA(39).fit(Sliced(x, 3000) if route == "file" else backend(x))
    found = host(fitted.explained_variance_)
    assert "bytes" in steps.names
    assert found.dtype == f8
    assert_each_close(found, reference(x).variances[:39], 1e-11)
    assert_close_to_scale(fitted.mean_, x.mean(axis=0), 1e-15)
