"""`missing="em"`."""

import io
import pickle

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    normal_rows,
    planted,
    reference,
)
from backends import host
from sliced import Sliced

from anypca import PCA, load

X = planted(400, 12, [6, 4]) + 0.5 * normal_rows(400, 12, 5) + 10
GAPS = np.random.default_rng(1).random(X.shape) < 0.25
GAPS[0], GAPS[1, 1:], GAPS[2] = True, True, False
HOLED = np.where(GAPS, np.nan, X)


def em(k=2, **options):
    return PCA(k, missing="em", **options)


def log_likelihoods(x, mean, covariance):
    """Return each row's, from the Gaussian of just its observed entries."""
    found = []
    for row in x - mean:
        seen = ~np.isnan(row)
        part = covariance[np.ix_(seen, seen)]
        distance = row[seen] @ np.linalg.solve(part, row[seen])
        found.append(-(distance + np.linalg.slogdet(2 * np.pi * part)[1]) / 2)
    return np.array(found)


@pytest.mark.parametrize("standardize", [False, True])
def test_against_the_gaussian_itself(backend, standardize):
    rows = (HOLED * np.geomspace(1, 100 if standardize else 1, 12)).astype(f4)
    x = backend(rows)
    fitted = em(standardize=standardize, ddof=0).fit(x)
    assert (fitted.solver_, fitted.n_samples_) == ("em", 399)
    assert 1 < fitted.n_iter_ < 40
    assert backend.holds(fitted.components_, f4)
    mean, matrix = host(fitted.mean_), host(fitted.get_covariance())
    assert_close_to_scale(
        fitted.score_samples(x), log_likelihoods(rows, mean, matrix), 1e-4
    )
    filled = fitted.impute(x)
    assert (host(filled)[~GAPS] == rows[~GAPS]).all()
    assert_close_to_scale(fitted.transform(x), fitted.transform(filled), 1e-4)
    assert_close_to_scale(host(filled)[0], mean, 1e-6)


def conditional_means(x, mean, covariance):
    filled = x - mean
    for row in filled:
        gap = np.isnan(row)
        known = np.linalg.solve(covariance[np.ix_(~gap, ~gap)], row[~gap])
        row[gap] = covariance[np.ix_(gap, ~gap)] @ known
    return filled + mean


@pytest.mark.parametrize(
    ("n", "d", "share"), [(3000, 6, 0.03), (3000, 24, 0.3), (200, 700, 0.2)]
)
@pytest.mark.parametrize("k", [1, 3, 0.9])
def test_fills_are_nearly_those_of_the_true_model(backend, n, d, share, k):
    loadings, noises = normal_rows(2, d, 1), np.geomspace(0.1, 2, d)
    units = np.random.default_rng(0).permutation(np.geomspace(0.1, 10, d))
    x = (normal_rows(n, 2) @ loadings + normal_rows(n, d, 2) * noises + 5) * units
    holed = np.where(np.random.default_rng(3).random(x.shape) < share, np.nan, x)
    if d > n and (k != 3 or backend.name != "numpy"):
        pytest.skip("one wide case is enough")
    true = loadings.T @ loadings + np.diag(noises**2)
    best = conditional_means(holed / units, 5, true)
    given = backend(holed.astype(f4))
    found = host(em(k).fit(given).impute(given)) / units
    errors, least = (((y - x / units) ** 2).mean() for y in (found, best))
    assert errors < 1.05 * least


@pytest.mark.parametrize("share", [0.08, 0.4])
def test_gaps_do_not_shrink_the_variances_of_a_narrow_table(share):
    """Few columns leave a row's factor uncertain, and the moments must allow for that."""
    x = normal_rows(40_000, 1) + 0.7 * normal_rows(40_000, 3, 1)
    holed = np.where(np.random.default_rng(3).random(x.shape) < share, np.nan, x)
    found = em(3).fit(holed).explained_variance_
    assert_each_close(found, reference(x).variances, 0.05 * share)


def test_close_to_the_complete_data():
    fitted, right = em().fit(HOLED), reference(X)
    assert_each_close(fitted.explained_variance_, right.variances[:2], 0.02)
    assert_close_to_scale(fitted.components_, right.components[:2], 0.03)


def test_complete_data_gives_the_exact_fit(backend):
    fitted = em().fit(backend(X))
    assert_same_fit(fitted, PCA(2).fit(backend(X)), 0)
    assert fitted.n_iter_ == 0


def test_weights_repeat_rows(backend, monkeypatch):
    # Copies of rows would pass for evidence of more factors, which weights do not.
    for limit in ("_FEW_FACTORS", "_MOST_WORK"):
        monkeypatch.setattr(f"anypca._fit.missing.em.{limit}", 1)
    w = np.arange(400) % 3
    fitted = em(feature_weight=np.arange(1, 13)).fit(backend(HOLED), sample_weight=w)
    right = em().fit(HOLED.repeat(w, axis=0) * np.arange(1, 13) ** 0.5)
    assert_each_close(fitted.explained_variance_, right.explained_variance_, 1e-3)
    assert_close_to_scale(fitted.components_, right.components_, 1e-3)


@pytest.mark.parametrize("k", [3, None])
@pytest.mark.parametrize("rows", [8, 60])
def test_a_land_mask_is_exact(backend, k, rows):
    sea = np.arange(12) % 4 != 1
    x = np.where(sea, X[:rows], np.nan).astype(f4)
    fitted, right = em(k, standardize=True).fit(backend(x)), PCA(k, standardize=True)
    right.fit(x[:, sea])
    assert (fitted.n_iter_, fitted.n_components_) == (0, right.n_components_)
    assert not host(fitted.components_)[:, ~sea].any()
    assert_close_to_scale(
        scores := fitted.transform(backend(x)), right.transform(x[:, sea]), 1e-4
    )
    assert fitted.noise_variance_ == pytest.approx(right.noise_variance_, 1e-4)
    for y in (
        fitted.inverse_transform(scores),
        fitted.impute(backend(x)),
        fitted.mean_,
    ):
        assert (np.isnan(host(y)) == ~sea).all()
    if k:
        assert_each_close(
            fitted.score_samples(backend(x)), right.score_samples(x[:, sea]), 1e-3
        )


def test_a_land_mask_is_exact_whatever_the_rounding_of_weights(backend):
    x = backend(np.c_[X[:40, :5], np.full(40, np.nan)].astype(f4))
    for seed in range(10):
        assert (
            not em()
            .fit(x, sample_weight=np.exp(2 * normal_rows(1, 40, seed)[0]))
            .n_iter_
        )


def test_a_land_mask_and_gaps_survive_saving():
    x = np.c_[np.full(400, np.nan), HOLED]
    fitted, right = em().fit(x), em().fit(HOLED)
    fitted.save(file := io.BytesIO())
    for each in (load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(fitted))):
        assert_close_to_scale(each.transform(x), right.transform(HOLED), 1e-6)
        assert each.n_iter_ == right.n_iter_
        assert np.isnan(each.impute(x)[:, 0]).all()
    for method in (fitted.to_projection, fitted.get_covariance):
        with pytest.raises(ValueError, match="missing throughout.*Drop"):
            method()


def forms():
    masked = np.ma.array(np.where(GAPS, -999, X), mask=GAPS)
    yield from (masked, list(masked), Sliced(masked, 90))
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    table = pd.DataFrame(HOLED, columns=list("abcdefghijkl"))
    yield from (table.convert_dtypes(), pa.Table.from_pandas(table))
    yield table.convert_dtypes(dtype_backend="pyarrow")
    yield table.convert_dtypes().astype(object)
    yield pytest.importorskip("dask.array").from_array(masked, (150, 7), asarray=False)
    yield pytest.importorskip("scipy.sparse").csr_array(HOLED)


def test_every_kind_of_gap():
    right = em().fit(HOLED)
    for x in forms():
        assert_same_fit(em().fit(x), right, 1e-6)
        assert_close_to_scale(
            np.asarray(right.transform(x)), right.transform(HOLED), 1e-9
        )
        with pytest.raises(ValueError, match="missing value.*missing='em'"):
            PCA(2).fit(x)
        with pytest.raises(ValueError, match="missing value"):
            np.asarray(PCA(2).fit(X).transform(x))


def test_a_netcdf_fill_value(tmp_path, recwarn):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "x.nc", "w") as file:
        dims = file.createDimension("n", 400), file.createDimension("d", 12)
        x = file.createVariable("x", "f8", dims, fill_value=-999)
        x[:] = np.where(GAPS, -999, X)
        assert_same_fit(em().fit(x), em().fit(HOLED), 1e-6)


def test_data_with_no_noise_is_completed():
    x = planted(400, 12, [6, 4])[3:]
    holed = np.where(GAPS[3:], np.nan, x)
    assert_close_to_scale(em().fit(holed).impute(holed), x, 1e-4)


def test_a_fit_that_has_not_converged_warns(monkeypatch):
    monkeypatch.setattr("anypca._fit.missing.em.MOST_STEPS", 2)
    with pytest.warns(RuntimeWarning, match="not converged in 2 steps"):
        assert em().fit(HOLED).n_iter_ == 2


def test_refusals():
    infinite = HOLED.copy()
    infinite[9, 9] = np.inf
    for estimator, x, cause in (
        (PCA(2), HOLED, f"{GAPS.sum():,} missing"),
        (em(9), HOLED[:9], "n_components=9 is more than"),
        (em(), infinite, "infinity"),
        (em(), X * np.nan, "no observed value"),
        (PCA(missing="mean"), X, "missing='mean'"),
    ):
        with pytest.raises(ValueError, match=cause):
            estimator.fit(x)


def test_tol_trades_steps_for_accuracy():
    fits = [em(tol=tol).fit(HOLED) for tol in (1e-1, 0, 1e-9)]
    assert fits[0].n_iter_ < fits[1].n_iter_ < fits[2].n_iter_
    assert_each_close(fits[0].explained_variance_, fits[2].explained_variance_, 1e-2)
    assert_each_close(fits[1].explained_variance_, fits[2].explained_variance_, 1e-3)


def test_the_noise_counts_towards_every_variance():
    # Here it is a tenth of the second variance, and most of each column's.
    x = planted(400, 12, [4, 3]) + normal_rows(400, 12, 5)
    holed = x.copy()
    holed[7, 3] = np.nan
    found, right = em().fit(holed), PCA(2).fit(x)
    assert_each_close(found.explained_variance_, right.explained_variance_, 5e-3)
    assert_each_close(
        found.explained_variance_ratio_, right.explained_variance_ratio_, 5e-3
    )
    assert_each_close(found.noise_variance_, right.noise_variance_, 5e-3)
    assert_each_close(found.var_.sum(), right.var_.sum(), 5e-3)


@pytest.mark.parametrize("rule", [0.7, "kaiser", "mle", "parallel", "gavish-donoho"])
def test_rules_count_as_they_do_for_the_complete_data(backend, rule):
    found = em(rule).fit(backend(HOLED.astype(f4)))
    assert found.n_components_ == PCA(rule).fit(X).n_components_ == 2


def test_the_rank_of_data_with_gaps():
    x = planted(400, 12, [6, 4, 1])
    x[::7, 3] = x[1::9, 5] = np.nan
    assert em("rank").fit(x).n_components_ == 3


def test_all_components_of_wide_data_are_as_many_as_its_rows():
    assert em(None).fit(HOLED[2:11]).n_components_ == 9
