"""The promise holds on the spectra of real activations, embeddings and images."""

from functools import cache

import pytest
from answers import PROMISE, assert_close_to_scale, assert_each_close, reference
from backends import host
from cases import REACH
from real_spectra import SPECTRA, like_real

from anypca import PCA

pytestmark = pytest.mark.only("numpy", "torch-as-rtx", "torch-cuda", "cupy")


@cache
def rows_and_answer(name, dtype):
    x = like_real(name, 4500, dtype)
    return x, reference(x)


@pytest.mark.parametrize("asked", [2, 128, 0.99, None])
@pytest.mark.parametrize("name", SPECTRA)
def test_fit_and_transform(backend, dtype, name, asked):
    x, right = rows_and_answer(name, dtype)
    fitted, tol = PCA(asked), PROMISE[dtype]
    scores = fitted.fit_transform(backend(x))
    expected = right.variances[: fitted.n_components_]
    covered = expected >= REACH[dtype] ** 2 * expected[0]
    assert_each_close(host(fitted.explained_variance_)[covered], expected[covered], tol)
    assert_close_to_scale(scores, right.z @ host(fitted.components_).T, tol)
    if asked == 0.99:
        shares = right.variances.cumsum() / right.variances.sum()
        assert fitted.n_components_ == 1 + (shares <= asked).sum()
