"""The rounding of float16 and bfloat16 input is no signal, on any route."""

import pickle

import numpy as np
import pytest
from answers import assert_each_close, f4, normal_rows, planted, reference
from backends import host

from anypca import PCA, IncrementalPCA, Projection, pca, stats

pytestmark = pytest.mark.only("numpy", "torch", "jax", "cupy")
LOW_RANK = normal_rows(2000, 5) @ normal_rows(5, 64, 1)
CENTRED = (x := normal_rows(2000, 64)) - x.mean(axis=1, keepdims=True)
NORMED = CENTRED / CENTRED.std(axis=1, keepdims=True)


@pytest.fixture(params=["float16", "bfloat16"])
def half(request, backend):
    """Return a function that rounds rows to a half type on the backend."""
    if backend.library == "torch":
        kind = getattr(pytest.importorskip("torch"), request.param)
        return lambda rows: backend(rows.astype(f4)).to(kind)
    if request.param == "bfloat16" and backend.library == "cupy":
        pytest.skip("CuPy's bfloat16 is experimental")
    kind = np.float16
    if request.param == "bfloat16":
        kind = pytest.importorskip("ml_dtypes").bfloat16
    return lambda rows: backend(rows.astype(kind))


def streamed(x, *args, **options):
    """Feed small and large batches, through a pickle and a merge."""
    first = IncrementalPCA(*args, **options).partial_fit(x[:50]).partial_fit(x[50:900])
    second = IncrementalPCA(*args, **options).partial_fit(x[900:])
    return pickle.loads(pickle.dumps(first.merge(second)))


ROUTES = {
    "array": lambda x: PCA(whiten=True).fit_transform(x),
    "stream": lambda x: streamed(x, whiten=True).transform(x),
    "function": lambda x: pca(x, None, whiten=True).scores,
    "stack": lambda x: pca(x[None], None, whiten=True).scores[0],
    "weighted stack": lambda x: pca(
        x[None], None, whiten=True, sample_weight=np.ones((1, 2000))
    ).scores[0],
    "projection": lambda x: Projection.from_data(x, None, whiten=True).transform(x),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.filterwarnings("ignore:1 of 64 components")
def test_what_layer_normalisation_removed_whitens_to_zero(half, route):
    deviations = host(ROUTES[route](half(NORMED))).std(axis=0, ddof=1)
    assert deviations[63] == 0
    assert_each_close(deviations[:63], 1, 1e-2)


@pytest.mark.only("torch-cpu")
@pytest.mark.filterwarnings("ignore:1 of 64 components")
@pytest.mark.parametrize("mean", [0, 3])
def test_gradients_tracers_and_the_layer(half, mean):
    import torch

    from anypca.torch import BatchWhitening

    def scores(x):
        return pca(x, 64, whiten=True).scores

    x = half(NORMED + mean)
    layer, loaded = (
        BatchWhitening(64, whiten=True, whiten_eps=0, momentum=1) for _ in "ab"
    )
    found = [scores(x.clone().requires_grad_()), layer(x), layer.eval()(x)]
    loaded.load_state_dict(layer.state_dict())
    if torch.__version__ >= "2.9":
        found.append(torch.vmap(scores)(x[None])[0])
        for each in (loaded.eval(), layer.train()):
            found.append(torch.compile(each, fullgraph=True, backend="aot_eager")(x))
    for y in found:
        assert host(y).std(axis=0)[62:].round(2).tolist() == [1, 0]


def test_frames_and_drop_ins():
    x, pandas = LOW_RANK.astype(np.float16), pytest.importorskip("pandas")
    frame = pandas.DataFrame(x).add_prefix("x")
    for table in (frame, pytest.importorskip("pyarrow").table(frame)):
        assert PCA("rank").fit(table).n_components_ == 5
    pytest.importorskip("sklearn")
    from anypca import sklearn

    for kind in (sklearn.PCA, sklearn.IncrementalPCA):
        scores = kind(6, whiten=True).fit_transform(x)
        assert (scores.dtype, scores.std(axis=0).round(2).tolist()) == (
            float,
            [1] * 5 + [0],
        )


@pytest.mark.only("torch-cpu")
@pytest.mark.filterwarnings("ignore:Sparse:UserWarning")
def test_a_stream_of_sparse_tensors(half):
    x = half(LOW_RANK).to_sparse_csr()
    assert IncrementalPCA("rank").partial_fit(x).n_components_ == 5


def test_a_massive_feature_does_not_raise_the_limit_for_q(half):
    rows = normal_rows(4000, 32) * np.r_[3000, np.ones(31)]
    found, right = (stats.control_limits(PCA(4).fit(x)).q for x in (half(rows), rows))
    assert found == pytest.approx(right, 0.01)


@pytest.mark.parametrize("rows", [2000, 40])
@pytest.mark.parametrize(("unit", "mean"), [(1, 0), (1, 30), (1e-6, 0)])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"svd_solver": "full"}])
def test_the_rank(half, rows, unit, mean, options):
    fitted = PCA("rank", **options).fit(half(LOW_RANK[:rows] * unit + mean))
    assert (fitted.n_components_, fitted.noise_variance_) == (5, 0)


def test_the_rank_by_other_routes(tmp_path):
    x = LOW_RANK.astype(np.float16)
    assert (
        PCA("rank").fit_covariance(np.cov(x.T).astype(x.dtype), 2000).n_components_ == 5
    )
    assert (
        PCA("rank").fit(pytest.importorskip("dask.array").asarray(x)).n_components_ == 5
    )
    with pytest.importorskip("h5py").File(tmp_path / "rows.h5", "w") as file:
        assert PCA("rank").fit(file.create_dataset("x", data=x)).n_components_ == 5
    x[3, 4] = np.nan
    with pytest.warns(RuntimeWarning, match="1 of 6 components"):
        PCA(6, missing="em", whiten=True).fit(x)


def test_a_float64_stream_remembers_its_float32_rows():
    stream = IncrementalPCA("rank").partial_fit(LOW_RANK[:10])
    stream.partial_fit((LOW_RANK[10:] + 1e3).astype(f4))
    assert stream.n_components_ == 6  # the step in the mean is one more


def test_a_component_a_little_above_the_rounding_survives(half):
    eps = 2.0**-7 if "bfloat" in str(half(NORMED).dtype) else 2.0**-10
    x = half(planted(4000, 16, [*[1.0] * 15, eps / 2]))
    fitted = PCA("rank", whiten=True).fit(x)
    assert_each_close(fitted.explained_variance_, reference(host(x)).variances, 1e-4)


def test_a_column_of_two_neighbouring_values_is_constant(half):
    step = 2.0**-7 if "bfloat" in str(half(NORMED).dtype) else 2.0**-10
    rows = np.c_[normal_rows(300, 2), 1.5 + step * (np.arange(300) % 2)]
    varied = np.c_[rows[:, :2], 1.5 + step * (np.arange(300) % 4)]
    for x, rank in ((rows, 2), (varied, 3)):
        total = host(PCA(standardize=True).fit(half(x)).explained_variance_).sum()
        assert total == pytest.approx(rank, 1e-4)


def test_rounding_does_not_exceed_the_limit_for_q(half):
    x = half(LOW_RANK)
    fitted = pickle.loads(pickle.dumps(PCA(5).fit(x)))
    q, limit = host(stats.q_residuals(fitted, x)), stats.control_limits(fitted, 0.01).q
    assert (q > limit).mean() <= 0.01
    assert limit < 20 * q.mean()
