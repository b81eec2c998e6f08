"""Data frames of pandas, polars and pyarrow, and `summary()`."""

from datetime import date
from decimal import Decimal

import numpy as np
import pytest
from answers import (
    assert_close_to_scale,
    assert_same_fit,
    f4,
    falling,
    normal_rows,
    reference,
)

from anypca import PCA, IncrementalPCA, load, pca, stats
from anypca._interop import frames

X = falling(30, 3, float)
COLUMNS = dict(zip(["a", "<b>", "$größe$"], X.T, strict=True))


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def frame(library):
    return getattr(library, "DataFrame", None) or library.table


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_names_are_kept(library, frame, estimator, tmp_path):
    table = frame(COLUMNS)
    estimator(2).set_output(transform=library.__name__).fit(table).save(tmp_path / "f")
    fitted = load(tmp_path / "f")
    assert list(fitted.feature_names_in_) == list(COLUMNS)
    scores, right = fitted.transform(table), reference(X)
    assert type(scores) is type(table)
    assert_close_to_scale(
        np.array(scores[f"{estimator.__name__.lower()}1"]), right.scores(2)[:, 1], 1e-9
    )
    rows = right.scores(2) @ right.components[:2] + right.mean
    assert_close_to_scale(fitted.inverse_transform(scores), rows, 1e-9)
    assert_close_to_scale(pca(table, 2).scores, right.scores(2), 1e-9)
    with pytest.raises(ValueError, match="2-D array"):
        fitted.transform(X[None])
    assert not hasattr(fitted.fit(X), "feature_names_in_")


def test_mixed_number_columns(frame):
    columns = {
        "whole": [1, 5, 2, 9],
        "flag": [True, False, True, True],
        "money": [Decimal(x) for x in ("1.25", "0.10", "7.00", "3.50")],
        "single": np.array([0.5, 4, 1, 2], f4),
    }
    rows = np.array(list(columns.values()), float).T
    assert_same_fit(PCA(2).fit(frame(columns)), PCA(2).fit(rows), 1e-12)
    singles = frame({name: x.astype(f4) for name, x in COLUMNS.items()})
    assert PCA(2).fit_transform(singles).dtype == f4


def test_pandas_types_and_labels():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(np.c_[X, np.arange(30)], index=[f"r{i}" for i in range(30)])
    nullable = table.convert_dtypes()
    fitted = PCA(2).set_output(transform="pandas")
    scores = fitted.fit_transform(nullable, sample_weight=nullable[3])
    assert_close_to_scale(scores, reference(table, np.arange(30)).scores(2), 1e-9)
    assert scores.index.equals(table.index)
    assert not hasattr(fitted, "feature_names_in_")
    with pytest.raises(ValueError, match="same order"):
        fitted.transform(table[[1, 0, 2, 3]])
    nullable.iloc[4, 3] = pd.NA
    with pytest.raises(ValueError, match="missing value.*row 4, column 3"):
        fitted.fit(nullable)
    with pytest.raises(ValueError, match="'kind' has type Categorical.*one-hot"):
        fitted.fit(table.assign(kind=pd.Categorical([1, 2] * 15)))
    with pytest.raises(ValueError, match="features are its columns"):
        PCA(2, feature_axis=0).fit(table)
    with pytest.raises(ValueError, match="several columns named 'a'"):
        fitted.fit(table.set_axis(list("aabc"), axis=1))


@pytest.mark.parametrize("fill", [0, np.nan])
def test_sparse_columns(fill):
    pd, _ = pytest.importorskip("pandas"), pytest.importorskip("scipy")
    groups = (
        np.minimum(*np.random.default_rng(0).integers(0, 300, (2, 4000))) ** 2 // 300
    )
    table = pd.get_dummies(groups, dtype=float).astype(pd.SparseDtype(float, fill))
    table[-1] = normal_rows(1, 4000)[0]
    assert hasattr(frames.read(table)[0], "tocsr") == (fill == 0)
    right = reference(table.to_numpy(float))
    assert_close_to_scale(PCA(2).fit_transform(table), right.scores(2), 1e-8)


def test_a_column_of_embeddings(frame, library):
    table = frame({"vector": X.tolist()})
    for x in (table, table["vector"]):
        assert_same_fit(PCA(2).fit(x), PCA(2).fit(X), 1e-12)
    with pytest.raises((ValueError, TypeError), match="'vector'"):
        PCA(1).fit(frame({"vector": X.tolist(), "other": X[:, 0]}))


def test_one_word_among_numbers_is_found(frame):
    with pytest.raises(ValueError, match="'odd' holds 'n/a' at row 2"):
        PCA(1).fit(frame({"fine": [1, 2, 4, 8], "odd": ["1.5", "2", "n/a", "3e2"]}))


def test_rows_come_back_with_their_labels(frame, library):
    fitted = PCA(3).set_output(
        transform=library.__name__, inverse_transform=library.__name__
    )
    table = frame(COLUMNS)
    if library.__name__ == "pandas":
        table.index = table.index[::-1] + 7
    rows = fitted.inverse_transform(fitted.fit_transform(table))
    assert type(rows) is type(table)
    assert_close_to_scale(np.array(rows["<b>"]), X[:, 1], 1e-12)
    assert library.__name__ != "pandas" or rows.index.equals(table.index)


def test_a_series_is_matched_to_the_columns():
    table = pytest.importorskip("pandas").DataFrame(COLUMNS)
    assert_same_fit(
        PCA(feature_weight=1 / table.var()).fit(table),
        PCA(feature_weight=1 / X.var(axis=0, ddof=1)).fit(X),
        1e-9,
    )
    scores = PCA(feature_weight=1 / table.var()[::-1]).fit_transform(table)
    assert_close_to_scale(scores, reference(X, standardize=True).scores(3), 1e-9)
    given = PCA().fit_covariance(table.cov(), 30, table.mean()[::-1])
    assert_close_to_scale(given.mean_, X.mean(axis=0), 1e-12)
    with pytest.raises(ValueError, match="mean must have: it has z and lacks a"):
        PCA().fit_covariance(table.cov(), 30, table.mean().rename({"a": "z"}))


def test_a_pandas_index_in_arrow_is_no_feature():
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    table = pa.Table.from_pandas(pd.DataFrame(COLUMNS, index=np.arange(30) ** 2))
    assert_same_fit(PCA(2).fit(table), PCA(2).fit(X), 1e-12)


@pytest.mark.only("cupy")
def test_a_frame_on_a_gpu_stays_there(backend):
    pd = pytest.importorskip("pandas")

    class LikeCuDF(pd.DataFrame):
        _constructor = property(type)

        def to_cupy(self, na_value):
            return backend(super().to_numpy(na_value=na_value))

    fitted = PCA(2).fit(LikeCuDF(COLUMNS))
    scores = fitted.transform(LikeCuDF(COLUMNS))
    assert backend.holds(scores, float)
    assert list(fitted.feature_names_in_) == list(COLUMNS)
    assert_close_to_scale(scores, reference(X).scores(2), 1e-9)


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="LazyFrame.*collect"):
        PCA(2).fit(pytest.importorskip("polars").LazyFrame(COLUMNS))


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (["x", "y", "z"], "'odd'.*[Ee]ncode"),
        ([date(2020, 1, day) for day in (1, 2, 3)], "'odd'.*Drop it"),
        ([1.0, None, 2.0], "missing value.*row 1, column 'odd'.*impute"),
        ([True, None, False], "missing value.*row 1, column 'odd'"),
    ],
    ids=["text", "date", "missing", "missing flag"],
)
def test_a_bad_column_is_named(frame, column, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PCA(1).fit(frame({"fine": [1, 2, 4], "odd": column}))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("ab", "now missing:\n- c"),
        ("abcd", "unseen at fit time:\n- d"),
        ("bac", "order"),
    ],
)
def test_other_columns_are_never_misread(frame, names, cause):
    def table(names):
        return frame({name: normal_rows(1, 9, ord(name))[0] for name in names})

    stream = IncrementalPCA(2).partial_fit(normal_rows(9, 3)).partial_fit(table("abc"))
    for method in (stream.transform, stream.score, stream.partial_fit):
        with pytest.raises(ValueError, match=cause):
            method(table(names))
    with pytest.raises(ValueError, match="Cannot merge"):
        stream.merge(IncrementalPCA().fit(table(names)))


def test_reordered_scores_are_refused(frame):
    with pytest.raises(ValueError, match="same order"):
        PCA(2).fit(X).inverse_transform(frame({"pca1": [1.0], "pca0": [2.0]}))


def test_summary(backend):
    x = np.array([[3, 0], [-3, 0], [0, 1], [0, -1]], f4)
    lines = str(PCA(ddof=2).fit(backend(x)).summary()).splitlines()
    assert lines[0] == "PCA of 4 samples × 2 features"
    assert lines[3].split() == ["std", "variance", "ratio", "cumulative"]
    assert lines[4].split() == ["PC1", "3", "9", "90.00%", "90.00%"]
    assert lines[-1].split() == ["x1", "0.0000", "1.0000"]


def test_summary_keeps_names_as_text(frame):
    summary = PCA().fit(frame(COLUMNS | {"two\nlines": X[:, 0] ** 2})).summary()
    assert "<b> " in str(summary)
    assert "two\\nlines" in str(summary)
    assert "&lt;b&gt;" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()


def test_summary_of_a_thousand_features():
    x = normal_rows(100, 1000)
    x[:, 777] *= 50
    lines = str(PCA().fit(x).summary()).splitlines()
    assert len(lines) < 60
    assert max(map(len, lines)) < 88
    assert any(line.startswith("x777") for line in lines)


def test_rows_labelled_in_another_order_are_matched():
    table = pytest.importorskip("pandas").DataFrame(COLUMNS)
    w = table["a"].abs() + 1
    fitted = PCA(2).fit(table, sample_weight=w)
    for estimator in (PCA, IncrementalPCA):
        assert_same_fit(estimator(2).fit(table[::-1], sample_weight=w), fitted, 1e-10)
    found, right = (stats.supplementary(fitted, table, each) for each in (w[::-1], w))
    assert_close_to_scale(found, right, 1e-12)
    assert_same_fit(
        PCA(2).fit(table.set_axis(range(5, 35)), sample_weight=w), fitted, 0
    )
