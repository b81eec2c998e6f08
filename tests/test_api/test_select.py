"""`select`, and `residual` with the mean kept."""

import copy
import io
import pickle
import re

import numpy as np
import pytest
from answers import (
    PROMISE,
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
from torch_releases import needs_torch

from anypca import PCA, IncrementalPCA, Projection, load, stats

X = falling(60, 8, np.float64) * np.geomspace(1, 30, 8)
OPTIONS = [
    {},
    {"whiten": True, "standardize": True},
    {"whiten": "zca", "center": False},
]


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
@pytest.mark.parametrize("options", OPTIONS)
def test_the_first_three_equal_a_fit_of_three(backend, dtype, estimator, options):
    x, tol = backend(X.astype(dtype)), 10 * PROMISE[dtype]
    many, three = estimator(6, **options).fit(x), PCA(3, **options).fit(x)
    chosen = many.select(3)
    assert type(chosen) is PCA
    assert (chosen.get_params(), many.n_components_) == (three.get_params(), 6)
    assert_same_fit(chosen, three, tol)
    assert backend.holds(chosen.components_, dtype)
    assert chosen.noise_variance_ == pytest.approx(three.noise_variance_, tol)
    assert stats.control_limits(chosen) == pytest.approx(
        stats.control_limits(three), tol
    )
    assert_close_to_scale(chosen.score_samples(x), three.score_samples(x), tol)
    for each in (chosen, many.to_projection().select(3)):
        assert_close_to_scale(each.transform(x), three.transform(x), tol)
        assert_close_to_scale(each.residual(x), three.residual(x), tol)


@pytest.mark.parametrize(
    ("components", "indices"),
    [
        ([4, 0], [4, 0]),
        (slice(1, None), [1, 2, 3, 4]),
        (slice(None, None, -2), [4, 2, 0]),
        ((-1,), [4]),
        (range(2, 4), [2, 3]),
        (np.int64(2), [0, 1]),
        (np.array([False, True, True, False, False]), [1, 2]),
    ],
)
def test_any_components_in_any_order(backend, components, indices):
    x, right = backend(X.astype(f4)), reference(X)
    fitted = PCA(5, whiten=True).fit(x)
    chosen, rest = fitted.select(components), np.delete(right.variances, indices)
    assert_each_close(chosen.explained_variance_, right.variances[indices], 1e-4)
    assert chosen.noise_variance_ == pytest.approx(rest.mean(), 1e-4)
    for each in (chosen, fitted.to_projection().select(components)):
        assert_close_to_scale(
            each.transform(x), right.scores(5, True)[:, indices], 1e-4
        )
    by_array = fitted.select(backend(np.array(indices, np.int32)))
    assert_close_to_scale(by_array.components_, chosen.components_, 0)


def test_a_rest_of_only_rounding_is_no_variance():
    fitted = PCA().fit((planted(50, 6, [3, 2, 1]) + 100).astype(f4))
    assert fitted.select(3).noise_variance_ == 0
    assert fitted.select(2).noise_variance_ == pytest.approx(1 / 4, 1e-4)


def test_a_selection_is_saved_and_moved():
    chosen = IncrementalPCA(5, whiten="zca").fit(X).select([3, 1])
    chosen.save(file := io.BytesIO())
    loaded = load(io.BytesIO(file.getvalue()))
    for other in (
        loaded,
        pickle.loads(pickle.dumps(chosen)),
        chosen.to(X),
        copy.copy(chosen),
    ):
        assert_close_to_scale(other.transform(X), chosen.transform(X), 1e-12)


def test_missing_values_are_filled_in_any_order_of_components():
    holed = X.copy()
    holed[3, 2] = np.nan
    fitted = PCA(missing="em").fit(holed)
    turned = fitted.select(slice(None, None, -1))
    assert_close_to_scale(turned.impute(holed), fitted.impute(holed), 1e-9)
    assert_close_to_scale(fitted.select([6, 7]).impute(holed), fitted.impute(holed), 0)
    with pytest.raises(ValueError, match="larger than a kept one"):
        fitted.fit(fitted.impute(holed)).select([6, 7]).impute(holed)


def test_wide_zca_stops_whitening_the_null_space():
    x, new = normal_rows(6, 20), normal_rows(3, 20, 1)
    options = {"whiten": "zca", "whiten_eps": 0.1}
    for fitted in (PCA(**options).fit(x), Projection.from_data(x, None, **options)):
        right = PCA(3, **options).fit(x).transform(new)
        assert_close_to_scale(fitted.select(3).transform(new), right, 1e-9)
        turned = fitted.select(slice(None, None, -1))
        assert_close_to_scale(turned.transform(new), fitted.transform(new), 1e-9)


@pytest.mark.parametrize(
    ("components", "error", "words"),
    [
        (0, ValueError, "first 0 of 4"),
        (5, ValueError, "first 5 of 4"),
        ([4], ValueError, "from 0 to 3"),
        ([1, -3], ValueError, "none twice"),
        (slice(4, None), ValueError, "at least one"),
        ([True, False], ValueError, "mask of length 4"),
        ([0.0], ValueError, "indices"),
        (0.9, TypeError, "an integer, a slice or a list"),
        (True, TypeError, "an integer, a slice or a list"),
    ],
)
def test_refusals(components, error, words):
    fitted = PCA(4).fit(X)
    for each in (fitted, fitted.to_projection()):
        with pytest.raises(error, match=words):
            each.select(components)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_gradients_pass_through_a_selection(whiten):
    torch = pytest.importorskip("torch")

    def scores(x):
        frozen = Projection.from_data(x, 3, whiten=whiten, whiten_eps=0.01)
        return frozen.select([2, 0]).transform(x)

    x = torch.tensor(normal_rows(14, 4).reshape(2, 7, 4), requires_grad=True)
    assert torch.autograd.gradcheck(scores, x)
    assert torch.autograd.gradgradcheck(scores, x, fast_mode=True)
    needs_torch("2.9")
    compiled = torch.compile(scores, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), scores(x))


@pytest.mark.parametrize("standardize", [False, True])
def test_ablation_leaves_the_mean_in(backend, standardize):
    x = (X + 50).astype(f4)
    right = reference(x, standardize=standardize)
    kept = right.scores(2) @ right.components[:2] * right.scale
    fitted = PCA(2, whiten=True, standardize=standardize).fit(backend(x))
    each = [fitted, fitted.to_projection()]
    if backend.library == "torch":
        from anypca.torch import PCALayer

        each.append(PCALayer.from_pca(fitted))
    for one in each:
        ablated = one.residual(backend(x), keep_mean=True)
        assert backend.holds(ablated, f4)
        assert_close_to_scale(ablated, x - kept, 1e-5)
        assert_close_to_scale(host(ablated).mean(0), right.mean, 1e-5)
        with pytest.raises(ValueError, match="keep_mean='yes'"):
            one.residual(backend(x), keep_mean="yes")


def test_a_list_of_array_booleans_is_a_mask(backend):
    fitted = PCA(3).fit(backend(falling(40, 6)))
    variances = host(fitted.explained_variance_)
    chosen = fitted.select([each < variances[0] for each in variances])
    assert (host(chosen.explained_variance_) == variances[1:]).all()


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_selected_components_keep_their_numbers(estimator, is_complex, tmp_path):
    x = X + 1j * X[::-1] if is_complex else X
    chosen = estimator(4).fit(x).select([3, 0, 2]).select([2, 1])
    chosen.save(tmp_path / "fit")
    for each in (chosen, load(tmp_path / "fit"), chosen.to(X)):
        assert re.findall(r"PC\d", str(each.summary())) == ["PC3", "PC1"] * 2
    assert re.findall(r"PC\d", str(chosen.fit(x).summary())) == ["PC1", "PC2"] * 2
