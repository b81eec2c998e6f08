"""A request that cannot fit in memory is refused before any work."""

import sys

import numpy as np
import pytest
from answers import c8, complex_rows, normal_rows
from processes import in_a_process

from anypca import PCA, IncrementalPCA, Projection, pca, stats, svd
from anypca._fit import pipeline

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits")


def refuse_under_a_cap():
    import resource

    from scipy import sparse

    from anypca.sklearn import PCA as drop_in

    def repeated(*shape):
        return np.broadcast_to(normal_rows(*shape[-2:]), shape)

    rows = np.arange(10**6)
    thin = sparse.csr_array((1.0 + rows % 7, (rows, rows % 20_000)))
    zca = PCA(2, whiten="zca").fit(complex_rows(5, 11_000).astype(c8))
    stack = Projection.from_data(normal_rows(900 * 4, 100).reshape(900, 4, 100), 2)
    stacked_zca = Projection.from_data(repeated(500, 3, 1000), 2, whiten="zca")
    wide = PCA(2).fit(normal_rows(5, 20_000))

    resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, resource.RLIM_INFINITY))
    pipeline.fit = None  # any fit would fail
    for call in (
        lambda: svd(thin, 1000),
        lambda: svd(repeated(10**6, 50, 50), 10),
        lambda: pca(thin, 1000),
        lambda: pca(thin, 2, whiten="zca"),
        lambda: Projection.from_data(repeated(10**6, 50, 50), None),
        lambda: PCA(1000).fit_transform(thin),
        lambda: IncrementalPCA(1000).fit_transform(thin),
        lambda: PCA(2).fit_covariance(np.broadcast_to(1.0, (30_000, 30_000)), 9),
        lambda: drop_in(1000).fit_transform(thin),
        zca.affine,
        stacked_zca.affine,
        lambda: stack.residual(repeated(10_000, 100)),
        lambda: stats.q_residuals(stack, repeated(10_000, 100)),
        lambda: wide.residual(thin),
        wide.get_covariance,
    ):
        with pytest.raises(
            ValueError, match="needs about .* GiB, but there are only 3.0"
        ):
            call()


def test_under_a_cap():
    pytest.importorskip("sklearn")
    in_a_process(refuse_under_a_cap, OPENBLAS_NUM_THREADS="1")


def test_the_results_for_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**30)
    with pytest.importorskip("h5py").File(tmp_path / "rows.h5", "w") as file:
        zeros = file.create_dataset("x", (10**8, 8), "f4", chunks=(10**5, 8))
        for call in (PCA(4).fit_transform, PCA(4).fit(normal_rows(9, 8)).transform):
            with pytest.raises(
                MemoryError, match="100,000,000 × 4 needs about 1.5 GiB"
            ):
                call(zeros)
