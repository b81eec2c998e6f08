"""Missing values in tables that are singular, or in mixed units."""

import numpy as np
import pytest
from answers import assert_each_close, f4, normal_rows, reference
from backends import host
from stored import through_a_file

from anypca import PCA

datasets = pytest.importorskip("sklearn.datasets")
WINE, CULTIVARS = datasets.load_wine(return_X_y=True)
CANCER = datasets.load_breast_cancer().data
DIABETES = datasets.load_diabetes(scaled=False).data

# Each table has no more dimensions than components.
SINGULAR = {
    "constant": (np.c_[WINE, np.ones(178)], None),
    "duplicate": (np.c_[WINE, WINE[:, 0]], None),
    "duplicate of the largest": (np.c_[WINE, WINE[:, 12]], None),
    "one-hot": (np.c_[WINE, np.eye(3)[CULTIVARS]], None),
    "complement": (np.c_[DIABETES, 2 - DIABETES[:, 1]], 10),
    "blank pixels": (datasets.load_digits().data[:400], None),
}


def em(k=None, **options):
    return PCA(k, missing="em", **options)


def gap(x, row, column):
    x = x.copy()
    x[row, column] = np.nan
    return x


def with_gaps(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def regressed(x, row):
    """Fill a row by least squares on the complete table `x`."""
    seen, mean, filled = ~np.isnan(row), x.mean(axis=0), row.copy()
    slopes = np.linalg.lstsq((x - mean)[:, seen], (x - mean)[:, ~seen], 1e-11)[0]
    filled[~seen] = mean[~seen] + (row - mean)[seen] @ slopes
    return filled


def unexplained(x, column):
    """Return the deviation that the other columns leave in one, over its own."""
    z = x - x.mean(axis=0)
    y, others = z[:, column], np.delete(z, column, 1)
    return (y - others @ np.linalg.lstsq(others, y, 1e-11)[0]).std() / (y.std() or 1)


def assert_fills(found, right, x, tol):
    """Judge each column by its own spread."""
    spreads = np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    assert (abs(host(found) - right) / spreads).max() <= tol


@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_model_fills_by_regression(backend, dtype, name):
    x, k = SINGULAR[name]
    d = x.shape[1]
    rows = np.where(np.eye(d), np.nan, x[:d])
    found = em(k).fit(backend(x.astype(dtype))).impute(backend(rows.astype(dtype)))
    right = [regressed(x, row) for row in rows]
    assert_fills(found, right, x, 2e-3 if dtype == f4 else 1e-6)


@pytest.mark.parametrize("name", ["constant", "duplicate", "one-hot"])
def test_a_row_off_a_singular_models_subspace_is_filled_too(name):
    x, k = SINGULAR[name]
    row = gap(x, 0, 4)[0]
    row[-1] += 0.5
    assert_fills(em(k).fit(x).impute(row[None]), regressed(x, row), x, 1e-6)


@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.parametrize("column", [4, -1])
def test_a_singular_table_with_a_gap_converges(backend, dtype, name, column):
    x, k = SINGULAR[name]
    holed = gap(x, 0, column)
    fitted = em(k).fit(backend(holed.astype(dtype)))
    assert fitted.n_iter_ <= 15
    filled = np.r_[[regressed(x[1:], holed[0])], x[1:]]
    # A value that the others determine is restored. Any other is about the regression's.
    tol = 2e-3 + unexplained(x, column) / 4
    assert_fills(fitted.impute(backend(holed.astype(dtype))), filled, x, tol)
    assert_each_close(
        fitted.explained_variance_[:5], reference(filled).variances[:5], 2 / len(x)
    )


def gaussian_answers(x, k, rows):
    """Return the rows' fillings and log-likelihoods, by the covariance itself."""
    right, scale = reference(x), x.std(axis=0)
    variances = right.variances.copy()
    variances[k:] = variances[k:].mean() if k < len(variances) else 0
    v = right.components / scale
    matrix, filled, logs = (v.T * variances) @ v, (rows - right.mean) / scale, []
    for z in filled:
        seen = ~np.isnan(z)
        part = matrix[np.ix_(seen, seen)]
        pull = np.linalg.solve(part, z[seen])
        z[~seen] = matrix[np.ix_(~seen, seen)] @ pull
        volume = np.linalg.slogdet(2 * np.pi * part)[1] + 2 * np.log(scale[seen]).sum()
        logs.append(-(z[seen] @ pull + volume) / 2)
    return filled * scale + right.mean, np.array(logs)


@pytest.mark.parametrize("k", [10, 30])
def test_rows_in_mixed_units_need_no_float64(backend, k):
    rows = with_gaps(CANCER[:100], 0.05)
    filled, logs = gaussian_answers(CANCER, k, rows)
    fitted, given = em(k).fit(backend(CANCER.astype(f4))), backend(rows.astype(f4))
    if k < 30:  # each column then has its own noise, so apply that model in float64
        filled = fitted.to(rows).impute(rows)
    wrappers = [lambda method: method]
    if backend.name == "jax":
        wrappers.append(pytest.importorskip("jax").jit)
    for wrap in wrappers:
        assert_fills(wrap(fitted.impute)(given), filled, CANCER, 1e-3)
        errors = abs(host(wrap(fitted.score_samples)(given)) - logs)
        assert errors.max() < 3e-3
        assert errors[~np.isnan(rows).any(axis=1)].max() < 3e-4


def test_a_fit_in_mixed_units_needs_no_float64(backend):
    holed = gap(CANCER, 5, 3)
    given = backend(holed.astype(f4))
    found = em().fit(given).impute(given)[5, :]
    assert_fills(
        found,
        regressed(np.delete(CANCER, 5, 0), holed[5]),
        CANCER,
        unexplained(CANCER, 3) / 4,
    )
    assert_fills(found, em().fit(holed).impute(holed)[5], CANCER, 1e-3)


@pytest.mark.parametrize("k", [1, 2, 6])
def test_a_large_column_is_filled_within_its_range(backend, k):
    holed = backend(gap(WINE, 95, 12).astype(f4))  # the value was 937
    fitted = em(k).fit(holed)
    assert_each_close(fitted.explained_variance_[0], 99_202, 5e-3)
    for each in (fitted, through_a_file(fitted), PCA(k).fit(backend(WINE.astype(f4)))):
        assert 700 < host(each.impute(holed))[95, 12] < 1_150
    many = em(k).fit(backend(with_gaps(WINE, 0.1, 3).astype(f4)))
    assert_each_close(many.explained_variance_[0], 99_202, 0.05)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_values_that_are_rightly_extreme_draw_no_warning(noise):
    x = normal_rows(400, 1) * [3, 2, 2, 1, 1] + noise * normal_rows(400, 5, 1)
    holed = gap(x, abs(x[:, 1]) > 2, 0)  # missing at random, but not completely
    assert x[:, 0].var() > 2 * np.nanvar(holed[:, 0])
    assert_each_close(em(1).fit(holed).var_, x.var(axis=0), 0.05)


def test_weights_that_sum_to_one_are_not_one_row(backend):
    x = backend(gap(WINE, 0, -1).astype(f4))
    found = em(3, ddof=0).fit(x, sample_weight=np.full(178, 1 / 178))
    right = em(3, ddof=0).fit(x)
    assert_each_close(found.explained_variance_, host(right.explained_variance_), 1e-4)


def test_a_rare_column_is_judged_by_rows_not_weight():
    x = normal_rows(100, 2) @ normal_rows(2, 8, 1) + 0.5 * normal_rows(100, 8, 2)
    em(2, ddof=0).fit(gap(x, slice(50, None), 7), sample_weight=np.full(100, 0.03))
    w = np.where(np.arange(100) // 10 == 1, 0, 2)
    with pytest.warns(RuntimeWarning, match="at most 3 observed values.*: 7"):
        em(2).fit(gap(x, np.r_[3:10, 20:100], 7), sample_weight=w)


def with_years(n=200, d=4):
    """Return mixed-sign measurements beside a column that is far from zero."""
    return np.c_[normal_rows(n, d - 1) + 1, 1935 + np.arange(n) % 20]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("k", [2, None])
def test_a_far_column_is_not_filled_wildly_without_centring(backend, standardize, k):
    x, options = with_years(), {"center": False, "standardize": standardize}
    holed = backend(gap(x, slice(10, 20), 3).astype(f4))
    fitted = em(k, **options).fit(holed)
    assert not host(fitted.mean_).any()
    for each in (fitted, through_a_file(PCA(k, **options).fit(x))):
        assert (abs(host(each.impute(holed))[10:20, 3] - 1944.5) < 3).all()
    fitted.fit(backend(gap(x, 19, 3).astype(f4)))
    right = reference(x, **options).variances[:2]
    assert_each_close(fitted.explained_variance_[:2], right, 5 / len(x))


def test_wide_data_is_not_filled_wildly_without_centring():
    x = with_years(30, 600)
    fitted = em(2, center=False).fit(gap(x, 19, 599))
    right = reference(x, center=False).variances[:2]
    assert_each_close(fitted.explained_variance_, right, 0.01)


def test_a_rightly_extreme_value_needs_no_mean():
    x = normal_rows(200, 1) @ normal_rows(1, 6, 1) + 0.01 * normal_rows(200, 6, 2)
    x[0] = 40 * x[abs(x[:, 0]).argmax()]
    fitted = em(1, center=False).fit(holed := gap(x, 0, 0))
    assert_each_close(fitted.impute(holed)[0, 0], x[0, 0], 0.05)


def fill_error(fitted, holed, x):
    """Return the root mean square error of the fills, in standard deviations."""
    errors = (host(fitted.impute(holed)) - x) / x.std(axis=0)
    return np.sqrt(np.mean(errors[np.isnan(holed)] ** 2))


@pytest.mark.parametrize(("k", "budget"), [(3, 2**31), (30, 1)])
@pytest.mark.parametrize("share", [0.02, 0.12])
def test_many_factors_are_found(monkeypatch, k, budget, share):
    monkeypatch.setattr("anypca._fit.missing.em._MOST_WORK", budget)
    x = normal_rows(800, 30) @ normal_rows(30, 60, 1) + 0.1 * normal_rows(800, 60, 2)
    fitted = em(k).fit(holed := with_gaps(x, share))
    assert fill_error(fitted, holed, x) < 0.04
    assert_each_close(fitted.noise_variance_, reference(x).variances[k:].mean(), 0.05)


@pytest.mark.parametrize("kind", ["total", "one-hot"])
def test_a_relation_among_otherwise_independent_columns_is_found(backend, kind):
    x = np.eye(10)[np.random.default_rng(0).integers(10, size=1_000)]
    if kind == "total":
        x = np.c_[normal_rows(1_000, 9), normal_rows(1_000, 9).sum(axis=1)]
    holed = gap(x, np.arange(50), np.arange(50) % 10).astype(f4)
    assert fill_error(em(2).fit(backend(holed)), holed, x) < 2e-3


@pytest.mark.parametrize("share", [0.03, 0.2])
def test_large_weights_do_not_pass_for_more_rows(share):
    x = normal_rows(40, 2) @ normal_rows(2, 30, 1) + normal_rows(40, 30, 2)
    holed = with_gaps(x, share)
    found = em(2).fit(holed, sample_weight=np.full(40, 1e6))
    assert found.n_iter_ < 15
    assert fill_error(found, holed, x) < 1.05 * fill_error(em(2).fit(holed), holed, x)


@pytest.mark.parametrize("mean", [3, 100, 1e3, 1e4])
@pytest.mark.parametrize("k", [4, 6, 8])
def test_an_uncentred_fit_of_complete_data_fills_about_any_mean(mean, k):
    x = normal_rows(500, 3) @ normal_rows(3, 8, 1) + 0.3 * normal_rows(500, 8, 2)
    x = (x + mean).astype(f4)
    assert fill_error(em(k, center=False).fit(x), with_gaps(x, 0.2), x) < (
        0.5 if mean < 1e3 else 0.8
    )


NEARLY_FLAT = normal_rows(500, 3) @ normal_rows(3, 12, 1) + 1e-3 * normal_rows(
    500, 12, 2
)


@pytest.mark.parametrize(
    ("x", "k", "solver", "most"),
    [
        (NEARLY_FLAT + 10, None, "auto", 0.3),
        (WINE + 1e3 * np.eye(13)[0], 6, "auto", 1),
        (WINE + 1e3 * WINE.std(axis=0), 3, "auto", 1.1),
        (CANCER + 1e4, 2, "auto", 1),
        (CANCER + 1e4 * normal_rows(1, 30), 1, "auto", 1.1),
        (CANCER + 1e3 * np.eye(30)[0], 2, "arpack", 1),
    ],
    ids=[
        "tiny noise",
        "one far column",
        "all far",
        "mixed units",
        "one component",
        "Krylov",
    ],
)
def test_a_mean_that_rounds_the_loadings_causes_no_wild_fills(
    backend, x, k, solver, most
):
    """Filling with the columns' means would give an error of about 1."""
    fitted = em(k, center=False, svd_solver=solver).fit(backend(x.astype(f4)))
    holed = with_gaps(x.astype(f4), 0.1)
    assert fill_error(fitted, holed, x) < most


@pytest.mark.parametrize("n", [15, 25, 30, 40])
@pytest.mark.parametrize("center", [True, False])
def test_all_the_components_of_few_rows_fill_new_rows_well(backend, n, center):
    """A regression on all 30 columns would fit the noise of these rows exactly."""
    x = normal_rows(300, 3) @ normal_rows(3, 30, 1) + normal_rows(300, 30, 2)
    fitted, new = em(center=center).fit(backend(x[:n].astype(f4))), x[100:]
    holed, planted = with_gaps(new, 0.15), em(3).fit(x[:n])
    assert fill_error(fitted, holed, new) < min(
        1, 1.05 * fill_error(planted, holed, new)
    )


@pytest.mark.parametrize("weight", [1 / 25, 2, 100])
def test_the_size_of_equal_weights_changes_no_fill_after_few_rows(backend, weight):
    x = normal_rows(300, 3) @ normal_rows(3, 30, 1) + normal_rows(300, 30, 2)
    rows, holed = backend(x[:25].astype(f4)), with_gaps(x[100:], 0.15)
    weighted = em(ddof=0).fit(rows, sample_weight=np.full(25, weight))
    right = fill_error(em(ddof=0).fit(rows), holed, x[100:])
    for each in (weighted, through_a_file(weighted)):
        assert_each_close(fill_error(each, holed, x[100:]), right, 1e-3)


@pytest.mark.parametrize("rule", ["rank", 0.999])
def test_a_rule_keeps_no_more_components_than_there_are_rows(rule):
    assert em(rule).fit(with_gaps(normal_rows(20, 70), 0.1)).n_components_ == 20


def test_a_column_with_one_value_is_named():
    with pytest.warns(RuntimeWarning, match="at most 2 observed values.*: 3"):
        em(2).fit(gap(WINE, slice(1, None), 3))
