"""`anypca.plot`."""

import sys

import numpy as np
import pytest
from answers import assert_close_to_scale, f4, falling, normal_rows, reference
from backends import host

from anypca import PCA, plot

X = falling(90, 5)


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


def test_thirty_labels_do_not_overlap(plt):
    x = normal_rows(200, 2) @ abs(normal_rows(2, 30)) + 0.1 * normal_rows(200, 30)
    ax = drawn(plot.biplot(PCA(2).fit(x), x))
    window = plt.matplotlib.text.Text.get_window_extent  # the text without its line
    boxes = [window(text) for text in ax.texts if text.get_text()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 30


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
