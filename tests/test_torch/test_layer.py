"""`PCALayer`."""

import copy
from pathlib import Path

import numpy as np
import pytest
from answers import G, f4, falling, near, reference
from backends import host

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
        near(layer(x), maps(right.scores(3, whiten)), 2e-5)
        near(layer.inverse(layer(x)), maps(rows), 1e-5)


def test_a_numpy_fit_moves_and_narrows(backend):
    rows = (X + 1e4).astype(float)
    x = backend(rows.astype(f4))
    layer = layer_for(rows).to(x.device, torch.float32)
    near(layer(x), reference(rows).scores(3), 1e-5)
    near(layer(x[0]), reference(rows).scores(3)[0], 1e-5)


def test_a_float64_state_narrows_on_load():
    rows, layer = (X + 1e4).astype(float), PCALayer(6, 3)
    layer.load_state_dict(layer_for(rows).state_dict())
    near(layer(torch.from_numpy(rows).float()), reference(rows).scores(3), 1e-5)


@pytest.mark.parametrize("route", ["copy", "set", "one at a time"])
@pytest.mark.parametrize("fitted", [False, True])
def test_buffers_that_arrive_by_other_routes(route, fitted):
    layer = layer_for(X - X.mean(axis=0)) if fitted else PCALayer(6, 3)
    for name, buffer in layer_for(X + 200).named_buffers():
        if route == "copy":
            layer.get_buffer(name).copy_(buffer)
        elif route == "set":
            setattr(layer, name, buffer)
        else:
            layer.load_state_dict({name: buffer}, strict=False, assign=True)
    near(layer(torch.from_numpy(X + 200)), reference(X + 200).scores(3), 1e-5)


def test_other_input_types(wide_backend):
    layer = layer_for(wide_backend(X))
    assert layer(wide_backend(X).double()).dtype == torch.float64
    whole = wide_backend((9 * X).astype(int))
    near(layer(whole), layer(whole.float()), 0)


@pytest.mark.parametrize("kind", ["half", "bfloat16"])
def test_half_types_give_right_output(backend, kind):
    rows = X * np.array([1, 1, 1, 1, 1, 1e-5], f4)  # a gain beyond float16
    layer = PCALayer.from_pca(PCA(whiten=True).fit(backend(rows)))
    x = getattr(backend(rows), kind)()
    found = getattr(copy.deepcopy(layer), kind)()(x)
    assert found.dtype == x.dtype
    near(found, layer(x.float()), torch.finfo(x.dtype).eps)


def test_half_that_would_overflow_is_refused(backend):
    layer = layer_for(backend(1e5 * X)).half()
    for method, width in ((layer, 6), (layer.inverse, 3)):
        with pytest.raises(ValueError, match="overflow float16"):
            method(backend(X[:, :width]).half())


def test_half_whose_own_rounding_would_overflow_is_refused():
    rows = np.c_[X, X.sum(axis=1, dtype=float) + 1e-8 * G(120, 1)[:, 0]]
    layer = PCALayer.from_pca(PCA(whiten=True).fit(rows)).half()
    with pytest.raises(ValueError, match="overflow float16"):
        layer(torch.from_numpy(rows).half())


def test_autocast_costs_no_digits(backend):
    x = backend(X)
    with torch.autocast(x.device.type, torch.bfloat16):
        near(layer_for(x)(x), reference(X).scores(3), 1e-5)


def test_forward_reads_nothing_from_the_device():
    layer = layer_for(X + 100, whiten="zca").to("meta")
    assert layer.inverse(layer(torch.empty(9, 6, device="meta"))).shape == (9, 6)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_to_linear(backend, whiten):
    state = torch.get_rng_state()
    linear = layer_for(backend(X + 2), whiten=whiten).to_linear()
    assert type(linear) is torch.nn.Linear
    near(linear(backend(X + 2)), reference(X).scores(3, whiten), 1e-4)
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
        near(form(x), maps(reference(X + offset).scores(3, True)), 2e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    x, path = maps(X + 1000).copy(), tmp_path / "layer.onnx"
    layer = layer_for(x, whiten="zca", standardize=True, feature_axis=1).eval()
    example = (torch.from_numpy(x[:2]),)
    torch.onnx.export(
        layer, example, path, dynamic_shapes=[{0: "batch"}], verbose=False
    )
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    right = reference(X + 1000, standardize=True).scores(3, "zca")
    near(session.run(None, {"x": x})[0], maps(right), 2e-5)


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
    near(layer(torch.from_numpy(X)), reference(X).scores(3), 1e-5)


def test_format_1():
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    fresh = PCALayer(4, 2, dtype=torch.float64)
    fresh.load_state_dict(torch.load(SAVED / "layer-state-1.pt"))
    for layer in (fresh, torch.load(SAVED / "layer-1.pt", weights_only=False)):
        scores = host(layer(torch.from_numpy(rows)))
        near(scores, reference(rows, standardize=True).scores(2, True), 1e-12)
