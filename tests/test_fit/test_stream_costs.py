"""What a stream holds and which products it takes, and that neither costs accuracy."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    reference,
)
from backends import host
from cases import pick, run_cases
from hostile import DISTORTIONS
from steps import record_steps
from stored import through_a_file

from anypca import PCA, IncrementalPCA
from anypca._moments import kernels


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.setattr(kernels, "_WIDE", 96)
    return record_steps(monkeypatch)


def with_outlier_features(n, d, seed=0):
    """As in a language model, a few columns of a few rows hold most of the variance."""
    rng, x = np.random.default_rng(seed), falling(n, d, seed=seed)
    x[::64, [3, 40, 41]] += rng.normal(300, 10, (len(x[::64]), 1)) * [1, -0.4, 0.2]
    return x


def fed(stream, x, size, w=None):
    for at in range(0, x.shape[0], size):
        stream.partial_fit(
            x[at : at + size, :], None, None if w is None else w[at : at + size]
        )
    return stream


@pytest.mark.parametrize(("d", "size"), [(4, 1), (64, 7), (300, 32), (300, 700)])
def test_a_stream_holds_at_most_four_covariances(d, size):
    x, most = falling(min(3_000 * size, 6_000), d), 0
    fed(IncrementalPCA(2), x, size).components_  # noqa: B018 (this fills the caches)
    tracemalloc.start()
    try:
        stream = IncrementalPCA(2)
        for number, at in enumerate(range(0, len(x), size)):
            stream.partial_fit(x[at : at + size])
            if size > 1 or not number % 20:
                gc.collect()
                most = max(most, tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert 8 * d * d < most <= max(4 * 8 * d * d, 128 * 2**10)
    assert_same_fit(stream, PCA(2).fit(x), 1e-5)


def test_a_batch_like_the_last_is_still_checked_and_copied(backend):
    x = falling(60, 5)
    stream = fed(IncrementalPCA(2), backend(x[:20]), 10)
    for bad, message in ((np.nan * x[:10], "NaN"), (x[:10, :4], "features")):
        with pytest.raises(ValueError, match=message):
            stream.partial_fit(backend(bad))
    with pytest.raises(ValueError, match="n_components"):
        stream.set_params(n_components=9).partial_fit(backend(x[:10]))
    stream.set_params(n_components=2)
    reused = np.empty((10, 5), f4)
    for at in range(20, 60, 10):
        reused[:] = x[at : at + 10]
        stream.partial_fit(backend(reused))
    assert_same_fit(stream, PCA(2).fit(x), 1e-5)


@pytest.mark.only("numpy", "torch-cpu")
@pytest.mark.parametrize("weighted", [False, True])
def test_outlier_features_are_deflated(backend, steps, weighted):
    x = with_outlier_features(12_000, 128)
    w = np.arange(12_000) % 3 if weighted else None
    stream = fed(IncrementalPCA(8, whiten=True), backend(x), 2_000, w)
    right = reference(x, w)
    assert steps.names == ["bounded"] * 6
    assert_each_close(stream.explained_variance_, right.variances[:8], 1e-5)
    assert_close_to_scale(stream.transform(backend(x)), right.scores(8, True), 1e-4)
    assert_close_to_scale(stream.mean_, right.mean, 1e-6)
    assert_each_close(stream.noise_variance_, right.variances[8:].mean(), 1e-4)
    assert (
        abs(host(stream.explained_variance_) - right.variances[:8]).max()
        < stream.error_bound_
    )


def test_the_error_bound_shows_what_deflation_has_gained(steps):
    stream = fed(IncrementalPCA(8), with_outlier_features(12_000, 128), 2_000)
    assert stream.error_bound_ < 2e-6 * stream.explained_variance_[0]


def test_what_deflation_has_gained_survives_saving_and_merging(steps):
    x = with_outlier_features(12_000, 128)
    x[:, 40] = -x[:, 3] + normal_rows(12_000, 1)[:, 0]  # a direction in large columns
    one, other = (fed(IncrementalPCA(8), half, 2_000) for half in np.split(x, 2))
    assert steps.names == ["bounded"] * 6
    for copy in (through_a_file(one), pickle.loads(pickle.dumps(one))):
        assert_same_fit(copy.merge(other), PCA(8).fit(x), 1e-5)


@pytest.mark.only("numpy")
def test_deflated_batches_keep_the_promise_whatever_follows(
    backend, cases, steps, is_complex
):
    def run(rng, notes):
        names = list(rng.choice(list(DISTORTIONS), 2))
        x = with_outlier_features(12_000, 128, rng.integers(99)).astype(float)
        start = pick(rng, (0, 4_000))
        for name in names:
            x[start:] = DISTORTIONS[name](rng, x[start:].copy())
        x = x.astype(f4).view(np.complex64 if is_complex else f4)
        # A stream warns if standardising later shrinks the earlier rows by far.
        k, standardize = pick(rng, (1, 4, 20)), rng.random() < 0.5 and not start
        options = {"standardize": standardize, "center": rng.random() < 0.8}
        notes.extend([names, start, k, options])
        stream = fed(IncrementalPCA(k, **options), x, 2_000)
        right = reference(x, **options).variances
        covered = np.flatnonzero(right[:k] >= 1e-8 * right[0])
        assert_each_close(stream.explained_variance_[covered], right[covered], 1e-4)
        if right[k:].sum() > 1e-8 * right[0]:
            assert_each_close(stream.noise_variance_, right[k:].mean(), 1e-2)

    run_cases(cases, run)
    assert "bounded" in steps.names


def test_bfloat16_batches_of_two_libraries():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    x = torch.from_numpy(falling(80, 8)).bfloat16()
    stream = IncrementalPCA(3).partial_fit(x[:40])
    stream.partial_fit(jnp.asarray(x[40:].float().numpy(), "bfloat16"))
    assert_same_fit(stream, PCA(3).fit(x), 1e-5)
