"""Input is read in blocks, never changed, and stays on its device."""

import numpy as np
import pytest
from allocations import allocated
from answers import (
    SOLVERS,
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    reference,
)
from backends import host

from anypca import PCA, IncrementalPCA, pca


@pytest.fixture(autouse=True)
def two_threads():
    """Each thread holds its own blocks, so bounds assume a count."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(2):
        yield


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize("kind", [np.float32, np.float16, np.uint8])
def test_a_read_only_memmap_is_not_copied(tmp_path, estimator, kind):
    part = (20 * falling(10_000, 64) + 100).astype(kind)
    np.tile(part, (60, 1)).tofile(tmp_path / "rows")
    x = np.memmap(tmp_path / "rows", kind, "r").reshape(-1, 64)
    fitted = estimator(2, ddof=0, standardize=True)
    assert allocated(lambda: fitted.fit(x).transform(x)) < x.nbytes / 2
    right = reference(part, ddof=0, standardize=True)
    assert_each_close(fitted.explained_variance_, right.variances[:2], 1e-5)


@pytest.mark.parametrize(
    ("shape", "solver"), [((64, 400_000), "auto"), ((6_000, 4_000), "krylov")]
)
def test_wide_and_square_data_are_not_copied(shape, solver):
    x = np.random.default_rng(0).standard_normal(shape, f4)
    x[:, :2] *= 1000
    assert allocated(lambda: PCA(2, svd_solver=solver).fit(x)) < 0.75 * x.nbytes


def test_feature_maps_are_not_copied():
    x = np.random.default_rng(0).standard_normal((100, 32, 64, 64), f4)
    assert allocated(lambda: PCA(2, feature_axis=1).fit(x)) < x.nbytes / 4


def test_sparse_input_is_never_dense():
    sparse = pytest.importorskip("scipy.sparse")
    rng, (n, d) = np.random.default_rng(0), (50_000, 20_000)
    at = rng.integers(n, size=200_000), (d * rng.random(200_000) ** 4).astype(int)
    x = sparse.coo_array((np.ones(200_000, f4), at), (n, d)).tocsr()
    assert allocated(lambda: PCA(3, standardize=False).fit_transform(x)) < n * d / 10


def test_a_stream_does_not_grow():
    batch = falling(500, 16)
    short, long = (
        allocated(lambda n=n: IncrementalPCA(2).fit_batches([batch] * n))
        for n in (100, 1000)
    )
    assert long < 1.2 * short


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("center", [True, False])
def test_input_is_unchanged(backend, dtype, solver, center):
    rows, w = falling(60, 8, dtype), np.arange(60, dtype=dtype)
    x, weights = backend(rows), backend(w)
    fitted = PCA(3, whiten=True, center=center, svd_solver=solver)
    scores = fitted.fit(x).fit_transform(x, sample_weight=weights)
    before = host(scores).copy()
    fitted.inverse_transform(scores)
    pca(x[None, ...], 2, center=center)
    IncrementalPCA(2, center=center).fit(x)
    for found, original in ((x, rows), (weights, w), (scores, before)):
        assert_close_to_scale(found, original, 0)


@pytest.mark.only("torch")
def test_a_large_tensor_is_projected_like_a_small_one(backend):
    x = falling(70_000, 64)
    fitted, right = PCA(3).fit(x), reference(x).scores(3)
    scores = fitted.transform(backend(x))
    assert backend.holds(scores, f4)
    assert_close_to_scale(scores, right, 1e-5)
    assert fitted.transform(backend(x).requires_grad_()).requires_grad


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_more_than_two_billion_elements(tmp_path, request, estimator):
    if request.config.option.scale == 1:
        pytest.skip("runs in the stress session")
    # The file is a hole but for its last rows, which lie past element 2**31.
    n, tail = 2**26 + 1000, (20 * falling(500, 32) + 100).astype(np.uint8)
    x = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(n, 32))
    x[-500:] = tail
    right = reference(np.r_[tail, x[:1]], np.r_[np.ones(500), n - 500])
    fitted = estimator(2).fit(x)
    assert_each_close(fitted.explained_variance_, right.variances[:2], 1e-8)
    assert_close_to_scale(fitted.transform(x)[-500:], right.scores(2)[:500], 1e-8)
