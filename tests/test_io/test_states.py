"""`state_dict` and `load_state_dict` of the estimators."""

import copy
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_same_fit, falling, reference

from anypca import PCA, IncrementalPCA

X = falling(80, 6) + 3
SAVED = Path(__file__).parents[1] / "saved"
estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


def through_a_checkpoint(state, backend):
    if backend.library != "torch":
        return state
    import torch

    torch.save({"callbacks": {"pca": state}}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return loaded["callbacks"]["pca"]


@estimators
@pytest.mark.every_backend
def test_a_fit_comes_back_with_its_options(backend, dtype, estimator):
    x, weights = backend(X.astype(dtype)), backend(np.arange(1.0, 7))
    fitted = estimator(3, whiten="zca", standardize=True, feature_weight=weights).fit(x)
    state = fitted.state_dict()
    assert type(state) is dict
    loaded = estimator().load_state_dict(through_a_checkpoint(state, backend))
    assert backend.holds(loaded.components_, dtype)
    assert_close_to_scale(loaded.transform(x), fitted.transform(x), 0)


@pytest.mark.parametrize("seen", [None, 0, 1, 50])
@pytest.mark.parametrize("options", [{}, {"sketch_size": 6}, {"half_life": 30}])
@pytest.mark.every_backend
def test_a_stream_resumes(backend, seen, options):
    stream = IncrementalPCA(2, **options)
    if seen is not None:
        stream.partial_fit(backend(X[:seen]))
    state = through_a_checkpoint(stream.state_dict(), backend)
    resumed = IncrementalPCA(5).fit(X * 7).load_state_dict(state)
    for each in (stream, resumed):
        each.partial_fit(backend(X[seen:]))
    assert backend.holds(resumed.components_)
    assert_same_fit(resumed, stream, 1e-5)


@estimators
def test_the_state_shares_no_memory(estimator):
    fitted = estimator(2).fit(X)
    loaded, right = (
        estimator().load_state_dict(state := fitted.state_dict()),
        PCA(2).fit(X),
    )
    for x in state.values():
        if isinstance(x, np.ndarray):
            x[...] = 0
    for each in (fitted, loaded):
        assert_same_fit(each.set_params(ddof=1.0), right, 1e-5)


@estimators
def test_a_numpy_fit_passes_the_default_torch_load(estimator):
    torch, fitted = pytest.importorskip("torch"), estimator(2).fit(X)
    torch.save({"pca": (state := fitted.state_dict())}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["pca"]
    pickled = pickle.loads(pickle.dumps(state))
    assert type(pickled["model.mean"]) is np.ndarray
    for each in (loaded, pickled, copy.deepcopy(state)):
        resumed = estimator().load_state_dict(each)
        assert type(resumed.components_) is np.ndarray
        assert_same_fit(resumed, fitted, 0)


def test_labels_pass_the_default_torch_load():
    torch, pd = pytest.importorskip("torch"), pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=pd.date_range("2020", periods=6, tz="UTC"))
    fitted = PCA(2).fit(frame).set_output(inverse_transform="pandas").to("cpu")
    torch.save(fitted.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert PCA().load_state_dict(state).residual(frame).columns.equals(frame.columns)


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("library", ["pandas", "xarray"])
def test_labelled_weights_still_go_by_label(library, is_fitted):
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    x = pd.DataFrame(X, columns=pd.Index(list("abcdef"), name="band"))
    weights = pd.Series(np.arange(1.0, 7), x.columns[::-1])
    turned = x[list("cabfed")]
    if library == "xarray":
        x, weights, turned = map(xr.DataArray, (x, weights, turned))
    original = PCA(3, feature_weight=weights)
    state = (original.fit(x) if is_fitted else original).state_dict()
    assert_same_fit(
        PCA().load_state_dict(state).fit(turned), original.fit(turned), 1e-5
    )


def test_the_first_saved_states_open():
    torch = pytest.importorskip("torch")
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    states = torch.load(SAVED / "estimator-states-1.pt", weights_only=True)
    whole = PCA().load_state_dict(states["pca"])
    stream = (
        IncrementalPCA().load_state_dict(states["first 10 rows"]).partial_fit(rows[10:])
    )
    for each in (whole, stream):
        assert isinstance(each.components_, torch.Tensor)
        assert_close_to_scale(
            each.transform(rows), reference(rows).scores(2, True), 1e-9
        )


def test_a_saved_state_of_a_numpy_stream_of_float16():
    torch = pytest.importorskip("torch")
    state = torch.load(SAVED / "numpy-state-1.pt", weights_only=True)
    stream = IncrementalPCA().load_state_dict(state).set_params(ddof=0)
    assert type(stream.components_) is np.ndarray
    assert stream.n_components_ == 4  # its fifth column is the sum of two others


def _newer(state):
    return state | {"anypca": json.dumps(json.loads(state["anypca"]) | {"format": 99})}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: None, "did not make it"),
        (lambda state: {"pca": state}, "did not make it"),
        (lambda state: IncrementalPCA().state_dict(), "made by IncrementalPCA"),
        (lambda state: state | {"model.mean": None}, "lacks the array 'model.mean'"),
        (lambda state: state | {"model.mean": np.ones(6, "f2")}, "now float16"),
        (lambda state: state | {"model.mean": np.ones(2, "f4")}, r"now .*\(2,\)"),
        (_newer, "Upgrade anypca"),
    ],
)
def test_a_bad_state_changes_nothing(spoil, words):
    fitted = PCA(2).fit(X)
    with pytest.raises(ValueError, match=words):
        fitted.load_state_dict(spoil(PCA(3, whiten=True).fit(X).state_dict()))
    assert (fitted.n_components, fitted.n_components_) == (2, 2)
