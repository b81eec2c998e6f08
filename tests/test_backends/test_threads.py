"""Our threads, BLAS's limit, and other threads of the program."""

import contextlib
import itertools
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    falling,
    reference,
)
from processes import in_a_process
from threadpoolctl import threadpool_info, threadpool_limits

from anypca import PCA, IncrementalPCA
from anypca._backends import HOST, threads
from anypca._backends.threads import one_blas_thread, share, workers

X = falling(50_000, 24)
two_cores = pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
TWO = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}


def blas_threads():
    return {
        pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
    }


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_one_model_in_eight_threads(backend, estimator):
    x, right = backend(X[:3000] + 50), reference(X[:3000] + 50).scores(3, True)
    fitted = estimator(3, whiten=True)
    getattr(fitted, "partial_fit", fitted.fit)(x)
    with ThreadPoolExecutor(8) as pool:
        for scores in pool.map(fitted.transform, [x] * 32):
            assert_close_to_scale(scores, right, 1e-4)


def test_fits_at_once():
    alone, before = PCA(3).fit(X), blas_threads()
    with ThreadPoolExecutor(4) as pool:
        for fitted in pool.map(lambda _: PCA(3).fit(X), range(24)):
            assert_same_fit(fitted, alone, 1e-6)
    assert blas_threads() == before


def split_the_rows():
    seen, real = set(), type(HOST).subtract

    def subtract(spec, x, *args):
        if len(x) > 1000:
            seen.add((threading.current_thread().name, *threads._counts().values()))
        return real(spec, x, *args)

    type(HOST).subtract = subtract
    fitted = PCA(3, verbose=True).fit(X)  # a progress bar's thread is no obstacle
    assert_each_close(fitted.explained_variance_, reference(X).variances[:3], 1e-6)
    assert len(seen) == 2
    assert all(set(counts) == {1} for _, *counts in seen)
    with pytest.raises(ValueError, match="NaN"):
        PCA(3).fit(X * np.nan)
    assert blas_threads() == {2}
    with ThreadPoolExecutor(1) as other:  # its own limits must still take effect
        assert other.submit(limited_count).result() == {1}
    with threadpool_limits(1):
        assert workers(HOST, 8, 0) == 1


def limited_count():
    with threadpool_limits(1):
        return blas_threads()


def outlast_a_fit_with_a_limit():
    """Do as KMeans does: save the count during a fit, and restore it afterwards."""
    real, entered, done = type(HOST).subtract, threading.Event(), threading.Event()
    fitting = threading.Event()

    def subtract(*args):
        fitting.set()
        entered.wait()
        return real(*args)

    def limit():
        fitting.wait()
        with threadpool_limits(1):
            entered.set()
            done.wait()

    type(HOST).subtract, other = subtract, threading.Thread(target=limit)
    other.start()
    PCA(3).fit(X)
    done.set()
    other.join()
    assert blas_threads() == {2}


def interrupt_the_limit_at_each_call():
    def interrupt(frame, event, _):
        if event == "call" and next(calls) == chosen:
            raise KeyboardInterrupt

    share(list, range(2), 2)
    for chosen in itertools.count():
        calls = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            with one_blas_thread(2):
                pass
            sys.setprofile(None)
        assert set(threads._counts().values()) == {2}, chosen
        if next(calls) <= chosen:
            return


def interrupt_the_start_of_a_thread():
    """The pool then does not know the thread, which runs when the fit has ended."""
    start, started, ended = threading.Thread.start, [], threading.Event()

    def interrupted(thread):
        run = thread.run
        thread.run = lambda: ended.wait() and run()
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    threading.Thread.start = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        share(list, range(2), 2)
    ended.set()
    started[0].join()
    assert blas_threads() == {2}


def fork_after_a_threaded_fit():
    fitted = PCA(3).fit(X)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_fit(
            pool.apply_async(IncrementalPCA(3).fit, [X]).get(60), fitted, 1e-6
        )
        assert {each["num_threads"] for each in pool.apply(threadpool_info)} == {2}


@two_cores
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize(
    "scene",
    [
        split_the_rows,
        outlast_a_fit_with_a_limit,
        interrupt_the_limit_at_each_call,
        interrupt_the_start_of_a_thread,
        fork_after_a_threaded_fit,
    ],
)
def test_blas_is_left_as_it_was(scene):
    in_a_process(scene, **TWO)
