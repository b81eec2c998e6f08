"""The choice of a solver, and the spectra that are hard for Krylov."""

import pickle

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    complex_rows,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host, in_float64

from anypca import PCA, IncrementalPCA, pca
from anypca._backends import HOST
from anypca._core.eigen import graded_root
from anypca._data import DataMatrix
from anypca._fit.plan import choose
from anypca._solvers import Shape
from anypca._solvers.operator import CovarianceOperator

INDEX = np.arange(299)
SPECTRA = {
    "falling": (INDEX + 1) ** -0.5,
    "flat": np.ones(299),
    "low rank": np.array([3.0, 2, 1]),
    "repeated beyond the block": np.where(INDEX < 11, 2, 0.9**INDEX),
    "steep": 0.6 ** np.minimum(INDEX, 16),
    "one giant": np.where(INDEX < 1, 1, 1e-3 * (INDEX + 1) ** -0.5),
}
# Krylov cannot vouch for variances so far below the first, and may hand these over.
HANDED_OVER = "low rank", "steep", "one giant"


@pytest.mark.parametrize(
    ("shape", "solver"),
    [
        (Shape(n=1_000_000, d=64, k=8), "covariance_eigh"),
        (Shape(n=100_000, d=768, k=64), "covariance_eigh"),
        (Shape(n=10_000, d=4_096, k=50), "krylov"),
        (Shape(n=10_000, d=4_096, k=4_096), "covariance_eigh"),
        (Shape(n=1_000, d=20_000, k=20), "gram"),
        (Shape(n=50_000, d=20_000, k=50, stored=5_000_000), "krylov"),
        (Shape(n=2_000_000, d=1_024, k=128, on_host=False), "covariance_eigh"),
    ],
)
def test_choice(shape, solver):
    assert choose(shape) == solver


@pytest.mark.parametrize(
    ("shape", "asked", "ran"),
    [
        ((50, 5), "auto", "covariance_eigh"),
        ((5, 50), "auto", "gram"),
        ((300, 200), "arpack", "krylov"),
        ((300, 200), "randomized", "krylov"),
    ],
)
def test_the_solver_is_reported(shape, asked, ran):
    assert PCA(2, svd_solver=asked).fit(falling(*shape)).solver_ == ran


@pytest.mark.parametrize("solver", ["krylov", "auto"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_hard_spectra(backend, dtype, solver, spectrum):
    x = (planted(300, 320, SPECTRA[spectrum]) + 5).astype(dtype)
    fitted, right = PCA(14, svd_solver=solver).fit(backend(x)), reference(x)
    if solver == "auto" or spectrum not in HANDED_OVER:
        assert fitted.solver_ == {"auto": "gram"}.get(solver, solver)
    k = min(14, len(SPECTRA[spectrum]))
    assert_each_close(
        host(fitted.explained_variance_)[:k], right.variances[:k], PROMISE[dtype]
    )
    v = host(fitted.components_)
    assert_close_to_scale(v @ v.T, np.eye(14), 1e-5)


@pytest.mark.only("numpy", "torch-cpu", "jax")
@pytest.mark.parametrize("solver", ["auto", "full"])
def test_tied_small_variances_keep_their_digits(backend, dtype, solver):
    least = 1e-7 if dtype == np.float64 else 1e-2
    deviations = np.r_[1, 0.9, 0.8, np.repeat(np.linspace(3, 1.05, 100), 2) * least]
    for seed in range(3):
        rows = planted(300, 203, deviations, seed).astype(dtype)
        fitted = PCA(svd_solver=solver).fit(backend(rows))
        # Well inside the promise, because LAPACK's loss depends on its release.
        assert_each_close(fitted.explained_variance_, deviations**2, PROMISE[dtype] / 4)
        found = pca(backend(np.stack([rows, rows])), None).explained_variance
        assert_each_close(found[1, :], deviations**2, PROMISE[dtype] / 4)


@pytest.mark.parametrize("solver", ["auto", "gram"])
@pytest.mark.parametrize("rows", [normal_rows, complex_rows])
def test_small_variances_behind_tied_large_ones_keep_their_digits(
    wide_backend, rows, solver
):
    deviations = np.array([1, 1, 1.2e-7, 1.1e-7, 1.05e-7])
    for seed in range(3):
        x = planted(300, 200, deviations, seed, rows)
        found = PCA(5, svd_solver=solver).fit(wide_backend(x)).explained_variance_
        # One SVD alone is out by a third of the promise here, and sometimes by all of it.
        assert_each_close(found, deviations**2, PROMISE[np.float64] / 10)


@pytest.mark.parametrize("solver", ["auto", "full"])
def test_null_variances_behind_tied_and_small_ones_are_zero(wide_backend, solver):
    deviations = np.r_[np.ones(40), np.full(3, 1e-6)]
    for seed in range(4):
        x = wide_backend(planted(300, 200, deviations, seed))
        found = host(PCA(svd_solver=solver).fit(x).explained_variance_)
        assert np.count_nonzero(found) == len(deviations)


def test_krylov_hands_over_when_it_cannot_win(backend, monkeypatch):
    monkeypatch.setattr(Shape, "vectors", 4)
    x = normal_rows(900, 400).astype(f4)
    fitted = PCA(5, svd_solver="krylov").fit(backend(x))
    assert fitted.solver_ == "covariance_eigh"
    assert_each_close(fitted.explained_variance_, reference(x).variances[:5], 1e-5)


def test_krylov_goes_on_where_no_direct_solver_fits(monkeypatch):
    monkeypatch.setattr(Shape, "direct_fits", lambda *_: False)
    for x in (
        normal_rows(900, 400),
        planted(500, 300, np.r_[1, 1e-5 * 0.8 ** INDEX[:60]]),
    ):
        fitted = PCA(5, svd_solver="krylov").fit(x)
        assert fitted.solver_ == "krylov"
        assert_each_close(fitted.explained_variance_, reference(x).variances[:5], 1e-8)


def test_krylov_that_never_converges_is_refused(monkeypatch):
    monkeypatch.setattr(Shape, "krylov_budget", lambda *_: 8)
    monkeypatch.setattr("anypca._backends.memory._ALWAYS_FITS", 0)
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**21)
    with pytest.raises(MemoryError, match="needs about"):
        PCA(5, svd_solver="krylov").fit(normal_rows(900, 400))


@pytest.mark.parametrize("solver", ["krylov", "auto"])
@pytest.mark.parametrize("asked", [0.6, "kaiser"])
def test_a_count_that_depends_on_the_variances(backend, solver, asked):
    x = falling(700, 600)
    right = reference(x).variances
    passed = (right.cumsum() <= 0.6 * right.sum()).sum() + 1
    k = passed if asked == 0.6 else (right > right.mean()).sum()
    fitted = PCA(asked, svd_solver=solver).fit(backend(x))
    assert fitted.solver_ == {"auto": "covariance_eigh"}.get(solver, solver)
    assert_each_close(fitted.explained_variance_, right[:k], 1e-5)
    assert_each_close(fitted.noise_variance_, right[k:].mean(), 1e-4)


def test_a_few_pairs_of_a_matrix_need_no_full_eigh(monkeypatch):
    monkeypatch.setattr("anypca._solvers.matrix.eigenpairs", None)
    for x in (falling(900, 400), falling(400, 900)):
        assert_each_close(
            PCA(5).fit(x).explained_variance_, reference(x).variances[:5], 1e-5
        )


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("offset", [3, 1e4])
def test_gram_centres_its_last_pass_only_for_a_large_mean(backend, monkeypatch, offset):
    passes, real = [], DataMatrix.rmatmat
    monkeypatch.setattr(DataMatrix, "rmatmat", lambda *a: passes.append(1) or real(*a))
    x = (normal_rows(30, 200) * np.linspace(3, 1, 30)[:, None] + offset).astype(f4)
    assert_close_to_scale(
        PCA(4, svd_solver="gram").fit(backend(x)).components_,
        reference(x).components[:4],
        2e-5,
    )
    assert bool(passes) == (offset > 3 or in_float64(backend))


def test_gram_is_orthonormal_past_the_rank(backend, dtype):
    x = planted(12, 40, [2, 1]).astype(dtype)
    v = host(PCA(svd_solver="gram").fit(backend(x)).components_)
    assert_close_to_scale(v @ v.T, np.eye(12), 1e-6)


def test_random_state_changes_only_the_start():
    x, before = falling(400, 300), pickle.dumps(np.random.get_state())  # noqa: NPY002
    fits = [
        PCA(4, svd_solver="krylov", random_state=state).fit(x)
        for state in (None, None, 7, np.random.default_rng(0), np.random.RandomState(0))
    ]
    assert {fitted.solver_ for fitted in fits} == {"krylov"}
    assert_close_to_scale(fits[1].components_, fits[0].components_, 0)
    assert len({fitted.components_.tobytes() for fitted in fits}) == 4
    for fitted in fits[2:]:
        assert_same_fit(fitted, fits[0], 1e-5)
    # The position counts too: the key alone changes only once in 624 draws.
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


def test_tol_bounds_the_error_and_saves_work(monkeypatch):
    passes, real = [], CovarianceOperator.__call__
    monkeypatch.setattr(
        CovarianceOperator, "__call__", lambda *a: passes.append(1) or real(*a)
    )
    x, counts = falling(4000, 300, float), []
    for tol in (1e-2, 0):
        passes.clear()
        fitted = PCA(8, svd_solver="krylov", tol=tol).fit(x)
        assert fitted.solver_ == "krylov"
        assert_each_close(
            fitted.explained_variance_, reference(x).variances[:8], tol or 1e-10
        )
        counts.append(len(passes))
    assert counts[0] < 0.7 * counts[1]


@pytest.mark.parametrize("share", [0.5, 0.02])
def test_discrete_data_whose_rounding_does_not_cancel(backend, share):
    rng = np.random.default_rng(0)
    x = (rng.random((20_000, 1)) < share) ^ (rng.random((20_000, 8)) < 0.04 * share)
    right = reference(x).variances
    x = backend(x.astype(f4))
    assert_each_close(PCA().fit(x).explained_variance_, right, PROMISE[f4])
    assert_close_to_scale(
        IncrementalPCA().fit(x).explained_variance_, right, 66 * 2.0**-23
    )


@pytest.mark.parametrize("unit", [1e-4, 1.0])
@pytest.mark.parametrize("standardize", [False, True])
def test_repeated_columns_leave_the_variances_alone(backend, unit, standardize):
    # What is left of a repeated column is so small that its square underflows.
    for seed in range(8):
        x = (unit * normal_rows(500, 2, seed)[:, [0, 0, 1, 1]]).astype(np.float32)
        fitted = PCA(2, standardize=standardize).fit(backend(x))
        right = reference(x, standardize=standardize).variances[:2]
        assert_each_close(fitted.explained_variance_, right, 1e-5)


def test_refinement_survives_a_diagonal_that_underflowed():
    scatter = np.array([[2, 0, 5e-20], [0, 1, 5e-20], [5e-20, 5e-20, 1e-39]])
    values = np.linalg.svdvals(graded_root(HOST, scatter)) ** 2
    assert_each_close(values[:2], [2, 1], 1e-14)


@pytest.mark.parametrize("third", [0, 1e-4])
def test_a_blurred_variance_does_not_lose_its_place(backend, third):
    # The twins' difference is lost in float32 products; the third column is smaller.
    for seed in range(12):
        large, small, least = normal_rows(200, 3, seed).T
        x = np.c_[large, large + 2.4e-4 * small, third * least].astype(f4)
        right = reference(x).variances[:2]
        assert_each_close(
            PCA(2).fit(backend(x)).explained_variance_, right, PROMISE[f4]
        )
        assert_each_close(pca(backend(x), 2).explained_variance, right, PROMISE[f4])


def test_noise_variance_ignores_pairs_that_have_not_converged(backend):
    for seed in range(6):
        x = planted(18, 160, np.ones(17), seed).astype(f4)
        fitted = PCA(8, svd_solver="krylov").fit(backend(x))
        assert fitted.solver_ == "krylov"
        assert_each_close(fitted.noise_variance_, 9 / 152, 1e-4)


@pytest.mark.only("numpy", "torch-cpu", "strict-device")
def test_a_search_past_the_rank_finds_no_direction_twice(backend):
    """The directions that a later search leaves out are in its null space too."""
    ran = []
    for seed in range(8):
        deviations = np.r_[1, 0.7, 0.5, np.linspace(2e-4, 5e-5, 15)]
        x = planted(25, 160, deviations, seed).astype(f4)
        fitted = PCA(1 - 2**-53, svd_solver="krylov").fit(backend(x))
        v = host(fitted.components_)
        ran.append(fitted.solver_)
        assert_close_to_scale(v @ v.T, np.eye(len(v)), 1e-6)
        assert_each_close(
            fitted.explained_variance_[:15], reference(x).variances[:15], 1e-4
        )
    assert "krylov" in ran  # it hands some over


@pytest.mark.only("numpy")
def test_directions_of_rounding_alone_are_orthogonal_to_the_real_ones(backend):
    ran = []
    for seed in range(8):
        x = planted(300, 260, np.r_[1, 0.7, 0.5], seed).astype(f4)
        fitted = PCA(1 - 2**-53, svd_solver="krylov").fit(backend(x))
        v = fitted.components_.astype(float)
        ran.append(fitted.solver_)
        assert_close_to_scale(v @ v.T, np.eye(len(v)), 5e-7)
    assert ran.count("krylov") > len(ran) / 2  # rounding hands a rare one over


@pytest.mark.parametrize(
    ("least", "solver"), [(1e-5, "krylov"), (1.1e-7, "covariance_eigh")]
)
def test_a_later_search_knows_its_own_rounding(wide_backend, least, solver):
    x = planted(90, 6, np.geomspace(1, least, 6))
    fitted = PCA(6, svd_solver="krylov").fit(wide_backend(x))
    assert_each_close(fitted.explained_variance_, reference(x).variances, 1e-8)
    assert fitted.solver_ == solver


@pytest.mark.only("numpy")
def test_a_later_search_is_not_tilted_by_what_the_first_left_unconverged(backend):
    # Rounding beside a large mean adds eight variances, 1e-8 of the first.
    for seed in range(40):
        x = planted(25, 160, np.arange(1, 17) ** -0.5, seed)
        x = (x + 1e4 * x.std() * normal_rows(1, 160, seed + 2)).astype(f4)
        fitted = PCA(1 - 2**-53, svd_solver="krylov").fit(backend(x))
        assert fitted.solver_ == "krylov"
        assert_each_close(
            fitted.explained_variance_, reference(x).variances[:24], PROMISE[f4]
        )


@pytest.mark.only("numpy")
def test_tied_variances_from_two_searches_are_sorted(backend):
    for seed in range(40):
        x = planted(25, 160, np.ones(24), seed)
        fitted = PCA(0.9, svd_solver="krylov", center=False).fit(backend(x))
        assert fitted.solver_ == "krylov"
        assert (np.diff(fitted.explained_variance_) <= 0).all()
