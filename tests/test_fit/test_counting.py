"""Every row of a stream counts once, whatever was copied, merged or interrupted."""

import copy
import os
import pickle
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_same_fit, falling, normal_rows
from processes import in_a_process
from stored import through_a_file

from anypca import PCA, IncrementalPCA, load

X = falling(300, 6)
SAVED = Path(__file__).parents[1] / "saved"


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda stream: pickle.loads(pickle.dumps(stream)),
    "file": through_a_file,
    "state": lambda stream: IncrementalPCA().load_state_dict(stream.state_dict()),
    "to": lambda stream: stream.to(X),
    "align": lambda stream: stream.align(stream),
    "merge": lambda stream: IncrementalPCA(2, sketch_size=stream.sketch_size).merge(
        stream
    ),
}
copies = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


@copies
@pytest.mark.parametrize("size", ["auto", 6])
def test_shared_rows_are_refused(backend, copied, size):
    first = IncrementalPCA(2, sketch_size=size).partial_fit(backend(X[:100]))
    second = copied(first).partial_fit(backend(X[200:]))
    first.partial_fit(backend(X[100:200]))
    for mine, theirs in ((first, second), (copied(second), copied(first))):
        with pytest.raises(ValueError, match="rows in common"):
            mine.merge(theirs)
    assert_same_fit(first, PCA(2).fit(X[:200]), 1e-5)


@copies
def test_a_second_merge_is_refused_however_many_came_between(copied):
    parts = [IncrementalPCA(2).partial_fit(row[None]) for row in X]
    total = IncrementalPCA(2)
    for part in parts:
        total.merge(part)
    assert_same_fit(total := copied(total), PCA(2).fit(X), 1e-5)
    for part in parts[::7]:
        with pytest.raises(ValueError, match="rows in common"):
            total.merge(part.partial_fit(X[:2]))


@copies
def test_separate_streams_of_equal_rows_merge(copied):
    first, second = (copied(IncrementalPCA(2).fit(X)) for _ in "ab")
    assert_same_fit(first.merge(second), PCA(2).fit(np.r_[X, X]), 1e-5)
    assert first.merge(second.fit(X)).n_samples_ == 900  # `fit` starts afresh


@pytest.mark.parametrize("copied", [copy.copy, COPIES["pickle"], through_a_file])
def test_copies_of_an_empty_stream_are_separate(copied):
    empty = IncrementalPCA(2).partial_fit(X[:0])
    first, second = (copied(empty).partial_fit(part) for part in np.split(X, 2))
    assert_same_fit(first.merge(second), PCA(2).fit(X), 1e-5)


def test_two_streams_from_an_older_file_are_refused():
    first, second = (load(SAVED / "stream-1.safetensors") for _ in "ab")
    with pytest.raises(ValueError, match="rows in common"):
        through_a_file(first.partial_fit(normal_rows(5, 4))).merge(second)


def test_a_dask_array_is_one_origin():
    lazy = pytest.importorskip("dask.array").from_array(X, chunks=(3, 6))
    stream = IncrementalPCA(2).fit(lazy)
    assert len(pickle.dumps(stream)) < len(pickle.dumps(IncrementalPCA(2).fit(X))) + 50
    with pytest.raises(ValueError, match="rows in common"):
        stream.merge(copy.copy(stream))


@pytest.mark.parametrize("axes", [(2, 1), (-1, -2), (1, 2), 1, -2])
def test_a_blank_stream_takes_over_the_order_of_the_axes(backend, axes):
    x = backend(normal_rows(50, 9).reshape(50, 3, 3))
    stream = IncrementalPCA(2, feature_axis=axes).fit(x)
    merged = IncrementalPCA(2).merge(stream)
    assert_close_to_scale(merged.transform(x), stream.transform(x), 1e-5)


def test_flat_rows_do_not_merge_with_swapped_axes():
    x = normal_rows(50, 9)
    swapped = IncrementalPCA(2, feature_axis=(2, 1)).fit(x.reshape(50, 3, 3))
    with pytest.raises(ValueError, match="order of the feature axes"):
        IncrementalPCA(2).fit(x).merge(swapped)


class Slow:
    """Rows that make their reader wait, as a slow source does."""

    def __init__(self):
        self.reading, self.go_on = threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.reading.set()
        self.go_on.wait(30)
        return X[:100]


def feeding(stream):
    thread = threading.Thread(target=stream.partial_fit, args=[rows := Slow()])
    thread.start()
    rows.reading.wait(30)
    return thread, rows.go_on


@pytest.mark.parametrize("replace", ["load_state_dict", "fit"])
def test_a_batch_in_another_thread_does_not_undo_a_new_state(replace):
    stream = IncrementalPCA(2).fit(X[:10])
    given = X if replace == "fit" else IncrementalPCA(2).fit(X).state_dict()
    thread, go_on = feeding(stream)
    threading.Timer(0.2, go_on.set).start()
    getattr(stream, replace)(given)
    thread.join()
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)


def fork_while_feeding():
    stream = IncrementalPCA(2).fit(X[:10])
    thread, go_on = feeding(stream)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(stream.partial_fit(X[10:]).n_samples_ != 300)
    go_on.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_can_feed_a_stream_that_was_being_fed():
    in_a_process(fork_while_feeding)
