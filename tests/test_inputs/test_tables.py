"""Arrow, AnnData, and the containers that are refused."""

import numpy as np
import pytest
from answers import assert_close_to_scale, assert_same_fit, falling, reference

from anypca import PCA, IncrementalPCA, pca

pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
X = falling(60, 4)
TABLE = pa.table(dict(zip("abcd", X.T, strict=True)))


def test_parquet_batch_by_batch(tmp_path):
    import pyarrow.dataset
    import pyarrow.parquet as parquet

    parquet.write_table(TABLE, path := tmp_path / "rows.parquet", row_group_size=25)
    for batches in (
        parquet.ParquetFile(path).iter_batches(7),
        parquet.ParquetFile(path),
        pyarrow.dataset.dataset(path),
        TABLE.to_reader(9),
        TABLE,
    ):
        stream = IncrementalPCA(2).fit_batches(batches)
        assert_same_fit(stream, PCA(2).fit(X), 1e-5)
        assert (list(stream.feature_names_in_), stream.mean_.dtype) == (
            list("abcd"),
            X.dtype,
        )
    assert_same_fit(PCA(2).fit(TABLE.to_batches(20)), PCA(2).fit(X), 1e-5)


def test_nanoseconds_and_a_flag():
    times, flags = 1_700_000_000_000_000_001 + 10**15 * np.arange(60), X[:, 0] > 0
    table = pa.table({"time": times, "flag": flags})
    right = reference(np.c_[times, flags].astype(float), standardize=True).scores(2)
    for each in (table, table.to_batches()[0]):
        assert_close_to_scale(PCA(standardize=True).fit_transform(each), right, 1e-8)


@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.large_list(pa.float64())])
def test_nulls_in_a_column_of_vectors(kind):
    rows = (9 * X).round().tolist()
    gaps = np.array(rows)
    rows[3], rows[50][1], gaps[3], gaps[50, 1] = None, None, np.nan, np.nan
    column = pa.chunked_array([rows[:20], rows[20:]], kind)
    found, right = (PCA(2, missing="em").fit(x) for x in (column, gaps))
    assert_same_fit(found, right, 1e-9)


def test_a_column_of_matrices():
    tokens = X.reshape(6, 10, 4)
    for column in (
        pa.FixedShapeTensorArray.from_numpy_ndarray(tokens),
        pa.array(tokens.tolist()),
    ):
        assert_same_fit(PCA(2, feature_axis=-1).fit(column), PCA(2).fit(X), 1e-5)


def test_a_column_of_vectors_with_its_labels():
    for vectors in (pa.array(X.tolist()), pd.Series(list(X))):
        stream = IncrementalPCA(2).fit_batches([(vectors, np.arange(60))])
        assert_same_fit(stream, PCA(2).fit(X), 1e-5)


def test_a_data_set_is_read_in_its_own_format():
    datasets, torch = pytest.importorskip("datasets"), pytest.importorskip("torch")
    wide = datasets.Dataset.from_dict({"x": X.astype(float)})
    assert PCA(2).fit(wide.with_format("numpy", dtype="f4")["x"]).mean_.dtype == "f4"
    ragged = datasets.Dataset.from_dict({"x": [X[:9].tolist(), X[9:].tolist()]})
    scores = PCA(2).fit_transform(ragged.with_format("torch")["x"])
    assert_close_to_scale(torch.cat(scores), reference(X).scores(2), 1e-5)

    pixels = np.random.default_rng(0).integers(0, 256, (9, 3, 4), np.uint8)
    images = list(map(pytest.importorskip("PIL.Image").fromarray, pixels))
    images, right = (
        datasets.Dataset.from_dict({"x": images}),
        PCA(2).fit(pixels.reshape(9, -1)),
    )
    for each in (images, images.with_format("numpy")):
        assert_same_fit(PCA(2, feature_axis=(1, 2)).fit(each["x"]), right, 1e-10)


def test_anndata_has_labels():
    cells = pytest.importorskip("anndata").AnnData(
        pd.DataFrame(X, [f"cell{i}" for i in range(60)], list("abcd"))
    )
    w, gains = (
        pd.Series(np.arange(60.0), cells.obs_names),
        pd.Series([1.0, 2, 3, 4], list("abcd")),
    )
    fitted = PCA(2, feature_weight=gains[::-1]).fit(cells, sample_weight=w[::-1])
    right = PCA(2, feature_weight=gains.values).fit(X, sample_weight=w.values)
    assert_same_fit(fitted, right, 1e-5)
    assert list(fitted.feature_names_in_) == list("abcd")
    scores = fitted.set_output(transform="pandas").transform(cells[5:9])
    assert scores.index.equals(cells.obs_names[5:9])
    with pytest.raises(ValueError, match="same order"):
        fitted.transform(cells[:, ::-1])


def endless_rows():
    class Rows(pytest.importorskip("torch").utils.data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, at):
            raise AssertionError("a refusal needs no row")

    return Rows()


def pydata():
    return pytest.importorskip("sparse").COO.from_numpy(X)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (endless_rows, "DataLoader"),
        (
            lambda: pytest.importorskip("datasets").Dataset.from_dict({"x": X}),
            "one column",
        ),
        (TABLE.to_reader, "fit_batches"),
        (pydata, "X.asformat.*tocsr"),
        (lambda: pytest.importorskip("dask.array").from_array(pydata()), "map_blocks"),
        (lambda: pa.array([[1.0, 2.0], [3.0]]), "rows differ in length"),
        (lambda: pytest.importorskip("anndata").AnnData(shape=(5, 3)), "no X"),
        (lambda: pd.Series(X[0]), r"iloc\[\[i\]\]|Reshape"),
    ],
)
def test_a_refusal_fits_the_container(make, advice):
    for call in (PCA(2).fit, PCA(2).fit(X).transform, lambda x: pca(x, 2)):
        with pytest.raises((TypeError, ValueError), match=advice):
            call(make())


def test_only_a_series_is_told_of_iloc():
    for x, is_told in ((pd.Series(X[0]), True), (X[0], False)):
        with pytest.raises(ValueError, match="Reshape your data") as caught:
            PCA(2).fit(X).transform(x)
        assert ("iloc" in str(caught.value)) == is_told


def test_the_advised_conversions_of_pydata_sparse_work():
    lazy = pytest.importorskip("dask.array").from_array(pydata(), chunks=(20, 4))
    for x in (
        pydata().asformat("coo").tocsr(),
        lazy.map_blocks(lambda chunk: chunk.asformat("coo").tocsr()),
    ):
        assert_same_fit(PCA(2).fit(x), PCA(2).fit(X), 1e-5)
