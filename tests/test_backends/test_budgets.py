"""What the device path asks of a GPU, counted. None of it depends on timing."""

from dataclasses import replace

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_each_close, f4, normal_rows, reference
from backends import host, in_float64
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA, pca
from anypca._data import matrix_of
from anypca._fit.plan import make_plan
from anypca._options import Options

torch = pytest.importorskip("torch")
from stand_ins import budgets, counting  # noqa: E402

pytestmark = pytest.mark.only("torch-as-h100", "torch-as-rtx", "torch-as-mps")


@pytest.mark.parametrize(
    ("n", "d", "kind", "launches"),
    [
        (2_000_000, 1_024, "float32", 250),
        (2_000_000, 1_024, "bfloat16", 400),
        (500_000, 4_096, "float32", 400),
    ],
)
def test_the_moments_pass(backend, n, d, kind, launches):
    counts, x = budgets.moments_pass(n, d, kind)
    assert counts.launches <= launches * (1 if in_float64(backend) else 2)
    assert counts.peak < x.nbytes / 4
    assert n * d * d / 2 < counts.multiplications < 0.57 * n * d * d
    assert counts.operations["cat"] == 1  # of the sample that gives the rough mean
    assert "clone" not in counts.operations


@pytest.mark.only("torch-as-h100", "torch-as-rtx")
def test_the_pass_on_tensor_cores(backend):
    needs_torch("2.8")
    counts, x = budgets.moments_pass(2_000_000, 1_024, "bfloat16", uncentred=True)
    assert counts.launches <= 400
    assert counts.peak < x.nbytes / 4
    assert "sub" not in counts.operations


@pytest.mark.parametrize("options", [{}, {"whiten": True}, {"k": 0.5}], ids=str)
def test_a_whole_fit(backend, options):
    counts, _ = budgets.fit(**options)
    if backend.has_float64:  # or else the moments themselves go to the host
        assert len(counts.reads) == 2
        assert max(counts.reads) <= 3 * 768
    # float32 products need their shifts dithered, and their error estimated by column.
    assert counts.launches <= (100 if in_float64(backend) else 120)


@pytest.mark.parametrize(("mean", "k"), [(0, 64), (100, 64), (0, 768), (100, 384)])
def test_transform(backend, mean, k):
    counts, x = budgets.transform(mean, k)
    assert ("sub" in counts.operations) == bool(mean)
    assert counts.launches <= 6
    assert counts.reads == [1]
    assert counts.traffic <= 4 * x.nbytes + 8 * 768 * k  # the matrix is read too


def test_the_gram_pass(backend):
    counts, x = budgets.gram_pass(1_024, 2_000_000)
    assert counts.launches <= 250 * (1 if in_float64(backend) else 2)
    assert counts.peak < x.nbytes / 4
    assert 1_024 * x.numel() / 2 < counts.multiplications < 0.57 * 1_024 * x.numel()
    assert not counts.operations.keys() & {"cat", "clone"}


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_a_large_input_is_projected_in_place(backend, kind):
    counts, x, scores = budgets.projection_pass(2_000_000, 1_024, 128, kind)
    assert counts.peak - scores.nbytes < x.nbytes / 4
    assert not counts.operations.keys() & {"cat", "clone"}
    assert ("copy_" in counts.operations) == (kind != "float32")  # to narrow the scores


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_partial_fit(backend, kind):
    counts, x = budgets.partial_fit(kind)
    assert counts.launches <= 6
    assert counts.reads == [1]
    assert counts.traffic <= 4 * x.nbytes + 8


@pytest.mark.only("torch-as-h100", "torch-as-rtx")
@pytest.mark.parametrize("k", [3, 10])
def test_every_eigh_of_a_stack_is_batched(backend, k):
    counts, x, result = budgets.stack(k)
    assert {shape[0] for shape in counts.eighs} == {len(x)}
    assert len(counts.eighs) <= 40
    right = [reference(one).variances[:k] for one in host(x[::21])]
    assert_each_close(result.explained_variance[::21], right, 1e-6)


@pytest.mark.only("torch-as-h100", "torch-as-rtx")
@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_a_longer_stack_takes_no_more_launches(backend, estimator):
    def counted(heads):
        x, mask = budgets.rows(2, heads, 300, 16), budgets.rows(2, 300) > 0
        fitted = estimator(0.9, stack_axis=1, feature_axis=-1)
        with counting.counting() as counts:
            fitted.fit(x, sample_weight=mask).select(2).orient(x, mask).transform(x)
        return counts.launches, len(counts.reads)

    counted(3)  # some constants are moved to the device only once
    assert counted(144) == counted(4)


@pytest.mark.only("torch-as-rtx")
@pytest.mark.parametrize("gradients", [False, True])
def test_no_eigh_takes_too_many_matrices(backend, gradients):
    x = budgets.rows(9000, 5, 3).requires_grad_(gradients)
    with counting.counting() as counts:
        variances = pca(x, 2).explained_variance
    assert {shape[0] for shape in counts.eighs} == {4096, 808}
    assert_each_close(variances[-1], reference(host(x[-1])).variances[:2], 1e-5)
    if gradients:
        alone = x[-1].detach().requires_grad_()
        (variances.sum() + pca(alone, 2).explained_variance.sum()).backward()
        assert_close_to_scale(x.grad[-1], alone.grad, 1e-5)


@pytest.mark.only("torch-as-h100")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["compile", "vmap", "vmap of grad"])
def test_no_traced_eigh_takes_too_many_matrices(backend, tracer):
    needs_torch("2.9")

    def first(x):
        return pca(x, 2).explained_variance[..., 0]

    def counted(graph, _):
        def run(*arguments):
            with counting.counting() as counts:
                results = graph(*arguments)
            eighs.extend(counts.eighs)
            return results

        return run

    x, eighs = budgets.rows(9000, 5, 3), []
    if tracer == "compile":
        found = torch.compile(first, fullgraph=True, backend=counted)(x)
    elif tracer == "vmap":
        found = counted(torch.vmap(first), None)(x)
    else:
        found = counted(torch.vmap(torch.func.grad_and_value(first)), None)(x)[1]
    assert {shape[0] for shape in eighs} == {4096, 808}
    right = np.linalg.svdvals(host(x) - host(x).mean(1, keepdims=True))[:, 0] ** 2 / 4
    assert_each_close(found, right, 1e-5)


@pytest.mark.only("torch-as-h100")
@pytest.mark.parametrize("shape", [(50_000, 42_000), (24_000, 60_000)], ids=str)
def test_a_matrix_too_large_for_the_cards_eigh_is_never_formed(backend, shape):
    x = torch.empty(shape, device="meta")  # no pass could read this
    data = matrix_of(x, None, fitting=True)
    options = Options(n_components=2000, center=True, standardize=False, ddof=1)
    assert make_plan(data, options, data.spec).solver == "krylov"
    with pytest.raises(
        ValueError, match="at most 23,000 rows.*at most 5,590 components"
    ):
        make_plan(data, replace(options, n_components=6000), data.spec)
    needs_torch("2.9")
    with pytest.raises(ValueError, match="traced fit.*at most 23,000 rows"):
        pca(x, 10)


@pytest.mark.only("torch-as-h100")
def test_each_route_keeps_to_the_size_of_the_cards_eigh(backend, monkeypatch):
    monkeypatch.setattr("anypca._backends.hardware._CUSOLVER_ROWS", 399)
    x = budgets.rows(900, 400)
    with counting.counting() as counts:
        found = PCA(3).fit(x).explained_variance_
        gappy = x.clone()
        gappy[0, 0] = np.nan
        PCA(3, missing="em").fit(gappy)
    assert max(shape[-1] for shape in counts.eighs) < 400
    assert_each_close(found, reference(host(x)).variances[:3], 1e-5)
    for fit in (
        lambda: PCA().fit(x),
        lambda: PCA(3, svd_solver="covariance_eigh").fit(x),
        lambda: PCA(3).fit_covariance(x.T @ x, 900),
        lambda: IncrementalPCA(3).partial_fit(x),
    ):
        with pytest.raises(ValueError, match="400 × 400.*at most 399 rows"):
            fit()


@pytest.mark.parametrize(
    "fit",
    [
        lambda x: PCA(3).fit(x),
        lambda x: PCA(3, standardize=True).fit(x, sample_weight=x[:, 0].abs()),
        lambda x: PCA(3, svd_solver="krylov").fit(x),
        lambda x: IncrementalPCA(3).fit(x),
    ],
    ids=["plain", "weighted", "krylov", "stream"],
)
def test_host_reads_do_not_grow_with_the_rows(backend, small_blocks, fit):
    seen = []
    for copies in (1, 3):
        x = backend(
            np.tile(normal_rows(5000, 8) * np.arange(1, 9), (copies, 1)).astype(f4)
        )
        with counting.counting() as counts:
            fit(x)
        seen.append(counts.reads)
    assert 0 < len(seen[1]) <= len(seen[0])
    assert max(seen[1]) <= 9 * 8
