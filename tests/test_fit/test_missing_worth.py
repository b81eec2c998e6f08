"""One missing value changes a fit by about one value's worth, and EM gets there quickly."""

import tracemalloc

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    f4,
    normal_rows,
    planted,
    reference,
)
from backends import host
from cases import pick, run_cases
from sliced import Sliced
from sparse_input import sparse_maker

from anypca import PCA, stats
from anypca._data.sparse import Sparse
from anypca._fit.missing import fit as missing

G = normal_rows


def em(k=2, **options):
    return PCA(k, missing="em", **options)


def with_a_gap(x, column=-1):
    x = x.copy()
    x[0, column] = np.nan
    return x


def with_gaps(x, share, seed=9):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def low_rank(n, d, rank):
    return G(n, rank) @ G(rank, d, 1) + 0.5 * G(n, d, 2)


def readings(fitted, rows):
    """Return every attribute and diagnostic, each with the size that it is judged by."""
    variances, deviations = host(fitted.explained_variance_), host(fitted.var_) ** 0.5
    relative = {
        "explained_variance_": variances,
        "explained_variance_ratio_": fitted.explained_variance_ratio_,
        "singular_values_": fitted.singular_values_,
        "noise_variance_": fitted.noise_variance_,
        "var_": fitted.var_,
        "scale_": 1.0 if fitted.scale_ is None else fitted.scale_,
        "n_samples_": fitted.n_samples_,
        "T² limit": stats.control_limits(fitted).t2,
    }
    if fitted.noise_variance_:
        relative["Q limit"] = stats.control_limits(fitted).q
    found = {name: (host(y), host(y)) for name, y in relative.items()}
    found["mean_"] = host(fitted.mean_), deviations
    found["loadings_"] = host(fitted.loadings_), variances**0.5
    if fitted.n_components_ <= 3:  # more have many rotations that are nearly as good
        rotated = np.sort(abs(host(stats.varimax(fitted).loadings)), axis=1)
        found["varimax"] = rotated, variances[0] ** 0.5
    found["components_"] = host(fitted.components_), 1
    found["correlations"] = host(stats.correlations(fitted)), 1
    found["cos2"] = host(stats.cos2(fitted)), 1
    found["contributions"] = host(stats.contributions(fitted)), 100
    found["supplementary"] = host(stats.supplementary(fitted, rows, rows[:, :2])), 1
    of_rows = [
        stats.hotelling_t2,
        stats.t2_contributions,
        stats.contributions,
        stats.cos2,
    ]
    if fitted.noise_variance_:
        of_rows += [
            stats.q_residuals,
            stats.q_contributions,
            type(fitted).score_samples,
        ]
    for function in of_rows:
        y = host(function(fitted, rows))
        found[f"{function.__name__} of rows"] = (
            y,
            abs(y).max() + (function is PCA.score_samples),
        )
    return found


def test_one_value_is_worth_one_value(backend, dtype, cases):
    def run(rng, notes):
        n, d = 1000, pick(rng, (4, 9))
        seed, k = int(rng.integers(1000)), pick(rng, (*range(1, d + 1), None))
        spectrum = np.geomspace(1, 10 ** -rng.uniform(1, 2), d)
        units = (
            10 ** rng.uniform(-1, 1, d)
            if rng.random() < 0.5
            else np.geomspace(1e3, 1e-3, d)
        )
        x = (
            planted(n, d, spectrum, seed) + pick(rng, (0, 3)) * G(1, d, seed + 2)
        ) * units
        x = (x * 10.0 ** pick(rng, (-6, 0, 6))).astype(dtype)
        options = {
            "standardize": rng.random() < 0.4,
            "center": rng.random() < 0.8,
            "ddof": pick(rng, (0, 1)),
        }
        if rng.random() < 0.3:
            options["feature_weight"] = 10 ** rng.uniform(-4, 0, d)
        w, column = (
            pick(rng, (None, None, rng.uniform(0.5, 2, n))),
            int(rng.integers(d)),
        )
        notes.extend([d, k, seed, units, options, column])
        complete = reference(x * np.sqrt(options.get("feature_weight", 1)), w).variances
        if not options["standardize"] and complete[(k or d) - 1] < 1e-7 * complete[0]:
            k = 1  # float32 is promised no smaller variances

        holed = backend(with_a_gap(x, column))
        fitted = em(k, **options).fit(holed, sample_weight=w)
        assert fitted.n_iter_ <= 15
        expected = PCA(k, **options).fit(backend(x), sample_weight=w)
        rows = backend(x[1:40])
        right = readings(expected, rows)
        for name, (found, _) in readings(fitted.align(expected), rows).items():
            value, size = right[name]
            assert (abs(found - value) <= 20 / n * size).all(), name

    run_cases(list(cases)[: 30 if backend.name == "numpy" else 2], run)


@pytest.mark.parametrize("first", [1e4, 3e4, 3e7])
def test_a_huge_column_hides_no_other(backend, first):
    if first > 1e5 and not backend.has_float64:
        pytest.skip("float32 is promised no such range")
    x = G(1000, 6) * [first, 5, 4, 3, 2, 1]
    for column in (0, 5):
        fitted = em(3).fit(backend(with_a_gap(x, column)))
        assert_each_close(fitted.explained_variance_, reference(x).variances[:3], 5e-3)
        assert_each_close(
            fitted.noise_variance_, reference(x).variances[3:].mean(), 5e-3
        )
        assert fitted.n_iter_ <= 9


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
@pytest.mark.parametrize("k", [1, 2, 4, None])
def test_a_real_table_in_its_own_units(name, k):
    x = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")().data
    fitted = em(k).fit(with_a_gap(x))
    assert_each_close(
        fitted.explained_variance_, reference(x).variances[:k], 10 / len(x)
    )
    assert fitted.n_iter_ <= 15


def test_a_constant_column_standardises_to_zero(backend):
    x = G(200, 4)
    for column, center in ((1000.0, False), (1e8 + 8 * (x[:, 0] > 0), True)):
        rows = x.copy()
        rows[:, 1] = column
        options = {"standardize": True, "center": center}
        right = reference(rows := rows.astype(f4), **options)
        for gap in (1, 3):
            fitted = em(**options).fit(backend(with_a_gap(rows, gap)))
            assert_each_close(fitted.explained_variance_, right.variances[:2], 0.02)
            assert_each_close(fitted.scale_, right.scale, 0.02)


def test_signs_follow_the_usual_rule():
    # The first two entries differ by far less than float32's margin for a tie.
    v = np.array([-0.70537, 0.70538, 0.07])
    scores = planted(4000, 1, [10])
    x = scores * v + 1e-4 * G(4000, 3)
    assert_close_to_scale(em(1).fit(with_a_gap(x)).components_[0], v, 1e-4)


@pytest.mark.parametrize("gaps", ["last column", "small column", "a fifth"])
def test_a_small_column_keeps_its_correlation(gaps):
    x = G(500, 1) * [10, 0.1, 0, 0] + G(500, 4, 1) * [0.1, 0.001, 1, 1]
    holed = with_a_gap(x, 1 if gaps == "small column" else -1)
    if gaps == "a fifth":
        holed[:100, 1] = np.nan
    fitted = em(1).fit(holed)
    assert stats.correlations(fitted)[1, 0] > 0.997
    assert_each_close(fitted.var_, x.var(axis=0), 0.02)


def test_the_q_limit_knows_an_uneven_noise():
    x = G(2000, 20) * np.r_[10, 8, 1, [0.1] * 17]
    found, right = (
        stats.control_limits(each, 0.01).q
        for each in (em().fit(with_a_gap(x)), PCA(2).fit(x))
    )
    assert found == pytest.approx(right, 1e-3)
    assert right == pytest.approx(6.68, 0.01)


@pytest.mark.parametrize("share", [0.1, 0.3, 0.6])
def test_new_rows_with_gaps_are_flagged_as_often_as_asked(backend, share):
    x = low_rank(12_000, 20, 2).astype(f4)
    fitted, rows = (
        em().fit(with_a_gap(x[:4000])),
        backend(with_gaps(x[4000:], share).astype(f4)),
    )
    q = host(stats.q_residuals(fitted, rows))
    assert (q > stats.control_limits(fitted, 0.05).q).mean() == pytest.approx(0.05, 0.2)
    assert_close_to_scale(
        host(stats.q_contributions(fitted, rows)).sum(axis=1), q, 1e-5
    )


def test_the_fills_do_not_depend_on_what_is_asked_for():
    holed = with_gaps(low_rank(600, 40, 3) + 9, 0.2)
    right = em(3).fit(holed)
    assert right.n_iter_ <= 10
    for other in (em(1), em(None), em(0.5, center=False), em(standardize=True)):
        assert_close_to_scale(other.fit(holed).impute(holed), right.impute(holed), 1e-9)
        assert other.n_iter_ == right.n_iter_


def test_rescaling_a_column_rescales_only_its_fills(backend, dtype, cases):
    def run(rng, notes):
        n, d = pick(rng, [(300, 5), (300, 30), (40, 30), (30, 600)])
        if backend.name != "numpy":
            n, d = 300, 5
        x = with_gaps(low_rank(n, d, 2), pick(rng, (0.02, 0.25)), rng.integers(99))
        # Powers of two are exact, and so is the move of a column on a coarse grid.
        x, units = np.round(x * 2**10) / 2**10, 2.0 ** rng.integers(-15, 15, d)
        moves, k = rng.integers(-50, 50, d), pick(rng, (1, 2, 0.5))
        options = {"standardize": rng.random() < 0.3, "center": rng.random() < 0.7}
        notes.extend([n, d, k, options])
        one, other = (backend(y.astype(dtype)) for y in (x, (x + moves) * units))
        right = host(em(k, **options).fit(one).impute(one))
        found = host(em(k, **options).fit(other).impute(other)) / units - moves
        assert_close_to_scale(found, right, 1e-4 if dtype == f4 else 1e-7)

    run_cases(list(cases)[: 20 if backend.name == "numpy" else 2], run)


@pytest.mark.parametrize("d", [8, 150])
@pytest.mark.parametrize("fit_has_gaps", [False, True])
@pytest.mark.parametrize("gaps", ["noisy", "quiet", "random"])
def test_one_limit_serves_rows_with_any_gaps(d, fit_has_gaps, gaps):
    noises = np.geomspace(0.1, 1, d)
    x = G(9_000, 2) @ G(2, d, 1) * (8 / d) ** 0.5 * 2 + G(9_000, d, 2) * noises
    fitted = em().fit(with_a_gap(x[:3_000]) if fit_has_gaps else x[:3_000])
    rows, limits = x[3_000:], stats.control_limits(fitted, 0.05)
    holed = with_gaps(rows, 0.5)
    if gaps != "random":
        holed = np.where((noises > 0.32) == (gaps == "noisy"), np.nan, rows)
    for statistic, parts, limit in (
        (stats.hotelling_t2, stats.t2_contributions, limits.t2),
        (stats.q_residuals, stats.q_contributions, limits.q),
    ):
        found = statistic(fitted, holed)
        assert (found > limit).mean() == pytest.approx(0.05, abs=0.02)
        assert_close_to_scale(parts(fitted, holed[:99]).sum(axis=1), found[:99], 1e-9)


def test_a_column_that_is_hardly_seen_is_named():
    pd = pytest.importorskip("pandas")
    x = low_rank(60, 30, 2)
    holed = pd.DataFrame(x).add_prefix("probe ")
    holed.iloc[2:, 7] = np.nan
    with pytest.warns(RuntimeWarning) as caught:
        fitted = em(standardize=True).fit(holed)
    assert (
        "at most 3 observed values, too few for a mean and loadings: 'probe 7'"
        in str(caught[0].message)
    )
    assert_each_close(
        fitted.explained_variance_, reference(x, standardize=True).variances[:2], 0.1
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"standardize": True}, {"center": False}, {"feature_weight": np.arange(40.0)}],
    ids=lambda o: str(*o),
)
def test_the_operator_gives_what_the_matrix_does(backend, monkeypatch, options):
    x = with_gaps(low_rank(30, 40, 2) + 1, 0.25).astype(f4)
    x[:5], w = np.nan_to_num(x[:5]), np.arange(30) % 3
    right = em(**options).fit(x, sample_weight=w)
    monkeypatch.setattr(missing, "_NARROW", 0)
    monkeypatch.setattr(missing, "MatrixNeeded", ZeroDivisionError)  # no fallback
    for rows in (backend(x), Sliced(x, 7))[: 1 + (backend.name == "numpy")]:
        found = em(**options).fit(rows, sample_weight=w)
        assert_each_close(
            found.explained_variance_, host(right.explained_variance_), 1e-3
        )
        assert_close_to_scale(found.components_, right.components_, 1e-3)
        assert_close_to_scale(found.var_, right.var_, 1e-3)
        assert found.noise_variance_ == pytest.approx(right.noise_variance_, 1e-3)


def test_an_operator_that_lanczos_cannot_solve_becomes_a_matrix(monkeypatch):
    x = with_gaps(low_rank(30, 40, 2), 0.05)
    monkeypatch.setattr(missing, "_NARROW", 0)
    right, gave_up = em().fit(x), []
    monkeypatch.setattr("anypca._solvers.krylov.lanczos", gave_up.append)
    assert_each_close(em().fit(x).explained_variance_, right.explained_variance_, 1e-9)
    assert len(gave_up) == 1


def test_standardising_converges_with_a_large_mean_left_in():
    x = low_rank(200, 12, 2) + 1e4
    fitted = em(3, standardize=True, center=False).fit(with_gaps(x, 0.3))
    right = reference(x, standardize=True, center=False)
    assert fitted.n_iter_ < 60
    assert_each_close(fitted.scale_, right.scale, 0.1)
    assert_each_close(fitted.explained_variance_[:2], right.variances[:2], 0.1)


@pytest.mark.parametrize("standardize", [False, True])
def test_more_components_than_noiseless_data_has_converge(standardize):
    x = G(120, 2) @ G(2, 30, 1) * np.geomspace(0.01, 100, 30)
    holed = with_gaps(x, 0.1)
    fitted = em(4, standardize=standardize).fit(holed)
    assert fitted.n_iter_ < 200
    assert_close_to_scale(fitted.impute(holed), x, 1e-3)


def test_wide_data_needs_no_square_matrix():
    x = low_rank(40, 6000, 3)
    tracemalloc.start()
    fitted = em(5).fit(with_a_gap(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 6000**2 / 8
    right = PCA(5).fit(x)
    assert_each_close(fitted.explained_variance_, right.explained_variance_, 1e-3)
    assert_each_close(stats.control_limits(fitted), stats.control_limits(right), 1 / 40)


def test_too_much_work_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**29)
    x = with_a_gap(low_rank(20, 5_000, 1))
    with pytest.raises(MemoryError, match="With missing values.*small number"):
        em("parallel").fit(x)


@pytest.mark.only("numpy", "torch-cpu", "cupy")
def test_one_gap_in_a_sparse_matrix_makes_few_rows_dense(backend, monkeypatch):
    x = low_rank(3_000, 600, 3) * (np.random.default_rng(0).random((3_000, 600)) < 0.05)
    real, lengths = Sparse.read, []
    monkeypatch.setattr(
        Sparse,
        "read",
        lambda z, rows, *more: lengths.append(rows) or real(z, rows, *more),
    )
    fitted = em(3).fit(sparse_maker(backend)(with_a_gap(x)))
    assert_each_close(fitted.explained_variance_, reference(x).variances[:3], 2e-3)
    if backend.name != "cupy":  # a card's blocks are larger than this matrix
        assert max(rows.stop for rows in lengths) < 1_000
