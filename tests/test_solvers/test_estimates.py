"""The estimates of rounding error bound the true errors, on inputs made to defeat them.

`pytest --scale 100` runs a hundred times as many cases. Rounding depends on the BLAS
kernels, so docs/contributing/checks.md says how to run this on others.
"""

from functools import reduce

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    c8,
    f4,
    f8,
    normal_rows,
    planted,
    reference,
)
from backends import host
from cases import REACH, pick, run_cases
from hostile import COLUMNS, DISTORTIONS, hostile_rows, with_near_copies
from steps import record_steps

from anypca import PCA, IncrementalPCA, pca, svd
from anypca._backends import HOST
from anypca._core.accuracy import measured_eigh_errors
from anypca._core.eigen import eigenpairs
from anypca._fit import plan, steering

SHAPES = (1500, 130), (6000, 130), (3000, 200)


def assert_keeps_promise(found, right, dtype):
    right = right[: len(found)]
    covered = right >= REACH[dtype] ** 2 * right[0]
    assert_each_close(host(found)[covered], right[covered], PROMISE[dtype])


def assert_bounds_error(status, right, count, margin=1):
    """Assert that the first `count` errors are within `margin` times their estimates."""
    values, errors = status.values, margin * status.errors
    # The reference has its own error, of a few roundings of the first deviation.
    errors = (
        errors + 1e-14 * np.sqrt(right[0] * right[: len(values)]) + 1e-29 * right[0]
    )
    # Values may change places within their errors, so sort each end of their ranges.
    low, high = (-np.sort(-(values + sign * errors)) for sign in (-1, 1))
    assert (low[:count] <= right[:count]).all()
    assert (right[:count] <= high[:count]).all()


def force_pass(monkeypatch, name):
    """Make the plan choose this pass for float32 data of 128 features or more."""
    lowest = {"float32": 1e9, "probed": 0.02, "deflated": 1e-9}[name]
    monkeypatch.setattr(steering, "_last_variance", lambda *_: 1e9)
    monkeypatch.setattr(steering, "_MARGIN", 1e9 / lowest)
    monkeypatch.setattr(steering, "_USUAL_ERROR", 1)
    monkeypatch.setattr(plan, "SAMPLED_WORK", 0)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("planned", [None, "probed", "deflated"])
def test_an_accepted_estimate_bounds_the_error(cases, planned, monkeypatch):
    steps, kinds = record_steps(monkeypatch), set()
    if planned:
        force_pass(monkeypatch, planned)

    def run(rng, notes):
        names = [pick(rng, list(DISTORTIONS)) for _ in range(pick(rng, (1, 1, 2)))]
        (n, d), dtype = pick(rng, SHAPES), f4 if planned else pick(rng, (f4, f8))
        x, k = (
            hostile_rows(rng, n, d, names).astype(dtype),
            pick(rng, (None, 20, d // 2)),
        )
        options = {"center": rng.random() < 0.85, "standardize": rng.random() < 0.25}
        weights = pick(rng, (None, None, rng.lognormal(0, 1, n), rng.random(n) < 0.5))
        notes.extend([names, x.shape, dtype, k, options])
        steps.clear()
        fitted = PCA(k, **options).fit(x, sample_weight=weights)
        right = reference(x, weights, **options).variances
        assert_keeps_promise(fitted.explained_variance_, right, dtype)
        kinds.update(steps.names)
        if steps.names[-1] in ("tail", "solve") and "float32" not in steps.names[-3:]:
            assert_bounds_error(steps.solutions[-1].status, right, fitted.n_components_)

    run_cases(cases, run)
    assert (
        {planned} if planned else {"float32", "probed", "deflated", "float64"}
    ) <= kinds


def test_a_rating_beside_a_near_copy(backend):
    x, rating = (
        normal_rows(30_000, 128),
        np.random.default_rng(1).integers(1, 6, 30_000),
    )
    x[:, 0], x[:, 1] = rating, rating + 0.085 * x[:, 1]
    found = PCA().fit(backend(x.astype(f4))).explained_variance_
    assert_each_close(host(found)[-1], 0.003578979, 1e-4)


@pytest.mark.only("numpy", "torch-as-rtx", "torch-cuda-consumer", "cupy-consumer")
@pytest.mark.parametrize("planned", ["float32", "probed", "deflated"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_an_error_in_a_few_columns_is_seen(backend, cases, kind, planned, monkeypatch):
    steps = record_steps(monkeypatch)
    force_pass(monkeypatch, planned)

    def run(rng, notes):
        x = rng.standard_normal((pick(rng, (5000, 12_000)), 128))
        x = with_near_copies(rng, x, pick(rng, (2, 2, 3)), kind).astype(f4)
        center, weights = (
            rng.random() < 0.8,
            pick(rng, (None, rng.integers(1, 4, len(x)))),
        )
        notes.extend([x.shape, center, weights is None])
        steps.clear()
        fitted = PCA(center=center).fit(backend(x), sample_weight=weights)
        right = reference(x, weights, center=center).variances
        assert_keeps_promise(fitted.explained_variance_, right, f4)
        assert steps.names[0] == planned
        # Whether it is accepted or not. Only half of the promise may go to the estimate.
        assert_bounds_error(steps.solutions[0].status, right, 128, margin=2)

    run_cases(list(cases)[::6], run)


def test_doubted_variances_need_not_be_the_last(monkeypatch):
    steps = record_steps(monkeypatch)
    force_pass(monkeypatch, "probed")
    x = normal_rows(12_000, 128) * np.geomspace(1e-3, 1, 128)
    x[:, -2:] = (normal_rows(12_000, 1, 1) > 0) * np.array([3.1, 4.3]) + 0.05 * x[
        :, -2:
    ]
    x = x.astype(f4)
    fitted, right = PCA().fit(x), reference(x)
    assert steps.names == ["probed", "solve", "tail"]
    rough = steps.solutions[0].status
    assert np.flatnonzero(rough.errors > 5e-5 * rough.values).max() < 64
    assert_bounds_error(steps.solutions[1].status, right.variances, 128)
    assert_each_close(fitted.explained_variance_, right.variances, PROMISE[f4])
    assert_close_to_scale(fitted.components_, right.components, 1e-4)


def test_a_few_doubted_variances_from_lanczos_need_no_second_pass(monkeypatch):
    steps = record_steps(monkeypatch)
    x = normal_rows(6000, 400) * np.arange(1, 401) ** -0.5 + normal_rows(6000, 1, 1)
    x = x.astype(f4)
    fitted, right = PCA(12, svd_solver="covariance_eigh").fit(x), reference(x)
    assert steps.names == ["float32", "solve", "tail"]
    assert "eigh" not in steps.searches
    assert_each_close(fitted.explained_variance_, right.variances[:12], 1e-5)
    assert_bounds_error(steps.solutions[-1].status, right.variances, 12)


@pytest.mark.parametrize("seed", range(8))
def test_an_error_in_the_mean_is_not_taken_for_a_variance(seed):
    # The sums of a sorted column err the same way in every panel.
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((12_000, 128))
    x[:, :3] = COLUMNS["step"](rng, 12_000)[:, None] * rng.uniform(2, 4, 3)
    with pytest.warns(RuntimeWarning, match="2 of 128"):
        scores = PCA(whiten=True).fit_transform(x.astype(f4))
    assert not scores[:, -2:].any()


def test_corrected_null_directions_avoid_features_of_no_weight():
    weights = np.ones(40)
    weights[[1, 20, 30]] = 0
    for seed in range(60):
        x = normal_rows(320, 40, seed).astype(f4)
        x[:, 5] = x[:, 6] = x[:, 3]
        fitted = PCA(feature_weight=weights).fit(x)
        assert_close_to_scale(
            fitted.components_ @ fitted.components_.T, np.eye(37), 1e-6
        )
        assert not fitted.explained_variance_[-2:].any()


@pytest.mark.only("numpy")
def test_both_parts_of_a_complex_variance_are_doubted_alike(cases):
    # The imaginary columns are zero, so they have no rounding error of their own.
    def run(rng, notes):
        x = with_near_copies(rng, rng.standard_normal((4000, 40)), 3).astype(c8)
        fitted = PCA().fit(x)
        assert_keeps_promise(fitted.explained_variance_, reference(x).variances, c8)

    run_cases(cases, run)


def test_a_plain_estimate_allows_for_pairs_of_flags(monkeypatch):
    steps, rng = record_steps(monkeypatch), np.random.default_rng(0)
    force_pass(monkeypatch, "float32")
    flags = np.repeat(rng.random((6000, 100)) < 0.3, 2, axis=1)
    # Each pair has a small variance of its own, far from the others.
    flags[:, ::2] ^= rng.random((6000, 100)) < np.geomspace(0.002, 0.2, 100)
    x = (flags * rng.uniform(1, 2, 200)).astype(f4)
    PCA().fit(x)
    assert_bounds_error(steps.solutions[0].status, reference(x).variances, 200)


def test_probes_do_not_vouch_for_columns_that_the_sample_missed(monkeypatch):
    steps = record_steps(monkeypatch)
    force_pass(monkeypatch, "probed")
    for start in range(1000, 2000, 100):
        x = normal_rows(12_000, 128)
        x[:, :2] = 0
        x[start : start + 150, 0], x[start : start + 149, 1] = 9.1, 12.3
        steps.clear()
        PCA().fit(x := x.astype(f4))
        assert_bounds_error(steps.solutions[0].status, reference(x).variances, 128)


def test_a_plain_estimate_counts_the_copies_of_a_column(monkeypatch):
    steps = record_steps(monkeypatch)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        a = rng.lognormal(0, 3.5, 1000)
        b = np.where(rng.random(1000) < 0.1, rng.permutation(a), a)
        x = np.repeat(np.c_[a, b], 60, axis=1).astype(f4)
        steps.clear()
        PCA(2).fit(x)
        assert steps.names[0] == "float32"
        rough = steps.solutions[0]
        assert (
            abs(rough.status.values[1] - reference(x).variances[1]) <= rough.rounding[1]
        )


ROUTES = {
    "fit": lambda x, k: PCA(k).fit(x).explained_variance_,
    "stream": lambda x, k: IncrementalPCA(k).fit(x).explained_variance_,
    "stack": lambda x, k: pca(x[None, ...], k).explained_variance[0, :],
}


@pytest.mark.only("numpy", "torch-as-rtx", "torch-cuda", "cupy")
@pytest.mark.parametrize("route", [*ROUTES, "wide svd"])
@pytest.mark.parametrize("kind", ["rating", "step", "lognormal"])
def test_copies_of_a_column_share_their_errors(backend, cases, kind, route):
    def run(rng, notes):
        n, count = 3000, pick(rng, (5, 20, 60))
        a = rng.uniform(1, 2) * COLUMNS[kind](rng, n)
        b = np.where(
            rng.random(n) < 10 ** rng.uniform(-2.3, -1.5), rng.permutation(a), a
        )
        others = rng.standard_normal((n, 40)) * (a - b).std() * count**0.5 / 2
        x = np.c_[np.repeat(np.c_[a, b], count, axis=1), others].astype(f4)
        if route in ROUTES:
            found, right = ROUTES[route](backend(x), 2), reference(x)
        else:
            found = svd(backend(x.T), 2).S ** 2
            right = reference(x, center=False, ddof=n - 1)
        assert_keeps_promise(found, right.variances, f4)

    run_cases(list(cases)[::3], run)


@pytest.mark.only("numpy", "torch-as-rtx", "torch-cuda", "cupy")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("d", "shared"), [(100, 1.7), (500, 1), (1000, 1.7)])
def test_a_factorial_design_beside_a_shared_factor(backend, d, shared, route):
    # The columns of a Hadamard matrix are orthogonal, so all later variances are tied.
    design = np.tile(reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 10), (2, 1))
    x = (1.1 * (design[:, 2 : d + 2] + shared * design[:, 1:2])).astype(f4)
    assert_keeps_promise(ROUTES[route](backend(x), 10), reference(x).variances, f4)


def test_the_error_of_the_mean_counts_without_centring(monkeypatch):
    steps = record_steps(monkeypatch)
    force_pass(monkeypatch, "probed")
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((6000, 128))
        step = np.where(np.arange(6000) > 3000, 1, -1) * rng.uniform(1, 2)
        x[:, 0], x[:, 1] = step, step + 10 ** rng.uniform(-1, -0.5)
        steps.clear()
        PCA(center=False).fit(x := x.astype(f4))
        right = reference(x, center=False).variances
        assert_bounds_error(steps.solutions[0].status, right, 128)


@pytest.mark.parametrize("seed", range(12))
def test_probes_see_the_error_of_rare_flags(seed, monkeypatch):
    steps = record_steps(monkeypatch)
    force_pass(monkeypatch, "probed")
    x = DISTORTIONS["rare twins"](
        np.random.default_rng(seed), normal_rows(6000, 130)
    ).astype(f4)
    PCA().fit(x)
    assert steps.names[0] == "probed"
    status = steps.solutions[0].status
    assert (abs(status.values - reference(x).variances) <= status.errors).all()


@pytest.mark.only("numpy", "torch-as-rtx", "torch-cuda", "cupy")
# A stream keeps one `eps` for all columns, so an outlier in a few may warn in vain.
@pytest.mark.filterwarnings("ignore:.*a single pass may err")
@pytest.mark.parametrize("name", ["sorted", "drift", "outlier"])
def test_rows_that_mislead_a_sample_keep_the_promise(backend, cases, name):
    def run(rng, notes):
        n, d = pick(rng, [(6000, 130), (20_000, 12)])
        x, asked = (
            hostile_rows(rng, n, d, [name]).astype(f4),
            pick(rng, (None, 3, 0.99)),
        )
        notes.extend([x.shape, asked])
        right, stream = reference(x).variances, IncrementalPCA(asked)
        for batch in np.array_split(x, 5):
            stream.partial_fit(backend(batch))
        for fitted in (PCA(asked).fit(backend(x)), stream):
            assert_keeps_promise(fitted.explained_variance_, right, f4)

    run_cases(list(cases)[::3], run)


@pytest.mark.only("numpy", "torch-as-rtx", "torch-cuda", "cupy")
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize(
    ("d", "count", "size", "own"),
    [(32, 4, 3e3, 0.3), (64, 1, 6e3, 0.3), (128, 1, 9e3, 1)],
)
def test_a_few_huge_rows_do_not_absorb_the_others(
    backend, estimator, d, count, size, own
):
    # Each comes first in a block, so float32 drops the products of the rows after it.
    x = (normal_rows(400_000, 1) + own * normal_rows(400_000, d, 1)).astype(f4)
    x[4096 * (96 - np.arange(count)) + 1] = size * np.resize([1, -1], d)
    right = np.linalg.eigvalsh(np.cov(x.T, dtype=f8))[::-1]
    assert_keeps_promise(estimator(2).fit(backend(x)).explained_variance_, right, f4)


@pytest.mark.only("numpy")
def test_small_tables_in_mixed_units_keep_the_promise(cases):
    # Their `eigh` is checked by its residuals, which must notice when it is not enough.
    def run(rng, notes):
        x = planted(
            200, 20, np.geomspace(1, 10 ** -rng.uniform(0, 6), 20), rng.integers(99)
        )
        x[:, 0] *= 10 ** -rng.uniform(2, 4)
        assert_keeps_promise(
            PCA().fit(x).explained_variance_, reference(x).variances, f8
        )

    run_cases(cases, run)


def test_the_measured_error_of_eigh_bounds_its_error():
    # With the smallest columns first, LAPACK loses most digits of the small values.
    x = (normal_rows(200, 30) + normal_rows(200, 1, 1)) * np.geomspace(1e-6, 1, 30)
    matrix, right = np.cov(x.T), reference(x[:, ::-1]).variances
    eigen = eigenpairs(HOST, matrix)
    errors = measured_eigh_errors(HOST, matrix, eigen)
    assert (abs(eigen.values - right) <= errors + 1e-12 * right).all()


def test_doubt_of_the_kept_variances_does_not_excuse_the_rest():
    x = planted(1_000_000, 12, np.r_[1, [0.33] * 10, 3e-5]).astype(f4)
    right = reference(x).variances[11]
    assert_each_close(PCA(11).fit(x).noise_variance_, right, 1e-2)
