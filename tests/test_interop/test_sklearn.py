"""The one-line swap for scikit-learn."""

import pickle

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f8,
    falling,
    normal_rows,
    reference,
)

from anypca import PCA, IncrementalPCA

sklearn = pytest.importorskip("sklearn")
pd = pytest.importorskip("pandas")

from sklearn import decomposition  # noqa: E402
from sklearn.compose import ColumnTransformer  # noqa: E402
from sklearn.linear_model import LogisticRegression  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

X = falling(90, 6, f8)
FRAME = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(90)[::-1] + 7)
estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


@estimators
@pytest.mark.filterwarnings("ignore:.*does not inherit from")
@pytest.mark.filterwarnings("ignore:.*single pass")  # repeated rows have low rank
def test_check_estimator(estimator):
    differs = {"check_complex_data": "anypca fits complex data"}
    results = check_estimator(
        estimator(), expected_failed_checks=differs, on_skip=None, on_fail=None
    )
    assert [r["check_name"] for r in results if r["status"] == "xfail"] == [*differs]
    failed = {
        r["check_name"]: r["exception"] for r in results if r["status"] == "failed"
    }
    assert not failed
    assert sum(r["status"] == "passed" for r in results) > 45


@estimators
@pytest.mark.parametrize("asked", [None, 3, 0.8, "mle"])
@pytest.mark.parametrize("whiten", [False, True])
def test_equal_to_scikit_learn(estimator, asked, whiten):
    ours = estimator(asked, whiten=whiten).fit(FRAME)
    theirs = decomposition.PCA(asked, whiten=whiten).fit(FRAME)
    for name in vars(theirs):
        if name.endswith("_") and name != "feature_names_in_":
            assert_close_to_scale(getattr(ours, name), getattr(theirs, name), 1e-9)
    assert list(ours.feature_names_in_) == list(theirs.feature_names_in_)
    scores = theirs.transform(FRAME)
    assert_close_to_scale(ours.transform(FRAME), scores, 1e-9)
    assert_close_to_scale(
        ours.inverse_transform(scores), theirs.inverse_transform(scores), 1e-9
    )
    if not whiten:
        for method in ("score", "score_samples"):
            assert_close_to_scale(
                getattr(ours, method)(FRAME), getattr(theirs, method)(FRAME), 1e-9
            )
        assert_close_to_scale(ours.get_covariance(), theirs.get_covariance(), 1e-9)
        assert_close_to_scale(ours.get_precision(), theirs.get_precision(), 1e-9)


def test_equal_to_its_incremental_pca():
    ours, theirs = IncrementalPCA().fit(X), decomposition.IncrementalPCA().fit(X)
    for name in vars(theirs).keys() - {"batch_size_"}:
        if name.endswith("_"):
            assert_close_to_scale(getattr(ours, name), getattr(theirs, name), 1e-9)


@estimators
def test_output_names(estimator):
    theirs = getattr(decomposition, estimator.__name__)(2).fit(X)
    fitted = estimator(2).fit(FRAME)
    assert list(fitted.get_feature_names_out()) == list(theirs.get_feature_names_out())
    fitted.set_params(whiten="zca")
    assert list(fitted.get_feature_names_out(FRAME.columns)) == list("abcdef")
    assert fitted.fit(X).get_feature_names_out()[-1] == "x5"
    with pytest.raises(ValueError, match="length equal"):
        fitted.get_feature_names_out(["a"])
    with pytest.raises(ValueError, match="not equal to feature_names_in_"):
        fitted.fit(FRAME).get_feature_names_out(list("uvwxyz"))


@estimators
def test_grid_search(estimator):
    x = normal_rows(200, 4) * [9, 5, 1, 0.1]
    step = estimator.__name__.lower()
    search = GridSearchCV(
        make_pipeline(estimator(), LogisticRegression()),
        {f"{step}__n_components": [1, 2]},
    )
    assert search.fit(x, x[:, 1] > 0).best_params_ == {f"{step}__n_components": 2}
    assert "n_components=2" in search.best_estimator_._repr_html_()


def test_what_scikit_learn_code_passes_and_catches():
    assert_each_close(PCA(2, standardize=True).fit(X).var_, X.var(axis=0), 1e-12)
    with pytest.raises(sklearn.exceptions.NotFittedError) as caught:
        PCA().transform(X)
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
    with pytest.raises(AttributeError, match="align.*anypca.sklearn"):
        PCA(2).fit(X).components_ = X


def test_subclasses():
    class Logged(PCA):
        def __init__(self, offset=9, **kwargs):
            super().__init__(n_components=2, **kwargs)
            self.offset = offset

        def fit(self, X, y=None):
            return super().fit(np.asarray(X) + self.offset)

    again = sklearn.clone(Logged(0, whiten=True).set_params(ddof=0))
    assert again.get_params() == {"offset": 0, "whiten": True, "ddof": 0}
    assert_close_to_scale(
        again.fit_transform(X), reference(X, ddof=0).scores(2, True), 1e-9
    )


def test_columns_labelled_by_wavelength():
    table = pd.DataFrame(X, columns=400.5 + np.arange(6))
    steps = ColumnTransformer([("few", PCA(2), slice(1, 5))]).set_output(
        transform="pandas"
    )
    assert_close_to_scale(
        steps.fit_transform(table), reference(X[:, 1:5]).scores(2), 1e-9
    )
    assert list(steps.get_feature_names_out()) == ["few__pca0", "few__pca1"]


def test_a_frame_without_names_is_taken_by_position():
    with pytest.warns(UserWarning, match="by position"):
        assert_close_to_scale(
            PCA(2).fit(FRAME).transform(pd.DataFrame(X)), reference(X).scores(2), 1e-9
        )


def test_column_transformer_and_local_output():
    steps = ColumnTransformer([("few", PCA(2), list("abcd"))], remainder="passthrough")
    found = sklearn.clone(steps.set_output(transform="pandas")).fit_transform(FRAME)
    assert list(found)[:3] == ["few__pca0", "few__pca1", "remainder__e"]
    assert found.index.equals(FRAME.index)
    assert_close_to_scale(found.iloc[:, :2], PCA(2).fit_transform(X[:, :4]), 1e-12)


@estimators
def test_global_output(estimator):
    with sklearn.config_context(transform_output="pandas"):
        assert estimator(2).fit_transform(FRAME).index.equals(FRAME.index)
        plain = estimator(2).set_output(transform="default").set_output()
        assert isinstance(plain.fit_transform(FRAME), np.ndarray)


@estimators
@pytest.mark.parametrize("name", ["sample_weight", "alias"])
def test_routed_weights(estimator, name):
    w, step = np.arange(90) % 4, estimator(2)
    with sklearn.config_context(enable_metadata_routing=True):
        if name == "alias":
            step.set_fit_request(sample_weight="alias")
        last = LogisticRegression().set_fit_request(sample_weight=False)
        pipeline = sklearn.clone(make_pipeline(step, last)).fit(X, w > 1, **{name: w})
    assert_same_fit(pipeline[0], PCA(2).fit(X.repeat(w, axis=0)), 1e-9)
