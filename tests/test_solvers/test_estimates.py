"""The estimates of rounding error bound the true errors, on inputs made to defeat them.

`pytest --scale 100` runs a hundred times as many cases.
"""

import numpy as np
import pytest
from answers import PROMISE, assert_each_close, f4, f8, normal_rows, planted, reference
from backends import host
from cases import REACH, pick, run_cases
from hostile import DISTORTIONS, hostile_rows
from steps import record_steps

from anypca import PCA, IncrementalPCA
from anypca._backends import HOST
from anypca._core.accuracy import measured_eigh_errors
from anypca._core.eigen import eigenpairs
from anypca._fit.steps import steering

SHAPES = (1500, 130), (6000, 130), (3000, 200)


def assert_keeps_promise(found, right, dtype):
    right = right[: len(found)]
    covered = right >= REACH[dtype] ** 2 * right[0]
    assert_each_close(host(found)[covered], right[covered], PROMISE[dtype])


@pytest.mark.only("numpy")
@pytest.mark.parametrize("planned", ["by the sample", "probed", "deflated"])
def test_an_accepted_estimate_bounds_the_error(cases, planned, monkeypatch):
    steps, kinds = record_steps(monkeypatch), set()
    if lowest := {"probed": 0.05, "deflated": 1e-9}.get(planned):
        guess = steering._Guess(expected=1e9, lowest=lowest)
        monkeypatch.setattr(steering, "_last_variance", lambda *_: guess)

    def run(rng, notes):
        names = [pick(rng, list(DISTORTIONS)) for _ in range(pick(rng, (1, 1, 2)))]
        (n, d), dtype = pick(rng, SHAPES), f4 if lowest else pick(rng, (f4, f8))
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
            status = steps.solutions[-1].status
            m = fitted.n_components_
            # The reference has its own error, of a few roundings of the first deviation.
            own = 1e-14 * np.sqrt(right[0] * right[:m]) + 1e-29 * right[0]
            assert (abs(status.values[:m] - right[:m]) <= status.errors[:m] + own).all()

    run_cases(cases, run)
    assert (
        {planned} if lowest else {"float32", "probed", "deflated", "float64"}
    ) <= kinds


@pytest.mark.parametrize("seed", range(12))
def test_probes_do_not_vouch_for_rare_flags(seed, monkeypatch):
    steps, guess = record_steps(monkeypatch), steering._Guess(expected=1e9, lowest=0.05)
    monkeypatch.setattr(steering, "_last_variance", lambda *_: guess)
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
@pytest.mark.parametrize(("d", "count", "size"), [(32, 4, 3e3), (64, 1, 6e3)])
def test_a_few_huge_rows_do_not_absorb_the_others(backend, estimator, d, count, size):
    # Each comes first in a block, so float32 drops the products of the rows after it.
    x = (normal_rows(400_000, 1) + 0.3 * normal_rows(400_000, d, 1)).astype(f4)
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
