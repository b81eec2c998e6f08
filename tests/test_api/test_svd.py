"""`anypca.svd`, against NumPy's in float64."""

import pickle

import numpy as np
import pytest
from answers import (
    PROMISE,
    assert_close_to_scale,
    assert_each_close,
    f4,
    normal_rows,
    planted,
    reference,
)
from backends import host
from sparse_input import sparse_maker
from torch_releases import needs_torch

from anypca import svd


def check(found, x, k, tol):
    u, s, vh = map(host, found)
    left, values, right = np.linalg.svd(host(x), full_matrices=False)
    best = (left[..., :k] * values[..., None, :k]) @ right[..., :k, :]
    assert_close_to_scale(s, values[..., :k], tol / 10)
    assert_close_to_scale((u * s[..., None, :]) @ vh, best, tol)
    for square in (u.mT @ u, vh @ vh.mT):
        assert_close_to_scale(
            square, np.broadcast_to(np.eye(k), square.shape), tol / 10
        )


@pytest.mark.parametrize(
    ("n", "d", "k"), [(90, 12, 5), (12, 90, 11), (1, 5, 1), (900, 700, 3)]
)
def test_a_matrix(backend, dtype, n, d, k):
    x = (planted(n + 1, d, np.geomspace(1, 1e-3, min(n, d, 12)))[1:] + 0.3).astype(
        dtype
    )
    found, right = svd(backend(x), k), reference(x, center=False, ddof=0)
    assert all(backend.holds(each, dtype) for each in found)
    check(found, x, k, PROMISE[dtype])
    assert_each_close(found.S, (n * right.variances[:k]) ** 0.5, PROMISE[dtype])
    assert_close_to_scale(found.Vh[:1, :], right.components[:1], PROMISE[dtype])


@pytest.mark.parametrize("shape", [(30, 6), (6, 30), (6, 6)])
def test_vectors_past_the_rank_are_orthonormal(backend, dtype, shape):
    x = (normal_rows(shape[0], 2) @ normal_rows(2, shape[1], 1)).astype(dtype)
    check(svd(backend(x), 6), x, 6, PROMISE[dtype])
    u, s, _ = map(host, svd(backend(0 * x), 3))
    assert not s.any()
    assert_close_to_scale(u.T @ u, np.eye(3), 1e-5)


def test_a_stack(backend):
    x = normal_rows(120, 7).reshape(2, 3, 20, 7).astype(f4)
    x[1, 1, :, 2:] = 0
    check(svd(backend(x), 4), x, 4, 1e-4)


@pytest.mark.only("numpy", "torch", "cupy")
def test_a_sparse_matrix(backend):
    x = (normal_rows(200, 40) * (normal_rows(200, 40, 1) > 1)).astype(f4)
    check(svd(sparse_maker(backend)(x), 3), x, 3, 1e-4)


@pytest.mark.only("torch")
def test_half_precision_gives_float32(backend):
    x = backend(normal_rows(100, 20).astype(f4)).bfloat16()
    for each in (x, x.reshape(2, 50, 20), x.clone().requires_grad_()):
        assert all(backend.holds(part, f4) for part in svd(each, 4))
        check(svd(each, 4), each, 4, 1e-4)


def test_torch_differentiates_and_traces():
    torch = pytest.importorskip("torch")
    x = torch.tensor(normal_rows(14, 4).reshape(2, 7, 4), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tuple(svd(x, 2)), x)
    needs_torch("2.9")
    compiled = torch.compile(svd, fullgraph=True, backend="eager")
    for found in (compiled(x, 2), torch.vmap(lambda x: svd(x, 2))(x)):
        torch.testing.assert_close(tuple(found), tuple(svd(x, 2)))


@pytest.mark.only("jax")
def test_jax_traces(backend):
    import jax

    x = normal_rows(20, 5).astype(f4)
    check(jax.jit(svd, static_argnums=1)(backend(x), 2), x, 2, 1e-4)
    u, _, vh = np.linalg.svd(x)
    slope = jax.grad(lambda x: svd(x, 1).S[0])(backend(x))
    assert_close_to_scale(slope, np.outer(u[:, 0], vh[0]), 1e-4)


def test_the_result_pickles():
    found = pickle.loads(pickle.dumps(svd(np.eye(2) * [3, 1], 1)))
    assert_each_close(found.S, [3], 1e-12)


@pytest.mark.parametrize(
    ("k", "words"),
    [
        (0, "k=0"),
        (1.5, "k=1.5"),
        ("mle", "k='mle'"),
        (None, "k=None"),
        (4, "the 3 singular"),
    ],
)
def test_refusals(k, words):
    with pytest.raises(ValueError, match=words):
        svd(normal_rows(5, 3), k)


def test_a_fraction_and_the_rank(backend, dtype):
    x = planted(40, 9, [4, 2, 2, 1]).astype(dtype)  # the squares sum to 25
    for k, count in [(0.6, 1), (0.7, 2), (0.97, 4), ("rank", 4)]:
        assert svd(backend(x), k).S.shape == (count,)
    check(svd(backend(x), "rank"), x, 4, PROMISE[dtype])
    with pytest.raises(ValueError, match="k=0.5 could differ"):
        svd(backend(np.stack([x, x])), 0.5)


def check_within(found, x, k, tol):
    u, s, vh = map(host, found)
    x, most = host(x), (np.linalg.svd(host(x), compute_uv=False)[:k] ** 2).sum()
    assert (1 - tol) * most <= (s**2).sum() <= (1 + 1e-5) * most
    assert_each_close(
        (x**2).sum() - ((x - (u * s) @ vh) ** 2).sum(), (s**2).sum(), 1e-4
    )
    for square in (u.T @ u, vh @ vh.T):
        assert_close_to_scale(square, np.eye(k), 1e-5)
    assert (vh.max(axis=1) >= -vh.min(axis=1) * (1 - 1e-3)).all()
    return 1 - (s**2).sum() / most


SPECTRA = {
    "steep": np.arange(1, 201) ** -1.0,
    "gentle": np.arange(1, 201) ** -0.3,
    "spikes on a flat floor": np.r_[[1.04] * 40, np.ones(160)],
    "low rank": [3, 2, 1],
}


@pytest.mark.parametrize("shape", [(400, 200), (201, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_tol(backend, dtype, shape, spectrum):
    x = planted(*shape, SPECTRA[spectrum]).astype(dtype)
    found = svd(backend(x), 40, tol=0.01)
    assert all(backend.holds(each, dtype) for each in found)
    shortfall = check_within(found, x, 40, 0.01)
    assert shortfall > 1e-6 or spectrum != "steep"  # or else `tol` has saved nothing


@pytest.mark.parametrize("tol", [0, 1e-3, 0.05])
def test_no_start_spoils_the_result(backend, tol):
    x = planted(400, 200, SPECTRA["steep"]).astype(f4)
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    for init in (
        svd(backend(x + f4(0.001)), 40),
        (u[:, 1:41], s[1:41], vh[1:41]),  # an invariant subspace, but not the best one
        (u[:, :7], s[:7], vh[:7]),
        (u[:, :40], s[:40], vh[[0] * 40]),
        (u[:, :40], s[:40], vh[:40] * f4("nan")),
    ):
        check_within(svd(backend(x), 40, init=init, tol=tol), x, 40, tol or 1e-5)


def test_a_good_start_is_used():
    x = planted(400, 200, SPECTRA["steep"]).astype(f4)
    cold = check_within(svd(x, 40, tol=0.05), x, 40, 0.05)
    assert check_within(svd(x, 40, tol=0.05, init=svd(x, 40)), x, 40, 0.05) < cold / 10


def test_tol_with_few_values_and_in_a_stack(backend):
    x = planted(900, 700, SPECTRA["gentle"]).astype(f4)
    check_within(svd(backend(x), 3, tol=0.01), x, 3, 0.01)
    stack = x[:60, :80].reshape(2, 30, 80)
    check(svd(backend(stack), 3, tol=0.01, init=svd(stack, 2)), stack, 3, 1e-4)


def test_a_gradient_is_exact_whatever_tol_is():
    torch = pytest.importorskip("torch")
    x = torch.tensor(planted(400, 200, SPECTRA["steep"]), requires_grad=True)
    check(svd(x, 40, tol=0.05), x, 40, 1e-8)
    needs_torch("2.9")
    compiled = torch.compile(svd, fullgraph=True, backend="eager")
    check(compiled(x.detach(), 40, tol=0.05), x, 40, 1e-8)


def test_refusals_of_tol_and_init():
    x = normal_rows(3, 5)
    for options, words in [
        ({"tol": 1}, "tol=1"),
        ({"tol": -0.1}, "tol=-0.1"),
        ({"init": svd(x.T, 2)}, r"shape \(5, 3\), but X has shape \(3, 5\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            svd(x, 2, **options)
    with pytest.raises(TypeError, match=r"\(U, S, Vh\)"):
        svd(x, 2, init=x)
    x[1, 4] = np.nan
    with pytest.raises(ValueError, match="row 1, column 4"):
        svd(x, 2, tol=0.1)


@pytest.mark.only("numpy", "torch", "cupy")
def test_tol_with_a_sparse_matrix(backend):
    x = (
        normal_rows(300, 200) * (normal_rows(300, 200, 1) > 1) / np.arange(1, 201)
    ).astype(f4)
    for each in (x, x.T):
        check_within(svd(sparse_maker(backend)(each), 40, tol=0.01), each, 40, 0.01)
