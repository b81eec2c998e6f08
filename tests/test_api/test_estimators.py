"""The estimator's options and attributes."""

import numpy as np
import pytest
from answers import (
    PROMISE,
    SOLVERS,
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    planted,
    reference,
)
from backends import host

import anypca
from anypca import PCA, IncrementalPCA
from anypca._backends import spec_of

WORKED = [[2, 0, 1, 3, 5], [3, 2, 2, 4, 7], [4, 4, 3, 5, 9], [5, 6, 4, 6, 11]]
estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("ddof", "variance"), [(0, 13.75), (1, 55 / 3)])
def test_worked_example(backend, solver, ddof, variance):
    x = backend(np.array(WORKED, np.int32))
    fitted = PCA(2, ddof=ddof, svd_solver=solver).fit(x)
    assert_each_close(fitted.explained_variance_, [variance, 0], 1e-6)
    assert_close_to_scale(
        host(fitted.components_)[0], [0.3015, 0.6030, 0.3015, 0.3015, 0.6030], 1e-4
    )
    assert_close_to_scale(
        fitted.transform(x), np.c_[[-4.9749, -1.6583, 1.6583, 4.9749], [0] * 4], 1e-4
    )


@estimators
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
def test_every_attribute(backend, dtype, estimator, center, standardize):
    x = (normal_rows(60, 6) @ normal_rows(6, 6, 1) + 2).astype(dtype)
    options = {"center": center, "standardize": standardize, "ddof": 0}
    fitted, right = estimator(3, **options).fit(backend(x)), reference(x, **options)
    variances, tol = right.variances[:3], PROMISE[dtype]
    expected = {
        "components_": right.components[:3],
        "explained_variance_": variances,
        "explained_variance_ratio_": variances / right.variances.sum(),
        "singular_values_": np.sqrt(60 * variances),
        "loadings_": right.components[:3].T * np.sqrt(variances),
        "mean_": right.mean,
    } | ({"scale_": right.scale} if standardize else {})
    found = {name: getattr(fitted, name) for name in expected}
    scores = fitted.transform(backend(x))
    for name, value, answer in [
        ("scores", scores, right.scores(3)),
        ("density", fitted.score_samples(backend(x)), right.log_density(3)),
        ("covariance", fitted.get_covariance(), right.covariance(3)),
        ("precision", fitted.get_precision(), np.linalg.inv(right.covariance(3))),
        (
            "rows",
            fitted.inverse_transform(scores),
            right.scores(3) @ right.components[:3] * right.scale + right.mean,
        ),
    ]:
        found[name], expected[name] = value, answer
    for name, value in found.items():
        assert backend.holds(value, dtype), name
        assert_close_to_scale(value, expected[name], tol)
    assert_each_close(fitted.noise_variance_, right.variances[3:].mean(), tol)
    assert (fitted.scale_ is not None) == standardize
    assert (fitted.n_components_, fitted.n_samples_, fitted.n_features_in_) == (
        3,
        60,
        6,
    )
    assert fitted.solver_ == "covariance_eigh"


@estimators
@pytest.mark.parametrize(
    ("asked", "kept"),
    [(None, 6), (2, 2), (0.5, 2), (0.9, 3), ("kaiser", 3), ("mle", 3)],
)
def test_forms_of_n_components(backend, estimator, asked, kept):
    x = planted(500, 6, np.sqrt([45, 30, 22, 1.05, 1, 0.95]))
    assert estimator(asked).fit(backend(x)).n_components_ == kept


def test_a_fraction_must_be_exceeded():
    x = np.r_[np.eye(4), -np.eye(4)]
    assert PCA(0.5, ddof=0).fit(x).n_components_ == 3


def test_kaiser_keeps_one_of_equal_variances(backend):
    assert PCA("kaiser").fit(backend(planted(50, 4, [1] * 4))).n_components_ == 1


@estimators
@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.parametrize("k", [2, 6])
def test_whitening(backend, estimator, whiten, k):
    x = falling(80, 6)
    right = reference(x)
    fitted = estimator(k, whiten=whiten).fit(backend(x))
    assert_close_to_scale(fitted.transform(backend(x)), right.scores(k, whiten), 1e-4)
    fitted.set_params(whiten_eps=0.5)
    right.variances += 0.5
    scores = fitted.transform(backend(x))
    assert_close_to_scale(scores, right.scores(k, whiten), 1e-4)
    rows = right.scores(k) @ right.components[:k] + right.mean
    assert_close_to_scale(fitted.inverse_transform(scores), rows, 1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_count_rows(backend, solver):
    x, counts = falling(40, 5), np.arange(40, dtype=np.int32) % 4
    options = {"standardize": True, "svd_solver": solver}
    weighted = PCA(3, **options).fit(backend(x), sample_weight=backend(counts))
    assert_same_fit(weighted, PCA(3, **options).fit(np.repeat(x, counts, axis=0)), 1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_mask_selects_rows_whatever_the_others_hold(backend, solver):
    x, mask = falling(40, 5), np.arange(40) % 3 > 0
    x[~mask] = [np.nan, np.inf, 1e30, 0, -1]
    masked = PCA(3, svd_solver=solver).fit(backend(x), sample_weight=mask)
    assert_same_fit(masked, PCA(3).fit(x[mask]), 1e-5)


def test_weights_can_stand_for_more_rows_than_there_are():
    x = normal_rows(2, 5)
    weighted = PCA().fit(x, sample_weight=[2, 2])
    assert_same_fit(weighted, PCA().fit(np.repeat(x, 2, axis=0)), 1e-9)


@estimators
@pytest.mark.parametrize("kind", [np.int32, np.uint8, bool])
def test_integers_give_the_widest_float(backend, estimator, kind):
    x = (abs(normal_rows(30, 4)) * [40, 9, 3, 2]).astype(np.int32).astype(kind)
    scores = estimator(2).fit_transform(backend(x))
    assert backend.holds(scores, np.float64)
    assert_close_to_scale(
        scores, reference(x).scores(2), 1e-10 if backend.has_float64 else 1e-5
    )


@estimators
def test_a_fit_serves_other_libraries(backend, estimator):
    x = falling(50, 5)
    right = reference(x).scores(2)
    here, there = estimator(2).fit(x), estimator(2).fit(backend(x))
    for scores in (
        here.transform(backend(x)),
        here.to(backend(x)).transform(backend(x)),
    ):
        assert backend.holds(scores, f4)
        assert_close_to_scale(scores, right, 1e-5)
    assert backend.holds(here.to(backend(x)).components_, f4)
    assert isinstance(here.components_, np.ndarray)
    assert isinstance(there.to(x).components_, np.ndarray)
    assert there.transform(x.astype(float)).dtype == float
    assert_close_to_scale(there.transform(x), right, 1e-5)


def test_state_moves_to_a_callers_library_once(backend, monkeypatch):
    x = falling(50, 5)
    fitted, data = PCA(2).fit(x), backend(x)
    first = fitted.transform(data)
    monkeypatch.setattr(type(spec_of(data)), "copy", None)
    assert_close_to_scale(fitted.transform(data), first, 0)


@estimators
@pytest.mark.parametrize("axis", [-1, 0, 1, 2])
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_feature_axis(backend, small_blocks, estimator, axis, whiten):
    flat, mask = falling(3 * 7 * 50, 5), np.arange(1050) % 4 > 0
    x = backend(np.moveaxis(flat.reshape(3, 7, 50, 5), -1, axis))
    fitted = estimator(2, feature_axis=axis, whiten=whiten)
    scores = fitted.fit_transform(x, sample_weight=backend(mask.reshape(3, 7, 50)))
    right = reference(flat, mask)

    def shaped(rows):
        return np.moveaxis(rows.reshape(3, 7, 50, -1), -1, axis)

    assert_close_to_scale(scores, shaped(right.scores(2, whiten)), 1e-4)
    rows = right.scores(2) @ right.components[:2] + right.mean
    assert_close_to_scale(fitted.inverse_transform(scores), shaped(rows), 1e-4)
    assert_close_to_scale(
        fitted.score_samples(x), right.log_density(2).reshape(3, 7, 50), 1e-4
    )


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_rows_served_one_at_a_time(backend, monkeypatch, offset, whiten):
    x = falling(50, 5) + offset
    fitted, right = (
        PCA(2, whiten=whiten).fit(backend(x)),
        reference(x).scores(2, whiten),
    )
    fitted.transform(backend(x))
    with monkeypatch.context() as patch:
        patch.setattr(fitted, "_map", None)  # the long way
        assert_close_to_scale(fitted.transform(backend(x[7:8])), right[7:8], 1e-4)
    assert backend.holds(
        fitted.transform(backend(x[:1].astype(np.float16))), np.float16
    )
    for bad, cause in (
        (x[:1] * np.nan, "NaN"),
        (x[:1, :4], "4 features"),
        (x[0], "1D"),
    ):
        with pytest.raises(ValueError, match=cause):
            fitted.transform(backend(bad))
    assert_close_to_scale(
        fitted.set_params(whiten=True).transform(backend(x)),
        reference(x).scores(2, True),
        1e-4,
    )


def test_transform_takes_any_leading_axes(backend):
    x = falling(24, 5)
    fitted = PCA(2).fit(backend(x))
    scores = fitted.transform(backend(x.reshape(2, 3, 4, 5)))
    assert_close_to_scale(scores, reference(x).scores(2).reshape(2, 3, 4, 2), 1e-5)
    assert tuple(fitted.transform(backend(x[:0])).shape) == (0, 2)


@estimators
def test_verbose_shows_a_bar(terminal, estimator):
    estimator(2).fit(normal_rows(5000, 3))
    assert not terminal.readouterr().err
    estimator(2, verbose=True).fit(normal_rows(5000, 3))
    assert "100%" in terminal.readouterr().err


@estimators
def test_verbose_writes_nothing_to_a_log(capsys, estimator):
    estimator(2, verbose=True).fit(normal_rows(5000, 3))
    assert capsys.readouterr() == ("", "")


def test_public_surface():
    assert anypca.__all__ == [
        "PCA",
        "IncrementalPCA",
        "NotFittedError",
        "PCAResult",
        "Projection",
        "SVDResult",
        "StreamMoments",
        "load",
        "pca",
        "svd",
    ]
    assert anypca.stats.varimax.__module__ == "anypca.stats"
    assert not hasattr(anypca, "nothing")
    assert repr(PCA(3, whiten="zca")) == "PCA(n_components=3, whiten='zca')"


@estimators
def test_changing_an_attribute_does_not_reach_the_fit(backend, estimator):
    x = falling(50, 4)
    fitted, twin = (estimator(2, standardize=True).fit(backend(x)) for _ in range(2))
    for name in ("components_", "explained_variance_", "mean_", "scale_"):
        array = getattr(fitted, name)
        array *= -2
        assert_close_to_scale(getattr(fitted, name), getattr(twin, name), 0)
    assert_close_to_scale(fitted.transform(x), twin.transform(x), 0)
