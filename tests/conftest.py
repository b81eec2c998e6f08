"""Run each test on every backend that is installed, or on those asked for."""

import gc
import os
import sys
import threading
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from backends import NAMES, USUAL, Missing, find

from anypca._backends import threads
from anypca._data import blocks, matrix
from anypca._moments import ladder

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# JAX compiles every operation for every shape, and that is nearly all of its time here.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
with suppress(metadata.PackageNotFoundError):
    if metadata.version("jaxlib").startswith("0.10."):  # later ones refuse this flag
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# Some tests run their own file in a fresh process.
_paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


def pytest_addoption(parser):
    parser.addoption("--backends", help="run only these, and fail if one is missing")
    parser.addoption("--require", default="", help="fail if one of these is missing")
    parser.addoption("--scale", type=int, default=1, help="multiply property tests")
    parser.addoption(
        "--one-in", type=int, default=1, help="run only so few of the tests"
    )
    parser.addoption(
        "--others", action="store_true", help="run the tests that --one-in leaves out"
    )


def pytest_configure(config):
    asked = f"{config.option.backends or ''},{config.option.require}"
    for name in filter(None, asked.split(",")):
        if name not in NAMES:
            raise pytest.UsageError(f"Unknown backend {name}; use {', '.join(NAMES)}")
        try:
            find(name)
        except Missing as error:
            raise pytest.UsageError(f"Backend {name} is missing: {error}") from None
    config.backends = []
    for name in config.option.backends.split(",") if config.option.backends else NAMES:
        with suppress(Missing):
            config.backends.append(find(name))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def in_slice(i, item):
        is_marked = item.get_closest_marker("in_every_slice") is not None
        return i % config.option.one_in == 0 or is_marked

    others = config.option.others
    items[:] = [item for i, item in enumerate(items) if in_slice(i, item) != others]


def pytest_runtest_teardown():
    # torch compiles a function only so many times, counting those of earlier tests.
    if dynamo := sys.modules.get("torch._dynamo"):
        # On a card, the first reset imports modules of torch that use its deprecated names.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            dynamo.reset()
    # What torch and JAX cache is millions of objects, which each collection would walk.
    gc.collect()
    gc.freeze()


def pytest_report_header(config):
    return f"backends: {', '.join(backend.name for backend in config.backends)}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker, option = metafunc.definition.get_closest_marker, metafunc.config.option
        only = marker("only").args if marker("only") else ("",)
        names = USUAL + only
        if option.backends or option.scale > 1:
            names = NAMES
        elif every := marker("every_backend"):
            names = [name for name in NAMES if name != every.kwargs.get("but")]
        installed = metafunc.config.backends
        chosen = [b for b in installed if b.name.startswith(only) and b.name in names]
        # With `--dist loadgroup`, one worker runs JAX's tests and compiles each shape once.
        marks = {"jax": [pytest.mark.xdist_group("jax")]}
        always = pytest.mark.per_backend
        each = [
            pytest.param(b, id=b.name, marks=[always, *marks.get(b.library, ())])
            for b in chosen
        ]
        metafunc.parametrize("backend", each, indirect=True)


@pytest.fixture
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture
def wide_backend(backend):
    if not backend.has_float64:
        pytest.skip("this backend has no float64")
    return backend


@pytest.fixture(params=[np.float32, np.float64], ids=["f4", "f8"])
def dtype(request, backend):
    if request.param is np.float64 and not backend.has_float64:
        pytest.skip("this backend has no float64")
    return request.param


@pytest.fixture(params=[False, True], ids=["real", "complex"])
def is_complex(request):
    return request.param


@pytest.fixture
def cases(request, backend):
    """Yield generators; backends that compile or copy every step take fewer."""
    count = {"numpy": 30, "jax": 3, "jax-portable": 1}.get(backend.name, 6)
    count = -(-count // 2) if "complex" in request.node.name else count
    count *= request.config.option.scale
    start = sum(request.node.name.replace("-real", "").encode())
    return (np.random.default_rng([start, case]) for case in range(count))


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Return `capsys`, whose streams now say that they are terminals."""
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    return capsys


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small inputs take many blocks."""
    monkeypatch.setattr(blocks, "HOST_BYTES", 2**11)
    monkeypatch.setattr(blocks, "LONGEST_HOST_BYTES", 2**13)
    monkeypatch.setattr(blocks, "DEVICE_BYTES", 2**13)
    monkeypatch.setattr(matrix, "THREADED", 0)
    monkeypatch.setattr(ladder, "HALF_PRODUCT_ENTRIES", 0)
    monkeypatch.setattr(
        threads, "_alone", lambda: threading.current_thread() is threading.main_thread()
    )
