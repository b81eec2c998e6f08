"""Bad input gets an error that names the cause, and changes nothing."""

import numpy as np
import pytest
from answers import SOLVERS, assert_close_to_scale, f4, normal_rows

from anypca import PCA, IncrementalPCA, pca

X = normal_rows(20, 4)
estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


def holding(value, at=(7, 2)):
    x = X.copy()
    x[at] = x[15, 0] = value
    return x


BAD_ARRAYS = {
    "nan": (holding(np.nan), "NaN.*row 7, column 2"),
    "first nan": (holding(np.nan, (0, 1)), "NaN.*row 0, column 1"),
    "infinity": (holding(-np.inf), "infinity.*row 7, column 2"),
    "no rows": (X[:0], "0 sample"),
    "no columns": (X[:, :0], "0 feature"),
    "one row": (X[:1], "1 sample.*ddof=1"),
    "vector": (X[0], "Reshape your data"),
    "stack": (X.reshape(2, 10, 4), "feature_axis=-1.*anypca.pca"),
    "too large": ((X * 1e30).astype(f4), "do not fit in float32"),
    "too small": ((X * 1e-30).astype(f4), "do not fit in float32"),
}


@estimators
@pytest.mark.parametrize("case", BAD_ARRAYS)
def test_bad_array(backend, estimator, case):
    x, message = BAD_ARRAYS[case]
    fitted = estimator(1).fit(backend(X))
    before = fitted.transform(backend(X))
    with pytest.raises(ValueError, match=message):
        fitted.fit(backend(x))
    assert_close_to_scale(fitted.transform(backend(X)), before, 0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_finds_nan(backend, solver):
    with pytest.raises(ValueError, match="row 7, column 2"):
        PCA(2, svd_solver=solver).fit(backend(holding(np.nan)))


@estimators
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_invalid(holding(np.nan)), "masked.*row 7, column 2"),
        ([["1", "2"], ["3", "4"]], "text"),
        (np.array([[1, "a"], [2, "b"]], object), "text"),
        ([[1, 2], [3]], "same length"),
        ([[1, {}], [2, 3]], "only real numbers"),
        ([[1, None], [2, 3]], "NaN.*row 0, column 1"),
        (np.zeros((3, 2), "datetime64[s]"), "datetime64"),
        (iter([X]), "fit_batches"),
        (None, "NoneType"),
        ("rows.h5", "Open the file"),
        ({"rows": X}, "a dict, not an array.*X\\[key"),
        (X * 1e200, "do not fit in float64"),
        (X * 1e-200, "do not fit in float64"),
    ],
)
def test_bad_object(estimator, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator().fit(x)


@estimators
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-np.ones(20), "holds -1"),
        (np.full(20, np.nan), "holds nan"),
        (np.zeros(20), "all zero"),
        (np.ones(19), r"shape \(19,\)"),
        (np.ones((20, 1)), r"shape \(20, 1\)"),
        (np.full(20, 0.05), "sums to 1.*ddof=0"),
    ],
)
def test_bad_weights(backend, estimator, weights, message):
    with pytest.raises(ValueError, match=message):
        estimator(2).fit(backend(X), sample_weight=backend(weights))


def test_weights_that_overflow():
    with pytest.raises(ValueError, match="overflows"):
        PCA().fit(X, sample_weight=np.full(20, 1e308))


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "n_components": [0, -1, 5, 1.0, 2.5, True, "all", [2]],
        "whiten": ["pca", 2, None],
        "whiten_eps": [-1, np.inf, "a"],
        "center": ["no"],
        "standardize": [None],
        "ddof": [-1, 20],
        "feature_axis": [2, 0.5],
        "svd_solver": ["fast"],
        "tol": [-1],
        "random_state": [-1, "a"],
        "compute_dtype": ["float16"],
    }.items(),
)
def test_bad_option(name, values):
    takers = [kind for kind in (PCA, IncrementalPCA) if name in kind().get_params()]
    assert takers
    for kind in takers:
        for value in values:
            with pytest.raises(ValueError, match=f"{name}="):
                kind(**{name: value}).fit(X)


def test_unknown_parameter():
    with pytest.raises(ValueError, match="'colour'.*n_components"):
        PCA().set_params(colour=1)


def test_mle_needs_tall_data():
    with pytest.raises(ValueError, match="at least as many samples"):
        PCA("mle").fit(X.T)


@estimators
def test_use_before_fit(estimator, tmp_path):
    unfitted = estimator()
    for method in ("transform", "inverse_transform", "score", "score_samples", "to"):
        with pytest.raises(ValueError, match="not fitted"):
            getattr(unfitted, method)(X)
    with pytest.raises(ValueError, match="not fitted"):
        unfitted.save(tmp_path / "model")
    assert not hasattr(unfitted, "components_")


def test_bad_rows_after_fit(backend):
    fitted = PCA(2).fit(backend(X))
    for method in (fitted.transform, fitted.score):
        with pytest.raises(ValueError, match="3 features.*expecting 4"):
            method(backend(X[:, :3]))
        with pytest.raises(ValueError, match=r"NaN.*row \(0, 7\), column 2"):
            method(backend(holding(np.nan).reshape(2, 10, 4)))
    with pytest.raises(ValueError, match="4 scores.*expecting 2"):
        fitted.inverse_transform(backend(X))
    with pytest.raises(ValueError, match="empty"):
        fitted.score(backend(X[:0]))


def test_results_that_overflow(backend):
    fitted = PCA(2, whiten=True).fit(backend((X * 1e-10).astype(f4)))
    with pytest.raises(ValueError, match="results do not fit in float32"):
        fitted.transform(backend((X * 1e30).astype(f4)))


def test_singular_model_has_no_likelihood(backend):
    x = backend(np.c_[X, X])
    for k in (4, 6):
        fitted = PCA(k).fit(x)
        with pytest.raises(ValueError, match="singular.*4 of 8"):
            fitted.score(x)
        with pytest.raises(ValueError, match="singular"):
            fitted.get_precision()


@pytest.mark.parametrize(
    ("shape", "solver"), [((10**6, 2), "gram"), ((2, 10**6), "covariance_eigh")]
)
def test_workspace_beyond_memory(backend, shape, solver):
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GiB.*'auto'"):
        PCA(1, svd_solver=solver).fit(backend(np.zeros(shape, f4)))


def test_function_refusals(backend):
    stack = holding(np.nan).reshape(2, 10, 4)
    with pytest.raises(ValueError, match=r"NaN.*row \(0, 7\), column 2"):
        pca(backend(stack), 2)
    stack = X.reshape(2, 10, 4)
    for x, k, message in [
        (stack, 0.5, "could differ"),
        (stack, 5, "at most 4"),
        (stack[:, :1], 1, "1 sample"),
        (stack[:0], 1, "empty"),
        ((stack * 1e30).astype(f4), 1, "do not fit"),
        ((stack * 1e-30).astype(f4), 1, "do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            pca(backend(x), k)


def test_a_failed_fit_transform_changes_nothing():
    fitted, x = PCA(2).fit(X), holding(np.nan)
    with pytest.raises(ValueError, match="NaN"):
        fitted.fit_transform(x, sample_weight=np.isfinite(x).all(axis=1))
    assert fitted.n_samples_ == 20


def test_a_stack_warns_of_weights_that_sum_to_about_one(backend):
    weights = backend(np.array([[1.0] * 10, [0.1001] * 10], f4))
    with pytest.warns(RuntimeWarning, match="sums to 1.001.*ddof=0"):
        pca(
            backend(normal_rows(20, 3).reshape(2, 10, 3).astype(f4)),
            1,
            sample_weight=weights,
        )


def test_rounded_shares_as_weights_warn():
    with pytest.warns(RuntimeWarning, match="sums to 1.002.*ddof=0"):
        PCA(2).fit(X, sample_weight=np.full(20, 0.0501))


def test_to_takes_no_class():
    with pytest.raises(TypeError, match="array to follow or a torch device"):
        PCA(2).fit(X).to(float)


@pytest.mark.parametrize("name", ["copy", "iterated_power", "batch_size"])
def test_an_argument_that_would_be_ignored_is_refused(name):
    for estimator in (PCA, IncrementalPCA):
        with pytest.raises(TypeError, match=name):
            estimator(**{name: 3})


def test_standardised_squares_out_of_range_are_refused():
    x = np.random.default_rng(0).standard_normal((200, 6))
    with pytest.raises(ValueError, match="do not fit in float64"):
        IncrementalPCA(2, standardize=True).partial_fit(x * 1e155)
    x[::7, 1] = np.nan
    with pytest.raises(ValueError, match="do not fit in float64"):
        PCA(2, standardize=True, missing="em").fit(x * [1e-165, 1, 1, 1, 1, 1])
