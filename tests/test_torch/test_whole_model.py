"""`record` over a whole model, and a `PCALayer` that holds a stack."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_each_close, f4, normal_rows, reference
from backends import host
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA, stats

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from anypca.torch import PCALayer, record  # noqa: E402

SAVED = Path(__file__).parents[1] / "saved"
TOKENS = normal_rows(80, 6).reshape(2, 4, 10, 6).astype(f4)
MASKS = normal_rows(8, 10, 1).reshape(2, 4, 10) > -0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.out = (nn.Linear(6, n) for n in (6, 6, 6))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, hidden):
        return self.out(self.relu(self.query(hidden)) * self.key(hidden))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 2)

    def forward(self, x, attention_mask=None):
        for block in self.blocks:
            x = block(hidden=x)
        return self.head(x)


def run(model, backend=torch.from_numpy):
    for x, mask in zip(TOKENS, MASKS, strict=True):
        model(backend(x), attention_mask=backend(mask))


def assert_fits(fitted, rows):
    variances = fitted.explained_variance_
    assert_each_close(variances, reference(rows).variances[: len(variances)], 1e-4)
    assert fitted.n_samples_ == len(rows)


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("blocks.*", ["blocks.0", "blocks.1"]),
        ("*", ["blocks.0", "blocks.1", "head"]),
        ("*.key", ["blocks.0.key", "blocks.1.key"]),
        (["blocks.1.[qk]*", "head"], ["blocks.1.query", "blocks.1.key", "head"]),
        (nn.ReLU, ["blocks.0.relu", "blocks.1.relu"]),
        ([Block, "blocks.0"], ["blocks.0", "blocks.1"]),
    ],
)
def test_patterns_and_classes(layers, names):
    with record(model := Model(), layers, IncrementalPCA(max_components=4)) as fits:
        run(model)
    assert list(fits) == names
    assert [fits[name].n_components_ for name in names] == [
        2 if name == "head" else 4 for name in names
    ]


@pytest.mark.only("torch")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_inputs_and_the_mask_by_name(backend, mode):
    model = Model().to(backend(TOKENS).device)
    options = {"at": "input", "sample_weight": "attention_mask"}
    layers = [nn.Linear, nn.ReLU, Block]
    with mode(), record(model, layers, IncrementalPCA(3), **options) as fits:
        run(model, backend)
    first, x = model.blocks[0], backend(TOKENS)
    for name in ("blocks.0", "blocks.0.query", "blocks.0.key"):
        assert_fits(fits[name], TOKENS[MASKS])
    assert_fits(fits["blocks.0.relu"], host(first.query(x))[MASKS])
    assert_fits(fits["blocks.1.key"], host(first(x))[MASKS])
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


def test_layers_that_get_one_tensor_share_a_product(monkeypatch):
    from anypca._fit.stream.state import Stream

    measure, calls = Stream._measuring, []
    monkeypatch.setattr(Stream, "_measuring", lambda *a: calls.append(1) or measure(*a))
    with record(
        model := Model(), "blocks.0.[qk]*", IncrementalPCA(), at="input"
    ) as fits:
        run(model)
    query, key = fits.values()
    assert_fits(query, TOKENS.reshape(-1, 6))
    assert_fits(key, TOKENS.reshape(-1, 6))
    assert len(calls) == 1
    query.partial_fit(TOKENS[0])
    assert (query.n_samples_, key.n_samples_) == (120, 80)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_was_changed_in_place_is_not_shared(dtype):
    model, x = Model().to(dtype), torch.tensor(TOKENS[0]).to(dtype)
    layers = ["blocks.0.query", "blocks.0.relu"]
    with torch.inference_mode(), record(model, layers, IncrementalPCA(2)) as fits:
        model(x)
    rows = host(model.blocks[0].query(x)).reshape(-1, 6)
    assert_fits(fits[layers[0]], rows)
    assert_fits(fits[layers[1]], rows.clip(0))


def test_fits_stop_sharing_when_they_differ():
    model, x = Model(), torch.tensor(TOKENS[0])
    block = model.blocks[0]
    with record(model, "blocks.0.[qk]*", IncrementalPCA(2), at="input") as fits:
        fits.sample_weight = mask = torch.ones(4, 10)
        block.query(x)
        mask[2:] = 0
        block.key(x)
        block(x)
    assert [fit.n_samples_ for fit in fits.values()] == [60, 40]


def test_select_splits_heads_and_the_mask_follows():
    model, options = Model(), {"sample_weight": "attention_mask"}
    keys = host(model.blocks[0].key(torch.tensor(TOKENS)))[MASKS].reshape(-1, 2, 3)

    def split(x):
        return x.unflatten(-1, (2, 3)).transpose(1, 2)

    for stack_axis in (1, None):
        each = IncrementalPCA(2, stack_axis=stack_axis)
        with record(model, "*.0.key", each, select=split, **options) as fits:
            run(model)
        fitted = fits["blocks.0.key"]
        if stack_axis is None:
            assert_fits(fitted, keys.reshape(-1, 3))
        else:
            for head, one in enumerate(fitted.unstack()):
                assert_fits(one, keys[:, head])


def test_select_is_given_the_output_as_it_is():
    model, x = nn.Sequential(nn.LSTM(6, 3, batch_first=True)), torch.tensor(TOKENS[0])
    with record(model, "0", IncrementalPCA(2), select=lambda out: out[1][1][0]) as fits:
        cells = model(x)[1][1][0]
    assert_fits(fits["0"], host(cells))
    with (
        pytest.raises(TypeError, match="given the tuple of the layer '0'"),
        record(model, "0", IncrementalPCA(2), select=lambda out: out[:, -1]),
    ):
        model(x)


def test_the_channels_of_a_convolution():
    model = nn.Sequential(nn.Conv2d(3, 8, 1))
    x = torch.tensor(normal_rows(60, 4).reshape(4, 3, 5, 4).astype(f4))
    with record(model, "0", IncrementalPCA(2), at="input") as fits:
        fits.sample_weight = torch.tensor([1, 0, 1, 1])[:, None, None]
        model(x)
    assert_fits(fits["0"], host(x[[0, 2, 3]].movedim(1, -1)).reshape(-1, 3))
    for select in (lambda y: y.mean((2, 3)), lambda y: y[..., ::2]):
        with record(model, "0", IncrementalPCA(2), select=select) as fits:
            model(x)
        assert fits["0"].n_features_in_ == 8
    with (
        pytest.raises(ValueError, match="feature_axis"),
        record(model, "0", IncrementalPCA(2), select=lambda y: y.flatten(2).mT),
    ):
        model(x)


def test_weights_that_could_be_on_two_axes():
    model, x = nn.Sequential(nn.Identity()), torch.tensor(TOKENS).transpose(0, 1)
    mask, stream = torch.tensor(MASKS[0]), IncrementalPCA(2, feature_axis=-1)
    with record(model, "0", stream) as fits:
        fits.sample_weight = mask[:, :2]  # there are two heads too
        with pytest.raises(ValueError, match=r"\(4, 1, 2\) or \(4, 2, 1\)"):
            model(x[:, :, :2])
        for length in (10, 2):  # the first shows which axis is meant
            fits.sample_weight = mask[:, :length]
            model(x[:, :, :length])
    rows = TOKENS[:, MASKS[0]], TOKENS[:, :, :2][:, MASKS[0, :, :2]]
    assert_fits(fits["0"], np.concatenate(rows, axis=1).reshape(-1, 6))


def test_the_mask_by_position_or_not_at_all():
    model, x, mask = Model(), torch.tensor(TOKENS[0]), torch.tensor(MASKS[0])
    with record(
        model, "head", IncrementalPCA(1), sample_weight="attention_mask"
    ) as fits:
        model(x, mask)
        model(x)
        with pytest.raises(ValueError, match="outside a call of the model"):
            model.head(x)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            hooks = [
                x for name, x in vars(other).items() if name.startswith("_forward")
            ]
            assert not any(hooks)
    assert fits["head"].n_samples_ == mask.sum() + 40


@pytest.mark.parametrize(
    ("layers", "options", "words"),
    [
        ("*.value", {}, "no layer '\\*.value'"),
        (nn.Conv1d, {}, "no layer of the class Conv1d"),
        (int, {}, "module classes"),
        ("head", {"at": "inputs"}, "at='inputs'"),
        ("head", {"select": -1}, "select=-1"),
        ("head", {"sample_weight": "atention_mask"}, "called with .*attention_mask"),
        ("head", {"sample_weight": MASKS[0]}, "must name an argument"),
    ],
)
def test_refusals(layers, options, words):
    with (
        pytest.raises((TypeError, ValueError), match=words),
        record(model := Model(), layers, IncrementalPCA(1), **options),
    ):
        run(model)


@pytest.mark.only("torch")
@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.parametrize(("stack_axis", "axis"), [(1, -1), ((3, 0), 1)])
def test_a_layer_holds_a_stack(backend, whiten, stack_axis, axis):
    x = backend(
        TOKENS
        * np.geomspace(1, 0.1, 4, dtype=f4)[:, None, None]
        ** np.linspace(0, 1, 6, dtype=f4)
        + 100
    )
    fitted = PCA(0.9, whiten=whiten, stack_axis=stack_axis, feature_axis=axis).fit(x)
    *stack, k, d = fitted.components_.shape
    made = PCALayer.from_pca(fitted)
    layers = [
        made,
        PCALayer.from_pca(fitted.to_projection()),
        copy.deepcopy(made).half(),
    ]
    for empty in (PCALayer(d, k), PCALayer(d, k, stack_shape=tuple(stack))):
        empty.to(x.device).load_state_dict(made.state_dict())
        layers.append(empty)
    scores = fitted.transform(x)
    for layer in layers:
        assert_close_to_scale(layer(x), scores, 1e-4)
        assert layer(x).is_contiguous()
        assert_close_to_scale(
            layer.inverse(scores), fitted.inverse_transform(scores), 1e-6
        )
        assert_close_to_scale(layer.residual(x), fitted.residual(x), 1e-4)
        assert_close_to_scale(
            layer.hotelling_t2(x), stats.hotelling_t2(fitted, x), 1e-4
        )
        assert_close_to_scale(layer.q_residuals(x), stats.q_residuals(fitted, x), 1e-4)
    with pytest.raises(ValueError, match="the fits have shape"):
        made(x[:1, :1] if axis == -1 else x[:1])
    with pytest.raises(ValueError, match="stack_shape="):
        PCALayer(d, k, stack_shape=(7,)).load_state_dict(made.state_dict())
    with pytest.raises(ValueError, match="unstack"):
        made.to_linear()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_stack_is_compiled_and_exported():
    x = torch.tensor(TOKENS)
    fitted = PCA(2, stack_axis=1, feature_axis=-1).fit(x)
    layer, right = PCALayer.from_pca(fitted), fitted.transform(x)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for form in (compiled, torch.export.export(layer, (x,)).module()):
        assert_close_to_scale(form(x), right, 1e-5)
    assert_close_to_scale(compiled(x[:, :, :1]), right[:, :, :1], 1e-5)
    needs_torch("2.9")
    compiled = torch.compile(
        fitted.to_projection().transform, fullgraph=True, backend="aot_eager"
    )
    assert_close_to_scale(compiled(x), right, 1e-5)


def test_the_saved_state_of_a_stack():
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    x, layer = (
        np.stack([rows[:, :4], rows[:, -4:] * [9, 1, 1, 1]], axis=1),
        PCALayer(4, 2),
    )
    layer.double().load_state_dict(torch.load(SAVED / "layer-stack-state-2.pt"))
    right = np.stack([reference(x[:, i]).scores(2) for i in (0, 1)], axis=1)
    assert_close_to_scale(layer(torch.tensor(x)), right, 1e-8)


def test_a_fit_that_has_other_rows_does_not_share():
    model, x = Model(), torch.tensor(TOKENS[0])
    with record(model, "*.[qk]*", IncrementalPCA(2), at="input") as fits:
        fits["blocks.0.key"].partial_fit(TOKENS[1])
        model(x)
    assert_fits(fits["blocks.0.key"], TOKENS.reshape(-1, 6))


class Variadic(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Identity()

    def forward(self, *inputs, mask=None):
        return self.inner(inputs[0])


def test_only_the_models_own_mask_is_taken_to_start_with_the_batch():
    model, each = Variadic(), IncrementalPCA(1, stack_axis=1, feature_axis=-1)
    x, mask = (
        torch.tensor(TOKENS[:, :2]),
        torch.tensor(MASKS[0, :2]),
    )  # two texts and heads
    with record(model, "inner", each, sample_weight="mask") as fits:
        model(x, mask=mask)
        model(x, 0 * mask)  # this is no mask
    assert fits["inner"].n_samples_.tolist() == [mask.sum() + 20] * 2
    with record(model, "inner", each) as fits:
        fits.sample_weight = mask
        with pytest.raises(ValueError, match="could mean"):
            model(x)
        fits.sample_weight = mask[:, None].tolist()
        model(x)
    assert fits["inner"].n_samples_.tolist() == [mask.sum()] * 2


def test_what_may_not_be_features():
    model = nn.Sequential(nn.Embedding(9, 5), nn.Conv1d(4, 3, 1))
    for layer, options, words in [
        ("", {"at": "input"}, "token indices"),
        ("1", {"select": lambda x: x[0]}, "feature_axis"),
    ]:
        with (
            pytest.raises((TypeError, ValueError), match=words),
            record(model, layer, IncrementalPCA(1), **options),
        ):
            model(torch.arange(8).reshape(2, 4))
