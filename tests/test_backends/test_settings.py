"""Half precision, and ambient settings that must not leak in or out."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from answers import (
    SOLVERS,
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    reference,
)
from backends import host
from stand_ins import cards
from torch_releases import has_torch, needs_torch

from anypca import PCA, IncrementalPCA, pca
from anypca._backends import arrays, spec_of
from anypca._backends.hardware import Hardware
from anypca._backends.jax import JaxSpec
from anypca._backends.numpy import NumPySpec
from anypca._data import matrix_of

X = falling(600, 64) + 3
RIGHT = reference(X)


def run_every_entry_point(x):
    fits = [PCA(8, svd_solver=solver).fit(x) for solver in SOLVERS]
    results = [(f.explained_variance_, f.transform(x)) for f in fits]
    stream = IncrementalPCA(8).partial_fit(x)
    results.append((stream.explained_variance_, stream.transform(x)))
    stack = pca(x[None, ...], 8)
    results.append((stack.explained_variance[0, :], stack.scores[0, ...]))
    return results


def assert_right(backend, results):
    for variances, scores in results:
        assert backend.holds(scores, f4)
        assert_each_close(variances, RIGHT.variances[:8], 1e-5)
        assert_close_to_scale(scores, RIGHT.scores(8), 5e-5)


@pytest.mark.only("numpy", "torch", "cupy", "jax")
@pytest.mark.every_backend
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_half_precision(backend, small_blocks, kind):
    if kind == "bfloat16" and backend.library in ("numpy", "cupy"):
        pytest.skip("this library has no bfloat16")
    xp = spec_of(backend(X)).xp
    x = xp.astype(backend(300 * X[:200, :16]), getattr(xp, kind))  # squares overflow
    right = reference(host(x))
    for variances, scores in run_every_entry_point(x):
        assert backend.holds(variances, f4)
        assert_each_close(variances, right.variances[:8], 1e-5)
        assert scores.dtype == x.dtype
        assert_close_to_scale(scores, right.scores(8), float(xp.finfo(x.dtype).eps))


@contextmanager
def switched(get, set_, value):
    before = get()
    set_(value)
    try:
        yield
        assert get() == value
    finally:
        set_(before)


@contextmanager
def torch_setting(name, device):
    import torch

    settings = {
        "autocast": lambda: torch.autocast(device, torch.bfloat16),
        "no_grad": torch.no_grad,
        "inference_mode": torch.inference_mode,
        "default device": lambda: torch.device("meta"),
        "default type": lambda: switched(
            torch.get_default_dtype, torch.set_default_dtype, torch.float64
        ),
        "medium": lambda: switched(
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
            "medium",
        ),
        "tf32": lambda: switched(
            lambda: torch.backends.fp32_precision,
            lambda value: setattr(torch.backends, "fp32_precision", value),
            "tf32",
        ),
    }
    if not has_torch("2.9"):  # which has one switch, and inherits nothing
        if name == "tf32":
            needs_torch("2.9")
        with settings[name]():
            yield
        return
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = cuda.fp32_precision, cpu.fp32_precision
    try:
        with settings[name]():
            inside = cuda.fp32_precision, cpu.fp32_precision
            yield
            assert (cuda.fp32_precision, cpu.fp32_precision) == inside
            assert torch.is_autocast_enabled(device) == (name == "autocast")
        # An inherited value must still follow its parent.
        assert name != "tf32" or (cuda.fp32_precision, cpu.fp32_precision) == before
    finally:
        cuda.fp32_precision, cpu.fp32_precision = before


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "name",
    [
        "autocast", "no_grad", "inference_mode", "default device", "default type",
        "medium", "tf32",
    ],
)  # fmt: skip
def test_torch_settings(backend, name):
    x = backend(X)
    with torch_setting(name, x.device.type):
        results = run_every_entry_point(x)
        with pytest.raises(ValueError, match="NaN"):
            PCA(2).fit(x * np.nan)
    assert_right(backend, results)


@pytest.mark.only(
    "torch-cpu", "torch-portable", "torch-as-h100", "torch-as-rtx", "torch-cuda"
)
@pytest.mark.parametrize("name", ["medium", "tf32"])
def test_no_product_is_one_that_a_switch_lowers(backend, name):
    """Most CPUs ignore the switches, so results alone would not show it."""
    import torch

    if spec_of(backend(X)).hardware.ignores_tf32:
        pytest.skip("this card has no TF32")

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "mm" in function.__name__ or "matmul" in function.__name__:
                seen.update(each.dtype for each in args if each.ndim > 1)
            return function(*args, **kwargs or {})

    seen, x = set(), backend(falling(600, 200))
    with torch_setting(name, x.device.type), Products():
        run_every_entry_point(x)
        fitted = PCA(150, whiten="zca").fit(x)
        fitted.score_samples(fitted.inverse_transform(fitted.transform(x)))
    assert seen == {torch.float64}


@pytest.mark.only("torch")
def test_another_thread_reads_the_tf32_flag_meanwhile(backend):
    import torch

    matmul = torch.backends.cuda.matmul

    class Meanwhile(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(other.submit(lambda: matmul.allow_tf32).result())
            return function(*args, **kwargs or {})

    seen, x, before = set(), backend(X), has_torch("2.9") and matmul.fp32_precision
    flag = switched(
        lambda: matmul.allow_tf32, partial(setattr, matmul, "allow_tf32"), True
    )
    with flag, ThreadPoolExecutor(1) as other, Meanwhile():
        scores = PCA(8).fit_transform(x)
    if before:
        matmul.fp32_precision = before
    assert seen == {True}
    assert_close_to_scale(scores, RIGHT.scores(8), 5e-5)


@pytest.mark.only("jax")
def test_jax_precision(backend):
    import jax

    with jax.default_matmul_precision("bfloat16"):
        assert_right(backend, run_every_entry_point(backend(X)))
        with spec_of(backend(X)).exact():
            assert jax.config.jax_default_matmul_precision == "highest"
        assert jax.config.jax_default_matmul_precision == "bfloat16"


@pytest.mark.only("jax")
def test_batches_of_two_types_under_strict_promotion(backend):
    import jax

    first = X[:300].astype(np.float16)
    with jax.numpy_dtype_promotion("strict"):
        mean = IncrementalPCA(2).fit_batches([backend(first), backend(X[300:])]).mean_
    assert_close_to_scale(mean, np.r_[first, X[300:]].mean(axis=0, dtype=float), 1e-6)


@pytest.mark.only("cupy", "torch-as-h100", "torch-as-rtx", "torch-as-t4", "torch-cuda")
def test_tf32(backend):
    spec = spec_of(backend(X))
    with cards.tf32(backend):
        assert_right(backend, run_every_entry_point(backend(X)))
        assert spec.for_products().bits == (32 if spec.hardware.ignores_tf32 else 64)
    assert spec.for_products().bits == 32


@pytest.mark.only("cupy", "torch-as-h100", "torch-as-rtx", "torch-as-t4", "torch-cuda")
def test_a_variable_that_overrides_the_tf32_switch(backend):
    spec = spec_of(backend(X))
    with cards.tf32_override(backend, "1"):
        assert_right(backend, run_every_entry_point(backend(X)))
        assert spec.for_products().bits == (32 if spec.hardware.ignores_tf32 else 64)
    with cards.tf32_override(backend, "0"), cards.tf32(backend):
        assert spec.for_products() is spec


@pytest.mark.only("jax-portable", "jax-cuda")
@pytest.mark.parametrize("is_jitted", [False, True])
def test_jax_needs_float64_under_that_variable(backend, monkeypatch, is_jitted):
    import jax

    def variances(x):
        return pca(x, 8).explained_variance

    monkeypatch.setattr(JaxSpec, "hardware", Hardware(is_nvidia=True))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with patch.dict(arrays._SPECS, clear=True):
        fit = jax.jit(variances) if is_jitted else variances
        with pytest.raises(ValueError, match="NVIDIA_TF32_OVERRIDE.*jax_enable_x64"):
            fit(backend(X))
        with jax.enable_x64(True):
            found = fit(backend(X))
    assert_each_close(found, RIGHT.variances[:8], 1e-5)


@pytest.mark.only("cupy")
@pytest.mark.parametrize(
    "options", [{}, {"sketch_size": 64}, {"half_life": 1e12}], ids=str
)
@pytest.mark.parametrize("pickled", [False, True])
def test_a_cupy_stream_takes_batches_from_another_gpu(backend, options, pickled):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    stream = IncrementalPCA(8, **options).partial_fit(backend(X[:200]))
    if pickled:
        stream = pickle.loads(pickle.dumps(stream))
    with cupy.cuda.Device(1):
        second, third = backend(X[200:400]), backend(X[400:])
        stream.partial_fit(second)
    stream.partial_fit(third)
    assert stream.components_.device.id == 0
    assert_each_close(stream.explained_variance_, RIGHT.variances[:8], 1e-5)


@pytest.mark.only("cupy")
def test_cupy_works_on_the_arrays_own_device(backend):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = backend(X)
    for variances, scores in run_every_entry_point(x):
        assert variances.device == scores.device == x.device
        assert_close_to_scale(scores, RIGHT.scores(8), 5e-5)
    fitted = PCA(8).fit(x)
    for other in (X, backend(X)):  # its state must leave by its own device's stream
        assert_close_to_scale(fitted.transform(other), RIGHT.scores(8), 5e-5)
        assert_close_to_scale(fitted.to(other).components_, RIGHT.components[:8], 5e-5)


@pytest.mark.parametrize(
    "method", ["fit", "transform", "score_samples", "partial_fit", "pca"]
)
def test_the_context_is_entered_once(backend, monkeypatch, method):
    x, entries = backend(X), []
    fitted = (IncrementalPCA if method == "partial_fit" else PCA)(8, whiten=True).fit(x)
    call = getattr(fitted, method, lambda x: pca(x[None, ...], 8))
    # Every library's context includes NumPy's. An emulated card calls `errstate` too.
    real = NumPySpec.exact
    monkeypatch.setattr(
        NumPySpec, "exact", lambda spec, **k: entries.append(1) or real(spec, **k)
    )
    call(x)
    assert len(entries) == 1


@pytest.mark.only("numpy")
def test_numpy_error_state(backend):
    with np.errstate(all="raise"):
        assert_right(backend, run_every_entry_point(X))
        tiny = (
            IncrementalPCA(8).partial_fit(X.astype(float) * 1e-150).explained_variance_
        )
        assert set(np.geterr().values()) == {"raise"}
    assert_each_close(tiny, RIGHT.variances[:8] * 1e-300, 1e-8)


@pytest.mark.only("torch")
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_a_fit_under_inference_mode_can_train(backend, estimator):
    import torch

    from anypca.torch import PCALayer

    with torch.inference_mode():
        fitted = estimator(3, whiten="zca").fit(backend(X))
        fitted.inverse_transform(fitted.transform(backend(X)))
        layer = PCALayer.from_pca(fitted)
    x = backend(X).requires_grad_()
    results = fitted.inverse_transform(fitted.transform(x)), layer(x)
    sum(y.square().sum() for y in (*results, x @ fitted.components_.T)).backward()
    assert x.grad.abs().min() > 0


@pytest.mark.only("jax")
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_jax_can_trace_a_projection(backend, whiten):
    import jax

    x = backend(X)
    for fitted in (PCA(3, whiten=whiten).fit(X), PCA(3, whiten=whiten).fit(x)):
        assert_close_to_scale(
            jax.jit(fitted.transform)(x), RIGHT.scores(3, whiten), 1e-4
        )
        slopes = jax.jacobian(fitted.transform)(x[:1])[0, :, 0]
        matrix = np.linalg.lstsq(RIGHT.z, RIGHT.scores(3, whiten))[0]
        assert_close_to_scale(slopes, matrix.T, 1e-4)
        assert_close_to_scale(fitted.transform(x), RIGHT.scores(3, whiten), 1e-4)


@pytest.mark.only("torch-cpu")
def test_an_older_torch_names_what_tracing_needs(backend):
    import torch

    if has_torch("2.9"):
        pytest.skip("this torch can trace a fit")
    for whole in (False, True):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: pca(x, 2), fullgraph=whole, backend="eager")
        with pytest.raises(RuntimeError, match="needs.torch.2.9"):
            compiled(backend(X))
    with pytest.raises(RuntimeError, match="needs torch 2.9"):
        torch.vmap(lambda x: pca(x, 2).scores)(backend(X[None]))


def test_an_export_leaves_the_estimator_usable():
    needs_torch("2.8")  # an earlier export refuses it in words of its own
    torch = pytest.importorskip("torch")
    fitted, x = PCA(3).fit(X), torch.from_numpy(X)

    class Net(torch.nn.Module):
        def forward(self, x):
            return fitted.transform(x)

    with pytest.raises(TypeError, match="Use anypca.torch.PCALayer"):
        torch.export.export(Net(), (x,))
    assert_close_to_scale(fitted.transform(x), RIGHT.scores(3), 1e-4)


@pytest.mark.only("jax")
def test_only_a_whole_cpu_array_of_jax_is_viewed(backend):
    x = backend(np.ones((20, 4)))
    for floats in (x, x.astype("float16"), x.astype("bfloat16")):
        viewed = type(matrix_of(floats, None, fitting=True).x) is np.ndarray
        assert viewed == (backend.name == "jax")
    assert backend.holds(matrix_of(x.astype(int), None, fitting=True).x)
