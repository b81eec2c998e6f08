"""Inputs that other PCA libraries get wrong."""

import numpy as np
import pytest
from answers import (
    PROMISE,
    SOLVERS,
    assert_close_to_scale,
    assert_each_close,
    f4,
    f8,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host

from anypca import PCA, IncrementalPCA, pca

solvers = pytest.mark.parametrize("solver", SOLVERS)


@solvers
def test_large_mean(backend, dtype, solver):
    x = (normal_rows(1000, 3) * [3, 2, 1] + (1e4 if dtype is f4 else 1e9)).astype(dtype)
    found = PCA(svd_solver=solver).fit(backend(x)).explained_variance_
    assert_each_close(found, reference(x).variances, PROMISE[dtype] / 10)
    assert_each_close(found, [8.84, 3.73, 1.04], 5e-3)


@pytest.mark.parametrize("solver", ["auto", "full", "covariance_eigh", "krylov"])
def test_many_rows(backend, solver):
    x = (normal_rows(10**6, 2) + 1000).astype(f4)
    fitted = PCA(svd_solver=solver).fit(backend(x))
    assert_each_close(fitted.mean_, reference(x).mean, 1e-7)
    assert_each_close(fitted.explained_variance_, reference(x).variances, 1e-5)


@solvers
def test_tiny_variances_whiten_to_one(wide_backend, solver):
    x = (
        normal_rows(200, 4)
        * [1, 1e-3, 1e-6, 1e-10]
        @ np.linalg.qr(normal_rows(4, 4, 1))[0]
    )
    scores = PCA(whiten=True, svd_solver=solver).fit_transform(wide_backend(x))
    assert_each_close(host(scores).std(axis=0, ddof=1), 1, 1e-5)


def test_fit_transform_is_fit_then_transform(backend):
    x = backend(normal_rows(600, 520))
    assert (host(PCA(10).fit_transform(x)) == host(PCA(10).fit(x).transform(x))).all()
    x = backend(normal_rows(5, 20))
    once, twice = PCA(whiten=True).fit_transform(x), PCA(whiten=True).fit(x)
    assert (host(once) == host(twice.transform(x))).all()


def test_whitening_wide_data_warns_only_of_a_lower_rank(backend, is_complex):
    rows = normal_rows(5, 20) * (1 + 1j * is_complex * normal_rows(5, 20, 1))
    rows = rows if is_complex else rows.real
    for scores in (
        lambda x: PCA(whiten=True).fit_transform(x),
        lambda x: IncrementalPCA(whiten=True).fit_transform(x),
        lambda x: pca(x[None, ...], None, whiten=True).scores[0, ...],
    ):
        assert not host(scores(backend(rows)))[:, 4].any()
        with pytest.warns(RuntimeWarning, match="2 of 5 components"):
            scores(backend(rows[[0, 1, 2, 3, 3]]))


@solvers
def test_tied_entries_give_one_sign(backend, dtype, solver):
    for seed in range(25):
        x = (normal_rows(100, 2, seed) @ [[1, 0.5], [0, 1]]).astype(dtype)
        for rows in (x, x[::-1]):
            fitted = PCA(standardize=True, svd_solver=solver).fit(backend(rows))
            assert_close_to_scale(
                fitted.components_, np.array([[1, 1], [1, -1]]) / 2**0.5, 1e-5
            )


def test_fraction_near_one_stops_at_the_features(backend):
    assert (
        PCA(1 - 1e-8).fit(backend(normal_rows(100, 8, 11).astype(f4))).n_components_
        == 8
    )


def test_fraction_near_one_of_a_low_rank_stream():
    for seed in range(20):
        a = normal_rows(200, 3, seed)
        stream = IncrementalPCA(1 - 1e-8).fit(
            np.c_[a, a @ normal_rows(3, 3, 1)].astype(f4)
        )
        assert stream.n_components_ == 3


@solvers
def test_mirrored_rows_give_one_sign(solver):
    for seed in range(40):
        a = falling(250, 16, f4, seed)
        x = np.r_[a, a[:, ::-1]]
        v = PCA(svd_solver=solver).fit(x).components_
        assert (v[range(16), abs(v[:, :8]).argmax(axis=1)] > 0).all()


@solvers
def test_mirrored_components_far_below_the_mean_variance_give_one_sign(solver):
    # Any smaller, and the fit would be made again in float64.
    variances = np.r_[[1.0, 0.8, 0.65, 0.5], 0.03 * 0.95 ** np.arange(12)]
    deviations = np.r_[variances[::2], variances[1::2]] ** 0.5
    for seed in range(40):
        even, odd = (np.linalg.qr(normal_rows(8, 8, seed + at))[0] for at in (0, 100))
        axes = np.r_[np.c_[even, even[:, ::-1]], np.c_[odd, -odd[:, ::-1]]] / 2**0.5
        a = (np.linalg.qr(normal_rows(250, 16, seed))[0] * deviations @ axes).astype(f4)
        v = PCA(svd_solver=solver).fit(np.r_[a, a[:, ::-1]]).components_
        assert (v[range(16), abs(v[:, :8]).argmax(axis=1)] > 0).all()


@solvers
@pytest.mark.parametrize(
    "x",
    [normal_rows(500, 5) * [1000, 3, 1, 1, 1], planted(500, 4, [1, 3e-4, 2e-4, 2e-4])],
    ids=["axes", "turned"],
)
def test_noise_far_below_the_first_variance(backend, solver, x):
    x = x.astype(f4)
    found = PCA(1, svd_solver=solver).fit(backend(x)).noise_variance_
    assert_each_close(found, reference(x).variances[1:].mean(), 1e-3)


@pytest.mark.parametrize("solver", ["auto", "full"])
def test_wide_data_with_one_giant_column(wide_backend, solver):
    x = (normal_rows(10, 40) * np.r_[1e12, np.ones(39)]).astype(f4)
    fitted = PCA(3, whiten=True, svd_solver=solver).fit(wide_backend(x))
    assert_each_close(
        host(fitted.transform(wide_backend(x))).std(axis=0, ddof=1), 1, 1e-2
    )
    assert_each_close(
        fitted.noise_variance_, reference(x).variances[3:].sum() / 37, 1e-2
    )


def test_noise_of_a_stream_with_one_large_column(backend):
    x = (normal_rows(500, 5) * [1e4, 3, 1, 1, 1]).astype(f4)
    found = IncrementalPCA(1).fit(backend(x)).noise_variance_
    assert_each_close(found, reference(x).variances[1:].mean(), 1e-4)


@solvers
def test_rounding_is_not_noise(backend, dtype, solver):
    x = (planted(200, 6, [3, 2, 1]) + 100).astype(dtype)
    assert PCA(3, svd_solver=solver).fit(backend(x)).noise_variance_ == 0


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_a_column_whose_variance_underflows(estimator):
    x = normal_rows(50, 3) * [2, 1, 1e-170]
    assert_each_close(
        estimator(2).fit(x).explained_variance_, reference(x).variances[:2], 1e-12
    )


def test_a_stream_refuses_to_standardise_what_its_state_cannot_hold():
    with pytest.raises(ValueError, match="do not fit in float64"):
        IncrementalPCA(2, standardize=True).fit(normal_rows(50, 3) * [2, 1, 1e-170])


@solvers
@pytest.mark.parametrize("unit", [1e-160, 1e200, [2, 1, 1e-170]], ids=str)
def test_standardising_ignores_units_whose_squares_leave_the_range(
    wide_backend, solver, unit
):
    x, right = (
        wide_backend(normal_rows(20, 3) * unit),
        reference(normal_rows(20, 3), standardize=True),
    )
    fitted = PCA(2, standardize=True, svd_solver=solver).fit(x)
    assert_each_close(fitted.explained_variance_, [1.3051, 0.8743], 1e-4)
    assert_close_to_scale(fitted.transform(x), right.scores(2), 1e-9)
    assert_close_to_scale(pca(x, 2, standardize=True).scores, right.scores(2), 1e-9)
    assert_close_to_scale(
        pca(x[None, ...], 2, standardize=True).scores[0, ...], right.scores(2), 1e-9
    )


@pytest.mark.parametrize("center", [True, False])
def test_a_column_that_is_constant_but_for_rounding(backend, dtype, center):
    x = normal_rows(200, 4).astype(dtype)
    shares = abs(x) / abs(x).sum(axis=1, keepdims=True)
    x[:, 1], x[:, 3] = x[:, 0] * dtype(0.1) / x[:, 0], shares.sum(axis=1)
    assert np.ptp(x, axis=0).all()
    options = {"standardize": True, "center": center}
    right = [*reference(x[:, ::2], **options).variances, 0, 0]
    fits = [PCA(svd_solver=solver, **options) for solver in SOLVERS]
    for fitted in (*fits, IncrementalPCA(**options)):
        assert_each_close(fitted.fit(backend(x)).explained_variance_, right, 1e-5)
    assert_each_close(
        pca(backend(x[None]), 4, **options).explained_variance[0, :], right, 1e-5
    )


def test_rounding_in_a_large_constant_column_reaches_no_score(backend):
    x = normal_rows(6, 12).astype(f4)
    x[:, 1] = x[:, 0] * f4(1e9 / 3) / x[:, 0] + f4(32) * (x[:, 0] > 0)
    assert np.ptp(x[:, 1])
    scores = host(PCA(standardize=True).fit_transform(backend(x)))
    assert abs(scores[:, -1]).max() < 1e-5


def test_mle_survives_ties_and_ignores_units(backend):
    # Equal variances favour no component, and the fewest allowed is one.
    assert PCA("mle").fit(backend(np.r_[np.eye(4), -np.eye(4)])).n_components_ == 1
    assert (
        PCA("mle").fit(backend(planted(400, 6, [5, 5, 1, 1, 1, 1]))).n_components_ == 2
    )
    x = normal_rows(400, 8) * [9, 7, 5, 1, 1, 1, 1, 1]
    ranks = [PCA("mle").fit(backend(x * unit)).n_components_ for unit in (1, 1e-9, 1e9)]
    assert ranks == [3, 3, 3]


def test_mle_takes_float32_weights_that_sum_to_the_features(backend):
    x, weights = normal_rows(300, 12), np.full(300, 12 / 300, "f4")
    assert weights.sum(dtype="f8") < 12
    exact = PCA("mle").fit(x, sample_weight=np.full(300, 12 / 300))
    rounded = PCA("mle").fit(backend(x), sample_weight=weights)
    assert rounded.n_components_ == exact.n_components_


def test_likelihood_ignores_whitening(backend):
    x = normal_rows(500, 3) * [10, 3, 1]
    fitted, right = PCA(2, whiten=True).fit(backend(x)), reference(x)
    assert_close_to_scale(fitted.get_covariance(), right.covariance(2), 1e-5)
    assert_each_close(fitted.score(backend(x)), right.log_density(2).mean(), 1e-5)


@solvers
def test_noise_variance_of_wide_data(backend, solver):
    fitted = PCA(2, svd_solver=solver).fit(backend(normal_rows(10, 100)))
    assert_each_close(fitted.noise_variance_, 0.648, 1e-3)
    assert_each_close(np.trace(host(fitted.get_covariance())), 93.8, 1e-3)


@solvers
def test_low_rank_whitens_to_zero(backend, solver):
    a = normal_rows(200, 3)
    x = backend(np.c_[a, a @ normal_rows(3, 3, 1)].astype(f4))
    with pytest.warns(RuntimeWarning, match="3 of 6 components"):
        scores = host(PCA(whiten=True, svd_solver=solver).fit_transform(x))
    assert_each_close(scores[:, :3].std(axis=0, ddof=1), 1, 1e-5)
    assert not scores[:, 3:].any()


@pytest.mark.parametrize("first", [0, 1, 2])
def test_stream_starts_with_few_rows(backend, first):
    x = (normal_rows(50, 5) * [5, 4, 3, 2, 1]).astype(f4)
    stream = IncrementalPCA(3).fit_batches([backend(x[:first]), backend(x[first:])])
    assert_each_close(stream.explained_variance_, reference(x).variances[:3], 1e-5)


def test_many_zero_columns(backend):
    for seed in range(10):
        x = (normal_rows(300, 256, seed) * (np.arange(256) % 3 == 0)).astype(f4)
        found = host(PCA().fit(backend(x)).explained_variance_)
        assert_each_close(found[:86], reference(x).variances[:86], 1e-4)
        assert not found[86:].any()


@solvers
def test_constant_data(backend, solver):
    fitted = PCA(svd_solver=solver).fit(backend(np.full((20, 3), 7.0)))
    assert host(fitted.explained_variance_).tolist() == [0, 0, 0]
    assert host(fitted.explained_variance_ratio_).tolist() == [0, 0, 0]
    assert_close_to_scale(
        host(fitted.components_) @ host(fitted.components_).T, np.eye(3), 1e-6
    )


@solvers
@pytest.mark.parametrize("center", [True, False])
def test_constant_column_standardises_to_zero(backend, solver, center):
    x = normal_rows(50, 3)
    x[:, 1] = 0.1
    fitted = PCA(standardize=True, center=center, svd_solver=solver).fit(backend(x))
    right = reference(x[:, ::2], standardize=True, center=center).variances
    assert_each_close(fitted.explained_variance_, [*right, 0], 1e-5)


@pytest.mark.parametrize("whiten", [True, "zca"])
def test_whitening_inverts(backend, whiten):
    x = normal_rows(50, 3) * [10, 3, 1]
    fitted = PCA(whiten=whiten).fit(backend(x))
    assert_close_to_scale(
        fitted.inverse_transform(fitted.transform(backend(x))), x, 1e-6
    )


@solvers
@pytest.mark.parametrize("unit", [1e-17, 1e-9, 1e18])
def test_extreme_units(backend, solver, unit):
    x = (normal_rows(100, 3) * unit * [3, 2, 1]).astype(f4)
    fitted = PCA(whiten=True, svd_solver=solver).fit(backend(x))
    assert_each_close(fitted.explained_variance_, reference(x).variances, 1e-5)
    assert_each_close(host(fitted.transform(backend(x))).std(axis=0, ddof=1), 1, 1e-5)


def test_transform_with_a_large_mean(backend):
    x = (normal_rows(1000, 3) * [3, 2, 1] + 1e6).astype(f4)
    assert_close_to_scale(PCA().fit_transform(backend(x)), reference(x).scores(3), 1e-6)


def test_very_wide(backend):
    x = normal_rows(20, 200_000).astype(f4)
    fitted = PCA(5).fit(backend(x))
    assert fitted.solver_ == "gram"
    assert_each_close(fitted.explained_variance_, reference(x).variances[:5], 1e-5)


LAYOUTS = {
    "big-endian": lambda x: x.astype(">f8"),
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda x: np.repeat(np.repeat(x, 2, 0), 3, 1)[::2, ::3],
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "list": lambda x: x.tolist(),
    "objects": lambda x: x.astype(object),
    "unmasked": np.ma.masked_invalid,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, layout):
    x = normal_rows(40, 4) * [4, 3, 2, 1]
    odd, right = LAYOUTS[layout](x), reference(x).scores(2)
    assert_close_to_scale(PCA(2).fit(backend(x)).transform(odd), right, 1e-5)
    assert_close_to_scale(PCA(2).fit(odd).transform(backend(x)), right, 1e-5)
    assert_close_to_scale(
        IncrementalPCA(2).partial_fit(odd).transform(odd), right, 1e-12
    )
    assert_close_to_scale(pca(odd, 2).scores, right, 1e-12)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_nist_numacc4(wide_backend, estimator):
    x = np.array([10000000.2] + [10000000.1, 10000000.3] * 500, f8)[:, None]
    found = estimator().fit(wide_backend(x)).explained_variance_
    assert_each_close(np.sqrt(host(found)), 0.1, 1e-8)


def test_the_mean_is_what_is_subtracted_from_a_constant_column(backend):
    x = np.c_[falling(30, 3), np.full(30, 7, f4)]
    fitted = PCA(3, center=False, standardize=True).fit(backend(x))
    mean, scale, v = map(host, (fitted.mean_, fitted.scale_, fitted.components_))
    assert mean.tolist() == [0, 0, 0, 7]
    assert_close_to_scale(fitted.transform(backend(x)), (x - mean) / scale @ v.T, 1e-5)


def test_the_noise_variance_of_wide_data_with_large_means(backend):
    x = normal_rows(300, 2300) / np.arange(1, 2301) + 2e4
    right = reference(x := x.astype(f4)).variances[20:].sum() / 2280
    assert_each_close(PCA(20).fit(backend(x)).noise_variance_, right, 1e-2)


@pytest.mark.parametrize("solver", ["auto", "full"])
@pytest.mark.parametrize("n", [4000, 20_000, 400_000])
def test_many_one_hot_rows_invent_no_component(n, solver):
    x = np.eye(8, dtype=int)[np.random.default_rng(0).integers(0, 8, n)]
    assert PCA("rank", svd_solver=solver).fit(x).n_components_ == 7
