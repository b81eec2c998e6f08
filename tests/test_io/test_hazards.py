"""Saving through a kill, and loading fuzzed files, each in a process of its own."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from answers import assert_same_fit, falling
from processes import in_a_process

from anypca import PCA, IncrementalPCA, load

X = falling(5000, 24)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits")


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
            assert_same_fit(loaded, right, 0)
    assert refused > 0.9 * int(cases)


def test_a_kill_during_save(tmp_path):
    old = PCA(2).fit(X)
    old.save(tmp_path / "fit")
    saver = in_a_process(die_in_save, tmp_path / "fit", check=False)
    assert saver.returncode == -signal.SIGXFSZ
    assert len(list(tmp_path.iterdir())) == 2  # the half-written draft
    assert_same_fit(load(tmp_path / "fit"), old, 0)


def test_fuzzed_files_under_a_memory_cap(tmp_path, request):
    cases = 500 * request.config.option.scale
    in_a_process(load_fuzzed, tmp_path / "fit", cases)
