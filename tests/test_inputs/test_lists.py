"""Lists of arrays, the batches of loaders, and masks that stand in the place of y."""

import numpy as np
import pytest
from allocations import allocated
from answers import (
    assert_close_to_scale,
    assert_each_close,
    assert_same_fit,
    complex_rows,
    f4,
    falling,
    normal_rows,
    reference,
)
from backends import host

from anypca import PCA, IncrementalPCA, Projection, pca, stats

X, CUTS = falling(60, 6), [8, 32, 36]
RIGHT = reference(X)


@pytest.fixture(params=["joined", "in parts"], autouse=True)
def _either_way(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr("anypca._data.parts._JOINED_BYTES", 0)
        monkeypatch.setattr("anypca._inputs.items._WORTH_A_VIEW", 0)
        monkeypatch.setattr("anypca._moments.ladder.SMALL_WORK", -1)


def joined(parts):
    return np.concatenate([host(part) for part in parts])


def test_sequences_stay_in_their_library(backend):
    items = [backend(part) for part in np.split(X, [8, 8, 32])]  # one is empty
    fitted = PCA(6).fit(items)
    scores = fitted.transform(items)
    assert all(backend.holds(each, f4) for each in (fitted.mean_, *scores))
    assert_close_to_scale(joined(scores), RIGHT.scores(6), 1e-4)
    assert_close_to_scale(joined(fitted.inverse_transform(scores)), X, 1e-5)


@pytest.mark.parametrize("axis", [1, -3])
def test_maps_of_different_sizes(backend, axis):
    maps = [part.T.reshape(6, 2, -1) for part in np.split(X, CUTS)]
    fitted = PCA(3, feature_axis=axis).fit(list(map(backend, maps)))
    scores = fitted.transform(list(map(backend, maps)))
    assert [tuple(y.shape) for y in scores] == [(3, *x.shape[1:]) for x in maps]
    rows = joined(host(y).reshape(3, -1).T for y in scores)
    assert_close_to_scale(rows, RIGHT.scores(3), 1e-4)
    t2 = stats.hotelling_t2(fitted, list(map(backend, maps)))
    assert [tuple(y.shape) for y in t2] == [x.shape[1:] for x in maps]


@pytest.mark.parametrize("axis", [0, 1, -1, (1, 2), (2, 1), (0, 2)])
def test_equal_items_are_the_stacked_array(backend, axis):
    stack = X.reshape(12, 5, 6)
    found = PCA(2, feature_axis=axis).fit_transform(list(map(backend, stack)))
    found = np.stack(list(map(host, found))) if isinstance(found, list) else found
    assert_close_to_scale(found, PCA(2, feature_axis=axis).fit_transform(stack), 1e-4)


def test_equal_matrices_need_an_axis_or_are_a_stack(backend):
    items = list(map(backend, np.split(X, 3)))
    with pytest.raises(ValueError, match="two things.*feature_axis=-1"):
        PCA(2).fit(items)
    right = [reference(part).scores(2) for part in np.split(X, 3)]
    assert_close_to_scale(pca(items, 2).scores, right, 1e-4)
    assert_close_to_scale(Projection.from_data(items, 2).transform(items), right, 1e-4)


def test_other_numbers(backend):
    z = complex_rows(60, 4).astype(np.complex64)
    assert_same_fit(
        PCA(2).fit(list(map(backend, np.split(z, CUTS)))), PCA(2).fit(z), 1e-4
    )
    gaps = np.where(normal_rows(60, 6) > 2, np.nan, X).astype(f4)
    items = list(map(backend, np.split(gaps, CUTS)))
    assert_same_fit(
        PCA(2, missing="em").fit(items), PCA(2, missing="em").fit(gaps), 1e-3
    )


def test_items_of_mixed_types_are_promoted(wide_backend):
    items = [wide_backend(X[:9]), wide_backend(X[9:] + 1e-9 * normal_rows(51, 6))]
    right = reference(joined(items)).variances
    assert_each_close(PCA().fit(items).explained_variance_, right, 1e-11)


@pytest.mark.parametrize("form", ["flat", "items", "padded"])
def test_weights(backend, form):
    w = np.arange(60.0) % 4
    given = parts = np.split(w, CUTS)
    if form == "padded":
        given = backend(np.stack([np.pad(part, (0, 24 - len(part))) for part in parts]))
    given = backend(w) if form == "flat" else given
    items = list(map(backend, np.split(X, CUTS)))
    for estimator in (PCA, IncrementalPCA):
        found = estimator(2).fit(items, sample_weight=given)
        assert_same_fit(found, PCA(2).fit(X, sample_weight=w), 1e-4)
    with pytest.raises(ValueError, match="one array for each item"):
        PCA(2).fit(items, sample_weight=np.ones((4, 24)))


@pytest.mark.only("torch-cpu")
@pytest.mark.parametrize("layout", ["list", "jagged"])
def test_gradients_reach_each_item(backend, layout):
    import torch

    items = [backend(part).requires_grad_() for part in np.split(X, CUTS)]
    x = items
    if layout == "jagged":
        x = torch.nested.as_nested_tensor(items, layout=torch.jagged)
    fitted = PCA(2).fit(x)
    sum(
        y.sum()
        for y in (fitted.transform(x) if x is items else [fitted.transform(x).values()])
    ).backward()
    right = np.tile(RIGHT.components[:2].sum(axis=0), (60, 1))
    assert_close_to_scale(joined(item.grad for item in items), right, 1e-4)


@pytest.mark.parametrize("size", [1, 997])
def test_no_whole_copy(size):
    x = np.tile(falling(2000, 512), (20, 1))
    items = list(x) if size == 1 else np.split(x, range(size, len(x), size))
    assert allocated(lambda: PCA(2).fit(items).transform(items)) < x.nbytes * 0.6


@pytest.mark.parametrize(
    ("x", "axis", "cause"),
    [
        ([X[:9], X[9:, :5]], None, "from 5 to 6 features"),
        ([X[0], X[1, :5]], None, "same length"),
        ((X, X[:, 0]), None, "pass y and sample_weight as arguments"),
        ([X[:9], X[9:]], (1, 2), "only one feature axis"),
        ([{"x": X[0]}], None, "list of mappings"),
        (iter([X]), None, "fit_batches"),
    ],
)
def test_refusals(x, axis, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PCA(2, feature_axis=axis).fit(x)


def test_a_loader_of_sequences():
    torch = pytest.importorskip("torch")
    lengths = [5, 9, 7, 6, 6, 6, 10, 11]  # then equal ones, and then a pair
    loader = torch.utils.data.DataLoader(
        torch.tensor(X).split(lengths), 3, collate_fn=list
    )
    assert_same_fit(IncrementalPCA(2).fit_batches(loader), PCA(2).fit(X), 1e-5)


@pytest.mark.parametrize(
    "others",
    [[np.arange(60)], [X[:, :2]], [X.astype(int)], [X[:, :1], ["a"] * 60]],
    ids=["labels", "targets", "classes", "two"],
)
def test_the_first_item_of_a_labelled_batch(backend, others):
    batch = backend(X), backend(others[0]), *others[1:]
    assert_same_fit(IncrementalPCA(2).fit_batches([batch]), PCA(2).fit(X), 1e-5)


@pytest.mark.parametrize("cuts", [2, [9], 3])
@pytest.mark.parametrize("hold", [np.asarray, np.ndarray.tolist])
def test_a_batch_that_could_be_either_is_refused(cuts, hold):
    with pytest.raises(ValueError, match=r"batch\[0\] for batch.*partial_fit"):
        IncrementalPCA(2).fit_batches([list(map(hold, np.split(X, cuts)))])


@pytest.mark.parametrize(
    ("batch", "axis"),
    [
        ([X[:9], X[9:20].astype(int), X[20:]], None),
        ([X[:9], X[9:20, :5], X[20:]], None),
        ([X[:9], None, X[9:]], None),
        ([X[:20].reshape(6, 4, 5), X[20:50].reshape(6, 5, 6)], 1),
    ],
    ids=["kinds", "widths", "none", "maps"],
)
def test_an_odd_item_does_not_hide_the_other_sequences(batch, axis):
    with pytest.raises(ValueError, match="may all be samples"):
        IncrementalPCA(2, feature_axis=axis).fit_batches([batch])


def test_maps_with_a_target_for_each_pixel():
    maps = X.reshape(3, 4, 5, 6).transpose(0, 3, 1, 2)
    stream = IncrementalPCA(2, feature_axis=1).fit_batches([(maps, maps[:, :1])])
    assert_same_fit(stream, PCA(2).fit(X), 1e-5)


@pytest.mark.parametrize("kind", [bool, np.int64, f4])
def test_a_mask_in_the_place_of_y_is_refused(backend, kind):
    tokens, mask = backend(X.reshape(6, 10, 6)), (normal_rows(6, 10) > 0).astype(kind)
    stream = IncrementalPCA(2, feature_axis=-1)
    for call in (
        stream.partial_fit,
        stream.fit,
        PCA(2, feature_axis=2).fit_transform,
        lambda *batch: stream.fit_batches([batch]),
        lambda x, y: stream.fit_batches([(x, np.arange(6), y)]),
    ):
        for given in (backend(mask), backend(mask[..., None]), mask.tolist()):
            with pytest.raises(ValueError, match="sample_weight=mask"):
                call(tokens, given)
        call(tokens, backend(np.arange(60).reshape(6, 10)))  # labels are ignored
    PCA(2).fit(backend(X), backend(X[:, 0] > 0))
