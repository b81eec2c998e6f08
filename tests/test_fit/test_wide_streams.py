"""A stream of many features is exact, or refuses. It is approximate only on request."""

import pickle

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    reference,
)
from stored import through_a_file

from anypca import PCA, IncrementalPCA

X = falling(90, 60, float) + 5
VERY_WIDE = normal_rows(30, 40_000) * np.geomspace(1, 10, 30)[:, None]


@pytest.fixture
def wide_from_ten(monkeypatch):
    monkeypatch.setattr("anypca._fit.stream.sketching.WIDE", 10)


@pytest.fixture
def two_gibibytes(monkeypatch):
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**31)


def test_noise_is_exact_where_a_sketch_would_not_be(monkeypatch):
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**36)
    x = normal_rows(1000, 16_385).astype(f4)
    whole = IncrementalPCA(5).fit(x)
    batches = IncrementalPCA(5).fit_batches(np.split(x, 4))
    z = x - x.mean(axis=0, dtype=float)
    right = np.linalg.eigvalsh(z @ z.T / 999)[:-6:-1]
    for stream in (whole, batches):
        assert_each_close(stream.explained_variance_, right, 1e-6)
        assert stream.solver_ == "gram"


@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}])
def test_rows_give_way_to_the_covariance(backend, dtype, wide_from_ten, options):
    x, weights = X.astype(dtype), 1 + np.arange(90) % 3
    stream, solvers = IncrementalPCA(4, **options), []
    for end in (10, 20, 30, 40, 90):
        span = slice(end - 10 if end < 90 else 40, end)
        stream.partial_fit(backend(x[span]), sample_weight=backend(weights[span]))
        right = reference(x[:end], weights[:end], **options).variances
        assert_each_close(stream.explained_variance_, right[:4], PROMISE[dtype])
        assert stream.error_bound_ < 1e-4 * right[0]
        solvers.append(stream.solver_)
        stream = (
            pickle.loads(pickle.dumps(stream)) if end % 20 else through_a_file(stream)
        )
    assert solvers == ["gram"] * 2 + ["covariance_eigh"] * 3


@pytest.mark.parametrize("cut", [5, 20, 45, 85])
def test_rows_merge_with_a_covariance(backend, wide_from_ten, cut):
    x = X.astype(f4)[: 25 if cut == 20 else None]
    first, second = (IncrementalPCA(3).fit(backend(p)) for p in np.split(x, [cut]))
    assert_same_fit(first.merge(second), PCA(3).fit(x), 1e-4)


@pytest.mark.parametrize(
    "asked", [None, 0.8, "kaiser", "rank", "gavish-donoho", "parallel"]
)
def test_rows_serve_every_rule(wide_from_ten, asked):
    found, right = IncrementalPCA(asked).fit(X[:20]), PCA(asked).fit(X[:20])
    assert_close_to_scale(found.explained_variance_, right.explained_variance_, 1e-10)
    assert found.noise_variance_ == pytest.approx(right.noise_variance_)


def test_a_file_holds_the_covariance_of_the_rows_and_not_the_rows(wide_from_ten):
    rows = X[:20] * (np.arange(60) > 30)  # as in images with a black border
    states = [IncrementalPCA(2).fit(x).state_dict() for x in (rows, rows[::-1])]
    first, second = (abs(np.asarray(s["local_sketch.rows"])) for s in states)
    assert_close_to_scale(first, second, 1e-10)
    stream = IncrementalPCA(2).fit(rows)
    _, pickled = stream.__getstate__()["_state"]
    assert_close_to_scale(abs(pickled["local_sketch.rows"]), second, 1e-10)


def test_too_wide_a_stream_is_refused_at_once(two_gibibytes):
    with pytest.raises(
        ValueError, match="exact stream of 40,000.*sketch_size.*batch 0"
    ):
        IncrementalPCA(3).partial_fit(VERY_WIDE)


def test_fit_is_exact_at_any_width(backend, two_gibibytes):
    if backend.name in ("cupy", "torch-cuda"):
        pytest.skip("slow on the emulator, and the host's logic alone is at stake")
    x, right = backend(VERY_WIDE.astype(f4)), reference(VERY_WIDE.astype(f4))
    fitted = IncrementalPCA(3, whiten=True).fit(x)
    copies = pickle.loads(pickle.dumps(fitted)), through_a_file(fitted), fitted.to(X)
    for each in (fitted, *copies, fitted.align(fitted)):
        assert_close_to_scale(each.transform(x), right.scores(3, True), 1e-4)
        assert (each.n_samples_seen_, each.select(2).n_components_) == (30, 2)
        assert 0 < each.error_bound_ < 2e-4 * right.variances[0]
        for call, cause in (
            (lambda s: s.partial_fit(x), "too wide.*sketch_size"),
            (lambda s: IncrementalPCA().merge(s), "too wide.*sketch_size"),
            (lambda s: s.set_params(n_components=4).components_, "fit again"),
        ):
            with pytest.raises(ValueError, match=cause):
                call(each)
        each.set_params(n_components=3)


def test_the_drop_in_fits_exactly_and_sketches_only_batches(two_gibibytes):
    pytest.importorskip("sklearn")
    from anypca.sklearn import IncrementalPCA as DropIn

    right = reference(VERY_WIDE).variances[:3]
    assert_each_close(DropIn(3).fit(VERY_WIDE).explained_variance_, right, 1e-8)
    batches = DropIn(3).partial_fit(VERY_WIDE[:15]).partial_fit(VERY_WIDE[15:])
    assert_each_close(batches.explained_variance_, right, 1e-8)
    resumed = DropIn(3).fit(VERY_WIDE[20:]).partial_fit(VERY_WIDE[:20])
    assert_each_close(resumed.explained_variance_, right, 1e-2)
