"""Streams too wide for d × d. test_properties.py holds them to their bound."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    complex_rows,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host
from stored import through_a_file

from anypca import PCA, IncrementalPCA, load
from anypca._moments import sketch as core

X = falling(600, 200)
SAVED = Path(__file__).parents[1] / "saved"


def test_exact_until_the_rows_outnumber_it(backend):
    stream = IncrementalPCA(4, sketch_size=12)
    stream.fit_batches(backend(row[None]) for row in X[:12])
    assert_same_fit(stream, PCA(4).fit(X[:12]), 1e-5)
    assert_each_close(stream.noise_variance_, PCA(4).fit(X[:12]).noise_variance_, 1e-4)


@pytest.mark.parametrize("standardize", [False, True])
def test_close_with_a_useful_bound(backend, standardize):
    x = X * np.geomspace(1, 1e4 if standardize else 1, 200, dtype=X.dtype)
    stream = IncrementalPCA(4, sketch_size=40, standardize=standardize)
    stream.fit_batches(map(backend, np.split(x, 5)))
    right = reference(x, standardize=standardize).variances
    assert_each_close(stream.explained_variance_, right[:4], 5e-3)
    assert_each_close(stream.explained_variance_ratio_, right[:4] / right.sum(), 5e-3)
    assert_each_close(stream.noise_variance_, right[4:].mean(), 5e-3)
    assert stream.error_bound_ < right[3] / 3
    assert stream.set_params(n_components=0.3).n_components_ == 1 + np.sum(
        right.cumsum() <= 0.3 * right.sum()
    )


def test_its_state_does_not_grow():
    stream = IncrementalPCA(2, sketch_size=10).fit_batches([X] * 5)
    assert len(pickle.dumps(stream)) < 8 * 200 * 40


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_format_2_resumes(suffix):
    rows, path = (
        np.loadtxt(SAVED / "rows.csv", delimiter=","),
        SAVED / f"sketch-2.{suffix}",
    )
    stream = pickle.loads(path.read_bytes()) if suffix == "pickle" else load(path)
    stream.partial_fit(rows[9:])  # the file has the rows before
    assert (stream.solver_, stream.sketch_size) == ("sketch", 4)
    assert_close_to_scale(stream.transform(rows), reference(rows).scores(2), 1e-10)


def test_a_file_keeps_the_error_bound(backend):
    for size in ("auto", 5):
        stream = IncrementalPCA(2, sketch_size=size).fit(backend(X))
        again = through_a_file(stream)
        assert_same_fit(again, stream, 0)
        assert again.error_bound_ == pytest.approx(stream.error_bound_, 1e-3)


def test_refusals():
    sketch = IncrementalPCA(2, sketch_size=5).fit(X)
    for call, cause in (
        (lambda: IncrementalPCA(6, sketch_size=5).fit(X), "larger sketch_size"),
        (lambda: IncrementalPCA("mle", sketch_size=5).fit(X), "whole spectrum"),
        (lambda: IncrementalPCA(0.99, sketch_size=5).fit(X), "larger sketch_size"),
        (lambda: IncrementalPCA(sketch_size=0).fit(X), "sketch_size=0"),
        (lambda: sketch.merge(IncrementalPCA().fit(X)), "being sketched"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def test_the_bound_covers_the_rounding_of_the_rows_that_are_kept(backend):
    for seed in range(20):
        x = planted(25, 160, [1.0, 1e-5], seed).astype(np.float32)
        stream = IncrementalPCA(2, sketch_size=32, standardize=True).fit(backend(x))
        right = reference(x, standardize=True).variances[:2]
        assert (
            abs(host(stream.explained_variance_) - right).max() <= stream.error_bound_
        )


def test_the_bound_remembers_what_a_fading_sketch_dropped():
    # Ten equal variances, of which the sketch keeps two, then a row that forces no cut.
    x = np.r_[planted(58, 10, np.ones(10)), np.zeros((1, 10))]
    stream = IncrementalPCA(2, sketch_size=2, half_life=1000)
    stream.partial_fit(x[:58]).partial_fit(x[58:])
    right = reference(x, 0.5 ** (np.arange(59)[::-1] / 1000)).variances[:2]
    error = abs(stream.explained_variance_ - right).max()
    assert 0.01 < error <= stream.error_bound_


@pytest.mark.parametrize("standardize", [False, True])
def test_a_sketch_of_all_features_stays_small_and_exact(backend, dtype, standardize):
    depth = 1e-3 if dtype is np.float32 else 1e-6
    x = (planted(9000, 8, np.geomspace(1, depth, 8)) + 1).astype(dtype)
    stream = IncrementalPCA(8, sketch_size=10**9, standardize=standardize)
    stream.fit_batches(map(backend, np.split(x, [10, 500, 8000])))
    right = reference(x, standardize=standardize).variances
    assert_each_close(stream.explained_variance_, right, PROMISE[dtype])
    assert stream.solver_ == "sketch"
    assert len(pickle.dumps(stream)) < 10_000


def test_float32_shrinks_a_sketch_only_where_its_rounding_is_lost(monkeypatch):
    bits, real = [], core.shrunk
    monkeypatch.setattr(core, "shrunk", lambda *a: bits.append(a[-1].bits) or real(*a))
    x = falling(600, 200)
    single, double = (
        IncrementalPCA(4, sketch_size=30).fit(rows) for rows in (x, x.astype(float))
    )
    half = len(bits) // 2
    assert bits == [64] + [32] * (half - 1) + [64] * half
    assert_each_close(single.explained_variance_, double.explained_variance_, 1e-5)
    assert double.error_bound_ < single.error_bound_ < 1.1 * double.error_bound_
    bits.clear()
    x[:, 0] *= 1e4
    IncrementalPCA(4, sketch_size=30).fit(x)
    assert set(bits) == {64}


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("size", [2, 4])
def test_a_column_that_is_constant_in_part_gets_no_error_in_other_units(
    wide_backend, is_complex, unit, size
):
    x = complex_rows(5000, 4) if is_complex else normal_rows(5000, 4)
    x[:4500, 0] = x[:4500, 0].real if is_complex else 0
    x = x[:4500] if is_complex else x
    stream = IncrementalPCA(2, standardize=True, sketch_size=size)
    stream.fit_batches(map(wide_backend, np.split(x * unit, [60, 4400])))
    right = reference(x, standardize=True).variances[:2]
    error = abs(host(stream.explained_variance_) - right).max()
    assert error <= stream.error_bound_ < (1e-9 if size == 4 else 4)
