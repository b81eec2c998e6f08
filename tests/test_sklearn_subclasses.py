"""`anypca.sklearn`, beside the classes that it stands in for."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_each_close,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)

sklearn = pytest.importorskip("sklearn")
pd = pytest.importorskip("pandas")

from scipy import sparse  # noqa: E402
from sklearn import decomposition  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

from anypca import sklearn as ours  # noqa: E402

X = falling(60, 6, float)
SAVED = Path(__file__).parent / "saved"
names = pytest.mark.parametrize("name", ["PCA", "IncrementalPCA"])


def pair(name, *args, **options):
    return [getattr(module, name)(*args, **options) for module in (ours, decomposition)]


def failed_checks(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    failed = [each for each in results if each["status"] == "failed"]
    return [(each["check_name"], repr(each["exception"])) for each in failed]


@names
@pytest.mark.filterwarnings("ignore:An ill-conditioned")  # a check's fit is singular
def test_it_is_one_of_theirs(name):
    mine, theirs = pair(name)
    assert isinstance(mine, type(theirs))
    assert mine.get_params() == theirs.get_params()
    assert str(mine.get_metadata_routing()) == str(theirs.get_metadata_routing())
    assert name in mine._repr_html_()
    # Older checks try CUDA wherever torch was built for it, and then fail any class.
    if failed := failed_checks(mine):
        assert failed == failed_checks(theirs)


INPUTS = {
    "array": X,
    "single": X.astype(f4),
    "half": X.astype("f2"),
    "lists": (9 * X).astype(int).tolist(),
    "sparse": sparse.csr_matrix(X * (X > 0)),
    "float labels": pd.DataFrame(X, columns=np.arange(6) / 2),
    "names": pd.DataFrame(X, columns=list("abcdef")),
    "mixed labels": pd.DataFrame(X, columns=[0, *"bcdef"]),
    "nan": X * np.r_[np.nan, np.ones(5)],
    "vector": X[0],
    "no rows": X[:0],
    "stack": X.reshape(3, 20, 6),
    "text": X.astype(str) + "x",
    "complex": X * 1j,
}
OPTIONS = [
    *(
        {"n_components": k}
        for k in (None, 0, 2, np.int64(3), 6, 7, -1, 0.8, 1.0, "mle", "x")
    ),
    {"n_components": 2, "whiten": True},
    {"whiten": "zca"},
    {"svd_solver": "arpack"},
    {"svd_solver": "arpack", "n_components": 6},
    {"svd_solver": "randomized", "n_components": 0.5},
    {"svd_solver": "gram"},
    {
        "svd_solver": "full",
        "iterated_power": 3,
        "random_state": np.random.RandomState(0),
    },
    {"n_oversamples": 0},
    {"batch_size": 0},
    {"batch_size": 3, "n_components": 5},
]


def outcome(estimator, x):
    try:
        return estimator.fit(x)
    except Exception as error:
        return error


@names
@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.filterwarnings("ignore:(Mean of empty|invalid value):RuntimeWarning")
def test_the_same_results_and_the_same_refusals(name, form):
    x, known = INPUTS[form], pair(name)[1].get_params().keys()
    tol = 1e-4 if form == "single" else 1e-8
    for options in (each for each in OPTIONS if each.keys() <= known):
        options = options if name == "PCA" else {"batch_size": 60} | options
        mine, theirs = (outcome(each, x) for each in pair(name, **options))
        if isinstance(theirs, Exception):
            assert isinstance(mine, type(theirs)), (options, mine, theirs)
            continue
        assert not isinstance(mine, Exception), (options, mine)
        public = [key for key in vars(theirs) if key.endswith("_") and key[0] != "_"]
        assert sorted(public) == sorted(key for key in vars(mine) if key.endswith("_"))
        found, right = mine.transform(x), theirs.transform(x)
        assert found.shape == right.shape
        if right.size:
            assert_close_to_scale(found, right, tol)
            assert mine.noise_variance_ == pytest.approx(
                theirs.noise_variance_, tol, 1e-14
            )
            for key in set(public) - {"feature_names_in_", "noise_variance_"}:
                assert_close_to_scale(getattr(mine, key), getattr(theirs, key), tol)
            assert name != "PCA" or found.dtype == right.dtype


@names
def test_attributes_are_plain(name):
    fitted = pair(name, 2, whiten=True)[0].fit(X)
    scores = fitted.transform(X)
    fitted.components_[0] *= -1
    fitted.explained_variance_ = fitted.explained_variance_ * [1, 4]
    assert_close_to_scale(fitted.transform(X), scores * [-1, 0.5], 1e-12)
    built = pair(name)[0]
    built.components_, built.mean_ = np.eye(6)[:2], np.ones(6)
    assert_close_to_scale(built.transform(X), X[:, :2] - 1, 1e-12)


@names
def test_names_and_unfitted_use(name):
    fitted = pair(name, 2)[0].set_output(transform="pandas")
    with pytest.raises(sklearn.exceptions.NotFittedError):
        fitted.transform(X)
    assert list(fitted.fit_transform(INPUTS["names"])) == [
        f"{name.lower()}{i}" for i in "01"
    ]
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert isinstance(fitted.transform(X), pd.DataFrame)


@names
def test_right_where_theirs_is_wrong(name):
    x = (falling(900, 8) + 1e4).astype(f4)
    fitted, right = pair(name, 3, whiten=True)[0].fit(x), reference(x)
    assert_each_close(fitted.explained_variance_, right.variances[:3], 1e-5)
    assert_close_to_scale(
        fitted.transform(x), right.scores(3, True), 2e-3
    )  # `mean_` is a float32
    assert_close_to_scale(fitted.get_covariance(), right.covariance(3), 1e-5)
    assert_close_to_scale(
        fitted.get_precision(), np.linalg.inv(right.covariance(3)), 1e-4
    )
    flat = planted(30, 4, [2, 1])
    assert not pair(name, 3, whiten=True)[0].fit_transform(flat)[:, 2].any()


def test_partial_fit():
    mine, theirs = pair("IncrementalPCA")
    for each in (mine, theirs):
        each.partial_fit(X[:20]).partial_fit(X[20:21].copy(), None, False)
        with pytest.raises(TypeError, match="sparse"):
            each.partial_fit(INPUTS["sparse"])
        with pytest.raises(ValueError, match="changed from 6 to 2"):
            copy.copy(each).set_params(n_components=2).partial_fit(X)
        with pytest.raises(ValueError, match="first partial_fit"):
            type(each)(3).partial_fit(X[:2])
    adopted = ours.IncrementalPCA()
    vars(adopted).update(vars(theirs))
    for each in (mine, adopted):
        assert_close_to_scale(
            each.partial_fit(X[21:]).transform(X), reference(X).scores(6), 1e-10
        )
        assert_close_to_scale(each.var_, X.var(axis=0), 1e-10)


def test_partial_fit_goes_on_from_edited_attributes():
    mine, theirs = (each.partial_fit(X[:30]) for each in pair("IncrementalPCA"))
    for each in (mine, theirs):
        each.mean_ += 10
        each.partial_fit(X[30:])
    assert_close_to_scale(mine.transform(X), theirs.transform(X), 1e-10)


@names
@pytest.mark.parametrize("method", ["fit", "fit_transform"])
def test_a_refused_refit_leaves_the_fit(name, method):
    fitted = pair(name, 2)[0].fit(INPUTS["names"])
    for bad in (X[:, :1], INPUTS["nan"][:, :4], INPUTS["nan"]):
        with pytest.raises(ValueError, match="n_components|NaN"):
            getattr(fitted, method)(bad)
        scores = fitted.transform(INPUTS["names"])
        assert_close_to_scale(scores, reference(X).scores(2), 1e-9)
    fresh = pair("IncrementalPCA", 2)[0]
    with pytest.raises(ValueError, match="NaN"):
        fresh.partial_fit(INPUTS["nan"])
    assert not hasattr(fresh, "n_features_in_")


@pytest.mark.parametrize("step", ["_fit", "_fit_full", "_fit_truncated"])
def test_a_subclass_that_overrides_a_step_of_the_fit(step):
    def doubling(self, x, *args):
        return getattr(ours.PCA, step)(self, 2 * x, *args)

    solver = "arpack" if step == "_fit_truncated" else "full"
    mine = type("Doubling", (ours.PCA,), {step: doubling})(2, svd_solver=solver)
    right = reference(2 * X)
    assert_each_close(mine.fit(X).explained_variance_, right.variances[:2], 1e-9)
    assert_close_to_scale(mine.fit_transform(X), right.scores(2), 1e-9)


def test_subclasses_that_override_other_steps():
    class Doubling(ours.IncrementalPCA):
        def partial_fit(self, X, y=None, check_input=True):
            return super().partial_fit(2 * X, y, check_input)

    class Negated(ours.PCA):
        def _transform(self, *args, **options):
            return -super()._transform(*args, **options)

    stream = Doubling(2, batch_size=20).fit(INPUTS["names"])
    assert_each_close(stream.explained_variance_, reference(2 * X).variances[:2], 1e-9)
    assert list(stream.feature_names_in_) == list("abcdef")
    assert_close_to_scale(Negated(2).fit(X).transform(X), -reference(X).scores(2), 1e-9)


def test_patching():
    before = decomposition.PCA, decomposition.IncrementalPCA
    early = decomposition.PCA(2).fit(X)
    with ours.patch():
        assert decomposition.IncrementalPCA is ours.IncrementalPCA
        with ours.patch():
            pass
        saved = pickle.dumps(
            [decomposition.PCA(2).fit(normal_rows(9, 6)).fit(X), early]
        )
    assert (decomposition.PCA, decomposition.IncrementalPCA) == before
    mine, theirs = pickle.loads(saved)
    assert (type(mine), type(theirs)) == (ours.PCA, before[0])
    assert_close_to_scale(mine.transform(X), theirs.transform(X), 1e-10)
    ours.patch()
    ours.unpatch()
    assert decomposition.PCA is before[0]


@pytest.mark.filterwarnings("ignore:Trying to unpickle")  # under another scikit-learn
def test_pickles_of_the_first_release():
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    batch, stream = pickle.loads((SAVED / "sklearn-1.pickle").read_bytes())
    for each in (batch, stream.partial_fit(rows[9:])):  # the stream has the rows before
        assert_close_to_scale(each.transform(rows), reference(rows).scores(2), 1e-10)


@pytest.mark.parametrize(
    "x", [normal_rows(10, 30), np.c_[normal_rows(50, 4), np.ones(50)]]
)
def test_a_singular_model_has_no_likelihood(x):
    assert ours.PCA().fit(x).score(x) == -np.inf


def test_a_stream_that_restarts_from_its_attributes_keeps_the_total_variance():
    fitted = ours.IncrementalPCA(2).partial_fit(X[:30])
    fitted.components_ = fitted.components_.astype("f2").astype(float)
    for stop in 45, 60:
        fitted.partial_fit(X[stop - 15 : stop])
        total, kept = X[:stop].var(axis=0, ddof=1).sum(), fitted.explained_variance_
        assert_each_close(fitted.var_, X[:stop].var(axis=0), 1e-10)
        assert_each_close(fitted.explained_variance_ratio_, kept / total, 1e-10)
        assert_each_close(fitted.noise_variance_, (total - kept.sum()) / 4, 1e-10)
    assert_each_close(fitted.fit(X[:30]).var_, X[:30].var(axis=0), 1e-10)
