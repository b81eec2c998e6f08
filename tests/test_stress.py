"""Threads, forks, kills, fuzzed files and very large input."""

import contextlib
import itertools
import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from answers import close, falling, near, reference, same_fit
from threadpoolctl import threadpool_info, threadpool_limits

from anypca import PCA, IncrementalPCA, load
from anypca._backend.threads import _blas_threads, one_blas_thread, share

X = falling(50_000, 24)
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and rlimits")


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info()]


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_one_model_in_eight_threads(backend, estimator):
    x, right = backend(X[:3000] + 50), reference(X[:3000] + 50).scores(3, True)
    fitted = estimator(3, whiten=True)
    getattr(fitted, "partial_fit", fitted.fit)(x)
    with ThreadPoolExecutor(8) as pool:
        for scores in pool.map(fitted.transform, [x] * 32):
            near(scores, right, 1e-4)


def test_fits_at_once_leave_blas_as_it_was():
    with threadpool_limits(1):
        alone = PCA(3).fit(X)
    # No limit is set here: it would bar the other threads from setting theirs.
    with ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        for fitted in pool.map(lambda _: PCA(3).fit(X), range(24)):
            same_fit(fitted, alone, 1e-6)
        with pytest.raises(ValueError, match="NaN"):
            PCA(3).fit(X * np.nan)
        assert blas_threads() == before


def test_blas_is_restored_when_the_first_to_limit_it_leaves_first():
    first, second = one_blas_thread(), one_blas_thread()
    with ThreadPoolExecutor(1) as other:
        before = blas_threads(), other.submit(blas_threads).result()
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert other.submit(_blas_threads).result() == 1
        other.submit(second.__exit__, None, None, None).result()
        assert (blas_threads(), other.submit(blas_threads).result()) == before


def test_each_worker_has_one_blas_thread_whoever_fitted_before():
    PCA(3).fit(X)
    with ThreadPoolExecutor(1) as other:
        counts = other.submit(share, lambda _: _blas_threads(), range(2), 2)
        assert counts.result() == [1, 1]


def interrupt_the_limit_at_each_call():
    def interrupt(frame, event, _):
        if event == "call" and next(calls) == chosen:
            raise KeyboardInterrupt

    threadpool_limits(2)
    # The first use calls `Thread.start`, whose own lock an interrupt can break.
    with one_blas_thread():
        pass
    for chosen in itertools.count():
        calls = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            with one_blas_thread():
                pass
            sys.setprofile(None)
        assert _blas_threads() == 2, chosen
        if next(calls) <= chosen:
            return


def fit_in_a_fork():
    """Fork while another thread is in the middle of its fits."""
    before = blas_threads()
    with ThreadPoolExecutor(1) as busy:
        busy.submit(lambda: [PCA(3).fit(X) for _ in range(100)])
        time.sleep(0.05)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            stream = pool.apply_async(IncrementalPCA(3).fit, [X]).get(60)
            assert pool.apply(blas_threads) == before
    same_fit(stream, PCA(3).fit(X), 1e-6)


def die_in_save(path):
    """Have the system kill this process when a file is half written."""
    import resource

    fitted, half = PCA(3).fit(X), Path(path).stat().st_size // 2
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (half, half))
    fitted.save(path)


def load_fuzzed(path, cases):
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    IncrementalPCA(2).fit(X).save(path)
    whole, right = np.fromfile(path, np.uint8), load(path)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(int(cases)):
        content = whole.copy()
        at = rng.integers(rng.choice([8, 1500, len(whole)]), size=rng.integers(1, 4))
        content[at] = rng.integers(*rng.choice([(0, 256), (48, 58)]), len(at))
        content[: rng.choice([len(whole), rng.integers(len(whole))])].tofile(path)
        try:
            loaded = load(path)
        except ValueError:
            refused += 1
        else:
            same_fit(loaded, right, 0)
    assert refused > 0.9 * int(cases)


def child(function, *args):
    """Return the command that runs a function of this file in a fresh process."""
    return [sys.executable, __file__, function.__name__, *map(str, args)]


def test_an_interrupt_leaves_blas_as_it_was():
    subprocess.run(child(interrupt_the_limit_at_each_call), check=True, timeout=120)


@posix
def test_a_forked_worker():
    subprocess.run(child(fit_in_a_fork), check=True, timeout=120)


@posix
def test_a_kill_during_save(tmp_path):
    old = PCA(2).fit(X)
    old.save(tmp_path / "fit")
    saver = subprocess.run(child(die_in_save, tmp_path / "fit"))
    assert saver.returncode == -signal.SIGXFSZ
    assert len(list(tmp_path.iterdir())) == 2  # the half-written draft
    same_fit(load(tmp_path / "fit"), old, 0)


@posix
def test_fuzzed_files_under_a_memory_cap(tmp_path, request):
    cases = 500 * request.config.option.scale
    subprocess.run(child(load_fuzzed, tmp_path / "fit", cases), check=True)


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_more_than_two_billion_elements(tmp_path, request, estimator):
    if request.config.option.scale == 1:
        pytest.skip("runs in the stress session")
    # The file is a hole but for its last rows, which lie past element 2**31.
    n, tail = 2**26 + 1000, (20 * falling(500, 32) + 100).astype(np.uint8)
    x = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(n, 32))
    x[-500:] = tail
    right = reference(np.r_[tail, x[:1]], np.r_[np.ones(500), n - 500])
    fitted = estimator(2).fit(x)
    close(fitted.explained_variance_, right.variances[:2], 1e-8)
    near(fitted.transform(x)[-500:], right.scores(2)[:500], 1e-8)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
