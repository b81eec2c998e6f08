"""`anypca.plot`."""

import doctest
import io
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from answers import assert_close_to_scale, f4, falling, normal_rows, reference
from backends import host

from anypca import PCA, IncrementalPCA, load, plot

X = falling(90, 5)
# Three strong components, and 17 of noise.
THREE = normal_rows(200, 3) @ normal_rows(3, 20, 1) + normal_rows(200, 20, 2)
SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def plt():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield pyplot
    pyplot.close("all")


def drawn(ax):
    ax.figure.canvas.draw()
    return ax


def legend(ax):
    return [text.get_text() for text in drawn(ax).get_legend().get_texts()]


def test_each_plot_shows_the_fit(backend, plt):
    x, right = backend(X), reference(X)
    fitted, shares = PCA(3).fit(x), 100 * right.variances[:3] / right.variances.sum()
    loadings = right.components[:3].T * right.variances[:3] ** 0.5
    own = plt.subplots()[1]
    assert plot.scree(fitted, ax=own) is own
    assert_close_to_scale([bar.get_height() for bar in own.patches], shares, 1e-5)
    assert_close_to_scale(own.lines[0].get_ydata(), shares.cumsum(), 1e-5)
    assert_close_to_scale(plot.loadings(fitted).images[0].get_array(), loadings, 1e-4)

    ax = plot.scores(
        fitted, x, backend(np.arange(90, dtype=np.int32) % 3), components=(2, 0)
    )
    points = np.sort(ax.collections[0].get_offsets().data, axis=0)
    assert_close_to_scale(points, np.sort(right.scores(3)[:, [2, 0]], axis=0), 1e-4)
    assert (ax.get_ylabel(), legend(ax)) == (f"PC1 ({shares[0]:.1f}%)", ["0", "1", "2"])
    solid = drawn(plot.scores(fitted, x, x[:, 0], components=(0, 1, 2)))
    assert (solid.get_zlabel()[:3], len(solid.figure.axes)) == ("PC3", 2)

    labels = {t.get_text(): t.xy for t in drawn(plot.biplot(fitted, x)).texts}
    tips = np.array([labels[f"x{i}"] for i in range(5)])
    assert_close_to_scale(tips / tips[0, 0], loadings[:, :2] / loadings[0, 0], 1e-3)


def test_a_biplot_keeps_its_angles(plt):
    x = normal_rows(200, 2) @ np.array([[3, -0.2], [1, 0.9]])
    ax, right = drawn(plot.biplot(PCA().fit(x), x)), np.corrcoef(x.T)[0, 1]
    tips = [t.xy for t in ax.texts if t.get_text()]
    a, b = ax.transData.transform(tips) - ax.transData.transform((0, 0))
    assert_close_to_scale(a @ b / np.linalg.norm(a) / np.linalg.norm(b), right, 1e-6)


def test_the_circle_and_the_parallel_threshold(plt):
    pd, fitted = pytest.importorskip("pandas"), PCA(2).fit(X)
    extra, scores = pd.DataFrame({"$size": X.sum(axis=1)}), reference(X).scores(2)
    tips = {t.get_text(): t.xy for t in drawn(plot.circle(fitted, X, extra)).texts}
    for name, column in (("x3", X[:, 3]), ("$size", extra["$size"])):
        assert_close_to_scale(tips[name], np.corrcoef(column, scores.T)[0, 1:], 1e-4)
    with pytest.raises(ValueError, match="need the rows"):
        plot.circle(fitted, supplementary=extra)
    ax = plot.scree(PCA("parallel").fit(X + normal_rows(90, 1)))
    assert "parallel analysis, 95%" in legend(ax)
    assert 20 < ax.lines[1].get_ydata()[0] < ax.patches[0].get_height()


def test_dates_are_a_scale_and_categories_keep_their_order(plt):
    pd, fitted = pytest.importorskip("pandas"), PCA(2).fit(X)
    days = pd.Series(pd.date_range("2020-01-01", periods=90, freq="MS"))
    for color in (days, days.dt.tz_localize("UTC"), list(days.dt.date)):
        bar = drawn(plot.scores(fitted, X, color)).figure.axes[1]
        assert "2024" in [tick.get_text() for tick in bar.get_yticklabels()]
    order = ["low", "mid", "high"]
    ranks = pd.Series(pd.Categorical(order[::-1] * 30, order, ordered=True))
    ax = plot.scores(fitted, X, ranks)
    assert legend(ax) == order
    dots = ax.collections[0]
    first = abs(dots.get_offsets().data - fitted.transform(X)[0]).sum(axis=1).argmin()
    assert_close_to_scale(
        dots.get_facecolors()[first, :3],
        ax.get_legend().legend_handles[2].get_color()[:3],
        0,
    )
    polars = pytest.importorskip("polars")
    ranks = polars.Series(order[::-1] * 30, dtype=polars.Enum(order))
    assert legend(plot.scores(fitted, X, ranks)) == order


def test_names_stay_text(plt):
    pd = pytest.importorskip("pandas")
    names = [r"$\nonsense$", "_hidden", "a$b", "c", "d"]
    table = pd.DataFrame(X, columns=names)
    fitted = PCA(2).fit(table)
    ticks = drawn(plot.loadings(fitted)).get_yticklabels()
    assert [tick.get_text() for tick in ticks] == names
    assert legend(plot.biplot(fitted, table, names[:2] * 45)) == names[:2]


def test_a_million_rows_keep_outliers_and_rare_groups(plt):
    x, groups = normal_rows(10**6, 2) * [2, 1], np.zeros(10**6, int)
    x[123, 0], groups[456] = 99, 1
    dots = plot.scores(PCA().fit(x), x, groups).collections[0]
    assert len(dots.get_offsets()) < 21_000
    assert dots.get_offsets().max() > 98
    assert len(np.unique(dots.get_facecolors(), axis=0)) == 2


def test_many_components_features_and_groups(plt):
    x = normal_rows(100, 200)
    fitted = PCA(80, whiten="zca").fit(x)
    assert len(drawn(plot.scree(fitted)).lines[0].get_ydata()) == 80
    assert drawn(plot.loadings(fitted)).images[0].get_array().shape == (40, 20)
    assert (
        legend(plot.scores(fitted, x, [f"g{i}" for i in range(100)]))[-1] == "81 others"
    )


def test_refusals(plt):
    fitted = PCA(3).fit(X)
    for options, cause in (
        ({"components": (0, 3)}, "from 0 to 2"),
        ({"color": [1, 2]}, "2 entries"),
        ({"components": (0, 1, 2), "ax": plt.subplots()[1]}, "projection='3d'"),
    ):
        with pytest.raises(ValueError, match=cause):
            plot.scores(fitted, X, **options)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot.scree(PCA().fit(X))


def test_colours_ignore_outliers(backend):
    scores = np.linspace([0, 10, -5], [1, 30, 5], 1000, dtype=f4)
    scores[0], scores[-1] = -1e6, 1e6
    colours = plot.to_rgb(backend(scores))
    assert backend.holds(colours, f4)
    ramp = np.clip((np.arange(1000) - 10) / 979, 0, 1)
    assert_close_to_scale(colours, np.c_[ramp, ramp, ramp], 1e-5)


def test_colours_with_a_mask_and_fixed_limits(backend):
    maps, mask = (
        normal_rows(6, 100).reshape(2, 3, 10, 10).astype(f4),
        normal_rows(2, 100).reshape(2, 10, 10) > 0,
    )
    holed = np.where(mask[:, None], maps, np.nan)
    first, limits = plot.to_rgb(
        backend(holed), backend(mask), feature_axis=1, return_limits=True
    )
    again = plot.to_rgb(backend(maps[1:]), limits=limits, feature_axis=1)
    assert_close_to_scale(host(first)[1:], host(again) * mask[1:, None], 1e-6)
    ramp = np.clip(maps / 4 + 0.5, 0, 1)
    assert_close_to_scale(
        plot.to_rgb(backend(maps), limits=(-2, 2), feature_axis=1), ramp, 1e-6
    )


def test_colours_of_odd_input():
    assert_close_to_scale(plot.to_rgb(np.ones((4, 3))), np.full((4, 3), 0.5), 0)
    assert not plot.to_rgb(X[:, :3], np.zeros(90, bool)).any()
    for scores, options, cause in (
        (X, {}, "3 components"),
        (X[:, :3] * np.nan, {}, "NaN"),
        (X[:, :3], {"limits": (2, 1)}, "low at most high"),
    ):
        with pytest.raises(ValueError, match=cause):
            plot.to_rgb(scores, **options)


def test_the_legend_stays_on_a_plain_figure(plt):
    ax = plt.subplots()[1]
    drawn(plot.scores(PCA(2).fit(X), X, ["a rather long label", "b"] * 45, ax=ax))
    assert ax.get_legend().get_window_extent().x1 < ax.figure.bbox.x1
    with pytest.raises(TypeError, match="one entry per sample"):
        plot.scores(PCA(2).fit(X), X, "kind")


def test_a_rare_group_is_drawn_on_top_of_a_crowd(plt):
    x = np.random.default_rng(0).random((30_000, 2))
    ax = plot.scores(PCA().fit(x), x, np.where(np.arange(30_000) < 3, "rare", "common"))
    colours, sizes = ax.collections[0].get_facecolors(), ax.collections[0].get_sizes()
    assert (colours[-3:, :3] != colours[0, :3]).all()
    assert sizes[-3:].min() > 4 * sizes[0]


@pytest.mark.parametrize(
    "x", [X[:0], X[:1], X + 1e6, X * 1e-12], ids=["no row", "one row", "far", "tiny"]
)
def test_a_biplot_of_odd_samples_shows_every_arrow(plt, x):
    ax = drawn(plot.biplot(PCA(2).fit(X), x))
    tips = ax.transData.transform([(0, 0), *(text.xy for text in ax.texts)])
    assert ax.bbox.count_contains(tips) == len(tips)


def colour_bar(color):
    """Return the ticks and the label of the colour bar, and the number of grey points."""
    ax = drawn(plot.scores(PCA(2).fit(X), X, color))
    assert ax.get_legend() is None
    bar, dots = ax.figure.axes[1], ax.collections[0]
    low, high = bar.get_ylim()
    ticks = [t for t in bar.get_yticklabels() if low <= t.get_position()[1] <= high]
    grey = (dots.get_facecolors()[:, :3] == 0.7).all(axis=1).sum()
    return [tick.get_text() for tick in ticks], bar.get_ylabel(), grey


@pytest.mark.parametrize(
    ("start", "unit", "count", "ticks"),
    [
        ("2020-03", "M", 45, ["2021-01", "2022-01", "2023-01"]),
        ("2020Q2", "Q", 18, ["2021Q1", "2022Q1", "2023Q1", "2024Q1"]),
        ("1500", "Y", 3, ["1500", "1501", "1502"]),  # too early for a Timestamp
        ("2020-01-01", "D", 1, ["2020-01-01"]),
    ],
)
def test_periods_get_a_colour_bar(plt, start, unit, count, ticks):
    pd = pytest.importorskip("pandas")
    periods = pd.period_range(start, periods=count, freq=unit).repeat(90 // count)
    for color in (periods, pd.Series(periods), list(periods)):
        assert colour_bar(color) == (ticks, "", 0)
    assert colour_bar([pd.NaT, *periods[1:]]) == (ticks, "", 1)


def test_periods_of_different_lengths_are_labels(plt):
    pd = pytest.importorskip("pandas")
    color = [pd.Period("2020"), pd.Period("2020-05")] * 45
    assert legend(plot.scores(PCA(2).fit(X), X, color)) == ["2020", "2020-05"]


def test_time_spans_get_a_colour_bar(plt):
    steps = np.arange(90)
    ticks = [str(tick) for tick in range(0, 90, 10)]
    units = {"ns": "nanoseconds", "s": "seconds", "D": "days", "M": "months"}
    for unit, name in units.items():
        assert colour_bar(steps.astype(f"m8[{unit}]")) == (ticks, name, 0)
    hours = [timedelta(minutes=10 * int(step)) for step in steps]
    right = [str(tick) for tick in range(0, 15, 2)], "hours", 1
    assert colour_bar([*hours[:-1], None]) == right
    assert colour_bar(np.full(90, "NaT", "m8[s]"))[2] == 90
    pd = pytest.importorskip("pandas")
    column = pd.Series([*hours[:-1], None])
    assert colour_bar(column) == colour_bar(list(column)) == right
    assert (
        colour_bar(pytest.importorskip("polars").Series([*hours[:-1], None])) == right
    )


def bars_and_thresholds(fitted):
    ax = drawn(plot.scree(fitted))
    return np.array([[bar.get_height() for bar in ax.patches], ax.lines[1].get_ydata()])


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_the_scree_plot_shows_where_noise_begins(backend, plt, estimator):
    fitted = estimator("parallel").fit(backend(THREE))
    bars, thresholds = shown = bars_and_thresholds(fitted)
    variances = reference(THREE).variances
    assert_close_to_scale(bars, 100 * variances[:8] / variances.sum(), 1e-5)
    assert list(bars > thresholds) == [True] * 3 + [False] * 5
    fitted.save(file := io.BytesIO())
    for other in (
        load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(fitted)),
        estimator("parallel").load_state_dict(fitted.state_dict()),
        fitted.to(THREE),
        fitted.select(2),
        fitted.select([2, 0]).select([1]),
    ):
        assert_close_to_scale(bars_and_thresholds(other), shown, 1e-6)
    reordered = bars_and_thresholds(fitted.select([2, 0]))
    assert_close_to_scale(reordered, shown[:, [2, 0, 1, 3, 4, 5, 6, 7]], 1e-6)
    there = estimator("parallel").fit(THREE).to(backend(THREE))
    assert backend.holds(there._model().first_discarded)


def test_a_parallel_scree_plot_of_many_components(plt):
    x = np.tile(normal_rows(2000, 70), 2) + 0.1 * normal_rows(2000, 140, 1)
    ax = drawn(plot.scree(PCA("parallel").fit(x)))
    ends = [area.get_paths()[0].get_extents().intervalx for area in ax.collections]
    assert_close_to_scale(ends, [[0.5, 70.5], [70.5, 75.5]], 0)


def test_small_variances_fill_the_parallel_scree_plot(plt):
    x = normal_rows(300, 200)
    ax = drawn(plot.scree(PCA("parallel").fit(x)))
    assert ax.patches[0].get_window_extent().height > ax.bbox.height / 2
    assert legend(ax) == ["kept", "discarded", "cumulative", "parallel analysis, 95%"]
    assert ax.get_legend().get_frame_on()  # it lies over the bars
    # The cumulative sum is read from the axis on the right.
    line, (right,) = ax.lines[0], ax.child_axes
    pixels = line.get_transform().transform(line.get_xydata())
    read = right.transData.inverted().transform(pixels)[:, 1]
    assert_close_to_scale(read, np.cumsum([b.get_height() for b in ax.patches]), 1e-9)
    assert bars_and_thresholds(PCA("parallel").fit(x[:, :1])).shape == (2, 1)
    assert bars_and_thresholds(PCA("parallel").fit(x[:4])).shape == (2, 3)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize(
    ("name", "count"), [("parallel", 1), ("parallel-discarded", 4)]
)
def test_a_saved_parallel_analysis_is_plotted(plt, name, count, suffix):
    file = SAVED / f"{name}-2.{suffix}"
    fitted = pickle.loads(file.read_bytes()) if suffix == "pickle" else load(file)
    rows = np.loadtxt(SAVED / "rows.csv", delimiter=",")
    right = bars_and_thresholds(PCA("parallel", standardize=True).fit(rows))[:, :count]
    for each in (fitted, fitted.select(1), fitted.to(rows)):
        assert_close_to_scale(bars_and_thresholds(each), right, 0.02)


def test_three_axes_have_few_ticks(plt):
    x = pytest.importorskip("sklearn.datasets").load_breast_cancer().data
    ax = drawn(plot.scores(PCA(standardize=True).fit(x), x, components=(0, 1, 2)))
    low, high = ax.get_ylim()
    assert 3 <= sum(low <= tick <= high for tick in ax.get_yticks()) <= 6


@pytest.mark.parametrize("name", plot.__all__)
def test_the_example_in_the_docstring(plt, name):
    (example,) = doctest.DocTestFinder().find(getattr(plot, name), globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def test_selected_components_keep_their_numbers(plt):
    x = np.random.default_rng(0).random((30, 5))
    chosen = PCA(4).fit(x).select([3, 1])
    assert plot.scores(chosen, x).get_xlabel().startswith("PC4 ")
    for ax, right in (
        (plot.loadings(chosen), ["PC4", "PC2"]),
        (plot.scree(chosen), ["4", "2"]),
    ):
        assert [each.get_text() for each in ax.get_xticklabels()] == right


@pytest.mark.parametrize(
    ("rule", "level"), [(0.9, 90), (np.float32(0.5), 50), ("kaiser", 5)]
)
def test_the_scree_plot_marks_the_threshold(backend, plt, rule, level):
    ax = drawn(plot.scree(PCA(rule).fit(backend(THREE))))
    cumulative, line = ax.lines
    assert list(line.get_ydata()) == [level, level]
    assert line.get_label() in legend(ax)
    if rule == "kaiser":
        assert min(bar.get_height() for bar in ax.patches) > level
    else:
        assert list(cumulative.get_ydata()[-2:] > level) == [False, True]


def test_a_threshold_that_did_not_choose_the_components_is_not_marked(plt):
    for fitted in (
        PCA(1).fit(THREE),
        PCA(0.9).fit(THREE).select(2),
        PCA(0.99, max_components=2).fit(THREE),
        PCA(0.99).fit(THREE).set_params(n_components=0.5),
        PCA(6).fit(THREE).set_params(n_components="kaiser"),
    ):
        assert len(plot.scree(fitted).lines) == 1
