"""`BatchWhitening`."""

import copy
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, f4, falling, normal_rows, planted, reference
from backends import host
from processes import on_two_ranks
from torch_releases import needs_torch

import anypca

torch = pytest.importorskip("torch")
BatchWhitening = anypca.torch.BatchWhitening
pytestmark = [
    pytest.mark.only("torch-cpu", "torch-cuda", "torch-mps", "torch-as-mps"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
X = falling(120, 6) + f4(100)
SAVED = Path(__file__).parents[1] / "saved"


def zca(x, mean=None, matrix=None, eps=1e-5):
    x = np.asarray(x, float)
    matrix = np.cov(x.T, ddof=0) if matrix is None else matrix
    values, vectors = np.linalg.eigh(matrix + eps * np.eye(len(matrix)))
    z = x - (x.mean(axis=0) if mean is None else mean)
    return z @ vectors / values**0.5 @ vectors.T


def on(x, *sizes, **options):
    return BatchWhitening(*sizes, **options, device=x.device, dtype=x.dtype)


def test_train_then_evaluate(backend):
    x, right = backend(X), np.cov(X.T.astype(float), ddof=0)
    layer = on(x, 6)
    assert_close_to_scale(layer(x), zca(X), 1e-5)
    assert_close_to_scale(layer.running_mean, 0.1 * X.mean(axis=0, dtype=float), 1e-6)
    assert_close_to_scale(layer.running_covariance, 0.9 * np.eye(6) + 0.1 * right, 1e-6)
    before = copy.deepcopy(layer.state_dict())
    moments = host(layer.running_mean), host(layer.running_covariance)
    assert_close_to_scale(layer.eval()(x), zca(X, *moments), 1e-5)
    assert_close_to_scale(layer(x[0]), zca(X, *moments)[0], 1e-5)
    assert all(before[name].equal(y) for name, y in layer.state_dict().items())


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_pooling_fewer_components_of_maps(backend, whiten):
    def maps(rows):
        return np.moveaxis(rows.reshape(12, 5, 2, -1), -1, 1)

    x, right = backend(maps(X)), maps(reference(X, ddof=0).scores(3, whiten))
    layer = on(x, 6, 3, whiten=whiten, whiten_eps=0, momentum=None, feature_axis=1)
    assert_close_to_scale(copy.deepcopy(layer)(x), right, 1e-4)
    for part in (x[:1], x[1:9], x[9:]):
        layer(part)
    assert layer.num_rows_tracked == 120
    assert_close_to_scale(layer.eval()(x).view(12, -1), right.reshape(12, -1), 1e-4)


@pytest.mark.parametrize(
    "rows",
    [
        normal_rows(9, 4),
        normal_rows(3, 5),
        np.r_[np.eye(3), -np.eye(3)],
        planted(8, 4, [2, 1, 1]),
    ],
)
@pytest.mark.parametrize("k", [None, 1])
def test_gradients(wide_backend, rows, k):
    if k and len(rows) == 6:
        pytest.skip("one of three equal variances has no derivative")
    x = wide_backend(rows).requires_grad_()
    layer = on(x, x.shape[1], k, whiten_eps=1e-2)
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x)


def test_a_batch_smaller_than_the_width_in_float32(wide_backend):
    rows, way, probe = (
        normal_rows(8, 32).astype(f4),
        normal_rows(8, 32, 1),
        normal_rows(8, 32, 2),
    )
    x = wide_backend(rows).requires_grad_()
    y = on(x, 32)(x)
    assert_close_to_scale(y, zca(rows), 1e-3)
    y.backward(wide_backend(probe.astype(f4)))
    slope = ((zca(rows + 1e-5 * way) - zca(rows - 1e-5 * way)) * probe).sum() / 2e-5
    assert_close_to_scale((host(x.grad) * way).sum(), slope, 2e-3)


def test_half_types_and_autocast(backend):
    x = backend(X - 100).bfloat16().requires_grad_()
    layer = on(x, 6).bfloat16()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x)
        y.abs().sum().backward()
    assert (y.dtype, layer.running_covariance.dtype) == (x.dtype, torch.float32)
    assert_close_to_scale(y, zca(host(x)), 2**-8)
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_batch_that_is_not_finite_leaves_the_moments(backend, value):
    x = backend(X)
    layer = on(x, 6)
    layer(x)
    before, x[3, 2] = copy.deepcopy(layer.state_dict()), value
    assert layer(x).isnan().all() or np.isfinite(value)
    assert all(before[name].equal(y) for name, y in layer.state_dict().items())


def test_evaluation_solves_once_yet_sees_every_write(monkeypatch):
    x, calls, real = torch.from_numpy(X), [], torch.linalg.eigh
    layer, other = BatchWhitening(6, momentum=1), BatchWhitening(6, momentum=1)
    layer(2 * x), other(x)
    monkeypatch.setattr(
        "anypca._backends.TorchSpec.eigh", lambda _, a: calls.append(1) or real(a)
    )
    with torch.inference_mode():
        layer.eval()(x), layer(x)
    layer(x.clone().requires_grad_()).sum().backward()
    assert len(calls) == 1
    for mine, theirs in zip(layer.buffers(), other.buffers(), strict=True):
        mine.data.copy_(theirs)
    assert_close_to_scale(layer(x), zca(X), 1e-4)


def test_resuming_from_a_checkpoint():
    rows = torch.from_numpy(np.loadtxt(SAVED / "rows.csv", delimiter=","))
    fresh = BatchWhitening(4, momentum=None, dtype=torch.float64)
    fresh.load_state_dict(torch.load(SAVED / "whitening-state-1.pt"))  # of rows[:5]
    for layer in (fresh, torch.load(SAVED / "whitening-1.pt", weights_only=False)):
        layer(rows[5:])
        assert_close_to_scale(layer.eval()(rows), zca(rows.numpy()), 1e-10)
    fresh.reset_running_stats()
    assert_close_to_scale(fresh(rows), rows, 1e-5)


@pytest.mark.only("torch-cpu", "torch-cuda")
def test_compile_and_export(backend):
    needs_torch("2.9")
    layer, eager = (on(backend(X), 6, momentum=None) for _ in "ab")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (X[:50], X[50:]):
        found, right = (backend(rows).requires_grad_() for _ in "ab")
        (compiled(found).abs().sum() + eager(right).abs().sum()).backward()
        assert_close_to_scale(found.grad, right.grad, 1e-4)
        assert_close_to_scale(compiled.eval()(found), eager.eval()(right), 1e-4)
        compiled.train(), eager.train()
    x = backend(X)
    program = torch.export.export(layer.eval(), (x,))
    assert "eigh" not in str(program.graph)
    assert_close_to_scale(program.module()(x), zca(X), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_two_compiled_layers_with_different_options():
    needs_torch("2.9")
    x = torch.from_numpy(X)
    for eps in (1e-5, 0.1, 0.3):
        layer = BatchWhitening(6, whiten_eps=eps)
        found = torch.compile(layer, fullgraph=True, backend="eager")(x)
        assert_close_to_scale(found, layer(x), 1e-5)


def test_onnx(tmp_path):
    runtime, layer = pytest.importorskip("onnxruntime"), BatchWhitening(6, momentum=1)
    layer(x := torch.from_numpy(X))
    torch.onnx.export(layer.eval(), (x,), tmp_path / "layer.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "layer.onnx")
    assert_close_to_scale(session.run(None, {"x": X})[0], zca(X), 1e-4)


def test_meta():
    needs_torch("2.9")
    layer, x = (
        BatchWhitening(6, 2, whiten=True).to("meta"),
        torch.empty(9, 6).to("meta"),
    )
    assert layer(x).shape == layer.eval()(x).shape == (9, 2)


def test_refusals():
    for call, cause in (
        (lambda: BatchWhitening(3, 4), "more than n_features"),
        (lambda: BatchWhitening(3, momentum=2), "momentum"),
        (lambda: BatchWhitening(3)(torch.ones(1, 3)), "more than 1 sample"),
        (lambda: BatchWhitening(3)(torch.ones(5, 4)), "4 features"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def run_rank(rank, store):
    dist, nn, rank = torch.distributed, torch.nn, int(rank)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    x, probe = (
        torch.from_numpy(normal_rows(12, 4) + 5),
        torch.from_numpy(normal_rows(12, 4, 1)),
    )

    def network(sync):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), BatchWhitening(4, sync=sync)).double()

    whole, shared = network(False), nn.parallel.DistributedDataParallel(network(True))
    for cut in (5, 1, 0):
        mine = slice(cut, None) if rank else slice(cut)
        rows, part = x.clone().requires_grad_(), x[mine].clone().requires_grad_()
        right, found = whole(rows), shared(part)
        # DistributedDataParallel averages the ranks' gradients.
        ((right * probe).sum() + 2 * (found * probe[mine]).sum()).backward()
        torch.testing.assert_close(found, right[mine])
        torch.testing.assert_close(part.grad / 2, rows.grad[mine])
    torch.testing.assert_close(shared.module[0].weight.grad, whole[0].weight.grad)
    torch.testing.assert_close(shared.module.state_dict(), whole.state_dict())
    apart = nn.parallel.DistributedDataParallel(network(False))
    (apart(x[rank::2]).abs().sum() + apart(x[rank::3]).abs().sum()).backward()
    dist.barrier()  # an old torch can hang if gloo is still releasing a tensor
    dist.destroy_process_group()


def test_two_ranks_equal_one_process(tmp_path):
    on_two_ranks(run_rank, tmp_path)


ONE_HUGE_DIRECTION = (normal_rows(4096, 32) + 3000 * normal_rows(4096, 1, 1)).astype(f4)


@pytest.mark.parametrize("momentum", [1.0, None])
def test_evaluation_keeps_small_variances_beside_a_huge_one(wide_backend, momentum):
    x = wide_backend(ONE_HUGE_DIRECTION)
    layer, wide = on(x, 32, momentum=momentum), on(x, 32, momentum=momentum).double()
    for each in (layer, layer, wide):
        each(x)
    loaded, narrowed = on(x, 32), on(x, 32)
    loaded.load_state_dict(layer.state_dict())
    narrowed.load_state_dict(wide.state_dict())
    for each in (
        layer,
        loaded,
        narrowed,
        wide.float(),
        copy.deepcopy(layer).double().float(),
    ):
        assert_close_to_scale(each.eval()(x), zca(ONE_HUGE_DIRECTION), 2e-3)


def test_a_rounded_running_covariance_amplifies_nothing(backend):
    x = backend(ONE_HUGE_DIRECTION)
    (layer := on(x, 32, momentum=1.0))(x)
    older = {k: v for k, v in layer.state_dict().items() if not k.endswith("_lo")}
    layer.load_state_dict(older)
    assert host(layer.eval()(x)).var(axis=0).sum() <= 32
    layer.train()(x)
    layer.running_covariance.copy_(torch.eye(32))  # its low digits no longer belong
    layer.running_mean.zero_()
    assert_close_to_scale(layer.eval()(x), ONE_HUGE_DIRECTION, 1e-4)


@pytest.mark.parametrize("options", [{}, {"whiten_eps": 0.0}, {"whiten": True}])
def test_the_rounding_of_low_rank_rows_is_not_amplified(backend, options):
    x = backend((normal_rows(200, 20) @ normal_rows(20, 64, 1) * 1e4).astype(f4))
    layer = on(x, 64, momentum=1.0, **options)
    for y in (layer(x), layer.eval()(x)):
        assert 19.9 < host(y).var(axis=0).sum() < 22  # 64 if all were whitened


@pytest.mark.parametrize("momentum", [1.0, None])
def test_tiny_units_do_not_cancel_against_the_first_identity(backend, momentum):
    x = backend((X - 100) * f4(1e-9))
    layer = on(x, 6, momentum=momentum, whiten_eps=0.0)
    assert_close_to_scale(layer(x), layer.eval()(x), 1e-4)


def test_the_state_with_the_rounding_of_half_types_opens():
    layer = BatchWhitening(5, whiten=True, whiten_eps=0)
    layer.load_state_dict(torch.load(SAVED / "whitening-state-3.pt"))
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    x = torch.tensor(np.c_[rows, rows[:, :2].sum(axis=1)]).half()
    assert host(layer.eval()(x)).std(axis=0).round(2).tolist() == [1, 1, 1, 1, 0]


def test_the_state_with_low_digits_opens():
    layer = BatchWhitening(32)
    layer.load_state_dict(torch.load(SAVED / "whitening-state-2.pt"))
    y = layer.eval()(torch.from_numpy(ONE_HUGE_DIRECTION))
    assert_close_to_scale(y, zca(ONE_HUGE_DIRECTION), 2e-3)
