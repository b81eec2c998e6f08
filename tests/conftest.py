"""Run each test on every backend that is installed, or on those asked for."""

import os

import numpy as np
import pytest
from backends import NAMES, Missing, find

from anypca import _rows
from anypca._backend import convert

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--backends", help="run only these, and fail if one is missing")
    parser.addoption("--require", default="", help="fail if one of these is missing")
    parser.addoption("--scale", type=int, default=1, help="multiply property tests")


def pytest_configure(config):
    asked = f"{config.option.backends or ''},{config.option.require}"
    for name in filter(None, asked.split(",")):
        if name not in NAMES:
            raise pytest.UsageError(f"Unknown backend {name}; use {', '.join(NAMES)}")
        try:
            find(name)
        except Missing as error:
            raise pytest.UsageError(f"Backend {name} is missing: {error}") from None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        asked = metafunc.config.option.backends
        names = asked.split(",") if asked else NAMES
        if only := metafunc.definition.get_closest_marker("only"):
            names = [name for name in names if name.startswith(only.args)]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    if request.param == "torch-portable":  # the code that a GPU tensor goes through
        monkeypatch.setattr(convert, "VIEW_CPU_TENSORS", False)
    try:
        return find(request.param)
    except Missing as error:
        pytest.skip(str(error))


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


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small inputs take many blocks."""
    monkeypatch.setattr(_rows, "HOST_BLOCK_BYTES", 2**11)
    monkeypatch.setattr(_rows, "DEVICE_BLOCK_BYTES", 2**11)
    monkeypatch.setattr(_rows, "_LONGEST_BLOCK_BYTES", 2**13)
    monkeypatch.setattr(_rows, "THREADED", 0)
