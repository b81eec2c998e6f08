"""`IncrementalPCA`. test_properties.py splits random data at random."""

import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host
from steps import record_steps
from stored import through_a_file

from anypca import PCA, IncrementalPCA, load
from anypca._io import files
from anypca._moments import allowance
from anypca._moments import passes as passing

X = falling(300, 6)


def batches(x, size):
    return (x[at : at + size] for at in range(0, len(x), size))


@pytest.fixture
def passes(monkeypatch):
    """The kernel of each pass, its number of rows, and how often its mean was corrected."""
    seen, real = [], passing.run_pass

    def note(rows, how):
        seen.append((how.kernel.name, rows.n, how.centrings))
        return real(rows, how)

    monkeypatch.setattr(passing, "run_pass", note)
    return seen


@pytest.mark.parametrize("size", [1, 7, 300])
def test_any_batch_size(backend, size):
    stream = IncrementalPCA(3).fit_batches(map(backend, batches(X, size)))
    assert_same_fit(stream, PCA(3).fit(X), 1e-5)
    assert stream.n_samples_seen_ == 300
    assert backend.holds(stream.components_, f4)


@pytest.mark.parametrize("size", [500, 5000])
def test_drift_and_a_far_first_batch(backend, size):
    x = (
        normal_rows(20_000, 4) * [4, 3, 2, 1]
        + np.linspace(1e4, 1e4 + 30, 20_000)[:, None]
    )
    x[:3] += 300
    x = x.astype(f4)
    stream = IncrementalPCA().partial_fit(backend(x[:3]))
    stream.fit_batches(map(backend, batches(x[3:], size)))
    assert_close_to_scale(
        stream.explained_variance_, reference(x).variances, 34 * 2.0**-23
    )


def test_small_batches_share_a_pass_and_nothing_is_solved_early(monkeypatch, passes):
    steps = record_steps(monkeypatch)
    stream = IncrementalPCA(2).fit_batches(batches(X.astype(float), 3))
    assert not passes + steps.names
    stream.transform(X)
    stream.set_params(whiten=True).transform(X)
    assert (passes, steps.names) == ([("float64", 300, 0)], ["solve"])


def test_options_change_with_no_second_pass(backend):
    stream = IncrementalPCA(1).fit(backend(X))
    stream.set_params(n_components=4, whiten=True, standardize=True, ddof=0)
    right = reference(X, standardize=True, ddof=0)
    assert_close_to_scale(stream.transform(backend(X)), right.scores(4, True), 1e-4)


def test_reading_a_result_does_not_end_the_stream():
    stream = IncrementalPCA(2).partial_fit(X[:100])
    early = stream.mean_
    assert_same_fit(stream.partial_fit(X[100:]), PCA(2).fit(X), 1e-5)
    assert_close_to_scale(early, X[:100].mean(axis=0), 1e-5)
    assert_same_fit(stream.fit(X[:50]), PCA(2).fit(X[:50]), 1e-5)


def test_a_reused_buffer(backend):
    if backend.library == "jax":
        pytest.skip("JAX arrays cannot be changed")
    stream, buffer, weights = IncrementalPCA(2), backend(X[:30]), backend(np.ones(30))
    for number, batch in enumerate(batches(X, 30)):
        buffer[...], weights[...] = backend(batch), number
        stream.partial_fit(buffer, sample_weight=weights)
    assert_same_fit(stream, PCA(2).fit(X, sample_weight=np.arange(300) // 30), 1e-5)


@pytest.mark.only("numpy", "torch-cpu", "torch-as")
@pytest.mark.parametrize("rows", [10, 5000])
def test_no_reference_is_kept(backend, rows):
    batch = memory = normal_rows(rows, 3)
    if backend.library == "torch":  # any view of the tensor keeps this array alive
        batch = backend.convert(memory).requires_grad_()
    stream, alive = IncrementalPCA(2).partial_fit(batch[:]), weakref.ref(memory)
    del batch, memory
    gc.collect()
    assert alive() is None
    assert not getattr(stream.components_, "requires_grad", False)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.full((2, 6), np.nan), "NaN"),
        (np.r_[normal_rows(5000, 6), np.full((1, 6), np.inf)], "infinity.*row 5000"),
        (normal_rows(4, 5), "5 features"),
        (normal_rows(4, 6)[0], "1D"),
    ],
    ids=["small", "large", "width", "rank"],
)
def test_a_bad_batch_leaves_no_trace(backend, bad, cause):
    stream = IncrementalPCA(2).partial_fit(backend(X[:100]))
    with pytest.raises(ValueError, match=f"{cause}.*batch 1"):
        stream.partial_fit(backend(bad.astype(f4)))
    assert_same_fit(stream.partial_fit(backend(X[100:])), PCA(2).fit(X), 1e-5)


@pytest.mark.parametrize("step", ["moments_by", "merged"])
def test_an_interrupt_leaves_a_whole_state(monkeypatch, step):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    stream = IncrementalPCA(2).partial_fit(X)
    with monkeypatch.context() as patch:
        patch.setattr(allowance, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            stream.fit_batches([X] * 40)
    copies = stream.n_samples_seen_ // 300
    assert 1 < copies < 40
    assert_same_fit(stream, PCA(2).fit(np.tile(X, (copies, 1))), 1e-5)


def test_a_reader_does_not_undo_a_batch_that_arrives_meanwhile(monkeypatch):
    stream, measure = IncrementalPCA(2).partial_fit(X[:100]), allowance.moments_by

    def feed_meanwhile(*args, **kwargs):
        monkeypatch.undo()
        stream.partial_fit(X[100:])
        return measure(*args, **kwargs)

    monkeypatch.setattr(allowance, "moments_by", feed_meanwhile)
    assert_close_to_scale(stream.mean_, X[:100].mean(axis=0), 1e-5)
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)


def test_a_batch_that_overflows_the_weight_is_refused():
    stream = IncrementalPCA(1).partial_fit(X[:2], sample_weight=[5e307] * 2)
    with pytest.raises(ValueError, match="overflows.*batch 1"):
        stream.partial_fit(X[:2], sample_weight=[5e307] * 2)
    assert_close_to_scale(stream.mean_, X[:2].mean(axis=0), 1e-6)


def test_forms_of_a_batch(terminal):
    forms = [
        (X[:99], "labels"),
        [X[99:150]],
        X[150:200].tolist(),
        (X[200:].tolist(), 1),
    ]
    assert_same_fit(
        IncrementalPCA(2, verbose=True).fit_batches(forms), PCA(2).fit(X), 1e-5
    )
    assert "4/4" in terminal.readouterr().err
    with pytest.raises(TypeError, match="mapping with keys"):
        IncrementalPCA().fit_batches([{"pixels": X}])
    with pytest.raises(TypeError, match="moves its feature axis"):
        IncrementalPCA(feature_axis=1).fit_batches(np.ones((6, 16, 7, 7)))


def test_a_data_loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.arange(300))
    stream = IncrementalPCA(2).fit_batches(torch.utils.data.DataLoader(rows, 64))
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)
    assert isinstance(stream.components_, torch.Tensor)
    for samples in (X.tolist(), [(row, 0) for row in X.tolist()]):
        with pytest.raises(ValueError, match="rows or.*columns"):
            stream.fit_batches(torch.utils.data.DataLoader(samples, 50))


def test_batches_of_several_libraries_and_types(backend):
    parts = (
        np.empty((0, 6)),
        backend(X[:100]),
        X[100:200].astype(float),
        backend(X[200:]),
    )
    stream = IncrementalPCA(2).fit_batches(parts)
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)
    assert backend.holds(stream.components_, f4)


def test_merge(backend):
    mine, theirs = IncrementalPCA(2), IncrementalPCA().partial_fit(X[100:])
    assert mine.partial_fit(backend(X[:100])).merge(theirs) is mine
    assert_same_fit(mine.merge(IncrementalPCA()), PCA(2).fit(X), 1e-5)
    assert backend.holds(mine.components_, f4)
    assert_same_fit(theirs, PCA().fit(X[100:]), 1e-5)
    assert_same_fit(IncrementalPCA(2).merge(mine), mine, 0)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (IncrementalPCA().fit(X[:, :5]), "number of features: 6 and 5"),
        (IncrementalPCA(standardize=True).fit(X), "standardize"),
        (PCA().fit(X), "Cannot merge a PCA"),
        (None, "into itself"),
    ],
    ids=["width", "option", "class", "itself"],
)
def test_a_mismatch_is_not_merged(other, cause):
    stream = IncrementalPCA(2).fit(X)
    with pytest.raises((ValueError, TypeError), match=cause):
        stream.merge(other or stream)
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)


def test_too_few_rows_so_far():
    stream = IncrementalPCA(3).partial_fit(X[:2])
    with pytest.raises(ValueError, match="cannot be solved yet.*n_components=3"):
        stream.transform(X)
    assert stream.n_samples_seen_ == 2


def test_a_state_too_large_is_refused_with_what_would_fit(monkeypatch):
    monkeypatch.setattr("anypca._backends.memory.capacity", lambda _: 2**30)
    with pytest.raises(MemoryError, match="sketch_size of up to 83 would fit"):
        IncrementalPCA(2).partial_fit(np.zeros((2, 200_000)))


TURN = np.linalg.qr(normal_rows(50, 50, 1))[0]
HARD = {
    "drift": (
        normal_rows(20_000, 10, 3) + np.linspace(0, 1000, 20_000)[:, None],
        5,
        False,
    ),
    "one giant": (normal_rows(5000, 50) * np.r_[1e4, np.ones(49)] @ TURN, 1, False),
    "late giant": (
        np.r_[
            normal_rows(9000, 10),
            normal_rows(9000, 10, 1) + 900 * normal_rows(9000, 1, 2),
        ],
        3,
        False,
    ),
    "units": (
        planted(600, 10, np.geomspace(1, 2e-3, 10)) * np.geomspace(1e-3, 1e3, 10),
        10,
        True,
    ),
    "low rank": (planted(600, 10, [3, 2, 1]), 3, False),
}


@pytest.mark.parametrize("name", HARD)
def test_float32_keeps_the_promise(backend, name):
    rows, k, standardize = HARD[name]
    x, stream = rows.astype(f4), IncrementalPCA(k, standardize=standardize)
    stream.fit_batches(map(backend, np.split(x, 20)))
    right, d = reference(x, standardize=standardize).variances, x.shape[1]
    assert_each_close(stream.explained_variance_, right[:k], 1e-4)
    assert abs(host(stream.explained_variance_) - right[:k]).max() < stream.error_bound_
    if k < d and name != "low rank":
        assert_each_close(stream.noise_variance_, right[k:].mean(), 1e-2)


def test_well_conditioned_batches_stay_in_float32(monkeypatch, passes):
    looks, real = [], np.linalg.eigvalsh
    monkeypatch.setattr(np.linalg, "eigvalsh", lambda a: looks.append(1) or real(a))
    IncrementalPCA(4).fit_batches(np.split(falling(80_000, 64), 16))
    assert passes == [("float32", 5000, 0)] * 16
    assert len(looks) == 1


def test_only_a_result_in_doubt_warns(wide_backend):
    x = planted(500, 4, [1, 0.1, 3e-4]).astype(f4)
    right = reference(x).variances
    assert_each_close(
        IncrementalPCA().fit(wide_backend(x)).explained_variance_[:3], right[:3], 1e-6
    )
    with pytest.warns(RuntimeWarning, match="past the first 2.*compute_dtype"):
        IncrementalPCA(compute_dtype="float32").fit(wide_backend(x))
    steep = planted(20_000, 8, np.geomspace(1, 2.5e-4, 8))  # it errs by under 1e-9
    found = IncrementalPCA().fit(wide_backend(steep)).explained_variance_
    assert_each_close(found, reference(steep).variances, 1e-8)
    graded = normal_rows(500, 3) * [1e-3, 1e3, 1]
    found = IncrementalPCA().fit(wide_backend(graded)).explained_variance_
    assert_each_close(found, reference(graded).variances, 1e-8)


def test_reading_after_each_batch_measures_no_row_twice(passes):
    stream = IncrementalPCA(2)
    for batch in batches(X.astype(float), 30):
        stream.partial_fit(batch).transform(batch)
    assert passes == [("float64", 30, 0)] * 10


def test_threads_that_feed_one_stream():
    stream, x = IncrementalPCA(2), falling(200_000, 6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream.partial_fit, np.split(x, 40)))
    assert_same_fit(stream, PCA(2).fit(x), 1e-5)


@pytest.mark.parametrize("rows", [slice(1), slice(None)])
def test_a_no_data_value_is_refused_with_its_batch(backend, rows):
    stream, bad = IncrementalPCA(2).partial_fit(backend(X)), X[:9].copy()
    bad[rows, 3] = -3.4e38
    with pytest.raises(ValueError, match="do not fit in float32.*batch 1"):
        stream.partial_fit(backend(bad))
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)


def test_a_moved_stream_goes_on(backend):
    first = IncrementalPCA(2).fit(X[:100])
    moved = first.to(backend(X)).partial_fit(backend(X[100:]))
    assert_same_fit(moved, PCA(2).fit(X), 1e-5)
    assert_close_to_scale(host(first.mean_), X[:100].mean(axis=0), 1e-5)


def test_one_heavy_row_does_not_cost_a_second_pass(backend, passes):
    x, weights = falling(5000, 9), np.ones(5000)
    x[900], weights[900] = x[900] + 20, 500
    stream = IncrementalPCA(1).partial_fit(backend(x), sample_weight=weights)
    right = reference(x, weights).variances[:1]
    assert_each_close(stream.explained_variance_, right, 1e-5)
    assert {centrings for *_, centrings in passes} == {0}


def test_nearly_tied_variances_keep_the_one_pass_bound(wide_backend):
    deviations = 1 - 1e-13 * np.arange(200)
    stream = IncrementalPCA(3).fit(wide_backend(planted(300, 200, deviations)))
    assert_close_to_scale(
        stream.explained_variance_, deviations[:3] ** 2, 64 * 2.0**-52
    )


def test_a_large_mean_that_is_left_in_does_not_drown_the_rest(wide_backend):
    x = falling(300, 40, np.float64)
    x += 1e5 * x.std() * normal_rows(1, 40, 7)
    stream = IncrementalPCA(10, center=False)
    stream.fit_batches(map(wide_backend, batches(x, 100)))
    assert_each_close(
        stream.explained_variance_, reference(x, center=False).variances[:10], 1e-8
    )


@pytest.mark.only("torch-as-mps", "torch-mps", "strict-no-float64")
def test_refined_products_resolve_standardised_columns(backend):
    for seed in range(40):
        x = planted(90, 6, np.geomspace(1, 1.1e-4, 6), seed).astype(f4)
        stream = IncrementalPCA(5, standardize=True)
        stream.fit_batches(map(backend, batches(x, 48)))
        right = reference(x, standardize=True).variances[:5]
        assert_each_close(stream.explained_variance_, right, 1e-4)


@pytest.mark.parametrize("route", ["merge", "merge into waiting rows", "dask"])
def test_a_no_data_tile_is_refused_by_every_route(route):
    tile, stream = np.full((50, 6), -3.4e38, f4), IncrementalPCA(2).partial_fit(X)
    if route != "merge into waiting rows":
        assert stream.n_components_ == 2
    if route == "dask":
        add, more = stream.partial_fit, pytest.importorskip("dask.array").asarray(tile)
    else:
        add, more = stream.merge, IncrementalPCA(2).partial_fit(tile)
    with pytest.raises(ValueError, match="do not fit in float32"):
        add(more)
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)


def test_a_loaded_no_data_tile_refuses_ordinary_rows_at_once():
    tile = IncrementalPCA(2).partial_fit(np.full((50, 6), -3.4e38, f4))
    for stream in (pickle.loads(pickle.dumps(tile)), IncrementalPCA(2).merge(tile)):
        with pytest.raises(ValueError, match="do not fit in float32"):
            stream.partial_fit(X)
        assert stream.n_samples_seen_ == 50


def near_copies(n=3000):
    a, b = normal_rows(n, 2).T
    return np.c_[a, a + 2.2e-7 * b]


STEEP = {
    "near copies": near_copies(),
    "a steep spectrum": planted(3000, 12, np.geomspace(1, 1.1e-7, 12)) + 5,
    "a far second half": normal_rows(3000, 4)
    + 1e6 * (np.arange(3000) >= 1500)[:, None],
}


@pytest.mark.parametrize("route", ["batches", "reading", "merge", "file"])
@pytest.mark.parametrize("name", STEEP)
def test_float64_keeps_the_promise(wide_backend, name, route):
    x, stream = STEEP[name], IncrementalPCA()
    for batch in map(wide_backend, np.split(x, 6)):
        if route == "merge":
            stream.merge(IncrementalPCA().partial_fit(batch))
        else:
            stream.partial_fit(batch)
        if route == "reading":
            stream.transform(batch)
        stream = through_a_file(stream) if route == "file" else stream
    right = reference(x)
    assert_each_close(stream.explained_variance_, right.variances, 1e-8)
    assert_close_to_scale(stream.mean_, right.mean, 1e-10)


def test_the_drop_in_keeps_the_promise():
    pytest.importorskip("sklearn")
    from anypca.sklearn import IncrementalPCA

    x, stream = near_copies(), IncrementalPCA()
    for batch in np.split(x, 6):
        stream.partial_fit(batch)
    for fitted in (stream, IncrementalPCA().fit(x)):
        assert_each_close(fitted.explained_variance_, reference(x).variances, 1e-8)


def test_a_stream_that_keeps_rows_stays_small_and_returns_to_a_covariance():
    stream = IncrementalPCA().fit_batches([near_copies(5000)] * 4)
    assert len(pickle.dumps(stream)) < 2000
    stream.fit_batches([normal_rows(5000, 2)] * 10)
    assert stream.solver_ == "covariance_eigh"


LATER = {
    "float32": (planted(6000, 20, np.geomspace(1, 10**-3.9, 20)).astype(f4), 2, 1e-4),
    "float64": (planted(3000, 3, [1, 0.5, 1.1e-7]), 1, 1e-8),
}


@pytest.mark.parametrize("more", ["none", "a batch", "a file"])
@pytest.mark.parametrize("name", LATER)
def test_more_components_later_are_right_or_refused(name, more):
    x, k, tol = LATER[name]
    d, right = x.shape[1], reference(x).variances
    stream = IncrementalPCA(k).fit(x[:-9])
    stream = through_a_file(stream) if more == "a file" else stream
    for asked in (d, "rank"):
        stream.set_params(n_components=asked)
        stream = stream.partial_fit(x[-9:]) if more == "a batch" else stream
        with pytest.raises(
            ValueError, match=r"at most \d+ comp.*compute_dtype='float64'"
        ):
            stream.transform(x)
    stream = IncrementalPCA(k, compute_dtype="float64").fit(x)
    assert_each_close(stream.set_params(n_components=d).explained_variance_, right, tol)


@pytest.mark.parametrize("asked", ["rank", None])
def test_rows_that_were_a_covariance_invent_no_component(asked):
    x = planted(600, 6, [1, 0.01])
    stream = IncrementalPCA(1).fit(x[:300]).set_params(n_components=asked, whiten=True)
    with warnings.catch_warnings(action="ignore"):  # of components that whiten to zero
        scores = stream.partial_fit(x[300:]).transform(x + 1e-3 * normal_rows(600, 6))
    assert scores.any(axis=0).sum() == 2


@pytest.mark.parametrize("dtype", [f4, float])
def test_a_jump_in_standardised_columns_is_checked_again(dtype):
    x = normal_rows(600, 8)
    x[300:] += 1e5 if dtype is float else 300
    x, stream = x.astype(dtype), IncrementalPCA(2, standardize=True)
    for batch in np.split(x, 5):
        stream.partial_fit(batch).transform(batch)
    right = reference(x, standardize=True).variances[:2]
    assert_each_close(
        stream.explained_variance_, right, 1e-8 if dtype is float else 1e-4
    )


def test_an_older_stream_is_not_refused_its_own_options(tmp_path):
    x, weights = planted(300, 3, [1, 0.1, 1e-6]), [1, 2, 3]
    IncrementalPCA(1, feature_weight=weights).partial_fit(x).save(
        path := tmp_path / "s"
    )
    header, arrays = files.read(path)
    del header["stream"]["judged_for"]
    header["params"]["n_components"] = 3
    files.write(path, header, arrays)
    with pytest.warns(RuntimeWarning, match="past the first 2 may be off"):
        assert load(path).n_components_ == 3


def test_small_discarded_columns_count_beside_a_huge_one():
    x = normal_rows(500, 4) * [1e9, 1, 0.5, 0.5]
    right = reference(x).variances[2:].mean()
    assert_each_close(IncrementalPCA(2).fit(x).noise_variance_, right, 1e-2)
    without_rows = PCA(2).fit_covariance(np.cov(x.T), n_samples=len(x))
    assert_each_close(without_rows.noise_variance_, right, 1e-2)
