"""`max_components` limits whatever `n_components` asks for."""

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    c8,
    complex_rows,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from stored import through_a_file

from anypca import PCA, IncrementalPCA, Projection, pca, svd

X = (planted(200, 12, [9, 8, 7, 6, 5]) + 0.1 * normal_rows(200, 12, 9)).astype(f4)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize(
    "asked", [None, 5, 50, 0.99, "kaiser", "rank", "mle", "parallel", "gavish-donoho"]
)
def test_every_way_of_asking(backend, estimator, asked):
    fitted, right = estimator(asked, max_components=3).fit(backend(X)), reference(X)
    for each in (fitted, through_a_file(fitted)):
        assert each.max_components == each.n_components_ == 3
        assert_each_close(each.explained_variance_, right.variances[:3], 1e-4)
        assert_each_close(each.noise_variance_, right.variances[3:].mean(), 1e-3)
    loose = estimator(asked, max_components=40).fit(backend(X))
    assert loose.n_components_ == (
        12 if asked == 50 else estimator(asked).fit(X).n_components_
    )


def test_the_functions(backend):
    x, right = backend(X), reference(X)
    assert_close_to_scale(pca(x, None, max_components=2).scores, right.scores(2), 1e-4)
    assert pca(x, None, max_components=20).scores.shape == (200, 12)
    stack, w = backend(X.reshape(2, 100, 12)), backend(np.ones((2, 100), f4))
    for weights in (None, w):
        found = Projection.from_data(
            stack, None, max_components=2, sample_weight=weights
        )
        assert found.components.shape == (2, 2, 12)
    assert [svd(x, k, max_components=2).S.shape for k in (99, 0.99, "rank")] == [
        (2,)
    ] * 3


@pytest.mark.only("jax")
def test_a_limited_zca_under_jit_keeps_only_its_components(backend):
    import jax

    x, options = normal_rows(6, 20).astype(f4), {"whiten": "zca", "whiten_eps": 0.1}
    found = jax.jit(lambda x: pca(x, None, max_components=2, **options).scores)(
        backend(x)
    )
    assert_close_to_scale(found, PCA(2, **options).fit_transform(x), 1e-4)


def test_complex_data():
    z = complex_rows(50, 6).astype(c8)
    for asked in (None, 0.99):
        found = PCA(asked, max_components=3).fit(z).explained_variance_
        assert_each_close(found, reference(z).variances[:3], 1e-4)


@pytest.mark.parametrize("asked", [None, 0.99, "rank"])
def test_it_takes_the_solver_of_that_many(asked):
    x = falling(1_500, 1_500)
    fitted = PCA(asked, max_components=2).fit(x)
    assert fitted.solver_ == PCA(2).fit(x).solver_ == "krylov"
    assert_each_close(fitted.explained_variance_, [1, 1 / 2], 1e-4)


def test_a_stream_may_be_asked_again():
    stream = IncrementalPCA(max_components=2, sketch_size=4).fit(X)
    assert stream.set_params(n_components=0.999).n_components_ == 2
    stream = IncrementalPCA(max_components=2).fit(X)
    assert stream.set_params(max_components=4).n_components_ == 4


@pytest.mark.parametrize("most", [0, 2.5, "3", True])
def test_refusals(most):
    for call in (
        PCA(max_components=most).fit,
        lambda x: svd(x, 2, max_components=most),
    ):
        with pytest.raises(ValueError, match="max_components="):
            call(X)
