"""`anypca.stats`, against definitions, simulation and statsmodels."""

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host

from anypca import PCA, IncrementalPCA, stats
from anypca._model import quantiles

X = falling(80, 6) * np.arange(1, 7, dtype=f4)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize("standardize", [False, True])
def test_definitions(backend, estimator, standardize):
    x, right = backend(X), reference(X, standardize=standardize, ddof=0)
    fitted = estimator(3, standardize=standardize, ddof=0, whiten="zca").fit(x)
    scores, variances = right.scores(3), right.variances[:3]
    correlations = np.corrcoef(X.T, scores.T)[:6, 6:]
    distances = (right.z**2).sum(axis=1)
    for found, expected in (
        (stats.correlations(fitted), correlations),
        (stats.cos2(fitted), correlations**2),
        (stats.contributions(fitted), 100 * right.components[:3].T ** 2),
        (stats.cos2(fitted, x), scores**2 / distances[:, None]),
        (stats.contributions(fitted, x), 100 * scores**2 / (80 * variances)),
        (stats.hotelling_t2(fitted, x), (scores**2 / variances).sum(axis=1)),
        (stats.q_residuals(fitted, x), distances - (scores**2).sum(axis=1)),
    ):
        assert backend.holds(found, f4)
        assert_close_to_scale(found, expected, 1e-4)


def test_constant_features_and_central_rows(backend):
    rows = np.c_[[-1, 0, 1], [5, 5, 5]].astype(f4)
    fitted = PCA(2).fit(backend(rows))
    assert_close_to_scale(stats.correlations(fitted), [[1, 0], [0, 0]], 1e-6)
    assert_close_to_scale(
        stats.cos2(fitted, backend(rows)), [[1, 0], [0, 0], [1, 0]], 1e-6
    )
    assert_close_to_scale(stats.hotelling_t2(fitted, backend(rows)), [1, 0, 1], 1e-6)


def test_q_keeps_its_digits_near_the_subspace(backend):
    x = planted(200, 5, [1, 1, 1e-3]).astype(f4)
    found = stats.q_residuals(PCA(2).fit(backend(x)), backend(x))
    assert_close_to_scale(found, reference(x).scores(3)[:, 2] ** 2, 2e-3)


SIZES = (60, 10, "auto"), (2000, 30, "auto"), (1500, 300, "krylov")


@pytest.mark.parametrize("alpha", [0.05, 0.01])
@pytest.mark.parametrize(
    ("decay", "n", "d", "solver"),
    [(decay, *size) for decay in (0, 0.5) for size in SIZES] + [(0, 40, 200, "auto")],
)
def test_control_limits_flag_that_share_of_clean_rows(alpha, n, d, solver, decay):
    deviations, shares = (
        np.r_[
            (9, 7, 5) if n > d else (40, 30, 20), np.arange(1, d - 2) ** -float(decay)
        ],
        [],
    )
    for seed in range(40 if n < 100 else 5):
        fitted = PCA(3, svd_solver=solver).fit(normal_rows(n, d, seed) * deviations)
        new, limits = (
            normal_rows(4000, d, 99 + seed) * deviations,
            stats.control_limits(fitted, alpha),
        )
        found = stats.hotelling_t2(fitted, new), stats.q_residuals(fitted, new)
        shares.append(
            [(x > limit).mean() for x, limit in zip(found, limits, strict=True)]
        )
    assert_each_close(np.mean(shares, axis=0), [alpha, alpha], 0.3)


def test_each_feature_has_its_part_of_t2_and_q(backend):
    x = normal_rows(50, 5) * [9, 5, 3, 1, 1]
    fitted, right = (
        PCA(2, standardize=True).fit(backend(x)),
        reference(x, standardize=True),
    )
    v = right.components[:2]
    inverse = v.T / right.variances[:2] @ v
    assert_close_to_scale(
        stats.t2_contributions(fitted, backend(x)), right.z * (right.z @ inverse), 1e-4
    )
    assert_close_to_scale(
        stats.q_contributions(fitted, backend(x)),
        (right.z - right.z @ v.T @ v) ** 2,
        1e-4,
    )


def test_supplementary_columns(backend):
    x, more = normal_rows(50, 5) * [9, 5, 3, 1, 1], normal_rows(50, 2, 1) + 100
    more[:, 0], more[:9, 1] = more[:, 0] + x[:, 0], np.nan
    found, scores = (
        stats.supplementary(PCA(2).fit(x), backend(x), more),
        reference(x).scores(2),
    )
    right = [
        np.corrcoef(more[at:, j], scores[at:].T)[0, 1:] for j, at in enumerate((0, 9))
    ]
    assert_close_to_scale(found, right, 1e-4)


def test_tables():
    table = pytest.importorskip("pandas").DataFrame(
        normal_rows(30, 3), columns=list("abc")
    )
    fitted, right = PCA(2).fit(table), reference(table)
    assert_each_close(
        stats.table(fitted, "components").loc["PC2", "c"], right.components[1, 2], 1e-9
    )
    found = stats.table(fitted, "correlations").loc["b", "PC1"]
    assert_each_close(found, np.corrcoef(table["b"], right.scores(1)[:, 0])[0, 1], 1e-9)
    assert_close_to_scale(stats.table(fitted, "contributions").sum(), [100, 100], 1e-9)
    with pytest.raises(ValueError, match="what='scores'"):
        stats.table(fitted, "scores")


def test_rounding_is_not_flagged(backend):
    x = backend((planted(100, 5, [2, 1]) + 10).astype(f4))
    fitted = PCA(2).fit(x)
    assert (
        host(stats.q_residuals(fitted, x)).max() < stats.control_limits(fitted).q < 1e-8
    )


def test_quantiles_against_scipy():
    scipy = pytest.importorskip("scipy.stats")
    for alpha in (0.5, 0.05, 1e-6):
        for freedom in (1, 2.5, 40, 5000):
            found = quantiles.chi_squared(freedom).upper(alpha)
            assert_each_close(found, scipy.chi2.isf(alpha, freedom), 1e-5)
            for bottom in (2, 30, 1e6):
                found = quantiles.fisher(freedom, bottom).upper(alpha)
                assert_each_close(found, scipy.f.isf(alpha, freedom, bottom), 1e-5)


def test_varimax_against_statsmodels(backend):
    rotate = pytest.importorskip("statsmodels.multivariate.factor_rotation")
    fitted = PCA(3, standardize=True).fit(backend(X))
    before, (after, rotation) = host(fitted.loadings_), stats.varimax(fitted)
    lengths = np.linalg.norm(before, axis=1, keepdims=True)
    theirs = rotate.rotate_factors(before / lengths, "varimax", tol=1e-7)[0] * lengths
    assert backend.holds(after, f4)
    assert_close_to_scale(after, theirs, 1e-4)
    assert_close_to_scale(before @ host(rotation), after, 1e-5)


def test_varimax_recovers_simple_structure(backend):
    x = normal_rows(500, 2) @ [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0]]
    found = abs(host(stats.varimax(PCA(2, standardize=True).fit(backend(x))).loadings))
    assert_close_to_scale(np.sort(found, axis=1), [[0, 1]] * 4 + [[0, 0]], 0.05)


def test_refusals():
    with pytest.raises(ValueError, match="alpha=5"):
        stats.control_limits(PCA(2).fit(X), 5)
    with pytest.raises(ValueError, match="more than 3 samples"):
        stats.control_limits(PCA(2).fit(X[:3]))
    with pytest.raises(TypeError, match="fitted anypca.PCA"):
        stats.cos2(X)
    with pytest.raises(ValueError, match="not fitted"):
        stats.varimax(PCA())


def test_varimax_ignores_features_that_are_left_out():
    right = stats.varimax(PCA(3).fit(X)).loadings
    for fitted in (
        PCA(3, feature_weight=np.arange(18) < 6).fit(np.c_[X, X, X]),
        PCA(3, missing="em").fit(np.c_[X, X * np.nan]),
    ):
        assert_close_to_scale(stats.varimax(fitted).loadings[:6], right, 1e-4)


def test_text_in_supplementary_columns_is_named():
    with pytest.raises(ValueError, match="columns holds text"):
        stats.supplementary(PCA(2).fit(X), X, ["a"] * len(X))


@pytest.mark.parametrize("lazily", [False, True])
def test_squares_of_half_precision_rows_are_float32(lazily):
    x = (normal_rows(200, 50) * 100).astype(np.float16)
    fitted = PCA(3).fit(x)
    rows = pytest.importorskip("dask.array").asarray(x) if lazily else x
    for parts, whole in (
        (stats.q_contributions, stats.q_residuals),
        (stats.t2_contributions, stats.hotelling_t2),
    ):
        found = parts(fitted, rows)
        assert found.dtype == np.asarray(found).dtype == np.float32
        assert_close_to_scale(np.asarray(found).sum(axis=1), whole(fitted, x), 1e-5)


def test_a_rotation_that_does_not_converge_is_refused(monkeypatch):
    monkeypatch.setattr(stats, "_ROTATION_STEPS", 3)
    with pytest.raises(ValueError, match="did not settle in 3 steps"):
        stats.varimax(PCA(4).fit(np.random.default_rng(0).random((50, 8))))


@pytest.mark.parametrize("ddof", [0, 5])
def test_control_limits_flag_the_same_rows_whatever_ddof(ddof):
    x = normal_rows(20, 6) * [9, 5, 1, 1, 1, 1]

    def shares(fitted):
        limits = stats.control_limits(fitted)
        t2, q = stats.hotelling_t2(fitted, x), stats.q_residuals(fitted, x)
        return t2 / limits.t2, q / limits.q

    assert_each_close(shares(PCA(2, ddof=ddof).fit(x)), shares(PCA(2).fit(x)), 1e-9)
