"""Both layers, under what torch's utilities and transformers do to buffers."""

import copy
import pickle

import pytest
from answers import assert_close_to_scale, falling, reference
from torch_releases import needs_torch

from anypca import PCA

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.optim import swa_utils  # noqa: E402

from anypca.torch import BatchWhitening, PCALayer  # noqa: E402

X = falling(400, 8) + 2
ROWS = torch.from_numpy(X)
WHITE = reference(X, ddof=0).scores(8, "zca")


def trained():
    layer = BatchWhitening(8, momentum=1.0, whiten_eps=0)
    layer(ROWS)
    return layer.eval()


def fitted_layer():
    return PCALayer.from_pca(PCA(whiten="zca", ddof=0).fit(ROWS))


@pytest.fixture
def empty_is_nan():
    """Have torch fill new memory with NaN, so that any use of it shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def pretrained(tmp_path, empty_is_nan):
    """Save a tiny model without our layers, and return a class that has them."""
    transformers = pytest.importorskip("transformers")

    class WithLayers(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.whitening = BatchWhitening(8, whiten_eps=0)
            self.reducer = PCALayer(8, 8, zca=True)
            self.post_init()

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    return WithLayers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_a_pretrained_model_lacks(pretrained, tmp_path, dtype):
    model = pretrained.from_pretrained(tmp_path, dtype=dtype)
    assert_close_to_scale(model.whitening(ROWS), X, 1e-6)
    with pytest.raises(ValueError, match="not fitted"):
        model.reducer(ROWS)

    model.train().reducer.load_state_dict(fitted_layer().state_dict())
    for _ in range(200):
        model.whitening(ROWS)
    model.save_pretrained(tmp_path / "tuned")
    for each in (
        model.eval(),
        pretrained.from_pretrained(tmp_path / "tuned", dtype=dtype),
    ):
        assert_close_to_scale(each.whitening(ROWS), WHITE, 1e-4)
        assert_close_to_scale(each.reducer(ROWS), WHITE, 1e-4)


@pytest.mark.parametrize("between", [copy.deepcopy, nn.Module.double, nn.Module.half])
def test_construction_on_the_meta_device(empty_is_nan, between):
    with torch.device("meta"):
        model = nn.Sequential(BatchWhitening(8, whiten_eps=0), PCALayer(8, 8))
    assert pickle.loads(pickle.dumps(model))[0].running_mean.is_meta
    whitening, reducer = between(model).to_empty(device="cpu").eval()
    assert type(whitening.running_mean) is torch.Tensor
    assert_close_to_scale(whitening(ROWS), X, 1e-6)
    with pytest.raises(ValueError, match="not fitted"):
        reducer(ROWS)


def test_a_layer_built_on_the_meta_device_gives_shapes():
    needs_torch("2.9")
    layer, x = BatchWhitening(8, device="meta"), ROWS.to("meta")
    assert layer(x).shape == layer.eval()(x).shape == X.shape


@pytest.mark.parametrize("decay", [0.9, 0.9995])
def test_an_average_of_buffers_loads_again(decay):
    x = torch.from_numpy(X).reshape(4, 10, 10, 8)[..., None].expand(-1, -1, -1, -1, 2)
    layer = PCALayer.from_pca(PCA(3, feature_axis=3).fit(x))
    average = swa_utils.AveragedModel(
        layer, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay), use_buffers=True
    )
    for _ in range(3):
        average.update_parameters(layer)
    assert not average.module.settings.equal(layer.settings)  # or this tests nothing
    fresh = PCALayer(8, 3)
    fresh.load_state_dict(average.module.state_dict())
    for each in (average, fresh):
        assert_close_to_scale(each(x), layer(x), 1e-6)


def test_a_stored_average_with_a_lowered_count_loads():
    state = fitted_layer().state_dict()
    state["settings"][1] -= 1
    (fresh := PCALayer(8, 8)).load_state_dict(state)
    assert_close_to_scale(fresh(ROWS), WHITE, 1e-4)


def cast_as_fsdp_does(layer, *kinds):
    from torch.distributed.fsdp._runtime_utils import _cast_buffers_to_dtype_and_device

    buffers = list(layer.buffers())
    for kind in kinds:
        _cast_buffers_to_dtype_and_device(buffers, [kind] * len(buffers), ROWS.device)
    return layer


def through_a_state(layer):
    fresh = trained() if isinstance(layer, BatchWhitening) else PCALayer(8, 8)
    fresh.load_state_dict(layer.state_dict())
    return fresh


@pytest.mark.parametrize("make", [trained, fitted_layer])
@pytest.mark.parametrize(
    "kinds",
    [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]],
    ids=str,
)
@pytest.mark.parametrize(
    "then",
    [lambda layer: layer, nn.Module.double, copy.deepcopy, through_a_state],
    ids=["call", "double", "copy", "state"],
)
def test_a_cast_of_the_buffers_is_undone(make, kinds, then):
    layer = then(cast_as_fsdp_does(copy.deepcopy(make()), *kinds))
    assert_close_to_scale(layer(ROWS), WHITE, 1e-4)


@pytest.mark.parametrize("make", [trained, fitted_layer])
def test_half_buffers_of_unknown_origin_are_refused_until_they_are_loaded_again(make):
    layer, state = make(), make().state_dict()
    for name, buffer in layer.named_buffers():
        layer._buffers[name] = buffer.half() if buffer.is_floating_point() else buffer
    for each in (layer.train, layer.eval, layer.float):
        with pytest.raises(ValueError, match="cast to torch.float16.*buffer_dtype"):
            each()(ROWS)
    with pytest.raises(ValueError, match="half precision"):
        make().load_state_dict(layer.state_dict())
    layer.load_state_dict(state)
    assert_close_to_scale(layer(ROWS), WHITE, 1e-4)


def test_a_buffer_can_become_a_parameter():
    layer = fitted_layer()
    layer.matrix = nn.Parameter(layer.matrix.clone())
    assert_close_to_scale(through_a_state(layer.eval())(ROWS), WHITE, 1e-4)


def test_new_values_that_arrive_through_data_are_kept():
    layer, other = PCALayer.from_pca(PCA(whiten="zca").fit(3 * ROWS)), fitted_layer()
    for ours, theirs in zip(layer.buffers(), other.buffers(), strict=True):
        ours.data = theirs.data
    assert_close_to_scale(layer(ROWS), WHITE, 1e-4)


@pytest.mark.parametrize("left_out", ["matrix", "bias", "centring"])
def test_a_partial_load_names_what_is_missing(left_out):
    layer, state = PCALayer(8, 8), fitted_layer().state_dict()
    for name in state.keys() - {left_out}:
        layer.load_state_dict({name: state[name]}, strict=False)
    with pytest.raises(ValueError, match=f"nothing was loaded into {left_out}\\."):
        layer(ROWS)
    layer.load_state_dict({left_out: state[left_out]}, strict=False)
    assert_close_to_scale(layer(ROWS), WHITE, 1e-4)


def test_running_statistics_that_are_not_finite_are_refused():
    layer = trained()
    layer.running_covariance[0, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite.*reset_running_stats"):
        layer.eval()(ROWS)
