"""`anypca.torch.record`."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from answers import assert_each_close, f4, normal_rows, reference
from backends import host
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from anypca.torch import BatchWhitening, record  # noqa: E402

TOKENS = normal_rows(120, 5).reshape(3, 4, 10, 5).astype(f4)
MASKS = normal_rows(12, 10, 1).reshape(3, 4, 10) > -0.5


def network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rest = nn.ReLU(inplace=True), nn.Flatten(0, 1), nn.LSTM(8, 6)
        return nn.Sequential(nn.Linear(5, 8), *rest)


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def has_hooks(model):
    return any(module._forward_hooks for module in model.modules())


@pytest.mark.only("torch")
def test_each_layer_has_its_own_stream(backend):
    tokens, masks = backend(TOKENS), backend(MASKS.astype(np.int64))
    model, estimator = (
        network()[:3].to(tokens.device),
        IncrementalPCA(3).fit(TOKENS[0, 0]),
    )
    with record(model, ["0", "2"], estimator) as fits:
        for x, mask in zip(tokens, masks, strict=True):
            fits.sample_weight = mask
            model(x).sum().backward()
    linear = host(model[0](tokens))[MASKS]
    for name, rows in {"0": linear, "2": linear.clip(0)}.items():
        assert_each_close(
            fits[name].explained_variance_, reference(rows).variances[:3], 1e-4
        )
        assert backend.holds(fits[name].components_, f4)
        assert fits[name].n_samples_ == MASKS.sum()
    with pytest.raises(AttributeError):
        fits.sample_weights = masks[0]
    assert (estimator.n_samples_, estimator.feature_axis) == (10, None)
    assert not has_hooks(model)


def test_the_first_of_a_tuple_and_a_named_axis():
    model, x = network(), torch.tensor(TOKENS[0])
    with record(model, "3", IncrementalPCA(2)) as fits:
        rows = host(model(x)[0])
    assert_each_close(
        fits["3"].explained_variance_, reference(rows).variances[:2], 1e-4
    )
    with record(model, "0", IncrementalPCA(2, feature_axis=1)) as fits:
        model(x)
    assert fits["0"].components_.shape == (2, 10)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(3, 16, 1), (4, 3, 9)),
        (lambda: nn.Conv2d(3, 16, 1), (4, 3, 5, 7)),
        (lambda: nn.Conv2d(3, 16, 1), (3, 5, 7)),
        (lambda: nn.ConvTranspose3d(3, 16, 1), (2, 3, 2, 5, 7)),
        (lambda: nn.BatchNorm1d(16), (4, 16, 9)),
        (lambda: nn.BatchNorm1d(16), (9, 16)),
        (nn.LazyBatchNorm1d, (4, 16, 9)),
        (lambda: nn.MaxPool1d(2), (4, 16, 9)),
        (lambda: nn.InstanceNorm1d(16), (4, 16, 9)),
        (lambda: BatchWhitening(16, whiten_eps=1.0, feature_axis=1), (4, 16, 9)),
        (lambda: ChannelsLast(16), (4, 9, 16)),
    ],
)
def test_the_features_of_a_convolution_are_its_channels(layer, shape):
    model = nn.Sequential(layer())
    x = torch.tensor(normal_rows(1, np.prod(shape)).astype(f4)).reshape(shape)
    with record(model, "0", IncrementalPCA(2)) as fits:
        y = host(model(x))
    rows = np.moveaxis(y, y.shape.index(16), -1).reshape(-1, 16)
    assert (fits["0"].n_samples_, fits["0"].n_features_in_) == rows.shape
    assert_each_close(
        fits["0"].explained_variance_, reference(rows).variances[:2], 1e-4
    )


def test_an_output_whose_features_are_in_doubt_is_refused():
    model, x = nn.Sequential(nn.Linear(5, 8), nn.ReLU()), torch.tensor(TOKENS)
    for name, axis in (("0", None), ("1", -1)):
        with record(model, name, IncrementalPCA(2, feature_axis=axis)) as fits:
            model(x)
        assert fits[name].n_features_in_ == 8
    with (
        pytest.raises(ValueError, match="'1'.*feature_axis"),
        record(model, "1", IncrementalPCA()),
    ):
        model(x)
    loss = nn.Sequential(nn.Identity())
    with (
        pytest.raises(ValueError, match="single number.*Name a layer"),
        record(loss, "0", IncrementalPCA()),
    ):
        loss(x.sum())


def test_an_lstm_on_packed_sequences():
    model, lengths = network()[3:], [4, 10, 7, 2]
    x = torch.tensor(normal_rows(40, 8).astype(f4)).reshape(10, 4, 8)
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    with record(model, "3", IncrementalPCA(2)) as fits:
        rows = host(model(packed)[0].data)
    assert fits["3"].n_samples_ == 23
    assert_each_close(
        fits["3"].explained_variance_, reference(rows).variances[:2], 1e-4
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors:UserWarning")
def test_a_transformer_that_nests_its_padded_input():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    x = torch.tensor(normal_rows(40, 8).astype(f4)).reshape(4, 10, 8)
    mask = torch.arange(10) < torch.tensor([[4], [10], [7], [2]])
    with torch.no_grad(), record(model, "layers.0", IncrementalPCA(2)) as fits:
        fits.sample_weight = mask
        rows = host(model(x, src_key_padding_mask=~mask)[mask])
    assert fits["layers.0"].n_samples_ == 23
    right = reference(rows).variances[:2]
    assert_each_close(fits["layers.0"].explained_variance_, right, 1e-4)


# The checkpoint of torch 2.4 calls a function that the same release deprecates.
@pytest.mark.filterwarnings("ignore:`torch.cpu.amp.autocast:FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_each_row_once(reentrant):
    from torch.utils.checkpoint import checkpoint

    model, x = network()[:2], torch.tensor(TOKENS[0], requires_grad=True)
    with record(model, "0", IncrementalPCA(2)) as fits:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert fits["0"].n_samples_ == 40


def test_a_compiled_model():
    needs_torch("2.9")
    model = network()[:2].requires_grad_(False)
    compiled, x = torch.compile(model, backend="eager"), torch.tensor(TOKENS[0])
    compiled(x)  # this graph knows of no hook
    with record(model, "0", IncrementalPCA(2)) as fits:
        compiled(x)
        copied = copy.deepcopy(model)
    compiled(x)
    copied(x * np.nan)  # which a stream would refuse
    assert fits["0"].n_samples_ == 40


def test_no_output_is_held():
    model = network()[:1]
    with record(model, "0", IncrementalPCA(2)):
        output = weakref.ref(model(torch.tensor(TOKENS[0])))
        assert output() is None


def test_an_error_names_the_layer_and_removes_the_hooks():
    model, x = network(), torch.tensor(TOKENS[0])
    x[1, 2, 3] = np.nan
    with (
        pytest.raises(ValueError, match=r"NaN.*row \(1, 2\).*layer '0'"),
        record(model, ["0", "3"], IncrementalPCA(2)),
    ):
        model(x)
    assert not has_hooks(model)


def test_a_layer_that_never_ran_is_named():
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.ReLU()])})
    with (
        pytest.warns(UserWarning, match=r"Nothing was recorded from \['blocks'\]"),
        record(model, "blocks", IncrementalPCA(2)),
    ):
        model["blocks"][0](torch.ones(3, 2))


@pytest.mark.parametrize(
    ("layers", "estimator", "error", "words"),
    [
        (["0", "7"], IncrementalPCA(), ValueError, "no layer '7'"),
        ([], IncrementalPCA(), ValueError, "layers is empty"),
        ([nn.ReLU()], IncrementalPCA(), TypeError, "Give names"),
        ("0", PCA(), TypeError, "IncrementalPCA, not PCA"),
        ("0", IncrementalPCA(-1), ValueError, "n_components=-1"),
    ],
)
def test_refusals(layers, estimator, error, words):
    with (
        pytest.raises(error, match=words),
        record(model := network(), layers, estimator),
    ):
        pass
    assert not has_hooks(model)


def test_a_copy_of_the_model_has_only_the_users_own_hooks():
    model, x = network()[:2], torch.tensor(TOKENS[0])
    with record(model, "0", IncrementalPCA(2)) as fits:
        with record(model, ["0", "1"], IncrementalPCA(2)):
            model(x)
        loaded, copied = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
        own = model[0].register_forward_hook(print)
        assert list(copy.deepcopy(model)[0]._forward_hooks.values()) == [print]
        own.remove()
        model(x)
    assert fits["0"].n_samples_ == 80
    assert not any(map(has_hooks, (model, loaded, copied)))
    assert not vars(model[0]._forward_hooks)
    assert loaded(x * np.nan).isnan().all()  # which a stream would refuse
