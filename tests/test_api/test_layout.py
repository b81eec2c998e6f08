"""Results are contiguous, as safetensors and `view` need them to be."""

import numpy as np
import pytest
from answers import complex_rows, falling

from anypca import PCA, Projection, pca, stats, svd


def results(x):
    fitted, stack = PCA(3, whiten="zca").fit(x), x.reshape(3, -1, x.shape[1])
    maps = PCA(2, feature_axis=1).fit(stack)
    yield from (
        *svd(x, 3),
        *svd(stack, 3),
        *pca(x, 3),
        *pca(stack, 3),
        *fitted.affine(),
    )
    yield from (*PCA(3).fit(x).affine(), *Projection.from_data(stack, 3).affine())
    yield from (
        *Projection.from_data(x, 3)[:4],
        *fitted.to_projection().select([2, 0])[:4],
    )
    yield from (fitted.components_, fitted.loadings_, fitted.mean_, fitted.residual(x))
    yield from (maps.transform(stack), maps.residual(stack))
    if "complex" not in str(x.dtype):
        yield from (
            *stats.varimax(fitted),
            stats.correlations(fitted),
            stats.cos2(fitted),
        )
        yield from (stats.contributions(fitted), fitted.get_covariance())
        yield stats.supplementary(fitted, x, x[:, :2])


@pytest.mark.only("numpy", "torch-cpu", "torch-cuda", "cupy")
@pytest.mark.parametrize("shape", [(30, 5), (12, 40)])
def test_every_result(backend, is_complex, shape):
    rows = complex_rows(*shape).astype(np.complex64) if is_complex else falling(*shape)
    for x in (backend(rows), backend(rows.T).T):
        for number, y in enumerate(results(x)):
            assert (
                y.is_contiguous() if hasattr(y, "stride") else y.flags.c_contiguous
            ), number
