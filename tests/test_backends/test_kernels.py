"""Each form of the products gives the float64 answer, and each card gets its own."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host, in_float64
from stand_ins.cards import tf32
from torch_releases import has_torch, needs_torch

from anypca import PCA, IncrementalPCA, pca
from anypca._backends import HOST, ArraySpec, spec_of, sums
from anypca._backends.hardware import nvidia
from anypca._data import blocks
from anypca._fit import pipeline
from anypca._moments import passes as passing
from anypca._moments.kernels import Whole

pytestmark = pytest.mark.every_backend
cards = pytest.mark.only("torch-as-h100", "torch-as-rtx", "torch-cuda", "cupy")


@pytest.mark.parametrize(
    ("name", "capability", "float64", "halves"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "fast", 2),
        ("NVIDIA H200", (9, 0), "fast", 2),
        ("NVIDIA A100-SXM4-40GB", (8, 0), "fast", 2),
        ("Tesla V100-SXM2-16GB", (7, 0), "half rate", 1),
        ("NVIDIA H20", (9, 0), "slow", 2),
        ("NVIDIA H800 PCIe", (9, 0), "slow", 2),
        ("NVIDIA GeForce RTX 4090", (8, 9), "slow", 2),
        ("Tesla T4", (7, 5), "slow", 1),
        ("GeForce GTX 1080", (6, 1), "slow", 0),
    ],
)
def test_cards(name, capability, float64, halves):
    card = nvidia(name, capability, 2**34)
    assert (card.fast_float64, card.slow_float64) == (
        float64 == "fast",
        float64 == "slow",
    )
    assert card.half_products == ("float16", "bfloat16")[:halves]
    assert card.ignores_tf32 == (halves < 2)  # it came with bfloat16


@pytest.mark.only("torch-as-h100", "torch-cuda", "cupy")
@pytest.mark.parametrize(
    ("architecture", "float64", "has_tf32"),
    [
        ("gfx1100", "slow", False),  # Radeon RX 7900
        ("gfx908:sramecc+:xnack-", "half rate", False),  # MI100
        ("gfx90a:sramecc+:xnack-", "fast", False),  # MI250
        ("gfx942:sramecc+:xnack-", "fast", True),  # MI300X
        ("gfx950", "half rate", True),  # MI355X
    ],
)
def test_amd_cards(backend, monkeypatch, architecture, float64, has_tf32):
    spec = spec_of(backend(np.ones(1, f4)))
    if backend.library == "cupy" and spec.hardware.ignores_tf32:
        pytest.skip("CuPy does not turn TF32 on for the card that it really has")
    if backend.library == "torch":
        card = SimpleNamespace(gcnArchName=architecture, total_memory=2**34)
        getter, flag = "torch.cuda.get_device_properties", "torch.version.hip"
    else:
        card = {"gcnArchName": architecture.encode(), "totalGlobalMem": 2**34}
        getter, flag = (
            "cupy.cuda.runtime.getDeviceProperties",
            "cupy.cuda.runtime.is_hip",
        )
    with patch(getter, lambda _: card), patch(flag, True):
        spec = type(spec)(spec.xp, spec.device)
        hardware = spec.hardware
    assert hardware.fast_float64 == (float64 == "fast")
    assert hardware.slow_float64 == (float64 == "slow")
    with tf32(backend):
        assert spec.for_products().bits == (64 if has_tf32 else 32)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert spec.for_products() is spec


@pytest.mark.only("cupy")
def test_rocm_is_given_an_array_type_to_compute_in(backend, dtype, monkeypatch):
    from cupy import cuda

    def gemm(*arguments):
        seen.add(arguments[-2])
        real(*arguments)

    seen, real, z = set(), cuda.cublas.gemmStridedBatchedEx, normal_rows(40, 5)
    x = backend(z.astype(dtype))
    monkeypatch.setattr(cuda.cublas, "gemmStridedBatchedEx", gemm)
    monkeypatch.setattr(cuda.runtime, "is_hip", True)
    assert_close_to_scale(spec_of(x).scatter([(x, None)])[0], z.T @ z, 1e-6)
    assert seen == {cuda.runtime.CUDA_R_32F if dtype is f4 else cuda.runtime.CUDA_R_64F}


@pytest.mark.parametrize(
    ("rows", "width"),
    [
        ([40], 2 * sums.TILE + 70),
        ([2 * sums.RUN + 5], 7),
        ([600] * 18 + [3], 130),
        ([9], 1),
    ],
    ids=["strips", "runs", "blocks", "column"],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_scatter(backend, dtype, monkeypatch, rows, width, transposed):
    monkeypatch.setattr("anypca._backends.strips._LEAST_WORK", 1)
    z, r = (
        normal_rows(sum(rows), width).astype(dtype),
        normal_rows(sum(rows), 1, 1).astype(dtype),
    )
    parts = (np.split(x, np.cumsum(rows)[:-1]) for x in (z, r))
    pairs = [
        (backend(a.T).mT if transposed else backend(a), backend(b))
        for a, b in zip(*parts, strict=True)
    ]
    square, sums = spec_of(pairs[0][0]).scatter(pairs)
    tol = 16 * 2.0**-23 if dtype is f4 else 1e-13  # the reference is float64 too
    assert_close_to_scale(square, host(z).T @ host(z), tol)
    assert_close_to_scale(sums, host(r).T @ host(z), 4 * tol)


@cards
def test_more_rows_average_out_the_rounding_of_float32_products(backend):
    z = (normal_rows(2**18, 16) + 3 * normal_rows(2**18, 1, 1)).astype(f4)
    (square,) = spec_of(backend(z)).scatter([(backend(z), None)])
    assert_each_close(square, host(z).T @ host(z), 2.0**-25)


@pytest.mark.only("torch", "cupy")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_fit_in_many_blocks(backend, small_blocks, monkeypatch, transposed):
    monkeypatch.setattr(blocks, "DEVICE_BYTES", 2**19)
    monkeypatch.setattr("anypca._backends.strips._LEAST_WORK", 1)
    x = falling(9000, 140) + 30
    x = x.T if transposed else x
    w = np.arange(len(x)) % 3
    x[w == 0] = np.nan
    fitted = PCA(5).fit(backend(x), sample_weight=w)
    x[w == 0] = 0
    right = reference(x, w)
    assert_each_close(fitted.explained_variance_, right.variances[:5], 1e-5)
    assert_close_to_scale(fitted.transform(backend(x)), right.scores(5), 1e-4)


@pytest.fixture
def passes(monkeypatch):
    """The kernel of each pass in blocks, with a plain one as the bits of its type."""
    seen, real = [], passing.run_pass

    def note(rows, how):
        if not isinstance(how.kernel, Whole):
            seen.append(
                {"float32": 32, "float64": 64}.get(how.kernel.name, how.kernel.name)
            )
        return real(rows, how)

    for module in (passing, pipeline):
        monkeypatch.setattr(module, "run_pass", note)
    return seen


@cards
def test_a_card_with_fast_float64_needs_one_pass(backend, passes):
    x = planted(600, 8, np.geomspace(1, 2e-4, 8)).astype(f4)
    assert_each_close(
        PCA().fit(backend(x)).explained_variance_, reference(x).variances, 1e-6
    )
    assert passes == ([64] if in_float64(backend) else [32, 64])


def binary(n, d):
    rng = np.random.default_rng(0)
    return 0.3 * ((rng.random((n, 1)) < 0.5) ^ (rng.random((n, d)) < 0.3))


HALF = {
    "small mean": (lambda: falling(3000, 140), ["half"]),
    "discrete": (lambda: binary(3000, 140), ["half"]),
    "large mean": (lambda: falling(3000, 140) + 2, ["half", None]),
    "constant column": (lambda: np.c_[falling(3000, 139), np.ones(3000)], ["half", None]),
    "steep": (lambda: planted(3000, 140, 0.3 ** np.arange(12)), ["half", None, 64]),
    "mean along a component": (lambda: normal_rows(3000, 140) + 4, ["half", None]),
}  # fmt: skip


@cards
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", HALF)
def test_tensor_cores_serve_half_input_or_hand_over(
    backend, small_blocks, passes, kind, case
):
    if (backend.library, kind) == ("cupy", "bfloat16"):
        pytest.skip("needs ml_dtypes")
    make, route = HALF[case]
    xp, card = (spec := spec_of(backend(np.ones(1)))).xp, spec.hardware
    if kind not in card.half_products or (
        backend.library == "torch" and not has_torch("2.8")
    ):
        route = route[1:] or [None]
    x = xp.astype(backend(make()), getattr(xp, kind))
    fitted, right = PCA(5).fit(x), reference(host(x))
    assert_each_close(fitted.explained_variance_, right.variances[:5], PROMISE[f4])
    assert_each_close(fitted.noise_variance_, right.variances[5:].mean(), 1e-2)
    assert_close_to_scale(fitted.mean_, right.mean, 1e-5)
    usual = 64 if in_float64(backend) else 32
    assert passes == list(dict.fromkeys(step or usual for step in route))


@pytest.mark.only("torch-as-h100", "torch-as-rtx", "torch-cuda")
def test_float16_accumulation_keeps_a_fit_off_tensor_cores(
    backend, small_blocks, passes
):
    needs_torch("2.7")
    from torch.backends.cuda import matmul

    x = falling(3000, 140).astype(np.float16)
    matmul.allow_fp16_accumulation = True
    try:
        found = PCA(5).fit(backend(x)).explained_variance_
    finally:
        matmul.allow_fp16_accumulation = False
    assert_each_close(found, reference(x).variances[:5], 1e-5)
    assert passes == [64 if in_float64(backend) else 32]


@cards
def test_what_cannot_be_checked_keeps_off_tensor_cores(backend, small_blocks, passes):
    x = backend(falling(600, 8).astype(np.float16))
    IncrementalPCA(2).fit(x)
    PCA(2, standardize=True).fit(x)
    PCA(2).fit(x, sample_weight=np.arange(600))
    assert len(passes) == 3
    assert "half" not in passes


@pytest.mark.only("torch")
def test_sparse_sums_under_deterministic_algorithms(backend, monkeypatch):
    import torch
    from sparse_input import sparse_maker

    def bincount(x, weights=None, minlength=0, real=torch.bincount):
        assert weights is None, "CUDA has no deterministic form of this"
        return real(x, minlength=minlength)

    rows = falling(200, 40) * (normal_rows(200, 40, 5) > 1)
    x = sparse_maker(backend)(rows)
    monkeypatch.setattr(spec_of(x).xp, "bincount", bincount)
    torch.use_deterministic_algorithms(True)
    try:
        scores = PCA(3, svd_solver="krylov").fit_transform(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close_to_scale(scores, reference(rows).scores(3), 1e-4)


@pytest.mark.only("torch-as-mps")
def test_an_older_macos_takes_the_portable_product(backend):
    x = falling(600, 8)
    older = patch("torch.backends.mps.is_macos_or_newer", lambda *_: False)
    with older, patch("anypca._backends.torch.strip_scatter", None):
        assert_each_close(
            PCA(3).fit(backend(x)).explained_variance_, reference(x).variances[:3], 1e-5
        )


@pytest.mark.only("torch-as-mps")
def test_mps_refuses_sparse_tensors(backend):
    with pytest.raises(TypeError, match="MPS has no.*cpu"):
        pca(backend(normal_rows(9, 3)).to_sparse(), 2)


@pytest.mark.only("torch-as-mps", "torch-mps")
@pytest.mark.parametrize("tracer", ["vmap", "grad"])
def test_mps_refuses_a_fit_under_a_tracer(backend, tracer):
    needs_torch("2.9")
    from torch import func

    from anypca.torch import BatchWhitening

    x = backend(normal_rows(18, 3).reshape(2, 9, 3))
    layer = BatchWhitening(3, device=x.device)
    for fit in (lambda x: pca(x, 2).scores.sum(), lambda x: layer(x).sum()):
        with pytest.raises(
            TypeError, match="MPS has no eigh.*move the data to the CPU"
        ):
            getattr(func, tracer)(fit)(x)


@pytest.mark.only("numpy", "torch-cpu")
def test_only_a_small_matrix_is_taken_at_once(backend, passes):
    for n, blocked in ((150, []), (40_000, [32])):
        x = falling(n, 4)
        found = PCA(2).fit(backend(x)).explained_variance_
        assert_each_close(found, reference(x).variances[:2], 1e-6)
        assert passes == blocked


@pytest.mark.parametrize("name", ["row_sum", "row_max", "row_min", "diagonal"])
def test_numpys_shortcuts_equal_the_portable_methods(name):
    for x in (normal_rows(5, 5), normal_rows(15, 5).reshape(3, 5, 5)):
        assert (getattr(HOST, name)(x) == getattr(ArraySpec, name)(HOST, x)).all()


@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_numpy_keeps_the_entries_that_where_keeps(kind):
    z = np.array([[-1.5, np.nan, np.inf], [2, -np.nan, -3]], kind).T
    right = ArraySpec.keep_entries(HOST, z, keep := np.isfinite(z) & (z > -2))
    assert (HOST.keep_entries(z, keep) == right).all()
