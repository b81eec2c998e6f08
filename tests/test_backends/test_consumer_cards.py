"""On a card with slow float64, large products stay in float32, with TF32 on or off."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache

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
from cases import REACH, pick, run_cases
from hostile import COLUMNS, DISTORTIONS, hostile_rows, with_near_copies
from real_spectra import SPECTRA, like_real
from stand_ins import cards
from steps import record_steps
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA
from anypca._backends import spec_of, split
from anypca._fit import plan

pytestmark = pytest.mark.only(
    "torch-as-rtx", "torch-cuda", "cupy", "torch-cuda-consumer", "cupy-consumer"
)
counted = pytest.mark.only("torch-as-rtx", "torch-as-t4")
# The fake TF32 is slow, so the real spectra are taken at two thirds of their width.
N = 8192


@pytest.fixture(params=["TF32 off", "TF32 on"])
def lowered(request, backend):
    """Set the switch, and say whether the card then rounds its factors."""
    hardware = spec_of(backend(np.ones(1, f4))).hardware
    if not hardware.slow_float64:
        pytest.skip("this card multiplies in float64; its -consumer backend does not")
    is_on = request.param == "TF32 on"
    with cards.tf32(backend) if is_on else nullcontext():
        yield is_on and not hardware.ignores_tf32


@contextmanager
def mostly_in_float32(backend, x):
    """Assert that 5% at most of the multiplications over rows like `x` are in float64."""
    if "-as-" not in backend.name:  # only the fake cards can count
        yield
        return
    from stand_ins.counting import counting

    with counting(larger_than=2 * x.shape[1] ** 2) as counts:
        yield
    assert counts.multiplications_in[64] <= 0.05 * counts.multiplications_in[32] > 0


@cache
def rows_and_answer(name):
    x = like_real(name, N, d=2 * max(SPECTRA[name].variances) // 3)
    return x, reference(x)


def assert_keeps_promise(found, right):
    right = right[: len(found)]
    covered = right >= REACH[f4] ** 2 * right[0]
    assert_each_close(host(found)[covered], right[covered], PROMISE[f4])


def test_the_switch_spoils_a_plain_product(backend, lowered):
    z = normal_rows(64, 64).astype(f4)
    error = abs(host(backend(z) @ backend(z)) - host(z) @ host(z)).max()
    assert (error > 1e-3) == lowered


@counted
@pytest.mark.parametrize("k", [16, 128, None])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_budget_of_a_tall_fit(backend, lowered, name, k):
    from stand_ins import budgets

    counts, x = budgets.planned_pass(name, k)
    bare = x.numel() * x.shape[1]
    assert bare / 2 < counts.multiplications_in[32] <= (2.5 if lowered else 0.75) * bare
    if (name, k, lowered) == (
        "image patches",
        None,
        False,
    ):  # only deflation resolves it
        assert counts.multiplications_in[32] > 0.6 * bare
    assert counts.multiplications_in[64] <= 0.001 * bare
    assert len(counts.reads) == (0 if lowered or k == 16 else 1)
    assert counts.launches <= (4500 if lowered else 700)
    assert counts.peak < x.nbytes / 4


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("name", SPECTRA)
def test_all_components_stay_in_float32(backend, lowered, monkeypatch, name, sampled):
    if sampled and lowered:
        pytest.skip("under TF32 no sample is taken")
    monkeypatch.setattr(plan, "SAMPLED_WORK", 0 if sampled else np.inf)
    steps, (x, right) = record_steps(monkeypatch), rows_and_answer(name)
    with mostly_in_float32(backend, x):
        found = PCA().fit(backend(x)).explained_variance_
    assert_keeps_promise(found, right.variances)
    assert steps.names[0] in (("probed", "deflated") if sampled else ("split",))
    # In so few rows, no float32 product can vouch for the last variances of image patches.
    if sampled and name == "image patches":
        assert steps.names[1:] == ["solve", "split", "solve"]
    else:
        assert steps.names[1:] in (["solve"], ["solve", "tail"])


@pytest.mark.parametrize("k", [32, None])
@pytest.mark.parametrize("name", SPECTRA)
def test_a_stream(backend, lowered, name, k):
    x, right = rows_and_answer(name)
    stream = IncrementalPCA(k)
    with mostly_in_float32(backend, x):
        stream.fit_batches(map(backend, np.split(x, 2)))
    assert_keeps_promise(stream.explained_variance_, right.variances)
    assert (
        abs(host(stream.explained_variance_) - right.variances[:k]).max()
        <= stream.error_bound_
    )


def test_a_streams_null_direction_may_gain_variance_later(backend, lowered):
    x = planted(N, 256, np.r_[np.ones(255), 0])
    null = reference(x).components[-1]
    x[N // 2 :] += 2e-4 * normal_rows(N // 2, 1, 7) * null
    x = x.astype(f4)
    stream = IncrementalPCA().fit_batches(map(backend, np.split(x, 2)))
    # It keeps one `eps` for all directions, so it cannot know that this one is right.
    with pytest.warns(RuntimeWarning, match="past the first 255 may be off"):
        assert_keeps_promise(stream.explained_variance_, reference(x).variances)


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_projections(backend, lowered, whiten):
    x, right = rows_and_answer("image patches")
    fitted, rows = PCA(200, whiten=whiten).fit(x.astype(float)), backend(x[:2048])
    with mostly_in_float32(backend, x):
        scores, frozen = fitted.transform(rows), fitted.to_projection().transform(rows)
        back, residual = fitted.inverse_transform(scores), fitted.residual(rows)
    for each in (scores, frozen):
        assert backend.holds(each, f4)
        assert_close_to_scale(
            each, right.scores(200, whiten)[:2048], 1e-4 if whiten else 2e-6
        )
    assert_close_to_scale(host(back) + host(residual), x[:2048], 1e-5)


@pytest.mark.only("torch-as-rtx", "torch-cuda")
def test_a_projection_passes_whole_gradients(backend, lowered):
    x, _ = rows_and_answer("image patches")
    fitted, rows = PCA(200).fit(x), backend(x[:2048]).requires_grad_()
    fitted.transform(rows)[:, 199].sum().backward()
    assert_close_to_scale(rows.grad[0], fitted.components_[199], 2e-6)


@pytest.mark.only("torch-as-rtx", "torch-cuda")
@pytest.mark.parametrize("name", ["image patches", "token activations"])
def test_batch_whitening(backend, lowered, name):
    from anypca.torch import BatchWhitening

    x = rows_and_answer(name)[0][:2048]
    rows, right = backend(x).requires_grad_(), reference(x, ddof=0)
    layer = BatchWhitening(x.shape[1], whiten_eps=0, momentum=1, device=rows.device)
    with mostly_in_float32(backend, x):
        white = layer(rows)
        white[:, 0].pow(3).sum().backward()
    assert_close_to_scale(white, right.scores(x.shape[1], "zca"), 1e-4)
    exact = backend(host(x)).requires_grad_()
    assert_close_to_scale(layer.eval()(rows), layer.double()(exact), 1e-4)
    layer.train()(exact)[:, 0].pow(3).sum().backward()
    # The backward pass follows the switch, as that of any layer does.
    assert_close_to_scale(rows.grad, exact.grad, 0.1 if lowered else 1e-3)


@pytest.mark.only("torch-as-rtx", "torch-cuda")
def test_batch_whitening_of_a_steeper_spectrum_takes_float64(backend, lowered):
    from anypca.torch import BatchWhitening

    x = (100 * normal_rows(4096, 1, 1) + 0.01 * normal_rows(4096, 128)).astype(f4)
    rows = backend(x)
    white = BatchWhitening(128, whiten_eps=0, device=rows.device)(rows)
    assert_close_to_scale(white, reference(x, ddof=0).scores(128, "zca"), 0.01)


@pytest.mark.only("torch-as-rtx")
def test_batch_whitening_evaluates_alike_under_vmap(backend, lowered):
    needs_torch("2.9")
    import torch

    from anypca.torch import BatchWhitening

    rows = backend(planted(600, 24, np.geomspace(1, 0.01, 24)).astype(f4))
    layer = BatchWhitening(24, momentum=1)
    layer(rows)
    mapped = torch.vmap(layer.eval())(rows.reshape(6, 100, 24))
    assert_close_to_scale(mapped.reshape(600, 24), layer(rows), 1e-5)


@counted
@pytest.mark.parametrize("d", [1024, 4096, 16_384])
def test_batch_whitening_holds_little_beside_its_batch(backend, lowered, d):
    import torch
    from stand_ins.counting import counting

    from anypca.torch._whitening import _kernels, _Sums

    x = torch.empty(65_536, d, device="meta")
    kernel = _kernels(torch.empty(1, 1).expand(x.shape), False, False)[0]
    kernel = replace(kernel, products=spec_of(x).with_bits(kernel.products.bits))
    splits = kernel.name == "split"
    assert splits == (d < 16_384)
    with counting() as counts:
        _Sums.forward(x, kernel)
    assert counts.peak < (1.5 if splits else 3.5) * x.nbytes


@pytest.mark.only("torch-as-rtx")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["float32", "tf32"])
def test_batch_whitening_compiles(backend, monkeypatch, kind):
    needs_torch("2.9")
    import torch

    from anypca.torch import BatchWhitening

    monkeypatch.setattr(split, "LEAST_WORK", 0)
    # The fake TF32 products cannot be compiled, so anypca is only told of the switch.
    monkeypatch.setattr(
        type(spec_of(backend(np.ones(1)))), "matmul_type", lambda _: kind
    )
    layer = BatchWhitening(6, whiten_eps=0)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for n in (50, 70):
        x = normal_rows(n, 6).astype(f4)
        rows, again = (backend(x).requires_grad_() for _ in range(2))
        white = compiled(rows)
        assert_close_to_scale(white, reference(x, ddof=0).scores(6, "zca"), 1e-5)
        (white.pow(3).sum() + layer(again).pow(3).sum()).backward()
        assert_close_to_scale(rows.grad, again.grad, 1e-5)


def test_what_split_products_cannot_resolve_takes_float64(
    backend, lowered, monkeypatch
):
    steps = record_steps(monkeypatch)
    x = planted(5000, 130, np.geomspace(1, 1.5e-4, 130)).astype(f4)
    right = reference(x).variances
    assert_keeps_promise(PCA().fit(backend(x)).explained_variance_, right)
    # Under TF32 a thin product is in float64 too, so it is enough.
    later = ["tail"] if lowered else ["float64", "solve"]
    assert steps.names == ["split", "solve", *later]
    assert_keeps_promise(IncrementalPCA().fit(backend(x)).explained_variance_, right)


@pytest.mark.only("torch-as-rtx")
def test_a_split_covariance_replaces_krylov_in_float64(backend, lowered, monkeypatch):
    monkeypatch.setattr(plan, "choose", lambda shape: "krylov")
    steps = record_steps(monkeypatch)
    x = planted(3000, 200, np.r_[1, 1e-3 * np.arange(1, 200) ** -0.5]).astype(f4)
    fitted = PCA(3).fit(backend(x))
    assert_keeps_promise(fitted.explained_variance_, reference(x).variances)
    assert (fitted.solver_, steps.names[-2]) == ("covariance_eigh", "split")
    assert PCA(3, svd_solver="krylov").fit(backend(x)).solver_ == "krylov"


@pytest.mark.parametrize("standardize", [False, True])
def test_dead_and_huge_columns_take_one_pass(
    backend, lowered, monkeypatch, standardize
):
    monkeypatch.setattr(plan, "SAMPLED_WORK", 0)
    steps = record_steps(monkeypatch)
    x = (normal_rows(5000, 130) * np.r_[1e-33, 0, np.ones(128)]).astype(f4)
    found = PCA(100, standardize=standardize).fit(backend(x)).explained_variance_
    assert steps.names[1:] == ["solve"]
    assert_keeps_promise(found, reference(x, standardize=standardize).variances)
    x[7, 3] = np.nan
    with pytest.raises(ValueError, match="NaN.*row 7, column 3"):
        PCA(100).fit(backend(x))


def test_hostile_rows_keep_the_promise(backend, lowered, cases, monkeypatch):
    monkeypatch.setattr(split, "LEAST_WORK", 0)

    def run(rng, notes):
        names = [pick(rng, list(DISTORTIONS)) for _ in range(pick(rng, (1, 1, 2)))]
        n, d = pick(rng, [(1500, 130), (6000, 130), (9000, 40)])
        x, k = hostile_rows(rng, n, d, names).astype(f4), pick(rng, (None, 20, d // 2))
        options = {"center": rng.random() < 0.85, "standardize": rng.random() < 0.25}
        w = pick(rng, (None, None, rng.lognormal(0, 1, n), rng.random(n) < 0.5))
        monkeypatch.setattr(plan, "SAMPLED_WORK", pick(rng, (0, np.inf)))
        notes.extend([names, x.shape, k, options, plan.SAMPLED_WORK])
        right = reference(x, w, **options).variances
        fitted = PCA(k, **options).fit(backend(x), sample_weight=w)
        assert_keeps_promise(fitted.explained_variance_, right)
        stream = IncrementalPCA(k, **options).fit(backend(x), sample_weight=w)
        assert_keeps_promise(stream.explained_variance_, right)

    run_cases(cases, run)


@pytest.mark.parametrize("kind", COLUMNS)
def test_split_products_bound_an_error_in_a_few_columns(
    backend, lowered, cases, kind, monkeypatch
):
    monkeypatch.setattr(split, "LEAST_WORK", 0)
    steps = record_steps(monkeypatch)

    def run(rng, notes):
        x = rng.standard_normal((pick(rng, (3000, 9000)), 40))
        x = with_near_copies(rng, x, pick(rng, (2, 3)), kind, depth=6).astype(f4)
        steps.clear()
        found, right = PCA().fit(backend(x)).explained_variance_, reference(x).variances
        assert_keeps_promise(found, right)
        assert steps.names[0] == "split"
        status = steps.solutions[0].status
        # Scaling rounds each row as float32 does, which the estimate leaves out.
        of_rows = 2.0**-23 * np.sqrt(right[0] * right)
        assert (abs(status.values - right) <= status.errors + of_rows).all()

    run_cases(list(cases)[::2], run)


@pytest.mark.parametrize("rows", ["normal", "binary", "two rows", "outlier"])
@pytest.mark.parametrize("claimed_rows", [1, 2**30], ids=["few", "many"])
def test_split_products_are_within_their_error(backend, lowered, rows, claimed_rows):
    # Two runs and a ragged one.
    z = normal_rows(2 * split.RUN + 100, 70) + normal_rows(2 * split.RUN + 100, 1, 1)
    if rows == "outlier":
        z[0] *= 1e4
    z = {"binary": 0.3 * (z > 0), "two rows": z[np.arange(len(z)) % 2]}.get(rows, z)
    z[:, -1] = z[:, 0] - z[:, 1]
    z = (z * np.geomspace(1e-25, 1e25, 70)).astype(f4)
    x, r = backend(z), backend(np.ones((len(z), 1), f4))
    how = split.method_for(spec_of(x), claimed_rows, 70)
    products, sums = split.scatter(spec_of(x), [(x, r)], 70, how)
    # Scaling the columns rounds each entry, which moves the rows and not the products.
    z, lengths = host(z), np.linalg.norm(host(z), axis=0)
    errors = (host(products) - z.T @ z) / lengths / lengths[:, None]
    averages = rows == "normal" and (how.splits_fractions or not lowered)
    assert abs(errors).max() < (2**-26 if averages else 2**-22)
    assert abs((host(sums)[0] - z.sum(axis=0)) / lengths).max() < 2**-22 * len(z) ** 0.5
    # So along a direction of no variance, only the error of the products is left.
    null = np.linalg.svd(z / lengths, full_matrices=False)[2][-1]
    assert abs(null @ errors @ null) < 32 * how.eps
