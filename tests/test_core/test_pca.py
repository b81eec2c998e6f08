"""The core is the textbook method, is pure, and is what every entry point runs."""

import sys

import numpy as np
import pytest
from answers import close, falling, near, reference
from backends import host

from anypca import PCA, IncrementalPCA, pca
from anypca._backends import spec_of
from anypca._core import accuracy, moments, scaling, spectrum
from anypca._core import pca as core
from anypca._options import Options

X = np.stack([falling(60, 5, float, seed) for seed in range(6)]).reshape(2, 3, 60, 5)


def textbook(x, k):
    spec, n = spec_of(x), x.shape[-2]
    xp, by = spec.xp, core.Centring(x[..., 0, :])
    z = core.centre(spec, x, by)
    found, _ = moments.from_sums(
        spec, z.mT @ z, xp.sum(z, axis=-2), n, by, (n, n), spec.eps
    )
    scaled, _ = scaling.scaling_for(found, Options(k, True, True, 1), spec.eps)
    matrix = scaling.scaled_covariance(found, scaled)
    eigen = core.eigenpairs(spec, matrix)
    errors = accuracy.product_errors(spec, matrix, eigen, spec.eps)
    gaps = spectrum.nearest_gaps(spec, eigen.values, k)
    near_one = 1 - spectrum.tie_margins(spec, eigen.values, gaps, 64)
    vectors = spectrum.signed(spec, eigen.vectors[..., :k, :], near_one)
    z = core.centre(spec, x, core.Centring(*scaled[:3]))
    good = accuracy.accurate(spec, eigen.values, errors, k, 64)[1]
    return core.project(spec, z, vectors.mT, None), eigen.values, good


def test_the_steps_give_a_pca_of_each_matrix(wide_backend):
    scores, values, good = map(host, textbook(wide_backend(X), 2))
    assert good.all()
    for at in np.ndindex(2, 3):
        right = reference(X[at], standardize=True)
        close(values[at], right.variances, 1e-12)
        near(scores[at], right.scores(2), 1e-10)


def test_the_steps_read_no_value():
    torch = pytest.importorskip("torch")
    x = torch.empty(X.shape, dtype=torch.float64, device="meta")
    assert textbook(x, 2)[0].shape == (2, 3, 60, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: PCA(2).fit_transform(x),
        lambda x: IncrementalPCA(2).partial_fit(x).transform(x),
        lambda x: pca(x, 2),
        lambda x: pca(x[None], 2),
    ],
    ids=["PCA", "stream", "pca", "stack"],
)
def test_every_entry_point_runs_the_same_lines(call):
    def note(frame, event, _):
        if frame.f_code.co_filename == core.__file__:
            ran.add(frame.f_code.co_name)

    ran = set()
    sys.setprofile(note)
    try:
        call(X[0, 0])
    finally:
        sys.setprofile(None)
    assert ran == {"centre", "covariance", "eigenpairs", "project"}
