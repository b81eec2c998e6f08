"""`PCALayer`."""

import copy
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, f4, falling, normal_rows, reference
from torch_releases import needs_torch

import anypca
from anypca import PCA, IncrementalPCA

torch = pytest.importorskip("torch")
PCALayer = anypca.torch.PCALayer
pytestmark = pytest.mark.only("torch-cpu", "torch-cuda", "torch-mps")
X = falling(120, 6)
SAVED = Path(__file__).parents[1] / "saved"


def maps(rows):
    return np.moveaxis(rows.reshape(4, 5, 6, -1), -1, 1)


def layer_for(x, **options):
    return PCALayer.from_pca(PCA(3, **options).fit(x))


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize("whiten", [False, True, "zca"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_there_and_back(backend, estimator, whiten, offset):
    x, right = backend(maps(X + offset)), reference(X + offset, standardize=True)
    fitted = estimator(3, whiten=whiten, standardize=True, feature_axis=1).fit(x)
    fresh = PCALayer(6, 3).to(x.device)
    fresh.load_state_dict(PCALayer.from_pca(fitted).state_dict())
    rows = right.scores(3) @ right.components[:3] * right.scale + right.mean
    for layer in (PCALayer.from_pca(fitted), fresh, copy.deepcopy(fresh)):
        assert backend.holds(layer(x), f4)
        assert not list(layer.parameters())
        assert_close_to_scale(layer(x), maps(right.scores(3, whiten)), 2e-5)
        assert_close_to_scale(layer.inverse(layer(x)), maps(rows), 1e-5)


def test_a_numpy_fit_moves_and_narrows(backend):
    rows = (X + 1e4).astype(float)
    x = backend(rows.astype(f4))
    layer = layer_for(rows).to(x.device, torch.float32)
    assert_close_to_scale(layer(x), reference(rows).scores(3), 1e-5)
    assert_close_to_scale(layer(x[0]), reference(rows).scores(3)[0], 1e-5)


def test_a_float64_state_narrows_on_load():
    rows, layer = (X + 1e4).astype(float), PCALayer(6, 3)
    layer.load_state_dict(layer_for(rows).state_dict())
    assert_close_to_scale(
        layer(torch.from_numpy(rows).float()), reference(rows).scores(3), 1e-5
    )


def arrive(route, layer, source):
    for name, buffer in source.named_buffers():
        if route == "copy":
            layer.get_buffer(name).data.copy_(buffer)
        elif route == "set":
            setattr(layer, name, buffer)
        elif route == "table":
            layer._buffers[name] = buffer
        else:
            layer.load_state_dict({name: buffer}, strict=False, assign=True)
    return layer


routes = pytest.mark.parametrize("route", ["copy", "set", "table", "one at a time"])


@routes
@pytest.mark.parametrize("used", [False, True])
def test_buffers_that_arrive_by_other_routes(route, used):
    layer, x = PCALayer(6, 3), torch.from_numpy(X + 1000)
    if used:
        (layer := layer_for(X - X.mean(axis=0)))(x)
    assert_close_to_scale(
        arrive(route, layer, layer_for(x))(x), reference(X + 1000).scores(3), 1e-5
    )


@routes
@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_export_after_loading_buffer_by_buffer(route, whiten):
    x = torch.from_numpy(maps(X + 1000).copy())
    layer = PCALayer(6, 3, zca=whiten == "zca" and route == "copy")
    arrive(route, layer, layer_for(x, whiten=whiten, feature_axis=1))
    found = torch.export.export(layer, (x,)).module()(x)
    assert_close_to_scale(found, maps(reference(X + 1000).scores(3, whiten)), 2e-5)


class Anomalies(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        layer = self.layer
        return layer(x), layer.residual(x), layer.hotelling_t2(x), layer.q_residuals(x)


def anomalies(rows):
    right = reference(rows, standardize=True)
    rest = right.z - right.scores(3) @ right.components[:3]
    t2, q = ((y**2).sum(axis=1).reshape(4, 5, 6) for y in (right.scores(3, True), rest))
    return maps(right.scores(3, "zca")), maps(rest * right.scale), t2, q


def test_residuals_and_anomaly_scores(backend):
    x = backend(maps(X + 1000))
    model = Anomalies(layer_for(x, whiten="zca", standardize=True, feature_axis=1))
    for found, right in zip(model(x), anomalies(X + 1000), strict=True):
        assert_close_to_scale(found, right, 2e-5)
    types = [y.dtype for y in model(x.bfloat16())]
    assert types == [torch.bfloat16] * 2 + [torch.float32] * 2


def test_other_input_types(wide_backend):
    layer = layer_for(wide_backend(X))
    assert layer(wide_backend(X).double()).dtype == torch.float64
    whole = wide_backend((9 * X).astype(int))
    assert_close_to_scale(layer(whole), layer(whole.float()), 0)


@pytest.mark.parametrize("kind", ["half", "bfloat16"])
def test_half_types_give_right_output(backend, kind):
    rows = X * np.array([1, 1, 1, 1, 1, 1e-5], f4)  # a gain beyond float16
    layer = PCALayer.from_pca(PCA(whiten=True).fit(backend(rows)))
    x = getattr(backend(rows), kind)()
    found = getattr(copy.deepcopy(layer), kind)()(x)
    assert found.dtype == x.dtype
    assert_close_to_scale(found, layer(x.float()), torch.finfo(x.dtype).eps)


def test_half_that_would_overflow_is_refused(backend):
    layer = layer_for(backend(1e5 * X)).half()
    for method, width in ((layer, 6), (layer.inverse, 3)):
        with pytest.raises(ValueError, match="overflow float16"):
            method(backend(X[:, :width]).half())


def test_half_whose_own_rounding_would_overflow_is_refused():
    rows = np.c_[X, X.sum(axis=1, dtype=float) + 1e-8 * normal_rows(120, 1)[:, 0]]
    layer = PCALayer.from_pca(PCA(whiten=True).fit(rows)).half()
    with pytest.raises(ValueError, match="overflow float16"):
        layer(torch.from_numpy(rows).half())


def test_autocast_costs_no_digits(backend):
    x = backend(X)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close_to_scale(layer_for(x)(x), reference(X).scores(3), 1e-5)


def test_forward_reads_nothing_from_the_device():
    layer = layer_for(X + 100, whiten="zca").to("meta")
    assert layer.inverse(layer(torch.empty(9, 6, device="meta"))).shape == (9, 6)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_to_linear(backend, whiten):
    state = torch.get_rng_state()
    linear = layer_for(backend(X + 2), whiten=whiten).to_linear()
    assert type(linear) is torch.nn.Linear
    assert_close_to_scale(linear(backend(X + 2)), reference(X).scores(3, whiten), 1e-4)
    assert state.equal(torch.get_rng_state())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("offset", [0, 1000])
def test_compile_and_export(backend, offset):
    x = backend(maps(X + offset))
    layer = layer_for(x, whiten=True, feature_axis=1)
    for form in (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.export.export(layer, (x,)).module(),
    ):
        assert_close_to_scale(
            form(x), maps(reference(X + offset).scores(3, True)), 2e-5
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    x, path = maps(X + 1000).copy(), tmp_path / "layer.onnx"
    source = layer_for(x, whiten="zca", standardize=True, feature_axis=1)
    model = Anomalies(arrive("table", PCALayer(6, 3), source)).eval()
    sizes = {"dynamic_shapes": [{0: "batch"}], "verbose": False}
    if not dynamo:
        sizes = {"dynamic_axes": {"x": {0: "batch"}}, "input_names": ["x"]}
    torch.onnx.export(model, (torch.from_numpy(x[:2]),), path, dynamo=dynamo, **sizes)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for pair in zip(session.run(None, {"x": x}), anomalies(X + 1000), strict=True):
        assert_close_to_scale(*pair, 2e-5)


def test_refusals():
    x, layer, empty = torch.from_numpy(X), layer_for(X), PCALayer(6, 3)
    empty.load_state_dict(PCALayer(6, 3).state_dict())
    for call, cause in (
        (lambda: empty(x), "not fitted"),
        (empty.to_linear, "not fitted"),
        (lambda: PCALayer.from_pca(PCA()), "not fitted"),
        (lambda: layer(x[:, :5]), "5 features"),
        (lambda: layer(x * 1j), "Complex"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(TypeError, match="takes a torch tensor; got ndarray"):
        layer(X)


def test_a_jagged_tensor():
    needs_torch("2.9")
    x = torch.nested.nested_tensor([X[:9], X[9:]], layout=torch.jagged)
    assert_close_to_scale(layer_for(X)(x).values(), reference(X).scores(3), 1e-5)
    with pytest.raises(TypeError, match=r"x.values\(\)"):
        anypca.torch.BatchWhitening(6)(x)


def test_a_frame_is_refused_with_its_conversion():
    frame = pytest.importorskip("pandas").DataFrame(X)
    for layer in (layer_for(X), anypca.torch.BatchWhitening(6)):
        with pytest.raises(TypeError, match=r"got DataFrame.*torch.tensor\(x.to_numpy"):
            layer(frame)


@pytest.mark.parametrize("name", ["PCA", "IncrementalPCA"])
@pytest.mark.parametrize("module", ["sklearn.decomposition", "anypca.sklearn"])
@pytest.mark.parametrize("whiten", [False, True])
def test_a_fit_by_scikit_learn(name, module, whiten):
    pytest.importorskip("sklearn")
    kind, rows = getattr(pytest.importorskip(module), name), X.astype(float) + 100
    fitted = kind(3, whiten=whiten).fit(rows)
    layer, scores = PCALayer.from_pca(fitted), fitted.transform(rows)
    assert_close_to_scale(layer(torch.from_numpy(rows)), scores, 1e-10)
    back = layer.inverse(torch.from_numpy(scores))
    assert_close_to_scale(back, fitted.inverse_transform(scores), 1e-10)
    with pytest.raises(ValueError, match="not fitted"):
        PCALayer.from_pca(kind())


def test_a_bad_state_changes_nothing():
    layer = layer_for(X)
    good = layer_for(2 * X).state_dict()
    for state, cause in (
        (layer_for(X[:, :5]).state_dict(), "Build one that size"),
        (good | {"settings": good["settings"] + 1}, "newer format"),
        (good | {"matrix": good["matrix"] / 0}, "not finite"),
        (good | {"matrix": good["matrix"].bfloat16()}, "half precision"),
        ({k: v for k, v in good.items() if k != "bias"}, "lacks bias"),
    ):
        with pytest.raises(ValueError, match=cause):
            layer.load_state_dict(state, strict=False)
    assert_close_to_scale(layer(torch.from_numpy(X)), reference(X).scores(3), 1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_saved_formats(version):
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    x, right = torch.from_numpy(rows), reference(rows, standardize=True).scores(2, True)
    fresh, again = (PCALayer(4, 2, dtype=torch.float64) for _ in "ab")
    fresh.load_state_dict(torch.load(SAVED / f"layer-state-{version}.pt"))
    whole = torch.load(SAVED / f"layer-{version}.pt", weights_only=False)
    again.load_state_dict(whole.state_dict())
    for layer in (fresh, whole, again):
        assert_close_to_scale(layer(x), right, 1e-12)
        if version > 1:
            assert_close_to_scale(layer.hotelling_t2(x), (right**2).sum(axis=1), 1e-12)
        else:
            with pytest.raises(ValueError, match="format 1"):
                layer.hotelling_t2(x)
