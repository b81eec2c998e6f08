"""Each form of the products gives the float64 answer, and each card gets its own."""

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

from anypca import PCA, IncrementalPCA, pca
from anypca._backends import HOST, ArraySpec, spec_of, sums
from anypca._backends.portable import nvidia
from anypca._data import Dense, blocks

pytestmark = pytest.mark.every_backend
cards = pytest.mark.only("torch-as-h100", "torch-as-rtx", "torch-cuda", "cupy")


@pytest.mark.parametrize(
    ("name", "capability", "fast_float64", "halves"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), True, 2),
        ("NVIDIA H200", (9, 0), True, 2),
        ("NVIDIA A100-SXM4-40GB", (8, 0), True, 2),
        ("NVIDIA H20", (9, 0), False, 2),
        ("NVIDIA H800 PCIe", (9, 0), False, 2),
        ("NVIDIA GeForce RTX 4090", (8, 9), False, 2),
        ("Tesla T4", (7, 5), False, 1),
        ("GeForce GTX 1080", (6, 1), False, 0),
    ],
)
def test_cards(name, capability, fast_float64, halves):
    card = nvidia(name, capability, 2**34)
    assert card.fast_float64 == fast_float64
    assert card.half_products == ("float16", "bfloat16")[:halves]


@pytest.mark.only("torch-as-h100", "cupy-stand-in")
def test_an_amd_card_is_not_taken_for_nvidias(backend, monkeypatch):
    flag = (
        "torch.version.hip"
        if backend.library == "torch"
        else "cupy.cuda.runtime.is_hip"
    )
    monkeypatch.setattr(flag, True)
    spec = spec_of(backend(np.ones(1, f4)))
    card = type(spec)(spec.xp, spec.device).hardware
    assert card.memory >= 24 << 30
    assert not any((card.on_host, card.fast_float64, card.half_products))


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
    """The type that each pass over dense rows multiplies in."""
    seen, real = [], Dense.sums

    def note(data, *, covariance, products):
        seen.append("half" if data.centring is None else products.bits)
        return real(data, covariance=covariance, products=products)

    monkeypatch.setattr(Dense, "sums", note)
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
    xp = spec_of(backend(np.ones(1))).xp
    x = xp.astype(backend(make()), getattr(xp, kind))
    fitted, right = PCA(5).fit(x), reference(host(x))
    assert_each_close(fitted.explained_variance_, right.variances[:5], PROMISE[f4])
    assert_each_close(fitted.noise_variance_, right.variances[5:].mean(), 1e-2)
    assert_close_to_scale(fitted.mean_, right.mean, 1e-5)
    usual = 64 if in_float64(backend) else 32
    assert passes == list(dict.fromkeys(step or usual for step in route))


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
