"""Other libraries' own code, under the patch and without it: the `patched` session."""

import importlib
import sys

import numpy as np
import pytest
from answers import assert_close_to_scale, falling
from scipy import sparse

import anypca.sklearn
from anypca._fit import pipeline as our_pipeline

pytestmark = pytest.mark.filterwarnings(
    "ignore"
)  # these libraries have many of their own
X = falling(400, 30, float)


@pytest.fixture
def both(monkeypatch):
    """Give a function that returns a job's result without the patch, and under it."""
    solves, real = [], our_pipeline.model_from
    monkeypatch.setattr(
        our_pipeline, "model_from", lambda *a: solves.append(1) or real(*a)
    )

    def results(job):
        theirs = job()
        assert not solves
        with anypca.sklearn.patch():
            ours = job()
        assert solves
        return theirs, ours

    return results


@pytest.mark.parametrize("form", ["dense", "sparse", "chunked"])
def test_scanpy(both, form):
    import scanpy

    def job():
        cells = scanpy.AnnData(
            sparse.csr_matrix(X * (X > 0)) if form == "sparse" else X
        )
        # With all components but one, scikit-learn's stream is nearly exact too.
        options = {"n_comps": 29, "chunked": True, "chunk_size": 200}
        scanpy.pp.pca(cells, **(options if form == "chunked" else {"n_comps": 5}))
        return (
            cells.obsm["X_pca"],
            cells.varm["PCs"],
            cells.uns["pca"]["variance_ratio"],
        )

    for theirs, ours in zip(*both(job), strict=True):
        assert_close_to_scale(
            ours[..., :5], theirs[..., :5], 2e-3 if form == "chunked" else 1e-5
        )


def test_pyod(both):
    def job():
        sys.modules.pop("pyod.models.pca", None)  # it imports the class by name
        detector = importlib.import_module("pyod.models.pca").PCA().fit(X[:300])
        return detector.decision_function(X[300:])

    assert_close_to_scale(*both(job), 1e-8)


@pytest.mark.parametrize("name", ["PCA", "IncrementalPCA"])
def test_skl2onnx(both, name):
    import onnxruntime
    import skl2onnx
    from sklearn import decomposition, pipeline, preprocessing

    def job():
        step = getattr(decomposition, name)(5, whiten=True)
        step.set_params(**{"batch_size": 400} if name != "PCA" else {})
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), step).fit(X)
        graph = skl2onnx.to_onnx(model, X[:1].astype(np.float32)).SerializeToString()
        scores = onnxruntime.InferenceSession(graph).run(
            None, {"X": X.astype(np.float32)}
        )
        assert_close_to_scale(scores[0], model.transform(X), 1e-5)
        return scores[0]

    assert_close_to_scale(*both(job), 1e-5)


def test_an_export_whitens_a_null_component_to_zero():
    import onnxruntime
    import skl2onnx

    x = np.c_[X[:, :4], X[:, 0]].astype(np.float32)
    fitted = anypca.sklearn.PCA(whiten=True).fit(x)
    graph = skl2onnx.to_onnx(fitted, x[:1]).SerializeToString()
    (scores,) = onnxruntime.InferenceSession(graph).run(None, {"X": x})
    assert_close_to_scale(scores, fitted.transform(x), 1e-5)
    assert not scores[:, -1].any()
