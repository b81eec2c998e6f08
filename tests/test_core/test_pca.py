"""The core's functions make up the textbook method, and read no value."""

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_each_close, falling, reference
from backends import host

from anypca._backends import EXACT, spec_of
from anypca._core import accuracy, components
from anypca._core.centring import Centring, centre, centring_on
from anypca._core.eigen import eigenpairs
from anypca._data.weights import RowCounts
from anypca._moments.moments import Sums, moments_from_sums
from anypca._moments.scaling import column_scaling, scaled_covariance
from anypca._options import Options

X = np.stack([falling(60, 5, float, seed) for seed in range(6)]).reshape(2, 3, 60, 5)


def textbook(x, k):
    spec, n = spec_of(x), x.shape[-2]
    rough = Centring(shift=x[..., 0, :])
    z = centre(spec, x, rough)
    sums = Sums(
        products=z.mT @ z,
        rows=spec.xp.sum(z, axis=-2),
        weights=n,
        centring=rough,
        eps=spec.eps,
    )
    moments = moments_from_sums(spec, sums, RowCounts.unweighted(n), EXACT)

    options = Options(n_components=k, center=True, standardize=True, ddof=1)
    scaling = column_scaling(moments, options, spec.eps)
    matrix = scaled_covariance(moments, scaling)
    eigen = eigenpairs(spec, matrix)

    errors = accuracy.product_errors(spec, matrix, eigen, spec.eps)
    errors = (errors + accuracy.eigh_error(spec, eigen.values))[..., :k]
    good = accuracy.is_safely_accurate(eigen.values[..., :k], errors, 64)
    margins = components.sign_margins(spec, eigen.values, errors, 64)
    vectors = components.with_signs(spec, eigen.vectors[..., :k, :], margins)

    exact = centring_on(spec, scaling.origin, scaling.offset, scaling.inv_scale)
    return centre(spec, x, exact) @ vectors.mT, eigen.values, good


def test_the_steps_give_a_pca_of_each_matrix(wide_backend):
    scores, values, good = map(host, textbook(wide_backend(X), 2))
    assert good.all()
    for at in np.ndindex(2, 3):
        right = reference(X[at], standardize=True)
        assert_each_close(values[at], right.variances, 1e-12)
        assert_close_to_scale(scores[at], right.scores(2), 1e-10)


def test_the_steps_read_no_value():
    torch = pytest.importorskip("torch")
    x = torch.empty(X.shape, dtype=torch.float64, device="meta")
    assert textbook(x, 2)[0].shape == (2, 3, 60, 2)
