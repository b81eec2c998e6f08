"""Labels are matched or refused, and come back as the objects that went in."""

import datetime as dt
import enum
import pickle
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, f4, falling, normal_rows, reference
from stored import through_a_file

from anypca import PCA, IncrementalPCA, Projection, load, pca, plot, stats

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
dd, cftime = pytest.importorskip("dask.dataframe"), pytest.importorskip("cftime")

SAVED = Path(__file__).parents[1] / "saved"
ROWS = np.loadtxt(SAVED / "rows.csv", delimiter=",")
X, W = falling(30, 4, float), np.array([4, 1, 0.25, 9])
SCORES = reference(X).scores(2)
DAYS = pd.date_range("2020-01-01", periods=4)
estimators = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])


class Colour(enum.Enum):
    RED, GREEN, BLUE, GREY = range(4)


INDEXES = {
    "text": pd.Index(list("abcd")),
    "named": pd.Index(list("abcd"), name="band"),
    "integers": pd.Index([7, 3, 9, 1]),
    "int16": pd.Index([7, 3, 9, 1], dtype="i2"),
    "floats": pd.Index([400.5, 0.1, np.inf, np.nan]),
    "float32": pd.Index([0.1, 0.2, 0.3, 0.4], dtype=f4),
    "nullable": pd.Index([7, 3, None, 1], dtype="Int64"),
    "days": DAYS,
    "seconds": DAYS.as_unit("s").insert(0, pd.NaT)[:4],
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=5.5))),
    "dates": pd.Index(DAYS.date),
    "durations": DAYS - DAYS[0],
    "periods": pd.period_range("2020Q3", periods=4, freq="Q-MAR"),
    "intervals": pd.interval_range(0.5, 4.5),
    "categories": pd.CategoricalIndex(list("dcba"), list("abcde"), ordered=True),
    "levels": pd.MultiIndex.from_product([["v", "u"], DAYS[:2]], names=["wind", "day"]),
    "tuples": pd.Index([(1, "a"), (1, "b"), (2,), ()], tupleize_cols=False),
    "mixed": pd.Index([Decimal("1.10"), b"\xff", DAYS[0], 2.5], dtype=object),
    "cftime": pd.Index([cftime.Datetime360Day(1, 2, day) for day in range(27, 31)]),
}


def pickled(fitted):
    return pickle.loads(pickle.dumps(fitted))


def along(x, labels, dim="band"):
    return xr.DataArray(x, dims=["time", dim]).assign_coords(
        xr.Coordinates.from_pandas_multiindex(labels, dim)
        if isinstance(labels, pd.MultiIndex)
        else {dim: (dim, labels)}
    )


@pytest.mark.parametrize(
    "step",
    [pd.offsets.CustomBusinessDay(holidays=["2024-01-03"]), pd.DateOffset(months=2)],
    ids=["holidays", "two months"],
)
def test_dates_with_a_custom_step_come_back(step):
    table = pd.DataFrame(X, columns=pd.date_range("2024-01-02", periods=4, freq=step))
    fitted = through_a_file(PCA(whiten="zca").fit(table)).set_output(transform="pandas")
    assert list(fitted.transform(table).columns) == list(table.columns)


@estimators
@pytest.mark.parametrize("kind", INDEXES)
def test_columns_come_back_as_they_were(estimator, kind):
    table = pd.DataFrame(
        X, pd.period_range("2001", periods=30, freq="M"), INDEXES[kind]
    )
    first = estimator().set_output(transform="pandas", inverse_transform="pandas")
    for fitted in (first.fit(table), through_a_file(first), pickled(first)):
        rows = fitted.inverse_transform(fitted.transform(table))
        pd.testing.assert_frame_equal(rows, table, check_column_type=True)
        assert list(map(type, rows.columns)) == list(map(type, table.columns))
        assert getattr(rows.columns, "freq", 0) == getattr(table.columns, "freq", 0)
        white = fitted.set_params(whiten="zca").transform(table)
        pd.testing.assert_frame_equal(fitted.inverse_transform(white), table)
        pd.testing.assert_index_equal(white.columns, table.columns)
        for method in (fitted.transform, fitted.inverse_transform):
            with pytest.raises(ValueError, match="same order"):
                method(table.iloc[:, ::-1])
        fitted.set_params(whiten=False)


@pytest.mark.parametrize("kind", [kind for kind in INDEXES if kind != "named"])
def test_coordinates_come_back_as_they_were(kind):
    labels = list("abcd") if kind == "text" else INDEXES[kind]
    field = along(X, labels).rename("wind").assign_attrs(units="m/s")
    first = PCA().set_output(transform="xarray", inverse_transform="xarray")
    for fitted in (first.fit(field), through_a_file(first), pickled(first)):
        rows = fitted.inverse_transform(fitted.transform(field[:, ::-1]))
        assert_close_to_scale(rows.values, X, 1e-12)
        xr.testing.assert_identical(rows.copy(data=X), field)
        assert rows.band.dtype == field.band.dtype
        ours, theirs = (each.indexes["band"] for each in (rows, field))
        assert ours.dtype == theirs.dtype
        assert list(map(type, ours)) == list(map(type, theirs))


CONTAINERS = {
    "pandas": lambda t: t,
    "polars": lambda t: pl.DataFrame({str(name): t[name].values for name in t}),
    "arrow": lambda t: pa.table({str(name): t[name].values for name in t}),
    "dask": lambda t: dd.from_pandas(t, npartitions=2),
    "xarray": lambda t: along(t.values, t.columns),
    "lazy xarray": lambda t: along(t.values, t.columns, "other").chunk(time=20),
}
ROUTES = {
    "fit": lambda x: PCA(2).fit(x),
    "saved": lambda x: through_a_file(PCA(2).fit(x)),
    "pickled stream": lambda x: pickled(IncrementalPCA(2).partial_fit(x)),
    "merged": lambda x: IncrementalPCA(2).merge(
        through_a_file(IncrementalPCA().fit(x))
    ),
    "projection": lambda x: pickled(PCA(2).fit(x).to_projection().to(X)),
}


@pytest.mark.parametrize("kind", ["text", "integers", "float32", "days"])
@pytest.mark.parametrize("first", CONTAINERS)
def test_any_container_meets_any_other(kind, first):
    table = pd.DataFrame(X, columns=INDEXES[kind])
    if kind == "float32":  # text has the digits of a float64
        table.columns = pd.Index([0.5, 0.25, 2, 8], dtype=f4)
    later = {"text": "z", "integers": 5, "float32": 16.0, "days": DAYS[-1] + DAYS.freq}
    other = table.set_axis([*table.columns[1:], later[kind]], axis=1)
    for fitted in (route(CONTAINERS[first](table)) for route in ROUTES.values()):
        for name, held in CONTAINERS.items():
            assert_close_to_scale(
                np.asarray(fitted.transform(held(table))), SCORES, 1e-9
            )
            with pytest.raises(
                ValueError, match="feature names should|coordinates along"
            ):
                fitted.transform(held(other))
            if "xarray" in name:
                scores = fitted.transform(held(table.iloc[:, ::-1]))
                assert_close_to_scale(np.asarray(scores), SCORES, 1e-9)
                continue
            with pytest.raises(ValueError, match="same order"):
                fitted.transform(held(table.iloc[:, ::-1]))
    weights = pd.Series(W, table.columns)[::-1]
    one_row = CONTAINERS["polars"](weights.to_frame().T)
    for given in (weights, xr.DataArray(weights), weights.to_frame(), one_row):
        fitted = PCA(2, feature_weight=given).fit(CONTAINERS[first](table))
        assert_close_to_scale(
            fitted.transform(X), reference(X * W**0.5).scores(2), 1e-9
        )


@pytest.mark.parametrize("container", ["pandas", "polars", "xarray"])
def test_the_function_and_projections_match_too(container):
    table = pd.DataFrame(X, columns=list("abcd"))
    x, weights = CONTAINERS[container](table), pd.Series(W, table.columns)[::-1]
    scores = pca(x, 2, feature_weight=weights).scores
    assert_close_to_scale(scores, reference(X * W**0.5).scores(2), 1e-9)
    frozen, field = Projection.from_data(x, 2), along(X, table.columns)
    assert_close_to_scale(frozen.transform(field[:, ::-1]), SCORES, 1e-9)
    assert_close_to_scale(frozen.transform(pd.Series(list(X))), SCORES, 1e-9)
    for row in (table.iloc[3, ::-1], field[3, ::-1]):
        assert_close_to_scale(frozen.transform(row), SCORES[3], 1e-9)
    with pytest.raises(ValueError, match="same order"):
        frozen.residual(table.iloc[:, ::-1])
    with pytest.raises(ValueError, match="same order"):
        frozen.inverse_transform(pd.DataFrame(SCORES, columns=["pca1", "pca0"]))
    with pytest.raises(ValueError, match="same order"):
        Projection.from_data(x, 2, whiten="zca").inverse_transform(table.iloc[:, ::-1])


@pytest.mark.only("jax", "torch-cpu")
def test_labels_add_no_leaf_to_a_projection(backend):
    bare, frozen = (
        PCA(2).fit(x).to_projection().to(backend(X.astype(f4)))
        for x in (X, pd.DataFrame(X, columns=DAYS))
    )
    assert set(frozen.details) - set(bare.details) == {"labels"}
    if backend.library == "jax":
        from jax import jit as compiled
        from jax.tree import leaves
    else:
        import torch
        from torch.utils._pytree import tree_leaves as leaves

        def compiled(function):
            return torch.compile(function, fullgraph=True, backend="eager")

    assert len(leaves(frozen)) == len(leaves(bare))
    scores = compiled(lambda p, x: p.transform(x))(frozen, backend(X.astype(f4)))
    assert_close_to_scale(scores, SCORES, 1e-5)


def test_dask_partitions_in_differing_order():
    table = pd.DataFrame(X, columns=list("abcd"))

    def lazy(second):
        parts = [table[:15], second[15:]]
        return dd.from_map(
            lambda i: parts[i], [0, 1], meta=table, enforce_metadata=False
        )

    scores = PCA(2).fit_transform(lazy(table.iloc[:, ::-1]))
    assert_close_to_scale(scores.compute(), SCORES, 1e-9)
    with pytest.raises(
        ValueError, match="partition of X must have: it has z and lacks a"
    ):
        PCA(2).fit(lazy(table.rename(columns={"a": "z"})))


def test_date_columns_in_scikit_learn():
    compose = pytest.importorskip("sklearn.compose")
    table = pd.DataFrame(X, columns=DAYS)
    steps = compose.ColumnTransformer([("all", PCA(2), slice(0, 4))])
    found = steps.set_output(transform="pandas").fit_transform(table)
    assert list(found) == ["all__pca0", "all__pca1"]
    assert_close_to_scale(found, SCORES, 1e-9)
    fitted = PCA(whiten="zca").fit(table)
    assert fitted.feature_names_in_[0] == "2020-01-01 00:00:00"
    assert fitted.get_feature_names_out()[0] == "2020-01-01 00:00:00"


def test_imputed_rows_keep_their_labels():
    table = pd.DataFrame(X, DAYS.repeat(8)[:30].tz_localize("UTC"), INDEXES["levels"])
    fitted = PCA(2).set_output(inverse_transform="pandas").fit(table)
    pd.testing.assert_frame_equal(fitted.impute(table), table)
    pd.testing.assert_frame_equal(fitted.fit(X).impute(table), table)
    field = fitted.fit(table).set_output(inverse_transform="xarray").impute(table)
    assert field.indexes["sample"].equals(table.index)
    assert field.indexes["feature"].equals(table.columns)
    fitted.set_output(inverse_transform="pandas")
    pd.testing.assert_frame_equal(fitted.impute(field), table, check_names=False)


def curvilinear(x=X):
    lat = xr.Variable(["y", "x"], np.array([[10.1, 11], [20, 22]]), {"units": "°N"})
    coords = {"lat": lat, "x": ("x", np.array([0.1, 0.2], f4), {"axis": "X"})}
    attrs = {
        "units": "K",
        "valid_range": np.array([0, 400], "i2"),
        "fill": np.float32(9),
    }
    return xr.DataArray(x.reshape(-1, 2, 2), coords, ["time", "y", "x"], "heat", attrs)


@estimators
def test_a_curvilinear_grid(estimator):
    field = curvilinear()
    first = estimator().set_output(transform="xarray", inverse_transform="xarray")
    for fitted in (
        first.fit(field),
        pickled(first),
        from_file := through_a_file(first),
    ):
        if fitted is from_file:
            del field.attrs["fill"]  # which is not a CF attribute
        scores = fitted.transform(field.transpose("x", "y", "time")[::-1])
        assert (scores.name, scores.attrs) == (None, {})
        rows = fitted.inverse_transform(scores)
        assert_close_to_scale(rows.values, field.values, 1e-12)
        xr.testing.assert_identical(rows.copy(data=field.values), field)
        assert (
            fitted.mean_.attrs["units"] == fitted.residual(field).attrs["units"] == "K"
        )
        assert fitted.components_.lat.identical(field.lat)
        fitted.transform(field.assign_coords(lat=field.lat.astype(f4)))
        for method in (fitted.transform, fitted.to_projection().transform):
            with pytest.raises(ValueError, match="'lat' differs.*flipped"):
                method(field[:, ::-1])
    with pytest.raises(ValueError, match="'lat' differs.*feature_weight"):
        estimator(feature_weight=field.lat[::-1]).fit(field)


def test_a_grid_meets_its_stacked_form():
    field = xr.DataArray(
        X.reshape(30, 2, 2), {"y": [1, 2], "x": [1, 2]}, ["t", "y", "x"]
    )
    crossed = field.stack(place=["x", "y"])
    table = field.stack(place=["y", "x"]).to_pandas()
    for fitted in (
        PCA(2).fit(field),
        PCA(2).fit(table),
        PCA(2).fit(field).to_projection(),
    ):
        for x in (field, field.transpose("t", "x", "y"), crossed, table):
            assert_close_to_scale(fitted.transform(x), SCORES, 1e-9)
        with pytest.raises(ValueError, match="same order"):
            fitted.transform(crossed.to_pandas())
    weights = field[0].copy(data=W.reshape(2, 2))
    for given in (weights.T.to_series(), weights.T.to_pandas()):
        scores = PCA(2, feature_weight=given).fit_transform(field)
        assert_close_to_scale(scores, reference(X * W**0.5).scores(2), 1e-9)
    scores = PCA(2, feature_weight=weights.T).fit_transform(table)
    assert_close_to_scale(scores, reference(X * W**0.5).scores(2), 1e-9)
    swapped = field.transpose("t", "x", "y")
    with pytest.raises(ValueError, match="Cannot merge.*transpose"):
        IncrementalPCA().fit(field).merge(IncrementalPCA().fit(swapped))


def test_signs_are_aligned_by_label():
    table = pd.DataFrame(X, columns=list("abcd"))
    field = xr.DataArray(
        X.reshape(30, 2, 2), {"y": [1, 2], "x": [1, 2]}, ["t", "y", "x"]
    )
    right = -reference(X).components
    for mine, theirs, order in (
        (table, along(X, table.columns)[:, ::-1], [3, 2, 1, 0]),
        (field, field[:, ::-1], [2, 3, 0, 1]),
        (field, field.transpose("t", "x", "y"), [0, 2, 1, 3]),
    ):
        other = PCA().fit(theirs).align(right[:, order])
        assert_close_to_scale(PCA().fit(mine).align(other).components_, right, 1e-9)


@estimators
def test_a_mask_is_matched_by_its_dimensions(estimator):
    x = falling(36, 3, float)
    cube = xr.DataArray(x.reshape(6, 6, 3), {"y": np.arange(6)}, ["y", "x", "band"])
    mask = cube[..., 0] > 0
    right = reference(x[x[:, 0] > 0]).mean
    for given in (mask.T, mask[::-1], mask.T.to_pandas()):
        for data in (cube, cube.chunk(y=4), cube.transpose("x", "y", "band")):
            fitted = estimator(2, feature_axis=-1).fit(data, sample_weight=given)
            assert_close_to_scale(fitted.mean_, right, 1e-12)
    fitted = estimator(2, feature_axis=-1).fit(cube, sample_weight=cube.y < 2)
    assert_close_to_scale(fitted.mean_, x[:12].mean(axis=0), 1e-12)
    for given, cause in (
        (mask.assign_coords(y=mask.y + 1), "along 'y' differ.*has 6 and lacks 0"),
        (mask.rename(x="z"), "sample_weight has the dimensions"),
    ):
        with pytest.raises(ValueError, match=cause):
            fitted.fit(cube, sample_weight=given)
    means = pca(cube, 1, sample_weight=(1 + mask).T).mean
    w = 1 + mask.values[..., None]
    assert_close_to_scale(means, (cube.values * w).sum(1) / w.sum(1), 1e-12)
    assert np.array_equal(plot.to_rgb(cube, mask.T).any(axis=-1), mask)


@estimators
def test_weights_are_matched_to_rows(estimator):
    days, w = pd.date_range("2020", periods=30), np.arange(30.0)
    series = pd.Series(w, days)
    for x in (pd.DataFrame(X, days), xr.DataArray(X, {"t": days}, ["t", "band"])):
        for given in (series[::-1], xr.DataArray(series[::-1]), pd.Series(w)):
            fitted = estimator(2).fit(x, sample_weight=given)
            assert_close_to_scale(fitted.mean_, w @ X / w.sum(), 1e-12)
        with pytest.raises(
            ValueError, match="sample_weight must have: it has 2020-01-31"
        ):
            fitted.fit(x, sample_weight=series.shift(freq="D"))
    with pytest.warns(UserWarning, match="only numbers.*by position"):
        fitted = estimator(2).fit(pd.DataFrame(X), sample_weight=series)
    assert_close_to_scale(fitted.mean_, w @ X / w.sum(), 1e-12)


def test_statistics_keep_and_match_labels():
    table = pd.DataFrame(X, [f"r{i}" for i in range(30)], INDEXES["levels"])
    fitted = PCA(2).fit(table)
    pd.testing.assert_index_equal(stats.table(fitted, "loadings").index, table.columns)
    right = np.corrcoef(X.T, SCORES.T)[:4, 4:]
    for columns in (table[::-1], xr.DataArray(table)[::-1]):
        assert_close_to_scale(stats.supplementary(fitted, table, columns), right, 1e-9)


def test_colours_are_matched_to_rows():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    table = pd.DataFrame(X, [f"r{i}" for i in range(30)])
    ax = plot.scores(PCA(2).fit(table), table, table[0][::-1], ax=figure.add_subplot())
    (dots,) = ax.collections
    drawn = dots.get_array()[np.argsort(dots.get_offsets()[:, 0])]
    assert np.array_equal(drawn, X[np.argsort(SCORES[:, 0]), 0])


def test_labels_of_another_dimension_go_by_position():
    table, field = pd.DataFrame(X, columns=list("rgbi")), along(X, [650, 550, 450, 850])
    for first, second in ((table, field), (field, table)):
        with pytest.warns(UserWarning, match="another dimension.*by position"):
            assert_close_to_scale(
                through_a_file(PCA(2).fit(first)).transform(second), SCORES, 1e-9
            )


@estimators
@pytest.mark.parametrize("index", [None, [f"r{i}" for i in range(30)]])
@pytest.mark.parametrize("share", [0.1, 0.7, 1, 2])
def test_resampled_rows_get_their_own_weights(estimator, index, share):
    table = pd.DataFrame(X, index)
    drawn = table.sample(frac=share, replace=True, random_state=0)
    fitted = estimator(2).fit(drawn, sample_weight=table[0].abs())
    right = reference(drawn.to_numpy(), drawn[0].abs().to_numpy())
    assert_close_to_scale(fitted.components_, right.components[:2], 1e-10)


@pytest.mark.parametrize(
    "index", [range(4), range(1, 5), [f"pca{i}" for i in range(4)]]
)
def test_a_labelled_mask_of_components_is_matched(index):
    fitted, mask = PCA().fit(X), pd.Series([True, False, True, False], index)
    for each in (mask.sort_values(), xr.DataArray(mask[::-1])):
        assert_close_to_scale(
            fitted.select(each).components_, fitted.components_[::2], 0
        )
        found = fitted.to_projection().select(each).components
        assert_close_to_scale(found, fitted.components_[::2], 0)
    with pytest.raises(ValueError, match="do not number the components"):
        fitted.select(mask.set_axis(list("abcd")))


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_components_have_one_numbering(estimator):
    fitted = estimator(4).fit(X).select([2, 0]).set_output(transform="xarray")
    assert list(stats.table(fitted, "loadings")) == ["PC3", "PC1"]
    assert re.findall(r"PC\d", str(fitted.summary())) == ["PC3", "PC1"] * 2
    for labelled in fitted.components_, fitted.transform(X):
        assert list(labelled.component) == ["PC3", "PC1"]
    assert [name[-4:] for name in fitted.get_feature_names_out()] == ["pca0", "pca1"]


def test_numbered_components_are_matched_after_select():
    whole = PCA().fit(X)
    swapped = whole.select([1, 0]).set_output(transform="xarray")
    is_first = stats.table(swapped, "loadings").pow(2).sum().rank() == 2
    assert_close_to_scale(
        swapped.select(is_first).components_, whole.components_[:1], 0
    )
    scores = swapped.transform(X)
    right = whole.select(2).inverse_transform(SCORES)
    as_in_a_frame = scores.assign_coords(component=["pca0", "pca1"])
    for each in scores, scores.sortby("component"), as_in_a_frame[:, ::-1]:
        assert_close_to_scale(swapped.inverse_transform(each), right, 1e-9)
    with pytest.raises(ValueError, match="same order"):
        swapped.inverse_transform(scores.sortby("component").to_pandas())
    with pytest.raises(ValueError, match="do not number the components"):
        whole.select([2, 3]).select(is_first)

    others = whole.set_output(transform="xarray").transform(X)[:, 2:]
    with pytest.raises(ValueError, match="PC3"):
        whole.select(2).inverse_transform(others.to_pandas())
    from_zero = pd.DataFrame(SCORES, columns=["PC0", "PC1"])
    assert_close_to_scale(whole.select(2).inverse_transform(from_zero), right, 1e-9)

    frozen = whole.select(2).to_projection()
    assert_close_to_scale(frozen.inverse_transform(scores[:, ::-1]), right, 1e-9)
    assert frozen.select(is_first[::-1]).components.shape == (1, 4)
    for call, labelled in (
        (frozen.select, is_first),
        (frozen.inverse_transform, scores),
        (frozen.inverse_transform, others),
        (swapped.to_projection().inverse_transform, scores.sortby("component")),
        (swapped.to_projection().select, is_first.sort_index()),
    ):
        with pytest.raises(ValueError, match="by position"):
            call(labelled)


def test_an_unnamed_batch_goes_by_position():
    stream = IncrementalPCA(2).partial_fit(pd.DataFrame(X[:9], columns=list("abcd")))
    with pytest.warns(UserWarning, match="by position"):
        stream.partial_fit(pd.DataFrame(X[9:20]))
    stream.partial_fit(along(X[20:], list("abcd"))[:, ::-1])
    assert list(stream.feature_names_in_) == list("abcd")
    assert_close_to_scale(stream.transform(X), SCORES, 1e-9)


def test_a_feature_weight_of_nan_over_masked_land():
    field = along(X, list("abcd"))
    sea = field.where(field.band != "b")
    area = xr.DataArray(W, {"band": field.band}).where(sea[0].notnull())
    right = reference((X * W**0.5)[:, [0, 2, 3]]).scores(2)
    for weights in (area[::-1], np.ma.masked_invalid(area.values)):
        fitted = PCA(2, missing="em", feature_weight=weights).fit(sea)
        assert_close_to_scale(through_a_file(fitted).transform(sea), right, 1e-9)
        with pytest.raises(ValueError, match="NaN for 1 feature.*first for 'b'"):
            fitted.fit(field)
        assert_close_to_scale(fitted.transform(sea), right, 1e-9)


def test_masks_of_rows_in_any_holder():
    x = normal_rows(9, 4)
    rows = list(np.ma.array(x, mask=np.arange(36).reshape(9, 4) == 6))
    series = pd.Series(rows)
    for held in (series, series.to_frame(), series.to_numpy(), xr.DataArray(series)):
        with pytest.raises(ValueError, match="1 missing value.*row 1, column 2"):
            PCA(2).fit(held)
    with pytest.raises(ValueError, match=r"1 missing value.*row \(0, 1\), column 2"):
        PCA(2, feature_axis=-1).fit([rows[:4], rows[4:8]])


def test_a_type_that_no_file_can_hold_is_named():
    table = pd.DataFrame(X, columns=list(Colour))
    fitted = PCA(2).set_output(inverse_transform="pandas").fit(table)
    assert list(pickled(fitted).residual(table)) == list(Colour)
    with pytest.warns(
        UserWarning, match=r"type [\w.]*Colour, so they are saved as text"
    ):
        loaded = through_a_file(fitted)
    assert list(loaded.residual(table)) == list(map(str, Colour))
    assert_close_to_scale(fitted.to_projection().transform(table), SCORES, 1e-9)
    with pytest.raises(ValueError, match="same order"):
        loaded.transform(table.iloc[:, ::-1])


def opened(name):
    file = SAVED / name
    return pickle.loads(file.read_bytes()) if file.suffix == ".pickle" else load(file)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_labels_that_were_saved_as_text_still_match(suffix):
    right = reference(ROWS).scores(2)
    for fitted in (
        opened(f"dates-1.{suffix}"),
        through_a_file(opened(f"dates-1.{suffix}")),
    ):
        assert fitted.feature_names_in_[0] == "2020-01-01 00:00:00"
        for x in (pd.DataFrame(ROWS, columns=DAYS), along(ROWS, DAYS)[:, ::-1]):
            assert_close_to_scale(fitted.transform(x), right, 1e-9)
    coords = {"day": DAYS[:2].as_unit("ns"), "depth": np.array([0.1, np.nan], f4)}
    field = xr.DataArray(ROWS.reshape(-1, 2, 2), coords, ["time", "day", "depth"])
    stream = opened(f"grid-2.{suffix}")  # it has the first eight rows
    stream.partial_fit(field[8:, ::-1, ::-1])
    assert_close_to_scale(stream.transform(field), right, 1e-9)
    with pytest.raises(ValueError, match="along 'day' differ"):
        stream.transform(field.assign_coords(day=DAYS[2:]))


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_format_3(suffix):
    table = pd.DataFrame(ROWS, columns=INDEXES["levels"])
    fitted = opened(f"levels-3.{suffix}")
    rows = fitted.inverse_transform(fitted.transform(table))
    pd.testing.assert_frame_equal(rows, table, check_column_type=False)
    field, stream = curvilinear(ROWS), opened(f"grid-3.{suffix}")
    rows = stream.inverse_transform(stream.partial_fit(field[8:]).transform(field))
    assert_close_to_scale(stream.mean_.ravel(), ROWS.mean(axis=0), 1e-12)
    xr.testing.assert_identical(
        rows.copy(data=field.values).rename(sample="time"), field
    )


def test_a_pickled_projection_keeps_its_labels():
    frozen, field = opened("projection-3.pickle"), along(ROWS, DAYS)[:, ::-1]
    assert_close_to_scale(frozen.transform(field), reference(ROWS).scores(2), 1e-9)


TABLE = pd.DataFrame(X, columns=list("dbca"), index=np.arange(30)[::-1] * 7)


def lazily(table):
    return dd.from_pandas(table, npartitions=3, sort=False)


@pytest.mark.parametrize("one_row", [False, True])
def test_dask_values_for_features_are_matched(one_row):
    values = pd.Series(W, TABLE.columns).sort_index()
    values = lazily(values.to_frame().T if one_row else values)
    fitted = PCA(2, feature_weight=values).fit(TABLE)
    right = reference(X * W**0.5).scores(2)
    assert_close_to_scale(fitted.transform(X), right, 1e-10)
    assert_close_to_scale(through_a_file(fitted).fit_transform(TABLE), right, 1e-10)
    assert (PCA(2).fit_covariance(TABLE.cov(), 30, values).mean_ == W).all()


def test_dask_weights_are_matched_or_refused():
    weights = pd.Series(np.arange(30.0) % 4, TABLE.index)
    right = np.average(X, 0, weights)
    within_partitions = weights.iloc[np.arange(30).reshape(3, 10)[:, ::-1].ravel()]
    for table, given in (
        (TABLE, weights.sort_values()),
        (lazily(TABLE), within_partitions),
        (lazily(TABLE), weights.reset_index(drop=True)),
    ):
        fitted = PCA(2).fit(table, sample_weight=lazily(given))
        assert_close_to_scale(fitted.mean_, right, 1e-12)
    with pytest.raises(ValueError, match="labels differ .* sample_weight"):
        PCA(2).fit(lazily(TABLE), sample_weight=lazily(weights.sort_values()))


@pytest.mark.parametrize("hold", [lambda values: values, lazily])
def test_supplementary_columns_are_matched_to_a_dask_frame(hold):
    column = hold(TABLE["c"].sort_values())
    found = stats.supplementary(PCA(2).fit(TABLE), lazily(TABLE), column)
    assert_close_to_scale(found[0], np.corrcoef(X[:, 2], SCORES.T)[0, 1:], 1e-10)


@pytest.mark.parametrize("hold", [lambda row: row, xr.DataArray])
def test_a_list_of_labelled_rows_is_matched(hold):
    rows = [TABLE.iloc[0], *(row.sort_values() for _, row in TABLE[1:].iterrows())]
    rows, fitted = list(map(hold, rows)), PCA(2).fit(TABLE)
    assert_close_to_scale(PCA(2).fit_transform(rows), SCORES, 1e-10)
    assert_close_to_scale(pca(rows, 2).scores, SCORES, 1e-10)
    for each in (fitted, fitted.to_projection()):
        assert_close_to_scale(each.transform(rows[1:]), SCORES[1:], 1e-10)
        with pytest.raises(ValueError, match="an item of X .* has e and lacks a"):
            each.transform([hold(TABLE.iloc[0].rename({"a": "e"}))])


def test_a_list_of_frames_is_matched():
    stack = pca([TABLE, TABLE.sort_index(axis=1)], 2)
    assert_close_to_scale(stack.components[1], stack.components[0], 1e-10)


def as_series(items):
    objects = np.empty(len(items), object)
    for at, item in enumerate(items):
        objects[at] = item
    return pd.Series(objects)


@pytest.mark.parametrize("hold", [list, tuple, as_series])
@pytest.mark.parametrize("first", [pd.Series, np.asarray])
def test_rows_labelled_by_numbers_are_matched(hold, first):
    rows = [pd.Series(row, [400, 500, 600, 700]) for row in X]
    mixed = hold([first(rows[0]), rows[1], *(row.sort_values() for row in rows[2:])])
    fitted = PCA(2).fit(mixed)
    for found in (
        fitted.transform(hold([row[::-1] for row in rows])),
        pca(mixed, 2).scores,
        Projection.from_data(mixed, 2).transform(hold([row[::-1] for row in rows])),
    ):
        assert_close_to_scale(found, SCORES, 1e-10)
    with pytest.raises(ValueError, match="an item of X .* has 800 and lacks 700"):
        PCA(2).fit(hold([*rows, rows[0].rename({700: 800})]))


@pytest.mark.parametrize("axis", [(1, 2), (2, 1)])
def test_a_list_of_maps_is_matched(axis):
    field = xr.DataArray(
        X.reshape(30, 2, 2), {"y": [5, 6], "x": [0.5, 1.5]}, ["t", "y", "x"]
    )
    maps = [each[::-1].T if at % 2 else each for at, each in enumerate(field)]
    tables = [each.to_pandas() for each in field]
    tables = [
        each.iloc[::-1, ::-1] if at % 2 else each for at, each in enumerate(tables)
    ]
    right = PCA(2, feature_axis=axis).fit_transform(field.values)
    for items in (maps, tables):
        fitted = PCA(2, feature_axis=axis).fit(items)
        assert_close_to_scale(fitted.transform(items), right, 1e-10)
        assert_close_to_scale(fitted.transform(items[1:]), right[1:], 1e-10)
    assert_close_to_scale(PCA(2).fit(field).transform(maps[1:]), SCORES[1:], 1e-10)


def test_a_list_of_maps_on_a_flipped_curvilinear_grid_is_refused():
    first, second, *_ = curvilinear()
    with pytest.raises(ValueError, match="'lat' differs.*flipped"):
        PCA(1, feature_axis=(1, 2)).fit([first, second[::-1]])


@pytest.mark.parametrize("axis", [None, 2, -1])
@pytest.mark.parametrize("cut", [10, 15])
def test_the_rows_of_a_list_of_frames_are_matched(axis, cut):
    tables = [TABLE[:cut], TABLE[cut:].iloc[:, ::-1]]
    scores = PCA(2, feature_axis=axis).fit_transform(tables)
    assert_close_to_scale(np.concatenate(scores), SCORES, 1e-10)


def test_series_that_are_the_columns_are_matched_by_their_rows():
    table = pd.DataFrame(X, [f"r{i}" for i in range(30)])
    columns = [table[0], table[1][::-1], table[2].sort_values(), table[3]]
    assert_close_to_scale(
        PCA(2, feature_axis=0).fit_transform(columns).T, SCORES, 1e-10
    )


def test_default_numbers_are_labels_among_other_numbers():
    table = pd.DataFrame(X)[[3, 1, 0, 2]]
    rows = [row.sort_index() for _, row in table.iterrows()]
    assert_close_to_scale(PCA(2).fit(table).transform(rows), SCORES, 1e-10)
    turned = [row for _, row in table.iterrows()]
    assert_close_to_scale(PCA(2).fit(pd.DataFrame(X)).transform(turned), SCORES, 1e-10)
    fitted = PCA(2).fit([table[:9], table[9:].sort_index(axis=1)])
    assert_close_to_scale(fitted.mean_, table.mean(), 1e-12)


def test_windows_of_a_frame_keep_their_columns():
    windows = [TABLE[at : at + 3] for at in range(27)]
    right = PCA(2, feature_axis=(1, 2)).fit_transform(np.stack(windows))
    stream = IncrementalPCA(2, feature_axis=(1, 2))
    for window in windows:
        stream.partial_fit([window])
    for fitted in (PCA(2, feature_axis=(1, 2)).fit(windows), stream):
        turned = [window.iloc[:, ::-1] for window in windows]
        assert_close_to_scale(fitted.transform(turned), right, 1e-9)


def test_lists_of_lists_of_rows_are_matched():
    rows = [TABLE.iloc[0], *(row.sort_values() for _, row in TABLE[1:].iterrows())]
    scores = PCA(2, feature_axis=-1).fit_transform([rows[:15], rows[15:]])
    assert_close_to_scale(scores.reshape(30, 2), SCORES, 1e-10)


def test_weights_are_matched_to_the_rows_of_a_list():
    table = TABLE.set_axis([f"r{i}" for i in range(30)])
    w, parts = table["a"].abs(), [table[:9], table[9:]]
    for items, given in (
        (parts, w[::-1]),
        (parts, [w[:9][::-1], w[9:][::-1]]),
        ([row for _, row in table.iterrows()], w[::-1]),
    ):
        fitted = PCA(2).fit(items, sample_weight=given)
        assert_close_to_scale(fitted.mean_, w.values @ X / w.sum(), 1e-12)


def test_default_numbers_for_a_frame_that_was_joined_are_refused():
    joined = pd.concat([pd.DataFrame(X[:20]), pd.DataFrame(X[20:])])
    with pytest.raises(ValueError, match="repeats the row numbers 0 to 19"):
        PCA(2).fit(joined, sample_weight=pd.Series(np.arange(30.0)))


def test_windows_of_a_series_go_by_position():
    series = pd.Series(X[:, 0])
    windows = [series[at : at + 4] for at in range(27)]
    right = reference(np.array(windows)).scores(2)
    assert_close_to_scale(PCA(2).fit_transform(windows), right, 1e-10)


def test_coordinates_stand_for_a_missing_index():
    coords = {"time": range(30), "lat": [10, 20], "lon": [0, 5]}
    grid = xr.DataArray(X.reshape(30, 2, 2), coords)
    flipped = grid.sortby("lat", ascending=False)
    flat, flipped_flat = (
        each.stack(z=["lat", "lon"]).reset_index("z") for each in (grid, flipped)
    )
    named = xr.DataArray(X, {"name": ("z", list("dbca"))}, ("time", "z"))
    for first, later in (
        (grid, flipped_flat),
        (flat, flipped),
        (TABLE, named[:, ::-1]),
        (named, xr.DataArray(TABLE)[:, ::-1]),
    ):
        assert_close_to_scale(PCA(2).fit(first).transform(later), SCORES, 1e-10)
    with pytest.raises(ValueError, match="differ from those"):
        PCA(2).fit(grid).transform(flat.assign_coords(lon=flat.lon * 2))


def test_the_rows_of_a_covariance_are_matched_to_its_columns():
    fitted = PCA(2).fit_covariance(TABLE.cov().sort_index(), 30, TABLE.mean())
    assert_close_to_scale(fitted.transform(TABLE), SCORES, 1e-10)
